"""Prove, on a user's own job and cluster, that a killed run comes back on the same curve."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raykiln.api.following import follow, using_services
from raykiln.api.jobs import log_notice
from raykiln.api.runs import Run, RunFailed, Watcher
from raykiln.checks.job import JobSource, LoadedJob, load_job
from raykiln.client.submission import Notify, submit_new
from raykiln.client.target import Target
from raykiln.errors import InputError
from raykiln.runs.fault_injection import Fault
from raykiln.runs.journal import TIMINGS
from raykiln.runs.lookup import PathLike, open_storage
from raykiln.runs.series import Point
from raykiln.runs.trained import WEIGHTS_FILE, model_folder
from raykiln.spec.overrides import Overrides, override_pairs

_TIMED_RESULTS = ("_per_second", "_mib", "_seconds")


@dataclass(frozen=True)
class Verification:
    unbroken: Run
    broken: Run
    differences: dict[str, float]
    """The largest of each metric and result, and of `weights`. A point that only one run has counts as infinite."""
    tolerance: float
    promised: bool
    """Whether the kind promises equal numbers for this job."""

    @property
    def largest(self) -> tuple[str, float]:
        return max(self.differences.items(), key=lambda item: item[1])

    @property
    def passed(self) -> bool:
        return self.largest[1] <= self.tolerance if self.promised else math.isfinite(self.largest[1])

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "promised": self.promised,
            "largest_difference": self.largest[1],
            "largest_in": self.largest[0],
            "tolerance": self.tolerance,
            "differences": self.differences,
            "unbroken": self.unbroken.to_json(),
            "broken": self.broken.to_json(),
        }


def verify(
    job: JobSource,
    overrides: Overrides = (),
    *,
    tolerance: float = 1e-4,
    address: str | None = None,
    storage: PathLike | None = None,
    local: bool = False,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Verification:
    """Run a short version of the job twice, kill a worker in the second, and compare. Overrides outrank the cuts.

    With `local` no process is killed: the second run's attempt is dropped with all that it holds.
    """
    given, runs = load_job(job, overrides).job, []
    faults: dict[str, Fault | None] = {"unbroken": None, "broken": "kill"}
    with using_services(local):
        for label, fault in faults.items():
            loaded = short_version(job, overrides, f"{given.name[:180]}-verify-{label}")
            target = Target.choose(address, local=local)
            folder = submit_new(loaded, target, open_storage(storage), keep_services=False, notify=notify, fault=fault)
            runs.append(_finish(Run(folder), local, notify, watch))
    unbroken, broken = runs
    if len(broken.record.attempts) < 2:
        raise InputError(f"No worker of run {broken.id} was killed, as its kind reports no progress to kill it by.")
    if not (differences := differences_between(unbroken, broken)):
        raise InputError(f"Runs of kind {given.kind} log no number to compare.")
    return Verification(unbroken, broken, differences, tolerance, given.resumes_exactly())


def short_version(job: JobSource, overrides: Overrides, name: str) -> LoadedJob:
    given = load_job(job, overrides).job
    usual = {"tune": None, "time_limit": None, "retries": max(1, given.retries), **given.shortened()}
    return load_job(job, {**usual, **dict(override_pairs(overrides)), "name": name})


def _finish(run: Run, local: bool, notify: Notify, watch: Watcher | None) -> Run:
    follow(run, notify, watch, local=local)
    if run.status != "succeeded":
        raise RunFailed(run)
    return run


def differences_between(one: Run, other: Run) -> dict[str, float]:
    first, second = dict(series_of(one)), dict(series_of(other))
    differences = {name: _largest_gap(first.get(name, ()), second.get(name, ())) for name in first | second}
    if all(model_folder(run.folder).exists(WEIGHTS_FILE) for run in (one, other)):
        differences["weights"] = _weights_gap(one, other)
    return differences


def series_of(run: Run) -> Iterator[tuple[str, Iterable[Point]]]:
    yield from ((name, points) for name, points in run.stream_metrics().items() if not name.startswith(TIMINGS))
    for name, value in (run.result or {}).items():
        if type(value) in (int, float) and not name.endswith(_TIMED_RESULTS):
            yield f"result/{name}", [(0, value)]


def _largest_gap(one: Iterable[Point], other: Iterable[Point]) -> float:
    largest = 0.0
    for own, theirs in itertools.zip_longest(one, other):
        if not (own and theirs and own[0] == theirs[0]):
            return math.inf
        gap = 0.0 if repr(own[1]) == repr(theirs[1]) else abs(own[1] - theirs[1])
        largest = max(largest, math.inf if math.isnan(gap) else gap)
    return largest


def _weights_gap(one: Run, other: Run) -> float:
    import torch  # NumPy has no bfloat16.
    from safetensors import safe_open

    with (
        model_folder(one.folder).reading(WEIGHTS_FILE) as first_path,
        model_folder(other.folder).reading(WEIGHTS_FILE) as second_path,
    ):
        first, second, gap = safe_open(first_path, "pt"), safe_open(second_path, "pt"), 0.0
        if first.keys() != second.keys():
            return math.inf
        for name in first.keys():  # noqa: SIM118
            own, theirs = first.get_tensor(name), second.get_tensor(name)
            if own.shape != theirs.shape:
                return math.inf
            if (differs := (own != theirs) & ~(own.isnan() & theirs.isnan())).any():
                wide = torch.complex128 if own.is_complex() else torch.float64
                gaps = (own.to(wide) - theirs.to(wide)).abs()[differs]
                gap = max(gap, gaps.nan_to_num(math.inf, math.inf).max().item())
        return gap
