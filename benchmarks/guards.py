"""Remove each guard in `guards.toml` from a copy of the source, and check that its test then fails.

python benchmarks/guards.py [WORDS...]    # only the guards whose fault has one of these words
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
CONTROL = "end_to_end/test_platform.py::test_a_cluster_resumes_a_local_run_on_its_stored_code_until_its_time_limit"


def copy_project(folder: Path) -> None:
    """With a Python that has this one's packages, but imports the copy."""
    for name in ("platform", "tests", "jobs"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    venv.create(own := folder / ".venv", symlinks=True)
    (own / "tools").symlink_to(Path(sys.prefix, "tools"))
    [packages] = own.glob("lib/python*/site-packages")
    (packages / "copy.pth").write_text(f"{folder / 'platform'}\n{sysconfig.get_path('purelib')}\n")


def failure_of(test: str, folder: Path) -> str | None:
    words = [".venv/bin/python", "-B", "-m", "pytest", "-x", "--junitxml=report.xml", f"tests/{test}"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"pytest could not run {test}:\n{done.stdout}{done.stderr}")
    report = ElementTree.parse(folder / "report.xml")
    if report.find(".//skipped") is not None:
        sys.exit(f"{test} is skipped on this machine.")
    if done.returncode == 0:
        return None
    [first, *_] = [*report.iter("failure"), *report.iter("error")]
    return " ".join(first.get("message", "").split())[:160]


def main(words: list[str]) -> None:
    guards = tomllib.loads((ROOT / "benchmarks/guards.toml").read_text())["guard"]
    guards = [each for each in guards if not words or any(word in each["fault"] for word in words)]
    for guard in guards:
        if (ROOT / "platform/raykiln" / guard["file"]).read_text().count(guard["code"]) != 1:
            sys.exit(f"{guard['file']} does not hold `{guard['code']}` exactly once. Update guards.toml.")
    missed = 0
    with tempfile.TemporaryDirectory(prefix="guards-") as scratch:
        copy_project(folder := Path(scratch))
        if failure := failure_of(CONTROL, folder):
            sys.exit(f"The copy fails with all its guards in place: {failure}")
        for guard in guards:
            path, started = folder / "platform/raykiln" / guard["file"], time.monotonic()
            path.write_text((whole := path.read_text()).replace(guard["code"], guard["without"]))
            failure = failure_of(guard["test"], folder)
            path.write_text(whole)
            missed += failure is None
            print(f"{guard['fault']} ({time.monotonic() - started:.0f} s)\n  {failure or 'MISSED'}", flush=True)
    print(f"The tests noticed {len(guards) - missed} of {len(guards)} removed guards.")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
