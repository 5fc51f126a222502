"""`map`: a function over items on the job's workers, with one answer on any number of them, and after a kill.

Items go out in batches of a fraction of a second, or singly if they take longer. A worker saves each batch's results
in the run's folder before it takes the next.
"""

import bdb
import contextlib
import functools
import hashlib
import io
import logging
import marshal
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from raykiln.engines.tasks.context import Lead, Work, apart, current_work, seed_globals, working
from raykiln.engines.tasks.digests import digest_of
from raykiln.errors import RaykilnError, Stopped, TrainingError, hardware_fault, is_out_of_memory
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCH_SECONDS, _BUCKET_BATCH_SECONDS = 0.25, 2.0
_BATCH_BYTES, _BUCKET_BATCH_BYTES = 64 << 10, 8 << 20
"""Ray passes over 100 KiB through its object store, which frees it late. In a bucket, few writes matter more."""
_MOST_BATCH_ITEMS = 128
_CHECKSUM_BYTES = 32


def map_items(function: Callable[[Item], Result], items: Iterable[Item], *, name: str | None = None) -> list[Result]:
    """`[function(item) for item in items]`, spread over the workers.

    The global random generators are seeded for each item, from the job's seed, `name` and the item's index. `name` is
    the function's unless it is given. The function must leave all that it shares with other items unchanged.
    """
    work, name = current_work("map"), name or name_of(function)
    listed = items if isinstance(items, list | tuple | range) else list(items)
    inner = Work((*work.key, name), work.attempt and replace(work.attempt, data=None))
    if work.lead is None or work.saved is None:
        return [seeded_call(_for_item(inner, index), function, item) for index, item in enumerate(listed)]
    code, buffers = _packed(function, f"The function of the map {name}")
    with _refusing_the_unpicklable(f"The work of the map {name}"):
        saved = work.saved / digest_of(inner.key, function, listed, outside=False)
    return _spread(MapTask(name, inner, code, buffers, saved), listed, work, work.lead)


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def seeded_call(work: Work, function: Callable[..., Result], *arguments: Any) -> Result:
    with apart(work):
        return _seeded(work, function, *arguments)


def _seeded(work: Work, function: Callable[..., Result], *arguments: Any) -> Result:
    had_torch = "torch" in sys.modules
    with working(work):
        seed_globals(work)
        result = function(*arguments)
    if had_torch or "torch" not in sys.modules:
        return result
    logger.info("%s runs again, as torch was imported too late to be seeded. Import it at the top.", name_of(function))
    return seeded_call(work, function, *arguments)


def _for_item(work: Work, index: int) -> Work:
    return replace(work, key=(*work.key, index))


class Batch(NamedTuple):
    indices: range
    items: bytes
    given_at: float


class Finished(NamedTuple):
    batch: Batch
    results: list[bytes]
    """Of its first items, or of all."""


@dataclass(frozen=True)
class MapTask:
    """What a worker needs for one map."""

    name: str
    work: Work
    code: bytes
    buffers: list[np.ndarray]
    """The arrays that the function holds. The workers of a node share one copy, which they cannot write to."""
    saved: Store

    @property
    def batch_seconds(self) -> float:
        return _BUCKET_BATCH_SECONDS if self.saved.remote else _BATCH_SECONDS

    @functools.cached_property
    def function(self) -> Callable[[Any], Any]:
        return pickle.loads(self.code, buffers=[each.data.toreadonly() for each in self.buffers])

    def run(self, indices: range, items: bytes) -> list[bytes]:
        """It leaves the rest of a batch whose items prove slower than those before, for any worker to take."""
        function, results, began = self.function, list[bytes](), time.monotonic()
        try:
            with apart(self.work):
                for index, item in zip(indices, pickle.loads(items), strict=True):
                    with self._blaming(index):
                        result = _seeded(_for_item(self.work, index), function, item)
                    with _refusing_the_unpicklable(f"The result of item {index} of the map {self.name}"):
                        results.append(_dumps(result))
                    if time.monotonic() - began > self.batch_seconds:
                        break
        finally:
            if results:
                data = pickle.dumps((indices.start, results))
                name = f"{indices.start}+{len(results)}"
                self.saved.write(name, hashlib.sha256(data).digest() + data, durable=False)
        return results

    @contextlib.contextmanager
    def _blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except (RaykilnError, Stopped, bdb.BdbQuit):
            raise
        except Exception as error:
            if fault := hardware_fault(str(error)):
                raise fault from error
            if is_out_of_memory(error):
                raise
            logger.error("Item %d of the map %s failed.", index, self.name, exc_info=error)
            raise TrainingError(
                f"Item {index} of the map {self.name} raised {type(error).__name__}: {error}"
            ) from error


class Batches:
    """The items that are still to do. A batch grows while its items are quick, and shrinks toward the end."""

    def __init__(self, task: MapTask, items: Sequence[Any], missing: Iterable[range], workers: int) -> None:
        self._task, self._items, self._waiting, self._workers, self._size = task, items, deque(missing), workers, 1
        self.left = sum(map(len, self._waiting))

    def take(self) -> Batch | None:
        if not self._waiting:
            return None
        first, size = self._waiting.popleft(), max(1, min(self._size, self.left // (2 * self._workers)))
        indices = first[:size]
        self._put_back(first[size:])
        with _refusing_the_unpicklable(f"An item of the map {self._task.name}"):
            return Batch(indices, _dumps(self._items[indices.start : indices.stop]), time.monotonic())

    def note(self, finished: Finished) -> None:
        batch, count = finished.batch, len(finished.results)
        self._put_back(batch.indices[count:])
        self.left -= count
        fitting = count * self._task.batch_seconds / max(time.monotonic() - batch.given_at, 1e-6)
        most_bytes = _BUCKET_BATCH_BYTES if self._task.saved.remote else _BATCH_BYTES
        small = count * most_bytes // (len(batch.items) + sum(map(len, finished.results)))
        self._size = max(1, min(2 * self._size, int(fitting), small, _MOST_BATCH_ITEMS))

    def _put_back(self, indices: range) -> None:
        if indices:
            self._waiting.appendleft(indices)


class ThisProcess:
    """The pool of a job with one worker."""

    size = 1

    def run(self, task: MapTask, batches: Batches) -> Generator[Finished | None, None, None]:
        while batch := batches.take():
            yield Finished(batch, task.run(batch.indices, batch.items))


def _spread(task: MapTask, items: Sequence[Any], work: Work, lead: Lead) -> list[Any]:
    results: list[Any] = [None] * len(items)
    batches = Batches(task, items, _restore(task.saved, results), lead.pool.size)
    to_do, began = batches.left, time.monotonic()
    if to_do < len(items):
        logger.info("The map %s goes on: %d of its %d items are done.", task.name, len(items) - to_do, len(items))
    lead.advance(len(items) - to_do, to_do)
    work.stop_if_asked()
    with contextlib.closing(lead.pool.run(task, batches)) as ending:
        for finished in ending:
            if finished:
                _place(results, finished.batch.indices.start, finished.results)
                batches.note(finished)
                pace = (time.monotonic() - began) / (to_do - batches.left)
                lead.advance(len(finished.results), batches.left, pace * batches.left)
            work.stop_if_asked()
    return results


def _restore(saved: Store, results: list[Any]) -> list[range]:
    """Fill in what earlier attempts finished, and give the indices that are missing."""
    spans = []
    for name in saved.names():
        content = memoryview(saved.read(name))
        if hashlib.sha256(data := content[_CHECKSUM_BYTES:]).digest() != content[:_CHECKSUM_BYTES]:
            logger.warning("%s is damaged, so its items are computed again.", saved / name)
            continue
        start, found = pickle.loads(data)
        _place(results, start, found)
        spans.append((start, start + len(found)))
    missing, reached = [], 0
    for start, end in sorted([*spans, (len(results), len(results))]):
        missing += [range(reached, start)] * (start > reached)
        reached = max(reached, end)
    return missing


def _place(results: list[Any], start: int, pickles: list[bytes]) -> None:
    results[start : start + len(pickles)] = map(pickle.loads, pickles)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file's name from a closure, and with it the lines of tracebacks and the breakpoints.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: Any, take_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=take_buffer).dump(value)
    return stream.getvalue()


def _packed(function: Any, what: str) -> tuple[bytes, list[np.ndarray]]:
    buffers: list[pickle.PickleBuffer] = []
    with _refusing_the_unpicklable(what):
        code = _dumps(function, buffers.append)
    return code, [np.frombuffer(each.raw(), np.uint8) for each in buffers]


@contextlib.contextmanager
def _refusing_the_unpicklable(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, pickle.PicklingError) as error:
        advice = "Leave out open files, locks and the journal, and pass plain data."
        raise TrainingError(f"{what} cannot go between workers: {error}. {advice}") from error
