"""A user's kind with BatchNorm, dropout, odd buffers and frozen, tied and unused parameters, on real processes."""

import itertools

import pytest
import torch

from raykiln.engines.gradient.trained import load_trained, read_weights
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import read_metrics
from raykiln.spec.job import Checkpointing
from raykiln.storage.store import Store
from support.distributed import on_processes
from support.own_kind import Net, OwnJob, plain_loop, validation_loss
from support.own_runs import stop_and_fail_locally, train_cases

pytestmark = pytest.mark.timeout(600)

STAGES, STEPS, HALF = [0, 1, 2, 3], 6, 3
EVERYWHERE = list(itertools.product([1, 2], STAGES))


def job(noisy=False, method="adamw", seed=0, **train):
    train = {"steps": STEPS, "batch": 16, "micro_batch": 4, "eval_every": STEPS, "precision": "fp32"} | train
    saving = {"every": HALF, "keep": 2}
    return OwnJob(kind="own", name="own", seed=seed, noisy=noisy, method=method, train=train, checkpoint=saving)


class Runs:
    def __init__(self, root):
        self.root = root

    def folder(self, name):
        return RunFolder(self.root / name)

    def losses(self, name, metric="train/loss"):
        return [value for _, value in read_metrics(self.folder(name).metrics)[metric]]

    def weights(self, name):
        return read_weights(self.folder(name))

    def draws(self, name):
        store = self.folder(name).store / "draws"
        return {name: store.read_json(name) for name in store.names()}

    def assert_same(self, name, other, first=0):
        assert self.losses(name) == self.losses(other)[first:]
        assert self.losses(name, "val/loss")[-1] == self.losses(other, "val/loss")[-1]
        torch.testing.assert_close(self.weights(name), self.weights(other), atol=0, rtol=0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One launch for each worker count. A case is a job, the case that it resumes, and whether bf16 is fast."""
    root = Store(tmp_path_factory.mktemp("own"))
    for workers in (2, 1):
        cases = {}
        for stage in STAGES:
            cases[f"plain-{workers}-{stage}"] = (job(zero=stage),)
            cases[f"noisy-{workers}-{stage}"] = (job(True, zero=stage),)
            cases[f"resumed-{workers}-{stage}"] = (job(True, zero=stage), f"noisy-{workers}-{stage}")
        for stage in STAGES:
            cases[f"moved-{workers}-{stage}"] = (job(zero=stage), f"plain-{workers}-{(stage + 1) % 4}")
        cases[f"watched-{workers}"] = (job(True, eval_every=1, zero=2),)
        cases[f"recomputed-{workers}"] = (job(True, activation_checkpointing=True, zero=2),)
        if workers == 2:
            for method in ("sgd", "adagrad"):
                cases[method] = (job(method=method),)
                cases[f"{method}-moved"] = (job(method=method, zero=3), method)
            cases["offloaded"] = (job(zero=3, offload=True), "plain-2-0")
        else:
            cases["shrunk"], cases["reseeded"] = (job(), "plain-2-3"), (job(True, seed=1),)
            cases["bf16"] = (job(precision="auto"), None, True)
            cases["bf16-on-slow"] = (job(precision="auto"), "bf16", False)
            cases["fp32"] = (job(precision="auto"), None, False)
            cases["fp32-on-fast"] = (job(precision="auto"), "fp32", True)
            cases["overruled"] = (job(precision="fp32"), "bf16", True)
        on_processes(workers, train_cases, root, cases, HALF)
    return Runs(root)


@pytest.mark.parametrize(("workers", "stage"), EVERYWHERE)
def test_training_and_the_saved_state_match_a_plain_loop(runs, workers, stage):
    (losses, model), name = plain_loop(job(), workers), f"plain-{workers}-{stage}"
    assert runs.losses(name) == pytest.approx(losses, abs=1e-4)
    load_trained(saved := Net(job()), runs.weights(name))
    torch.testing.assert_close(dict(saved.named_parameters()), dict(model.named_parameters()), atol=1e-4, rtol=0)
    torch.testing.assert_close(dict(saved.named_buffers()), dict(model.named_buffers()), atol=1e-2, rtol=1e-12)
    assert saved.odd.count == model.odd.count
    assert runs.losses(name, "val/loss") == pytest.approx([validation_loss(model)], abs=1e-4)


@pytest.mark.parametrize(("workers", "stage"), EVERYWHERE)
def test_the_saved_model_gets_the_score_that_was_reported(runs, workers, stage):
    load_trained(model := Net(job(True)), runs.weights(f"noisy-{workers}-{stage}"))
    assert runs.losses(f"noisy-{workers}-{stage}", "val/loss") == pytest.approx([validation_loss(model)], abs=1e-6)


@pytest.mark.parametrize(("workers", "stage"), EVERYWHERE)
def test_a_resume_is_exact(runs, workers, stage):
    runs.assert_same(f"resumed-{workers}-{stage}", f"noisy-{workers}-{stage}", HALF)


@pytest.mark.parametrize(("workers", "stage"), EVERYWHERE)
def test_a_resume_on_another_stage_stays_on_the_curve_and_moves_no_frozen_or_unused_parameter(runs, workers, stage):
    name = f"moved-{workers}-{stage}"
    assert runs.losses(name) == pytest.approx(plain_loop(job(), workers)[0][HALF:], abs=1e-4)
    weights, untrained = runs.weights(name), ("frozen_group", "left_out", "unused", "ids", "tied.bias", "transposed")
    for key, first in Net(job()).named_parameters():
        assert torch.equal(weights[key], first) == key.startswith(untrained), key


@pytest.mark.parametrize("method", ["sgd", "adagrad"])
def test_other_optimisers_resume_too(runs, method):
    losses = plain_loop(job(method=method), 2)[0]
    assert runs.losses(method) == pytest.approx(losses, abs=1e-4)
    assert runs.losses(f"{method}-moved") == pytest.approx(losses[HALF:], abs=1e-4)


def test_an_offloaded_model_resumes(runs):
    assert runs.losses("offloaded") == pytest.approx(plain_loop(job(), 2)[0][HALF:], abs=1e-4)


def test_fewer_workers_go_on_from_the_leaders_buffers(runs):
    rows_seen = HALF * 8 + (STEPS - HALF) * 16
    assert runs.weights("shrunk")["odd.seen"] == 2**40 + 1 + rows_seen


def test_a_table_that_the_model_rebuilds_is_not_saved(runs):
    assert {"odd.table", "odd.drifting"} & runs.weights("plain-1-2").keys() == {"odd.drifting"}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("variant", ["watched", "recomputed"])
def test_neither_validation_nor_recomputation_moves_the_curve(runs, variant, workers):
    runs.assert_same(f"{variant}-{workers}", f"noisy-{workers}-2")


def test_draws_follow_from_the_seed_the_step_and_the_rows(runs):
    draws = runs.draws("noisy-2-2")
    assert draws == runs.draws("noisy-1-0")
    values = [value for each in (*draws.values(), *runs.draws("reseeded").values()) for value in each]
    assert len({round(value, 6) for value in values}) == 2 * STEPS * 4 * 3


def test_an_automatic_precision_stays_as_the_first_attempt_chose_it(runs):
    assert runs.losses("bf16") != pytest.approx(runs.losses("fp32"), abs=1e-4)
    runs.assert_same("bf16-on-slow", "bf16", HALF)
    runs.assert_same("fp32-on-fast", "fp32", HALF)
    assert runs.folder("bf16-on-slow").settled() == {"train.precision": "bf16", "train.compile": False}


def test_a_precision_that_is_given_at_a_resume_wins(runs):
    assert runs.losses("overruled") != runs.losses("bf16")[HALF:]
    assert runs.folder("overruled").settled()["train.precision"] == "fp32"


def test_a_local_run_stops_at_the_next_step_and_no_run_leaves_a_thread(tmp_path):
    every_step = job(eval_every=1).model_copy(update={"checkpoint": Checkpointing(every=1)})
    assert on_processes(1, stop_and_fail_locally, Store(tmp_path), every_step) == [(3, [])]
