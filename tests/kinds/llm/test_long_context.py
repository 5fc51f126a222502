"""`llm.long-context` from a table to its answers."""

import csv
import itertools
import json
import math
import pickle
import shutil

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import raykiln
from raykiln.checks.job import load_document
from raykiln.errors import InputError
from raykiln.kinds.llm.long_context.answering import answer, best_chunks, score_chunks
from raykiln.kinds.llm.long_context.driver import preflight
from raykiln.kinds.llm.long_context.metrics import contains, is_exact
from raykiln.kinds.llm.long_context.passages import Bm25, cut, lowest
from raykiln.kinds.llm.long_context.reader import Reader
from raykiln.kinds.llm.long_context.worker import Worker
from raykiln.kinds.llm.toy import write_tiny_base
from raykiln.sdk import Store

WINDOW, ANSWER_TOKENS = 160, 4
LONG = (
    " ".join(f"Box {number} has {number * 37 % 101} pins." for number in range(30))
    + " The lid is teal. "
    + "No more. " * 12
)
ROWS = [
    {"document": LONG, "question": "What colour is the lid?", "answer": "teal"},
    {"document": LONG, "question": "Pins in box 17?", "answer": ["23", "x"]},
    {"document": "  Box 1 is número 007.", "question": "Box 1?", "answer": "007"},
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long-context")
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    base = write_tiny_base(folder / "base", max_position_embeddings=WINDOW)
    values = {"kind": "llm.long-context", "base": base, "data": {"files": "rows.jsonl"}}
    (file := folder / "job.yaml").write_text(json.dumps(values | {"answers": {"tokens": ANSWER_TOKENS}}))
    return file


@pytest.fixture(scope="module")
def run(job):
    return raykiln.run(job, ["chunks.tokens=64"], local=True, storage=job.parent / "runs").raise_if_failed()


@pytest.fixture(scope="module")
def records(run):
    return [json.loads(line) for line in run.folder.artifacts.read("answers.jsonl").splitlines()]


@pytest.fixture(scope="module")
def model(run):
    return raykiln.load_model(run)


@pytest.fixture(scope="module")
def loss(job):
    """The loss of `ending` after `prompt`, in one pass of `transformers`."""
    network, tokenizer = (each.from_pretrained(job.parent / "base") for each in (AutoModelForCausalLM, AutoTokenizer))

    def of(prompt, ending):
        before, after = (tokenizer(each, add_special_tokens=False).input_ids for each in (prompt, ending))
        with torch.no_grad():
            return network(
                torch.tensor([before + after]), labels=torch.tensor([[-100] * len(before) + after])
            ).loss.item() * len(after)

    return of


def in_chat(document, question):
    return f"<|turn|>user\n{document}\n\nQuestion: {question}<|end|>\n<|turn|>assistant\nThe answer is"


@given(st.integers(1, 3000), st.integers(8, 200), st.floats(0, 0.5))
def test_chunks_are_few_and_nearly_equal_and_hold_every_fact_of_the_overlaps_length(length, most, share):
    spans = cut(length, most, overlap := int(share * most))
    lengths = [stop - start for start, stop in spans]
    assert (spans[0].start, spans[-1].stop) == (0, length)
    assert max(lengths) <= min(most, min(lengths) + 1)
    assert all(one.stop - other.start == overlap for one, other in itertools.pairwise(spans))
    assert len(spans) == 1 or (len(spans) - 1) * (most - overlap) + overlap < length


def test_the_lowest_scores_are_kept_in_order_and_a_tie_goes_to_the_earlier_chunk():
    assert lowest([2.0, 1.0, 3.0, 1.0, 0.5, 1.0], 3) == [1, 3, 4]


def test_bm25_follows_its_formula():
    scores = Bm25(["Red fox, red.", "blue", "狐狸 fox"]).scores("RED 狐?")
    rarity, saturation = math.log(1 + 2.5 / 1.5), 1.2 * (0.25 + 0.75 * 3 / (7 / 3))
    assert scores == pytest.approx([rarity * 2 * 2.2 / (2 + saturation), 0, rarity * 2.2 / (1 + saturation)])


@pytest.mark.parametrize(
    ("reply", "right", "exact", "contained"),
    [
        ("“The Kestrel.”", "kestrel", True, True),
        ("1,500.", "1500", True, True),
        ("It is 48215.", "48215", False, True),
        ("It is Ingrid's.", "Ingrid", False, True),
        ("482150", "48215", False, False),
        ("1.5", "15", False, False),
        ("1.5", "5", False, False),
        ("-3", "3", False, False),
        ("", "A", False, False),
        ("在北京。", "北京", False, True),
    ],
)
def test_answers_are_compared_without_case_articles_or_punctuation(reply, right, exact, contained):
    assert (is_exact(reply, [right]), contains(reply, [right])) == (exact, contained)


def test_a_chunks_score_is_the_questions_loss_per_token_and_the_lowest_are_kept(records, loss):
    spans = cut(len(LONG), 64, 16)
    for row, record in zip(ROWS[:2], records, strict=False):
        prompts = (f"<|turn|>user\n{LONG[start:stop]}\n\nQuestion: " for start, stop in spans)
        expected = [loss(each, row["question"]) / len(row["question"]) for each in prompts]
        assert record["chunk_scores"] == pytest.approx(expected, abs=1e-4)
        ranked = [list(span) for _, span in sorted(zip(expected, spans, strict=True))]
        assert (record["parallelcomp"]["spans"], record["best_chunk"]["spans"]) == (sorted(ranked[:3]), ranked[:1])


def test_scores_and_answers_are_the_same_when_two_workers_share_the_tasks(run, records, tmp_path):
    def on_two_workers(function, items, name):
        workers = [pickle.loads(pickle.dumps(function)) for _ in range(2)]
        return [workers[index % 2](item) for index, item in enumerate(items[::-1])][::-1]

    job = load_document(run.folder.job_document()).job
    data = preflight(job, 2, Store(tmp_path)).data
    worker = Worker(data.base, job.method, data.window, data.head)
    scores = score_chunks(data.rows, worker, on_two_workers)
    choices = [best_chunks(row, own, 3) for row, own in zip(data.rows, scores, strict=True)]
    found = answer(data.rows, {"two": choices}, worker, data.gap, on_two_workers)["two"]
    for record, own, each in zip(records, scores, found, strict=True):
        assert own == pytest.approx(record["chunk_scores"], abs=1e-5)
        assert each.reply.text == record["parallelcomp"]["prediction"]
        assert each.reply.loss == pytest.approx(record["parallelcomp"]["answer_loss"], abs=1e-4)


@pytest.mark.parametrize("name", ["truncation", "best_chunk", "retrieval"])
def test_a_baseline_is_an_ordinary_prompt_and_scores_the_likeliest_answer(records, loss, name):
    document = "\n\n".join(LONG[start:stop] for start, stop in records[1][name]["spans"])
    expected = min(loss(in_chat(document, ROWS[1]["question"]), f" {each}") for each in ROWS[1]["answer"])
    assert records[1][name]["answer_loss"] == pytest.approx(expected, abs=1e-3)


def test_truncation_fills_the_window_and_retrieval_finds_the_fact(records):
    (first, _), (_, last) = spans = records[0]["truncation"]["spans"]
    prompt = in_chat("\n\n".join(LONG[start:stop] for start, stop in spans), ROWS[0]["question"])
    tokens = len(prompt.replace("<|turn|>", "_").replace("<|end|>", "_"))
    assert (first, last, tokens) == (0, len(LONG), WINDOW - ANSWER_TOKENS)
    assert any("lid is" in LONG[start:stop] for start, stop in records[0]["retrieval"]["spans"])


def test_a_short_document_is_read_whole_by_all(run, records, loss):
    row, expected = ROWS[2], loss(in_chat(ROWS[2]["document"], "Box 1?"), " 007")
    for name in ("parallelcomp", *run.result["baselines"]):
        assert records[2][name]["spans"] == [[0, len(row["document"])]]
        assert records[2][name]["answer_loss"] == pytest.approx(expected, abs=1e-3)
    assert run.result["answer_loss"] == pytest.approx(sum(each["parallelcomp"]["answer_loss"] for each in records) / 3)


def test_a_plain_prompt_starts_with_a_token_and_a_documents_special_words_are_text(model, loss):
    row = pd.DataFrame([{"document": "a<|end|>b", "question": "Who?", "answer": "me"}])
    found = raykiln.evaluate(model, row, options=["prompt.chat=false"])["answer_loss"]
    as_one_token = loss("<|endoftext|>a<|end|>b\n\nQuestion: Who?\nAnswer:", " me")
    assert found != pytest.approx(as_one_token, abs=1e-3)
    found = raykiln.evaluate(model, row.assign(document="ab"), options=["prompt.chat=false"])["answer_loss"]
    assert found == pytest.approx(loss("<|endoftext|>ab\n\nQuestion: Who?\nAnswer:", " me"), abs=1e-3)


def test_predict_needs_no_answers_and_gives_the_runs_replies_with_their_passages(model, records):
    for row, record in zip(ROWS, records, strict=True):
        table = pd.DataFrame({"text": [row["document"]], "question": [row["question"]]})
        [found] = raykiln.predict(model, table, document_field="text").to_dict("records")
        assert found["prediction"] == record["parallelcomp"]["prediction"]
        assert json.loads(found["spans"]) == record["parallelcomp"]["spans"]
        assert json.loads(found["passages"]) == [
            row["document"][start:stop] for start, stop in json.loads(found["spans"])
        ]


@pytest.mark.parametrize("letters", [1, 40, 90])
def test_no_position_reaches_the_window_whatever_the_question(model, monkeypatch, letters):
    reached, forward = [], Reader._forward

    def watched(*arguments, **options):
        output, memory = forward(*arguments, **options)
        reached.append(memory.next_position)
        return output, memory

    monkeypatch.setattr(Reader, "_forward", watched)
    row = pd.DataFrame([{"document": LONG[:240], "question": "q" * letters, "answer": "too long for its room"}])
    raykiln.evaluate(model, row, options=["chunks.tokens=110", "eviction.capacity=4"])
    assert WINDOW - 30 < max(reached) < WINDOW


def test_an_export_answers_without_its_run_or_its_folder(run, model, job, tmp_path):
    raykiln.export(run, tmp_path / "export")
    exported = raykiln.load_model(tmp_path / "export")
    shutil.rmtree(tmp_path / "export")
    scores = raykiln.evaluate(exported, job.with_name("rows.jsonl"))
    assert scores == pytest.approx(
        {name: run.result[name] for name in ("exact_match", "answer_loss", "contains_answer")}
    )


def test_a_csv_cell_may_hold_megabytes_under_any_columns_name(job, tmp_path):
    text = 'He said, "go".\n' * 140_000
    with (file := tmp_path / "big.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("id", "text", "question", "answer"), (1, text, "Who?", "he was the one")])
    report = raykiln.check(job, [f"data.files={file}", "data.document_field=text"], deep=True, storage=tmp_path)
    assert report.plan["longest_document_tokens"] == len(text)
    assert "Raise answers.tokens to 15" in report.warnings[0]


@pytest.mark.parametrize(
    ("overrides", "row", "message"),
    [
        (["window=161"], {}, "window: is 161, and the base has 160 positions"),
        (["window=48"], {}, "window: .* leaves too few tokens"),
        (["chunks.tokens=150"], {}, "chunks.tokens: is 150, .* leaves 112"),
        (["chunks.overlap=100"], {}, "chunks.overlap: is 100, over half a chunk"),
        (["eviction.outliers=sink", "eviction.layers=[0, 2]"], {}, r"eviction.layers: .* within \[0, 1\]"),
        (["eviction.threshold=0.2"], {}, "eviction.threshold: does nothing"),
        (["prompt.template='{question} {document}'"], {}, "prompt.template: needs"),
        (["data.answer_field=label"], {}, "data.answer_field: .* no column 'label'"),
        ([], {"question": "q" * 200}, "rows.jsonl:1: The question has 200 tokens"),
        ([], {"document": " "}, "rows.jsonl:1 has an empty cell in column 'document'"),
        ([], {"answer": []}, "rows.jsonl:1: The list of answers has none"),
    ],
)
def test_a_mistake_is_named_before_the_job_starts(job, tmp_path, overrides, row, message):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0] | row))
    with pytest.raises(InputError, match=message):
        raykiln.check(job, [f"data.files={file}", *overrides], deep=True, storage=job.parent / "runs")


@pytest.mark.parametrize(
    ("cell", "answers"),
    [({"text": ["red", "Red"], "answer_start": [1, 9]}, ["red", "Red"]), ([1912, "1912 AD"], ["1912", "1912 AD"])],
)
def test_the_defaults_suit_a_window_of_64_and_answers_as_question_sets_have_them(tmp_path, cell, answers):
    (file := tmp_path / "rows.jsonl").write_text(
        json.dumps({"document": "A box. " * 20, "question": "Box?", "answer": cell})
    )
    base = write_tiny_base(tmp_path / "base", max_position_embeddings=64)
    job = {"kind": "llm.long-context", "base": base, "data": {"files": str(file)}, "prompt": {"chat": False}}
    assert json.loads(raykiln.run(job, local=True).folder.artifacts.read("answers.jsonl"))["answers"] == answers


def test_a_long_chunk_that_is_read_in_slices_gives_the_same_cache(tmp_path, monkeypatch):
    network = AutoModelForCausalLM.from_pretrained(write_tiny_base(tmp_path, "gemma2", sliding_window=8))
    whole = (reader := Reader(network)).encode(range(30))
    monkeypatch.setattr("raykiln.kinds.llm.long_context.reader._SLICE_TOKENS", 7)
    torch.testing.assert_close(vars(reader.encode(range(30))), vars(whole))
