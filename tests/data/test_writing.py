"""What is written reads back in order, replaces nothing unasked, and is never a formula."""

import csv
import errno
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykiln import InputError
from raykiln.data import writing
from raykiln.data.reading import read_table
from raykiln.data.settings import TABLE_ENDINGS
from raykiln.data.writing import write_table
from raykiln.errors import StorageError

PEERS = {
    ".csv": pd.read_csv,
    ".tsv": lambda path: pd.read_csv(path, sep="\t"),
    ".jsonl": lambda path: pd.DataFrame(map(json.loads, path.read_text().splitlines())),
    ".parquet": pd.read_parquet,
    ".xlsx": pd.read_excel,
}
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "=cmd|' /C calc'!A0", "\uff1d1"]


@pytest.mark.parametrize("ending", TABLE_ENDINGS)
def test_chunks_keep_their_order_and_values(tmp_path, ending):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": random.permutation(50),
            "size": np.where(np.arange(50) % 7, random.normal(size=50), np.nan),
            "text, quoted": [None] * 12 + [f'é "{row}",\n\t;x' for row in range(38)],
            "flag": random.random(50) < 0.5,
        },
        index=random.permutation(50),
    )
    chunks = (frame[start : start + 10].iloc[:, :: -1 if start else 1] for start in range(0, 50, 10))
    path = tmp_path / f"new/a{ending}"
    assert write_table(path, chunks) == 50
    for found in PEERS[ending](path), read_table(path):
        pd.testing.assert_frame_equal(found.reset_index(drop=True), frame.reset_index(drop=True), rtol=1e-14)


@pytest.mark.parametrize("ending", [".csv", ".tsv"])
def test_the_reader_needs_no_key_for_what_the_writer_wrote(tmp_path, ending):
    words = st.text('ab ,;|"\t\n', max_size=6).map("x{}y".format)

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(["prediction", "a, b", "c;d", "e"]), min_size=1, unique=True), st.data())
    def check(names, data):
        rows = data.draw(st.lists(st.lists(words, min_size=len(names), max_size=len(names)), min_size=1, max_size=4))
        write_table(path := tmp_path / f"a{ending}", pd.DataFrame(rows, columns=names), overwrite=True)
        found = read_table(path, columns=names)
        assert (list(found), found.to_numpy().tolist()) == (names, rows)

    check()


@pytest.mark.parametrize(("ending", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_a_formula_gets_an_apostrophe_and_a_number_does_not(tmp_path, ending, delimiter):
    harmless = ["-1.5", "+3", "-", "a=b", "<=50K"]
    frame = pd.DataFrame({"=name": [*FORMULAS, *harmless, "a\r=1"], "size": -2.5})
    write_table(path := tmp_path / f"a{ending}", frame)
    with path.open(newline="") as file:
        texts, sizes = zip(*csv.reader(file, delimiter=delimiter), strict=True)
    assert list(texts) == ["'=name", *(f"'{each}" for each in FORMULAS), *harmless, "a\n=1"]
    assert set(sizes[1:]) == {"-2.5"}


def test_a_sheet_holds_a_formula_or_a_long_id_as_text(tmp_path):
    write_table(tmp_path / "a.xlsx", pd.DataFrame({"=name": [*FORMULAS, "#N/A", 10**17 + 1]}))
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=name", *FORMULAS, "#N/A", str(10**17 + 1)]
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.mark.parametrize("ending", [".jsonl", ".parquet"])
def test_formats_for_programs_keep_text_and_lists_as_they_are(tmp_path, ending):
    write_table(path := tmp_path / f"a{ending}", pd.DataFrame({"text": ["=1+1"], "list": [np.array([1, 2])]}))
    assert [(text, list(values)) for text, values in PEERS[ending](path).to_numpy()] == [("=1+1", [1, 2])]


def test_single_precision_gains_no_digits(tmp_path):
    write_table(tmp_path / "a.csv", pd.DataFrame({"a": np.float32([0.1, np.nan]), "b": 1}))
    assert (tmp_path / "a.csv").read_text() == "a,b\n0.1,1\n,1\n"


def test_a_file_is_replaced_only_when_asked_and_the_refusal_comes_first(save):
    path, chunks = save("old"), iter([pd.DataFrame({"a": [1]})])
    with pytest.raises(InputError, match=r"a.csv exists.*--overwrite"):
        write_table(path, chunks)
    with pytest.raises(InputError, match=r"no ending of a table.*\.parquet"):
        write_table(path.with_suffix(".txt"), chunks)
    assert path.read_text() == "old"
    write_table(path, chunks, overwrite=True)
    assert path.read_text() == "a\n1\n"


@pytest.mark.parametrize("ending", TABLE_ENDINGS)
@pytest.mark.parametrize(
    ("cause", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), StorageError)]
)
def test_a_failure_halfway_leaves_the_old_file_and_nothing_else(save, tmp_path, ending, cause, raised):
    def chunks():
        yield pd.DataFrame({"a": [1]})
        raise cause

    path = save("old", f"a{ending}")
    with pytest.raises(raised):
        write_table(path, chunks(), overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("name", "chunks", "message"),
    [
        ("a.csv", [{"a": [1]}, {"a": [1], "b": [2]}], "'b' in only some rows"),
        ("a.parquet", [{"a": [1]}, {"a": ["x"]}], "one type for each column"),
        ("a.xlsx", [{"a": ["\x07"]}], "no control characters"),
        ("a.xlsx", [{"a": [1, 2]}, {"a": [3, 4]}], "more than the 3 rows"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, monkeypatch, name, chunks, message):
    monkeypatch.setattr(writing, "_SHEET_ROWS", 3)
    with pytest.raises(InputError, match=message):
        write_table(tmp_path / name, map(pd.DataFrame, chunks))
    assert not list(tmp_path.iterdir())
