"""A table gives the same values however it was saved, or is refused with its line and the key that settles it."""

import csv
import datetime
import decimal
import gzip
import io
import json
import re
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from raykiln import InputError
from raykiln.data import delimited, files, formats, survey
from raykiln.data.reading import read_chunks, read_table
from raykiln.data.settings import TableFormat

CLEAN = "city,rooms,price\nKraków,3,1250.5\nLyon,1,-0.25\nPorto,12,7\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VALUES = {"city": ["Kraków", "Lyon", "Porto"], "rooms": [3, 1, 12], "price": [1250.5, -0.25, 7]}
ROWS = [list(VALUES), *map(list, zip(*VALUES.values(), strict=True))]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def as_parquet(columns):
    parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def as_jsonl(columns):
    return "".join(
        json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in zip(*columns.values(), strict=True)
    )


@pytest.fixture
def small_batches(monkeypatch):
    """So that a few rows cross every boundary that a large file has."""
    monkeypatch.setattr(files, "_CHUNK_BYTES", 37)
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 60)
    monkeypatch.setattr(formats, "BATCH_CELLS", 12)
    monkeypatch.setattr(formats, "_BATCH_CHARACTERS", 150)
    monkeypatch.setattr(survey, "_FIRST_CELLS", 2)


FORMS = {
    "commas.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "tabs.csv": CLEAN.replace(",", "\t"),
    "bars.txt": CLEAN.replace(",", " | "),
    "decimal-commas.csv": EUROPEAN,
    "decimal-commas.tsv": EUROPEAN.replace(";", "\t"),
    "quoted-decimal-commas.csv": re.sub(r"[^;\n]+", r'"\g<0>"', EUROPEAN).replace(";", ","),
    "thousands.csv": CLEAN.replace("1250.5", '"1,250.50"'),
    "european-thousands.csv": EUROPEAN.replace("1250", "1.250"),
    "spaced-thousands.csv": EUROPEAN.replace("1250", "1\u202f250").replace("-", "\u2212"),
    "byte-order-mark.csv": CLEAN.encode("utf-8-sig"),
    "utf-16.tsv": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows.csv": CLEAN.replace("\n", "\r\n") + "\x1a",
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "no-last-newline.csv": CLEAN.strip(),
    "blank-rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title.csv": "Flats\n" + CLEAN,
    "padded-title.csv": "Flats sold;;\n;;\n" + EUROPEAN,
    "title-with-a-comma.csv": "Saved on May 3, 2024\n\n" + CLEAN,
    "comments.csv": "# made by a, b, c, d\n# in 2024\n" + CLEAN,
    "excel-hint.csv": "sep=;\n" + EUROPEAN,
    "spaces-in-names.csv": CLEAN.replace("city,rooms,price", " city ,rooms\u00a0,\u200bprice  "),
    "spaces-in-cells.csv": CLEAN.replace(",", ", ").replace("Lyon", "Lyon "),
    "last-delimiter.csv": CLEAN.replace("\n", ",\n"),
    "last-delimiter-in-rows.csv": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "joined.csv": CLEAN.replace("Lyon", "\ufeffcity,rooms,price\nLyon"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "UPPER.CSV": CLEAN,
    "a.jsonl": as_jsonl(VALUES),
    "gaps.jsonl": ("\n" + as_jsonl(VALUES).replace("\n", "\r\n\r\n").replace('"city', '" city')).encode("utf-8-sig"),
    "a.parquet": as_parquet(VALUES),
    "a.xlsx": workbook(Sheet1=ROWS, Unused=[]),
    "title.xlsx": workbook(Sheet1=[["Flats"], [], *ROWS[:2], [], *ROWS[2:]]),
    "from-b2.xlsx": workbook(Sheet1=[[], *([None, *row] for row in ROWS)]),
    "numbers-as-text.xlsx": workbook(Sheet1=[line.split(";") for line in EUROPEAN.splitlines()]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert read(FORMS[name], name) == VALUES
    assert read(FORMS[name], name, columns=["price", "city"]) == {name: VALUES[name] for name in ("price", "city")}


@pytest.mark.parametrize("title", ["", "Flats\n", "Flats, sold\n\n"])
def test_decimal_commas_in_every_cell_are_not_taken_for_the_delimiter(read, title):
    assert read(f"{title}a;b;c\n1,5;2,5;0,1\n3,5;4,5;0,2\n") == {"a": [1.5, 3.5], "b": [2.5, 4.5], "c": [0.1, 0.2]}
    assert read(f"{title}a;b;c\nx;2,5;y\nz;4,5;w\n") == {"a": ["x", "z"], "b": [2.5, 4.5], "c": ["y", "w"]}
    assert read(f"{title}a;b\nx;0\ny;2\nz;1,5\n") == {"a": ["x", "y", "z"], "b": [0, 2, 1.5]}


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("text\nthe test\nthat\n", ["the test", "that"]),
        ("text\none, two\nsix\n", ["one, two", "six"]),
        ("text\n1,5\n2,25\n", [1.5, 2.25]),
    ],
)
def test_a_table_of_one_column_is_not_cut(read, content, values):
    assert read(content) == {"text": values}


AMBIGUOUS = [
    ("a;b\nx;7\ny;1,250\n", ":3 .*1.250 or 1250.*decimal", {"decimal": ","}, {"a": ["x", "y"], "b": [7, 1.25]}),
    ("a;b\nx;7\ny;1.250\n", ":3 .*1.250 or 1250.*decimal", {"decimal": ","}, {"a": ["x", "y"], "b": [7, 1250]}),
    ('a,b\nx,"1,250"\n', ":2 .*decimal", {"decimal": "."}, {"a": ["x"], "b": [1250]}),
    ("a;b\n0,5;1.250\n", ":2 .*decimal", {"decimal": ","}, {"a": [0.5], "b": [1250]}),
    ("a,b;c\nx,y;z\n", ":1 .*delimiter", {"delimiter": ";"}, {"a,b": ["x,y"], "c": ["z"]}),
    ("1,x\n2,y\n", ":1 .*header", {"header": "none", "names": ["a", "b"]}, {"a": [1, 2], "b": ["x", "y"]}),
    ("2023,2024\n1,2\n", ":1 .*header", {"header": 1}, {"2023": [1], "2024": [2]}),
    ("by,Ann\na,b\n1,2\n3,4\n", ":2 .*header", {"header": 2}, {"a": [1, 3], "b": [2, 4]}),
    ("a,a\n1,2\n", ":1 .*columns 1 and 2.*names", {"header": 1, "names": ["a", "b"]}, {"a": [1], "b": [2]}),
    ("a,b\né,1\n".encode("cp1252"), ":2 .*encoding", {"encoding": "cp1252"}, {"a": ["é"], "b": [1]}),
    ('a\tb\n1\t"Yes."\n', ":2 .*quotes", {"quotes": "text"}, {"a": [1], "b": ['"Yes."']}),
    ("a\n1\n2\nunknown\n", ":4 .*missing", {"missing": "unknown"}, {"a": [1, 2, None]}),
    ("a\n1\n2\n3+\n", ":4 .*categorical", {"categorical": "a"}, {"a": ["1", "2", "3+"]}),
    ("a,b\nx,1\ny,2\nSum,3\n\n", ":4 .*categorical", {"categorical": "a"}, {"a": ["x", "y", "Sum"], "b": [1, 2, 3]}),
]  # fmt: skip


@pytest.mark.parametrize(("content", "message", "keys", "values"), AMBIGUOUS)
def test_an_ambiguous_file_names_its_line_and_the_key_that_settles_it(read, content, message, keys, values):
    with pytest.raises(InputError, match=rf"a\.csv{message}"):
        read(content)
    assert read(content, **keys) == values


def test_a_job_is_told_the_key_as_it_would_write_it(save):
    with pytest.raises(InputError, match=r"^data.train: .*a.csv:2 .*Set data.decimal"):
        read_table(save("a;b\nx;1,250\n"), key="data.train")


FAULTS = [
    ("a.csv", "a,b\n24.5-,1\n25.1-,2\n", ":2 has '24.5-'.*plain numbers"),
    ("a.csv", "a,b\n1,5,2\n2,5,3\n", ":2 has more cells than line 1 above it"),
    ("a.csv", "a;b;c\nx;1,5;y\nx;2,5;y\nx;3,5\n", ":4 has 2 cells where line 1, the header, has 3"),
    ("a.csv", "a,b\n1,2\n3,4,5\n6,7\n8,9\n", ":3 has 3 cells where line 1, the header, has 2"),
    ("a.csv", 'a,b\n"x\ny",2\n3\n4,5\n', ":4 has 1 cell where"),
    ("a.csv", 'a,b\n1,2\n"open,3\n4,5\n', ":3 is not valid CSV"),
    ("a.csv", "a;b\n1,5;2\n2.5;3\n", ":3 has '2.5' .*line 2 has '1,5'"),
    ("a.csv", "a,b\n12%,1\n15%,2\n", ":2 has '12%'.*plain numbers"),
    ("a.csv", "a,b\n1.5,1\n#DIV/0!,2\n", ":3 has '#DIV/0!' in column 'a'"),
    ("a.csv", "a,b\nmm,kg\n1.5,2.5\n", ":2 has 'mm'"),
    ("a.csv", "", " is empty"),
    ("a.csv", "a,b\n1,2\n".encode("utf-16-le"), ":1 has zero bytes"),
    ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], " cannot be read"),
    ("a.jsonl", '{"a": 1}\n\n{"a": \n', ":3 is not valid JSON"),
    ("a.jsonl", '{"a": 1}\n[1]\n', ":2 is not an object"),
    ("a.jsonl", '{"a": 1}\n{"a ": 1}\n', ":2 spells the key 'a' in a second way"),
    ("a.jsonl", '{"a": "x"}\n{"a": "\\ud800"}\n', ":2 has half of a surrogate pair"),
    ("a.jsonl", '{"a": 1.5}\n{"a": "soon"}\n', ":2 has 'soon'"),
    ("a.parquet", CLEAN, " cannot be read"),
    ("a.xlsx", CLEAN, " cannot be read"),
    ("a.xlsx", workbook(S=[["a", "b"], [1, "=A2*2"]]), ":2 has a formula whose result was never computed"),
    ("a.xlsx", workbook(S=[*ROWS, ["Total", 16, None]]), ":5 starts with 'Total'"),
    ("a.xls", CLEAN, " is not a table by its ending.*.xlsx"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[each[2][:30] for each in FAULTS])
def test_a_fault_is_named_with_its_line(read, name, content, message):
    with pytest.raises(InputError, match=name + message):
        read(content, name)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("Price", "but it has 'price'"), ("prize", "Did you mean price"), ("z", "It has city, rooms, price")],
)
def test_a_missing_column_is_named_beside_those_that_are_there(read, name, hint):
    with pytest.raises(InputError, match=f"a.csv:1 has no column '{name}'.*{hint}"):
        read(CLEAN, columns=[name])


def test_a_header_below_other_rows_as_wide_is_pointed_out(read):
    with pytest.raises(InputError, match=r"a.csv:1 has no column 'b'.* Line 3 names it: set header to 3"):
        read("author,Ann\nplace,Lyon\na,b\nx,y\n", columns=["b"])


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["1", "-2", "+3"], "int64", [1, -2, 3]),
        (["9007199254740993", "", "NA"], "Int64", [9007199254740993, None, None]),
        (["1e3", ".5", "-inf", "n/a"], "float64", [1000, 0.5, -np.inf, None]),
        (["TRUE", "false"], "bool", [True, False]),
        (["True", ""], "boolean", [True, None]),
        (["007", "12"], "text", ["007", "12"]),
        (["12345678901234567890", "1"], "text", ["12345678901234567890", "1"]),
        (["NA", "None", "DE"], "text", ["NA", "None", "DE"]),
        (["2024-01-31", "2024-02-01"], "text", ["2024-01-31", "2024-02-01"]),
    ],
)
@pytest.mark.parametrize("repeats", [1, 300])
def test_a_column_has_the_type_that_loses_nothing(save, cells, dtype, values, repeats):
    column = read_table(save("k,a\n" + "".join(f"x,{cell}\n" for cell in cells * repeats)))["a"]
    assert column.astype(object).where(column.notna(), None).tolist() == values * repeats
    assert dtype in ("text", column.dtype)
    column.iloc[0] = column.iloc[1]  # Arrow's memory would refuse this.


def test_types_are_followed_and_a_fault_in_another_column_stops_nothing(read):
    content = "code;size;note;share;count\n1.50;2,5;1;0.5;1\n 2;NA;2;0.25;2\n3;1;oops;1;3\n"
    assert read(content, types={"code": "text", "size": "number"}) == {
        "code": ["1.50", " 2", "3"],
        "size": [2.5, None, 1],
        "note": ["1", "2", "oops"],
        "share": ["0.5", "0.25", "1"],
        "count": [1, 2, 3],
    }
    with pytest.raises(InputError, match=r":4 has 'oops' in column 'note', which is not a number"):
        read(content, types={"note": "number"})


def test_a_number_may_stand_for_an_empty_cell(read):
    columns = {"a": [1.5, -999.0], "b": [-999, 2]}
    forms = {
        "a.csv": "a,b\n1.5,-999\n-999.0,2\n",
        "a.parquet": as_parquet(columns),
        "a.jsonl": as_jsonl(columns),
        "a.xlsx": workbook(S=[["a", "b"], [1.5, -999], [-999, 2]]),
    }
    for name, content in forms.items():
        assert read(content, name, missing=-999) == {"a": [1.5, None], "b": [None, 2]}


def test_formats_with_types_keep_them(read):
    columns = {"id": ["1", "2"], "text": [" a ", ""], "tags": [["x"], []], "flag": [True, None]}
    assert read(as_jsonl(columns), "a.jsonl") == read(as_parquet(columns), "a.parquet") == columns
    others = {
        "cost": [decimal.Decimal("1.10")],
        "day": [datetime.datetime(2024, 1, 31)],
        "kind": pa.array(["a"]).dictionary_encode(),
    }
    assert read(as_parquet(others), "a.parquet") == {"cost": [1.1], "day": ["2024-01-31"], "kind": ["a"]}


def test_a_key_that_some_rows_of_json_lack_is_empty_there(read, small_batches):
    content = '{"a": 1}\n' * 40 + '{"a": 2, "b": true, "c": [1]}\n'
    assert read(content, "a.jsonl") == {"a": [1] * 40 + [2], "b": [None] * 40 + [True], "c": [None] * 40 + [[1]]}
    assert read(content, "a.jsonl", columns=["b"]) == {"b": [None] * 40 + [True]}


def test_a_sheet_gives_dates_and_ids_as_it_shows_them(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["day", "zip"])
    book.active.append([datetime.date(2024, 1, 31), 501])
    book.active["B2"].number_format = "00000"
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").to_dict("list") == {"day": ["2024-01-31"], "zip": ["00501"]}


def test_a_sheet_is_chosen_by_its_columns_or_its_key_and_never_guessed(read):
    book = workbook(Notes=[["Read me"]], Flats=ROWS)
    with pytest.raises(InputError, match="Set sheet to one of Notes, Flats"):
        read(book, "a.xlsx")
    assert read(book, "a.xlsx", sheet="Flats") == read(book, "a.xlsx", sheet=2) == VALUES
    assert read(book, "a.xlsx", columns=VALUES) == VALUES
    with pytest.raises(InputError, match="Set sheet to one of Old, New"):
        read(workbook(Old=ROWS, New=ROWS), "a.xlsx", columns=["city"])


def test_files_of_any_formats_are_joined_by_their_columns_names(save):
    paths = [save(EUROPEAN), save(as_parquet(dict(reversed(VALUES.items()))), "b.parquet"), save(CLEAN, "c.csv")]
    frame = read_table(paths)
    assert frame.to_dict("list") == {name: values * 3 for name, values in VALUES.items()}
    assert list(frame.index[2:4]) == [(str(paths[0]), 4), (str(paths[1]), 1)]
    with pytest.raises(InputError, match=r"d.csv:1 has no column 'price'.*must have the same columns"):
        read_table([paths[0], save("city,rooms\nLyon,1\n", "d.csv")])


WORDS = st.text('abé ,;"\n|=7', max_size=8).map("w{}z".format)
FRACTIONS = st.floats(allow_nan=False, allow_infinity=False)
RECORDS = st.lists(st.tuples(WORDS, st.integers(-(2**62), 2**62), st.none() | FRACTIONS, st.booleans()), max_size=12)


@pytest.mark.parametrize("dialect", [",.", ";.", ";,", "\t.", "\t,", ",,"])
def test_what_the_csv_module_wrote_reads_back_exactly_with_each_rows_line(tmp_path, small_batches, dialect):
    delimiter, mark = dialect

    @settings(max_examples=20)
    @given(
        RECORDS,
        st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        st.sampled_from(["", "Title\n\n"]),
        st.integers(1, 9),
    )
    def check(records, quoting, title, rows):
        records = [('a "first"', 1, 0.5, False), *records]  # Its quotes and its decimal mark leave no doubt.
        text, lines = io.StringIO(), []
        text.write(title)
        writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerow(["text", "count", "size", "flag"])
        for words, count, size, flag in records:
            lines.append(text.getvalue().count("\n") + 1)
            writer.writerow([words, count, "" if size is None else repr(size).replace(".", mark), flag])
            text.write("\n" * (count % 3 == 0))
        (path := tmp_path / "a.csv").write_text(text.getvalue())
        frame = read_table(path)
        assert list(map(tuple, frame.astype(object).where(frame.notna(), None).to_numpy())) == records
        assert list(frame.index.get_level_values(1)) == lines
        chunks = list(read_chunks(path, rows=rows))
        assert [len(chunk) for chunk in chunks[:-1]] == [rows] * (len(chunks) - 1)
        pd.testing.assert_frame_equal(pd.concat(chunks), frame)

    check()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_any_text_is_read_or_refused_and_never_crashes(save, small_batches, name):
    pieces = [
        "a",
        "b",
        "1",
        "0",
        "1,5",
        "2.5",
        "1.250",
        "-",
        "+",
        "e",
        "NA",
        "true",
        " ",
        '"',
        ",",
        ";",
        "\t",
        "\n",
        "\n",
        "# ",
    ]

    @settings(max_examples=150)
    @given(st.sampled_from(["", "a,b\n", "a;b\n", "a\tb\n", "a\n"]), st.lists(st.sampled_from(pieces), max_size=30))
    def check(header, body):
        path = save(header + "".join(body), name)
        try:
            frame = read_table(path)
        except InputError as error:
            assert name in str(error)
        else:
            assert frame.index.is_monotonic_increasing and frame.index.is_unique

    check()


def test_a_late_cell_decides_the_type_of_the_first_chunk(save, small_batches):
    path = save("a,b,c\n" + "1,1,1\n" * 50 + "1.5,007,\n")
    first = next(read_chunks(path, rows=5))
    assert (first["a"].dtype, first["b"].iloc[0], first["c"].dtype) == ("float64", "1", "Int64")
    with pytest.raises(InputError, match=":52 has 'x'"):
        next(read_chunks(save("a,b\n" + "1,1\n" * 50 + "x,1\n"), rows=5))


@pytest.mark.parametrize(("name", "content"), [("a.csv", "a,b\n"), ("a.parquet", as_parquet({"a": [], "b": []}))])
def test_a_table_without_rows_is_one_empty_chunk(save, name, content):
    assert [(list(chunk), len(chunk)) for chunk in read_chunks(save(content, name))] == [(["a", "b"], 0)]


STREAM = """
import sys, tracemalloc, pyarrow
from raykiln.data import delimited, files, formats, reading, writing
files._CHUNK_BYTES = delimited.BLOCK_CHARACTERS = formats._BATCH_CHARACTERS = 1 << 16
tracemalloc.start()
for path in sys.argv[1:]:
    tracemalloc.reset_peak()
    writing.write_table(path + ".parquet", reading.read_chunks(path, rows=300))
    print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


def test_streaming_takes_no_more_memory_for_more_rows(save):
    text = "word " * 200
    forms = {
        ".csv": ("a,b\n", f"1.5,{text}\n"),
        "-quoted.tsv": ("a\tb\n", f'1.5\t"""\n{text}"\n'),
        ".jsonl": ("", f'{{"a": 1.5, "b": "{text}"}}\n'),
    }
    paths = [save(head + row * rows, f"{rows}{end}") for end, (head, row) in forms.items() for rows in (1500, 6000)]
    output = subprocess.run([sys.executable, "-c", STREAM, *paths], capture_output=True, text=True, check=True).stdout
    peaks = np.array(output.split(), int).reshape(-1, 2)
    assert (peaks[:, 1] - peaks[:, 0] < 1_000_000).all()  # The longer files have 4.5 MB more.


@pytest.mark.parametrize("folder", ["tables", "events", "causal", "preferences", "e2e"])
def test_real_tables_read_as_pandas_reads_them(test_data, folder):
    paths = [path for path in (test_data / folder).glob("*.csv") if path.name != "adult-test.csv"]
    assert paths
    for path in paths:
        ours = read_table(path, TableFormat(missing="NA")).reset_index(drop=True)
        theirs = pd.read_csv(path)
        pd.testing.assert_frame_equal(ours.astype(theirs.dtypes), theirs, rtol=1e-12)


def test_the_census_as_published_reads_as_its_clean_copy(test_data):
    clean = read_table(test_data / "tables/adult.csv")
    published = TableFormat(header="none", names=list(clean), missing="?")
    found = read_table(test_data / "tables/adult-test.csv", published)
    pd.testing.assert_frame_equal(found.reset_index(drop=True), clean.reset_index(drop=True), check_dtype=False)
