"""What the report of an `llm.long-context` run says."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from raykiln.sdk import Chart, Report, RunFolder, Table

ANSWERS_FILE, METHOD = "answers.jsonl", "parallelcomp"
_CHARTED_QUESTIONS = 4


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    rows = [json.loads(line) for line in run.artifacts.read(ANSWERS_FILE).splitlines()]
    long = [row for row in rows if row["chunk_scores"]]
    parts: list[Chart | Table] = [_differences(long, list(result["baselines"]))] if len(long) > 1 else []
    parts += [_chunk_scores(long[:_CHARTED_QUESTIONS])] if long else []
    warnings = []
    if cut_off := sum(row[METHOD]["cut_off"] for row in rows):
        warnings.append(f"{cut_off:,} of the {len(rows):,} answers were cut off at answers.tokens.")
    if result["contains_answer"] > 2 * result["exact_match"]:
        warnings.append(
            "Most right answers come with other words around them, which exact_match counts as wrong. "
            "Go by contains_answer, or set prompt.reply to words that the answer alone must follow."
        )
    return Report(
        f"Of {len(rows):,} questions, {len(long):,} are about documents that do not fit the window. The right answer "
        f"is in the kept passages for {result['passage_recall']:.0%} of the questions, and in the reply for "
        f"{result['contains_answer']:.0%}. Its loss is {result['answer_loss']:.3g} nats, against "
        f"{result['baselines']['truncation']['answer_loss']:.3g} with truncation.",
        [*parts, _answers(rows)],
        warnings,
        assumptions=[
            "A few passages hold each answer. Counts and summaries of a whole document are out of reach.",
            "Each question names what it asks about. A vague one gives the chunks' scores nothing to go by.",
        ],
        better={"cache_mib": "min", "answer_seconds": "min"},
        headlines=("answer_loss", "exact_match", "contains_answer", "passage_recall"),
        undrawn=("answer_loss", "exact_match"),
    )


def _differences(rows: Sequence[Mapping[str, Any]], baselines: Sequence[str]) -> Table:
    def compared(name: str) -> dict[str, Any]:
        gaps = [row[METHOD]["answer_loss"] - row[name]["answer_loss"] for row in rows]
        return {
            "baseline": name,
            "difference in answer_loss": statistics.fmean(gaps),
            "standard error": statistics.stdev(gaps) / math.sqrt(len(gaps)),
            "questions that the baseline wins": sum(gap > 0 for gap in gaps),
            "that it loses": sum(gap < 0 for gap in gaps),
        }

    caption = (
        "On the documents that do not fit. Below 0, ParallelComp is better. The error takes questions as independent."
    )
    return Table("Question by question, against each baseline", [compared(name) for name in baselines], caption)


def _chunk_scores(rows: Sequence[Mapping[str, Any]]) -> Chart:
    series = {
        f"{number}. {_short(row['question'], 60)}": list(enumerate(row["chunk_scores"], start=1))
        for number, row in enumerate(rows, start=1)
    }
    caption = "For the first questions. The lowest chunks are kept, and a clear dip means that one chunk stands out."
    return Chart("How well each chunk predicts the question", series, x="chunk", y="nats per token", caption=caption)


def _answers(rows: Sequence[Mapping[str, Any]]) -> Table:
    shown = [
        {
            "question": _short(row["question"]),
            "right answer": _short(" or ".join(row["answers"])),
            "reply": _short(row[METHOD]["prediction"]),
            "loss": row[METHOD]["answer_loss"],
            "answer in the passages": "yes" if row[METHOD]["passage_recall"] else "no",
            "reply with truncation": _short(row["truncation"]["prediction"]),
        }
        for row in sorted(rows, key=lambda row: -row[METHOD]["answer_loss"])
    ]
    return Table(
        "The answers", shown, f"The highest loss first. artifacts/{ANSWERS_FILE} has all, with the baselines' too."
    )


def _short(text: str, most: int = 120) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
