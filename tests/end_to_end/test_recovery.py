"""Real training under real faults, held to an unbroken plain loop."""

import pytest

import raykiln
from raykiln.api.verification import differences_between
from raykiln.testing import Subject
from support.cli import eventually
from support.faults import at_step, little_memory
from support.nodes import ExtraNode
from support.pretraining import reference, tiny_job

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]


def test_training_grows_when_a_node_joins_and_shrinks_when_it_is_killed(cluster, prose, tmp_path):
    values = tiny_job(prose)
    # The rate is low, so that rounding errors do not grow over this many steps.
    values["train"]["steps"], values["optimizer"]["lr"] = 100_000, 1e-5
    job = cluster.job("elastic", **values, resources={"workers": [1, 3]}, checkpoint={"every": 10})
    run = raykiln.submit(job)

    def trained(attempt, steps):
        assert run.refresh().record.active, run.reason
        return run.progress and run.progress.attempt == attempt and run.step > run.record.attempts[-1].from_step + steps

    eventually(lambda: trained(1, 0))
    with ExtraNode(cluster, tmp_path) as node:
        eventually(lambda: trained(2, 25))
        node.kill()
        eventually(lambda: trained(3, 25) or len(run.record.attempts) > 3)
        run.stop()
    assert [(each["cause"], each["placement"]["workers"]) for each in run.history()] == [
        ("submitted", 2),
        ("the cluster has room for 3 workers", 3),
        ("a node left", 2),
    ]
    assert run.history()[1]["seconds"]["redoing"] == 0
    losses = dict(run.metrics()["train/loss"])
    assert losses == pytest.approx(dict(enumerate(reference(job, until=max(losses))["losses"], start=1)), abs=1e-4)


def test_an_elastic_job_saves_at_a_notice_and_goes_on_without_that_node(cluster, prose, tmp_path):
    values = tiny_job(prose)
    values["train"]["steps"] = 100_000
    with ExtraNode(cluster, tmp_path) as node:
        run = at_step(raykiln.submit(values, {"resources.workers": [1, 3], "checkpoint.every": 100_000}), 5)
        node.give_notice()
        at_step(run, 5, attempt=2)
        saved = run.record.attempts[1].from_step
        at_step(run, saved + 5, attempt=2).stop()
    assert [(each["cause"], each["placement"]["workers"]) for each in run.history()] == [
        ("submitted", 3),
        ("a node got a preemption notice", 2),
    ]
    assert saved >= 5 and run.history()[1]["seconds"]["redoing"] == 0


@pytest.mark.timeout(300)
def test_a_worker_that_keeps_the_others_waiting_is_restarted(cluster, prose):
    job = cluster.job("stalled", **tiny_job(prose) | {"kind": "stalling"}, checkpoint={"every": 10})
    run = raykiln.run(job, {"resources.workers": 2, "hang_timeout": "1m"})
    first, second = run.record.attempts
    assert (first.outcome, second.from_step) == ("a worker hung, and kept the others waiting for 60 s", 10)
    losses = dict(run.metrics()["train/loss"])
    assert losses == pytest.approx(dict(enumerate(reference(job)["losses"], start=1)), abs=1e-4)


def test_verify_a_fork_and_an_export_work_in_a_bucket(cluster, prose, bucket):
    values = tiny_job(prose)
    values["optimizer"]["warmup_steps"], values["train"]["steps"] = 1, 5000
    job = cluster.job("proof", **values)
    found = cluster.json("verify", job, "optimizer.warmup_steps=1", "--storage", bucket)
    assert (found["passed"], found["largest_difference"]) == (True, 0)
    assert {"weights", "train/loss", "lr/emb", "result/val_loss"} <= set(found["differences"])
    first, second = found["broken"]["history"]
    assert first["outcome"] == "a worker died" and second["from_step"] in (10, 20)

    # From step 20 of 30 to a length of 45: the same data and moments, under the longer schedule.
    source = found["unbroken"]
    fork = cluster.json("run", job, "train.steps=45", "--from", source["dir"], "--from-step", 20, "--storage", bucket)
    assert fork["forked_from"] == {"run": source["id"], "step": 20, "dir": source["dir"]}
    expected = reference(job, "train.steps=45", length_at=lambda step: 30 if step <= 20 else 45)["losses"]
    losses = dict(cluster.json("metrics", fork["dir"])["train/loss"])
    assert losses == pytest.approx(dict(enumerate(expected[20:], start=21)), abs=1e-4)
    cluster("export", fork["dir"], "forked")
    assert raykiln.load_model(cluster.cwd / "forked").generate("The") == raykiln.load_model(fork["dir"]).generate("The")


def test_a_worker_that_runs_out_of_memory_says_so_and_is_not_retried(cluster, prose, tmp_path):
    job = cluster.job("huge", **tiny_job(prose))
    run = cluster.json("run", job, "model.width=131072", little_memory(tmp_path), code=1)
    assert run["attempts"] == 1
    assert "ran out of memory" in run["reason"] and "train.micro_batch" in run["reason"]


@pytest.mark.parametrize("kind", ["llm.pretrain", "mesh.transolver", "psro", "robust-rl"])
def test_one_worker_on_ray_gives_a_local_runs_numbers_and_resumes_one(tmp_path, kind):
    subject = Subject(kind, tmp_path)
    example = {"psro": "ppo"}.get(kind, next(iter(subject.examples)))
    alone = {"resources.workers": 1} | ({"train.shards": 1} if kind == "mesh.transolver" else {})
    local, stopped = subject.run(example, alone), subject.run(example, alone, fault="stop")
    on_ray = raykiln.run(local.dir / "job.yaml", storage=tmp_path / "runs")
    assert stopped.status == "stopped" and raykiln.resume(stopped).record.attempts[1].from_step > 0
    for run in (on_ray, stopped):
        assert not run.to_json()["local"] and max(differences_between(local, run).values()) <= 1e-5


@pytest.mark.parametrize(
    "job",
    [
        {"kind": "psro", "game": {"name": "kuhn_poker"}, "oracle": {"lr": 1e30}},
        {
            "kind": "robust-rl",
            "env": {"name": "garnet"},
            "uncertainty": {"set": "contamination"},
            "learner": {"name": "ppo", "lr": 1e30},
        },
    ],
    ids=lambda job: job["kind"],
)
def test_a_learner_that_diverges_names_the_step_and_is_not_retried(job):
    with pytest.raises(raykiln.RunFailed, match=r"At step 1: Training diverged") as caught:
        raykiln.run(job)
    assert len(caught.value.run.record.attempts) == 1
