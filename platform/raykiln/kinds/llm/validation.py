"""The validation loss of a model in training: each source's own, and their mean by weight."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.task import Forward
from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.data.windows import spread_windows
from raykiln.kinds.llm.loss import IGNORED
from raykiln.kinds.llm.settings import PretrainJob

_FEWEST_EVAL_TOKENS = 131_072
_EVAL_BATCHES = 20


class Validation:
    def __init__(self, job: PretrainJob, corpus: Corpus, weights: Mapping[str, float], world: World) -> None:
        self._corpus, self._world, self._context = corpus, world, job.model.context
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._rows = min(job.micro_batch(), job.train.batch // world.size)
        most = job.data.eval_tokens
        most = max(_FEWEST_EVAL_TOKENS, _EVAL_BATCHES * job.train.batch * self._context) if most == "auto" else most
        self._tokens = corpus.tokens_by_source("val")
        each = math.ceil(most / len(self._tokens))
        self._starts = {name: spread_windows(len(tokens), self._context, each) for name, tokens in self._tokens.items()}
        self.windows = sum(map(len, self._starts.values()))

    def metrics(self, forward: Forward) -> dict[str, float]:
        losses, counts = {name: self._loss(forward, name) for name in self._tokens}, self._corpus.sources()
        metrics = {"val/loss": sum(share * losses[name] for name, share in self._shares.items())}
        if self._corpus.val_bytes:
            nats = (
                share
                * losses[name]
                * (counts[name]["val_tokens"] - self._corpus.start_tokens)
                / counts[name]["val_bytes"]
                for name, share in self._shares.items()
            )
            metrics["val/bits_per_byte"] = sum(nats) / math.log(2)
        return metrics | {f"val/loss/{name}": loss for name, loss in losses.items() if name}

    def _loss(self, forward: Forward, source: str) -> float:
        world, context, size = self._world, self._context, self._rows
        starts, longest_share = (
            self._starts[source][world.rank :: world.size],
            math.ceil(len(self._starts[source]) / world.size),
        )
        total, count = torch.zeros((), dtype=torch.float64, device=world.device), 0
        for first in range(0, longest_share, size):
            # The last window may be short, and a worker may have none left: both are padded with ignored targets.
            part = starts[first : first + size]
            padded = np.full((max(1, len(part)), context + 1), IGNORED)
            for row, start in zip(padded, part, strict=False):
                tokens = self._tokens[source][start : start + context + 1]
                row[: len(tokens)] = tokens
            windows = torch.from_numpy(padded).to(world.device)
            total += forward(windows[:, :-1].clamp(min=0), windows[:, 1:])
            count += int((padded[:, 1:] != IGNORED).sum())
        totals, counts = world.gather([total.item(), count])
        return sum(totals) / sum(counts)
