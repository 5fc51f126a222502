"""A kind as docs/writing-a-kind.md describes it, whose model has every sort of state, and a plain loop for it."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raykiln.engines.gradient.settings import GradientJob

ROWS, RATE, DECAY = 64, 0.02, 0.3


class OwnJob(GradientJob):
    noisy: bool = False
    """With dropout, and noise from NumPy and Python."""
    method: str = "adamw"


class Odd(nn.Module):
    """Buffers of each type and habit. Most of them change the output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(2**40 + 1))
        self.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("half_mean", torch.zeros(3, dtype=torch.float16))
        self.register_buffer("exact", torch.tensor(1 / 3, dtype=torch.float64))
        self.register_buffer("growing", torch.zeros(0, 2, dtype=torch.bfloat16))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("links", torch.eye(3).to_sparse())
        self.register_buffer("late", None)
        self.register_buffer("dropped", torch.ones(1))
        self.register_buffer("drifting", torch.zeros(()), persistent=False)
        self.register_buffer("table", torch.arange(3.0).expand(2, 3), persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int32))
        self.count = 0

    def forward(self, hidden):
        self.calls += 1  # Also in validation, which must leave no trace.
        if self.training:
            mean = hidden.detach().float().abs().mean(dim=0)[:3]
            self.seen += len(hidden)
            self.flags = mean > 0.85
            self.half_mean.lerp_(mean.half(), 0.5)
            self.exact = self.exact * 0.9 + mean[0].double() / 7
            self.growing = torch.cat([self.growing, mean[None, :2].bfloat16()])
            self.late, self.dropped, self.count = mean.clone(), None, self.count + 1
            self.drifting = self.drifting + mean[1] / 10
        rounded = self.half_mean.float().sum() + self.growing.float().sum()
        shift = rounded / 10 + self.exact.float() + self.drifting + self.flags.sum() + self.seen % 5 + self.count % 3
        return hidden + 0.05 * shift

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        torch.manual_seed(job.seed)
        self.job = job
        self.frozen_group = nn.Linear(5, 7).requires_grad_(False)
        self.kept_in_eval = nn.BatchNorm1d(7, affine=False).eval()
        self.left_out = nn.Linear(7, 7)
        self.first, self.norm, self.odd = nn.Linear(7, 9, bias=False), nn.BatchNorm1d(9), Odd()
        self.dropout = nn.Dropout(0.3 if job.noisy else 0.0)
        self.tied, self.tied_too = nn.Linear(9, 9), nn.Linear(9, 9)
        self.tied_too.weight = self.tied.weight
        self.tied.bias.requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.ids = nn.Parameter(torch.tensor([2**40 + 1, 3, 5]), requires_grad=False)
        self.head = nn.Linear(9, 3)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.transposed = nn.Parameter(torch.randn(5, 5).T / 2, requires_grad=False)

    def middle(self, hidden):
        scale = 1 + np.random.random() + random.random() if self.job.noisy and self.training else 1
        return self.tied_too(self.dropout(self.tied(hidden).tanh()) * scale).tanh()

    def forward(self, inputs):
        hidden = self.left_out(self.kept_in_eval(self.frozen_group(inputs @ self.transposed)))
        hidden = self.odd(self.norm(self.first(hidden))) / self.temperature
        if self.job.train.activation_checkpointing and self.training:
            return self.head(checkpoint(self.middle, hidden, use_reentrant=True))
        return self.head(self.middle(hidden))


def optimizer_of(model, job):
    groups = {"frozen": [], "body": [], "head": []}
    for name, tensor in model.named_parameters():
        if not name.startswith(("left_out", "ids")):
            groups[{"frozen_group": "frozen", "head": "head"}.get(name.partition(".")[0], "body")].append(tensor)
    named = [{"name": name, "params": tensors} for name, tensors in groups.items()]
    if job.method == "sgd":
        return torch.optim.SGD(named, lr=RATE, momentum=0.9, weight_decay=DECAY)
    return {"adamw": torch.optim.AdamW, "adagrad": torch.optim.Adagrad}[job.method](named, lr=RATE, weight_decay=DECAY)


def examples():
    inputs = 3 * torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(1)) + 2
    return inputs, inputs[:, :3].argmax(dim=1)


def batch_loss(forward, job, step, rows):
    inputs, labels = (each[(torch.tensor(rows) + step * job.train.batch) % ROWS] for each in examples())
    noise = np.random.normal() + random.random() if job.noisy else 0.0
    return functional.cross_entropy(forward(inputs + 0.1 * noise).float(), labels)


def validation_loss(forward, rows=range(ROWS)):
    inputs, labels = (each[rows.start : rows.stop] for each in examples())
    return functional.cross_entropy(forward(inputs).float(), labels).item()


class OwnTask:
    unit, units_per_sample, compilable_flops = "rows", 1.0, 0.0

    def __init__(self, attempt, world):
        self.job, self.world, self.model = attempt.job, world, Net(attempt.job)
        self.micro_batch, self.eval_every = self.job.train.micro_batch, self.job.train.eval_every
        self.draws = attempt.folder.store / "draws"

    def build_optimizer(self):
        return optimizer_of(self.model, self.job)

    def rates(self, step):
        return dict.fromkeys(("frozen", "body", "head"), RATE)

    def loss(self, forward, step, rows):
        if self.job.noisy:
            draws = [torch.rand(()).item(), np.random.random(), random.random()]
            self.draws.write_json(f"{step}-{rows.start}", draws, durable=False)
        return batch_loss(forward, self.job, step, rows)

    def evaluate(self, forward):
        torch.rand(3), np.random.random(), random.random()
        [losses] = self.world.gather([validation_loss(forward, self.world.share(ROWS))])
        return {"val/loss": sum(losses) / len(losses)}

    def sample(self, forward, step):
        return {}

    def describe_model(self, folder):
        folder.write_json("classes.json", ["a", "b", "c"])


def plain_loop(job, workers):
    """The losses, and the first worker's model. The workers' models share their parameters, but not their buffers."""
    models = [Net(job) for _ in range(workers)]
    for model in models[1:]:
        for own, first in zip(model.modules(), models[0].modules(), strict=True):
            own._parameters = first._parameters
    optimizer, size, losses = optimizer_of(models[0], job), job.train.micro_batch, []
    for step in range(1, job.train.steps + 1):
        starts = range(0, job.train.batch, size)
        parts = [
            batch_loss(models[start * workers // job.train.batch], job, step, range(start, start + size))
            for start in starts
        ]
        optimizer.zero_grad()
        (loss := sum(parts) / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, models[0].eval()
