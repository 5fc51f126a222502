"""`stage`: a named step whose output is cached by the content of its inputs and by its code."""

import logging
import mmap
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import cloudpickle

from raykiln.engines.tasks.context import current_work
from raykiln.engines.tasks.digests import digest_of
from raykiln.engines.tasks.items import seeded_call
from raykiln.errors import TrainingError
from raykiln.storage.cache import cached
from raykiln.storage.store import Store, open_store

logger = logging.getLogger(__name__)

Output = TypeVar("Output")

_VALUE_FILE = "value.pickle"
_LEAST_MAPPED_BYTES = 1 << 20


def stage(
    name: str, function: Callable[..., Output], *inputs: Any, seed: int = 0, cache: Store | None = None
) -> Output:
    """`function(*inputs)`, or what it gave to any earlier run with the same inputs and code.

    Its random draws follow from `seed` and not from the job's, so that runs with different seeds share it. A preflight
    gives its `cache`. With neither that nor a run, nothing is kept.
    """
    work = current_work("stage")
    record = work.attempt.folder.record() if work.attempt else None
    if (cache := cache or (open_store(record.submission.cache) if record else None)) is None:
        return seeded_call(replace(work, key=(seed, name)), function, *inputs)
    try:
        digest = digest_of(name, seed, record and record.code_digest, function, *inputs, outside=True)
    except (TypeError, pickle.PicklingError) as error:
        raise TrainingError(
            f"The stage {name} cannot tell when its inputs change: {error}. Pass plain data."
        ) from error
    key, computed = f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}-{digest}", []
    inner = replace(work, key=(seed, name), saved=work.saved and work.saved / key)

    def build(folder: Store) -> None:
        logger.info("Computing the stage %s.", name)
        computed.append(True)
        _write(folder, seeded_call(inner, function, *inputs), name)

    folder = cached(cache / "stages", key, build)
    if not computed:
        logger.info("The stage %s is in the cache, at %s.", name, folder)
    if work.lead and work.saved:
        work.saved.remove(key)  # The cache now has all that its maps had finished.
        work.saved.write(f"{key}/0+1", b"", durable=False)
        work.lead.advance(1, 0)
        work.stop_if_asked()
    # Also just after it was computed, so that the first run gets what later ones do.
    return _read(folder)


def _write(folder: Store, value: Any, name: str) -> None:
    large: list[pickle.PickleBuffer] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        large.extend([buffer] * (buffer.raw().nbytes >= _LEAST_MAPPED_BYTES))
        return buffer.raw().nbytes < _LEAST_MAPPED_BYTES

    try:
        with folder.writing(_VALUE_FILE) as path, path.open("wb") as file:
            cloudpickle.dump(value, file, protocol=5, buffer_callback=is_small)
    except (TypeError, pickle.PicklingError) as error:
        raise TrainingError(f"The output of the stage {name} cannot be kept: {error}. Return plain data.") from error
    for index, buffer in enumerate(large):
        folder.write_chunks(f"array-{index:06}", [buffer.raw()])


def _read(folder: Store) -> Any:
    """Large arrays are mapped, so only the parts that are used take memory. A change to one stays in this process."""
    buffers = []
    for name in (each for each in folder.names() if each != _VALUE_FILE):
        with folder.path(name).open("rb") as file:
            buffers.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    with folder.path(_VALUE_FILE).open("rb") as file:
        return pickle.load(file, buffers=buffers)
