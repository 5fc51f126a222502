"""Training a small model on the base's cached pass, with early stopping."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.llm.plugin.base_pass import BasePass
from raykiln.kinds.llm.plugin.settings import Training
from raykiln.kinds.llm.plugin.steering import Steering
from raykiln.kinds.llm.plugin.vocabulary import Row

_WARMUP_STEPS = 40
_AVERAGED_SHARE = 0.15
"""The average of the weights reaches back over about this share of the steps so far."""


@dataclass(frozen=True)
class Dataset:
    """The training rows and then the validation rows, with the base's pass over all."""

    rows: Sequence[Row]
    base: BasePass
    train_rows: int

    @property
    def val(self) -> range:
        return range(self.train_rows, len(self.rows))

    def log_probs(self, steering: Steering, chosen: Sequence[int]) -> Tensor:
        cached = self.base.log_probs[self.base.lines_of(chosen)]
        return steering.scored_tokens([self.rows[index] for index in chosen], cached)

    def base_log_probs(self, chosen: Sequence[int]) -> Tensor:
        return torch.tensor(self.base.log_probs[self.base.lines_of(chosen), -1])

    def for_fit(self, part: range) -> tuple[np.ndarray, np.ndarray]:
        """Each row's index and a weight, with which `fit`'s mean over rows is the mean over tokens."""
        tokens = self.base.starts[part.stop] - self.base.starts[part.start]
        return np.array(part), np.full(len(part), len(part) / tokens)


class Trained(NamedTuple):
    steering: Steering
    weight_decay: float
    val_loss: float
    best_epoch: int
    curve: list[tuple[int, float, float]]
    """Each epoch's number, training loss and validation loss."""


class _Averaged(nn.Module):
    """It trains one copy and scores a running average of it.

    That does the work of a decaying rate, which would need to know the step at which early stopping comes.
    """

    def __init__(self, start: Steering) -> None:
        super().__init__()
        self.live, self.average = copy.deepcopy(start).requires_grad_(True), copy.deepcopy(start).requires_grad_(False)

    @torch.no_grad()
    def update(self, step: int) -> None:
        for average, live in zip(self.average.parameters(), self.live.parameters(), strict=True):
            average.lerp_(live, min(1.0, 1 / (_AVERAGED_SHARE * step)))


def train(steering: Steering, data: Dataset, settings: Training, weight_decay: float) -> Trained:
    """It leaves `steering` as it is."""
    both, steps = _Averaged(steering), itertools.count(1)

    def loss(model: _Averaged, chosen: Tensor, weights: Tensor) -> Tensor:
        with torch.set_grad_enabled(model.training):
            log_probs = data.log_probs(model.live if model.training else model.average, chosen.tolist())
            return -log_probs.sum() * weights[0] / len(chosen)

    def after_step(adamw: torch.optim.Optimizer, *_: object) -> None:
        both.update(step := next(steps))
        adamw.param_groups[0]["lr"] = settings.lr * min(1.0, (step + 1) / _WARMUP_STEPS)

    def optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        adamw = torch.optim.AdamW(parameters, settings.lr / _WARMUP_STEPS, weight_decay=weight_decay)
        adamw.register_step_post_hook(after_step)
        return adamw

    fitted = sdk.fit(
        both,
        data.for_fit(range(data.train_rows)),
        data.for_fit(data.val),
        loss=loss,
        optimizer=optimizer,
        epochs=settings.epochs,
        patience=settings.patience,
        batch=settings.batch,
        clip=1.0,
    )
    curve = [(epoch.number, epoch.train_loss, epoch.val_loss or 0.0) for epoch in fitted.history]
    return Trained(both.average, weight_decay, fitted.best.val_loss or 0.0, fitted.best.number, curve)
