"""Tasks as users write them, and their mistakes."""

import random
import re
import shutil
import textwrap
import threading

import numpy as np
import pytest
import torch

import raykiln
from raykiln.checks.job import load_job, preflight
from raykiln.client.bundle import Bundle
from raykiln.errors import InputError
from raykiln.kinds.torch.loading import Feed, Request, Source
from raykiln.kinds.torch.user_code import UserCode
from raykiln.plugins.models import unpacked
from raykiln.runs.staged import Staged
from raykiln.spec.imports import as_shipped
from raykiln.storage.store import Store
from support.torch_runs import TASKS, job_of, run_here

TASK = """\
import numpy as np, torch, raykiln
from torch import nn
from torch.nn import functional as F
from torch.utils.data import *

rows, labels = torch.ones(12, 4), torch.arange(12) % 3
class Data:
    def __len__(self): return 12
    def __getitem__(self, index): return rows[index], labels[index]
{}
def build():
    parts = dict(model=nn.Linear(4, 3), train=Data(), val=Data(), loss=F.cross_entropy)
    return raykiln.TorchTask(**parts | dict({}))
"""


def written(folder, parts="", code="", **job):
    (folder / "mine.py").write_text(TASK.format(textwrap.dedent(code).strip(), parts))
    return {"kind": "torch", "task": f"{folder}/mine.py:build", "folder": str(folder)} | job


@pytest.mark.parametrize(
    ("parts", "code", "words"),
    [
        ("", "1 / 0", r"importing mine.py:build raised ZeroDivisionError.*\n.*mine.py:10, in <module>\n    1 / 0"),
        ("", "import absent", "No module named 'absent'(.|\n)*env.pip"),
        ("", "def (", r"mine.py:10: invalid syntax"),
        ("train=np.load('gone.npy')", "", r"calling build raised FileNotFound.*\n.*mine.py:13(.|\n)*`files`"),
        ("model=nn.Linear(5, 3)", "", r"model\(float32 \[8, 4\]\) raised RuntimeError: mat1"),
        ("model=Net(4, 3)", "class Net(nn.Linear):\n  def forward(self, x): return x.nope", r"mine.py:11, in forward"),
        ("train=Bad()", "class Bad(Data):\n  def __getitem__(self, i): return {}[i]", r"train\[0\].*\n.*mine.py:11"),
        ("collate=lambda samples: samples.x", "", "collate raised AttributeError.*\n.*mine.py:13"),
        ("loss=lambda output, target: output.nope", "", r"loss\(float32 \[8, 3\], int64 \[8\]\).*\n.*mine.py:13"),
        (
            "model=nn.Linear(4, 1), loss=lambda output, target: F.mse_loss(output, target.float())",
            "",
            r"loss\(float32 \[8, 1\], int64 \[8\]\).*due to broadcasting",
        ),
        ("loss=lambda output, target: 1.0", "", "Return a tensor"),
        ("loss=lambda output, target: output.detach().sum()", "", "no gradient"),
        ("loss=lambda output, target: output.sum() * torch.nan", "", "the loss is nan before any training"),
        ("loss=nn.CrossEntropyLoss", "", r"such as nn.CrossEntropyLoss\(\)"),
        ("metrics={'a': lambda output, target: output.nope}", "", "the metric a.*\n.*mine.py:13"),
        ("metrics={'a': lambda output, target: 'good'}", "", "the metric a returned str"),
        ("metrics={'a': len}, val=None", "", "Give TorchTask a `val`"),
        ("train=DataLoader(Data())", "", "Give its data set"),
        ("train=(rows, labels)", "", "TensorDataset"),
        ("train={'train': Data()}", "", "one split"),
        ("train=[]", "", "`train` is empty"),
        ("train=[(torch.ones(n), 0) for n in (1, 2)]", "", r"shapes \[1\] and \[2\]. Give a `collate`"),
        ("train=[dict(a=rows[0], b=rows[0], label=0)]", "", "Name its arguments after the keys"),
        ("optimizer=torch.optim.Adafactor", "", "Adafactor keeps col_var"),
        ("optimizer=torch.optim.Adam(nn.Linear(4, 3).parameters())", "", "a parameter that the model lacks"),
    ],
)
def test_a_mistake_is_named_by_check_with_the_users_line_and_none_of_ours(tmp_path, parts, code, words):
    with pytest.raises(InputError, match=words) as caught:
        raykiln.check(written(tmp_path, parts, code), deep=True)
    assert not re.search(r"raykiln/|site-packages", str(caught.value))


def test_zero_3_refuses_a_loss_that_would_read_an_empty_parameter():
    with pytest.raises(InputError, match=r"train\.zero: .*the loss uses one"):
        raykiln.check(job_of("odd", penalised=True), {"train.zero": 3}, deep=True)


def test_the_quick_check_finds_a_wrong_function_parameter_or_module_name(tmp_path):
    with pytest.raises(InputError, match="Did you mean odd"):
        raykiln.check(job_of("od"))
    with pytest.raises(InputError, match=r"params\.noisey: .*Did you mean noisy"):
        raykiln.check(job_of("odd", noisey=True))
    with pytest.raises(InputError, match=r"no file .*mien\.py\. Did you mean mine\.py"):
        raykiln.check(written(tmp_path) | {"task": f"{tmp_path}/mien.py:build"})
    with pytest.raises(InputError, match=r"no file .*other\.py\. Write it"):
        raykiln.check(written(tmp_path) | {"task": f"{tmp_path}/other.py:build"})
    (tmp_path / "statistics.py").touch()
    with pytest.raises(InputError, match=r"mine\.py:10 would import the installed statistics"):
        raykiln.check(written(tmp_path, code="import statistics"))


@pytest.mark.parametrize("processes", [0, 1])
def test_a_sample_that_fails_in_the_middle_of_a_run_is_named(tmp_path, processes):
    code = (
        "class Bad(Data):\n  def __len__(self): return 99\n  def __getitem__(self, i): return rows[1 // (i != 77)], 0"
    )
    job = written(tmp_path, "train=Bad()", code, train={"batch": 8, "loader_workers": processes})
    raykiln.check(job, deep=True)
    with pytest.raises(raykiln.RaykilnError, match=r"loading train\[77\] raised ZeroDivisionError.*\n.*mine.py:12"):
        run_here(job)


def test_check_names_the_layers_that_follow_the_worker_count(tmp_path):
    def checked(changes, **params):
        return raykiln.check(job_of("odd", **params), {"resources.workers": 2} | changes, deep=True)

    assert "through norm (BatchNorm1d), drop (Dropout)" in checked({}, noisy=True).warnings[0]
    assert "varies_with_workers" not in checked({}).plan and not checked({}).warnings
    own = "r = np.random.default_rng(0)\nclass Own(Data):\n  def __getitem__(self, i): return rows[i] * r.random(), 0"
    assert "each time that it is loaded" in raykiln.check(written(tmp_path, "train=Own()", own), deep=True).warnings[0]


def test_a_samples_draws_follow_its_index_and_the_epoch_alone():
    class Draws:
        def __getitem__(self, index):
            return torch.rand(()) + (random.random() if index != 9 else np.random.random())

    source = Source(Draws(), "train", 0, None, torch.float32, UserCode("a:b", "."))
    first, again, later = (source.batch(each) for each in (Request(0, (3, 5)), Request(0, (9, 3)), Request(1, (3, 5))))
    assert first[0] == again[1] and len({*first.tolist(), again[0].item(), *later.tolist()}) == 5
    assert source.batch(Request(0, (9,)))[0] == again[0]


def test_the_next_batch_loads_while_the_caller_works():
    class Noting:
        def __getitem__(self, index):
            loaded.set()
            return index

    loaded, source = threading.Event(), Source(Noting(), "train", 0, None, torch.float32, UserCode("a:b", "."))
    feed = Feed(source, lambda: iter([Request(0, (7,))]), 0, torch.device("cpu"))
    feed.load_next()
    assert loaded.wait(30) and feed.take().tolist() == [7]
    feed.close()


def test_verify_finds_no_difference_in_the_users_model():
    verified = raykiln.verify(job_of("odd", noisy=True, augmented=True), local=True)
    assert verified.largest[1] == 0 and {"weights", "val/f1"} <= verified.differences.keys()


def test_a_task_without_val_keeps_its_last_step_and_a_fork_goes_on_from_it():
    run = run_here(job_of("odd", val=0))
    assert run.result["train_loss"] == run.metrics()["train/loss"][-1][1] and "best_step" not in run.result
    fork = run_here(job_of("odd", val=0), {"train.epochs": 3}, from_run=run)
    assert (
        fork.metrics()["train/loss"][-3:]
        == run_here(job_of("odd", val=0), {"train.epochs": 3}).metrics()["train/loss"][6:]
    )
    assert "lacks" not in " ".join(run.record.warnings) and run.folder.artifacts.exists("report.html")


def test_a_model_trained_in_bf16_scores_as_it_is_loaded_by_the_objective_that_the_job_names():
    changes = {"train.precision": "bf16", "train.epochs": 4, "objective": {"metric": "val/f1", "mode": "max"}}
    run = run_here(job_of("odd", noisy=True), changes)
    assert (run.result["best_step"], run.result["val_f1"]) == max(run.metrics()["val/f1"], key=lambda point: point[1])
    assert raykiln.evaluate(run)["loss"] == run.result["val_loss"]


def test_an_export_needs_neither_the_run_nor_the_data_that_its_module_reads(tmp_path, cli):
    (project := tmp_path / "project").mkdir()
    shutil.copy(TASKS / "layers.py", project)
    torch.save(torch.randn(12, 4), project / "rows.pt")
    code = "from layers import Odd\nrows = torch.load('rows.pt')\nrows = rows * 2"
    run = run_here(written(project, "model=Odd(True)", code, train={"steps": 3}))
    (tmp_path / "new.csv").write_text("a,b,c,d\n1,2,3,4\n")
    expected = raykiln.load_model(run).model(torch.tensor([[1.0, 2, 3, 4]])).softmax(1)[0, 2].item()
    raykiln.export(run, tmp_path / "export")
    for gone in (project, run.dir):
        shutil.rmtree(gone)
    cli("predict", "export", "new.csv", "-o", "out.csv")
    assert float((tmp_path / "out.csv").read_text().split(",")[-1]) == pytest.approx(expected)


def test_a_model_that_cannot_be_saved_whole_says_so_and_is_built_again(tmp_path):
    code = "import threading\nlocked = nn.Linear(4, 3)\nlocked.lock = threading.Lock()"
    run = run_here(written(tmp_path, "model=locked", code, train={"steps": 1}))
    assert "`model` cannot be saved: it holds a lock" in run.record.warnings[0]
    assert raykiln.evaluate(run)["loss"] == run.result["val_loss"]


def test_a_sweep_over_data_files_runs_and_each_file_reaches_a_node_without_the_folder(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name, count in (("a", 5), ("b", 7), ("beside", 3)):
        torch.save([(torch.ones(4), 0)] * count, project / f"{name}.pt")
    job = written(project, "train=torch.load(file), val=torch.load(Path(__file__).with_name('beside.pt'))")
    source = (project / "mine.py").read_text().replace("build()", "build(file)")
    (project / "mine.py").write_text(f"from pathlib import Path\n{source}")
    job |= {"params": {"file": "a.pt"}, "files": str(project / "beside.pt"), "train": {"steps": 1}}
    sweep = {"tune": {"space": {"params.file": "grid(a.pt, b.pt)"}}}
    ranking = raykiln.tune(job | sweep, local=True).result["ranking"]
    assert sorted(raykiln.open_run(each["runs"][0]).record.plan["train_samples"] for each in ranking) == [5, 7]

    storage, trial = Store(tmp_path / "runs"), load_job(job)
    bundle = Bundle.pack(load_job(job | sweep | {"stage_files": True}), storage, True, print)
    shutil.rmtree(project)
    (staged := Staged(bundle.manifest, tmp_path / "node")).require()
    with as_shipped(unpacked(bundle.code)):
        facts = preflight(trial.kind, staged.relocate(trial.job), 1, storage).plan.facts
    assert (facts["train_samples"], facts["val_samples"]) == (5, 3)
