"""Drive a sweep's trials with Ray Tune.

A trial is an ordinary run, with a driver of its own that gets workers from the admission ledger. Tune's function for
it reserves no CPU: it only reads the run's journal and reports the objective. So Tune decides when trials start and
stop, and can never hold what their workers need.
"""

import logging
import os
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from raykiln.checks.sweep import blame, job_at, planned_points, tune_of
from raykiln.cluster.nodes import cluster_nodes
from raykiln.driver.sweeps.sweep import Sweep
from raykiln.driver.sweeps.trials import Curve, read_trials
from raykiln.errors import InputError
from raykiln.plugins.interface import Objective
from raykiln.queue.scaling import may_scale
from raykiln.runs.folder import RunFolder
from raykiln.spec.job import Job
from raykiln.spec.placement import fits, place, requested
from raykiln.spec.threads import MOST_TRIALS_AT_ONCE
from raykiln.storage import outages
from raykiln.storage.store import open_store

logger = logging.getLogger(__name__)

_AT_ONCE_ON_DEMAND = 4
"""Each trial's driver is a process on the head."""
_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.2, 2.0
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def run_on_tune(sweep: Sweep) -> None:
    """Return when no trial is left, or going."""
    fitting, concurrency = _trials_that_fit(sweep.job), tune_of(sweep.job).concurrency
    at_once = fitting if concurrency == "auto" else concurrency
    logger.info("Running %d trials, %d at a time.", sweep.total, at_once)
    with ThreadPoolExecutor(at_once) as pool, sweep.ending_trials_on_a_fault():
        _schedule(sweep, source := _Source(sweep, pool, at_once), at_once)
    source.raise_faults()


def _trials_that_fit(job: Job) -> int:
    """Of the smallest trial. The ledger holds back larger ones. A point that can never be placed is refused."""
    nodes, placements, scales = cluster_nodes(), set(), may_scale()
    for point in planned_points(job):
        try:
            trial = job_at(job, point)
            placements.add(requested(trial, nodes)[-1] if scales else place(trial, nodes))
        except InputError as error:
            raise blame(error, point) from None
    counts = range(1, MOST_TRIALS_AT_ONCE + 1)
    fitting = [count for each in placements for count in counts if fits([each] * count, nodes)]
    return max([_AT_ONCE_ON_DEMAND if scales else 1, *fitting])


class _Source(Searcher):  # type: ignore[misc]
    def __init__(self, sweep: Sweep, pool: ThreadPoolExecutor, at_once: int) -> None:
        super().__init__(metric="objective", mode="min")
        self._sweep, self._pool, self._at_once = sweep, pool, at_once
        self._going: list[Future[None]] = []
        self._behind: set[str] = set()

    def suggest(self, trial_id: str) -> Any:
        self.raise_faults()
        if not self._sweep.has_next():
            return Searcher.FINISHED
        if sum(not future.done() for future in self._going) >= self._at_once:
            return None
        if (trial := self._sweep.next_trial()).outcome is None:
            self._going.append(self._pool.submit(self._sweep.run_trial, trial, lambda: trial_id in self._behind))
        return {"number": trial.number}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        # If only the watcher was lost, the run goes on to its end.
        if not error and result and not result.get("ended"):
            self._behind.add(trial_id)

    def raise_faults(self) -> None:
        for future in self._going:
            if future.done():
                future.result()

    def __getstate__(self) -> dict[str, Any]:
        """Tune's snapshots are never read: the run folder holds the sweep's state."""
        return {}

    def save(self, path: str) -> None:
        Path(path).touch()


def _watch(config: dict[str, Any], sweep: str, objective: Objective | None) -> None:
    """Without an objective, it only tells Tune when the trial has ended."""
    folder, index = RunFolder(open_store(sweep)), config["number"] - 1
    with outages.waiting_up_to(outages.LONG_SECONDS):  # The driver has reached the storage from this node.
        run = folder.beside(read_trials(folder)[index].id)
    curve, over = objective and Curve(run, objective), False
    while not over:
        time.sleep(_BUCKET_POLL_SECONDS if folder.store.remote else _POLL_SECONDS)
        over = read_trials(folder)[index].outcome is not None or folder.stop_request() is not None
        for point in curve.new_points() if curve else ():
            tune.report(point)
    tune.report({"ended": True})


def _schedule(sweep: Sweep, source: _Source, at_once: int) -> None:
    os.environ.update(_TUNE_VARIABLES, TUNE_MAX_PENDING_TRIALS_PG=str(at_once))
    # With its own logs off, Tune ends by warning that it cannot read them.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    scheduler = sweep.asha()
    path, objective = str(sweep.folder.store), sweep.objective if scheduler else None

    def watch(config: dict[str, Any]) -> None:
        logging.getLogger(outages.__name__).setLevel(logging.ERROR)  # The driver says the same, in the same log.
        _watch(config, path, objective)

    # Tune refuses a trial that reserves nothing, and any share of a CPU would keep a worker out.
    resources = tune.PlacementGroupFactory([{"memory": 1 << 20, "node:__internal_head__": 0.0001}])
    with tempfile.TemporaryDirectory(prefix="raykiln-tune-", ignore_cleanup_errors=True) as scratch:
        tune.Tuner(
            tune.with_resources(watch, resources),
            tune_config=tune.TuneConfig(search_alg=source, scheduler=scheduler, num_samples=-1, reuse_actors=True),
            run_config=tune.RunConfig(name="sweep", storage_path=scratch, verbose=0),
        ).fit()
