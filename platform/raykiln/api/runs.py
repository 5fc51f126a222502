"""Read and steer runs. All of it works from the run folder, also when the cluster is gone."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raykiln.client.queueing import revive_queue
from raykiln.client.startup_status import current_state, with_last_words
from raykiln.client.stopping import ask_to_stop, keep_ended
from raykiln.client.submission import Notify, give_children_tracking, tracked_by
from raykiln.client.target import Target
from raykiln.driver.sweeps.trials import Trial, read_trials
from raykiln.errors import DamagedFile, InputError, RaykilnError, suggest
from raykiln.reports.page import REPORT_FILE
from raykiln.runs.clock import ACTIVITIES, seconds_of
from raykiln.runs.folder import RECORD_FILE, MirrorState, RunFolder, StopRequest, damaged_files
from raykiln.runs.index import Unreadable, read_each, stored_settings, tags_in
from raykiln.runs.journal import read_latest_texts, read_metrics
from raykiln.runs.logs import LogReader
from raykiln.runs.lookup import PathLike, find_run, name_in_commands, open_storage
from raykiln.runs.record import NOWHERE, AttemptRecord, Record, Status, Submission
from raykiln.runs.series import Series, read_series
from raykiln.runs.trained import run_with_model
from raykiln.services.embedded import Embedded
from raykiln.spec.job import flatten
from raykiln.spec.secrets import shareable
from raykiln.tracking.links import run_page

logger = logging.getLogger(__name__)

_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.25, 1.0

Watcher = Callable[["Run"], None]


class Run:
    """A run as it was when it was opened or last refreshed."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.refresh()

    def refresh(self) -> "Run":
        self.record = current_state(self.folder)
        self.progress = self.folder.progress()
        self.mirror = self.folder.mirror_state()
        return self

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.name!r} {self.status} at step {self.step}>"

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def kind(self) -> str:
        return self.record.kind

    @property
    def owner(self) -> str | None:
        """The account that submitted it."""
        return self.record.user

    @property
    def tags(self) -> dict[str, str]:
        return tags_in(stored_settings(self.folder))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by its dotted key, with no secret and no variable's value."""
        return dict(flatten(shareable(stored_settings(self.folder))))

    @property
    def status(self) -> Status:
        return self.record.status

    @property
    def reason(self) -> str | None:
        return self.record.reason

    @property
    def step(self) -> int:
        return self.progress.step if self.progress else 0

    @property
    def dir(self) -> Path | str:
        """The run's folder, or its `s3://` address."""
        return str(self.folder.store) if self.folder.store.remote else self.folder.store.root

    @property
    def report(self) -> Path | str | None:
        """Its report, a page of HTML, once it has one."""
        page = self.folder.artifacts / REPORT_FILE
        with contextlib.suppress(OSError):
            if self.status == "succeeded" and self.folder.artifacts.exists(REPORT_FILE):
                return str(page) if page.remote else page.root
        return None

    @property
    def reference(self) -> str:
        """What names this run, and no other, in a command."""
        return name_in_commands(self.folder, self.record, open_storage())

    def damaged_files(self) -> list[str]:
        """The small files of its folder that cannot be read."""
        return damaged_files(self.folder)

    def warnings(self) -> list[str]:
        """Those of the run itself, and what is wrong with its folder."""
        return self._warnings(self.damaged_files())

    def _warnings(self, damaged_files: list[str]) -> list[str]:
        damaged = [f"{self.folder.store / name} is damaged. Restore it from a copy." for name in damaged_files]
        with contextlib.suppress(OSError):
            damaged += self.folder.journal_faults()
        at_resume = dict.fromkeys(attempt.warning for attempt in self.record.attempts if attempt.warning)
        return [*self.record.warnings, *self.record.result_warnings, *at_resume, *damaged]

    def settled(self) -> dict[str, Any]:
        """What the run chose for settings that were `auto`."""
        with contextlib.suppress(InputError, OSError):
            return self.folder.settled()
        return {}

    def history(self) -> list[dict[str, Any]]:
        """Each attempt: why it began, how it ended, and its seconds by activity."""
        record, entries = self.record, []
        cause = "forked" if record.forked_from else "submitted"
        for attempt in record.attempts:
            last = attempt is record.attempts[-1]
            outcome = attempt.outcome or (self.reason if last and not record.active else None)
            entries.append(
                {
                    "number": attempt.number,
                    "cause": attempt.cause or cause,
                    "from_step": attempt.from_step,
                    "placement": attempt.placement and asdict(attempt.placement),
                    "outcome": outcome,
                    "new_code": attempt.new_code,
                    "seconds": seconds_of(attempt, self.folder.clocks, time.time() if last and record.active else None),
                }
            )
            cause = outcome or "resumed"
        return entries

    def seconds(self) -> dict[str, float]:
        """The time spent queued, starting, training, saving and redoing steps, over all attempts."""
        return _total(self.history())

    @property
    def result(self) -> dict[str, Any] | None:
        """A sweep's has `best` and `trials`, as the JSON of runs with each one's `settings` and `objective` added."""
        result = self.record.result
        if not (self.record.sweep and result):
            return result

        def describe(pair: tuple[Trial, Run]) -> dict[str, Any]:
            trial, run = pair
            return run.to_json() | {key: getattr(trial, key) for key in ("settings", "seed", "objective")}

        trials = read_each(self.folder.store, describe, self.trials())
        best = next((each for each in trials if each["id"] == result["best"]), None)
        return result | {"best": best, "trials": trials}

    def trials(self, newest: int | None = None) -> list[tuple[Trial, "Run"]]:
        """A sweep's trials so far, each with its run. One whose folder is damaged has the status `damaged`."""
        try:
            trials = read_trials(self.folder)[-(newest or 0) :]
        except DamagedFile:
            return []
        folders = [self.folder.beside(trial.id) for trial in trials]
        runs = read_each(self.folder.store, lambda each: each.store.exists(RECORD_FILE) and _listed(each), folders)
        return [(trial, run) for trial, run in zip(trials, runs, strict=True) if isinstance(run, Run)]

    def with_model(self) -> "Run":
        """This run, or a sweep's best."""
        return Run(run_with_model(self.folder)) if self.record.sweep else self

    @property
    def mlflow_url(self) -> str | None:
        """The run's page in MLflow."""
        return run_page(self.record.submission.tracking_uri, self.mirror.experiment_id, self.mirror.run_id)

    def to_json(self) -> dict[str, Any]:
        record, history, damaged, settings = self.record, self.history(), self.damaged_files(), self.settings
        return {
            "id": self.id,
            "name": self.name,
            "kind": self.kind,
            "owner": self.owner,
            "tags": {key.removeprefix("tags."): value for key, value in settings.items() if key.startswith("tags.")},
            "parent": record.parent,
            "local": record.submission.local,
            "status": self.status,
            "reason": self.reason,
            "step": self.step,
            "total_steps": self.progress.total_steps if self.progress else None,
            "attempts": len(record.attempts),
            "history": history,
            "seconds": _total(history),
            "forked_from": record.forked_from and record.forked_from.model_dump(),
            "inputs": [each.model_dump() for each in record.inputs],
            "created_at": record.created_at,
            "ended_at": record.ended_at,
            "dir": str(self.dir),
            "report": self.report and str(self.report),
            "mlflow": {
                "tracking_uri": record.submission.tracking_uri or None,
                **{key: getattr(self.mirror, key) for key in ("run_id", "experiment_id", "error")},
                "url": self.mlflow_url,
            },
            "settings": settings,
            "settled": self.settled(),
            "warnings": self._warnings(damaged),
            "damaged": damaged,
            "problems": [asdict(problem) for problem in record.problems],
            "result": self.result,
        }

    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's (step, value) pairs, one per step. For a long run, `stream_metrics` takes less memory."""
        self._warn_of_journal_faults()
        return read_metrics(self.folder.metrics)

    def stream_metrics(self, *names: str) -> Series:
        """As `metrics`, of these names or all, with an iterator in place of each list."""
        self._warn_of_journal_faults()
        logged = set[str]()

        def is_named(name: str) -> bool:
            logged.add(name)
            return name in names

        series = read_series(self.folder.metrics, is_named if names else None)
        for name in names:
            if name not in logged:
                advice = suggest(name, sorted(logged)) if logged else "It has none yet."
                raise InputError(f"The run has no metric {name!r}. {advice}")
        return series

    def _warn_of_journal_faults(self) -> None:
        for fault in self.folder.journal_faults():
            logger.warning("%s", fault)

    def texts(self) -> dict[str, str]:
        """The newest of each text that the run logged, such as `sample`."""
        return read_latest_texts(self.folder.metrics)

    def logs(self, *, tail: int | None = None) -> str:
        """The log so far, or its last `tail` lines."""
        return "".join(self.stream_logs(tail=tail))

    def stream_logs(self, *, tail: int | None = None) -> Iterator[str]:
        """As `logs`, a piece at a time."""
        return LogReader(self.folder.logs, tail).new_text()

    def follow_logs(self, *, tail: int | None = None) -> Iterator[str]:
        """As `stream_logs`, and then each new part until the run ends."""
        reader = LogReader(self.folder.logs, tail)
        while True:
            active = self.refresh().record.active
            yield from reader.new_text()
            if not active:
                return
            self.pause()

    def wait(self, timeout: float | None = None, *, watch: Watcher | None = None) -> "Run":
        """Block until the run ends, in whatever way. Raises TimeoutError after `timeout` seconds."""
        started = time.monotonic()
        while self.refresh().record.active:
            if watch:
                watch(self)
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"Run {self.id} is still {self.status} after {timeout:g} s.")
            self.pause()
        return self.ask_why()

    def pause(self) -> None:
        """Between two looks at a run that is going. Whoever follows one also sees to it that its queue is up."""
        if self.record.held_by_a_queue and self.status == "queued":
            revive_queue(self.record.submission)
        time.sleep(_BUCKET_POLL_SECONDS if self.folder.store.remote else _POLL_SECONDS)

    def ask_why(self) -> "Run":
        """If the driver seems to have died, ask its cluster whether the storage had shut it out."""
        self.record = with_last_words(self.record)
        return self

    def stop(self, *, now: bool = False, wait: bool = True, reason: str = "the user stopped it") -> "Run":
        """Checkpoint at the next step and stop; with `now`, stop at once. A run that has ended is left alone."""
        if not self.refresh().record.active:
            keep_ended(self.folder, self.record, reason)
            return self
        ask_to_stop(self.folder, self.record, StopRequest(reason, now))
        return self.wait() if wait else self.refresh()

    def sync(self) -> "Run":
        """Send MLflow what it missed, or all of a local run. A run that is going on a cluster does that itself."""
        if self.refresh().record.active:
            if self.record.submission.local:
                raise InputError(f"Run {self.id} is still going, with --local. Sync it when it has ended.")
            return self
        from raykiln.tracking.family import sync_family

        with Embedded().in_use(), self.tracking(keep=False, notify=lambda message: None) as uri:
            sync_family(self.folder, uri)
        self.folder.note_mirrored(time.time())
        return self.refresh()

    @contextlib.contextmanager
    def tracking(self, *, keep: bool, notify: Notify) -> Iterator[str]:
        """The address of its MLflow, which is up. A local run keeps the first that takes it inside such a block."""

        def write(submission: Submission) -> None:
            self.folder.write_record(self.folder.record().but(submission=submission))
            give_children_tracking(self.folder, submission)

        target = Target.of_tracking(before := self.record.submission, keep=keep, notify=notify)
        if untracked := not before.tracking_uri:
            write(tracked_by(target, before))
        try:
            yield target.tracking()
        finally:
            if untracked and not self.folder.mirror_state().run_id:
                write(before)

    def raise_if_failed(self, cause: BaseException | None = None) -> "Run":
        """`cause` is the exception that a local run ended with, which a debugger can then step into."""
        if self.record.problems:
            raise InputError(*self.record.problems) from cause
        if self.status == "failed":
            raise RunFailed(self) from cause
        return self


class DamagedRun(Run):
    """Stands in a list for a run that does not open."""

    def __init__(self, unreadable: Unreadable) -> None:
        self.folder, self.progress, self.mirror = unreadable.folder, None, MirrorState()
        self.record = Record(
            id=self.folder.store.name,
            name=unreadable.setting("name") or "?",
            kind=unreadable.setting("kind") or "?",
            entry="",
            status="damaged",
            reason=str(unreadable.error),
            created_at=0,
            submission=NOWHERE,
            attempts=[AttemptRecord(number=1, queued_at=0)],
        )

    def refresh(self) -> Run:
        return self

    def history(self) -> list[dict[str, Any]]:
        return []

    def damaged_files(self) -> list[str]:
        return super().damaged_files() or [RECORD_FILE]


def _listed(folder: RunFolder) -> Run:
    try:
        return Run(folder)
    except (InputError, OSError) as error:
        return DamagedRun(Unreadable(folder, error))


def _total(history: list[dict[str, Any]]) -> dict[str, float]:
    return {name: round(sum(attempt["seconds"][name] for attempt in history), 3) for name in ACTIVITIES}


class RunFailed(RaykilnError):
    def __init__(self, run: Run) -> None:
        super().__init__(f"Run {run.id} failed: {run.reason}")
        self.run = run


def open_run(run: Run | PathLike, *, storage: PathLike | None = None) -> Run:
    """`run` is an id, a unique prefix of one, a name (its newest run), a run folder, or its id or page in MLflow."""
    return run.refresh() if isinstance(run, Run) else Run(find_run(run, open_storage(storage)))
