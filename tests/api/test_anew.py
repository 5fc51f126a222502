"""`raykiln run RUN key=value` starts a run's job anew, with the code and the data that the run had."""

import shutil

import pytest

import raykiln
from raykiln import InputError
from support.cli import PLUGIN

SCRIPT = "import sys\nprint('version {} read', open(sys.argv[1]).read(), 'at', sys.argv[2])\n"


@pytest.fixture(autouse=True)
def plug_in(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def first(tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "work.py").write_text(SCRIPT.format(1))
    (tmp_path / "rows.txt").write_text("old")
    job = {"kind": "script", "name": "work", "folder": "code", "command": "python work.py {data.rows} {rate}"}
    return raykiln.run(job | {"data": {"rows": "rows.txt"}, "params": {"rate": 1}, "stage_files": True}, local=True)


def anew(*overrides, **options):
    said = []
    return raykiln.run("work", overrides, local=True, notify=said.append, **options).logs(), "\n".join(said)


def test_it_runs_the_stored_code_on_todays_data_and_says_so(first, tmp_path):
    (tmp_path / "code/work.py").write_text(SCRIPT.format(2))
    (tmp_path / "rows.txt").write_text("new")
    log, said = anew("params.rate=5")
    assert "version 1 read new at 5" in log
    assert f"job of run {first.id}" in said and "work.py differs" in said and f"{first.dir}/job.yaml" in said
    shutil.copytree(tmp_path / "code", tmp_path / "other")
    assert "version 2 read new at 5" in anew("folder=other")[0]


def test_a_machine_without_the_files_takes_the_staged_ones(first, tmp_path):
    shutil.rmtree(tmp_path / "code")
    (tmp_path / "rows.txt").unlink()
    assert raykiln.check(first, deep=True).travels["code"] == ["work.py"]
    (tmp_path / "more.txt").write_text("more")
    log, said = anew("data.more=more.txt", "command=python work.py {data.rows} {data.more}")
    assert "version 1 read old at" in log and "staged copy of" in said
    assert "version 1 read more at" in anew("data.rows=more.txt")[0]


def test_damaged_code_is_refused(first):
    first.folder.control.write("code.zip", b"not a zip")
    with pytest.raises(InputError, match="is damaged or gone"):
        anew()


def test_a_file_wins_over_a_run_and_a_sweep_can_begin_from_one(tmp_path):
    before = raykiln.run({"kind": "sum"}, local=True)
    run = raykiln.run({"kind": "sum", "name": "mine", "steps": 4, "after": before.id}, local=True)
    shutil.rmtree(before.dir)
    assert raykiln.tune(run.dir, ["steps=grid(1, 6)", "name=sweep"], local=True).result["best_total"] == 6
    assert raykiln.check("mine").job.steps == 4
    (tmp_path / "mine").write_text("kind: sum\nsteps: 9\n")
    assert raykiln.check("mine").job.steps == 9
    with pytest.raises(InputError, match=r"There is no job file mien\. No run 'mien'.*Did you mean mine"):
        raykiln.check("mien")


@pytest.mark.faults
def test_a_torch_job_takes_the_stored_module_unless_an_override_names_another(tmp_path):
    source = (
        "import torch\n"
        "def task():\n"
        "    from raykiln import TorchTask\n"
        "    x = torch.arange(16.0)[:, None]\n"
        "    rows = torch.utils.data.TensorDataset(x, x)\n"
        "    loss = lambda output, y: (output * 0).sum() + {}\n"
        "    return TorchTask(model=torch.nn.Linear(1, 1), train=rows, val=rows, loss=loss)\n"
    )
    for name, loss in (("a", 1), ("b", 2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "net.py").write_text(source.format(loss))
    job = {"kind": "torch", "task": "a/net.py:task", "train": {"steps": 2, "batch": 4}}
    run = raykiln.run(job, local=True)
    (tmp_path / "a/net.py").write_text(source.format(3))
    assert raykiln.run(run, ["seed=1"], local=True).result["val_loss"] == 1
    shutil.rmtree(tmp_path / "a")
    assert raykiln.run(run, ["seed=1"], local=True).result["val_loss"] == 1
    assert raykiln.run(run, ["task=b/net.py:task"], local=True).result["val_loss"] == 2
