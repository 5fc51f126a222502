"""The preflight of a `torch` job: build the task, take one step, and say what the worker count would change."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from unittest import mock
from warnings import catch_warnings, filterwarnings

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raykiln.engines.gradient.draws import keeping_the_generators
from raykiln.engines.gradient.settings import micro_batches
from raykiln.kinds.torch.answers import Meaning, class_names
from raykiln.kinds.torch.batches import map_tensors
from raykiln.kinds.torch.built import Built, answer, require_fit
from raykiln.kinds.torch.forms import Form
from raykiln.kinds.torch.loading import Request, epoch_order, generator_states
from raykiln.kinds.torch.narrow_layers import on_narrow_layers
from raykiln.kinds.torch.optimizers import make_optimizer, step_savably
from raykiln.kinds.torch.plan import check
from raykiln.kinds.torch.saving import Drafts
from raykiln.kinds.torch.scores import (
    BY_BATCH,
    MOST_KEPT_BYTES,
    layout,
    mean_loss,
    metric_value,
    size_of,
    without_caches,
)
from raykiln.kinds.torch.settings import TorchJob
from raykiln.kinds.torch.training import Findings
from raykiln.kinds.torch.user_code import UserCode
from raykiln.sdk import InputError, Plan, Prepared, Store
from raykiln.storage.store import remembered_digest

_MOST_ROWS = 8
_DESCRIBED_SAMPLES = 32
_MOST_STEPPED = 250_000_000
"""Parameters. The driver's machine may lack the memory for more gradients and moments than that."""
_MOST_NAMED = 8
_UNREPEATABLE = (
    "A sample differs each time that it is loaded, so a resumed run will not match an unbroken one. Draw from the "
    "global generators of torch, NumPy or Python, which are seeded by the sample and the epoch, and not from your own."
)
_WIDENED = "The model's weights are in half precision, and are trained in fp32. For speed, set train.precision=bf16."
_UNSCORED = "The task has no `val`, so nothing is scored and the run keeps its last step's model."


def preflight(job: TorchJob, workers: int, cache: Store) -> Prepared:
    code, train, quick = UserCode(job.task, job.folder), job.train, check(job, workers)
    with keeping_the_generators(), torch.enable_grad():
        with code.at_home():
            built = Built(code, job.params, job.seed)
            require_fit(built, job)
            sums, steps = built.first_sums(), train.steps_over(built.train_size)
            warnings = [_UNREPEATABLE] * (repr(sums) != repr(built.first_sums()))
            if (warmup := job.optimizer.warmup(steps)) >= steps:
                raise InputError.at("optimizer.warmup_steps", f"is {warmup}, and the run has {steps} steps. Lower it.")
            rows = len(_cuts(job, workers)[0])
            probe = _Probe(built, request := _some(built.train_size, min(_MOST_ROWS, rows), job.seed))
            numbers = _plain_numbers(built.task.model)
            probe.step(job)
            warnings += _on_unsaved_state(numbers, _plain_numbers(built.task.model))
            form, meaning = probe.describe(job)
            warnings += probe.score()
            warnings += on_narrow_layers(built, request, job.seed) if meaning.sort == "values" else []
            drafts = Drafts(built, request, [os.environ.get(name, "") for name in job.secret_names()])
        saved, variables, unsaved = drafts.tried(code)

    facts = quick.facts | {
        "parameters": sum(each.numel() for each in built.task.model.parameters()),
        "train_samples": built.train_size,
        "val_samples": built.val_size,
        "steps": steps,
        "epochs": round(steps / train.epoch_steps(built.train_size), 2) if train.steps else train.planned_epochs(),
    }
    if probe.dependent:
        more = len(probe.dependent) - _MOST_NAMED
        named = ", ".join(probe.dependent[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
        facts["varies_with_workers"] = named
        warnings += _on_worker_counts(job, named, probe.normalises)
    warnings += [_WIDENED] * built.widened + [_UNSCORED] * (not built.val_size)
    parts = {str(path): remembered_digest(path) for path in job.local_files().get(job.folder, [])}
    parts |= {"the length of `train`": str(built.train_size), "the length of `val`": str(built.val_size)}
    fingerprint = hashlib.sha256(" ".join(parts.values()).encode()).hexdigest()
    findings = Findings(
        built.train_size, sums, probe.draws_in_backward, asdict(form), asdict(meaning), saved, variables
    )
    weights = [each.numel() for each in built.task.model.parameters()]
    elements = max([probe.widest_output * rows // len(request.indices), *weights])
    return Prepared(Plan(facts, (*warnings, *unsaved), elements), fingerprint, findings, parts)


def _plain_numbers(model: nn.Module) -> dict[str, str]:
    return {
        f"{path or 'model'}.{name}": repr(value)
        for path, layer in model.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and name != "training"
    }


def _on_unsaved_state(before: dict[str, str], after: dict[str, str]) -> list[str]:
    changed = [name for name in before if after.get(name) != before[name]]
    found = f"A training step changes {', '.join(changed[:_MOST_NAMED])}, which no checkpoint holds"
    outcome = "A resumed run and the loaded model get the value from before training"
    return [f"{found}. {outcome}. Keep it in a buffer, with register_buffer."] * bool(changed)


def _on_worker_counts(job: TorchJob, named: str, normalises: bool) -> list[str]:
    if (counts := job.worker_counts()) == [1]:
        return []
    statistics = " BatchNorm's saved statistics are those of the first worker's samples." * normalises
    if all(_cuts(job, count) == _cuts(job, 1) for count in counts):
        return [f"The worker count changes no gradient, as train.micro_batch is set.{statistics}"] * normalises
    size = math.gcd(*(job.train.batch // count for count in counts))
    advice = f"With train.micro_batch={size}, these workers get the gradients that one does."
    return [f"The worker count changes the result, through {named}. {advice}{statistics}"]


def _cuts(job: TorchJob, workers: int) -> list[range]:
    """The micro-batches of a step, over all workers."""
    share = job.train.batch // workers
    most = share if job.train.micro_batch == "auto" else job.train.micro_batch
    return [rows for rank in range(workers) for rows in micro_batches(range(rank * share, (rank + 1) * share), most)]


def _some(size: int, count: int, seed: int) -> Request:
    return Request(0, tuple(epoch_order(size, seed, 0)[:count].tolist()))


class _Probe:
    def __init__(self, built: Built, request: Request) -> None:
        self._built, self._request, self._model = built, request, built.task.model
        self.dependent: list[str] = []
        """What works on a whole micro-batch, and so gives another answer if the batch is cut in another way."""
        self.draws_in_backward, self.normalises = True, False
        self.widest_output = 0
        """The most elements in a tensor that a layer gave."""

    def _answer(self, batch: Any) -> tuple[Any, Any]:
        return answer(self._model, self._built.caller, batch, self._built.code)

    def _loss(self, output: Any, target: Any) -> Tensor:
        return mean_loss(self._built.task.loss, output, target, self._built.code)

    def step(self, job: TorchJob) -> None:
        built, model = self._built, self._model
        optimizer, batch = make_optimizer(built.task, job, built.code), built.on_cpu(built.train, self._request)
        whole = sum(each.numel() for each in model.parameters()) <= _MOST_STEPPED
        if not model.training:
            model.train()
        with self._noting_layers(), torch.set_grad_enabled(whole):
            output, target = self._answer(batch)
        with catch_warnings():
            # PyTorch only warns, in a worker's log, and the run would succeed with a model that predicts the mean.
            if len(self._request.indices) > 1:
                filterwarnings("error", "Using a target size .* broadcasting", UserWarning)
            loss, before = self._loss(output, target), generator_states()
        if not loss.isfinite():
            found = f"the loss is {loss.item()} before any training, on train{list(self._request.indices)}"
            raise InputError.at("task", f"{found}. Look for NaN in those samples, or a logarithm of 0 in the loss.")
        if not whole:
            return
        if not loss.requires_grad:
            raise InputError.at(
                "task", "the loss has no gradient. Compute it from the output, with no detach or argmax."
            )
        if job.train.zero == 3 and self._loss(map_tensors(Tensor.detach, output), target).requires_grad:
            found = "leaves the parameters in pieces outside the model's forward, and the loss uses one"
            raise InputError.at("train.zero", f"{found}. Have forward return that term, or set it to 2.")
        # Recomputing a layer rewinds the generators, and then puts them back.
        with mock.patch("torch.set_rng_state", wraps=torch.set_rng_state) as rewinding:
            with built.code.blamed("the backward pass"):
                loss.backward()
            for name, tensor in model.named_parameters():
                if tensor.grad is not None and tensor.grad.is_sparse:
                    raise InputError.at("task", f"{name} has a sparse gradient. Build its layer with sparse=False.")
            step_savably(optimizer, built.code)
        model.zero_grad()
        self.draws_in_backward = rewinding.called or generator_states() != before or job.train.activation_checkpointing

    @contextlib.contextmanager
    def _noting_layers(self) -> Iterator[None]:
        """A draw is laid to the innermost layer that was running."""
        names = {layer: name or "the model" for name, layer in self._model.named_modules()}
        running, found, states = list[nn.Module](), dict[nn.Module, None](), generator_states()

        def look() -> None:
            nonlocal states
            if states != (states := generator_states()) and running:
                found[running[-1]] = None

        def enter(layer: nn.Module, *_: Any) -> None:
            look()
            running.append(layer)
            if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
                found[layer], self.normalises = None, True

        def leave(_: nn.Module, inputs: Any, output: Any) -> None:
            look()
            running.pop()
            for part in output if isinstance(output, tuple | list) else [output]:
                if isinstance(part, Tensor):
                    self.widest_output = max(self.widest_output, part.numel())

        with contextlib.ExitStack() as stack:
            for layer in (each for each in names if not isinstance(each, torch.jit.ScriptModule)):
                stack.enter_context(layer.register_forward_pre_hook(enter))
                stack.enter_context(layer.register_forward_hook(leave))
            yield
        self.dependent += [f"{names[layer]} ({type(layer).__name__})" for layer in found]

    @torch.no_grad()
    def describe(self, job: TorchJob) -> tuple[Form, Meaning]:
        built, rows, task = self._built, len(self._request.indices), self._built.task
        self._model.eval()
        output, target = self._answer(batch := built.on_cpu(built.train, self._request))
        loss = self._loss(output, target)
        if rows > 1 and not self._is_a_mean(loss, output, target, rows):
            self.dependent.append("the loss (not a plain mean over samples)")
        # New data is like the validation set, which has no augmentation.
        source, size = (built.val, built.val_size) if built.val_size else (built.train, built.train_size)
        by_name = list(built.caller.split(batch, blind=True)[1])
        used = by_name if by_name or task.collate else None
        form = Form.of(source.samples(_some(size, _DESCRIBED_SAMPLES, job.seed)), task.target, used)
        return form, Meaning.of(output, target, loss, class_names(task.train, form.target_key), task.loss)

    @torch.no_grad()
    def score(self) -> list[str]:
        built = self._built
        if not (rows := min(len(self._request.indices), built.val_size)):
            return []
        self._loss(*(scored := self._answer(built.on_cpu(built.val, Request(0, tuple(range(rows)))))))
        scored = without_caches(scored)
        joins = layout(scored, rows) is not None and size_of(scored) / rows * built.val_size <= MOST_KEPT_BYTES
        for name, metric in built.metrics.items():
            try:
                metric_value(name, metric, scored, built.code)
            except InputError as error:
                if not isinstance(error.__cause__, ValueError):  # AUC may refuse so few samples, and take them all.
                    raise
        return [BY_BATCH] * bool(built.metrics and not joins)

    def _is_a_mean(self, loss: Tensor, output: Any, target: Any, rows: int) -> bool:
        if layout((output, target), rows) is None:
            return True  # There is no telling.

        def row(index: int) -> Any:
            return map_tensors(lambda each: each[index : index + 1] if each.dim() else each, (output, target))

        try:
            return torch.allclose(loss, torch.stack([self._loss(*row(each)) for each in range(rows)]).mean(), rtol=1e-4)
        except InputError:
            return False
