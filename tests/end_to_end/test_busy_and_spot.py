"""A real head that is paused during a submission, and a real node that a mock of its cloud gives notice."""

import contextlib

import psutil
import pytest

import raykiln
from raykiln.services.embedded import Embedded
from support.cli import eventually
from support.faults import at_step
from support.mock_servers import Metadata, serving
from support.nodes import ExtraNode

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]


def test_a_submission_waits_for_a_paused_head_and_its_job_starts_once(cluster):
    before = {job["submission_id"] for job in Embedded().jobs()._json("GET", "/api/jobs/")}
    processes = Embedded()._state().services["ray"].own_processes()
    try:
        for process in processes:
            process.suspend()
        job = cluster.job("patient", kind="counter", steps=5)
        client = cluster.start("submit", job, env={"RAYKILN_PATIENCE_SECONDS": "30"})
        said = next(line for line in client.stderr if "Waiting for" in line)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.resume()
    run_id, rest = client.communicate()
    assert client.returncode == 0, rest
    assert "the embedded Ray" in said and "It is paused" in said
    run = raykiln.open_run(run_id.strip()).wait(200)
    assert (run.status, len(run.record.attempts)) == ("succeeded", 1)
    after = [job["submission_id"] for job in Embedded().jobs()._json("GET", "/api/jobs/")]
    assert len([each for each in after if each and each not in before and run.id in each]) == 1


def test_a_clouds_notice_stops_a_job_at_a_checkpoint_and_the_watch_ends_with_its_node(cluster, tmp_path):
    job = {"kind": "counter", "steps": 100_000, "pause": 0.05, "on_workers": True, "resources": {"workers": 2}}
    with serving(Metadata()) as cloud:
        with ExtraNode(cluster, tmp_path) as node:
            watcher = cluster.start("node", "watch", "aws", "--node-id", node.id, "--metadata-url", cloud.url)
            run = at_step(raykiln.submit(job), 5)
            eventually(lambda: len(cloud.seen) > 2)
            assert run.refresh().status == "running"
            cloud.answer.preempted = True
            assert (run.wait(90).status, run.reason) == ("stopped", "a node got a preemption notice")
            assert run.folder.checkpoints.newest_whole().step == run.step
        assert "Draining its node" in watcher.communicate(timeout=90)[1] and watcher.returncode == 0
