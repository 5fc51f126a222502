"""A run of release 0.1.0 resumes on the tokens that it began on, though a new run would get others."""

import random
from pathlib import Path

import pytest

from raykiln.checks.job import load_job, preflight
from raykiln.checks.resuming import data_changes
from raykiln.storage.store import Store
from support.runs import make_run
from support.text import make_prose

CASES = Path(__file__).parents[2] / "fixtures/cases"
TEXT = make_prose(300)
FILES = {
    "a.txt": TEXT,
    "slice.txt": TEXT[1000:3000],
    "all.txt": f"{TEXT}.",
    "dna.txt": "".join(random.Random(0).choices("ACGT", k=3000)),
}
# Each under the fingerprint that the release gave it.
JOBS = {
    "25f3b729ba01577d6135ad549ba8afd3dede7004eefd4e0876318035ed353cbe": {
        "val_files": "slice.txt",
        "tokenizer": "bytes",
    },
    "961a235495d1c5f860c260ce9416a6120dc22cbdecfff619427ceabef9294053": {"val_files": "all.txt", "tokenizer": "bytes"},
    "0586f75977c7eb13806e3071eeeb88bd3f2e1af832be42ea5d2a59875d59328d": {"files": "dna.txt", "tokenizer": "bpe:400"},
    "189a8f96932852cfebf3a932188589c515c08ea27b46ce12d4c5224750a66009": {
        "files": CASES / "quotes-merge.tsv",
        "tokenizer": "bytes",
    },
    "e83872661fa37e7bc0e65118d501596d77008814fcfe085bb50715ed55c5549f": {"files": ["a.txt", CASES / "prose.txt"]},
    "06219065eb24ac75f3d8807163f1d8718593e7eeb881aac903cbd16753699f20": {"tokenizer": CASES / "bos-model"},
}


@pytest.mark.parametrize("fingerprint", JOBS, ids=["slice", "refused", "dna", "tsv", "end-token", "start-token"])
def test_it_gets_the_tokens_of_the_release(tmp_path, monkeypatch, fingerprint):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text, encoding="utf-8")
    data = {"files": "a.txt", **JOBS[fingerprint]}
    model = {"context": 8, "init_from": None if "tokenizer" in data else str(CASES / "chat-model")}
    loaded, cache = load_job({"kind": "llm.pretrain", "data": data, "model": model}), Store(tmp_path / "cache")
    assert data_changes(make_run(tmp_path, loaded.job, data_fingerprint=fingerprint), loaded.kind, cache) is None
    prepared = preflight(loaded.kind, loaded.job, 1, cache, fingerprint)
    assert prepared.fingerprint == fingerprint
    assert "an earlier Raykiln" in prepared.plan.warnings[-1]
