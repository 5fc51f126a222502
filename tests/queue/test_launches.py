"""What the dispatcher makes of Ray's record of a job."""

import json

from ray.dashboard.modules.job.common import JobInfo, JobStatus

from raykiln.cluster.environment import runtime_env
from raykiln.queue.head import Launch, launch_of
from raykiln.queue.shared import NO_STORAGE
from raykiln.spec.job import Job

WITH_PIP = {"env_vars": runtime_env(Job(kind="any", env={"pip": ["wheel"]}), "", "", embedded=False).env_vars}


def job(status, code=None, **runtime_env):
    """As Ray stores one that was submitted at time 1."""
    runtime_env = {"env_vars": {}, **runtime_env}
    info = JobInfo(JobStatus[status], "driver", start_time=1000, runtime_env=runtime_env, driver_exit_code=code)
    return json.loads(json.dumps(info.to_json()))


def holds_its_place(job, held_until, now):
    return launch_of(job, held_until, None, now).holds_place


def test_a_job_keeps_its_place_while_a_busy_head_starts_its_driver():
    for status in ("PENDING", "RUNNING"):
        assert holds_its_place(job(status), None, now=600)
        assert not holds_its_place(job(status), None, now=1000)


def test_a_job_that_installs_packages_for_long_lets_others_pass():
    assert holds_its_place(job("PENDING", **WITH_PIP), None, now=170)
    assert not holds_its_place(job("PENDING", **WITH_PIP), None, now=190)
    assert holds_its_place(job("RUNNING", **WITH_PIP), None, now=190)


def test_a_driver_that_is_up_says_how_long_its_place_is_held():
    assert holds_its_place(job("RUNNING"), 1050.5, now=1000)
    assert not holds_its_place(job("RUNNING"), 200.5, now=201)
    assert not holds_its_place(job("RUNNING"), 0, now=2)


def test_a_job_that_has_ended_holds_no_place():
    assert not holds_its_place(job("FAILED"), None, now=2)
    assert not holds_its_place(job("STOPPED"), 200.5, now=2)


def test_only_a_driver_that_ended_without_a_word_has_died():
    assert launch_of(job("FAILED", 1), 0, ("ended", 1), 2).state == "ended"
    assert launch_of(job("STOPPED"), 0, None, 2).state == "ended"
    assert launch_of(job("RUNNING"), 0, ("succeeded", 1), 2).state == "succeeded"
    assert launch_of(job("FAILED", 1), 0, None, 2).state == "died"
    assert launch_of(job("FAILED", -9), None, None, 2).state == "died"
    assert launch_of(job("FAILED", 1), None, None, 2).state == "never started"
    assert launch_of(job("FAILED", NO_STORAGE), None, None, 2).state == "no storage"


def test_an_interrupted_run_stays_in_the_queue_for_as_long_as_a_head_takes_to_shut_down():
    assert launch_of(job("SUCCEEDED"), 0, ("interrupted", 1), 2) == Launch("going", holds_place=False)
    assert launch_of(job("SUCCEEDED"), 0, ("interrupted", 1), 100).state == "ended"
    assert launch_of(job("STOPPED"), 0, ("interrupted", 1), 2).state == "ended"
