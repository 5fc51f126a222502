"""A model that needs the user's environment plays with the code that it was trained with."""

import importlib
import shutil
import sys

import numpy as np
import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.client.bundle import Bundle, own_code_of
from raykiln.engines.rl.network import Network
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.problem import Problem
from raykiln.kinds.robust_rl.trained import Controller
from raykiln.plugins.models import copy_model
from raykiln.runs.folder import RunFolder
from raykiln.runs.stored_code import code_digest
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store
from support.runs import make_run

TAP = """
import gymnasium, numpy
from my_prices import PRICE

class Tap(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, **options):
        return numpy.zeros(1, "float32"), {}

    def step(self, action):
        return numpy.zeros(1, "float32"), PRICE, False, False, {}
"""


def trained(tmp_path, module, path):
    (project := tmp_path / "project").mkdir()
    (project / module).parent.mkdir(exist_ok=True)
    (project / module).write_text(TAP)
    (project / "my_prices.py").write_text("PRICE = 3")
    (project / "job.yaml").write_text(
        f"kind: robust-rl\nenv: {{id: '{path}'}}\nlearner: {{name: ppo}}\nuncertainty: {{set: contamination}}\n"
        "evaluation: {steps: 2, burn_in: 0}"
    )
    loaded = load_job(project / "job.yaml")
    code = own_code_of(loaded)
    run = make_run(tmp_path, loaded.job, status="succeeded", entry=loaded.entry, code_digest=code_digest(code))
    Bundle(code=code).keep_in(run)
    policy = Network(((np.zeros((1, 1), np.float32), np.zeros(1, np.float32)),))
    Controller(loaded.job, Problem(), policy).saved().write(model_folder(run))
    return project, run


@pytest.mark.parametrize(
    ("module", "path"), [("my_tap.py", "my_tap:Tap"), ("my_tap.py", "my_tap.py:Tap"), ("taps/one.py", "taps.one:Tap")]
)
def test_a_run_its_export_and_its_registered_copy_ignore_later_edits(module, path, tmp_path, monkeypatch):
    project, run = trained(tmp_path, module, path)
    (project / "my_prices.py").write_text("PRICE = 50")
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "my_prices", raising=False)
    edited = importlib.import_module("my_prices")
    copy_model(run, RunFolder(Store(tmp_path / "registered/run")))
    places = [raykiln.export(run.store.root, tmp_path / "export"), tmp_path / "registered/run", run.store.root]
    assert [raykiln.load_model(each).evaluate()["nominal_gain"] for each in places] == [3, 3, 3]
    assert importlib.import_module("my_prices") is edited and edited.PRICE == 50
    for gone in (project, run.store.root):
        shutil.rmtree(gone)
    assert raykiln.load_model(places[0]).evaluate()["nominal_gain"] == 3


def test_damaged_code_is_named(tmp_path):
    run = trained(tmp_path, "my_tap.py", "my_tap:Tap")[1]
    run.control.write("code.zip", run.control.read("code.zip")[:-30])
    with pytest.raises(InputError, match=r"code\.zip, which holds the run's code, is damaged"):
        raykiln.load_model(run.store.root)
