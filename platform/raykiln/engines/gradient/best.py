"""Which validation of a run is the best by its kind's objective, and how long it has stood."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.settings import GradientJob
from raykiln.errors import StorageError
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import BEST, FINISHED, Checkpoint
from raykiln.runs.trained import BEST_STEP

logger = logging.getLogger(__name__)


@dataclass
class _Held:
    step: int
    attempt: int
    validation: dict[str, float]
    validations_since: int = 0


class Best:
    """Every checkpoint holds its state, so a resumed run chooses as an unbroken one. All workers call it together."""

    def __init__(self, attempt: Attempt[GradientJob], world: World) -> None:
        self._attempt, self._world, checkpoint = attempt, world, attempt.checkpoint
        self._held = _Held(**saved) if checkpoint and (saved := checkpoint.state.get(BEST)) else None
        if checkpoint and not checkpoint.state.get(FINISHED):
            self._forget_if_lost(checkpoint.step, f"The model will be the best after step {checkpoint.step}.")

    def _forget_if_lost(self, step: int, outcome: str) -> bool:
        if self._held is None or self._held.step == step:
            return False
        lost = self._world.leads and self._attempt.folder.checkpoints.best_in(self.state()) is None
        if lost:
            logger.warning("The best checkpoint, of step %d, is damaged or gone. %s", self._held.step, outcome)
        if lost := bool(self._world.from_leader(lost)):
            self._held = None
        return lost

    def replace_if_lost(self, step: int, validation: Mapping[str, float]) -> None:
        """Call it at the last step, with no checkpoint under way, so that the result is that of a model that exists."""
        if self._forget_if_lost(step, f"The model is that of step {step}."):
            self.consider(step, validation)

    def consider(self, step: int, validation: Mapping[str, float]) -> bool:
        """Whether it is the best so far. The caller then saves a checkpoint. Of equals, the first stays."""
        if self._attempt.objective is None:
            return False
        (metric, mode), held = self._attempt.objective, self._held
        sign = 1 if mode == "min" else -1
        better = metric in validation and (held is None or sign * validation[metric] < sign * held.validation[metric])
        # Workers that differed in the last bit would wait for each other for ever.
        if self._world.from_leader(better):
            self._held = _Held(step, self._attempt.number, dict(validation))
            return True
        if held:
            held.validations_since += 1
        return False

    def out_of_patience(self, step: int) -> bool:
        patience, held = self._attempt.job.train.patience, self._held
        if not (patience and held and held.validations_since >= patience):
            return False
        if self._world.leads:
            logger.info("Step %d: no better validation since step %d, so train.patience ends the run.", step, held.step)
        return True

    def result(self, latest: Mapping[str, float]) -> dict[str, Any]:
        """The scores of the run's model."""
        scores = self._held.validation if self._held else latest
        named = {name.replace("/", "_"): value for name, value in scores.items()}
        return named | ({BEST_STEP: self._held.step} if self._held else {})

    def state(self) -> dict[str, Any]:
        return {BEST: asdict(self._held)} if self._held else {}


def best_checkpoint(attempt: Attempt[GradientJob], last: Checkpoint) -> Checkpoint:
    """That of a run which has ended at `last`."""
    if best := last if last.is_model else attempt.folder.checkpoints.model_as_of(last):
        return best
    found = f"The best checkpoint, of step {last.state[BEST]['step']}, is damaged or gone from {last.store.parent}"
    raise StorageError(f"{found}. Restore it from a copy, or fork the run with --from {attempt.folder.store.name}.")
