"""Find the parts of a task that load without its function, by drawing each and rebuilding it from that."""

import json
import sys
from typing import Any

import torch

from raykiln.errors import InputError
from raykiln.kinds.torch.batches import leaves
from raykiln.kinds.torch.blueprint import Rebuilding, Unsavable
from raykiln.kinds.torch.built import Built, answer
from raykiln.kinds.torch.description import PARTS, drawn
from raykiln.kinds.torch.loading import Request
from raykiln.kinds.torch.user_code import UserCode
from raykiln.spec.imports import plain_module_name


class Drafts:
    """Make it inside `code.at_home()`, and call `tried` outside, so that the user's modules are imported afresh."""

    def __init__(self, built: Built, request: Request) -> None:
        self._built, self._batch = built, built.on_cpu(built.train, request)
        self._drafts: dict[str, Any] = {}
        self._faults: dict[str, str] = {}
        for name in PARTS:
            try:
                blueprint, drawing = drawn(built, [name])
                self._drafts[name] = json.loads(json.dumps(blueprint)), drawing.tensors | drawing.parameters
            except Unsavable as error:
                self._faults[name] = f"it holds {error}"
            except Exception as error:  # It only costs the export its independence.
                self._faults[name] = f"taking it apart raised {type(error).__name__}: {error}"
        self._output = self._output_of(built.task.model)

    def tried(self, code: UserCode) -> tuple[tuple[str, ...], list[str]]:
        """The parts that can be saved, and a warning for each other."""
        with code.at_home():
            code.function()
            renamed = {plain: each for name, each in sys.modules.items() if (plain := plain_module_name(name)) != name}
            for name, (blueprint, tensors) in self._drafts.items():
                try:
                    part = Rebuilding(tensors, renamed).value(blueprint)[name]
                    if name == "model" and not _same(self._output, self._output_of(part)):
                        self._faults[name] = "a copy of it answers otherwise, as when the function sets a global"
                except Exception as error:
                    cause = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
                    self._faults[name] = f"a copy of it raised {type(cause).__name__}: {cause}"
        advice = "Where it is needed, the task's function is called again, so an export then needs the task's data."
        warnings = [f"The task's `{name}` cannot be saved: {fault}. {advice}" for name, fault in self._faults.items()]
        return tuple(name for name in PARTS if name not in self._faults), warnings

    @torch.no_grad()
    def _output_of(self, model: torch.nn.Module) -> list[Any]:
        self._built.val.reseed("draft")
        return leaves(answer(model.eval(), self._built.caller, self._batch, self._built.code)[0])


def _same(one: list[Any], other: list[Any]) -> bool:
    pairs = ((a, b) for a, b in zip(one, other, strict=True) if isinstance(a, torch.Tensor))
    return all(torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs)
