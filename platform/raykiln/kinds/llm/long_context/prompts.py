"""Documents and questions as tokens, and the sums that keep each prompt within the window."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.long_context.architecture import require_joinable, sliding_windows, usable_positions
from raykiln.kinds.llm.long_context.passages import Span
from raykiln.kinds.llm.long_context.settings import DOCUMENT, QUESTION, Method

Ids = NDArray[np.int32]

_FEWEST_TOKENS, _SENTENCE_TOKENS = 8, 32
_BLOCK_CHARACTERS = 1 << 14
_WORD_BREAK = re.compile(r"(?<=\S) (?=\S)")
_REPLY_END = "{answer}"


@dataclass(frozen=True, eq=False)
class Document:
    text: str = field(repr=False)
    ids: Ids
    starts: NDArray[np.int64]
    """The index in `text` of each token's first character, and last the text's length."""

    def __len__(self) -> int:
        return len(self.ids)

    def characters(self, span: Span) -> tuple[int, int]:
        return int(self.starts[span.start]), int(self.starts[span.stop])

    def passage(self, span: Span) -> str:
        return self.text[slice(*self.characters(span))]


@dataclass(frozen=True)
class Query:
    """All of a prompt that follows the document."""

    tokens: tuple[int, ...]
    question: Span
    """Only these tokens score a chunk. How likely the template's are depends on where the chunk was cut."""


class Prompter:
    """A prompt is `head`, some of the document, and a query. Room for the answer stays free after it."""

    def __init__(self, config: Any, coder: Coder, method: Method) -> None:
        self._coder, self._method = coder, method
        require_joinable(config)
        self.window = _window(method, usable_positions(config))
        self.answer_tokens, self._size = method.answers.tokens_within(self.window), config.vocab_size
        if method.eviction.layers != "all" and method.eviction.layers[1] >= (layers := len(sliding_windows(config))):
            raise InputError.at(
                "eviction.layers", f"goes past the base's {layers} layers. Stay within [0, {layers - 1}]."
            )
        self.is_chat = self._coder.has_chat if method.prompt.chat == "auto" else method.prompt.chat
        # After "Answer:" a chat model writes a sentence, and after "The answer is" a plain one wanders off.
        usual = "The answer is" if self.is_chat else "Answer:"
        self._reply = usual if method.prompt.reply == "auto" else method.prompt.reply
        before, _, rest = self._frame().partition(DOCUMENT)
        self._between, _, self._after = rest.partition(QUESTION)
        # A first token draws attention whatever it is. With one that all chunks share, the joined cache has just one.
        head = [*(() if self.is_chat else self._coder.start), *self._coder.encode(before)]
        self.head = tuple(head or self._coder.ends[:1] or self._coder.encode("\n"))
        self.gap = np.array(self._coder.encode("\n\n"), np.int32)
        # A document that mentions <|im_end|> must not end the user's turn.
        self._plain = Tokenizer.from_str(self._coder.tokenizer.to_str())
        self._plain.encode_special_tokens = True
        self._require_room()

    def _frame(self) -> str:
        prompt = self._method.prompt
        if not self.is_chat:
            return f"{prompt.template}\n{self._reply}" if self._reply else prompt.template
        if not self._coder.has_chat:
            raise InputError.at("prompt.chat", "is true, and the base has no chat template. Remove it.")
        # Cut from a finished turn, the reply gets what the template puts before one, such as an empty line of thought.
        turns = [
            {"role": "user", "content": prompt.template},
            {"role": "assistant", "content": self._reply + _REPLY_END},
        ]
        frame = self._coder.chat(turns, ask_for_reply=False).rpartition(_REPLY_END)[0]
        if not frame.count(DOCUMENT) == frame.count(QUESTION) == 1:
            raise InputError.at("prompt.chat", "the base's chat template drops or repeats a turn. Set it to false.")
        return frame

    def _require_room(self) -> None:
        taken = len(self.head) + len(self._coder.encode(self._between + self._after))
        chunks, answer = self._method.chunks, self.answer_tokens
        room = self.window - taken - answer
        sums = f"the window of {self.window:,} less {taken:,} for the prompt's own words and {answer:,} for the answer"
        if room < 2 * _FEWEST_TOKENS:
            raise InputError.at("window", f"{sums} leaves too few tokens. Raise it, or lower answers.tokens.")
        if chunks.tokens != "auto" and chunks.tokens >= room:
            problem = f"is {chunks.tokens:,}, and {sums} leaves {room:,} for a chunk and the question."
            raise InputError.at("chunks.tokens", f"{problem} Lower it, or remove it.")
        if chunks.overlap != "auto" and chunks.overlap > (half := self.chunk_tokens(room) // 2):
            raise InputError.at("chunks.overlap", f"is {chunks.overlap:,}, over half a chunk. Lower it to {half:,}.")

    def room(self, query: Query) -> int:
        """The tokens of a document that fit the window beside this query."""
        return self.window - len(self.head) - len(query.tokens) - self.answer_tokens

    def chunk_tokens(self, room: int) -> int:
        # At a quarter, the joined cache of three chunks is no longer than the texts that the base was trained on.
        wanted = self._method.chunks.tokens
        return min(room, self.window // 4 if wanted == "auto" else wanted)

    def overlap(self, tokens: int) -> int:
        wanted = self._method.chunks.overlap
        return max(tokens // 8, min(_SENTENCE_TOKENS, tokens // 4)) if wanted == "auto" else min(wanted, tokens // 2)

    def document(self, text: str) -> Document:
        """In blocks, as a tokenizer needs some hundred bytes for each token of a text."""
        self._coder.require_alphabet(text)
        ids, starts, start = [], [], 0
        while start < len(text):
            found = _WORD_BREAK.search(text, start + _BLOCK_CHARACTERS, start + 2 * _BLOCK_CHARACTERS)
            stop = found.start() if found else start + 2 * _BLOCK_CHARACTERS
            block = self._plain.encode(text[start:stop], add_special_tokens=False)
            ids.append(np.array(block.ids, np.int32))
            starts.append(np.array([start + first for first, _ in block.offsets], np.int64))
            start = stop
        (places := np.concatenate([*starts, [len(text)]]))[0] = 0
        self._coder.require_known(int((joined := np.concatenate(ids)).max(initial=0)), self._size)
        return Document(text, joined, places)

    def query(self, question: str) -> Query:
        self._coder.require_alphabet(question)
        encoded = self._coder.tokenizer.encode(self._between + question + self._after, add_special_tokens=False)
        first, last = len(self._between), len(self._between) + len(question)
        own = [index for index, (start, stop) in enumerate(encoded.offsets) if index and stop > first and start < last]
        if not own:
            raise InputError("The base's tokenizer makes no token of the question. Write it out.")
        self._coder.require_known(max(encoded.ids), self._size)
        query = Query(tuple(encoded.ids), Span(own[0], own[-1] + 1))
        if self.room(query) < _FEWEST_TOKENS:
            problem = (
                f"The question has {len(own):,} tokens, and leaves the document no room in a window of {self.window:,}."
            )
            advice = "Shorten it, lower answers.tokens, raise window, or check that it is not the document's column."
            raise InputError(f"{problem} {advice}")
        return query

    def answer(self, question: str, answer: str) -> tuple[int, ...]:
        """The tokens with which the model would go on from the query to this answer."""
        text = self._between + question + self._after
        opens_turn = self.is_chat and not self._reply
        answer = answer if opens_turn or text[-1].isspace() else f" {answer}"
        # Alone, a text may get a leading space from the tokenizer that it would not have here.
        query, both = self._coder.encode(text), self._coder.encode(text + answer)
        if not (tokens := both[len(query) :] if both[: len(query)] == query else self._coder.encode(answer)):
            raise InputError("The base's tokenizer makes no token of the answer. Write it out.")
        self._coder.require_known(max(tokens), self._size)
        return tuple(tokens)


def _window(method: Method, positions: int) -> int:
    if method.window != "auto" and method.window > positions:
        raise InputError.at(
            "window", f"is {method.window:,}, and the base has {positions:,} positions to use. Lower it."
        )
    return positions if method.window == "auto" else method.window
