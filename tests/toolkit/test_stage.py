"""A stage is computed once for each content of its inputs and its code, and is never stale."""

import copy
import functools
import importlib
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from raykiln import sdk
from raykiln.engines.tasks.digests import digest_of


def test_runs_share_a_stage_until_its_file_or_its_seed_changes(work, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(calls))
    (file := tmp_path / "text.txt").write_text("a\nbb\n")
    first = work("staging", {"file": str(file)}).result
    assert first["lengths"] == [1, 2] and first["total"] == sum(range(300_000))
    assert work("staging", {"file": str(file), "seed": 7, "name": "other"}).result == first
    assert len(calls.read_text().split()) == 1
    assert work("staging", {"file": str(file)}, seed=1).result["draw"] != first["draw"]
    file.write_text("aa\nb\n")
    assert work("staging", {"file": str(file)}).result["lengths"] == [2, 1]
    assert len(calls.read_text().split()) == 3


def test_a_loss_inside_a_stage_repeats_no_earlier_stage_and_no_finished_item(work, calls):
    run = work("staging_a_map", calls=str(calls))
    assert calls.read_text().split() == ["first", "0", "1", "2", "broke", "3", "4", "5"]
    assert [each.from_step for each in run.record.attempts] == [0, 4] and len(run.result["items"]) == 6


@pytest.fixture
def cache(tmp_path):
    return sdk.Store(tmp_path / "cache")


def test_a_damaged_output_is_computed_again(cache):
    ones = functools.partial(sdk.stage, "ones", np.ones, 200_000, cache=cache)
    ones()
    [array] = cache.root.glob("stages/*/array-*")
    array.write_bytes(bytes(array.stat().st_size))
    assert ones().sum() == 200_000


def test_a_failed_stage_leaves_nothing(cache):
    with pytest.raises(sdk.TrainingError, match="output of the stage locks cannot be kept"):
        sdk.stage("locks", lambda: threading.Lock(), cache=cache)
    with pytest.raises(sdk.TrainingError, match="cannot tell when its inputs change"):
        sdk.stage("locks", str, threading.Lock(), cache=cache)
    assert not (cache / "stages").names()


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """`first.step` reaches `second.py` through an import at the top, and `third.py` through one of its own."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    step = "import second\ndef step(x):\n    from third import TABLE\n    return second.helper(x) + TABLE['a'] + 1\n"
    sources = {"first": step, "second": "def helper(x):\n    return x * 10\n", "third": "TABLE = {'a': 100}\n"}

    def forget():
        for name in sources:
            sys.modules.pop(name, None)

    def load(name=None, old="", new="", *, afresh=True):
        for each in [name] if name else sources:
            (tmp_path / f"{each}.py").write_text(sources[each].replace(old, new))
        if afresh:
            forget()
        importlib.invalidate_caches()
        return importlib.import_module("first").step

    yield load
    forget()


@pytest.mark.parametrize(
    ("change", "answer"), [(("first", "+ 1", "+ 22"), 142), (("second", "10", "300"), 701), (("third", "100", "5"), 26)]
)
def test_a_change_of_any_code_that_it_reaches_computes_it_again(modules, cache, change, answer):
    assert sdk.stage("step", modules(), 2, cache=cache) == sdk.stage("step", modules(), 2, cache=cache) == 121
    assert len((cache / "stages").names()) == 1
    assert sdk.stage("step", modules(*change), 2, cache=cache) == answer


def test_a_notebook_that_holds_the_old_code_does_not_spoil_the_cache_for_the_new(modules, cache):
    modules()
    assert sdk.stage("step", modules("second", "10", "300", afresh=False), 2, cache=cache) == 121
    assert sdk.stage("step", modules("second", "10", "300"), 2, cache=cache) == 701


def test_a_notebooks_globals_count(cache):
    cell = {"__name__": "a_notebook", "scale": [2]}
    exec("def step(x):\n    return x * scale[0]", cell)
    assert sdk.stage("step", cell["step"], 5, cache=cache) == 10
    cell["scale"][0] = 3
    assert sdk.stage("step", cell["step"], 5, cache=cache) == 15


@dataclass
class Point:
    x: object


def adding(amount):
    return lambda x: x + amount


def linear(weight):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(weight)
    return layer


LONG = np.arange(5000.0)
DIFFERENT = [
    *(
        None,
        0,
        0.0,
        False,
        "0",
        b"0",
        [],
        (),
        {},
        set(),
        [0],
        [[0]],
        [0, 0],
        ["a", "b"],
        ["ab"],
        {0: 1},
        {1: 0},
        {0, 1},
    ),
    *(LONG, np.where(LONG == 2500, 0, LONG), LONG.reshape(50, 100), LONG.reshape(100, 50).T, LONG.view("i8")),
    *(np.array(["a", None]), np.array(["a", "b"]), np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1])),
    *(torch.zeros(2), torch.ones(2), torch.zeros(2, dtype=torch.bfloat16), torch.tensor(0.0), linear(1), linear(2)),
    *(pd.DataFrame({"a": ["x", None]}), pd.DataFrame({"a": ["x", "None"]}), pd.DataFrame({"b": ["x", None]})),
    *(pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [1]}, index=[1]), pd.DataFrame({"a": pd.Categorical([1])})),
    *(pd.DataFrame({"a": pd.to_datetime(["2024-01-01"])}), pd.Series([1]), pd.Series([2]), range(3), range(4)),
    *(Point(1), Point(2), adding(1), adding(2), lambda x: x, lambda x: -x, np.sin, np.cos, np.mean, np.std),
    *(functools.partial(round, ndigits=1), functools.partial(round, ndigits=2), "a".upper, "b".upper),
    *(sdk.Job(kind="a"), sdk.Job(kind="a", seed=1), np.random.default_rng(0), np.random.default_rng(1)),
]


def test_values_that_differ_have_different_digests_and_their_copies_the_same():
    digests = [digest_of(each, outside=False) for each in DIFFERENT]
    assert len(set(digests)) == len(DIFFERENT)
    assert [digest_of(copy.deepcopy(each), outside=False) for each in DIFFERENT] == digests


def test_a_digest_is_the_same_in_another_process():
    script = (
        "import json; from raykiln.engines.tasks.digests import digest_of;"
        "print(digest_of(set('abcdef'), lambda x: x in {'p', 'q', 'r'}, json.dumps, digest_of, outside=True))"
    )
    one, other = (subprocess.check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": n}) for n in "12")
    assert one == other


class Reading(sdk.Job):
    files: sdk.Patterns


def test_a_file_counts_by_its_content_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    (file := folder / "a.txt").write_text("old")
    job = Reading(kind="a", files=f"{folder}/*.txt")
    table = pd.DataFrame({"image": [str(file)]})
    names = [file, folder, str(file), str(folder), "data/a.txt", sdk.Store(folder), job, job.files, table, adding(file)]
    before = [digest_of(each, outside=True) for each in names]
    file.write_text("old")
    assert [digest_of(each, outside=True) for each in names] == before
    file.write_text("newer")
    assert not {digest_of(each, outside=True) for each in names} & set(before)


def test_how_a_job_runs_is_no_input():
    other = sdk.Job(kind="a", name="b", resources={"workers": 4}, retries=0)
    assert digest_of(other, outside=True) == digest_of(sdk.Job(kind="a"), outside=True)


@pytest.mark.parametrize(
    ("given", "file"),
    [
        (lambda folder: np.array([f"{folder}/a.txt"]), lambda paths: paths[0]),
        (lambda folder: {"folder": str(folder)}, lambda options: f"{options['folder']}/a.txt"),
        (lambda folder: ("data/a.txt",), lambda paths: paths[0]),
    ],
)
def test_a_file_that_an_array_a_dict_or_a_tuple_names_counts(cache, tmp_path, monkeypatch, given, file):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    for text in ("old", "newer"):
        (folder / "a.txt").write_text(text)
        assert sdk.stage("read", lambda names: Path(file(names)).read_text(), given(folder), cache=cache) == text
