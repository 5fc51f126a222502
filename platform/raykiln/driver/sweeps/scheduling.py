"""Drive a sweep's trials with Ray Tune.

A trial is an ordinary run, with a driver of its own that gets workers from the admission ledger. Tune's function for
it reserves no CPU: it only reads the run's journal and reports the objective. So Tune decides when trials start and
stop, and can never hold what their workers need.
"""

import logging
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raykiln.driver.sweeps.trials import read_trials
from raykiln.plugins.interface import Objective
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.journal import JournalReader
from raykiln.storage import outages
from raykiln.storage.store import open_store

REDUCTION = 3
_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.2, 2.0
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class Trials(Protocol):
    def start_next(self) -> int | None:
        """Start a trial and give its number; 0 if none can start yet, and None if none is left."""

    def cut_short(self, number: int) -> None: ...


class _Source(Searcher):  # type: ignore[misc]
    def __init__(self, trials: Trials) -> None:
        super().__init__(metric="objective", mode="min")
        self._trials, self._numbers = trials, dict[str, int]()

    def suggest(self, trial_id: str) -> Any:
        if not (number := self._trials.start_next()):
            return Searcher.FINISHED if number is None else None
        self._numbers[trial_id] = number
        return {"number": number}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        # If only the watcher was lost, the run goes on to its end.
        if not error and result and not result.get("ended"):
            self._trials.cut_short(self._numbers[trial_id])

    def __getstate__(self) -> dict[str, Any]:
        """Tune's snapshots are never read: the run folder holds the sweep's state."""
        return {}

    def save(self, path: str) -> None:
        Path(path).touch()


def _watch(config: dict[str, Any], sweep: str, names: tuple[str, ...]) -> None:
    folder, index = RunFolder(open_store(sweep)), config["number"] - 1
    with outages.waiting_up_to(outages.LONG_SECONDS):  # The driver has reached the storage from this node.
        run = folder.beside(read_trials(folder)[index].id)
    reader, last, over = JournalReader(run.metrics), 0, False
    while not over:
        time.sleep(_BUCKET_POLL_SECONDS if folder.store.remote else _POLL_SECONDS)
        over = read_trials(folder)[index].outcome is not None or folder.stop_request() is not None
        for entry in reader.new_entries() if run.store.exists(RECORD_FILE) else ():
            value = next((entry.metrics[name] for name in names if name in entry.metrics), math.nan)
            if entry.step > last and math.isfinite(value):
                tune.report({"step": (last := entry.step), "objective": value})
    tune.report({"ended": True})


def schedule(trials: Trials, sweep: RunFolder, objective: Objective, at_once: int, grace: int | None) -> None:
    """Return when Tune has no trial left. `grace` is ASHA's first step, or None for no early stopping."""
    os.environ.update(_TUNE_VARIABLES, TUNE_MAX_PENDING_TRIALS_PG=str(at_once))
    # With its own logs off, Tune ends by warning that it cannot read them.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    names = (objective.metric, *objective.also) if grace else ()
    scheduler = grace and ASHAScheduler(
        time_attr="step",
        metric="objective",
        mode=objective.mode,
        max_t=grace * REDUCTION**20,
        grace_period=grace,
        reduction_factor=REDUCTION,
    )
    path = str(sweep.store)

    def watch(config: dict[str, Any]) -> None:
        logging.getLogger(outages.__name__).setLevel(logging.ERROR)  # The driver says the same, in the same log.
        _watch(config, path, names)

    # Tune refuses a trial that reserves nothing, and any share of a CPU would keep a worker out.
    resources = tune.PlacementGroupFactory([{"memory": 1 << 20, "node:__internal_head__": 0.0001}])
    with tempfile.TemporaryDirectory(prefix="raykiln-tune-", ignore_cleanup_errors=True) as scratch:
        tune.Tuner(
            tune.with_resources(watch, resources),
            tune_config=tune.TuneConfig(
                search_alg=_Source(trials), scheduler=scheduler, num_samples=-1, reuse_actors=True
            ),
            run_config=tune.RunConfig(name="sweep", storage_path=scratch, verbose=0),
        ).fit()
