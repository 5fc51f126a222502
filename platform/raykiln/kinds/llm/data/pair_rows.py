"""A table's rows as ids: what the model reads, and which of those it is scored on."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from raykiln.data.columns import place, require_columns
from raykiln.data.files import DataFile
from raykiln.data.reading import read_chunks
from raykiln.data.settings import TableFormat
from raykiln.errors import InputError
from raykiln.kinds.llm.data.pair_settings import TOOLS_FIELD, PairFormat, columns_of
from raykiln.kinds.llm.hf.chat import Chat, Turn, turns_of
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.hf.tokenizer import unknown_characters

_CHUNK_ROWS = 1024


@dataclass
class Example:
    ids: list[int]
    scored: list[bool]
    """For each id, whether it is an answer's. The first never is."""

    def as_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.ids, np.int64), np.array(self.scored)

    def add(self, ids: list[int], *, scored: bool) -> None:
        self.ids += ids
        self.scored += [scored] * len(ids)


@dataclass(frozen=True)
class Row:
    place: str
    prompt: str
    """What comes before the first answer. Rows that share it are held out together."""
    examples: list[Example]
    """One, unless the chat template rewrites earlier turns. None if the row has no answer."""


def read_rows(
    file: Path, form: PairFormat, table: TableFormat, *, answers: bool = True, rows: int = _CHUNK_ROWS, key: str = ""
) -> Iterator[pandas.DataFrame]:
    """Without `answers` only the prompt is needed, and the other columns are read too."""
    columns = columns_of(DataFile(file, key), form, table, answers=answers)
    types: Any = dict.fromkeys([*columns, *[form.completion_field] * (not answers)], "text")
    return read_chunks(file, table, rows=rows, columns=columns if answers else None, types=types, key=key)


@dataclass(frozen=True)
class Writer:
    """Writes rows as this model reads them."""

    coder: Coder
    form: PairFormat

    def rows(self, frame: pandas.DataFrame) -> Iterator[Row]:
        for index, (prompt, completion, tools) in enumerate(self._cells(frame, answers=True)):
            with _at(where := place(frame, index)):
                yield Row(where, *self._row(prompt, completion, tools))

    def prompts(self, frame: pandas.DataFrame) -> list[list[int]]:
        """The ids from which each row's answer is generated. A conversation's last answer is left out."""
        found = []
        for index, (prompt, _, tools) in enumerate(self._cells(frame, answers=False)):
            with _at(place(frame, index)):
                if isinstance(prompt, str) and self.form.template != "chat":
                    found.append(self._opening(self._around(prompt, "")[0]))
                    continue
                turns = _as_turns(prompt, "user")
                asked = turns[:-1] if turns[-1]["role"] == "assistant" else turns
                found.append(self._encode(self._chat(asked, tools, ask_for_reply=True)))
        return found

    def _cells(self, frame: pandas.DataFrame, *, answers: bool) -> Iterator[tuple[Any, Any, Any]]:
        """The prompt and the completion, each a text or turns, and the tools."""
        if not isinstance(frame, pandas.DataFrame):
            raise InputError("The input is no table. Give a data frame, or the path of a file.")
        form = self.form
        chat = form.chat_column(list(frame.columns), answers=answers)
        names = [chat] if chat else [form.prompt_field, *[form.completion_field] * answers]
        require_columns(frame, names)
        tools = frame[TOOLS_FIELD] if TOOLS_FIELD in frame else [None] * len(frame)
        for index, (first, last, offered) in enumerate(zip(frame[names[0]], frame[names[-1]], tools, strict=True)):
            with _at(place(frame, index)):
                if (prompt := _text_or_turns(first)) is None:
                    raise InputError(f"{names[0]!r} is empty. Write its text there, or remove the row.")
                if chat and isinstance(prompt, str):
                    advice = 'Write it as [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}].'
                    raise InputError(f"{chat!r} is no conversation of texts. {advice}")
                cells = prompt, [] if chat else _text_or_turns(last), _listed(offered)
            yield cells

    def _row(self, prompt: Any, completion: Any, tools: Any) -> tuple[str, list[Example]]:
        if completion is None or (isinstance(completion, str) and not completion.strip()):
            return "", []
        if isinstance(prompt, str) and isinstance(completion, str) and self.form.template != "chat":
            before, answer = self._around(prompt, completion)
            example = Example([], [])
            example.add(self._opening(before), scored=False)
            example.add(self._ended(self._encode(answer)), scored=True)
            return prompt, [example]
        given = _as_turns(prompt, "user")
        turns = given + _as_turns(completion, "assistant")
        answers = [
            index
            for index, turn in enumerate(turns)
            if turn["role"] == "assistant"
            and index >= (len(given) if completion else 1)
            and (turn["content"].strip() or turn.get("tool_calls"))
            and turn.get("weight") != 0
        ]
        if not answers:
            return "", []
        return "\n".join(turn["content"] for turn in turns[: answers[0]]), self._conversation(turns, answers, tools)

    def _around(self, prompt: str, completion: str) -> tuple[str, str]:
        """The template's spaces before the answer go with the answer, as tokenizers join a space to the next word."""
        opening, _, rest = self.form.template.partition("{prompt}")
        between, _, closing = rest.partition("{completion}")
        kept = between.rstrip(" ")
        return opening + prompt + kept, between[len(kept) :] + completion + closing

    def _opening(self, text: str) -> list[int]:
        ids, start = self._encode(text), self.coder.start
        if not (ids := ids if ids[: len(start)] == start else start + ids):
            raise InputError("The prompt is empty. Write its text there, or remove the row.")
        return ids

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self.coder.ends else ids + self.coder.ends[:1]

    def _encode(self, text: str) -> list[int]:
        if unknown := unknown_characters(self.coder.tokenizer, text):
            raise InputError(f"The text holds {unknown!r}, which the model's alphabet does not. Leave that out.")
        return self.coder.encode(text)

    def _chat(self, turns: list[Turn], tools: Any, *, ask_for_reply: bool = False) -> str:
        if not self.coder.has_chat:
            advice = "Take an instruction-tuned model, or give a prompt and a completion as texts."
            raise InputError(f"The row needs a chat template, and the model has none. {advice}")
        chat = Chat(turns, lambda fault: InputError(f"The conversation {fault}"), tools)
        return chat.in_template(self.coder.conventions, ask_for_reply=ask_for_reply)

    @functools.cached_property
    def _end_texts(self) -> list[str]:
        return [text for each in self.coder.ends if (text := self.coder.tokenizer.id_to_token(each))]

    def _conversation(self, turns: list[Turn], answers: list[int], tools: Any) -> list[Example]:
        """Each answer follows the very text that generation would give the model."""
        examples: list[Example] = []
        written: str | None = None
        for index in answers:
            asked, whole = self._chat(turns[:index], tools, ask_for_reply=True), self._chat(turns[: index + 1], tools)
            said = turns[index]["content"].strip()
            said_at = whole.rfind(said) if said else -1
            if not whole.startswith(asked):  # Some templates open a reply with more than they keep of a finished one.
                asked = whole[:said_at] if said_at > 0 else os.path.commonprefix([asked, whole])  # noqa: RUF071
            said_at = whole.find(said, len(asked))
            after = len(asked) if said_at < 0 else said_at + len(said)
            ends = [at + len(text) for text in self._end_texts if (at := whole.find(text, after)) >= 0]
            answer = whole[len(asked) : min(ends)] if ends else whole[len(asked) :].rstrip()
            if written is None or not asked.startswith(written):
                examples.append(Example([], []))
                written = ""
            examples[-1].add(self._encode(asked[len(written) :]), scored=False)
            examples[-1].add(self._ended(self._encode(answer)), scored=True)
            examples[-1].scored[0] = False
            written = asked + answer if ends else None
        return examples


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _listed(cell: Any) -> list[Any] | None:
    """A table's reader gives a list as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return cell if isinstance(cell, list) and cell else None


def _text_or_turns(cell: Any) -> str | list[Turn] | None:
    if (listed := _listed(cell)) and (turns := turns_of(listed)):
        return turns
    if isinstance(cell, str):
        return cell
    return json.dumps(listed) if listed else None if pandas.isna([cell]).all() else str(cell)


def _as_turns(value: str | list[Turn], role: str) -> list[Turn]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value
