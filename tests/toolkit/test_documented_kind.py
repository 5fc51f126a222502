"""The manual's kind is installed as its page says, and used as a user would."""

import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import raykiln
from support.documented_kind import files_on_the_page, install


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("ensemble"))


@pytest.fixture
def project(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed[1])
    monkeypatch.chdir(installed[0])
    return installed[0]


def test_the_kind_has_at_most_150_lines():
    files = files_on_the_page()
    assert set(files) == {"ensemble/__init__.py", "ensemble/method.py", "pyproject.toml", "test_ensemble.py"}
    assert sum(text.count("\n") for text in files.values()) <= 150


def test_its_own_test_passes_every_check(project):
    runpy.run_path("test_ensemble.py")["test_the_ensemble_conforms"]()


def test_its_settings_import_nothing_heavy(installed):
    script = "import sys, ensemble; print({'torch', 'numpy', 'pandas', 'sklearn', 'ray'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=installed[1], text=True) == "set()\n"


def test_it_learns_a_curve_that_a_line_cannot_and_finds_the_input_that_matters(project, tmp_path):
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"noise": draw.normal(size=500), "size": draw.uniform(-2, 2, 500)})
    table["price"] = 1000 * table["size"] ** 2 + 500 * table["size"] + draw.normal(0, 50, 500)
    train, test = table[:400], table[400:].copy()
    test.loc[400, "price"] = np.nan
    train.to_csv(tmp_path / "train.csv", index=False)
    test.to_csv(tmp_path / "test.csv", index=False)
    data = {"train": str(tmp_path / "train.csv"), "val": str(tmp_path / "test.csv"), "target": "price"}
    run = raykiln.run({"kind": "table.ensemble", "data": data, "folds": 2, "epochs": 60}, local=True)

    predicted = raykiln.predict(run, tmp_path / "test.csv")["prediction"].to_numpy()
    error = np.sqrt(np.nanmean((predicted - test["price"].to_numpy()) ** 2))
    assert error < 150
    assert run.result["val_rmse"] == pytest.approx(error)
    assert raykiln.evaluate(run, tmp_path / "test.csv") == {"rmse": pytest.approx(error)}
    line = LinearRegression().fit(train[["noise", "size"]], train["price"]).predict(test[["noise", "size"]])
    line_error = np.sqrt(np.nanmean((line - test["price"].to_numpy()) ** 2))
    assert run.result["baselines"]["linear"]["val_rmse"] == pytest.approx(line_error, rel=0.02)
    assert run.result["baselines"]["boosting"]["val_rmse"] < line_error / 3
    assert run.result["importance"]["size"] > 20 * abs(run.result["importance"]["noise"])
    assert "relies most on size" in (run.dir / "artifacts/report.html").read_text()
