"""Read an MJCF file with its includes and assets, into files that need no other."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mujoco

from raykiln import sdk

MAIN_FILE = "model.xml"
MOST_BYTES = 256 << 20


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, mujoco.FatalError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise sdk.InputError.at("scene.file", f"MuJoCo cannot read {file}: {cause}. Correct the file.") from None


def parts_of(file: Path) -> list[Path]:
    """The file, and those of its includes and assets that exist."""
    if not file.is_file():
        raise sdk.InputError.at("scene.file", f"there is no file {file}. Give an MJCF file, or push or grasp.")
    if file.suffix != ".xml":
        raise sdk.InputError.at("scene.file", f"{file} must be MJCF, with the ending .xml in small letters. Rename it.")
    with _reading(file):
        named = {Path(os.path.abspath(each)) for each in mujoco.mju_getXMLDependencies(str(file))}
    parts = [file, *sorted(each for each in named - {file} if each.is_file())]
    if (size := sum(each.stat().st_size for each in parts)) > MOST_BYTES:
        problem = f"{file} and its assets take {size >> 20} MiB, and the limit is {MOST_BYTES >> 20}."
        raise sdk.InputError.at("scene.file", f"{problem} Leave out the meshes and textures that are only drawn.")
    return parts


def bundle(file: Path) -> dict[str, bytes]:
    """By name: one XML file, and the assets. MuJoCo writes its numbers with six digits."""
    parts_of(file)
    with _reading(file), tempfile.TemporaryDirectory(prefix="raykiln-scene-") as scratch:
        spec = mujoco.MjSpec.from_file(str(file))
        spec.encode(packed := os.path.join(scratch, "scene.mjz"), spec.compile())
        with zipfile.ZipFile(packed) as archive:
            return {name: archive.read(name) for name in sorted(archive.namelist())}


def spec_of(files: Mapping[str, bytes]) -> Any:
    assets = {name: content for name, content in files.items() if name != MAIN_FILE}
    return mujoco.MjSpec.from_string(files[MAIN_FILE].decode(), assets=assets)


def find(model: Any, key: str, name: str, *sorts: str) -> tuple[str, int]:
    """The first of the `sorts`, such as body, that has a part of this name; and that part's number."""
    counts = {"body": model.nbody, "site": model.nsite, "actuator": model.nactuator, "key": model.nkey}
    names = {sort: [getattr(model, sort)(index).name for index in range(counts[sort])] for sort in sorts}
    for sort in sorts:
        if name in names[sort]:
            return sort, names[sort].index(name)
    others = [each for sort in sorts for each in names[sort] if each and each != "world"]
    advice = sdk.suggest(name, others) if others else "Add one."
    raise sdk.InputError.at(f"scene.{key}", f"the scene has no {' or '.join(sorts)} {name!r}. {advice}")
