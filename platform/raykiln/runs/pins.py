"""Hold a setting that names something that moves, such as a hub's branch, to the version that the run first used."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from raykiln.runs.folder import RunFolder
from raykiln.spec.files import Model

LookUps = Mapping[str, Callable[[], str]]
"""By dotted key: a function that gives the setting's value, held to today's version."""


def choose_pins(folder: RunFolder, job: Model, look_ups: LookUps) -> dict[str, str]:
    """By key: what the run has settled on, or else the other trials of its sweep, or else today's version."""
    if not look_ups:
        return {}
    settled, parent = folder.settled(), folder.record().parent
    shared = folder.beside(parent).control / "pins" if parent else None

    def choose(key: str, look_up: Callable[[], str]) -> str:
        if shared is None or not shared.parent.names():  # A trial may be resumed after its sweep is deleted.
            return look_up()
        name = hashlib.sha256(f"{key} {functools.reduce(_inner, key.split('.'), job)}".encode()).hexdigest()[:32]
        if not shared.exists(name):
            with contextlib.suppress(FileExistsError):
                shared.write_json(name, look_up(), exclusive=True)
        return str(shared.read_json(name))

    return {key: settled.get(key) or choose(key, look_up) for key, look_up in look_ups.items()}


def as_pinned(folder: RunFolder, job: Model, look_ups: LookUps) -> Model:
    """The job with the versions that the run has used. It looks up nothing."""
    pins = {key: value for key, value in folder.settled().items() if key in look_ups}
    return with_pins(job, pins | {each.key: each.location for each in folder.record().inputs})


def with_pins(job: Model, pins: Mapping[str, str]) -> Model:
    for key, value in pins.items():
        job = _replaced(job, key.split("."), value)
    return job


def _inner(section: Any, name: str) -> Any:
    if isinstance(section, list):
        return section[int(name)]
    return section[name] if isinstance(section, dict) else getattr(section, name)


def _replaced(section: Any, path: list[str], value: str) -> Any:
    if not path:
        return value
    change = {path[0]: _replaced(_inner(section, path[0]), path[1:], value)}
    if isinstance(section, list):
        return [change.get(str(index), each) for index, each in enumerate(section)]
    return section | change if isinstance(section, dict) else section.model_copy(update=change)
