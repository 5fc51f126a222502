"""What the tests have the kind `work` do. Each call of an item leaves a line in the file `calls`."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch

from raykiln import sdk


def note(calls, what):
    with open(calls, "a") as file:
        file.write(f"{what}\n")


def draws(item):
    return [item, random.random(), np.random.rand(), torch.rand(1).item()]


def drawing(attempt, journal, count=6):
    before = np.random.rand()
    return {
        "first": sdk.map(draws, range(count)),
        "by_index": sdk.map(draws, "abc"),
        "renamed": sdk.map(draws, range(count), name="other"),
        "nested": sdk.map(lambda _: sdk.map(draws, range(2)), range(2)),
        "around": [before, np.random.rand()],
    }


def without_maps(attempt, journal):
    return {"around": [np.random.rand(), np.random.rand()]}


def fitting(attempt, journal):
    x = np.random.normal(size=(200, 3))

    def train(fold):
        network = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
        return sdk.fit(network, (x, x.sum(axis=1)), epochs=3).best.val_loss, os.getpid(), torch.get_num_threads()

    losses, processes, threads = zip(*sdk.map(train, range(4)), strict=True)
    return drawing(attempt, journal, 500) | {"losses": losses, "processes": len(set(processes)), "threads": threads}


def breaking(attempt, journal, calls, how, at=3, seconds=0.0):
    """While the file `calls` has no line that says so, item `at` breaks the run."""

    def item(index):
        time.sleep(seconds)
        if index == at and how and "broke" not in Path(calls).read_text():
            note(calls, "broke")
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "gpu":
                raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
            raise sdk.WorkerLost("it was lost") if how == "loss" else KeyError("missing")
        note(calls, index)
        return draws(index)

    Path(calls).touch()
    return {"items": sdk.map(item, range(6), name="draws")}


def reading(attempt, journal, calls):
    """Its items read the job's file, which is none of their arguments."""
    path = attempt.job.file

    def item(index):
        if index == 2 and not Path(calls).exists():
            note(calls, "broke")
            raise KeyError
        return Path(path).read_text()

    return {"items": sdk.map(item, range(3))}


def stopping(attempt, journal, calls):
    from raykiln.runs.folder import StopRequest

    folder = attempt.folder

    def item(index):
        note(calls, index)
        if index == 0:
            folder.request_stop(StopRequest("the test asked"))
        return index

    return {"items": sdk.map(item, range(4))}


def fitting_for_ever(attempt, journal):
    from raykiln.runs.folder import StopRequest

    def loss(model, x):
        attempt.folder.request_stop(StopRequest("the test asked"))
        return model(x).mean()

    sdk.fit(torch.nn.Linear(1, 1), (np.ones((2, 1)),), None, loss=loss, epochs=10**9)


def writing_to_shared(attempt, journal):
    shared = np.zeros(3)
    return {"items": sdk.map(lambda index: shared.fill(index), range(2))}


def holding_a_lock(attempt, journal, where):
    lock = threading.Lock()
    function = {"function": lambda item: lock.locked(), "result": lambda item: threading.Lock()}.get(where, str)
    return {"items": sdk.map(function, [lock if where == "item" else 1], name="locks")}


def uneven(attempt, journal):
    """Batches grow over the quick items, and then meet slow ones."""
    return {"items": sdk.map(lambda index: time.sleep(0.3 * (index in (20, 21))) or index * index, range(100))}


def count_lines(path, calls):
    note(calls(), "stage")
    lengths = sdk.map(len, Path(path).read_text().splitlines())
    return {"lengths": lengths, "draw": np.random.rand(), "large": np.arange(300_000.0)}


def _calls():
    return os.environ["CALLS"]


def staging(attempt, journal, seed=0):
    found = sdk.stage("count lines", count_lines, attempt.job.file, _calls, seed=seed)
    total = found["large"].sum()
    found["large"][:] = 0
    return {"lengths": found["lengths"], "draw": found["draw"], "total": total}


def scoring(attempt, journal, result):
    children = {name: each.record().id for name, each in attempt.children.items()}
    for step in range(1, 6):
        journal.log(step, {"train/loss": 1 / step, "val/loss": float("nan") if step == 2 else 2 / step})
    return result | ({"children": children} if children else {})


def logging_text(attempt, journal, text):
    for step in (1, 2):
        journal.log(step, {text: step})
    journal.log_text(2, text, f"{text} {os.environ.get('MY_TOKEN', '')}")
    return {text: text, "val_rmse": 1.0, "baselines": {text: {"val_rmse": 2.0, text: 1.0}}}


def showing_text(run, result):
    from matplotlib.figure import Figure

    text = run.resolved_job()["given"]["text"]
    wide = [{f"{text} {column}": text if column % 2 else column for column in range(12)}]
    parts = [
        sdk.Chart(
            text, {text: [(0, 1e-3), (1, 1e6)], "dots": [(0.5, 3, 2, 4)]}, x=text, y=text, dots=["dots"], caption=text
        ),
        sdk.Table(text, wide, text),
        sdk.Picture(text, Figure(figsize=(13, 2)), text),
        sdk.Excerpt(text, text, text),
    ]
    return sdk.Report(text, parts, warnings=[text], assumptions=[text])


def failing_to_show(run, result):
    return result["no such key"]


def showing_nonsense(run, result):
    return sdk.Report("Never shown.", [sdk.Chart("wrong", {"line": [("a", "b")]})])


def staging_a_map(attempt, journal, calls):
    """The first stage is cached when the second loses its worker. `calls` is bytes, or the file would be an input."""
    calls = os.fsencode(calls)
    first = sdk.stage("first", lambda: note(calls, "first") or 1)
    return sdk.stage("second", lambda: {"first": first} | breaking(None, None, os.fsdecode(calls), "loss"))
