"""ParallelComp and its baselines: choose each question's passages, and answer from them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raykiln.kinds.llm.long_context.metrics import contains, is_exact
from raykiln.kinds.llm.long_context.passages import Bm25, Span, both_ends, cut, lowest, merged
from raykiln.kinds.llm.long_context.prompts import Document, Ids
from raykiln.kinds.llm.long_context.questions import Question
from raykiln.kinds.llm.long_context.worker import Reading, Reply, Scoring, Worker

Map = Callable[..., list[Any]]
"""`sdk.map`, or a loop that takes the same."""


class Choice(NamedTuple):
    """The passages from which one question is answered."""

    spans: tuple[Span, ...]
    apart: bool = False
    """Whether each is read alone and their caches are joined. If not, they make one ordinary prompt."""


@dataclass(frozen=True)
class Answered:
    question: Question
    spans: tuple[Span, ...]
    reply: Reply

    @property
    def passages(self) -> list[str]:
        return [self.question.document.passage(span) for span in self.spans]

    @property
    def characters(self) -> list[tuple[int, int]]:
        return [self.question.document.characters(span) for span in self.spans]

    def scores(self) -> dict[str, float]:
        text, answers = self.reply.text, self.question.answers
        assert self.reply.loss is not None
        return {
            "exact_match": is_exact(text, answers),
            "contains_answer": contains(text, answers),
            "answer_loss": self.reply.loss,
            "passage_recall": any(contains(passage, answers) for passage in self.passages),
        }


def mean_scores(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def score_chunks(questions: Sequence[Question], worker: Worker, each: Map) -> list[list[float]]:
    """For each question its chunks' scores, none if the document fits. A task is a chunk with all its questions."""
    askers: dict[tuple[Document, Span], list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        for span in [] if question.fits else question.chunks:
            askers[question.document, span].append(index)
    tasks = [
        Scoring(document.ids[slice(*span)], [questions[index].query for index in indices])
        for (document, span), indices in askers.items()
    ]
    found: list[dict[Span, float]] = [{} for _ in questions]
    for ((_, span), indices), scores in zip(askers.items(), each(worker.score, tasks, name="score"), strict=True):
        for index, score in zip(indices, scores, strict=True):
            found[index][span] = score
    return [[scores[span] for span in sorted(scores)] for scores in found]


def best_chunks(question: Question, scores: Sequence[float], keep: int, *, evicts: bool = False) -> Choice:
    chunks = question.chunks
    if question.fits:
        return Choice(tuple(chunks))
    return Choice(tuple(chunks[index] for index in lowest(scores, keep)), apart=keep > 1 or evicts)


def truncation(question: Question, gap: int) -> Choice:
    """`gap` tokens stand between the passages of one prompt."""
    return Choice(tuple(question.chunks if question.fits else both_ends(len(question.document), question.room - gap)))


def retrieval(questions: Sequence[Question], gap: int, keep: int) -> list[Choice]:
    """BM25's `keep` best passages, as long as chunks unless those would not fit the window together."""
    choices, askers = {}, defaultdict(list)
    for number, question in enumerate(questions):
        # A window that is too small for so many passages takes fewer.
        count = max(1, min(keep, question.room // (8 + gap)))
        tokens = min(question.chunk_tokens, (question.room - (count - 1) * gap) // count)
        if question.fits:
            choices[number] = Choice(tuple(question.chunks))
        else:
            askers[question.document, tokens, min(question.overlap, tokens // 2), count].append(number)
    for (document, tokens, overlap, count), numbers in askers.items():
        spans = cut(len(document), tokens, overlap)
        index = Bm25([document.passage(span) for span in spans])
        for number in numbers:
            best = lowest([-score for score in index.scores(questions[number].text)], count)
            choices[number] = Choice(tuple(merged([spans[each] for each in best])))
    return [choices[number] for number in range(len(questions))]


def answer(
    questions: Sequence[Question], arms: Mapping[str, Sequence[Choice]], worker: Worker, gap: Ids, each: Map
) -> dict[str, list[Answered]]:
    """By arm, each question's answer. Only passages travel: the worker that answers builds their caches itself."""
    order = {document: index for index, document in enumerate(dict.fromkeys(one.document for one in questions))}
    # Arms that choose alike share one task, and tasks with the same passages follow each other.
    wanted = sorted(
        {(order[questions[index].document], choice, index) for arm in arms.values() for index, choice in enumerate(arm)}
    )
    tasks = [_reading(questions[index], choice, gap) for _, choice, index in wanted]
    replies = dict(zip((key[1:] for key in wanted), each(worker.answer, tasks, name="answer"), strict=True))
    return {
        name: [Answered(questions[index], choice.spans, replies[choice, index]) for index, choice in enumerate(arm)]
        for name, arm in arms.items()
    }


def _reading(question: Question, choice: Choice, gap: Ids) -> Reading:
    pieces = [question.document.ids[slice(*span)] for span in choice.spans]
    if not choice.apart and len(pieces) > 1:
        pieces = [np.concatenate([part for piece in pieces for part in (gap, piece)][1:])]
    return Reading(pieces, question.query, question.targets, choice.apart)
