"""Attempts in the caller's process: where they save and stop, and that they leave the process as it was."""

import contextlib
import pkgutil
import threading
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import ray.tune.trainable.trainable
import torch

from raykiln.checks.job import load_job, preflight
from raykiln.engines.rl import algorithm
from raykiln.engines.tasks.loop import TaskLoop
from raykiln.engines.tasks.saved import Saved
from raykiln.engines.tasks.workers import run_on_crew
from raykiln.errors import Stopped, StorageError
from raykiln.kinds.psro.oracles.ppo import PpoResponder
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder, StopRequest
from raykiln.runs.journal import Progress
from raykiln.spec.placement import Placement
from raykiln.storage.store import Store
from support.runs import make_run

KUHN = {"kind": "psro", "game": {"name": "kuhn_poker"}, "iterations": 3}
RESPONSES = {"steps": 200, "batch": 100, "minibatch": 100, "epochs": 1, "hidden": [8]}
INVENTORY = {"kind": "robust-rl", "env": {"name": "inventory"}, "uncertainty": {"set": "contamination", "radius": 0.2}}
JOBS = {
    "psro exact": KUHN | {"oracle": {"name": "exact"}},
    "psro ppo": KUHN | {"oracle": {"name": "ppo", **RESPONSES}},
    "psro sac": KUHN | {"oracle": {"name": "sac", **RESPONSES}},
    "tabular": INVENTORY | {"learner": {"name": "model-based", "samples": 100}, "checkpoint": {"every": 2}},
    "robust ppo": INVENTORY | {"learner": {"name": "ppo", **RESPONSES, "steps": 512, "batch": 128}},
}


class RayStarted(Exception):
    pass


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Ray starts itself through `ray.init`. The mock that is returned stands for its look at the network."""
    monkeypatch.setattr("ray.init", mock.Mock(side_effect=RayStarted))
    monkeypatch.setattr("ray.util.get_node_ip_address", address := mock.Mock(return_value="127.0.0.1"))
    return address


def local_attempt(name, storage):
    """It comes with the function that runs it."""
    loaded = load_job(JOBS[name])
    data = preflight(loaded.kind, loaded.job, 1, Store(storage / "cache")).data
    attempt = Attempt(loaded.job, make_run(storage, loaded.job), 1, Placement(1), data=data, local=True)
    return attempt, pkgutil.resolve_name(loaded.kind.run)


@contextlib.contextmanager
def stopping_at(step):
    """Ask for a stop from the first report of progress at or past the step."""
    open_journal = Attempt.journal

    def journal(attempt):
        opened, stop = open_journal(attempt), attempt.folder.request_stop
        opened.on_progress = lambda progress: progress.step >= step and stop(StopRequest("a test"))
        return opened

    with mock.patch.object(Attempt, "journal", journal), pytest.raises(Stopped):
        yield


def resumed(attempt):
    with mock.patch.object(RunFolder, "stop_request", return_value=None):
        later = replace(attempt, number=2, checkpoint=attempt.newest_checkpoint())
        return pkgutil.resolve_name(load_job(attempt.job.values()).kind.run)(later)


def process_state():
    return {
        "threads": set(threading.enumerate()),
        "sockets": {each.fd for each in psutil.Process().net_connections("all")},
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
        "cudnn": torch.backends.cudnn.deterministic,
        "results": ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH,
    }


@pytest.mark.parametrize("name", JOBS)
def test_a_stop_is_saved_at_its_step_and_the_run_goes_on_from_there_with_no_ray(name, tmp_path, no_ray):
    (attempt, run), before = local_attempt(name, tmp_path), process_state()
    attempt = replace(attempt, placement=Placement(1, cpus_per_worker=torch.get_num_threads() % 2 + 1))
    with stopping_at(2):
        run(attempt)
    assert attempt.newest_checkpoint().step == 2
    result = resumed(attempt)
    assert attempt.folder.checkpoints.newest_whole().step > 2
    assert process_state() == before and not ray.is_initialized() and not no_ray.called
    if name != "robust ppo":  # Its environments start afresh at a resume.
        assert result == run(replace(attempt, folder=make_run(tmp_path, attempt.job)))


def test_psro_stops_between_the_batches_of_a_response_and_saves_the_last_whole_iteration(tmp_path):
    attempt, run = local_attempt("psro ppo", tmp_path)
    learn, batches = PpoResponder.learn, []

    def learn_and_stop(responder, steps):
        learn(responder, steps)
        if responder.lesson.key[2] == 1:  # The response to iteration 1.
            batches.append(steps)
            attempt.folder.request_stop(StopRequest("a test"))

    with mock.patch.object(PpoResponder, "learn", learn_and_stop), pytest.raises(Stopped):
        run(attempt)
    assert len(batches) == 1 and attempt.newest_checkpoint().step == 1


def test_rllib_still_calls_ray_with_no_remote_runner(tmp_path, monkeypatch, no_ray):
    """Once this fails, `algorithm._without_ray` can go."""
    attempt, run = local_attempt("psro ppo", tmp_path)
    monkeypatch.setattr(algorithm, "_without_ray", contextlib.nullcontext)
    with pytest.raises(RayStarted):
        run(attempt)
    assert no_ray.called


def divide(attempt, parallel_map):
    return {"quotients": parallel_map(divmod, 7, attempt.data)}


def test_a_local_function_gets_a_map_and_its_exception_reaches_the_debugger(tmp_path, monkeypatch):
    attempt, _ = local_attempt("psro exact", tmp_path)
    monkeypatch.setattr(algorithm, "divide", divide, raising=False)
    path = f"{algorithm.__name__}:divide"
    assert run_on_crew(path, replace(attempt, data=[2, 3])) == {"quotients": [(3, 1), (2, 1)]}
    with pytest.raises(ZeroDivisionError) as raised:
        run_on_crew(path, replace(attempt, data=[0]))
    assert "divide" in [entry.name for entry in raised.traceback]


def test_a_stop_whose_checkpoint_cannot_be_written_is_a_failure(tmp_path):
    attempt, _ = local_attempt("psro exact", tmp_path)
    attempt.folder.request_stop(StopRequest("a test"))
    full = mock.patch.object(Store, "write", side_effect=StorageError("The disk is full."))
    with attempt.journal() as journal, full, pytest.raises(StorageError), TaskLoop(attempt, journal) as loop:
        loop.end_step(Progress(1, 2), lambda: Saved({}, {}))
    assert attempt.newest_checkpoint() is None
