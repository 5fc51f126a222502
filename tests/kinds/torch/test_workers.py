"""The user's task on one worker and on two, against a plain loop and against itself."""

import pytest
import torch
from sklearn.metrics import f1_score

from raykiln.engines.gradient.trained import weights_in
from raykiln.kinds.torch.built import Built
from raykiln.kinds.torch.loading import epoch_order
from raykiln.kinds.torch.trained import TorchModel
from raykiln.kinds.torch.user_code import UserCode
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import read_metrics
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store
from support.distributed import on_processes
from support.torch_runs import TASKS, job_of, run_here, train_cases

EVERY = {"train.eval_every": 3, "checkpoint.every": 1, "checkpoint.keep": 9}
NOISY = job_of("odd", noisy=True, augmented=True, samples=17)
AUGMENTED, DROPOUT = job_of("odd", augmented=True), EVERY | {"train.micro_batch": 4}
PLAIN = {
    **{f"zero-{stage}": (job_of("odd"), {"train.zero": stage}) for stage in range(4)},
    "accumulated": (job_of("odd", penalised=True), {"train.zero": 2, "train.micro_batch": 3}),
    "one sample": (job_of("odd", samples=1, val=3), {"train.zero": 3}),
    "own optimizer": (job_of("odd", optimizer="SGD"), {"train.zero": 1, "optimizer.lr": "auto"}),
}
ON_TWO = {
    **{name: (job, EVERY | changes, None) for name, (job, changes) in PLAIN.items()},
    **{f"noisy-{stage}": (NOISY, EVERY | {"train.zero": stage}, None) for stage in (0, 3)},
    **{f"resumed-{stage}": (NOISY, EVERY | {"train.zero": stage}, (f"noisy-{stage}", 2)) for stage in (0, 3)},
    "augmented": (AUGMENTED, EVERY, None),
    "cut alike": (job_of("odd", noisy=True, samples=22), DROPOUT, None),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = Store(tmp_path_factory.mktemp("torch"))
    on_processes(2, train_cases, root, ON_TWO)
    return root


def curve(root, name, metric="train/loss"):
    return [value for _, value in read_metrics(RunFolder(root / name).metrics)[metric]]


def alone(job, changes):
    return [value for _, value in run_here(job, changes).metrics()["train/loss"]]


def weights(root, name):
    return weights_in(model_folder(RunFolder(root / name)))


def plain_loop(job):
    with (code := UserCode(job["task"], job["folder"])).at_home():
        task = Built(code, job["params"], 0).task
    optimizer, losses = task.optimizer or torch.optim.AdamW(task.model.parameters(), 0.03), []
    for epoch in range(2):
        for rows in torch.tensor(epoch_order(len(task.train), 0, epoch)).split(8):
            inputs, labels = task.train[rows]
            optimizer.zero_grad()
            (loss := task.loss(task.model(inputs), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, task


@pytest.mark.parametrize("name", PLAIN)
def test_two_workers_train_and_score_as_a_plain_loop_with_a_short_last_batch(root, name):
    losses, task = plain_loop(PLAIN[name][0])
    assert curve(root, name) == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(weights(root, name), dict(task.model.named_parameters()), atol=1e-4, rtol=0)
    inputs, labels = task.val.tensors
    output = task.model.eval()(inputs)
    expected = [task.loss(output, labels).item(), len(labels)]
    assert [curve(root, name, f"val/{each}")[-1] for each in ("loss", "count")] == pytest.approx(expected, abs=1e-5)
    if len(labels) > 8:
        assert curve(root, name, "val/f1")[-1] == pytest.approx(f1_score(labels, output.argmax(1), average="macro"))


@pytest.mark.parametrize("stage", [0, 3])
def test_a_resume_changes_no_bit_with_batchnorm_dropout_and_augmentation(root, stage):
    assert curve(root, f"resumed-{stage}") == curve(root, f"noisy-{stage}")[2:]
    own = weights(root, f"resumed-{stage}")
    assert "norm.running_mean" in own
    torch.testing.assert_close(own, weights(root, f"noisy-{stage}"), atol=0, rtol=0)


def test_augmentation_depends_on_neither_the_workers_nor_the_loaders_processes(root):
    assert curve(root, "augmented") == pytest.approx(alone(AUGMENTED, {"train.loader_workers": 2}), abs=1e-5)
    assert curve(root, "augmented") != pytest.approx(curve(root, "zero-0"), abs=1e-3)


def test_batchnorm_and_dropout_train_alike_on_any_workers_that_get_the_same_micro_batches(root):
    assert curve(root, "cut alike") == pytest.approx(alone(job_of("odd", noisy=True, samples=22), DROPOUT), abs=1e-5)


def test_the_model_of_two_workers_scores_exactly_what_they_reported(root, monkeypatch):
    monkeypatch.syspath_prepend(TASKS)
    model = TorchModel.load(model_folder(RunFolder(root / "noisy-3")))
    assert model.evaluate() == {each: curve(root, "noisy-3", f"val/{each}")[-1] for each in ("loss", "f1", "count")}
    assert model.model.other.weight is model.model.one.weight and not model.model.frozen.weight.requires_grad
