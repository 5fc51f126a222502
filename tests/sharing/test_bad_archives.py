"""An archive that is damaged, zipped again, or made to reach outside its runs. All paths lie in the test's folder."""

import copy
import functools
import hashlib
import json
import shutil
import stat
import struct
import unicodedata
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import raykiln
from raykiln.errors import InputError
from raykiln.runs.archive import LIST_FILE


class Archive:
    """A packed sweep that can be edited, with checksums that agree."""

    def __init__(self):
        sweep = raykiln.tune({"kind": "counter", "checkpoint": {"every": 1}}, ["stride=grid(2)"], local=True)
        sweep.folder.artifacts.write("é.txt", b"accent")
        self.id, self.trial = sweep.id, sweep.with_model().id
        with zipfile.ZipFile(raykiln.pack(sweep, "a.zip")["file"]) as packed:
            self.entries = {name: packed.read(name) for name in packed.namelist()}
        self.contents = json.loads(self.entries.pop(LIST_FILE))
        self.runs = self.contents["runs"]

    def put(self, name, value, run=None):
        data, entry = json.dumps(value).encode() + b"\n", f"added-{len(self.entries)}"
        self.entries[entry] = data
        file = {"entry": entry, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        self.runs[run or self.id]["files"][name] = file

    def change_record(self, run, **changes):
        self.put("run.json", json.loads(self.entries[f"{run}/run.json"]) | changes, run)

    def write(self, rename=lambda name: name, method=zipfile.ZIP_STORED):
        with zipfile.ZipFile("a.zip", "w", method) as packed:
            for name, data in (self.entries | {LIST_FILE: json.dumps(self.contents)}).items():
                packed.writestr(rename(name), data)


@pytest.fixture
def archive():
    return copy.deepcopy(packed_once())


packed_once = functools.cache(Archive)


def unpack():
    return raykiln.unpack("a.zip", sync=False, storage="theirs/runs")


def refused(words):
    def files():
        return {path for path in Path().rglob("*") if path.is_file()}

    before = files()
    with pytest.raises(InputError, match=words):
        unpack()
    assert files() == before


def link():
    (entry := zipfile.ZipInfo("link")).external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


BASE = {"carried": False, "location": "team/model", "digest": "abc"}
JOURNAL = "metrics/000002.0000000000-0000000001.jsonl"
EDITS = {
    "entry with ..": (lambda it: it.entries.update({"../out": b""}), "leads outside"),
    "absolute entry": (lambda it: it.entries.update({f"{Path.cwd()}/out": b""}), "leads outside"),
    "link": (lambda it: it.entries.update({link(): b".."}), "is a link"),
    "name with ..": (lambda it: it.put("logs/../../out", 1), "leads outside"),
    "name with backslashes": (lambda it: it.put("..\\out", 1), "leads outside"),
    "absolute name": (lambda it: it.put(f"{Path.cwd()}/out", 1), "leads outside"),
    "file under a file": (lambda it: it.put("job.yaml/x", 1), "under another file"),
    "id": (lambda it: it.runs.update({"../out": it.runs[it.trial]}), "is no run's id"),
    "id of the cache": (lambda it: it.runs.update({".cache": it.runs[it.trial]}), "is no run's id"),
    "record's id": (lambda it: it.change_record(it.trial, id="../out"), "that of another run"),
    "live record": (lambda it: it.change_record(it.id, status="queued"), "one that is going"),
    "parent": (lambda it: it.change_record(it.id, parent="../out"), "cannot be the parent"),
    "circle": (lambda it: it.change_record(it.id, parent=it.trial), "cannot be the parent"),
    "stranger": (lambda it: it.change_record(it.trial, parent=None), "does not belong to"),
    "best": (lambda it: it.change_record(it.id, result={"best": "../out"}), "as a trial"),
    "trial": (lambda it: it.put("trials.json", [{"id": "../out"}]), "as a trial"),
    "receiver's run as a trial": (lambda it: it.put("trials.json", [{"id": "own"}]), "own as a trial"),
    "receiver's run as a child": (lambda it: it.put("control/children/own", 1), "does not belong in"),
    "staged files": (lambda it: it.put("Control/files.json", 1), "does not belong in"),
    "pickles": (lambda it: it.put("items/0", 1), "does not belong in"),
    "checkpoint": (lambda it: it.put("checkpoints/a/manifest.json", {"files": {"../out": ""}}), "outside the run"),
    "checksums": (lambda it: it.put("artifacts/model/checksums.json", {"../out": ""}), "outside the run"),
    "upload": (lambda it: it.put(JOURNAL, {"step": 1, "time": 1, "files": ["../../own/job.yaml"]}), "outside the run"),
    "base's cache": (lambda it: it.put("artifacts/model/base.json", BASE | {"cache": "out"}), "outside the run"),
    "base's digest": (lambda it: it.put("artifacts/model/base.json", BASE | {"digest": "../x"}), "outside the run"),
    "newer archive": (lambda it: it.contents.update(format=2, runs=None), "Upgrade Raykiln"),
    "newer run": (lambda it: it.change_record(it.trial, format=2), "Upgrade Raykiln"),
    "no runs": (lambda it: it.runs.clear(), "is damaged"),
    "bad record": (lambda it: it.put("run.json", []), "is damaged"),
    "missing file": (lambda it: it.entries.pop(f"{it.id}/job.yaml"), "job.yaml is missing"),
    "changed file": (lambda it: it.entries.update({f"{it.id}/artifacts/é.txt": b"ACCENT"}), "has changed"),
    "larger file": (lambda it: it.entries.update({f"{it.id}/artifacts/é.txt": bytes(999)}), "has 999 bytes"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_is_refused_and_nothing_is_written(archive, edit):
    Path("theirs/runs/own").mkdir(parents=True)
    change, words = EDITS[edit]
    change(archive)
    archive.write()
    refused(words)


def test_a_record_cannot_bring_a_cluster_or_a_cache(archive):
    submission = {"address": "a", "job_id": "b", "tracking_uri": "c", "cache": "d"}
    archive.change_record(archive.id, submission=submission | {"embedded_ray": False, "embedded_mlflow": False})
    archive.write()
    theirs = unpack().record.submission
    assert (theirs.address, theirs.tracking_uri, theirs.cache) == ("", "", f"{Path.cwd()}/theirs/runs/.cache")


def test_a_file_that_expands_beyond_its_stated_size_is_refused(archive):
    archive.entries[name := f"{archive.id}/artifacts/é.txt"] += bytes(1 << 20)
    archive.write(method=zipfile.ZIP_DEFLATED)
    data = Path("a.zip").read_bytes()
    Path("a.zip").write_bytes(data.replace(struct.pack("<I", len(archive.entries[name])), struct.pack("<I", 6)))
    refused("cannot be read")


def test_runs_that_exceed_the_disk_are_refused(archive, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    archive.write()
    refused("MiB free. Make room")


def test_a_file_that_is_cut_short_or_is_something_else_is_refused(archive):
    archive.write()
    whole = Path("a.zip").read_bytes()
    for part in (b"", whole[: len(whole) // 2], whole[:-1], whole[len(whole) // 2 :]):
        Path("a.zip").write_bytes(part)
        refused("is damaged")
    archive.write(lambda name: f"{name}.txt")
    refused("Give a file that `raykiln pack` wrote")
    archive.write(method=zipfile.ZIP_BZIP2)
    refused("Zip it again")


@pytest.mark.parametrize("tool", ["Finder", "PowerShell"])
def test_one_that_was_unzipped_and_zipped_again_unpacks(archive, tool):
    archive.entries |= {f"{archive.id}/.DS_Store": b"", f"{archive.id}/metrics/Thumbs.db": b""}
    if tool == "Finder":
        # It writes decomposed UTF-8, and does not say so.
        archive.write(lambda name: f"my run/{name.replace('é', '???')}")
        Path("a.zip").write_bytes(
            Path("a.zip").read_bytes().replace(b"???", unicodedata.normalize("NFD", "é").encode())
        )
        with zipfile.ZipFile("a.zip") as packed:
            assert not any("é" in name for name in packed.namelist())
    else:
        archive.entries[f"__MACOSX/._{LIST_FILE}"] = b""
        archive.write(lambda name: (name if "MACOSX" in name else f"top/{name}").replace("/", "\\"))
    run = unpack()
    assert (run.folder.artifacts.read("é.txt"), run.warnings(), len(run.trials())) == (b"accent", [], 1)
