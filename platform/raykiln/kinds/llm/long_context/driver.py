"""The preflight and the run of `llm.long-context`."""

import hashlib
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raykiln import sdk
from raykiln.data.checking import table_files
from raykiln.kinds.llm.base import Base, prepare_base
from raykiln.kinds.llm.long_context import answering
from raykiln.kinds.llm.long_context.architecture import sliding_windows
from raykiln.kinds.llm.long_context.model import write_model
from raykiln.kinds.llm.long_context.prompts import Ids, Prompter
from raykiln.kinds.llm.long_context.questions import Question, long_answers, questions_in
from raykiln.kinds.llm.long_context.report import ANSWERS_FILE, METHOD
from raykiln.kinds.llm.long_context.settings import LongContextJob
from raykiln.kinds.llm.long_context.worker import Worker

_LARGE_WINDOW = 32_768


@dataclass(frozen=True)
class Questions:
    rows: list[Question]
    base: Base
    window: int
    head: tuple[int, ...]
    gap: Ids


def preflight(job: LongContextJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    columns = job.data.used_columns()
    files, types = table_files(job.data)["files"], dict.fromkeys(columns, "text")
    frame = sdk.read_table(files, job.data, columns=columns, types=types, key="data.files")  # type: ignore[arg-type]
    if frame.empty:
        raise sdk.InputError.at("data.files", "has no rows. Give a table with a question in each.")
    base = prepare_base(job, cache)
    prompter = Prompter(config := base.config(), base.coder(), job.method)
    try:
        rows = questions_in(frame, prompter, *columns)
    except sdk.InputError as error:
        raise sdk.InputError.at("data.files", str(error)) from None
    lengths = [len(each) for each in dict.fromkeys(row.document for row in rows)]
    facts = {
        "base": base.location,
        "window": prompter.window,
        "prompt": "in the base's chat template" if prompter.is_chat else "plain text",
        "questions": len(rows),
        "documents": len(lengths),
        "longest_document_tokens": max(lengths),
        "questions_read_whole": sum(row.fits for row in rows),
        "chunks_to_score": len({(row.document, span) for row in rows if not row.fits for span in row.chunks}),
    }
    warnings = (
        *long_answers(rows, prompter.answer_tokens),
        *_warnings(job, rows, prompter.window, sliding_windows(config)),
    )
    parts = {"base": base.digest, "data.files": _digest(rows)}
    data = Questions(rows, base, prompter.window, prompter.head, prompter.gap)
    return sdk.Prepared(sdk.Plan(facts, warnings), "".join(parts.values()), data, parts)


def _warnings(job: LongContextJob, rows: Sequence[Question], window: int, sliding: Sequence[int | None]) -> list[str]:
    found = []
    if all(row.fits for row in rows):
        found.append(
            f"Every document fits the window of {window:,} tokens, so the method and the baselines all read it whole. "
            "To compare them on these documents, set window lower."
        )
    if job.window == "auto" and (longest := min(window, max(len(row.document) for row in rows))) > _LARGE_WINDOW:
        found.append(f"The base reads up to {longest:,} tokens at once. If that is too slow or too large, set window.")
    if job.eviction.is_on and all((each or window) < window for each in sliding):
        found.append(
            f"Every layer of the base has a sliding window of {sliding[0]:,} tokens, so eviction keeps each chunk's "
            f"last tokens and finds no outliers. To evict by attention, set window to {sliding[0]}."
        )
    return found


def _digest(rows: Sequence[Question]) -> str:
    texts = dict.fromkeys(row.document for row in rows)
    digests = {each: hashlib.sha256(each.text.encode()).hexdigest() for each in texts}
    return hashlib.sha256(
        json.dumps([(digests[row.document], row.text, row.answers) for row in rows]).encode()
    ).hexdigest()


@sdk.on_workers
def run(attempt: sdk.Attempt[LongContextJob], journal: sdk.Journal) -> dict[str, Any]:
    job, data, began = attempt.job, attempt.data, time.monotonic()
    rows, keep, worker = data.rows, job.chunks.keep, Worker(data.base, job.method, data.window, data.head)
    scores = answering.score_chunks(rows, worker, sdk.map)
    scoring_seconds, scored = time.monotonic() - began, list(zip(rows, scores, strict=True))
    choices = {
        METHOD: [answering.best_chunks(*each, keep, evicts=job.eviction.is_on) for each in scored],
        "truncation": [answering.truncation(row, len(data.gap)) for row in rows],
        "best_chunk": [answering.best_chunks(*each, 1) for each in scored],
        "retrieval": answering.retrieval(rows, len(data.gap), keep),
    }
    arms = answering.answer(rows, choices, worker, data.gap, sdk.map)

    base = data.base.as_named_in(attempt.folder)
    write_model(sdk.model_folder(attempt.folder), base, job.method, job.data.used_columns())
    records = (_record(scores[index], {name: arm[index] for name, arm in arms.items()}) for index in range(len(rows)))
    attempt.folder.artifacts.write(ANSWERS_FILE, "".join(f"{json.dumps(each)}\n" for each in records).encode())
    figures = {name: _figures(arm) for name, arm in arms.items()}
    result = figures.pop(METHOD)
    journal.log(1, {name: result[name] for name in ("answer_loss", "exact_match")})
    return result | {"questions": len(rows), "scoring_seconds": scoring_seconds, "baselines": figures}


def _figures(arm: Sequence[answering.Answered]) -> dict[str, float]:
    return answering.mean_scores([each.scores() for each in arm]) | {
        "cache_mib": max(each.reply.cache_bytes for each in arm) / 2**20,
        "answer_seconds": statistics.fmean(each.reply.seconds for each in arm),
    }


def _record(chunk_scores: list[float], arms: Mapping[str, answering.Answered]) -> dict[str, Any]:
    question = arms[METHOD].question
    return {
        "row": question.place,
        "question": question.text,
        "answers": question.answers,
        "document_tokens": len(question.document),
        "chunk_scores": chunk_scores,
        **{
            name: {
                "prediction": each.reply.text,
                "cut_off": each.reply.is_cut_off,
                "spans": each.characters,
                **each.scores(),
            }
            for name, each in arms.items()
        },
    }
