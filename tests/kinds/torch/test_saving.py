"""The loaded model is the one that was scored, with all that its code reads, and with no secret."""

import secrets
import shutil
import textwrap

import numpy as np
import pandas
import pytest
import torch

import raykiln
from raykiln.errors import InputError
from support.leaks import files_that_hold
from support.torch_runs import run_here

TASK = """\
import os, threading, torch, raykiln
from torch import nn
from torch.nn import functional as F
{top}
def build():
    data, model, parts = [(row, int(row[0] > 0)) for row in torch.load("rows.pt")], nn.Sequential(nn.Linear(2, 2)), {{}}
{inside}
    return raykiln.TorchTask(**dict(model=model, train=data, val=data, loss=F.cross_entropy) | parts)
"""
ROWS = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
LABELS = (ROWS[:, 0] > 0).long()


@pytest.fixture
def job(tmp_path):
    (folder := tmp_path / "project").mkdir()
    torch.save(ROWS, folder / "rows.pt")

    def write(top, inside, **keys):
        (folder / "mine.py").write_text(TASK.format(top=top, inside=textwrap.indent(inside, "    ")))
        task = {"kind": "torch", "task": f"{folder}/mine.py:build", "folder": str(folder)}
        return task | {"optimizer": {"lr": 0.1}, "train": {"steps": 3, "batch": 8}} | keys

    return write


@pytest.mark.parametrize(
    ("top", "setting", "scale"),
    [
        ("SCALE = 1", "global SCALE; SCALE = 100", "SCALE"),
        ("FOUND = {}\ndef scale(): return FOUND.get('scale', 1)", "FOUND['scale'] = 100", "scale()"),
        ("class Config:\n    scale = 1", "Config.scale = 100", "Config.scale"),
        ("import beside", "beside.SCALE = torch.tensor(100)", "beside.SCALE"),
    ],
)
def test_a_global_that_the_function_sets_reaches_an_export_without_the_data(job, tmp_path, top, setting, scale):
    (tmp_path / "project/beside.py").write_text("SCALE = 1")
    run = run_here(
        job(f"{top}\ndef prepare(row): return torch.tensor(row) / {scale}", f"{setting}\nparts['prepare'] = prepare")
    )
    export = raykiln.export(run, tmp_path / "export")
    shutil.rmtree(tmp_path / "project")
    expected = raykiln.load_model(export).model(ROWS).detach()
    np.testing.assert_allclose(raykiln.predict(export, ROWS.numpy() * 100, raw=True), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("", "model.lock = threading.Lock()\npenalty = lambda layer=model[0]: layer.weight.square().sum()"),
        ("", "penalty = lambda lock=threading.Lock(): model[0].weight.square().sum()"),
        ("def penalty(): return model[0].weight.square().sum()", "globals()['model'] = model"),
    ],
)
def test_a_loss_that_holds_a_layer_gets_the_trained_one(job, top, inside):
    run = run_here(job(top, f"{inside}\nparts['loss'] = lambda output, y: F.cross_entropy(output, y) + penalty()"))
    for data in ((), (ROWS, LABELS)):
        assert raykiln.evaluate(run, data)["loss"] == pytest.approx(run.result["val_loss"])


def test_a_number_that_training_changes_outside_a_buffer_is_warned_of(job):
    top = (
        "class Net(nn.Linear):\n    def forward(self, x):\n        self.seen = True\n        return super().forward(x)"
    )
    [warning] = raykiln.check(job(top, "model = Net(2, 2)\nmodel.seen = False"), deep=True).warnings
    assert "changes model.seen" in warning and "register_buffer" in warning


def test_no_secret_of_the_model_or_of_its_package_reaches_the_run_or_an_export(job, tmp_path, monkeypatch):
    mark, other = secrets.token_hex(20), secrets.token_hex(20)
    monkeypatch.setenv("MY_KEY", mark)
    (package := tmp_path / "project/pack").mkdir()
    for name, text in {"__init__.py": "", "credentials.json": other, "db.yaml": f"password: {other}"}.items():
        (package / name).write_text(text)
    values, notices = job("import pack", "model.key = os.environ['MY_KEY']", env={"secrets": ["MY_KEY"]}), []
    run = run_here(values, notify=notices.append)
    assert any("may hold secrets" in each and "pack/credentials.json" in each for each in notices)
    assert "`model` cannot be saved: it holds a secret" in run.record.warnings[0]
    export = raykiln.export(run, tmp_path / "export")
    assert not [each for text in (mark, other) for place in (run.dir, export) for each in files_that_hold(text, place)]
    assert raykiln.evaluate(export)["loss"] == run.result["val_loss"]
    with pytest.raises(InputError, match=r"mine\.py seems to hold a secret"):
        raykiln.check(job(f"TOKEN = 'hf_{other}'", ""))


def test_a_binary_classifier_with_class_weights_gives_chances(job):
    inside = "model, data = nn.Linear(2, 1), [(row, torch.tensor([1.0 * y])) for row, y in data]\n"
    model = raykiln.load_model(
        run_here(job("", f"{inside}parts['loss'] = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0]))"))
    )
    np.testing.assert_allclose(
        raykiln.predict(model, ROWS)["probability_1"], model.model(ROWS).sigmoid().detach()[:, 0], 1e-5
    )


def test_a_table_whose_target_is_unclear_is_refused_with_the_key_that_settles_it(job, tmp_path):
    run, file = run_here(job("class Named(list):\n    classes = ['1', '2']", "data = Named(data)")), tmp_path / "a.csv"
    pandas.DataFrame({"x": ROWS[:, 0], "y": ROWS[:, 1], "kind": LABELS + 1}).to_csv(file, index=False)
    with pytest.raises(InputError, match=r"y may be the target or an input.*target=NAME"):
        raykiln.predict(run, file)
    with pytest.raises(InputError, match=r"not known which .* is the target"):
        raykiln.evaluate(run, file, columns=["x", "y"])
    with pytest.raises(InputError, match="categorical=kind"):
        raykiln.evaluate(run, file, target="kind")
    assert raykiln.evaluate(run, file, target="kind", categorical="kind")["loss"] == pytest.approx(
        run.result["val_loss"]
    )
