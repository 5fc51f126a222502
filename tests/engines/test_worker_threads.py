"""Workers under `cpus_per_worker: auto`."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
import torch

import raykiln
from raykiln.api.following import follow
from raykiln.checks.job import load_job
from raykiln.client.submission import submit_new
from raykiln.client.target import Target
from raykiln.engines.gradient import threads
from raykiln.engines.gradient.settings import GradientJob
from raykiln.runs.lookup import open_storage
from raykiln.spec.placement import Node, Placement
from support.cli import eventually
from support.pretraining import tiny_job

CORES = os.sched_getaffinity(0)
LOOKUPS = """
import torch, raykiln

class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.randn(4, 16))

    def forward(self, indices):
        assert not self.training or len(indices) < 64 or torch.get_num_threads() == {threads}
        return self.rows[indices]

def build(length):
    data = torch.utils.data.TensorDataset(torch.randint(4, (64, length)), torch.randn(64, length, 16))
    return raykiln.TorchTask(model=Table(), train=data, loss=torch.nn.functional.mse_loss)
"""
SPINNING = """
import statistics, time, torch
from raykiln.engines.gradient.threads import short_spins

def seconds_spent_by_waiting_threads():
    spent = []
    for _ in range(5):
        torch.ones(1 << 16)
        before = time.process_time() - time.thread_time()
        time.sleep(0.03)
        spent.append(time.process_time() - time.thread_time() - before)
    return statistics.median(spent)

torch.set_num_threads(2)
print(seconds_spent_by_waiting_threads())
with short_spins():
    print(seconds_spent_by_waiting_threads())
print(seconds_spent_by_waiting_threads())
"""


@pytest.fixture
def cores(monkeypatch):
    def pretend(count):
        for module in ("driver.local", "cluster.machine", "services.embedded"):
            monkeypatch.setattr(f"raykiln.{module}.this_machine", lambda: Node(count))

    return pretend


def lookups(folder, length, threads):
    """On several threads, PyTorch by default adds up this gradient in no set order."""
    # A folder for each text: Python would take the bytecode of one of the same size, written in the same second.
    (folder := folder / f"threads-{threads}").mkdir(exist_ok=True)
    (folder / "lookups.py").write_text(LOOKUPS.format(threads=threads))
    task = {"task": f"{folder}/lookups.py:build", "folder": str(folder), "params": {"length": length}}
    return {"kind": "torch", **task, "train": {"steps": 6, "batch": 64}}


def test_a_killed_run_on_the_machines_cores_comes_back_bit_for_bit(tmp_path, cores):
    cores(2)
    verified = raykiln.verify(lookups(tmp_path, 2048, threads=2), local=True)
    assert verified.largest[1] == 0 and "on 1 worker with 1 CPU (2 threads)." in verified.broken.logs()
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_run_keeps_its_threads_when_it_resumes_on_more_cores(tmp_path, cores):
    cores(2)
    job = lookups(tmp_path, 2048, threads=2) | {"checkpoint": {"every": 1}, "retries": 0}
    loaded, here = load_job(job), Target.choose(None, local=True)
    folder = submit_new(loaded, here, open_storage(), keep_services=False, notify=print, fault="kill")
    with pytest.raises(raykiln.RunFailed, match="retries are used up"):
        follow(raykiln.Run(folder), print, None, local=True)
    cores(4)
    run = raykiln.resume(folder.store.name, local=True)
    assert [(each.from_step > 0, each.placement.threads) for each in run.record.attempts] == [(False, 2), (True, 2)]


def test_check_gives_the_threads_that_the_model_can_use(tmp_path, prose, cores):
    cores(64)
    assert raykiln.check(tiny_job(prose)).placement.threads == 1
    assert raykiln.check(tiny_job(prose), {"model.width": 256, "train.batch": 48}).placement.threads == 12
    for length, count in ((4, 1), (256, 8)):
        assert raykiln.check(lookups(tmp_path, length, count), deep=True).placement.threads == count
    assert raykiln.run(lookups(tmp_path, 4, threads=1), local=True).record.attempts[0].placement == Placement(1)


@pytest.mark.skipif(len(CORES) < 2, reason="on one core, OpenMP never spins for long")
def test_a_sleeping_team_shortens_openmps_spins_while_it_lasts():
    usual = {name: value for name, value in os.environ.items() if not name.startswith(("GOMP_", "OMP_WAIT"))}
    output = subprocess.check_output([sys.executable, "-c", SPINNING], env=usual, text=True)
    before, during, after = map(float, output.split())
    assert during < min(before, after) / 4


def test_spins_are_short_only_while_other_processes_take_the_cores(monkeypatch):
    free, events = [2.0], []

    @contextlib.contextmanager
    def short_spins():
        events.append("short")
        yield
        events.append("long")

    monkeypatch.setattr(threads, "free_cores_meter", lambda: lambda: free[0])
    monkeypatch.setattr(threads, "short_spins", short_spins)
    with threads.worker_threads(GradientJob(kind="any"), Placement(1, borrowed_cpus=1)):
        for free[0], count in ((1.0, 1), (1.9, 2), (1.0, 3)):
            eventually(lambda count=count: len(events) == count)
    assert events == ["short", "long"] * 2


def test_the_cores_that_another_process_takes_are_not_free():
    def free_cores():
        meter = threads.free_cores_meter()
        time.sleep(0.2)
        return meter()

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            eventually(lambda: free_cores() < len(CORES) - 0.8)
        finally:
            busy.kill()
