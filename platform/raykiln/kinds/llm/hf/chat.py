"""A conversation as one text."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.conventions import Conventions

Turn = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Chat:
    """A document that is made of turns, each with a `role` and a `content`."""

    turns: list[Turn]
    error: Callable[[str], InputError]
    """Words a fault with the place that it was read from."""
    tools: list[Any] | None = None

    def __iter__(self) -> Iterator[str]:
        """Its text where there is no chat template."""
        for index, turn in enumerate(self.turns):
            calls = json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else ""
            yield "\n" * bool(index) + f"{turn['role']}: {turn['content']}{calls}"

    def in_template(self, conventions: Conventions, *, ask_for_reply: bool = False) -> str:
        """What `apply_chat_template` gives in `transformers`."""
        try:
            text: str = _compiled(
                (self.tools and conventions.template("tool_use")) or conventions.chat_template
            ).render(
                messages=self.turns,
                add_generation_prompt=ask_for_reply,
                tools=self.tools,
                documents=None,
                **conventions.special_tokens(),
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise self.error(f"does not go through the model's chat template ({error}). Correct either.") from None
        return text


def turns_of(value: Any) -> list[Turn] | None:
    """The turns, if the value is a conversation in OpenAI's or ShareGPT's form."""
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return None
    turns = []
    for turn in value:
        given = {key: each for key, each in turn.items() if each is not None}
        if isinstance(given.get("from"), str) and "value" in turn:
            given = {"role": _SHAREGPT_ROLES.get(given["from"], given["from"]), "content": turn["value"]}
        elif "role" not in given or not turn.keys() & {"content", "tool_calls"}:
            return None
        content = given.get("content") or ""
        parts = content if isinstance(content, list) else [content]
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            return None
        turns.append(given | {"content": "".join(texts)})
    return turns


@functools.lru_cache(maxsize=2)
def _compiled(template: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """Templates may put this tag around the assistant's words. It changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # LLaMA 3.2's template writes the day's date. A fixed one keeps a run's tokens the same when it resumes.
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime(2024, 7, 26).strftime}
    return environment.from_string(template)
