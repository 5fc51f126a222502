"""The peers, each in a plain loop with bf16 autocast, TF32, fused AdamW and clipping, and its data on the device."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpu_check import jobs
from gpu_check.plan import Setup
from gpu_check.timing import StepTimer
from raykiln.checks.job import load_job
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.transolver import Transolver
from raykiln.offline import silence_telemetry
from support.direct_transolver import direct_forward

_CARD_SHARE = 0.93
"""The rest is for the processes of the checks."""


class _Llama:
    """`transformers`' model of our job's shape, with the largest micro-batch that fits without compiling."""

    def __init__(self, device: str) -> None:
        silence_telemetry()
        import transformers

        values = jobs.llama(device)
        job, self.work = load_job(values).job, jobs.work_of_a_step(values)
        shape = job.model.shape(job.data.vocab_size)
        sizes = {"hidden_size": shape.width, "intermediate_size": shape.ffn, "num_hidden_layers": shape.layers}
        heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
        config = transformers.LlamaConfig(vocab_size=shape.vocab, **sizes, **heads, use_cache=False)
        with torch.device(device):
            self.model = transformers.LlamaForCausalLM(config)
            self.tokens = torch.randint(shape.vocab, (job.train.batch, shape.context))
        if (count := self.model.num_parameters()) != shape.parameters():
            raise AssertionError(f"The peer has {count:,} parameters, and our model {shape.parameters():,}.")
        self.device, self.optimizer = device, _adamw(self.model)
        self.compiled, self.rows = torch.compile(self.model), len(self.tokens) // 2
        if device == "cuda":
            torch.cuda.set_per_process_memory_fraction(_CARD_SHARE)
        while not self._fits():
            self.rows //= 2

    def _fits(self) -> bool:
        try:
            for _ in range(2):  # The optimiser's state comes with the first step.
                self.step(compiled=False)
        except torch.OutOfMemoryError:
            if self.rows == 1:
                raise
            self.optimizer.zero_grad()
            return False
        return True

    def step(self, compiled: bool) -> None:
        for tokens in self.tokens.split(self.rows):
            with torch.autocast(self.device, torch.bfloat16):
                loss = (self.compiled if compiled else self.model)(tokens, labels=tokens).loss
            (loss * self.rows / len(self.tokens)).backward()
        _update(self.model, self.optimizer)


_llama = functools.cache(_Llama)


def prepare_llama(setup: Setup, compiled: bool) -> dict[str, Any]:
    with _as_a_user_would(setup):
        (peer := _llama(setup.device)).step(compiled)
    torch.cuda.empty_cache()
    return {"micro_batch": peer.rows}


def llama(setup: Setup, compiled: bool) -> dict[str, Any]:
    with _as_a_user_would(setup):
        peer = _llama(setup.device)
        return _timed(lambda: peer.step(compiled), setup.device) | peer.work | {"micro_batch": peer.rows}


def mesh(setup: Setup, width: int, points: int) -> dict[str, Any]:
    job = jobs.mesh(setup.device, width, points)
    model, arrays = Transolver(Shape(6, 1, **job["model"])).to(setup.device), np.load(job["data"]["val"])
    features, targets = (
        torch.tensor(each[None], dtype=torch.float32, device=setup.device)
        for each in (np.hstack([arrays["points"], arrays["normals"]]), arrays["cp"][:, None])
    )
    optimizer = _adamw(model)

    def step() -> None:
        with torch.autocast(setup.device, torch.bfloat16):
            outputs = direct_forward(model, features)
        (outputs - targets).square().mean().backward()
        _update(model, optimizer)

    with _as_a_user_would(setup):
        return _timed(step, setup.device)


@contextlib.contextmanager
def _as_a_user_would(setup: Setup) -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        with torch.compiler.set_stance(force_backend=setup.backend):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _update(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _timed(step: Callable[[], None], device: str) -> dict[str, Any]:
    timer = StepTimer(device)
    for number in itertools.count(1):
        step()
        torch.get_device_module(device).synchronize()
        if timer.finished(number):
            break
    return timer.figures()
