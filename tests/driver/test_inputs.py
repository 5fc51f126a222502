"""A job names a model. The run records which one it got, keeps to it, and waits for one that is not finished."""

import shutil

import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import submitted_job
from raykiln.runs.references import awaited_folders
from support.cli import PLUGIN, eventually
from support.released import copy_released
from support.runs import make_run

SUM = {"kind": "sum"}


@pytest.fixture(autouse=True)
def plug_in(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(cli):
    """Start a local run in a process of its own, and give it once it has the reason or the step."""
    processes = []

    def start(name, ready, **values):
        processes.append(cli.start("run", cli.job(name, **SUM, **values), "--local"))
        return eventually(lambda: next((run for run in raykiln.list_runs() if run.name == name and ready(run)), None))

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def is_waiting(run):
    return "waiting for run" in (run.reason or "")


def test_a_run_a_sweep_and_an_export_are_recorded_as_inputs(cli, tmp_path):
    first = raykiln.run(SUM | {"name": "first", "steps": 5}, local=True, storage="elsewhere")
    sweep = raykiln.tune(SUM, ["steps=grid(5)"], local=True, storage="elsewhere")
    best, export = sweep.result["best"]["id"], raykiln.export(first, "export")
    for base, run_id in (("first", first.id), (first.id, first.id), ("export", first.id), (sweep.id, best)):
        run = raykiln.run(SUM | {"base": base}, local=True, storage="elsewhere")
        [recorded] = run.to_json()["inputs"]
        assert run.result["total"] == 7
        assert [recorded[name] for name in ("key", "kind", "run", "step")] == ["base", "sum", run_id, 5]
        assert base != "export" or recorded["model"] == str(export)
    assert f"(run {best} at step 5)" in cli.in_process()("status", run.dir).stdout


def test_a_job_waits_for_an_unfinished_run_and_can_be_stopped_meanwhile(start, tmp_path):
    first = start("first", lambda run: run.step, gate=str(tmp_path / "gate"), steps=5)
    for deep in (False, True):
        assert f"will wait for run {first.id}" in " ".join(raykiln.check(SUM | {"base": "first"}, deep=deep).warnings)
    second, third = (start(name, is_waiting, base="first") for name in ("second", "third"))
    assert (second.status, second.record.attempts[0].placement) == ("queued", None)
    assert third.stop().status == "stopped"
    (tmp_path / "gate").touch()
    assert second.wait().result["total"] == raykiln.resume(third, local=True).result["total"] == 7
    assert second.record.attempts[0].started_at > first.refresh().record.ended_at


@pytest.mark.parametrize("end", ["failed: RuntimeError: the gate was shut", "stopped before its end"])
def test_a_waiting_job_fails_with_the_reason_if_that_run_does_not_finish(start, tmp_path, end):
    first = start("first", lambda run: run.step, gate=str(gate := tmp_path / "gate"), steps=5)
    second = start("second", is_waiting, base="first")
    if end.startswith("failed"):
        (tmp_path / "shut").write_text("shut")
        (tmp_path / "shut").rename(gate)
    else:
        first.stop()
    assert second.wait().status == "failed"
    assert f"second.yaml:2 base: run {first.id} {end}" in second.reason

    gate.write_text("")
    raykiln.resume(first, local=True)
    assert raykiln.resume(second, local=True).result["total"] == 7


@pytest.fixture
def going(tmp_path):
    """Two runs that look queued for as long as a test needs."""
    folders = [make_run(tmp_path / "runs", run_id=name) for name in ("one", "two")]
    for folder in folders:
        folder.leases.claim(1)
    return folders


def end(folder, status, reason=None):
    folder.write_record(folder.record().ended(status, reason, 2000.0))


@pytest.mark.parametrize("tune", [None, {"space": {"steps": "grid(2)"}}])
def test_after_waits_for_every_run_with_no_worker_and_no_trial(going, tune):
    def watch(run):
        if is_waiting(run) and run.reason not in seen:
            seen[run.reason] = run.status, run.folder.children(), awaited_folders(submitted_job(run.folder))
            end(going[len(seen) - 1], "succeeded")

    seen = {}
    run = raykiln.run(SUM | {"after": ["one", "runs/two"], "tune": tune}, local=True, storage="runs", watch=watch)
    assert seen == {
        "waiting for run one (job) and 1 more": ("queued", [], going),
        "waiting for run two (job)": ("queued", [], going[1:]),
    }
    assert (run.status, run.record.inputs) == ("succeeded", [])


@pytest.mark.parametrize(("status", "words"), [("failed", "failed: of a cause"), ("stopped", "stopped before its end")])
def test_after_fails_with_the_reason_of_the_first_run_that_does_not_finish(going, status, words):
    job, options = SUM | {"name": "late", "after": ["one", "two"]}, {"local": True, "storage": "runs"}
    for _ in ("while it waits", "before a run is made"):
        with pytest.raises(InputError, match=rf"after\.1: run two {words}"):
            raykiln.run(job, watch=lambda run: is_waiting(run) and end(going[1], status, "of a cause"), **options)
    assert len(raykiln.list_runs(storage="runs")) == 3
    shutil.rmtree(going[0].store.root)
    with pytest.raises(InputError, match=r"after\.0: there is no run at"):
        raykiln.resume("late", **options)
    assert raykiln.resume("late", ["after=null"], **options).status == "succeeded"


def test_a_run_that_has_begun_needs_the_runs_before_it_no_longer(tmp_path):
    first = raykiln.run(SUM | {"name": "first"}, local=True)
    with pytest.raises(InputError, match=r"after: No run 'frist'.*Did you mean first"):
        raykiln.check(SUM | {"after": "frist"})
    (gate := tmp_path / "gate").write_text("shut")
    with pytest.raises(raykiln.RunFailed) as caught:
        raykiln.run(SUM | {"after": "first", "gate": "gate"}, local=True)
    shutil.rmtree(first.dir)
    gate.write_text("")
    assert raykiln.resume(caught.value.run, local=True).status == "succeeded"


def test_a_job_that_names_a_failed_run_is_refused_before_it_makes_a_run(tmp_path):
    (tmp_path / "gate").write_text("shut")
    with pytest.raises(raykiln.RunFailed):
        raykiln.run(SUM | {"name": "first", "gate": "gate"}, local=True)
    for call in (raykiln.check, lambda job: raykiln.run(job, local=True)):
        with pytest.raises(InputError, match=r"base: run \w+ failed: RuntimeError: the gate was shut"):
            call(SUM | {"base": "first"})
    assert len(raykiln.list_runs()) == 1


def test_a_resume_refuses_a_model_that_has_changed(tmp_path):
    export = raykiln.export(raykiln.run(SUM, local=True), "export")
    (gate := tmp_path / "gate").write_text("shut")
    with pytest.raises(raykiln.RunFailed) as caught:
        raykiln.run(SUM | {"base": "export", "gate": "gate"}, local=True)
    gate.write_text("")
    saved = (export / "total.json").read_text()
    (export / "total.json").write_text("1000")
    with pytest.raises(InputError, match="export is no longer the model that the run began with"):
        raykiln.resume(caught.value.run, local=True)
    (export / "total.json").write_text(saved)
    assert raykiln.resume(caught.value.run, local=True).result["total"] == 4


def test_a_stopped_run_is_taken_as_it_is_and_stays_at_that_step(tmp_path):
    stored = copy_released(tmp_path / "stored")
    stopped = raykiln.open_run("llm", storage=stored / "runs")
    job = {"kind": "llm.pretrain", "model": {"init_from": str(stopped.dir), "context": 8}}
    job |= {"data": {"files": str(stored / "data/prose.txt")}, "train": {"steps": 1, "batch": 2, "precision": "fp32"}}
    run = raykiln.run(job, local=True)
    [recorded] = run.record.inputs
    assert (recorded.model, recorded.run, recorded.step) == (str(stopped.dir), stopped.id, stopped.step)
    text = raykiln.load_model(stopped).generate("the", max_tokens=20)
    shutil.rmtree(stopped.dir)
    assert raykiln.load_model(recorded.location).generate("the", max_tokens=20) == text


def test_a_folder_that_holds_no_model_is_named_with_its_key(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=r"base: .*empty has no config\.json, and is no run and no export"):
        raykiln.run(SUM | {"base": "empty"}, local=True)


@pytest.mark.faults
def test_a_model_in_a_bucket_predicts_and_is_an_input_also_of_a_run_there(bucket, tmp_path):
    first = raykiln.run(SUM | {"name": "first", "steps": 5}, local=True, storage=bucket)
    assert raykiln.predict(first.dir, {"x": [1]})["prediction"].tolist() == [6]
    for base, storage in (("first", bucket), (first.dir, None)):
        run = raykiln.run(SUM | {"base": base}, local=True, storage=storage)
        assert (run.result["total"], run.record.inputs[0].run) == (7, first.id)
