"""A model's files are checked before use. The runs are copies of those that an earlier release made."""

import errno
import json
import logging
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import raykiln
from raykiln.cli import models as commands
from raykiln.engines.gradient.slices import SliceReader
from raykiln.engines.gradient.trained import write_weights
from raykiln.engines.tasks.saved import Saved
from raykiln.errors import InputError, StorageError
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.start import prepare_start
from raykiln.kinds.llm.trained import load_origin
from raykiln.plugins.models import copy_model
from raykiln.runs.folder import RunFolder
from raykiln.runs.references import files_of_model
from raykiln.runs.trained import model_folder, seal_model
from raykiln.storage.store import Store
from support.runs import make_run

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1/runs"
RUNS = {"llm": "a4571c46fb", "mesh": "a21e67d4e6", "psro": "c29e9476b8", "robust": "c3814a86fc"}
WEIGHTS = "model.safetensors"


def stopped(tmp_path, kind):
    return RunFolder(Store(shutil.copytree(FIXTURES / RUNS[kind], tmp_path / "runs" / RUNS[kind])))


def finished(tmp_path, kind, sealed=True):
    """As if its checkpoint had been the last step's."""
    run = stopped(tmp_path, kind)
    checkpoint = run.checkpoints.newest_whole()
    if kind in ("llm", "mesh"):
        write_weights(model_folder(run), SliceReader(checkpoint).weights())
    else:
        saved = Saved.read(checkpoint.store)
        own = {name: each for name, each in saved.arrays.items() if not name.startswith(("buffer", "adam", "module"))}
        Saved(saved.values, own).write(model_folder(run))
    run.write_record(run.record().but(status="succeeded"))
    if sealed:
        seal_model(run)
    return run


def flip(path):
    """The lowest bit of the last digit of a text, so that it still parses, or of a tensor's last byte."""
    data = bytearray(path.read_bytes())
    index = max(data.rfind(digit) for digit in b"23456789") if path.suffix == ".json" else -1
    data[index] ^= 1
    path.write_bytes(data)


def exported(run, folder):
    store = Store(raykiln.export(run.store.root, folder))
    return {name: store.digest(name) for name in store.files()}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("sealed", [True, False], ids=["with checksums", "released"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(b"")], ids=["flip", "gone", "empty"])
def test_damaged_weights_are_rebuilt_from_the_final_checkpoint(tmp_path, kind, sealed, harm):
    run = finished(tmp_path, kind, sealed)
    before = exported(run, tmp_path / "before")
    harm(model_folder(run).path(WEIGHTS))
    assert exported(run, tmp_path / "after") == before


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_an_older_checkpoint_never_stands_in_for_a_finished_runs_model(tmp_path, kind, harm):
    run = finished(tmp_path, kind)
    run.control.write_json("progress/000001.json", {"step": 150, "total_steps": 150, "attempt": 1})
    harm(model_folder(run).path(WEIGHTS))
    with pytest.raises(InputError, match=f"artifacts/model/{WEIGHTS} is (damaged|gone)"):
        raykiln.load_model(run.store.root)


@pytest.mark.parametrize(("kind", "name"), [("llm", "shape.json"), ("llm", "tokenizer.json"), ("mesh", "model.json")])
@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_a_damaged_description_is_refused_by_name(tmp_path, kind, name, harm):
    run = finished(tmp_path, kind)
    harm(model_folder(run).path(name))
    uses = [raykiln.load_model, lambda root: raykiln.export(root, tmp_path / "new/export")]
    uses += [lambda root: copy_model(run, RunFolder(Store(tmp_path / "new")))]
    uses += [Origin.at, lambda root: prepare_start(root, Store(tmp_path / "cache"))] * (kind == "llm")
    for use in uses:
        with pytest.raises(InputError, match=f"artifacts/model/{name} is (damaged|gone)"):
            use(str(run.store))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("kind", ["llm", "mesh"])
def test_a_lost_model_folder_is_named(tmp_path, kind):
    (run := finished(tmp_path, kind)).artifacts.remove("model")
    with pytest.raises(InputError, match=r"artifacts/model/\w+\.json is gone"):
        raykiln.load_model(run.store.root)


def test_a_job_starts_from_the_weights_that_were_saved(tmp_path):
    run = finished(tmp_path, "llm")
    first = prepare_start(str(run.store), Store(tmp_path / "one")).store
    flip(model_folder(run).path(WEIGHTS))
    second = prepare_start(str(run.store), Store(tmp_path / "two")).store
    assert (second.name, second.read(WEIGHTS)) == (first.name, first.read(WEIGHTS))


def test_damaged_weights_are_not_sent_to_a_cluster_and_the_advice_mends_them(tmp_path):
    run = finished(tmp_path, "llm")
    flip(weights := model_folder(run).path(WEIGHTS))
    with pytest.raises(InputError, match=f"{WEIGHTS} is damaged.*raykiln export {run.store}"):
        files_of_model(str(run.store))
    raykiln.export(str(run.store), tmp_path / "export")
    assert weights in files_of_model(str(run.store))


def test_a_failed_read_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    run, stat = finished(tmp_path, "mesh"), os.stat

    def failing(path, *arguments, **options):
        if str(path).endswith(f"model/{WEIGHTS}"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, *arguments, **options)

    monkeypatch.setattr(os, "stat", failing)
    with pytest.raises(StorageError, match=f"{WEIGHTS} cannot be read"):
        raykiln.load_model(run.store.root)


@pytest.mark.parametrize("kind", RUNS)
def test_a_registered_copy_of_a_released_run_is_checked(tmp_path, kind):
    copy_model(finished(tmp_path, kind, sealed=False), copy := RunFolder(Store(tmp_path / "registry/run")))
    assert raykiln.load_model(copy.store.root)
    flip(model_folder(copy).path(WEIGHTS))
    with pytest.raises(InputError, match=f"{WEIGHTS} is damaged"):
        raykiln.load_model(copy.store.root)


@pytest.mark.parametrize("kind", RUNS)
def test_a_flipped_bit_in_an_export_is_refused(tmp_path, kind):
    folder = raykiln.export(finished(tmp_path, kind).store.root, tmp_path / "export")
    flip(folder / WEIGHTS)
    for use in [raykiln.load_model] + [lambda folder: load_origin(Origin.at(folder))] * (kind == "llm"):
        with pytest.raises(InputError, match=f"{WEIGHTS} is damaged"):
            use(str(folder))


def test_an_export_may_be_edited(tmp_path):
    folder = raykiln.export(finished(tmp_path, "llm").store.root, tmp_path / "export")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"mine": 1}))
    save_file({name: 0 * each for name, each in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    assert not any(each.any() for each in raykiln.load_model(folder).model.parameters())


@pytest.mark.parametrize("name", [".", "../link"])
def test_an_export_fills_the_folder_that_the_shell_is_in(tmp_path, monkeypatch, name):
    run = finished(tmp_path, "psro")
    (here := tmp_path / "here").mkdir(mode=0o710)
    (tmp_path / "link").symlink_to(here)
    monkeypatch.chdir(here)
    raykiln.export(run.store.root, name)
    assert {"raykiln.json", WEIGHTS} <= set(os.listdir(".")) and not list(here.glob(".*"))
    assert (tmp_path / "link").is_symlink() and here.stat().st_mode & 0o777 == 0o710


def test_an_export_harms_nothing_that_is_there(tmp_path):
    run, mine = finished(tmp_path, "mesh"), Store(tmp_path / "mine")
    mine.write(".notes", b"mine")
    for target in (mine.root, mine.path(".notes"), mine.path(".notes/inside")):
        with pytest.raises(InputError, match=r"not an empty folder|cannot be written to"):
            raykiln.export(run.store.root, target)
    assert os.listdir(mine.root) == [".notes"] and mine.read(".notes") == b"mine"
    mine.remove(".notes")
    flip(model_folder(run).path("model.json"))
    with pytest.raises(InputError, match=r"model\.json"):
        raykiln.export(run.store.root, mine.root)
    assert os.listdir(mine.root) == []


@pytest.mark.parametrize(("kind", "step", "total"), [("llm", 11, 150), ("mesh", 7, 150), ("robust", 3, 12)])
def test_an_unfinished_runs_model_says_its_step(tmp_path, capsys, caplog, monkeypatch, kind, step, total):
    run = stopped(tmp_path, kind)
    run.control.write_json("progress/000001.json", {"step": step + 2, "total_steps": total, "attempt": 1})
    commands.export(str(run.store), tmp_path / "one")
    assert f"step {step} of {total}" in capsys.readouterr().out
    commands.export(str(run.store), tmp_path / "two", as_json=True)
    assert (
        json.loads(capsys.readouterr().out).items() >= {"finished": False, "step": step, "total_steps": total}.items()
    )
    monkeypatch.setattr(logging.getLogger("raykiln"), "propagate", True)
    caplog.clear()
    raykiln.load_model(run.store.root)
    assert f"step {step} of {total}" in caplog.text
    with pytest.raises(InputError, match=f"stopped at step {step + 2} of {total}"):
        raykiln.register(run.store.root, "early")


def test_a_sweep_hands_over_only_its_own_trial(tmp_path):
    trial = finished(tmp_path, "mesh")
    sweep = make_run(tmp_path / "runs", status="succeeded", sweep=True, result={"best": trial.store.name})
    sweep.add_child(trial.store.name)
    with pytest.raises(InputError, match="is not a trial of sweep"):
        raykiln.load_model(sweep.store.root)
    trial.write_record(trial.record().but(parent=sweep.store.name))
    assert raykiln.load_model(sweep.store.root)
