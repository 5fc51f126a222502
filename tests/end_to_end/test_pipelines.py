"""A pipeline on a cluster: all of its jobs are submitted at once."""

import json
import signal

import pytest

import raykiln
from support.cli import eventually
from support.tracked_runs import page_of

pytestmark = pytest.mark.faults


def test_a_pipeline_runs_side_by_side_stops_as_one_and_goes_on(cluster, tmp_path):
    jobs = {
        "first": {"kind": "sum", "steps": 5, "gate": str(gate := tmp_path / "gate")},
        "second": {"kind": "sum", "base": "first"},
        "plan": {"kind": "robust-rl", "env": {"name": "garnet"}},
        "score": {"kind": "evaluate", "model": "plan"},
        "last": {"kind": "sum", "after": ["second", "score"]},
    }
    path = cluster.job("side-by-side", resources={"workers": 1}, jobs=jobs)
    pipeline = raykiln.submit(path)
    assert "nominal_gain" in pipeline["score"].wait(timeout=250).raise_if_failed().result
    eventually(lambda: pipeline["first"].refresh().step)
    assert [run.status for run in pipeline.refresh().runs.values()] == [
        "running",
        "queued",
        "succeeded",
        "succeeded",
        "queued",
    ]

    with cluster.start("run", path, "--json") as process:
        assert any(line.startswith("last: Run ") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        stopped = json.loads(process.communicate()[0])["jobs"]
    assert process.returncode == 130
    assert [(stopped[name]["action"], stopped[name]["run"]["status"]) for name in ("first", "second", "last")] == [
        ("follow", "stopped")
    ] * 3

    gate.touch()
    done = raykiln.run(path)
    assert [job.action for job in done.jobs.values()] == ["resume", "resume", "keep", "keep", "resume"]
    assert (done.status, done["second"].result["total"]) == ("succeeded", 7)
    tags = page_of(cluster.services["tracking_uri"], done["second"].folder).data.tags
    assert done["first"].mirror.run_id in tags["mlflow.note.content"]
