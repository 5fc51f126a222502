"""Text to ids and back, by a model's own tokenizer, start and end tokens, and chat template."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.chat import Chat, Turn
from raykiln.kinds.llm.hf.conventions import Conventions, as_ids
from raykiln.kinds.llm.hf.tokenizer import end_of_text, read_tokenizer, start_tokens, unknown_characters, vocab_size
from raykiln.storage.store import Store


@dataclass(frozen=True)
class Coder:
    tokenizer: Tokenizer
    conventions: Conventions

    @classmethod
    def read(cls, folder: Store, name: object) -> "Coder":
        conventions = Conventions.read(folder)
        if (tokenizer := read_tokenizer(folder, conventions)) is None:
            raise InputError(f"{name} has no tokenizer, so it cannot read text. Save its tokenizer beside it.")
        return cls(tokenizer, conventions)

    @functools.cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before any text. Many put nothing."""
        return list(start_tokens(self.tokenizer))

    @functools.cached_property
    def ends(self) -> list[int]:
        """The ids at which generation stops. The first ends a plain text. A few tokenizers have none."""
        found = [*as_ids(end_of_text(self.tokenizer, self.conventions)), *self.conventions.model_ids("eos_token_id")]
        return [each for each in dict.fromkeys(found) if 0 <= each < self.vocab]

    @functools.cached_property
    def vocab(self) -> int:
        """A model's own may be padded beyond this."""
        return vocab_size(self.tokenizer)

    @property
    def has_chat(self) -> bool:
        return bool(self.conventions.chat_template)

    @functools.cached_property
    def digest(self) -> str:
        """Of what each id means."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        """With no start or end token added."""
        self.require_alphabet(text)
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def require_alphabet(self, text: str) -> None:
        if unknown := unknown_characters(self.tokenizer, text):
            raise InputError(f"The text holds {unknown!r}, which the model's alphabet does not. Leave that out.")

    def require_known(self, token: int, size: int) -> None:
        """Of a model with `size` ids. Tokens are sometimes added to a tokenizer and not to its model."""
        if token >= size:
            found = f"{self.tokenizer.id_to_token(token)!r}, of id {token:,}"
            raise InputError(f"The text holds {found}, and the model has {size:,} ids. Leave it out.")

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
        return str(self.tokenizer.decode([int(each) for each in ids]))

    def chat(self, turns: list[Turn], tools: list[Any] | None = None, *, ask_for_reply: bool = False) -> str:
        """The text holds its own start token, if the model has one."""
        chat = Chat(turns, lambda fault: InputError(f"The conversation {fault}"), tools)
        return chat.in_template(self.conventions, ask_for_reply=ask_for_reply)
