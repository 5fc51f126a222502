"""New environments outside the checkout, each with only what one way of installing Raykiln brings."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{words}\n{result.stdout}\n{result.stderr}"
    return result.stdout


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """It grows to a few GB, and pytest would keep those of three sessions."""
    yield (folder := tmp_path_factory.mktemp("install"))
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def sources(scratch):
    """The addresses of a git repository and of a wheel. Both hold the working tree, with its uncommitted changes."""
    repository = scratch / "repository"
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "The working tree"]):
        call("git", *words, cwd=repository)
    # It builds the wheel from a source distribution, so a file that is missing there shows too.
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch / "dist", repository)
    [wheel] = scratch.glob("dist/*.whl")
    # The pip that comes with Python 3.11 refuses a git address without a host.
    return {"wheel": wheel.as_uri(), "git": repository.as_uri().replace("file://", "git+file://localhost")}


@pytest.fixture(scope="session")
def dependencies(scratch, sources):
    """The wheels that pip resolves for the README's git address. pip knows where this machine's torch is."""
    wheels, wanted = scratch / "wheels", [f"raykiln[all] @ {sources['git']}", "setuptools"]
    call(sys.executable, "-m", "pip", "wheel", "--wheel-dir", wheels, "-c", ROOT / "constraints.txt", *wanted)
    next(wheels.glob("raykiln-*.whl")).unlink()
    return wheels


@pytest.fixture(scope="session")
def installed(scratch, sources, dependencies):
    """`installed(source, extra)` is the `bin` folder of an environment. uv fills one in seconds, with hard links."""

    @functools.cache
    def install(source, extra):
        folder = scratch / f"{source}-{extra or 'plain'}"
        uv = [sys.executable, "-m", "uv", "--no-config", "--cache-dir", scratch / "cache"]
        call(*uv, "venv", "--python", sys.executable, folder)
        wanted = f"raykiln{f'[{extra}]' if extra else ''} @ {sources[source]}"
        call(*uv, "pip", "install", "--python", folder, "--no-index", "--find-links", dependencies, wanted)
        return folder / "bin"

    return install
