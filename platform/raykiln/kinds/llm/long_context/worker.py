"""The two tasks that a worker does: scoring a chunk, and answering from some passages."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.long_context.cache import Memory, join
from raykiln.kinds.llm.long_context.prompts import Ids, Query
from raykiln.kinds.llm.long_context.reader import Reader, Tokens
from raykiln.kinds.llm.long_context.settings import Eviction, Method
from raykiln.sdk import worker_device

_MOST_HELD_BYTES = 1 << 28
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Scoring(NamedTuple):
    chunk: Ids
    queries: list[Query]


class Reading(NamedTuple):
    pieces: list[Ids]
    """Each is read alone, and their caches are joined. A single one is an ordinary prompt."""
    query: Query
    targets: tuple[tuple[int, ...], ...]
    evicts: bool


class Reply(NamedTuple):
    text: str
    loss: float | None
    """In nats, of the most likely right answer."""
    is_cut_off: bool
    cache_bytes: int
    seconds: float


@dataclass(eq=False)
class Worker:
    """It travels without its network, which each process loads for its first task."""

    base: Base
    method: Method
    window: int
    head: tuple[int, ...]
    loaded: tuple[Reader, Coder] | None = None

    def __post_init__(self) -> None:
        self._held: dict[bytes, Memory] = {}

    @property
    def reader(self) -> Reader:
        return self._load()[0]

    @property
    def _coder(self) -> Coder:
        return self._load()[1]

    def _load(self) -> tuple[Reader, Coder]:
        if self.loaded is None:
            network = self.base.network(dtype=DTYPES[self.method.precision]).to(worker_device())
            self.loaded = Reader(network), self.base.coder()
        return self.loaded

    def score(self, task: Scoring) -> list[float]:
        """Each question's self-information per token, after the chunk. The chunk's cache is then dropped."""
        memory = self._encode(task.chunk)
        return [
            float(self.reader.losses(memory, query.tokens[: query.question.stop], query.question.start).mean())
            for query in task.queries
        ]

    def answer(self, task: Reading) -> Reply:
        reader, began = self.reader, time.monotonic()
        memory, query, most = self.joined(task), task.query.tokens, self.method.answers.tokens_within(self.window)
        tokens = reader.generate(memory, query, most, self._is_done)
        seconds = time.monotonic() - began
        losses = [float(reader.losses(memory, query + each[:most], len(query)).sum()) for each in task.targets]
        text = self._text(tokens).partition("\n")[0] if self.method.answers.one_line else self._text(tokens)
        return Reply(text.strip(), min(losses, default=None), not self._is_done(tokens), memory.bytes, seconds)

    def joined(self, task: Reading) -> Memory:
        eviction = self.method.eviction if task.evicts else Eviction()
        # The next question often keeps the same chunks. Under eviction, holding them whole would undo what it saves.
        self._held = {key: self._held[key] for piece in task.pieces if (key := piece.tobytes()) in self._held}
        kept = []
        for index, piece in enumerate(task.pieces):
            memory = self._held.get(piece.tobytes()) or self._encode(piece)
            if not eviction.is_on and memory.bytes <= _MOST_HELD_BYTES:
                self._held[piece.tobytes()] = memory
            # Every chunk has the same entries for the head, and one set stays.
            skipped = len(self.head) if index else 0
            kept.append(self.reader.evicted(memory, task.query.tokens, eviction, self.window, skipped))
        return join(kept)

    def _encode(self, piece: Ids) -> Memory:
        return self.reader.encode([*self.head, *piece.tolist()])

    def _is_done(self, tokens: Tokens) -> bool:
        return tokens[-1] in self._coder.ends or (self.method.answers.one_line and "\n" in self._text(tokens))

    def _text(self, tokens: Tokens) -> str:
        """A model may go on from "The answer is" with a colon and a new line."""
        return self._coder.decode([each for each in tokens if each not in self._coder.ends]).removeprefix(":").lstrip()
