"""A table's rows as ids: what the model reads, and which of those it is scored on."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas

from raykiln.data.columns import place, require_columns
from raykiln.data.files import DataFile
from raykiln.data.reading import read_chunks
from raykiln.data.settings import TableFormat
from raykiln.errors import InputError
from raykiln.kinds.llm.data.conversations import Conversation, Example, read_turns
from raykiln.kinds.llm.data.pair_settings import SYSTEM_FIELD, TOOLS_FIELD, PairFormat, columns_of
from raykiln.kinds.llm.data.prompts import read_prompts
from raykiln.kinds.llm.hf.chat import Turn
from raykiln.kinds.llm.hf.coder import Coder

_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Row:
    place: str
    prompt: str
    """What comes before the first answer. Rows that share it are held out together."""
    examples: list[Example]
    """One, unless the chat template rewrites earlier turns. Empty if the row has no answer."""
    is_chat: bool = False


class _Cells(NamedTuple):
    prompt: str | list[Turn]
    completion: str | list[Turn] | None
    """Empty for a row that is one conversation."""
    system: Any
    tools: Any


def read_rows(file: Path, form: PairFormat, table: TableFormat, key: str = "") -> Iterator[pandas.DataFrame]:
    types: Any = dict.fromkeys(columns_of(DataFile(file, key), form, table), "text")
    return read_chunks(file, table, rows=_CHUNK_ROWS, columns=types, types=types, key=key)


def read_new_rows(file: Path, form: PairFormat, rows: int, table: dict[str, Any]) -> Iterator[pandas.DataFrame]:
    """For a trained model. It reads all the columns, and needs only the prompt's. A .txt file has one on each line."""
    if (source := DataFile(file)).suffix == ".txt":
        return read_prompts(file, form.prompt_field, rows, table)
    columns = columns_of(source, form, settings := TableFormat(**table), answers=False)
    types: Any = dict.fromkeys([*columns, form.completion_field], "text")
    return read_chunks(file, settings, rows=rows, types=types)


@dataclass(frozen=True)
class Writer:
    """Writes rows as this model reads them."""

    coder: Coder
    form: PairFormat

    def rows(self, frame: pandas.DataFrame) -> Iterator[Row]:
        for where, cells in self._cells(frame, answers=True):
            with at_row(where):
                row = self._row(where, cells)
            yield row

    def prompts(self, frame: pandas.DataFrame) -> list[list[int]]:
        """The ids from which each row's answer is generated. A conversation's last answer is left out."""
        found = []
        for where, cells in self._cells(frame, answers=False):
            with at_row(where):
                if isinstance(cells.prompt, str) and self.form.template != "chat":
                    found.append(self._opening(self._around(cells.prompt, "")[0]))
                    continue
                turns = _opening_turns(cells)
                asked = Conversation(self.coder, turns, cells.tools).asking(
                    len(turns) - (turns[-1]["role"] == "assistant")
                )
                found.append(self.coder.encode(asked))
        return found

    def _cells(self, frame: pandas.DataFrame, *, answers: bool) -> Iterator[tuple[str, _Cells]]:
        if not isinstance(frame, pandas.DataFrame):
            raise InputError("The input is no table. Give a data frame, or the path of a file.")
        form = self.form
        chat = form.chat_column(list(frame.columns), answers=answers)
        names = [chat] if chat else [form.prompt_field, *[form.completion_field] * answers]
        require_columns(frame, names)
        others = (frame[name] if name in frame else [None] * len(frame) for name in (SYSTEM_FIELD, TOOLS_FIELD))
        for index, values in enumerate(zip(frame[names[0]], frame[names[-1]], *others, strict=True)):
            with at_row(where := place(frame, index)):
                # A struct of Parquet has the keys of all the rows.
                first, last, system, tools = (_parsed(each, ".parquet:" in where.lower()) for each in values)
                if (prompt := _text_or_turns(first, values[0])) is None:
                    raise InputError(f"{names[0]!r} is empty. Write its text there, or remove the row.")
                if chat and isinstance(prompt, str):
                    advice = 'Write it as [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}].'
                    raise InputError(f"{chat!r} is no conversation. {advice}")
                completion = [] if chat else _text_or_turns(last, values[1])
            yield where, _Cells(prompt, completion, system, tools if isinstance(tools, list) and tools else None)

    def _row(self, where: str, cells: _Cells) -> Row:
        prompt, completion = cells.prompt, cells.completion
        if completion is None or (isinstance(completion, str) and not completion.strip()):
            return Row(where, "", [])
        if isinstance(prompt, str) and isinstance(completion, str) and self.form.template != "chat":
            before, after = self._around(prompt, completion)
            example, answer, ends = Example([], []), self.coder.encode(after), self.coder.ends
            example.add(self._opening(before), scored=False)
            example.add(answer if answer and answer[-1] in ends else answer + ends[:1], scored=True)
            return Row(where, prompt, [example])
        given = _opening_turns(cells)
        turns = given + ([{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion)
        replies = [
            index
            for index, turn in enumerate(turns)
            if turn["role"] == "assistant"
            and index >= (len(given) if completion else 1)
            and (turn["content"].strip() or turn.get("tool_calls"))
            and turn.get("weight") != 0
        ]
        asked = "\n".join(turn["content"] for turn in turns[: min(replies, default=0)])
        return Row(where, asked, Conversation(self.coder, turns, cells.tools).examples(replies), is_chat=True)

    def _around(self, prompt: str, completion: str) -> tuple[str, str]:
        """The template's spaces before the answer go with the answer, as tokenizers join a space to the next word."""
        opening, _, rest = self.form.template.partition("{prompt}")
        between, _, closing = rest.partition("{completion}")
        kept = between.rstrip(" ")
        return opening + prompt + kept, between[len(kept) :] + completion + closing

    def _opening(self, text: str) -> list[int]:
        ids, start = self.coder.encode(text), self.coder.start
        if not (ids := ids if ids[: len(start)] == start else start + ids):
            raise InputError("The prompt is empty. Write its text there, or remove the row.")
        return ids


@contextlib.contextmanager
def at_row(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _parsed(cell: Any, drop_nulls: bool) -> Any:
    """The table's reader gives a list or an object as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return _plain(cell, drop_nulls)


def _plain(value: Any, drop_nulls: bool) -> Any:
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, dict):
        return {key: _plain(each, drop_nulls) for key, each in value.items() if not (drop_nulls and each is None)}
    return [_plain(each, drop_nulls) for each in value] if isinstance(value, list) else value


def _text_or_turns(parsed: Any, cell: Any) -> str | list[Turn] | None:
    if turns := read_turns(parsed):
        return turns
    if isinstance(cell, str):
        return cell
    if isinstance(parsed, list | dict):
        return json.dumps(parsed, ensure_ascii=False)
    return None if pandas.isna(cell) else str(cell)


def _opening_turns(cells: _Cells) -> list[Turn]:
    turns = [{"role": "user", "content": cells.prompt}] if isinstance(cells.prompt, str) else cells.prompt
    if isinstance(cells.system, str) and cells.system.strip() and turns[0]["role"] != "system":
        return [{"role": "system", "content": cells.system}, *turns]
    return turns
