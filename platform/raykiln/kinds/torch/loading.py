"""Load batches ahead of the step. A batch is the same whoever loads it, and whenever."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from raykiln.engines.gradient.draws import seed_draws
from raykiln.errors import InputError
from raykiln.kinds.torch.batches import as_real, map_tensors, stack
from raykiln.kinds.torch.user_code import UserCode

_CPU = torch.device("cpu")


class Request(NamedTuple):
    epoch: int
    indices: tuple[int, ...]


@functools.lru_cache(2)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps this generator's numbers the same in every release.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(size)


def in_order(size: int, batch: int) -> list[Request]:
    return [Request(0, tuple(range(first, min(first + batch, size)))) for first in range(0, size, batch)]


class Source(Dataset[Any]):
    """A data set's batches. Loading one reseeds the global generators."""

    def __init__(
        self,
        data: Any,
        name: str,
        seed: int,
        collate: Callable[[list[Any]], Any] | None,
        real: torch.dtype,
        code: UserCode,
    ) -> None:
        self._data, self._name, self._seed, self._collate, self._real, self._code = (
            data,
            name,
            seed,
            collate,
            real,
            code,
        )
        self._drawn_from: set[str] = set()
        self._tensors, self._rows = _plain_tensors(data) if collate is None else ((), None)

    @property
    def is_instant(self) -> bool:
        return bool(self._tensors)

    def __getitem__(self, request: Request) -> Any:
        """An error is returned, as a loader's process would bury it in its own traceback."""
        try:
            return self.batch(request)
        except InputError as error:
            return error

    def batch(self, request: Request) -> Any:
        if self._tensors:
            rows = torch.tensor(request.indices) if self._rows is None else self._rows[list(request.indices)]
            return [as_real(each[rows], self._real) for each in self._tensors]
        samples = self.samples(request)
        if self._collate:
            self.reseed("collate", request.epoch, request.indices[0])
        return collated(samples, self._collate, self._real, self._code)

    def samples(self, request: Request) -> list[Any]:
        # Seeding takes longer than loading a small sample. So a generator is seeded for each sample only once the data
        # set is seen to draw from it, and the batch that shows this is loaded again.
        while True:
            self.reseed("batch", request.epoch, request.indices[0])
            before = generator_states()
            samples = None if self._drawn_from else self._all_at_once(request.indices)
            samples = samples or [self._sample(request.epoch, index) for index in request.indices]
            drawn_from = {name for name, state in generator_states().items() if state != before[name]}
            if drawn_from <= self._drawn_from:
                return samples
            self._drawn_from |= drawn_from

    def _all_at_once(self, indices: Sequence[int]) -> list[Any] | None:
        """None if one fails. It is then found one by one."""
        try:
            many = getattr(self._data, "__getitems__", None)
            return list(many(list(indices))) if many else [self._data[index] for index in indices]
        except Exception:
            return None

    def _sample(self, epoch: int, index: int) -> Any:
        seed_draws(_CPU, self._seed, self._name, "sample", epoch, index, only=self._drawn_from)
        try:
            return self._data[index]
        except (Exception, SystemExit):
            with self._code.blamed(f"loading {self._name}[{index}]"):
                raise

    def reseed(self, *occasion: int | str) -> None:
        seed_draws(_CPU, self._seed, self._name, *occasion)


def collated(samples: list[Any], collate: Callable[[list[Any]], Any] | None, real: torch.dtype, code: UserCode) -> Any:
    with code.blamed("collate" if collate else "stacking the samples"):
        return collate(samples) if collate else stack(samples, real)


def _plain_tensors(data: Any) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None]:
    """A TensorDataset's, with the rows that a Subset takes. A whole batch is then one look-up in each."""
    if type(data) is Subset and type(data.dataset) is TensorDataset:
        return data.dataset.tensors, torch.as_tensor(data.indices, dtype=torch.int64)
    return (data.tensors if type(data) is TensorDataset else ()), None


def generator_states() -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    numpy = np.asarray(words).tobytes(), rest
    return {"torch": torch.get_rng_state().numpy().tobytes(), "python": random.getstate(), "numpy": numpy}


class Feed:
    """Gives the batches of `requests` in their order.

    Processes load at any time. A thread shares the global generators with the model, so it loads only between
    `load_next` and `wait`: during the backward pass and the update.
    """

    def __init__(self, source: Source, requests: Callable[[], Iterator[Request]], processes: int, device: torch.device):
        self._source, self._device = source, device
        self._requests = requests()
        self._thread, self._next = ThreadPoolExecutor(1), list[Future[Any]]()
        self._from_processes: Iterator[Any] | None = None
        if processes:
            loader = DataLoader(
                source,
                batch_size=None,
                sampler=requests(),
                collate_fn=_as_it_is,
                num_workers=processes,
                pin_memory=device.type != "cpu",
                multiprocessing_context="fork",  # A task's lambdas and local classes cannot be pickled.
                generator=torch.Generator(),
            )
            self._from_processes = iter(loader)

    def take(self) -> Any:
        if self._from_processes is None:
            return self._next.pop().result() if self._next else self._load(next(self._requests))
        if isinstance(batch := next(self._from_processes), InputError):
            raise batch
        return batch

    def load_next(self) -> None:
        if self._from_processes is None and not self._source.is_instant and (request := next(self._requests, None)):
            self._next.append(self._thread.submit(self._load, request))

    def wait(self) -> None:
        if self._next:
            wait(self._next)

    def close(self) -> None:
        self._thread.shutdown()
        self._from_processes = None  # Its processes end with it.

    def _load(self, request: Request) -> Any:
        batch = self._source.batch(request)
        if self._device.type == "cpu":
            return batch
        with torch.get_device_module(self._device).device(self._device):  # A new thread would open the first GPU.
            return map_tensors(lambda each: each.pin_memory() if each.is_cpu and not each.is_sparse else each, batch)


def _as_it_is(batch: Any) -> Any:
    return batch
