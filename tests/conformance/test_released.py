"""What release 0.1.0 stored opens whole. `expected.json` has what that release's registered models answered."""

import json
import pkgutil

import mlflow
import numpy as np
import pytest

import raykiln
from raykiln.plugins.interface import load_kind
from support.released import FIXTURES, copy_released, served_input

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
CURVES = {"llm": "train/loss", "mesh": "train/loss", "psro": "welfare", "robust-rl": "train/reward_per_step"}

pytestmark = pytest.mark.parametrize("name", EXPECTED)


@pytest.fixture
def stored(tmp_path):
    return copy_released(tmp_path / "stored")


def first_answers(name, outputs):
    return np.ravel(outputs["cp"] if name == "mesh" else outputs)[:4].tolist()


def test_a_stopped_run_opens_and_resumes_onto_its_curve(stored, name):
    run, unbroken = (raykiln.open_run(name, storage=stored / each) for each in ("runs", "finished"))
    assert (run.status, run.step, run.to_json()["attempts"]) == ("stopped", EXPECTED[name]["step"], 1)
    assert "The run stopped" in run.logs() and raykiln.load_model(run)

    raykiln.resume(run, local=True)
    assert (run.status, run.record.attempts[1].from_step) == ("succeeded", EXPECTED[name]["step"])
    curve, whole = (dict(each.metrics()[CURVES[name]]) for each in (run, unbroken))
    assert list(curve) == list(whole)
    if name != "robust-rl":  # Its checkpoint holds no episodes, so PPO begins new ones.
        assert curve == pytest.approx(whole, abs=1e-3)


def test_a_job_that_leaves_its_cpus_to_the_default_still_finds_its_run(stored, name):
    run = raykiln.open_run(name, storage=stored / "finished")
    job, default = run.folder.store.path("job.yaml"), {"resources.cpus_per_worker": None}
    assert raykiln.check(job, default).job.resources.cpus_per_worker == "auto"
    again = raykiln.run(job, default, run_id=run.id, storage=stored / "finished", local=True)
    assert [each.placement.threads for each in again.record.attempts] == [1]


def test_a_finished_run_and_its_exports_old_and_new_give_the_same_model(stored, name):
    run = raykiln.open_run(name, storage=stored / "finished")
    serve = pkgutil.resolve_name(load_kind(run.record.entry).serve)
    for source in (run, stored / "exports" / name, raykiln.export(run, stored / "again")):
        served = serve(raykiln.load_model(source))
        outputs = served.predict(served_input(name), **served.params)
        assert first_answers(name, outputs) == pytest.approx(EXPECTED[name]["served"], abs=1e-4)


def test_a_registered_model_answers_as_it_did(stored, name):
    outputs = mlflow.pyfunc.load_model(str(stored / "registered" / name)).predict(served_input(name))
    assert first_answers(name, outputs) == pytest.approx(EXPECTED[name]["served"], abs=1e-4)
