"""A hang, a full disk and a lack of memory, under the kinds that `test_recovery.py` does not put through them."""

import pytest

import raykiln
from support.faults import at_step, fill_disk, little_memory
from support.meshes import write_mixed_set

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]

PSRO = {"kind": "psro", "game": {"name": "kuhn_poker"}, "iterations": 500, "oracle": {"name": "ppo", "steps": 4000}}
ROBUST = {
    "kind": "robust-rl",
    "env": {"name": "garnet"},
    "uncertainty": {"set": "contamination"},
    "learner": {"name": "ppo", "steps": 10**7, "batch": 400, "minibatch": 200},
}


@pytest.fixture
def job(kind, tmp_path_factory):
    if kind != "mesh":
        return {"psro": PSRO, "robust-rl": ROBUST}[kind]
    values = write_mixed_set(tmp_path_factory.mktemp("meshes"))
    values["train"] |= {"steps": 100_000, "shards": 2}
    return values


@pytest.mark.parametrize(
    ("kind", "worker"), [("mesh", "RayTrainWorker"), ("psro", "MatchRunner"), ("robust-rl", "SystemRunner")]
)
def test_a_frozen_worker_is_restarted_and_a_full_disk_then_fails_clearly(cluster, job, worker, small_disk):
    changes = {"resources.workers": 2, "hang_timeout": "5s", "checkpoint.every": 1}
    run = at_step(raykiln.submit(job, changes, storage=small_disk), 3)
    cluster.worker(worker).suspend()
    at_step(run, run.step + 2, attempt=2)
    first, second = run.record.attempts
    assert first.outcome == "a worker hung for 5 s" and second.from_step >= 1

    fill_disk(small_disk / "other data", run)
    assert (run.wait().status, len(run.record.attempts)) == ("failed", 2)
    assert "No space left on device. Make room there." in run.reason
    assert run.folder.checkpoints.newest_whole().step >= second.from_step


@pytest.mark.parametrize(
    ("kind", "changes", "setting"),
    [
        ("mesh", ["model.width=6144", "model.mlp_ratio=64", "model.layers=1", "train.shards=1"], "train.tile"),
        ("psro", ["oracle={hidden: [65536], steps: 3e4, batch: 3e4, minibatch: 3e4}"], "oracle.batch"),
        ("robust-rl", ["learner={name: ppo, hidden: [65536], batch: 3e4, minibatch: 3e4}"], "learner.batch"),
    ],
)
def test_a_lack_of_memory_names_the_kinds_settings_and_is_not_retried(job, changes, setting, tmp_path):
    with pytest.raises(raykiln.RunFailed, match=f"ran out of memory.*{setting}") as caught:
        raykiln.run(job, [*changes, little_memory(tmp_path)])
    assert len(caught.value.run.record.attempts) == 1
