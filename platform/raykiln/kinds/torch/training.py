"""The driver's side of `torch`."""

from dataclasses import dataclass
from typing import Any

from raykiln.engines.gradient.trainer import counted_in_steps
from raykiln.kinds.torch.settings import TorchJob
from raykiln.sdk import Attempt, train_on_ray


@dataclass(frozen=True)
class Findings:
    """What the preflight learned by building the task and taking a step."""

    samples: int
    first_sums: list[float]
    """By these a worker sees whether it has built the same data."""
    draws_in_backward: bool
    """Whether the global generators are still in use once the loss is computed."""
    form: dict[str, Any]
    meaning: dict[str, Any]
    """What a sample and an answer look like, for `predict`. As plain values, Ray Train passes them on without torch."""
    saved_parts: tuple[str, ...]
    """The task's parts that load without its function."""
    saved_globals: tuple[str, ...]
    """The variables that they read, and that importing their modules does not set as the function left them."""


def run(attempt: Attempt[TorchJob]) -> dict[str, Any]:
    return train_on_ray("raykiln.kinds.torch.task:UsersTask", counted_in_steps(attempt, attempt.data.samples))
