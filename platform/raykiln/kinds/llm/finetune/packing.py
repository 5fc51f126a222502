"""Lay rows of different lengths into one tensor, with little padding."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from raykiln.kinds.llm.model.loss import IGNORED

_LINE_TOKENS = 256
"""Attention is computed over whole lines, so rows share one only up to about this length, or the longest row's."""

Row = tuple[np.ndarray, np.ndarray]
"""Its ids, and for each whether it is scored."""


class Packed(NamedTuple):
    tokens: torch.Tensor
    targets: torch.Tensor
    positions: torch.Tensor | None
    """They start again with each row. None where no rows share a line, which a causal mask then serves alone."""


def line_tokens(longest_row: int, context: int) -> int:
    return max(longest_row, min(_LINE_TOKENS, context))


def pack(rows: Sequence[Row], device: torch.device, *, longest_line: int | None) -> Packed:
    """Without `longest_line`, each row has its own.

    With no rows it gives one token that is not scored, for a worker that only has to keep step.
    """
    lengths = [len(ids) - 1 for ids, _ in rows]  # The last token is only a target.
    count = max(1, len(rows))
    if longest_line and rows:
        count = min(count, math.ceil(sum(lengths) / line_tokens(max(lengths), longest_line)))
    ends, places = [(0, line) for line in range(count)], {}
    for index in sorted(range(len(rows)), key=lambda index: -lengths[index]):
        if longest_line and ends[0][0] and ends[0][0] + lengths[index] > longest_line:
            heapq.heappush(ends, (0, count))
            count += 1
        places[index] = start, line = ends[0]
        heapq.heapreplace(ends, (start + lengths[index], line))
    size = count, max(1, max(ends)[0])
    tokens, targets, positions = np.zeros(size, np.int64), np.full(size, IGNORED), np.zeros(size, np.int64)
    for index, (start, line) in places.items():
        (ids, scored), place = rows[index], (line, slice(start, start + lengths[index]))
        tokens[place], targets[place] = ids[:-1], np.where(scored[1:], ids[1:], IGNORED)
        positions[place] = np.arange(lengths[index])
    inputs, wanted, places_in_rows = (torch.from_numpy(each).to(device) for each in (tokens, targets, positions))
    return Packed(inputs, wanted, places_in_rows if count < len(rows) else None)
