"""Pack the check, Raykiln and all that they need beyond torch, for a machine with no network."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_MIB = 60

_OWN_FILES = ("Makefile", "benchmarks/gpu_check", "tests/support/__init__.py", "tests/support/direct_transolver.py")
PACKAGES = (
    *("filelock", "matplotlib", "numpy", "packaging", "pathspec", "psutil", "pydantic", "pyyaml", "rich"),
    *("safetensors", "threadpoolctl", "tokenizers", "typer", "webencodings", "xopen"),  # Up to here, Raykiln's own.
    *("einops", "hjson", "msgpack", "nvidia-ml-py", "py-cpuinfo", "tqdm"),  # DeepSpeed's own, less torch.
    "transformers",
)
_UNUSED = ("bin", "share", "hf_xet*", "numpy/**/tests", "matplotlib/tests", "mpl_toolkits/*/tests", "**/__pycache__")
_GLIBC = 28
"""The newest that a wheel may need, as torch's own do."""


def libraries(root: Path = ROOT) -> Path | None:
    """Those for this Python: of the bundle that this is, or of the checkout's bundle, which is unpacked for it."""
    python = "{}.{}".format(*sys.version_info)
    if (own := root / _libraries(python)).is_dir():
        return own
    if not (archive := _archive(root, python)).exists():
        return None
    unpacked, made = root / "build/gpu-check", archive.stat().st_mtime_ns
    if not (unpacked.exists() and unpacked.stat().st_mtime_ns == made):
        print(f"Unpacking {archive}.", flush=True)
        shutil.rmtree(unpacked, ignore_errors=True)
        unpacked.parent.mkdir(exist_ok=True)
        subprocess.run(["tar", "-xf", archive, "-C", unpacked.parent, "--no-same-owner"], check=True)
        os.utime(unpacked, ns=(made, made))  # Last, so that an interrupted one is unpacked again.
    return unpacked / _libraries(python)


def _archive(root: Path, python: str) -> Path:
    return root / f"dist/gpu-check-python{python}.tar.xz"


def _libraries(python: str) -> str:
    return f"libraries/python{python}"


def _install(target: Path, python: str, processor: str) -> None:
    def pip(*words: object) -> None:
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, words)], check=True)

    tags = [f"manylinux_2_{glibc}" for glibc in range(_GLIBC, 4, -1)] + ["manylinux2014", "manylinux2010", "manylinux1"]
    into = ["--target", target, "--no-compile", "--only-binary", ":all:", "--python-version", python]
    into += [f"--platform={tag}_{processor}" for tag in tags]
    pip("install", *into, "--no-warn-conflicts", "-c", ROOT / "constraints.txt", *PACKAGES)
    with tempfile.TemporaryDirectory() as scratch:
        # Built from a copy, as setuptools would leave its files in the checkout, and pack them again next time.
        source, wheels = Path(scratch, "raykiln"), Path(scratch, "wheels")
        _copy(("pyproject.toml", "README.md", "platform/raykiln"), source)
        pip("wheel", "--no-deps", "-w", wheels, "-c", ROOT / "constraints.txt", source, "deepspeed")
        pip("install", *into, "--no-deps", "--upgrade", *wheels.iterdir())
    for unused in [path for pattern in _UNUSED for path in target.glob(pattern)]:
        shutil.rmtree(unused, ignore_errors=True)


def _copy(names: tuple[str, ...], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)


def pack(folder: Path, root: Path, python: str, most_mib: float = MOST_MIB) -> Path:
    """A checkout keeps one bundle, so that it still travels whole where uploads are limited."""
    archive = _archive(root, python)
    with tarfile.open(draft := folder.with_suffix(".tar.xz"), "w:xz", preset=2) as tar:
        tar.add(folder, "gpu-check")
    if (size := draft.stat().st_size / 2**20) > most_mib:
        sys.exit(f"The bundle would take {size:.1f} MiB, and the limit is {most_mib} MiB. It was not written.")
    archive.parent.mkdir(exist_ok=True)
    for older in archive.parent.glob(_archive(root, "*").name):
        older.unlink()
    return Path(shutil.move(draft, archive))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, choices=["3.11", "3.12", "3.13"], help="That machine's Python.")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="That machine's.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        _copy(_OWN_FILES, folder := Path(scratch, "gpu-check"))
        _install(folder / _libraries(options.python), options.python, options.processor)
        archive = pack(folder, ROOT, options.python)
    print(f"Wrote {archive}: {archive.stat().st_size / 2**20:.1f} MiB.")
    print(f"Next, on the machine with the GPU: tar xf {archive.name} && make -C gpu-check gpu-check")


if __name__ == "__main__":
    main()
