"""Next-token prediction, as the training loop needs it."""

import itertools
import math

import numpy as np
import torch

from raykiln.engines.gradient.task import Forward
from raykiln.engines.gradient.team import Team
from raykiln.kinds.llm.blockwise import blockwise_adamw
from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.data.windows import Windows, spread_windows
from raykiln.kinds.llm.generation import sample_tokens
from raykiln.kinds.llm.model import IGNORED, Transformer
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.kinds.llm.trained import describe_model
from raykiln.runs.attempt import Attempt
from raykiln.runs.store import Store

_FEWEST_EVAL_TOKENS = 131_072
_EVAL_BATCHES = 20
_PROMPT_TOKENS, _SAMPLE_TOKENS = 12, 100


class PretrainTask:
    unit = "tokens"

    def __init__(self, attempt: Attempt[PretrainJob], team: Team) -> None:
        job = self._job = attempt.job
        corpus: Corpus = attempt.data
        self._corpus, self._team, self._tokenizer = corpus, team, corpus.tokenizer()
        self._shape, self._schedule = job.model.shape(corpus.vocab), job.schedule()
        self._ratios = job.optimizer.ratios()
        self._windows = Windows(corpus.tokens("train"), job.model.context, job.seed)

        context, batch = job.model.context, job.train.batch
        most = job.data.eval_tokens
        most = max(_FEWEST_EVAL_TOKENS, _EVAL_BATCHES * batch * context) if most == "auto" else most
        self._val_tokens = corpus.tokens("val")
        self._val_starts = spread_windows(len(self._val_tokens), context, most)

        checkpointing = job.train.activation_checkpointing
        self.model: torch.nn.Module = Transformer(self._shape, job.seed, activation_checkpointing=checkpointing)
        self.units_per_sample = float(context)
        self.compilable_flops = float(self._shape.flops_per_token() * context)
        self.micro_batch = job.micro_batch()
        # A forward pass is a third of a step, so validating this often takes about a tenth of the run.
        usual = 10 * math.ceil(max(job.train.steps / 20, 3 * len(self._val_starts) / batch) / 10)
        self.eval_every = usual if job.train.eval_every == "auto" else job.train.eval_every

    def build_optimizer(self) -> torch.optim.Optimizer:
        given = self._job.optimizer
        return blockwise_adamw(
            self.model, self._ratios, betas=given.betas, eps=given.eps, weight_decay=given.weight_decay
        )

    def rates(self, step: int) -> dict[str, float]:
        return {block: self._schedule.rate(step, ratio) for block, ratio in self._ratios.items()}

    def loss(self, forward: Forward, step: int, rows: range) -> torch.Tensor:
        before = (step - 1) * self._job.train.batch
        windows = torch.from_numpy(self._windows.take(before + rows.start, len(rows))).to(self._team.device)
        targets = windows[:, 1:]  # [rows, context]
        total: torch.Tensor = forward(windows[:, :-1], targets)
        return total / targets.numel()

    def evaluate(self, forward: Forward) -> dict[str, float]:
        team, context = self._team, self._shape.context
        starts = self._val_starts[team.rank :: team.size]
        longest_share = math.ceil(len(self._val_starts) / team.size)
        size = min(self.micro_batch, self._job.train.batch // team.size)
        total, count = 0.0, 0
        for first in range(0, longest_share, size):
            # The last window may be short, and a worker may have none left: both are padded with ignored targets.
            part = starts[first : first + size]
            padded = np.full((max(1, len(part)), context + 1), IGNORED)
            for row, start in zip(padded, part, strict=False):
                tokens = self._val_tokens[start : start + context + 1]
                row[: len(tokens)] = tokens
            windows = torch.from_numpy(padded).to(team.device)
            total += forward(windows[:, :-1].clamp(min=0), windows[:, 1:]).item()
            count += int((padded[:, 1:] != IGNORED).sum())
        totals, counts = team.gather([total, count])
        metrics = {"val/loss": sum(totals) / sum(counts)}
        if self._corpus.val_bytes:
            tokens_per_byte = self._corpus.val_tokens / self._corpus.val_bytes
            metrics["val/bits_per_byte"] = metrics["val/loss"] * tokens_per_byte / math.log(2)
        return metrics

    def sample(self, forward: Forward, step: int) -> dict[str, str]:
        if self._tokenizer is None:
            return {}
        prompt = self._val_tokens[:_PROMPT_TOKENS].tolist()
        stream = sample_tokens(
            forward,
            self._shape,
            prompt,
            vocab=self._corpus.vocab,
            seed=self._job.seed,
            device=self._team.device,
        )
        # Always the same length, as the workers must stay in step.
        tokens = prompt + list(itertools.islice(stream, _SAMPLE_TOKENS))
        return {"sample": self._tokenizer.decode(tokens, skip_special_tokens=False)}

    def describe_model(self, folder: Store) -> None:
        describe_model(folder, self._shape, self._corpus)
