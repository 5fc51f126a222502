"""The loss and the metrics of a model on a data set, in which each sample counts once."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raykiln.engines.gradient.process_groups import World
from raykiln.errors import InputError
from raykiln.kinds.torch.batches import describe, leaves, map_leaves, map_tensors
from raykiln.kinds.torch.user_code import UserCode

MOST_KEPT_BYTES = 512 << 20
BY_BATCH = (
    "The metrics are means over batches, weighted by their samples, as the outputs and targets are not tensors of one "
    f"shape, or take over {MOST_KEPT_BYTES >> 20} MiB. That is exact for a mean over samples, and not for F1 or AUC."
)

Function = Callable[[Any, Any], Any]


def mean_loss(loss: Function, output: Any, target: Any, code: UserCode) -> Tensor:
    try:
        value = loss(output, target)
    except Exception:
        with code.blamed(f"loss({describe(output)}, {describe(target)})"):
            raise
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        raise InputError.at(code.key, f"the loss returned {describe(value)}. Return a tensor: the mean over the batch.")
    return value.mean() if value.dim() else value


def without_caches(answer: Any) -> Any:
    """A Hugging Face decoder's output has the keys and values of every layer, which no metric wants."""
    return map_leaves(lambda each: None if hasattr(each, "get_seq_length") else each, answer)


def layout(answer: Any, rows: int) -> list[Any] | None:
    """What must be the same in batches that are joined. None if this one cannot be."""
    parts = [each for each in leaves(answer) if each is not None]
    if all(isinstance(each, Tensor) and each.shape[:1] in ((), (rows,)) for each in parts):
        return [[each.dim(), *each.shape[1:]] for each in parts]
    return None


def size_of(answer: Any) -> int:
    return sum(each.nbytes for each in leaves(answer) if isinstance(each, Tensor))


class _Kept(NamedTuple):
    number: int
    rows: int
    answer: tuple[Any, Any]


class Scores:
    """A metric is called once, on the whole set, so that F1 and AUC are right too. Else it is called on each batch."""

    def __init__(self, loss: Function, metrics: Mapping[str, Function], code: UserCode) -> None:
        self._loss, self._metrics, self._code = loss, metrics, code
        self._losses: list[tuple[int, Tensor]] = []
        self._kept: list[_Kept] = []
        self._by_batch: list[tuple[int, dict[str, float]]] = []
        self._layout: list[Any] | None = None
        self._bytes = 0
        self.whole = True

    def add(self, number: int, rows: int, output: Any, target: Any) -> None:
        """`number` is the batch's place in the set."""
        self._losses.append((rows, mean_loss(self._loss, output, target, self._code)))
        if not self._metrics:
            return
        # A copy, as a view such as the last token's logits would keep all that it is cut from.
        answer = map_tensors(lambda each: each.to("cpu", copy=True), without_caches((output, target)))
        self._kept.append(_Kept(number, rows, answer))
        own, self._bytes = layout(answer, rows), self._bytes + size_of(answer)
        self.whole &= own is not None and self._layout in (None, own) and self._bytes <= MOST_KEPT_BYTES
        self._layout = own
        if not self.whole:
            self._score_each()

    def totals(self, world: World | None = None) -> dict[str, float]:
        """All workers call it together. The first has the first batch."""
        gather: Callable[[Any], list[Any]] = world.gather_objects if world and world.size > 1 else lambda own: [own]
        own = [(rows, {"loss": loss.item()}) for rows, loss in self._losses]
        losses, wholes, layouts, sizes = zip(*gather([own, self.whole, self._layout, self._bytes]), strict=True)
        totals = _weighted([each for part in losses for each in part])
        if not self._metrics:
            return totals
        self.whole = (
            all(wholes) and all(each in (None, layouts[0]) for each in layouts) and sum(sizes) <= MOST_KEPT_BYTES
        )
        if not self.whole:
            self._score_each()
            return totals | _weighted([each for part in gather(self._by_batch) for each in part])
        parts = gather([(each.number, each.rows, leaves(each.answer)) for each in self._kept])
        batches = sorted((each for part in parts for each in part), key=lambda each: each[0])
        scores = self._score(self._joined(batches)) if world is None or world.leads else {}
        return totals | (world.from_leader(scores) if world else scores)

    def _joined(self, batches: list[Any]) -> tuple[Any, Any]:
        rows = torch.tensor([each[1] for each in batches])

        def join(parts: tuple[Any, ...]) -> Tensor | None:
            if parts[0] is None:
                return None
            # A single number, such as the loss in a Hugging Face model's output, is a batch's mean.
            return torch.cat(parts) if parts[0].dim() else (torch.stack(parts) * rows).sum() / rows.sum()

        joined = map(join, zip(*(each[2] for each in batches), strict=True))
        return map_leaves(lambda _: next(joined), self._kept[0].answer)

    def _score_each(self) -> None:
        self._by_batch += [(each.rows, self._score(each.answer)) for each in self._kept]
        self._kept = []

    def _score(self, answer: tuple[Any, Any]) -> dict[str, float]:
        return {name: metric_value(name, metric, answer, self._code) for name, metric in self._metrics.items()}


def metric_value(name: str, metric: Function, answer: tuple[Any, Any], code: UserCode) -> float:
    with code.blamed(f"the metric {name}({describe(answer[0])}, {describe(answer[1])})"):
        value = metric(*answer)
        if isinstance(metric, torch.nn.Module) and hasattr(metric, "reset"):  # One of torchmetrics keeps all it sees.
            metric.reset()  # type: ignore[operator]
    try:
        return torch.as_tensor(value, dtype=torch.float64).mean().item()
    except (TypeError, ValueError, RuntimeError):
        raise InputError.at(code.key, f"the metric {name} returned {describe(value)}. Return one number.") from None


def _weighted(batches: list[tuple[int, dict[str, float]]]) -> dict[str, float]:
    """`fsum` gives the same sum in any order, and so on any number of workers."""
    samples, totals = sum(rows for rows, _ in batches), {}
    for name in batches[0][1]:
        parts = [rows * values[name] for rows, values in batches]
        totals[name] = math.fsum(parts) / samples if all(map(math.isfinite, parts)) else sum(parts)
    return totals
