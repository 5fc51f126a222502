"""A tiny pretraining job, and a plain PyTorch loop to hold it to."""

import math
import resource

import torch
from torch.nn import functional

from raykiln.checks.job import load_job
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.windows import Windows
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.pretrain.task import PretrainTask
from raykiln.storage.home import home
from raykiln.storage.store import Store
from support.textbook import textbook_optimizer

RATIOS = {"emb": 10, "qk": 8, "ffn": 6, "vo": 4, "norm": 1}
_NAME_PARTS = {"norm": ["norm"], "emb": ["embed", "lm_head"], "qk": ["query", "key"], "vo": ["value", "output"]}


def tiny_job(text_file):
    # The sizes are odd enough that shards cut through rows and need padding.
    return {
        "kind": "llm.pretrain",
        "data": {"files": str(text_file), "tokenizer": "chars", "val_fraction": 0.02},
        "model": {"layers": 2, "heads": 4, "kv_heads": 2, "width": 40, "ffn": 77, "context": 32},
        "optimizer": {"lr": 1e-3, "warmup_steps": 2},
        "train": {"steps": 30, "batch": 6, "precision": "fp32", "clip": 0.9, "zero": 2},
    }


def block_of(name):
    return next((block for block, parts in _NAME_PARTS.items() if any(part in name for part in parts)), "ffn")


def paper_rate(step, ratio, peak, warmup, steps):
    if step <= ratio * warmup:
        return peak * step / warmup
    cosine = math.cos(math.pi * (step - ratio * warmup) / (steps - ratio * warmup))
    return peak / 20 + (1 + cosine) / 2 * (ratio * peak - peak / 20)


def plain_loop(job, corpus, until=None, length_at=None):
    """Losses, gradient norms, the validation loss and the model, with no Ray, DeepSpeed or accumulation."""
    model = Transformer(job.model.shape(corpus.vocab), job.seed)
    ratios = RATIOS if job.optimizer.name == "adamw" else job.optimizer.ratios()
    groups = [
        {"params": [each], "name": name, "ratio": ratios[block_of(name)]} for name, each in model.named_parameters()
    ]
    optimizer = textbook_optimizer(job.optimizer.name, groups, model.shape.head_width)
    context, batch = job.model.context, job.train.batch
    windows = Windows(corpus.tokens("train"), context, job.seed)
    losses, norms = [], []
    for step in range(1, (until or job.train.steps) + 1):
        length = length_at(step) if length_at else job.train.steps
        for group in optimizer.param_groups:
            group["lr"] = paper_rate(step, group["ratio"], job.optimizer.lr, job.optimizer.warmup_steps, length)
        tokens = torch.from_numpy(windows.take((step - 1) * batch, batch))
        loss = functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip or math.inf).item())
        optimizer.step()
        losses.append(loss.item())

    val = torch.tensor(corpus.tokens("val").astype("int64"))
    with torch.no_grad():
        parts = (val[start : start + context + 1] for start in range(0, len(val) - 1, context))
        total = sum(functional.cross_entropy(model(part[None, :-1])[0], part[1:], reduction="sum") for part in parts)
    return {"losses": losses, "norms": norms, "val_loss": total.item() / (len(val) - 1), "model": model}


def reference(path, *overrides, **options):
    job = load_job(path, overrides).job
    return plain_loop(job, prepare_corpus(job.data, Store(home() / "cache")), **options)


def silent_task(attempt, world):
    """Sampling is slow under ZeRO-3, so only the jobs named `sampled` do it."""
    task = PretrainTask(attempt, world)
    if attempt.job.name != "sampled":
        task.sample = lambda forward, step: {}
    if attempt.job.name == "overflowing":
        # A finite loss whose gradient is infinite at step 4, on one worker only.
        loss = task.loss

        def overflowing(forward, step, rows):
            value = loss(forward, step, rows)
            value.register_hook(lambda gradient: gradient * (math.inf if (step, world.leads) == (4, False) else 1))
            return value

        task.loss = overflowing
    # From step 15 on, the disk of one worker takes no more.
    rates, limits = task.rates, {True: (1000, resource.RLIM_INFINITY), False: (resource.RLIM_INFINITY,) * 2}

    def limited(step):
        resource.setrlimit(
            resource.RLIMIT_FSIZE, limits[attempt.job.name == "refused" and step >= 15 and not world.leads]
        )
        return rates(step)

    task.rates = limited
    return task


def traced_task(attempt, world):
    """All of compiling but the C++, which takes half a minute."""
    torch.compiler.set_stance(force_backend="aot_eager")
    return silent_task(attempt, world)
