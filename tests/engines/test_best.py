"""The best checkpoint is the run's model, for each kind that follows a gradient."""

import json
import pkgutil

import pytest

import raykiln
from raykiln.checks.job import load_document, preflight
from raykiln.runs.lookup import cache_for
from raykiln.runs.trained import WEIGHTS_FILE, model_folder, steps_of
from raykiln.testing import Subject

BEST = 4
KINDS = {
    "llm.pretrain": ("raykiln.kinds.llm.pretrain.task:PretrainTask", "val/loss"),
    "mesh.transolver": ("raykiln.kinds.mesh.task:TransolverTask", "val/rel_l2"),
}
SHORT = {"train.steps": 12, "train.eval_every": 2, "checkpoint.every": 1, "checkpoint.keep": 2}


class Runs:
    """Every validation but that of one step gets a penalty, so it is known which is the best."""

    def __init__(self, kind, folder, monkeypatch):
        self.subject, (path, self.metric), self.best, self.at_step = Subject(kind, folder), KINDS[kind], BEST, {}
        task = pkgutil.resolve_name(path)
        rates, evaluate = task.rates, task.evaluate

        def noting_the_step(task, step):
            self.step = step
            self.at_step.pop(step, lambda: None)()
            return rates(task, step)

        def with_a_penalty(task, forward):
            scores = evaluate(task, forward)
            return scores | {self.metric: scores[self.metric] + 100 * abs(self.step - self.best)}

        monkeypatch.setattr(task, "rates", noting_the_step)
        monkeypatch.setattr(task, "evaluate", with_a_penalty)

    def run(self, changes=None, fault=None):
        return self.subject.run(next(iter(self.subject.examples)), SHORT | (changes or {}), fault)

    def require_model_of(self, run, step, source=None):
        """The model is scored afresh, by the kind's own reference."""
        loaded, name = load_document(run.folder.job_document()), self.metric.replace("/", "_")
        job = loaded.job.on_one_worker()
        data = preflight(loaded.kind, job, 1, cache_for(run.folder.store.parent)).data
        score = pkgutil.resolve_name(loaded.kind.score)(raykiln.load_model(source or run), job, data)[name]
        logged = dict(run.metrics()[self.metric])[step]
        assert score == pytest.approx(logged - 100 * abs(step - self.best), abs=1e-4)
        if run.result:
            assert (run.result["best_step"], run.result[name], steps_of(run.folder)["step"]) == (step, logged, step)


@pytest.fixture
def runs(request, tmp_path, monkeypatch):
    return Runs(getattr(request, "param", "llm.pretrain"), tmp_path, monkeypatch)


def kept_steps(run):
    return [each.step for each in run.folder.checkpoints.committed()]


def damage(folder, step):
    [checkpoint] = (each for each in folder.checkpoints.committed() if each.step == step)
    checkpoint.store.write(next(iter(checkpoint.files)), b"damaged")


@pytest.mark.parametrize("runs", KINDS, indirect=True)
def test_the_result_the_model_and_its_export_are_of_the_best_step(runs, tmp_path):
    run = runs.run(fault="kill")
    assert len(run.record.attempts) == 2 and kept_steps(run) == [12, 11, BEST] and "stopped_at_step" not in run.result
    runs.require_model_of(run, BEST)
    runs.require_model_of(run, BEST, export := raykiln.export(run, tmp_path / "export"))
    assert json.loads((export / "raykiln.json").read_text())["step"] == BEST
    model_folder(run.folder).remove(WEIGHTS_FILE)
    runs.require_model_of(run, BEST)


@pytest.mark.parametrize("runs", KINDS, indirect=True)
def test_patience_ends_a_killed_run_where_it_would_an_unbroken_one(runs):
    run = runs.run({"train.patience": 3}, fault="kill")
    assert run.status == "succeeded" and run.record.attempts[1].from_step > BEST
    assert run.result["stopped_at_step"] == run.metrics()["train/loss"][-1][0] == BEST + 3 * 2
    model_folder(run.folder).remove(WEIGHTS_FILE)
    runs.require_model_of(run, BEST)


def stopped_at(runs, step, changes=None):
    runs.at_step[step] = lambda: raykiln.list_runs(storage=runs.subject.folder / "runs")[0].stop(wait=False)
    return runs.run(changes)


def test_an_unfinished_run_gives_its_best_so_far_and_a_fork_chooses_its_own(runs, tmp_path):
    run = stopped_at(runs, 9)
    assert run.status == "stopped" and kept_steps(run) == [9, 8, BEST]
    runs.require_model_of(run, BEST)
    assert json.loads((raykiln.export(run, tmp_path / "export") / "raykiln.json").read_text())["step"] == BEST
    job, storage = run.folder.store.path("job.yaml"), run.folder.store.parent.root
    runs.require_model_of(raykiln.run(job, from_run=run, local=True, storage=storage), 10)


def test_a_run_that_falls_back_on_an_older_checkpoint_still_has_that_ones_best(runs):
    runs.best = 8
    run = stopped_at(runs, 8)
    assert kept_steps(run) == [8, 7, 6]
    damage(run.folder, 8)
    runs.best = 0
    assert raykiln.resume(run, local=True).result["best_step"] == 6


@pytest.mark.parametrize(("resumed", "step"), [(True, 10), (False, 12)])
def test_a_damaged_best_gives_way_to_a_model_that_exists(runs, resumed, step):
    if resumed:
        damage((run := stopped_at(runs, 9)).folder, BEST)
        run = raykiln.resume(run, local=True)
    else:
        runs.at_step[9] = lambda: damage(raykiln.list_runs(storage=runs.subject.folder / "runs")[0].folder, BEST)
        run = runs.run()
    assert f"The best checkpoint, of step {BEST}, is damaged" in run.logs()
    runs.require_model_of(run, step)
