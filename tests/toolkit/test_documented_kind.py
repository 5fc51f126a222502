"""The manual's kind is installed as its page says, and used as a user would."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import raykiln
from raykiln.testing import check_kind
from support.documented_kind import PAGE, files_on_the_page, install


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


COUNTING = """
from raykiln import sdk

class CountJob(sdk.Job):
    steps: sdk.Count = 4

    def gpu_workers(self):
        return 0

KIND = sdk.Kind("iterate", "Add up.", CountJob, "kind: iterate", run="iterating:run")
"""


def test_the_toolkits_kind_that_iterates_resumes_to_the_right_sum(tmp_path, monkeypatch):
    code = re.search(
        r"## Kinds that iterate.*?```python\n(.*?)```", PAGE.with_name("toolkit.md").read_text(), re.DOTALL
    )
    (tmp_path / "iterating.py").write_text(COUNTING + code[1])
    (info := tmp_path / "iterating-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: iterating\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[raykiln.kinds]\niterate = iterating:KIND\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "check_resume" not in check_kind("iterate")
    assert raykiln.run({"kind": "iterate"}, local=True).result == {"total": sum(n + n * n for n in range(1, 5))}
