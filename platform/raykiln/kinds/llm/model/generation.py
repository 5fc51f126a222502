"""Sample tokens from a model. The rules' names and meanings are those of Hugging Face's generation_config.json."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raykiln.errors import InputError
from raykiln.kinds.llm.model.shape import MOST_NEW_TOKENS, Shape
from raykiln.spec.values import OneOrMany

logger = logging.getLogger(__name__)

_Whole = Annotated[int, Field(ge=0)]
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("top_h", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    "exponential_decay_length_penalty": None,
}
"""Each with the value at which it does nothing."""


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=0, le=MOST_NEW_TOKENS)] = 200
    do_sample: bool = True
    temperature: Annotated[float, Field(ge=0)] = 0.8
    top_k: _Whole = 40
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    no_repeat_ngram_size: _Whole = 0
    min_length: _Whole = 0
    min_new_tokens: _Whole = 0
    eos_token_id: list[int] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], Field(min_length=1)]] = []
    stop_strings: Annotated[list[str], OneOrMany] = []

    @classmethod
    def of(cls, generation: Mapping[str, Any], **chosen: Any) -> "Sampling":
        """A model's own settings, under those of the caller's that are not None."""
        own = {key: value for key, value in generation.items() if value is not None}
        chosen = {key: value for key, value in chosen.items() if value is not None}
        if ignored := [key for key, idle in _NOT_APPLIED.items() if own.get(key, idle) != idle]:
            logger.warning("The model asks for %s, which only `transformers` applies.", ", ".join(ignored))
        usual = {"temperature": 1.0, "top_k": 50} if own.get("do_sample") else {}
        asked = {"do_sample": True} if chosen.keys() & {"temperature", "top_k"} else {}
        try:
            return cls(**usual | own | asked | chosen)
        except ValidationError as error:
            found = error.errors()[0]
            key = str(found["loc"][0])
            name = key.replace("_new", "") if key in chosen else f"{key} in the model's generation_config.json"
            raise InputError(f"{name} is {found['input']!r}. {found['msg']}.") from None

    def choose(self, logits: torch.Tensor, tokens: list[int], added: int, generator: torch.Generator) -> int:
        """`tokens` are all so far, of which the last `added` were generated."""
        if self.repetition_penalty != 1:
            seen, penalty = torch.tensor(sorted(set(tokens))), self.repetition_penalty
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        logits[[token for token in self._banned(tokens, added) if 0 <= token < len(logits)]] = -math.inf
        best, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        if not (self.do_sample and self.temperature):
            return int(ids[0])
        odds = ((best - best[0]) / self.temperature).softmax(0)
        unlikely = (odds.cumsum(0) - odds >= self.top_p) | (odds < self.min_p * odds[0])
        unlikely[0] = False
        return int(ids[torch.multinomial(odds.masked_fill(unlikely, 0), 1, generator=generator)])

    def _banned(self, tokens: list[int], added: int) -> list[int]:
        banned = self.suppress_tokens + ([] if added else self.begin_suppress_tokens)
        if added < self.min_new_tokens or len(tokens) < self.min_length:
            banned += self.eos_token_id
        phrases = [words for words in self.bad_words_ids if len(words) > 1 or words[0] not in self.eos_token_id]
        if size := self.no_repeat_ngram_size:
            phrases += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        return banned + [words[-1] for words in phrases if tokens[len(tokens) - len(words) + 1 :] == words[:-1]]


def sample_tokens(
    forward: Callable[..., torch.Tensor],
    shape: Shape,
    prompt: Sequence[int],
    *,
    vocab: int,
    rules: Sampling,
    seed: int = 0,
    device: torch.device | None = None,
) -> Iterator[int]:
    """An endless continuation of `prompt`, drawn from the first `vocab` ids."""
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    unread = tokens[-shape.context :]
    cache: list[Any] = []  # The model fills it.
    cached = 0
    while True:
        if cached + len(unread) > shape.context:
            # Cached keys hold their positions, so the window cannot slide. Start again from its later half.
            cache, cached = [], 0
            unread = tokens[-max(1, shape.context // 2) :]
        with torch.no_grad():
            logits = forward(torch.tensor([unread], device=device), cache=cache)[0, -1, :vocab].double().cpu()
        cached += len(unread)
        unread = [rules.choose(logits, tokens, len(tokens) - len(prompt), generator)]
        tokens += unread
        yield unread[0]
