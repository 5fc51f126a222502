"""A table's rows as questions that are ready to be answered."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from raykiln.data.columns import place
from raykiln.errors import InputError
from raykiln.kinds.llm.long_context.passages import Span, cut
from raykiln.kinds.llm.long_context.prompts import Document, Prompter, Query
from raykiln.sdk import labels, row_by_row
from raykiln.spec.values import as_list


@dataclass(frozen=True)
class Question:
    place: str
    text: str
    document: Document
    query: Query
    room: int
    """The tokens of the document that fit the window."""
    chunk_tokens: int
    overlap: int
    answers: tuple[str, ...]
    """Any of them is right. There are none in `predict`."""
    targets: tuple[tuple[int, ...], ...]
    """Their tokens."""

    @property
    def fits(self) -> bool:
        return len(self.document) <= self.room

    @property
    def chunks(self) -> list[Span]:
        return cut(len(self.document), self.room if self.fits else self.chunk_tokens, self.overlap)


def questions_in(
    frame: Any, prompter: Prompter, document: str, question: str, answer: str | None = None
) -> list[Question]:
    """`document`, `question` and `answer` name the columns."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"This model takes a table with the columns {document} and {question}, such as a .jsonl file.")
    documents: dict[str, Document] = {}

    def prepare(position: int, cell: Any, stripped: str, asked: str, right: str) -> Question:
        text = cell if isinstance(cell, str) else stripped  # The passages' places count from the cell's own start.
        if text not in documents:
            documents[text] = prompter.document(text)
        query, answers = prompter.query(asked), _accepted(right)
        tokens = prompter.chunk_tokens(room := prompter.room(query))
        targets = tuple(prompter.answer(asked, each) for each in answers)
        where = place(frame, position)
        return Question(where, asked, documents[text], query, room, tokens, prompter.overlap(tokens), answers, targets)

    stripped, asked = labels(frame, document), labels(frame, question)
    right = labels(frame, answer) if answer else [""] * len(frame)
    return row_by_row(frame, prepare, range(len(frame)), frame[document].tolist(), stripped, asked, right)


def _accepted(cell: str) -> tuple[str, ...]:
    """A list of answers, alone or as `text` in SQuAD's object, or else the cell itself."""
    listed = None
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        listed = json.loads(cell, parse_int=str, parse_float=str) if cell.startswith(("[", "{")) else None
    if listed is None:
        return (cell,) if cell else ()
    listed = listed.get("text") if isinstance(listed, dict) else listed
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in as_list(listed) or ()]
    if not all(isinstance(each, str) for each in texts) or listed is None:
        raise InputError("The answer is JSON, and no list of texts. Give a text, or a list of the right answers.")
    if not (answers := tuple(dict.fromkeys(filter(None, map(str.strip, texts))))):
        raise InputError("The list of answers has none. Fill it in, or remove the row.")
    return answers


def long_answers(questions: Sequence[Question], most: int) -> list[str]:
    """A warning, if the model is not given the room to write out some row's answer."""
    if not (long := [each for each in questions if any(len(target) > most for target in each.targets)]):
        return []
    longest = max(len(target) for each in long for target in each.targets)
    return [
        f"In {len(long):,} of {len(questions):,} rows, first {long[0].place}, an answer has over {most} tokens. It "
        f"cannot be matched, and its loss is of its first {most}. Raise answers.tokens to {longest}."
    ]
