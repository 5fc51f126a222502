"""The tokens that start and end a document."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from raykiln.kinds.llm.data.conventions import Conventions, as_ids
from raykiln.kinds.llm.data.tokenizer import END_OF_TEXT, vocab_size

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
"""For a tokenizer.json that comes alone, and so does not say which token is the end."""


@dataclass(frozen=True)
class Boundaries:
    end: list[int]
    """The end-of-text token, or a line break where there is none."""
    start: tuple[int, ...] = ()
    """What the tokenizer puts before any text."""
    start_text: str = ""
    end_text: str = ""
    """A chat template spells these out itself, and they must not come twice."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, conventions: Conventions) -> "Boundaries":
        end, start = end_of_text(tokenizer, conventions), start_tokens(tokenizer)
        return cls(
            list(tokenizer.encode("\n", add_special_tokens=False).ids) if end is None else [end],
            start,
            "".join(tokenizer.id_to_token(each) or "" for each in start),
            (tokenizer.id_to_token(end) or "") if end is not None and conventions.chat_template else "",
        )

    def before(self, text: str, previous: str | None = None) -> list[int]:
        """What goes before a document that begins with `text`, after one that ended with `previous`."""
        ended = previous is None or (self.end_text and previous.rstrip().endswith(self.end_text))
        end = [] if ended or list(self.start) == self.end else self.end
        return [*end, *(() if text.startswith(self.start_text) else self.start)]


def start_tokens(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Those that its post-processor puts first."""
    probe = tokenizer.encode(tokenizer.id_to_token(vocab_size(tokenizer) - 1))
    return tuple(probe.ids[: probe.sequence_ids.index(0)]) if 0 in probe.sequence_ids else ()


def end_of_text(tokenizer: Tokenizer, conventions: Conventions) -> int | None:
    named = conventions.special_tokens().get("eos_token")
    candidates = [
        tokenizer.token_to_id(named) if named else None,
        *as_ids(conventions.ids.get("eos_token_id")),
        *conventions.model_ids("eos_token_id"),
        *map(tokenizer.token_to_id, _USUAL_ENDS),
    ]
    return first_known(tokenizer, candidates)


def first_known(tokenizer: Tokenizer, ids: list[int] | list[int | None]) -> int | None:
    """A config.json may keep its family's usual ids, which a smaller vocabulary does not reach."""
    size = vocab_size(tokenizer)
    return next((each for each in ids if each is not None and 0 <= each < size), None)


def stop_tokens(tokenizer: Tokenizer, conventions: Conventions) -> list[int]:
    """Those that end a generated text."""
    return conventions.model_ids("eos_token_id") or as_ids(end_of_text(tokenizer, conventions))
