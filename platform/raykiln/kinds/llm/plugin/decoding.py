"""Greedy answers to batches of prompts."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from raykiln.kinds.llm.base import Base, context_of
from raykiln.kinds.llm.plugin.processor import PluginProcessor
from raykiln.kinds.llm.plugin.settings import Precision
from raykiln.kinds.llm.plugin.steering import Steering

Ids = Sequence[int]

_BATCH_PROMPTS, _BATCH_TOKENS = 32, 8192


def load_network(base: Base, precision: Precision) -> Any:
    network = base.network(dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    # The plugin is trained on the plain logits, and the base's own settings may sample or penalise.
    ends = base.coder().ends
    network.generation_config = GenerationConfig(eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0)
    return network


def left_padded(prompts: Sequence[Ids], device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, prompts))
    ids = [[0] * (width - len(each)) + list(each) for each in prompts]
    mask = [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def prompt_batches(prompts: Sequence[Ids], max_tokens: int) -> Iterator[list[int]]:
    """Indices of prompts of about one length."""
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        tokens = (len(batch) + 1) * (len(prompts[index]) + max_tokens)
        if batch and (len(batch) == _BATCH_PROMPTS or tokens > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


@dataclass(frozen=True)
class Decoder:
    network: Any
    ends: list[int]

    @functools.cached_property
    def context(self) -> int:
        return context_of(self.network.config.get_text_config())

    def answers(self, steering: Steering | None, prompts: Sequence[Ids], max_tokens: int) -> list[list[int]]:
        """Without the end token. Each has the room that its own prompt leaves, so it is the same in any batch."""

        def kind_of(index: int) -> tuple[int, int]:
            length = len(prompts[index])
            return min(max_tokens, self.context - length), 0 if self._ignores_padding else length

        found: dict[int, list[int]] = {}
        for (room, _), alike in itertools.groupby(sorted(range(len(prompts)), key=kind_of), kind_of):
            chosen = list(alike)
            inputs = left_padded([prompts[index] for index in chosen], self.network.device)
            if steering is not None and steering.is_alone:
                whole = self._unaided(
                    PluginProcessor(steering, **inputs), inputs["input_ids"], room, len(steering.read)
                )
            else:
                processors = [] if steering is None else [PluginProcessor(steering, **inputs)]
                whole = self._generate(inputs, room, logits_processor=processors)
            found |= zip(chosen, whole[:, inputs["input_ids"].shape[1] :].tolist(), strict=True)
        return [list(itertools.takewhile(lambda each: each not in self.ends, found[index])) for index in sorted(found)]

    def _generate(self, inputs: dict[str, Tensor], tokens: int, **options: Any) -> Any:
        return self.network.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)

    def _unaided(self, processor: PluginProcessor, ids: Tensor, tokens: int, size: int) -> Tensor:
        """The base has no say, so it is not run."""
        ended, ends = ids.new_zeros(len(ids), dtype=torch.bool), ids.new_tensor(self.ends)
        for _ in range(tokens):
            new = processor(ids, ids.new_zeros(len(ids), size, dtype=torch.float32)).argmax(dim=1, keepdim=True)
            ids, ended = torch.cat([ids, new], dim=1), ended | (new == ends).any(dim=1)
            if ended.all():
                break
        return ids

    @functools.cached_property
    def _ignores_padding(self) -> bool:
        """Some recurrent models read padding as text, and some others count it among the positions."""

        def logits(prompts: list[list[int]]) -> Tensor:
            inputs = left_padded(prompts, self.network.device)
            steps = self._generate(inputs, 2, output_logits=True, return_dict_in_generate=True).logits
            return torch.stack(steps)[:, 0].log_softmax(dim=-1)

        alone, padded = logits([[1, 2]]), logits([[1, 2], [1, 2, 3, 4, 5, 6]])
        return torch.allclose(alone, padded, rtol=0, atol=2e-3 if self.network.dtype == torch.float32 else 0.5)
