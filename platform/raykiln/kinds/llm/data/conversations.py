"""A conversation as ids, through the model's own chat template, with the assistant's replies marked."""

import contextlib
import functools
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.chat import Turn, turns_of
from raykiln.kinds.llm.hf.coder import Coder

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MARK = "\ue000"
"""Stands in for a reply, to show where the template puts it."""


@dataclass
class Example:
    ids: list[int]
    scored: list[bool]
    """For each id, whether it is an answer's. The first never is."""

    def add(self, ids: list[int], *, scored: bool) -> None:
        self.ids += ids
        self.scored += [scored] * len(ids)

    def as_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.ids, np.int64), np.array(self.scored)


def read_turns(value: Any) -> list[Turn] | None:
    """None if the value is not meant as a conversation. One that is, and that a template would misread, is refused."""
    listed = [value] if isinstance(value, dict) else value
    if not (isinstance(listed, list) and any(map(_looks_like_a_turn, listed))):
        return None
    if (turns := turns_of(listed)) is None:
        raise InputError("A turn lacks its role, or has content that is not text. Give each a role and a text.")
    for turn, given in zip(turns, listed, strict=True):
        if turn["role"] not in _ROLES:
            raise InputError(f"A turn has the role {turn['role']!r}. Use system, user, assistant or tool.")
        turn |= {"weight": 0} if given.get("weight") == 0 else {}
        if calls := turn.get("tool_calls"):
            if not (isinstance(calls, list) and all(isinstance(each, dict) for each in calls)):
                raise InputError("A turn's tool_calls are no list of objects. Write them as OpenAI's API does.")
            turn["tool_calls"] = [_with_parsed_arguments(each) for each in calls]
    return turns


def _looks_like_a_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(
        value.keys() >= keys for keys in ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"})
    )


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API holds them as a text of JSON, which a template would write as JSON once more."""
    if isinstance(function := call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(function)}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return call | {"arguments": json.loads(call["arguments"])}
    return call


@dataclass(frozen=True)
class Conversation:
    coder: Coder
    turns: list[Turn]
    tools: list[Any] | None = None

    def asking(self, count: int) -> str:
        """The text from which the model would reply to the first `count` turns."""
        text = self._text(self.turns[:count], ask_for_reply=True)
        if self.turns[0]["role"] == "system" and self.turns[0]["content"].strip() not in text:
            raise InputError("The model's chat template leaves out the system message. Put it into the user's.")
        return text

    def examples(self, replies: list[int]) -> list[Example]:
        """These turns are scored, each after the very text that generation would give the model."""
        examples: list[Example] = []
        written: str | None = None
        for index in replies:
            asked, answer, has_ended = self._exchange(index)
            if written is None or not asked.startswith(written):
                examples.append(Example([], []))
                written = ""
            examples[-1].add(self._ids_after(written, asked[len(written) :]), scored=False)
            examples[-1].add(self._ids_after(asked, answer) + ([] if has_ended else self.coder.ends[:1]), scored=True)
            examples[-1].scored[0] = False
            written = asked + answer if has_ended else None
        return examples

    def _exchange(self, index: int) -> tuple[str, str, bool]:
        """The text before a reply, the reply, and whether that closes with an end token."""
        turn, asked, whole = self.turns[index], self.asking(index), self._text(self.turns[: index + 1])
        start = len(asked)
        if not whole.startswith(asked):
            marked = self._text([*self.turns[:index], {"role": "assistant", "content": _MARK}])
            head = os.path.commonprefix([marked.rpartition(_MARK)[0], whole])  # noqa: RUF071
            start = len(head)
            if whole.startswith(
                self._text(self.turns[:index]).removesuffix(self._end_texts[0] if self._end_texts else "")
            ):
                asked = head  # The template opens a reply with more than it keeps of a finished one.
            elif not asked.endswith(" "):  # It writes the earlier turns otherwise, as Mistral's does the system's.
                start = len(head.rstrip(" "))
        reply, said = whole[start:], turn["content"].strip()
        for call in turn.get("tool_calls", ()):
            if (name := str(call.get("function", call).get("name"))) not in reply:
                raise InputError(f"The model's chat template leaves out the call of {name}. Take a model with tools.")
        after = reply.find(said) + len(said) if said in reply else 0
        ends = [at + len(text) for text in self._end_texts if (at := reply.find(text, after)) >= 0]
        return asked, reply[: min(ends)] if ends else reply.rstrip(), bool(ends)

    def _ids_after(self, before: str, text: str) -> list[int]:
        """The ids of `before` stay as they are. On its own, `text` would get a space from some tokenizers."""
        known, whole = self.coder.encode(before), self.coder.encode(before + text)
        return whole[len(known) :] if whole[: len(known)] == known else self.coder.encode(text)

    def _text(self, turns: list[Turn], *, ask_for_reply: bool = False) -> str:
        if not self.coder.has_chat:
            advice = "Take an instruction-tuned model, or give a prompt and a completion as texts."
            raise InputError(f"The row needs a chat template, and the model has none. {advice}")
        return self.coder.chat(turns, self.tools, ask_for_reply=ask_for_reply)

    @functools.cached_property
    def _end_texts(self) -> list[str]:
        return [text for each in self.coder.ends if (text := self.coder.tokenizer.id_to_token(each))]
