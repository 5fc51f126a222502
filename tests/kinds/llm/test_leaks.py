"""What is validated on is not trained on."""

import json
import random
import textwrap

import numpy as np
import pytest

import raykiln
from raykiln import InputError
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.storage.store import Store
from support.text import make_prose

TEXT, OTHER = make_prose(4000), make_prose(100, seed=1)
LINES = TEXT.splitlines(keepends=True)
SYSTEM = make_prose(10, seed=3).replace("\n", " ")
ROWS = [SYSTEM + "".join(LINES[row : row + 3]).replace("\n", " ") + "\n" for row in range(0, 1200, 3)]


@pytest.fixture
def corpus_of(tmp_path):
    def corpus_of(train, val=None, val_name="val.txt", **settings):
        (tmp_path / "train.txt").write_text(train)
        (tmp_path / val_name).write_text(val or "")
        named = {"val_files": str(tmp_path / val_name)} if val else {}
        data = DataSettings(files=str(tmp_path / "train.txt"), tokenizer="bytes", **named, **settings)
        return prepare_corpus(data, Store(tmp_path / "cache"))

    return corpus_of


def trained_on(corpus):
    return bytes(corpus.tokens("train")).decode()


def squeezed(*texts):
    return "".join("".join(texts).split())


@pytest.mark.parametrize(("start", "end"), [(0, 5000), (60_000, 140_000), (len(TEXT) - 3000, len(TEXT)), (777, 877)])
def test_a_slice_of_the_training_file_is_left_out_and_nothing_else(corpus_of, start, end):
    corpus = corpus_of(TEXT, TEXT[start:end])
    assert squeezed(trained_on(corpus)) == squeezed(TEXT[:start], TEXT[end:])
    assert bytes(corpus.tokens("val")).decode() == TEXT[start:end]
    assert "out of training" in corpus.notes[0]


def test_other_line_breaks_and_fresh_text_around_it_hide_nothing(corpus_of):
    corpus = corpus_of(TEXT, f"{OTHER}#{textwrap.fill(''.join(LINES[100:120]), 55)}#")
    assert squeezed(trained_on(corpus)) == squeezed(*LINES[:100], *LINES[120:])


def test_lines_that_were_drawn_at_random_are_left_out(corpus_of):
    drawn = random.Random(0).sample([line for line in LINES if len(line) > 32], 200)
    rows = "".join(json.dumps({"text": line.strip()}) + "\n" for line in drawn)
    for corpus in (corpus_of(TEXT, "".join(drawn)), corpus_of(TEXT, rows, "val.jsonl")):
        assert squeezed(trained_on(corpus)) == squeezed(*(line for line in LINES if line not in drawn))


def test_a_large_validation_text_is_found_from_a_sample_of_it(corpus_of, monkeypatch):
    monkeypatch.setattr("raykiln.kinds.llm.data.overlap._MOST_HASHES", 1000)
    kept, before, after = squeezed(trained_on(corpus_of(TEXT, TEXT[9000:99_000]))), TEXT[:9000], TEXT[99_000:]
    assert kept.startswith(squeezed(before)[:-100]) and kept.endswith(squeezed(after)[100:])
    assert len(kept) <= len(squeezed(before, after))


def test_a_passage_that_repeats_across_the_automatic_cut_is_left_out(corpus_of):
    corpus = corpus_of(f"{OTHER}#{TEXT}#{OTHER}")
    assert trained_on(corpus) == f"#{TEXT}"[: len(trained_on(corpus))]
    assert bytes(corpus.tokens("val")).decode().endswith(OTHER)


def test_boilerplate_refuses_nothing_and_only_a_long_one_is_left_out(corpus_of):
    notice, licence = "This text is in the public domain, and anyone may copy it.\n", make_prose(30, seed=2)
    assert trained_on(corpus_of(notice + TEXT, f"{notice}#{OTHER}")) == notice + TEXT
    assert trained_on(corpus_of(licence + TEXT, f"{licence}#{OTHER}")) == TEXT


def test_a_system_prompt_that_every_row_has_stays_in_training(corpus_of):
    whole, train, val = "".join(ROWS), "".join(ROWS[:-20]), "".join(ROWS[-20:])
    assert trained_on(corpus_of(whole)) == whole[: int(0.95 * len(whole))]
    assert trained_on(corpus_of(train, val)) == train


@pytest.mark.parametrize("cut", [ROWS[100:120], ROWS[::20]], ids=["slice", "drawn"])
def test_and_it_hides_no_row_that_was_cut_from_training(corpus_of, cut):
    kept = trained_on(corpus_of("".join(ROWS), "".join(cut)))
    assert [row for row in ROWS if row.removeprefix(SYSTEM).strip() not in kept] == cut
    assert kept.count(SYSTEM.strip()) >= len(ROWS) - 2 * len(cut)


def test_a_short_line_that_every_row_has_stays_when_drawn_rows_are_left_out(corpus_of):
    heading = "Below is an instruction that describes a task.\n"
    rows = [heading + line for line in LINES if len(line) > 32]
    assert trained_on(corpus_of("".join(rows), "".join(rows[::40]))).count(heading.strip()) == len(rows)


def test_a_passage_that_was_cut_from_training_with_all_its_repeats_is_no_template(corpus_of):
    cut = "".join(f"{SYSTEM}{line}" for line in OTHER.splitlines()[:5])
    assert trained_on(corpus_of(TEXT + cut, cut)) == TEXT


@pytest.mark.parametrize("val", [TEXT, OTHER + TEXT.replace("\n", " ")], ids=["copy", "inside"])
def test_validation_text_that_holds_all_of_the_training_text_is_refused(corpus_of, val):
    with pytest.raises(InputError, match=r"data.val_files: holds all of the training data"):
        corpus_of(TEXT, val)


def test_one_sentence_many_times_over_still_trains_and_is_said_to_have_no_hold_out(tmp_path):
    (tmp_path / "a.txt").write_text("The kiln is hot. " * 1000)
    job = {"kind": "llm.pretrain", "data": {"files": tmp_path / "a.txt", "tokenizer": "bytes"}}
    checked = raykiln.check(job, deep=True)
    assert checked.plan["train_tokens"] == 16_150
    assert any("no part can be held out" in warning for warning in checked.warnings)


def test_a_slice_of_a_token_file_is_left_out_and_a_copy_is_refused(tmp_path):
    ids = np.random.default_rng(0).integers(1000, size=100_000)
    np.save(tmp_path / "train.npy", ids)
    data = DataSettings(files=str(tmp_path / "train.npy"), val_files=str(tmp_path / "val.npy"))
    np.save(tmp_path / "val.npy", ids[60_000:70_000])
    assert prepare_corpus(data, Store(tmp_path)).tokens("train").tolist() == [*ids[:60_000], *ids[70_000:]]
    np.save(tmp_path / "val.npy", ids)
    with pytest.raises(InputError, match="holds all of the training data"):
        prepare_corpus(data, Store(tmp_path))
