"""The base's one pass over the rows. It keeps only what the exact loss needs: K + 2 numbers for each scored token."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raykiln.kinds.llm.plugin.vocabulary import Row, padded

_BATCH_TOKENS, _SOFTMAX_TOKENS = 1024, 32
_LEAST_LOG_PROB = -1e4
"""Stands for a probability of 0, whose logarithm would make gradients NaN."""


@dataclass(frozen=True)
class BasePass:
    log_probs: np.ndarray
    """For each scored token of each row in turn: those of the K steered tokens, of all others together, and its own."""
    starts: np.ndarray
    """Where each row's begin, and where the last one's end."""

    @classmethod
    def gather(cls, rows: Sequence[Row], batches: Sequence[Sequence[int]], found: list[np.ndarray]) -> "BasePass":
        """From each batch's `read_logits`. It empties `found` as it goes, so that nothing is in memory twice."""
        starts = np.cumsum([0, *(len(row.places) for row in rows)])
        whole = cls(np.empty((starts[-1], found[0].shape[1]), np.float32), starts)
        for batch in reversed(batches):
            whole.log_probs[whole.lines_of(batch)] = found.pop()
        return whole

    def lines_of(self, rows: Sequence[int]) -> np.ndarray:
        return np.concatenate([np.arange(self.starts[row], self.starts[row + 1]) for row in rows])


def batches_of(rows: Sequence[Row]) -> Iterator[list[int]]:
    """Indices of rows of about one length, so that little of a batch is padding."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index].ids)):
        if batch and (len(batch) + 1) * len(rows[index].ids) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    yield batch


@torch.no_grad()
def read_logits(network: Any, rows: Sequence[Row], steered: np.ndarray) -> np.ndarray:
    """These rows' lines of `BasePass.log_probs`."""
    ids, at = padded(rows)
    lengths, (owners, places) = np.array([len(row.ids) for row in rows]), np.divmod(at, ids.shape[1])
    given = {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)}
    options: dict[str, Any] = {name: torch.tensor(each, device=network.device) for name, each in given.items()}
    if "logits_to_keep" in inspect.signature(network.forward).parameters:
        options["logits_to_keep"] = int(ids.shape[1] - places.min())
    logits = network(**options, use_cache=False).logits
    lines, from_the_end, targets, tokens = (
        torch.tensor(each, device=network.device) for each in (owners, places - ids.shape[1], ids.flat[at + 1], steered)
    )
    kept = []
    for part in torch.arange(len(at), device=network.device).split(_SOFTMAX_TOKENS):
        log_probs = logits[lines[part], from_the_end[part]].float().log_softmax(dim=-1)
        kept.append(torch.cat([by_class(log_probs, tokens), log_probs.gather(1, targets[part, None])], dim=1))
    return torch.cat(kept).clamp(min=_LEAST_LOG_PROB).cpu().numpy()


def by_class(log_probs: Tensor, steered: Tensor) -> Tensor:
    """The others' mass is summed. As 1 less the steered tokens' it would round to 0 where the base is sure."""
    others = log_probs.index_fill(-1, steered, -torch.inf).logsumexp(dim=-1, keepdim=True)
    return torch.cat([log_probs[..., steered], others.clamp(min=_LEAST_LOG_PROB)], dim=-1)
