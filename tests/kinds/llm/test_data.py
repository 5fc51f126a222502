import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import raykiln
from raykiln import InputError
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.pieces import cut_into_pieces
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.windows import Windows, spread_windows
from raykiln.storage.store import Store
from support.text import make_prose

TEXT = make_prose(2000)
DOCUMENTS = [make_prose(3, seed).strip() for seed in range(40)] + ["NA", "007", 'He said, "no";\tnull', "The end."]


@pytest.fixture
def prepare(tmp_path):
    def prepare(files, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings = {"files": [str(tmp_path / name) for name in files], "tokenizer": "bytes", **settings}
        return prepare_corpus(DataSettings(**settings), Store(tmp_path / "cache"))

    return prepare


def texts(corpus):
    decode = corpus.tokenizer().decode
    return [decode(corpus.tokens(part).tolist(), skip_special_tokens=False) for part in ("train", "val")]


def as_jsonl(documents):
    rows = ({"id": index if index % 2 else {"odd": "shape"}, "text": text} for index, text in enumerate(documents))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(documents, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "text"), *enumerate(documents)])
    return buffer.getvalue()


def as_parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def as_zip(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name.replace("_", "."), content)
    return buffer.getvalue()


def as_zst(content):
    return pa.compress(content, "zstd", asbytes=True)


def as_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("tokenizer", ["bytes", "chars", "bpe:300"])
def test_validation_is_exactly_the_end_of_the_text(prepare, tokenizer):
    corpus, cut = prepare({"a.txt": TEXT}, tokenizer=tokenizer, val_fraction=0.1), int(len(TEXT) * 0.9)
    assert texts(corpus) == [TEXT[:cut], TEXT[cut:]]
    assert corpus.val_bytes == len(TEXT[cut:].encode())
    assert corpus.vocab == {"bytes": 256, "chars": len(set(TEXT)), "bpe:300": 300}[tokenizer]


def test_the_cut_is_placed_before_copies_are_left_out(prepare):
    corpus = prepare({"a.jsonl": as_jsonl(["copy", "first", "second", "copy"])}, val_fraction=0.2)
    assert texts(corpus) == ["first\nsecond", "copy"]
    assert corpus.notes == ["Left out 1 copies of documents that are in the validation text."]


def test_byte_tokens_are_the_bytes(prepare):
    text = "".join(map(chr, range(14, 3000)))
    corpus = prepare({"a.txt": text})
    assert bytes(corpus.tokens("train")) + bytes(corpus.tokens("val")) == text.encode()


def test_cutting_a_long_file_into_pieces_changes_no_token(prepare):
    corpus = prepare({"a.txt": TEXT.replace(".\n", ".\n\n  ")}, tokenizer="bpe:400")
    assert corpus.tokens("train").tolist() == corpus.tokenizer().encode(texts(corpus)[0]).ids


@given(st.integers(100, 100_000))
def test_pieces_do_not_depend_on_how_the_file_was_read(size):
    text = TEXT + "x" * 70_000
    pieces = list(cut_into_pieces(text[start : start + size] for start in range(0, len(text), size)))
    assert pieces == list(cut_into_pieces([text]))
    assert "".join(pieces) == text


def test_the_tokenizer_never_sees_validation_text(prepare):
    corpus = prepare({"a.txt": TEXT + " zqzq" * 500}, tokenizer="bpe:400")
    assert not any("zq" in token for token in corpus.tokenizer().get_vocab())


TEXT_FORMS = {
    "bom.txt": TEXT.encode("utf-8-sig"),
    "crlf.txt": TEXT.replace("\n", "\r\n"),
    "cr.txt": TEXT.replace("\n", "\r"),
    "notepad.TXT": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian.txt": f"\ufeff{TEXT}".encode("utf-16-be"),
    "mes données [v1]/été 2.md": TEXT,
    "a.txt.gz": gzip.compress(TEXT.encode("utf-16")),
    "a.txt.bz2": bz2.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a.txt.zst": as_zst(TEXT[:999].encode()) + as_zst(TEXT[999:].encode()),
    "A.TXT.ZSTD": as_zst(TEXT.encode()),
    "a.zip": as_zip(a_txt=TEXT),
}
TABLE_FORMS = {
    "a.jsonl": as_jsonl(DOCUMENTS),
    "gaps.jsonl": "\n" + as_jsonl([None, *DOCUMENTS, ""]).replace("}\n", "}\r\n\r\n"),
    "wide.jsonl.gz": gzip.compress(as_jsonl(DOCUMENTS).encode("utf-16")),
    "array.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=1),
    "a.csv": as_csv(DOCUMENTS),
    "excel.csv": ("sep=;\r\n" + as_csv(DOCUMENTS, ";").replace("text", "Text ", 1) + ";\r\n").encode("utf-8-sig"),
    "a.tsv": as_csv(DOCUMENTS, "\t").encode("utf-16"),
    "odd [name]*.parquet": as_parquet(text=DOCUMENTS),
    "a.parquet.gz": gzip.compress(as_parquet(text=DOCUMENTS)),
    "parquet.zip": as_zip(a_parquet=as_parquet(text=DOCUMENTS)),
    "a.parquet.zst": as_zst(as_parquet(text=DOCUMENTS)),
    "rows.zip": as_zip(rows_csv=as_csv(DOCUMENTS)),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_text_reads_the_same_however_it_was_saved(prepare, name):
    assert "".join(texts(prepare({name: TEXT_FORMS[name]}))) == TEXT


@pytest.mark.parametrize("name", TABLE_FORMS)
def test_every_table_format_gives_its_rows_as_documents(prepare, name):
    assert "".join(texts(prepare({name: TABLE_FORMS[name]}, tokenizer="bpe:300"))) == "<|endoftext|>".join(DOCUMENTS)


@pytest.mark.parametrize(("encoding", "extra"), [("cp1252", "€"), ("latin-1", "\x80"), ("utf-16-be", "窯")])
def test_another_encoding_is_read_when_it_is_named(prepare, encoding, extra):
    assert "".join(texts(prepare({"a.txt": (TEXT + extra).encode(encoding)}, encoding=encoding))) == TEXT + extra


def test_a_byte_order_mark_wins_over_the_named_encoding(prepare):
    assert "".join(texts(prepare({"a.txt": TEXT.encode("utf-8-sig")}, encoding="cp1252"))) == TEXT


def test_a_delimiter_is_part_of_the_cache_key_only_when_it_is_given(prepare):
    table = "text\n" + "".join(f"row {number}\n" for number in range(50))
    usual, given = (prepare({"a.csv": table}, tokenizer="chars", delimiter=each) for each in ("auto", ";"))
    assert usual.store.root.name == "b89b1262e9389dea0fcefbac23e95317"  # Stored caches hold it under this key.
    assert given.store.root.name != usual.store.root.name
    assert given.fingerprint == usual.fingerprint


def test_a_document_that_repeats_is_on_one_side_only(prepare):
    train, val = texts(prepare({"a.jsonl": as_jsonl(DOCUMENTS[:40] + DOCUMENTS[:3])}, val_fraction=0.1))
    assert all(text in val and text not in train for text in DOCUMENTS[:3])
    assert all(text in train for text in DOCUMENTS[3:38])


@pytest.mark.parametrize("fraction", [0.05, 0.7])
def test_a_copy_of_the_file_that_is_cut_is_left_out(prepare, fraction):
    assert "".join(texts(prepare({"a.txt": TEXT, "copy.txt": TEXT}, val_fraction=fraction))) == TEXT


def test_validation_files_are_kept_out_of_a_pattern_that_matches_them(prepare, tmp_path):
    given = {"a.txt": TEXT, "b.txt": "Held out.", "c.txt": "Held out."}
    for name, text in given.items():
        (tmp_path / name).write_text(text)
    data = DataSettings(files=str(tmp_path / "*.txt"), val_files=str(tmp_path / "b.txt"), tokenizer="chars")
    assert texts(prepare_corpus(data, Store(tmp_path / "cache"))) == [TEXT, "Held out."]


def test_the_cache_is_keyed_by_content_and_tokenizer(prepare):
    first = prepare({"a.txt": TEXT})
    made_at = first.store.path("train.bin").stat().st_mtime_ns
    assert prepare({"moved.txt": TEXT}).store.path("train.bin").stat().st_mtime_ns == made_at
    others = [prepare({"a.txt": TEXT.replace("fox", "cat")}), prepare({"a.txt": TEXT}, tokenizer="chars")]
    others.append(prepare({"a.txt": TEXT}, val_fraction=0.2))
    assert len({corpus.fingerprint for corpus in [first, *others]}) == 4


def test_ids_above_65535_survive(prepare, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    corpus = prepare({"a.txt": "w69999 w65536 " * 100}, tokenizer=str(tmp_path))
    assert corpus.tokens("train")[:100].tolist() == [69_999, 65_536] * 50


IDS = np.arange(1000) * 37 % 900 + 5
HEADER = np.pad([20240520, 1, 1000], (0, 253)).astype("int32").tobytes()


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"a.bin": IDS.astype("uint16").tobytes()}, {}),
        ({"a.bin": IDS.astype("int64").tobytes()}, {"token_dtype": "int64"}),
        ({"a.bin": IDS.astype("uint32").tobytes()}, {"vocab_size": 100_000}),
        ({"a.bin": HEADER + IDS.astype("uint16").tobytes()}, {}),
        ({"a.npy": as_npy(IDS[:980].reshape(10, -1)), "b.npy": as_npy(IDS[980:].astype(">i4"))}, {}),
        ({"a.npy": as_npy(IDS), "copy.npy": as_npy(IDS)}, {}),
    ],
    ids=["uint16", "int64", "uint32", "header", "npy", "copy"],
)
def test_token_files_made_elsewhere_are_read(prepare, files, settings):
    corpus = prepare(files, tokenizer="auto", **settings)
    assert (corpus.tokens("train").tolist(), corpus.tokens("val").tolist()) == (IDS[:950].tolist(), IDS[950:].tolist())
    assert corpus.vocab == settings.get("vocab_size", 905)


BAD_DATA = [
    ("a.txt", b"plain\n" * 9 + "café".encode("cp1252") + b" x" * 99, {}, r"a.txt:10 is not UTF-8.*data.encoding"),
    ("a.txt", b"\x89PNG\0\0\0", {"encoding": "latin-1"}, "zero bytes"),
    ("a.txt", ("word " * 99).encode("utf-32"), {}, "a.txt:1 .*Save UTF-32 as UTF-8"),
    ("a.txt", ("\ufeff" + "word " * 99).encode("utf-32-be"), {}, "a.txt:1 is not UTF-8.*save it as UTF-8"),
    ("a.txt", ("word " * 99).encode("utf-16-le"), {}, "set data.encoding to utf-16-le"),
    ("a.txt", "too short", {}, r"8 bytes, shorter than one window.*lower model.context"),
    ("a.txt", "", {}, "shorter than one window"),
    ("a.txt", "word " * 100, {"tokenizer": "bpe:300"}, r"\d+ tokens, shorter than one window"),
    ("a.txt", TEXT, {"val_fraction": 1e-9}, r"data.val_fraction: leaves 1 validation"),
    ("a.txt", TEXT, {"tokenizer": "gone.json"}, "gone.json is not a file"),
    ("a.txt", TEXT, {"vocab_size": 5}, "only to token files"),
    ("a.txt.gz", gzip.compress(TEXT.encode())[:-99], {}, "a.txt.gz cannot be read"),
    ("a.txt.zst", b"not compressed", {}, "a.txt.zst cannot be read"),
    ("a.txt.zst", as_zst(TEXT.encode() * 9)[:-9], {}, "a.txt.zst cannot be read"),
    ("a.zip", as_zip(a_txt="", b_txt=""), {}, "holds 2 files"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b\n', {}, "a.jsonl:2 is not valid JSON"),
    ("a.jsonl", '{"texts": "a"}\n', {}, r"a.jsonl:1 has no field 'text'.*data.text_field.*texts"),
    ("a.jsonl", '{"text": [1, 2]}\n', {}, "not text"),
    ("a.jsonl", '{"text": "\\ud800"}\n', {}, "surrogate"),
    ("a.csv", "id;body\n1;a\n", {}, "no field 'text'.*id, body"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', {}, "a.csv:4 has 3 fields where the header has 2"),
    ("a.csv", 'id,text\n1,"never closed\n', {}, "a.csv:2 is not valid CSV"),
    ("a.parquet", as_parquet(body=["a"]), {}, "no field 'text'.*body"),
    ("a.parquet", as_parquet(text=[""]), {}, "there is no text"),
    ("a.parquet", TEXT, {}, "a.parquet cannot be read.*not a parquet file"),
    ("a.parquet.gz", gzip.compress(TEXT.encode()), {}, "a.parquet.gz cannot be read"),
    ("a.bin", IDS.astype("uint16").tobytes(), {"vocab_size": 100}, "the id 904, outside a vocabulary of 100"),
    ("a.bin", IDS.astype("uint32").tobytes(), {}, "wider than uint16.*data.token_dtype"),
    ("a.bin", b"x" * 999, {}, "no whole number of uint16"),
    ("a.bin", b"xy" * 999, {"tokenizer": "chars"}, "learned from text"),
    ("a.npy", as_npy(IDS / 2), {}, "does not hold integers"),
    ("a.npy", as_npy(np.array([{}] * 999)), {}, "not a NumPy array of integers"),
]


@pytest.mark.parametrize(("name", "content", "settings", "message"), BAD_DATA, ids=[case[3][:30] for case in BAD_DATA])
def test_bad_data_is_named_with_its_fix(tmp_path, name, content, settings, message):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message):
        raykiln.check({"kind": "llm.pretrain", "data": {"files": tmp_path / name, **settings}}, deep=True)
    assert not list(tmp_path.glob("home/cache/tokens/.*partial"))


def test_windows_tile_the_corpus_once_per_epoch():
    windows = Windows(np.arange(103), context=10, seed=0)
    assert sorted(windows.take(10, 10).tolist()) == [list(range(start, start + 11)) for start in range(0, 100, 10)]
    assert np.array_equal(windows.take(3, 12), np.concatenate([windows.take(3, 5), windows.take(8, 7)]))


def test_validation_windows_cover_the_text_or_spread_over_it():
    assert spread_windows(36, context=10, most_tokens=1000) == [0, 10, 20, 30]
    assert spread_windows(1001, context=10, most_tokens=40) == [0, 250, 500, 750]


def test_real_text_by_characters_has_nanogpts_split(test_data, tmp_path):
    data = DataSettings(files=str(test_data / "text/tinyshakespeare.txt"), tokenizer="chars", val_fraction=0.1)
    corpus = prepare_corpus(data, Store(tmp_path))
    assert (corpus.vocab, corpus.train_tokens, corpus.val_tokens) == (65, 1_003_854, 111_540)
