"""The user's task, built and checked. The preflight and every worker each have their own."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from raykiln.engines.gradient.draws import seed_draws
from raykiln.errors import InputError, suggest
from raykiln.kinds.torch.batches import Caller, describe, leaves, real_type, to_device
from raykiln.kinds.torch.loading import Request, Source
from raykiln.kinds.torch.settings import METRIC_NAME, TorchJob
from raykiln.kinds.torch.user_code import UserCode
from raykiln.torch_task import TorchTask

_SUMMED_SAMPLES = 4


class Built:
    """Make it inside `code.at_home()`."""

    def __init__(self, code: UserCode, params: dict[str, Any], seed: int) -> None:
        seed_draws(torch.device("cpu"), seed, "task")
        self.code, self.task = code, _checked(code.build(copy.deepcopy(params)))
        task, real = self.task, real_type(self.task.model)
        self.widened = _on_the_cpu_in_full(task)
        with code.blamed("taking the data sets' lengths"):
            self.train_size, self.val_size = len(task.train), 0 if task.val is None else len(task.val)
        if not self.train_size or (task.val is not None and not self.val_size):
            raise InputError.at("task", f"`{'val' if self.train_size else 'train'}` is empty. Give it samples.")
        self.train = Source(task.train, "train", seed, task.collate, real, code)
        self.val = Source(task.val, "val", seed, task.collate, real, code)
        self.caller, self.metrics = Caller(task.model, task.target), dict(task.metrics or {})
        if any(map(nn.parameter.is_lazy, (*task.model.parameters(), *task.model.buffers()))):
            self._settle_lazy_layers()

    def first_rows(self, count: int) -> Request:
        return Request(0, tuple(range(min(count, self.train_size))))

    @staticmethod
    def on_cpu(source: Source, request: Request) -> Any:
        """A data set may lie on a GPU."""
        return to_device(source.batch(request), torch.device("cpu"))

    def first_sums(self) -> list[float]:
        """Those of the tensors of the first samples. Another build, or another load, should give the same."""
        sources = ((self.train, self.train_size), (self.val, self.val_size))
        batches = [each.batch(Request(0, tuple(range(min(size, _SUMMED_SAMPLES))))) for each, size in sources if size]
        tensors = (each for each in leaves(batches) if isinstance(each, torch.Tensor))
        return [each.abs().sum(dtype=torch.float64).item() for each in tensors if each.dtype != torch.bool]

    def _settle_lazy_layers(self) -> None:
        model = self.task.model
        modes = {module: module.training for module in model.modules()}
        with torch.no_grad():
            answer(model.eval(), self.caller, self.on_cpu(self.train, self.first_rows(2)), self.code)
        for module, training in modes.items():
            module.training = training


def _on_the_cpu_in_full(task: TorchTask) -> bool:
    """Whether the model had weights in half precision, in which small updates would be lost."""
    for name, tensor in task.model.named_parameters():
        if tensor.is_meta:
            raise InputError.at("task", f"{name} is on the meta device. Build the model on the CPU: Raykiln moves it.")
    for module in (task.model, task.loss):
        if isinstance(module, nn.Module):
            module.cpu()
    if halved := any(each.dtype in (torch.float16, torch.bfloat16) for each in task.model.parameters()):
        task.model.float()
    return halved


def answer(
    forward: Callable[..., Any], caller: Caller, batch: Any, code: UserCode, *, blind: bool = False, advice: str = ""
) -> tuple[Any, Any]:
    """The model's output, and the target. `advice` follows the model's error."""
    arguments, options, target = caller.split(batch, blind=blind)
    try:
        return forward(*arguments, **options), target
    except Exception:
        given = [*map(describe, arguments), *(f"{name}={describe(each)}" for name, each in options.items())]
        whole = f"The model got the whole dict, as no key is {caller.first_name}. Name its arguments after the keys."
        with code.blamed(
            f"model({', '.join(given)})", whole if arguments and isinstance(arguments[0], Mapping) else advice
        ):
            raise


def _checked(task: Any) -> TorchTask:
    def refuse(message: str) -> InputError:
        return InputError.at("task", message)

    if not isinstance(task, TorchTask):
        raise refuse(f"the function returned {describe(task)}. Return raykiln.TorchTask(model=…, train=…, loss=…).")
    if not isinstance(task.model, nn.Module):
        raise refuse(f"`model` is a {type(task.model).__name__}. Give an instance of torch.nn.Module.")
    if isinstance(task.model, nn.DataParallel | torch.jit.ScriptModule) or hasattr(task.model, "_orig_mod"):
        raise refuse("`model` is wrapped or compiled. Give the plain module: see resources.workers and train.compile.")
    for name in ("collate", "prepare"):
        if not callable(getattr(task, name) or len):
            raise refuse(f"`{name}` is a {type(getattr(task, name)).__name__}. Give a function.")
    for name, data in {"train": task.train, "val": task.train if task.val is None else task.val}.items():
        if isinstance(data, DataLoader):
            raise refuse(f"`{name}` is a DataLoader. Give its data set: train.batch and `collate` make the batches.")
        if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise refuse(f"`{name}` is a {type(data).__name__}. Give a data set that has len() and [index].")
        if isinstance(data, Mapping) or hasattr(data, "iloc"):
            advice = "Give one split of it." if isinstance(data, Mapping) else "Give a TensorDataset of its values."
            raise refuse(f"`{name}` is a {type(data).__name__}, whose [0] is not a sample. {advice}")
        # It has both, and its two or three parts would be taken for the samples.
        if isinstance(data, tuple) and len(data) <= 3 and all(getattr(each, "ndim", 0) for each in data):
            raise refuse(f"`{name}` is a tuple of arrays. Give torch.utils.data.TensorDataset(inputs, targets).")
    if isinstance(task.loss, type) or not callable(task.loss):
        raise refuse(f"`loss` is {task.loss!r}. Give a function of (output, target), such as nn.CrossEntropyLoss().")
    if isinstance(task.loss, nn.Module):
        own = {id(each) for each in task.model.parameters()}
        if any(each.requires_grad and id(each) not in own for each in task.loss.parameters()):
            raise refuse("`loss` has parameters to train. Make it a part of the model too, or freeze them.")
    if task.metrics and not (hasattr(task.metrics, "items") and all(map(callable, task.metrics.values()))):
        raise refuse("`metrics` must be a dict, as in {'accuracy': function of (output, target)}.")
    for name in task.metrics or ():
        if name == "loss" or not (isinstance(name, str) and re.fullmatch(METRIC_NAME, name)):
            raise refuse(f"{name!r} cannot name a metric. Use letters, digits and _ - ., and not loss.")
    return task


def require_fit(built: Built, job: TorchJob) -> None:
    """The job asks for nothing that the task lacks."""
    if not built.val_size:
        needing = {"train.patience": job.train.patience, "objective.metric": job.objective.metric != "val/loss"}
        for key, is_set in (needing | {"task": built.metrics}).items():
            if is_set:
                what = "`metrics` need" if key == "task" else "needs"
                raise InputError.at(key, f"{what} a validation set, and the task has none. Give TorchTask a `val`.")
    if job.objective.metric not in (names := [f"val/{name}" for name in ("loss", *built.metrics)]):
        advice = suggest(job.objective.metric, names)
        raise InputError.at("objective.metric", f"the task reports no {job.objective.metric}. {advice}")
    if job.train.zero and real_type(built.task.model) == torch.float64:
        raise InputError.at("train.zero", "cannot shard a model in float64. Set it to 0, or use float32.")
    if job.train.activation_checkpointing and not hasattr(built.task.model, "gradient_checkpointing_enable"):
        advice = "Remove it, and use torch.utils.checkpoint in the model's forward."
        raise InputError.at("train.activation_checkpointing", f"needs a model that knows its layers. {advice}")
