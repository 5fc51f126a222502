"""What a script logs and prints, and where it lands."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import raykiln
from raykiln.kinds.script.output import Lines
from raykiln.runs.journal import JournalReader
from raykiln.script_log import FILE_VARIABLE


def test_log_imports_only_the_standard_library_and_does_nothing_outside_a_job(tmp_path):
    script = (
        "import sys, time; before, start = set(sys.modules), time.process_time(); import raykiln;"
        "raykiln.log({'a': object()}, step=-1); print(time.process_time() - start);"
        "print({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    seconds, modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    assert float(seconds) < 0.2 and modules == "{'raykiln'}"
    assert not list(tmp_path.iterdir())


def test_log_takes_tensors_and_numpy_numbers_and_names_what_it_cannot_take(tmp_path, monkeypatch):
    monkeypatch.setenv(FILE_VARIABLE, str(file := tmp_path / "metrics"))
    values = {"a": torch.tensor([0.5], requires_grad=True) * 1, "b": np.float32(2), "c": np.array([3]), "d": True}
    raykiln.log(values | {"e": torch.tensor(1.5, dtype=torch.bfloat16)}, step=torch.tensor(4))
    record = json.loads(file.read_text())
    assert (record["step"], record["metrics"]) == (4, {"a": 0.5, "b": 2, "c": 3, "d": 1, "e": 1.5})
    for metrics, step, words in [
        ({"loss": torch.ones(2)}, 1, r"'loss' has the shape \(2,\)"),
        ({"loss": "0.5"}, 1, "which is no number"),
        ({"loss": 1}, 0.5, "step is a whole number"),
        ({3: 1}, 1, "a name is one line"),
        (0.5, 1, "takes a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            raykiln.log(metrics, step=step)


def test_metrics_reach_the_journal_the_progress_the_result_and_the_report(run):
    done = run(
        """
        for value in (3, 2, 1):
            raykiln.log({"counted": value})
        raykiln.log({"val/loss": 0.25, "broken": float("nan")}, step=10)
        (OUT / "model.bin").write_text("weights")
        """,
        steps=10,
        objective={"metric": "val/loss"},
    )
    metrics = done.metrics()
    assert (metrics["counted"], metrics["val/loss"]) == ([(1, 3), (2, 2), (3, 1)], [(10, 0.25)])
    assert math.isnan(metrics["broken"][0][1])
    assert done.result == {"val_loss": 0.25, "counted": 1, "broken": None}
    assert (done.progress.step, done.progress.total_steps, done.progress.shown["val/loss"]) == (10, 10, 0.25)
    page = done.folder.artifacts.read("report.html").decode()
    assert all(each in page for each in ("python train.py", "model.bin", "The last value of broken is not finite"))
    assert done.warnings() == ["The last value of broken is not finite."]


def test_an_objective_that_is_never_logged_is_said(run):
    done = run("raykiln.log({'val/los': 1})", objective={"metric": "val/loss"})
    assert "never logged its objective, val/loss" in done.logs()
    assert b"Did you mean val_los?" in done.folder.artifacts.read("report.html")


def test_of_each_name_the_lowest_rank_that_logs_it_counts_even_if_it_is_slower(run, two_ranks):
    done = run(
        """
        wait_for(lambda: RANK == 1 or (OUT / "logged").exists())
        for step in (1, 2):
            raykiln.log({"all": 10 * RANK + step, "counted": RANK, f"only/{RANK}": step}, step=step)
        (OUT / "logged").touch()
        """
    )
    entries = JournalReader(done.folder.metrics).new_entries()
    assert [entry.metrics["all"] for entry in entries if "all" in entry.metrics] == [1, 2]
    assert done.result == {"all": 2, "counted": 0, "only_0": 2, "only_1": 2}


def test_after_a_retry_redone_steps_replace_the_first_and_the_result_is_the_last_logged(run):
    done = run(
        """
        for step in (2, 3) if AGAIN else (1, 2, 3, 4):
            raykiln.log({"loss": step + 10 * AGAIN}, step=step)
        raykiln.log({"counted": AGAIN})
        AGAIN or os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    assert done.metrics() == {"counted": [(1, 0), (2, 1)], "loss": [(1, 1), (2, 12), (3, 13), (4, 4)]}
    assert (done.result["loss"], done.step) == (13, 3)


def test_the_log_has_what_a_terminal_would_show(run, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hush-1234567")
    done = run(
        r"""
        from tqdm import trange
        for _ in trange(3, desc="outer", mininterval=0):
            for _ in trange(200, desc="inner", mininterval=0, miniters=1, leave=False):
                pass
        os.write(1, b"caf\xe9 \x1b[31mred\x1b[0m\r\n" + "é".encode()[:1])
        os.write(2, "é".encode()[1:] + b" " + os.environ["MY_TOKEN"].encode() + b" unended")
        """,
        env={"secrets": ["MY_TOKEN"]},
    )
    lines = [line.partition(" INFO ")[2] for line in done.logs().splitlines()[:-1]]
    assert lines[-2:] == ["caf\ufffd red", "é *** unended"]
    assert lines[-3].startswith("outer: 100%") and len(lines) < 15 and "\r" not in done.logs()


def test_a_bar_that_never_ends_its_line_is_shown_now_and_then(monkeypatch):
    lines = Lines()
    assert lines.feed("\r1%\r2%\r3") == []
    monkeypatch.setattr("raykiln.kinds.script.output._BAR_SECONDS", 0)
    assert lines.feed("%\r4") == ["3%"]
    assert lines.feed("%\nend") + lines.rest() == ["4%", "end"]


def test_mlflows_own_calls_land_in_the_run_with_no_server(run, monkeypatch):
    monkeypatch.setenv("MINE", "hush-1234567")
    done = run(
        """
        import mlflow
        mlflow.set_experiment("mine")
        with mlflow.start_run(run_name="outer", tags={"team": "vision"}):
            mlflow.log_params({"depth": 3, "login": os.environ["MINE"]})
            for value in (0.3, 0.2):
                mlflow.log_metric("stepless", value)
            with mlflow.start_run(nested=True):
                mlflow.log_metrics({"acc": 0.5}, step=7, synchronous=False).wait()
            mlflow.log_dict({"a": 1}, "notes/a.json")
        """,
        env={"secrets": ["MINE"]},
    )
    assert done.metrics() == {"acc": [(7, 0.5)], "stepless": [(0, 0.3), (1, 0.2)]}
    entries = list(JournalReader(done.folder.metrics).new_entries())
    texts = [each.params or each.tags for each in entries if not each.metrics]
    assert texts == [{"team": "vision"}, {"depth": "3", "login": "***"}]
    assert done.folder.outputs.read_json("notes/a.json") == {"a": 1}
    assert not (done.dir / "working-folder").exists()


def test_a_sweep_ranks_by_what_was_logged_and_asha_ends_a_trial_that_is_behind(job):
    script = """
        gap = abs(float(sys.argv[1]) - 2)
        for step in range(1, 10):
            raykiln.log({"score": step - gap}, step=step)
            wait_for(lambda: gap < 5 or step < 2)
        """
    file = job(script, command="python train.py {x}", steps=9, objective={"metric": "score", "mode": "max"})
    sweep = raykiln.tune(file, ["params.x=grid(3, 2, 9)", "tune.scheduler=asha"], local=True)
    ranking = [(each["settings"]["params.x"], each["outcome"], each["mean"]) for each in sweep.result["ranking"]]
    assert ranking == [(2, "succeeded", 9), (3, "succeeded", 8), (9, "stopped", -5)]


def test_a_sweep_may_name_the_metric_itself(job):
    file = job("raykiln.log({'a': -float(sys.argv[1])})", command="python train.py {x}")
    sweep = raykiln.tune(file, ["params.x=grid(1, 2)", "tune.metric=a", "tune.mode=min"], local=True)
    assert sweep.result["best_a"] == -2
