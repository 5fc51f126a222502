"""Write checkpoints in the background. Training pauses only while each worker copies its own slices."""

import functools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.state import optimizer_fields, owned_slices, untrained_copies
from raykiln.engines.gradient.tensor_file import write_tensors
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.errors import Diverged, RaykilnError
from raykiln.runs.attempt import Attempt
from raykiln.spec.job import Job, flatten

logger = logging.getLogger(__name__)


class Saver:
    """All workers call `start`, `commit` and `finish` together. One checkpoint is under way at a time."""

    def __init__(
        self, engine: ZeroEngine, attempt: Attempt[Job], world: World, before_commit: Callable[[], None] = lambda: None
    ) -> None:
        self._engine, self._attempt, self._world, self._before_commit = engine, attempt, world, before_commit
        self._file = f"rank-{world.rank:05}.safetensors"
        self._thread = ThreadPoolExecutor(1)
        self._copies: dict[str, torch.Tensor] = {}
        self._writing: tuple[int, dict[str, Any], Future[str]] | None = None
        self._committing: Future[None] | None = None

    def start(self, step: int, extra: Mapping[str, Any]) -> None:
        self.finish()
        slices, on_gpu = owned_slices(self._engine), self._world.device.type == "cuda"
        if self._copies.keys() != slices.keys():
            # One block, used again each time, so that only the first checkpoint pays for fresh pages.
            sizes = [len(view) for view in slices.values()]
            dtype = functools.reduce(torch.promote_types, {view.dtype for view in slices.values()}, torch.float32)
            block = torch.empty(sum(sizes), dtype=dtype, pin_memory=on_gpu)
            self._copies = dict(zip(slices, block.split(sizes), strict=True))
        for key, view in slices.items():
            self._copies[key].copy_(view, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize(self._world.device)
        description = {"shapes": self._engine.shapes, "optimizer_fields": optimizer_fields(self._engine), **extra}
        untrained = untrained_copies(self._engine, self._world)
        self._writing = (step, description, self._thread.submit(self._write, step, untrained))

    def written(self) -> bool:
        """Whether this worker's file waits for `commit`."""
        if self._committing and self._committing.done():
            self._committing.result()
        return self._writing is not None and self._writing[2].done()

    def commit(self) -> None:
        """Wait for every worker's file, and have the leader write the manifest behind the next steps."""
        if self._writing is None:
            return
        (step, description, writing), self._writing = self._writing, None
        try:
            own: str | RaykilnError = writing.result()
        except RaykilnError as error:
            own = error
        files = dict(self._world.gather_objects((self._file, own)))
        for outcome in files.values():
            if isinstance(outcome, RaykilnError):
                raise outcome
        if self._world.leads:
            self._committing = self._thread.submit(self._commit, step, files, description)

    def finish(self) -> None:
        """Return once the checkpoint that is under way counts."""
        self.commit()
        if self._committing:
            self._committing.result()

    def _write(self, step: int, untrained: Mapping[str, torch.Tensor]) -> str:
        for key, values in self._copies.items():
            if not np.isfinite(values.numpy()).all():
                field, name, _ = key.split("|")
                raise diverged(self._attempt, step, f"{name} ({field}) is not finite")
        folder = self._attempt.folder.checkpoints.folder(step, self._attempt.number)
        return write_tensors(folder, self._file, {**self._copies, **untrained})

    def _commit(self, step: int, files: Mapping[str, str], description: Mapping[str, Any]) -> None:
        self._before_commit()
        attempt = self._attempt
        attempt.folder.checkpoints.commit(step, attempt.number, files, description, attempt.job.checkpoint.keep)
        logger.info("Step %d: saved a checkpoint.", step)


def diverged(attempt: Attempt[Job], step: int, sign: str) -> Diverged:
    """The same job would diverge again from any checkpoint, so the advice is always another job."""
    rate = dict(flatten(attempt.job.values())).get("optimizer.lr")
    advice = "Start a new run with a lower learning rate."
    if rate is not None:
        now = f", such as optimizer.lr={rate / 10:.3g}" if isinstance(rate, float) else ""
        advice = f"Start a new run with a lower optimizer.lr{now}."
        if checkpoint := attempt.newest_checkpoint():
            advice += f" With --from {attempt.folder.store.name} it begins at step {checkpoint.step} of this one."
    return Diverged(f"Training diverged: {sign} at step {step}. Those weights were not saved. {advice}")
