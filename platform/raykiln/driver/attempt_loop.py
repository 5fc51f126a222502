"""Take a job from its preflight to its result, in as many attempts as it needs."""

import logging
import pkgutil
import time
from dataclasses import replace
from typing import Any

from raykiln.checks.baselines import KINDS_FILE, baselines_of
from raykiln.checks.job import preflight
from raykiln.checks.resuming import begun_on, require_same_inputs
from raykiln.driver.backend import Backend
from raykiln.driver.children import Child, require_success, with_baselines
from raykiln.driver.inputs import with_inputs
from raykiln.driver.record_writer import RecordWriter
from raykiln.engines.tasks.context import finished_items, working
from raykiln.errors import InputError, Stopped, StorageUnavailable, WorkerLost, WorkersNotPlaced
from raykiln.plugins.interface import Kind, Prepared
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.folder import RunFolder
from raykiln.runs.logs import activity_logger
from raykiln.runs.pins import choose_pins, with_pins
from raykiln.runs.staged import Staged
from raykiln.runs.trained import seal_model
from raykiln.spec.job import Job
from raykiln.spec.placement import as_placed
from raykiln.spec.threads import continuing, kept_busy
from raykiln.storage import aws_credentials
from raykiln.storage.shared_check import CACHE_SETTING, STORAGE_SETTING, SharedCheck
from raykiln.storage.store import open_store

logger = logging.getLogger("raykiln.driver")


class _AsReason(logging.Handler):
    def __init__(self, writer: RecordWriter) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        self._writer.set(reason=record.getMessage())


class AttemptLoop:
    def __init__(self, kind: Kind, job: Job, writer: RecordWriter, backend: Backend) -> None:
        self._kind, self._job, self._writer, self._backend = kind, job, writer, backend
        self._folder, self._cache = writer.folder, open_store(writer.record.submission.cache)
        self._staged, self._workers = writer.staged, backend.workers(job)
        self._located = self._relocated()
        """The job with the paths that its files and its models have on the nodes."""
        self._losses = writer.record.retries_used

    def run(self) -> dict[str, Any]:
        ready, cause = None, None
        while True:
            try:
                if cause:
                    self._writer.open_next_attempt(cause)
                    self._writer.set(retries_used=self._losses)
                if ready is None:
                    ready = self._prepare(), self._finish_children()
                if isinstance(outcome := self._attempt(*ready), dict):
                    names = self._kind.baselines(self._job)
                    return with_baselines(outcome, {name: ready[1][name].record() for name in names})
                cause = outcome
            except StorageUnavailable as outage:
                logger.warning("%s", outage)
                self._outlast(outage)
                cause = "the storage did not answer"

    def _attempt(self, prepared: Prepared, children: dict[str, RunFolder]) -> dict[str, Any] | str:
        """The result, or the cause for which another attempt follows."""
        job, workers = self._job, self._workers
        while True:
            attempt = self._begin(prepared, children)
            try:
                with workers.watching(attempt), working(None):
                    result = dict(pkgutil.resolve_name(self._kind.run)(attempt) or {})
                seal_model(self._folder)
                return result
            except WorkersNotPlaced:
                logger.warning("The cluster had no room for the workers in time. Waiting again.")
                if workers.restart_cause:
                    return workers.restart_cause
                self._writer.set(status="queued", reason="waiting for free nodes")
            except Stopped:
                if not workers.restart_cause:
                    raise
                return workers.restart_cause
            except WorkerLost as error:
                loss = workers.explain(error)
                if not self._use_a_retry():
                    hint = f". If the system killed it, it ran out of memory. {job.MEMORY_ADVICE}" * loss.died
                    raise WorkerLost(f"{loss}, and the job's {job.retries} retries are used up{hint}") from None
                return str(loss)

    def _outlast(self, outage: StorageUnavailable) -> None:
        """Each further long wait takes a retry."""
        while self._use_a_retry():
            if self._writer.await_storage():
                return
        raise StorageUnavailable(f"{outage} The job's {self._job.retries} retries are used up.") from None

    def _use_a_retry(self) -> bool:
        self._losses += 1
        return self._losses <= self._job.retries

    def _relocated(self) -> Job:
        return self._staged.relocate(self._workers.job) if self._staged else self._workers.job

    def _prepare(self) -> Prepared:
        writer, job, placement = self._writer, self._job, self._workers.planned
        self._located = with_inputs(self._relocated(), writer, self._cache, self._workers.give_way)
        activity_logger.addHandler(shown := _AsReason(writer))
        try:
            earlier = begun_on(self._folder, writer.record)
            pins = choose_pins(self._folder, job, self._kind.pins(job))
            pinned = as_placed(with_pins(self._located, pins), placement)
            prepared = preflight(self._kind, pinned, placement.workers, self._cache, earlier)
        finally:
            activity_logger.removeHandler(shown)
        if self._staged:
            prepared = _as_users(prepared, self._staged)
        require_same_inputs(self._folder, writer.record, prepared)
        for key, value in pins.items():
            self._folder.settle(key, value)
        warnings = [*prepared.plan.warnings, *aws_credentials.warnings(), *self._workers.warnings]
        for warning in warnings:
            logger.warning("%s", warning)
        writer.set(data_fingerprint=prepared.fingerprint, plan=prepared.plan.facts, warnings=warnings)
        return prepared

    def _finish_children(self) -> dict[str, RunFolder]:
        own = {name: self._finish_child(name, job) for name, job in self._kind.children(self._job).items()}
        baselines = baselines_of(self._kind, self._job, self._folder.control.read_json(KINDS_FILE)).items()
        return own | {name: self._finish_child(f"baseline {name}", each.job, each.entry) for name, each in baselines}

    def _finish_child(self, name: str, job: Job, entry: str | None = None) -> RunFolder:
        """This run holds no workers meanwhile, so it cannot keep its child from getting any."""
        child = Child.of(self._folder, self._writer.record, name, entry)
        self._writer.set(status="running", reason=f"running its {name}, {child.id}")
        require_success(name, child.finish(job, self._backend, self._folder.stop_request))
        self._writer.set(status="queued", reason="waiting for its workers")
        return child.folder

    def _begin(self, prepared: Prepared, children: dict[str, RunFolder]) -> Attempt[Job]:
        writer, placement = self._writer, kept_busy(self._workers.wait(), prepared.plan.tensor_elements)
        started_at, checkpoint = time.time(), self._choose_checkpoint()
        step = checkpoint.step if checkpoint else finished_items(self._folder)
        if checkpoint and (earlier := [each.placement for each in writer.record.attempts if each.placement]):
            placement = continuing(placement, earlier[-1])
        started = {"started_at": started_at, "from_step": step, "placement": placement}
        writer.change(lambda record: record.with_attempt(**started).but(status="running", reason=None))
        logger.info("Attempt %d starts from step %d on %s.", writer.number, step, placement)
        shared_checks: list[SharedCheck | Staged] = [SharedCheck.of(self._folder.control, STORAGE_SETTING)]
        # A kind that keeps nothing in the cache does not need its workers to see it.
        shared_checks += [SharedCheck.of(self._cache, CACHE_SETTING)] if self._kind.workers_read_cache else []
        shared_checks += [self._staged] if self._staged and self._kind.workers_read_files else []
        attempt = Attempt(self._located, self._folder, writer.number, placement, checkpoint, prepared.data, children)
        objective = (own.metric, own.mode) if (own := self._kind.objective_of(self._job)) else None
        return replace(attempt, shared_checks=tuple(shared_checks), local=self._backend.local, objective=objective)

    def _choose_checkpoint(self) -> Checkpoint | None:
        checkpoint, warnings = self._folder.checkpoints.choose()
        if checkpoint is None and (origin := self._writer.record.forked_from):
            raise InputError(f"The checkpoint taken from run {origin.run} is gone. Fork it again.")
        self._folder.checkpoints.remove_unfinished()
        for warning in warnings:
            logger.warning("%s", warning)
        self._writer.change(lambda record: record.but(warnings=list(dict.fromkeys([*record.warnings, *warnings]))))
        return checkpoint


def _as_users(prepared: Prepared, staged: Staged) -> Prepared:
    plan = prepared.plan
    facts = {name: staged.as_users(fact) if isinstance(fact, str) else fact for name, fact in plan.facts.items()}
    parts = {staged.as_users(name): digest for name, digest in prepared.parts.items()}
    warnings = tuple(map(staged.as_users, plan.warnings))
    return replace(prepared, plan=replace(plan, facts=facts, warnings=warnings), parts=parts)
