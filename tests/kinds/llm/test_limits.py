"""Absurd sizes are refused, and no input makes the tokenizer's time grow faster than the text."""

import json
import random
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raykiln
from raykiln import InputError
from raykiln.kinds.llm.commands import app
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.pieces import cut_into_pieces
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.hf.tokenizer import train_bpe
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.trained import load_origin
from raykiln.storage.store import Store
from support.text import make_prose

MODEL = Path(__file__).parents[2] / "fixtures/cases/bos-model"
JOB = {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}


@pytest.mark.parametrize(
    "change",
    [
        *(f"model.{key}=1e9" for key in ("layers", "heads", "kv_heads", "width", "ffn", "context", "pad_vocab")),
        "data.vocab_size=1e9",
        "data.tokenizer=bpe:9999999",
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(change):
    with pytest.raises(InputError, match=rf"{change.partition('=')[0]}: expected .*(at most|up to) \d"):
        raykiln.check(JOB, [change])


def test_sizes_that_are_absurd_only_together_are_refused_and_the_largest_real_model_is_not():
    with pytest.raises(InputError, match="parameters, above the limit"):
        raykiln.check(JOB, ["model.layers=4000", "model.width=100000"])
    llama = ["model.layers=126", "model.width=16384", "model.heads=128", "model.kv_heads=8", "model.ffn=53248"]
    assert raykiln.check(JOB, llama).plan["parameters"] > 400e9


@pytest.mark.parametrize("words", [("generate", "--max-tokens"), ("sharpness", "--probes")])
def test_an_absurd_option_is_refused(words):
    result = CliRunner().invoke(app, [words[0], str(MODEL), words[1], str(10**30)])
    assert (result.exit_code, words[1] in result.output) == (2, True)


@pytest.mark.parametrize("change", [{"max_tokens": 10**12}, {"temperature": float("nan")}, {"top_k": -1}])
def test_and_so_it_is_from_python(change):
    with pytest.raises(InputError, match=f"{next(iter(change))} is"):
        load_origin(Origin.at(str(MODEL))).generate("The", **change)


@pytest.mark.parametrize(("layers", "words"), [(10**9, "above the limit"), (4000, "calls for 3")])
def test_a_config_is_refused_before_its_model_takes_memory(tmp_path, layers, words):
    config = shutil.copytree(MODEL, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": layers}))
    with pytest.raises(InputError, match=words):
        load_origin(Origin.at(str(config.parent)))


def test_bpe_learns_from_words_of_bounded_length():
    """The trainer's time grows with the square of a word's length. Given this word whole, it ends as one token."""
    text = "".join(random.Random(0).choices("ACGT", k=2000))
    tokenizer = train_bpe([text], 5000)
    assert max(map(len, tokenizer.get_vocab())) == 256
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_bpe_learns_from_a_sample_of_text_without_spaces_and_from_all_other_text(tmp_path, monkeypatch):
    prose, seen = make_prose(), []
    (tmp_path / "a.txt").write_text(prose)
    (tmp_path / "b.txt").write_text("".join(random.Random(0).choices("ACGT", k=1_000_000)))

    def watched(texts, size):
        seen.extend(texts)
        return train_bpe([], size)

    monkeypatch.setattr("raykiln.kinds.llm.data.build.train_bpe", watched)
    prepare_corpus(DataSettings(files=str(tmp_path / "*.txt"), tokenizer="bpe:300"), Store(tmp_path / "cache"))
    text = "".join(seen)
    assert text.startswith(prose) and 150_000 < len(text) - len(prose) <= 300_000


def test_text_without_spaces_is_encoded_in_pieces_of_bounded_length():
    assert max(map(len, cut_into_pieces(["窯" * 200_000]))) == 1 << 15
