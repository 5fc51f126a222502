"""`fit`: plain PyTorch training of a small model in one process, with early stopping."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raykiln.engines.devices import current_gpu
from raykiln.engines.tasks.context import Work, current_work, has_gpu
from raykiln.errors import Diverged, TrainingError
from raykiln.runs.journal import Journal

logger = logging.getLogger(__name__)

Network = TypeVar("Network", bound=nn.Module)
Loss = Callable[..., Tensor]

_LOOK_SECONDS = 0.5


class Epoch(NamedTuple):
    number: int
    train_loss: float
    val_loss: float | None


@dataclass(frozen=True)
class Fitted(Generic[Network]):
    model: Network
    """With the weights of `best`, in eval mode, on the device that it came from."""
    best: Epoch
    """The epoch with the least validation loss, or without validation rows the last. 0 is the untrained model."""
    history: list[Epoch]
    stopped_early: bool
    """False if it used all its epochs, so that more might help."""

    def log(self, journal: Journal, name: str = "") -> None:
        """The losses by epoch, as `train/loss` and `val/loss`. With a `name`, only the latter, as `val/loss/<name>`."""
        for epoch in self.history:
            losses = {} if name else {"train/loss": epoch.train_loss}
            losses |= {} if epoch.val_loss is None else {f"val/loss/{name}".rstrip("/"): epoch.val_loss}
            journal.log(epoch.number, losses)


def worker_device() -> torch.device:
    """The worker's GPU if it has one, and else the CPU."""
    return (current_gpu() if has_gpu(current_work("worker_device")) else None) or torch.device("cpu")


def supervised_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy if `y` is class indices, and else the mean squared error."""
    output = model(x)
    if not y.is_floating_point():
        if output.ndim < 2 or output.shape[1] < 2:
            advice = "Give a score for each class, or targets that are floats."
            raise TrainingError(f"The targets are integers, and so classes, and the model gives one number. {advice}")
        return nn.functional.cross_entropy(output, y.long())
    if output.numel() != y.numel():
        shapes = f"{tuple(output.shape[1:])} for a row, and its target has {tuple(y.shape[1:])}"
        raise TrainingError(f"The model gives a shape of {shapes}. Make them agree, or give class indices as integers.")
    return nn.functional.mse_loss(output.reshape(y.shape), y)


def fit(
    model: Network,
    train: Sequence[Any],
    val: Sequence[Any] | float | None = 0.1,
    *,
    loss: Loss = supervised_loss,
    epochs: int = 200,
    steps: int | None = None,
    patience: int | None = 20,
    batch: int | None = 128,
    lr: float = 1e-3,
    weight_decay: float = 0.0,
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None,
    cosine: bool = False,
    clip: float | None = None,
) -> Fitted[Network]:
    """Train `model` in place on `train`, a tuple of arrays with one row for each sample.

    `val` is another such tuple, or the share of `train` to hold out. `loss(model, *batch)` is a mean over the batch.
    `steps` stands in for `epochs`, which are then the fewest that make so many steps.
    Training ends after `patience` epochs with no better validation loss. The optimiser is AdamW unless one is given.
    """
    work, device = current_work("fit"), worker_device()
    if (first := next(model.parameters(), None)) is None:
        raise TrainingError("The model has no parameters to fit. Keep its layers in attributes or an nn.ModuleList.")
    home, rows = first.device, _tensors(train, "train", first.dtype, device)
    held_out: list[Tensor] | None
    if isinstance(val, int | float):
        rows, held_out = _split(rows, val)
    else:
        held_out = None if val is None else _tensors(val, "val", first.dtype, device)
    if steps:
        epochs = math.ceil(steps / math.ceil(len(rows[0]) / (batch or len(rows[0]))))
    try:
        trained = [each for each in model.to(device).parameters() if each.requires_grad]
        update = optimizer(trained) if optimizer else torch.optim.AdamW(trained, lr, weight_decay=weight_decay)
        trainer = _Trainer(model, loss, update, batch, clip, work)
        best, history, early = trainer.run(rows, held_out, epochs, patience, cosine)
    finally:
        model.zero_grad()
        model.to(home).eval()
    return Fitted(model, best, history, early)


def _tensors(arrays: Sequence[Any], name: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise TrainingError(f"fit's {name} is {type(arrays).__name__}. Give a tuple of arrays, such as (x, y) or (x,).")
    # A copy, as torch takes neither read-only arrays nor negative strides.
    tensors = [each.detach() if isinstance(each, Tensor) else torch.from_numpy(np.array(each)) for each in arrays]
    if len(lengths := {len(each) for each in tensors}) > 1 or 0 in lengths:
        counts = " and ".join(f"{len(each):,}" for each in tensors)
        raise TrainingError(f"The arrays of fit's {name} have {counts} rows. Give each one row for each sample.")
    return [each.to(device, dtype if each.is_floating_point() else each.dtype) for each in tensors]


def _split(rows: list[Tensor], share: float) -> tuple[list[Tensor], list[Tensor]]:
    if not 0 < share < 1 or (count := len(rows[0])) < 2:
        problem = f"fit cannot hold out a share of {share:g} of {len(rows[0]):,} rows."
        raise TrainingError(f"{problem} Give a share between 0 and 1, or val=None.")
    order, cut = torch.randperm(count).to(rows[0].device), min(max(1, round(share * count)), count - 1)
    return [each[order[cut:]] for each in rows], [each[order[:cut]] for each in rows]


@dataclass
class _Trainer:
    model: nn.Module
    loss: Loss
    optimizer: torch.optim.Optimizer
    batch: int | None
    clip: float | None
    work: Work
    looked_at: float = 0.0

    def run(
        self, rows: list[Tensor], held_out: list[Tensor] | None, epochs: int, patience: int | None, cosine: bool
    ) -> tuple[Epoch, list[Epoch], bool]:
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, epochs) if cosine else None
        history = [best := Epoch(0, self._score(rows), self._score(held_out) if held_out else None)]
        weights, early = copy.deepcopy(self.model.state_dict()), False
        for number in range(1, epochs + 1):
            now = Epoch(number, self._train(rows), self._score(held_out) if held_out else None)
            if not math.isfinite(now.train_loss + (now.val_loss or 0)):
                if not (held_out and best.number):
                    advice = "Lower the learning rate, and check that the data has no NaN."
                    raise Diverged(f"The loss of fit is not finite in epoch {number}. {advice}")
                logger.warning("The loss of fit is not finite in epoch %d. It keeps epoch %d.", number, best.number)
                early = True
                break
            history.append(now)
            if now.val_loss is None:
                best = now
            elif best.val_loss is None or math.isnan(best.val_loss) or now.val_loss < best.val_loss:
                best, weights = now, copy.deepcopy(self.model.state_dict())
            elif early := patience is not None and number - best.number >= patience:
                break
            if schedule:
                schedule.step()
        if held_out:
            self.model.load_state_dict(weights)
        return best, history, early

    def _batches(self, order: Tensor) -> tuple[Tensor, ...]:
        """Of nearly equal size: a last one of a single row would make a wild step, and BatchNorm refuses it."""
        return order.tensor_split(math.ceil(len(order) / (self.batch or len(order))))

    def _train(self, rows: list[Tensor]) -> float:
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=rows[0].device)
        # Drawn on the CPU, so that a GPU sees the same batches.
        for chosen in self._batches(torch.randperm(len(rows[0])).to(total.device)):
            total += self._step([each[chosen] for each in rows]) * len(chosen)
            if time.monotonic() - self.looked_at > _LOOK_SECONDS:
                self.work.stop_if_asked()
                self.looked_at = time.monotonic()
        return total.item() / len(rows[0])

    def _step(self, batch: list[Tensor]) -> Tensor:
        def closure() -> Any:
            self.optimizer.zero_grad()
            (value := self.loss(self.model, *batch)).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            return value.detach()

        return torch.as_tensor(self.optimizer.step(closure))

    def _score(self, rows: list[Tensor]) -> float:
        """Gradients stay on, as a flow's loss or a PDE's takes them with respect to its inputs."""
        self.model.eval()
        parts = self._batches(torch.arange(len(rows[0]), device=rows[0].device))
        sums = [self.loss(self.model, *(each[part] for each in rows)).detach().double() * len(part) for part in parts]
        return torch.stack(sums).sum().item() / len(rows[0])
