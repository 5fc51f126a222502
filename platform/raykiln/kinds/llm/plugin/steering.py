"""The method: p = b ⊙ r / Σ(b ⊙ r), where b is the base's next-token distribution and r a small model's.

Its baselines differ in how they join the two, or in the small model.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raykiln.kinds.llm.plugin.base_pass import by_class
from raykiln.kinds.llm.plugin.network import SmallTransformer
from raykiln.kinds.llm.plugin.settings import Shape
from raykiln.kinds.llm.plugin.vocabulary import Row, Vocabulary, class_table, padded


class Unaided(NamedTuple):
    """A small model that predicts without the base, and gets `weight` in a mixture with it."""

    unigram: np.ndarray
    """What its logits are added to. Without it, the tokens that share a class would all be equally likely."""
    weight: float


class Steering(nn.Module):
    """A small model, and how its logits change the base's. `size` is the number of the base's logits."""

    read: Tensor
    classes: Tensor
    steered: Tensor
    unigram: Tensor | None

    def __init__(self, small: nn.Module, vocabulary: Vocabulary, size: int, unaided: Unaided | None = None) -> None:
        super().__init__()
        self.small, self.vocabulary, self.weight = small, vocabulary, unaided.weight if unaided else 1.0
        self.register_buffer("read", torch.tensor(class_table(vocabulary.read, size)), persistent=False)
        self.register_buffer("classes", torch.tensor(class_table(vocabulary.steered, size)), persistent=False)
        self.register_buffer("steered", torch.tensor(vocabulary.steered), persistent=False)
        self.register_buffer("unigram", torch.tensor(unaided.unigram) if unaided else None, persistent=False)

    @property
    def is_alone(self) -> bool:
        return self.unigram is not None and self.weight == 1

    def next_token(self, ids: Tensor, at: Tensor, base_logits: Tensor) -> Tensor:
        """Log-probabilities of all tokens after the flat places `at` of `ids`, whose rows are padded on the right."""
        # Bases of one tokenizer may pad their vocabularies to different sizes.
        last = len(self.classes) - 1
        extra = max(0, base_logits.shape[-1] - len(self.classes))
        read = torch.where(ids > last, len(self.vocabulary.read), self.read[ids.clamp(max=last)])
        classes = nn.functional.pad(self.classes, (0, extra), value=len(self.steered))[: base_logits.shape[-1]]
        logits = self.small(read, at)[:, classes]
        if self.unigram is None:
            return (base_logits + logits).log_softmax(dim=-1)
        return mix((self.unigram + logits).log_softmax(dim=-1), base_logits.log_softmax(dim=-1), self.weight)

    def scored_tokens(self, rows: Sequence[Row], cached: np.ndarray) -> Tensor:
        """The log-probability of each scored token, from the rows' lines of the base's pass. It is exact."""
        ids, at, base = (torch.as_tensor(each).to(self.read.device) for each in (*padded(rows), cached))
        logits, targets = self.small(self.read[ids], at), ids.flatten()[at + 1]
        own = logits.gather(1, self.classes[targets, None])[:, 0]
        if self.unigram is None:
            return base[:, -1] + own - (base[:, :-1] + logits).logsumexp(dim=-1)
        alone = self.unigram[targets] + own - (by_class(self.unigram, self.steered) + logits).logsumexp(dim=-1)
        return mix(alone, base[:, -1], self.weight)


def new_transformer(vocabulary: Vocabulary, shape: Shape) -> SmallTransformer:
    inputs, classes = len(vocabulary.read) + 1, len(vocabulary.steered) + 1
    return SmallTransformer(inputs, classes, **shape.model_dump(exclude={"vocabulary"}))


def mix(small: Tensor, base: Tensor, weight: float) -> Tensor:
    """log(w·r + (1 - w)·b), from log r and log b."""
    if weight in (0, 1):
        return small if weight else base
    return torch.logaddexp(small + math.log(weight), base + math.log1p(-weight))
