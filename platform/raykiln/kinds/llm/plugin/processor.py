"""The plugin inside `generate` of `transformers`."""

import torch
from torch import Tensor
from transformers import LogitsProcessor

from raykiln.kinds.llm.plugin.steering import Steering
from raykiln.sdk import InputError


class PluginProcessor(LogitsProcessor):  # type: ignore[misc]
    """For one batch of prompts. `generate` gives a processor no attention mask, so it holds its own.

    It keeps nothing between steps and reads each row anew, as beams are reordered without notice.
    """

    def __init__(self, steering: Steering, input_ids: Tensor, attention_mask: Tensor) -> None:
        if input_ids.ndim != 2 or input_ids.shape != attention_mask.shape or not input_ids.numel():
            shapes = f"{tuple(input_ids.shape)} and {tuple(attention_mask.shape)}"
            raise InputError(f"input_ids and attention_mask have the shapes {shapes}. Give both as [prompts, tokens].")
        if not attention_mask[:, -1].all():
            raise InputError("A prompt is empty, or padded on the right. Tokenise with padding_side='left'.")
        device = steering.read.device
        self._steering, self._prompts, self._real = steering, input_ids.to(device), attention_mask.to(device).bool()

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """`scores` are logits, or in beam search log-probabilities, which nothing would normalise again."""
        ids = input_ids.to(self._prompts.device)
        real = self._mask_of(ids)
        # The small model takes its padding on the right.
        ids = ids.gather(1, (~real).long().argsort(dim=1, stable=True))
        last = torch.arange(len(ids), device=ids.device) * ids.shape[1] + real.sum(dim=1) - 1
        return self._steering.next_token(ids, last, scores.to(ids.device).float()).to(scores.device)

    def _mask_of(self, ids: Tensor) -> Tensor:
        """Each prompt has a row for each beam or sample."""
        (copies, rest), width = divmod(len(ids), len(self._prompts)), self._prompts.shape[1]
        if rest or not torch.equal(ids[:, :width], self._prompts.repeat_interleave(copies, dim=0)):
            raise InputError("This processor was made for other prompts. Call logits_processor for each batch.")
        real = self._real.repeat_interleave(copies, dim=0)
        return torch.cat([real, real.new_ones(len(ids), ids.shape[1] - width)], dim=1)
