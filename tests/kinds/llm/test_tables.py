"""Each row of a table becomes the document that its writer meant, or the file is refused."""

import csv
import json
from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from raykiln import InputError
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.documents import read_documents
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.storage.store import Store

CASES = Path(__file__).parents[2] / "fixtures/cases"
TWO = ["Clay shrinks as it dries.", "Glaze melts into glass."]
CHAT = "user: What is the kiln for?\nassistant: It fires clay."


def read(path, **settings):
    documents = read_documents(Source(path, "data.files"), DataSettings(files=str(path), **settings))
    return ["".join(document) for document in documents]


@pytest.fixture
def read_as(tmp_path):
    def read_as(name, content, **settings):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read(tmp_path / name, **settings)

    return read_as


@pytest.mark.parametrize("name", ["quotes-merge.tsv", "quotes-refused.tsv"])
def test_each_line_of_a_tsv_without_quoting_is_a_row(name):
    assert read(CASES / name) == [line.split("\t")[1] for line in (CASES / name).read_text().splitlines()[1:]]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Whole speech."', "Narration."],
        ['"Wait, there."', 'A 12" shelf.'],
        ['"Never closed', "Next."],
        ['"Open', 'print("")', 'shut."'],
        ['print("")', '"Open', "between", 'shut."'],
        [*["plain"] * 300, '"Open', 'shut."'],
    ],
)
def test_quotes_that_no_csv_writer_would_write_are_text(read_as, texts):
    assert read_as("a.tsv", "id\ttext\n" + "".join(f"{row}\t{text}\n" for row, text in enumerate(texts))) == texts


@settings(max_examples=60)
@given(
    st.sampled_from("\n\t").flatmap(lambda gap: st.lists(st.text(f'ab", {gap}').map("x{}".format), min_size=1)),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.permutations(["id", "text", "label"]),
)
def test_a_tsv_that_pandas_wrote_reads_back(tmp_path_factory, texts, quoting, columns):
    path = tmp_path_factory.getbasetemp() / "pandas.tsv"
    table = pandas.DataFrame({"id": range(len(texts)), "text": texts, "label": "k"})[columns]
    table.to_csv(path, sep="\t", index=False, quoting=quoting)
    assert read(path) == texts


def test_a_quoted_cell_with_indented_lines_is_one_document(read_as):
    assert read_as("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n') == ["def f():\n\treturn 1"]


def test_a_tsv_that_excel_wrote_loses_the_quotes_around_its_commas(read_as):
    found = read_as("a.tsv", 'id\ttext\n1\tone\n2\t"a, b"\n3\t"c, d"\n4\t"e, f"\n')
    assert found == ["one", "a, b", "c, d", "e, f"]


@pytest.mark.parametrize(
    ("content", "as_csv", "as_text"),
    [
        ('id\ttext\n1\t"Yes."\n2\t"No."\n', ["Yes.", "No."], ['"Yes."', '"No."']),
        ('text\n"Open\nshut."\n', ["Open\nshut."], ['"Open', 'shut."']),
    ],
)
def test_a_tsv_that_could_be_either_is_refused_until_it_is_settled(read_as, content, as_csv, as_text):
    with pytest.raises(InputError, match=r"a.tsv:2 has quotes that may be.*data.quotes"):
        read_as("a.tsv", content)
    assert [read_as("a.tsv", content, quotes=quotes) for quotes in ("csv", "text")] == [as_csv, as_text]


def test_a_data_row_that_holds_the_fields_name_is_no_header():
    with pytest.raises(InputError, match=r"csv:1 has no field 'text'.*id, type, content"):
        read(CASES / "text-no-such-column.csv")


@pytest.mark.parametrize(
    "content",
    [
        ",kind\n0,text\n1,video\n",
        "kind\nimage\ntext\nvideo\n",
        "id,kind\n\n1,text\n\n2,video\n",
        "id,body\n1,a;text;b\n2,c;d;e\n",
        "id,kind,body\n1,text,one, two\n2,video,three\n",
        "Report\nid;kind\n1;Text\n2;video\n",
    ],
)
def test_nor_is_it_in_other_tables(read_as, content):
    with pytest.raises(InputError, match="has no field 'text'"):
        read_as("a.csv", content)


@pytest.mark.parametrize("title", ["Report\n", "Report,\n,\n", "# made by a, b, c\n", "\n\n"])
def test_a_title_may_stand_above_the_header(read_as, title):
    assert read_as("a.csv", f"{title}id,text\n1,one\n") == ["one"]


def test_a_title_may_hold_a_comma(read_as):
    assert read_as("a.csv", "Saved on May 3, 2024\nid,text,label\n1,one,a\n") == ["one"]


def test_a_delimiter_settles_a_table_of_one_column(read_as):
    with pytest.raises(InputError, match=r"a.csv:2 has 2 fields where the header has 1.*data.delimiter"):
        read_as("a.csv", "text\none, two\n")
    assert read_as("a.csv", "text\none, two\n", delimiter=";") == ["one, two"]


def test_an_exact_name_wins_and_a_repeated_one_is_refused(read_as):
    assert read_as("a.csv", "Text,text\nno,yes\n") == ["yes"]
    for header in ("text,text", "Text,TEXT"):
        with pytest.raises(InputError, match=r"has both .*column 1.*column 2"):
            read_as("a.csv", f"{header}\none,two\n")


def test_json_whose_text_is_not_at_the_top_of_a_row():
    assert read(CASES / "wrapped.json") == read(CASES / "nested.jsonl", text_field="page.text") == TWO
    assert read(CASES / "chat.jsonl", text_field="messages") == [CHAT]
    with pytest.raises(InputError, match=r"Did you mean page.text\?"):
        read(CASES / "nested.jsonl")


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ({"data": [{"text": text} for text in TWO]}, "text"),
        ({"rows": [{"row": {"text": text}} for text in TWO]}, "row.text"),
        ({"data": [{"paragraphs": [{"context": text} for text in TWO]}]}, "data.paragraphs.context"),
        (pandas.DataFrame({"id": [1, 2], "text": TWO}).to_json(), "text"),
        (pandas.DataFrame({"text": TWO}, index=["a", "b"]).to_json(orient="index"), "text"),
        ([{"a.b": text, "a": {"b": "no"}} for text in TWO], "a.b"),
        ("".join(json.dumps({"text": text}, indent=2) + "\n" for text in TWO), "text"),
    ],
)
def test_other_shapes_of_json(read_as, content, field):
    assert read_as("a.json", content, text_field=field) == TWO


def test_two_lists_of_rows_are_not_guessed_between(read_as):
    with pytest.raises(InputError, match=r"one of train.text, test.text"):
        read_as("a.json", {"train": [{"text": "a"}], "test": [{"text": "b"}]})


def test_other_shapes_of_chat(read_as):
    sharegpt = [{"from": "human", "value": "What is the kiln for?"}, {"from": "gpt", "value": "It fires clay."}]
    parts = [
        {"role": role, "content": [{"type": "text", "text": turn["value"]}]}
        for role, turn in zip(("user", "assistant"), sharegpt, strict=True)
    ]
    assert read_as("a.json", [{"text": sharegpt}, {"text": parts}]) == [CHAT, CHAT]


def test_parquet_has_dotted_fields_and_chats_too(tmp_path):
    row = json.loads((CASES / "chat.jsonl").read_text()) | {"page": {"text": TWO[0]}}
    pandas.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    for field, text in {"page.text": TWO[0], "messages": CHAT}.items():
        data = DataSettings(files=str(tmp_path / "a.parquet"), text_field=field, tokenizer="bytes")
        corpus = prepare_corpus(data, Store(tmp_path / "cache"))
        assert bytes(corpus.tokens("train")) + bytes(corpus.tokens("val")) == text.encode()


def test_the_type_of_another_parquet_column_does_not_matter(tmp_path):
    labels = pyarrow.array([[("year", 1851)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    parquet.write_table(pyarrow.table({"labels": labels, "text": [TWO[0]]}), tmp_path / "a.parquet")
    corpus = prepare_corpus(DataSettings(files=str(tmp_path / "a.parquet"), tokenizer="bytes"), Store(tmp_path / "c"))
    assert bytes(corpus.tokens("train")) + bytes(corpus.tokens("val")) == TWO[0].encode()


def test_chats_that_datasets_saved_as_json_in_parquet_are_chats(tmp_path):
    row, features = json.loads((CASES / "chat.jsonl").read_text()), {"messages": datasets.Json()}
    datasets.Dataset.from_list([row], datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    data = DataSettings(files=str(tmp_path / "a.parquet"), text_field="messages", tokenizer="bytes")
    corpus = prepare_corpus(data, Store(tmp_path / "cache"))
    assert bytes(corpus.tokens("train")) + bytes(corpus.tokens("val")) == CHAT.encode()
