"""What a scheduler's next try does with a run. KubeRay is played by running a RayJob's entry point again."""

import shlex
import time
from dataclasses import dataclass

import psutil
import pytest
import yaml

import raykiln
from raykiln.api.scheduled import try_on_kuberay
from raykiln.checks.job import load_job
from raykiln.driver.node_watch import PREEMPTED
from raykiln.errors import InputError, Problem
from raykiln.runs.folder import SCHEDULER_JOB_VARIABLE, StopRequest
from support.cli import Cli, eventually
from support.runs import make_run

JOB = {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}
NOTICE, USERS = StopRequest(PREEMPTED, interruption=True), StopRequest("the user stopped it")


@pytest.fixture
def is_resumed(tmp_path, monkeypatch):
    """Whether a try of the RayJob of this name turns to its cluster, of which there is none."""
    monkeypatch.setenv("RAYKILN_STORAGE", str(tmp_path))

    def tries(name="first"):
        monkeypatch.setenv(SCHEDULER_JOB_VARIABLE, name)
        try:
            try_on_kuberay(JOB, "mine", "http://127.0.0.1:1", print, print)
        except InputError as error:
            assert "No Ray dashboard answers" in str(error)
            return True
        return False

    return tries


def left_by_the_first_try(storage, *requests, **record):
    folder = make_run(storage, load_job(JOB).job, "mine", **record)
    folder.note_scheduler_job("first", 1)
    for request in requests:
        folder.request_stop(request)
    return folder


@pytest.mark.parametrize(
    ("requests", "record", "resumed"),
    [
        ([], {"status": "running"}, True),
        ([NOTICE], {"status": "stopped"}, True),
        ([], {"status": "failed"}, True),
        ([StopRequest("its sweep failed", cleanup=True)], {"status": "failed"}, True),
        ([USERS], {"status": "stopped"}, False),
        ([USERS], {"status": "running"}, False),
        ([NOTICE, USERS], {"status": "stopped"}, False),
        ([USERS, NOTICE], {"status": "stopped"}, False),
        ([], {"status": "stopped"}, False),
        ([NOTICE], {"status": "failed", "diverged": True}, False),
        ([], {"status": "failed", "problems": [Problem("wrong")]}, False),
        ([], {"status": "failed", "own_fault": True}, False),
    ],
)
def test_a_retry_resumes_only_an_interrupted_run_and_a_new_rayjob_any(is_resumed, tmp_path, requests, record, resumed):
    left_by_the_first_try(tmp_path, *requests, **record)
    assert (is_resumed("first"), is_resumed("second")) == (resumed, True)


def test_a_stop_between_two_tries_holds(is_resumed, tmp_path):
    left_by_the_first_try(tmp_path, NOTICE, status="stopped")
    raykiln.open_run("mine").stop()
    assert not is_resumed()


def test_a_retry_does_not_wait_for_a_driver_that_the_lost_cluster_never_started(is_resumed, tmp_path):
    left_by_the_first_try(tmp_path).leases.claim(1)
    assert is_resumed()


@dataclass
class RayJob:
    cli: Cli
    run_id: str
    words: list[str]
    env: dict[str, str]

    @classmethod
    def of(cls, cli, run_id, **job):
        path = cli.job(run_id, kind="counter", **job)
        spec = yaml.safe_load(cli("submit", path, "--emit", "kuberay", "--id", run_id).stdout)["spec"]
        assert spec["backoffLimit"] > 0
        [head] = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
        env = {each["name"]: each["value"] for each in head["env"]}
        # The shared cluster is older than the manifest, so its variables reach the driver through the job.
        here = {"/raykiln/job.yaml": cli.job(run_id, kind="counter", env={"vars": env}, **job)}
        here["http://127.0.0.1:8265"] = cli.services["ray_address"]
        return cls(cli, run_id, [here.get(word, word) for word in shlex.split(spec["entrypoint"])[1:]], env)

    def run(self):
        return next((run for run in raykiln.list_runs(storage=self.cli.home / "runs") if run.id == self.run_id), None)

    def start(self):
        process = self.cli.start(*self.words, env=self.env)
        eventually(lambda: (run := self.run()) and run.step)
        return process


@pytest.mark.faults
def test_a_rayjob_resumes_after_a_notice_within_one_time_limit_and_repeats_no_bug(cluster):
    job = RayJob.of(cluster, "limited", steps=100_000, pause=0.1, time_limit="20s")
    first = job.start()
    eventually(lambda: time.time() - job.run().record.attempts[0].started_at > 8)
    psutil.Process(job.run().folder.leases.newest().pid).terminate()
    first.communicate()
    assert first.returncode == 130
    # Exit code 0 ends the retries. One that comes all the same changes nothing.
    for _ in range(2):
        assert "it reached its time limit" in cluster(*job.words, env=job.env).stdout
    before, after = (each.ended_at - each.started_at for each in job.run().record.attempts)
    assert before + after >= 20 > after

    job = RayJob.of(cluster, "buggy", fault="bug")
    for _ in range(2):
        assert "a bug in the kind" in cluster(*job.words, env=job.env, code=1).stdout
    assert len(job.run().record.attempts) == 1
