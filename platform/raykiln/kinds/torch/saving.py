"""Find the parts of a task that load without its function, by drawing each and rebuilding it from that."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from raykiln.engines.gradient.tensor_file import bytes_of
from raykiln.errors import InputError
from raykiln.kinds.torch.batches import leaves
from raykiln.kinds.torch.blueprint import Drawing, Rebuilding, Unsavable
from raykiln.kinds.torch.built import Built, answer
from raykiln.kinds.torch.description import PARTS
from raykiln.kinds.torch.loading import Request
from raykiln.kinds.torch.module_globals import globals_read_by, set_globals, values_of
from raykiln.kinds.torch.user_code import UserCode
from raykiln.spec.imports import plain_module_name
from raykiln.spec.secrets import holds_secrets


@dataclass
class _Draft:
    blueprint: str = ""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    fault: str | None = None
    """Why it cannot be saved."""

    @classmethod
    def of(cls, value: Any, drawing: Drawing, secrets: Sequence[str]) -> "_Draft":
        try:
            blueprint = json.dumps(drawing.node(value))
        except Unsavable as error:
            return cls(fault=f"holds {error}")
        except Exception as error:  # It only costs the export its independence.
            return cls(fault=f"raised {type(error).__name__} as it was taken apart: {error}")
        is_secret = holds_secrets("", blueprint.encode(), (json.dumps(each)[1:-1] for each in secrets))
        return cls(blueprint, drawing.tensors | drawing.parameters, "holds a secret" if is_secret else None)

    def is_like(self, other: "_Draft") -> bool:
        pairs = ((each, other.tensors[key]) for key, each in self.tensors.items())
        return self.blueprint == other.blueprint and all(
            (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(_bytes(a), _bytes(b)) for a, b in pairs
        )

    def rebuilt(self) -> Any:
        renamed = {plain: each for name, each in sys.modules.items() if (plain := plain_module_name(name)) != name}
        return Rebuilding(self.tensors, renamed).value(json.loads(self.blueprint))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return bytes_of(tensor.detach().cpu().contiguous())


class Drafts:
    """Make it inside `code.at_home()`, and call `tried` outside, so that the user's modules are imported afresh."""

    def __init__(self, built: Built, request: Request, secrets: Sequence[str]) -> None:
        """`secrets` are values that no saved part may hold."""
        self._built, self._batch = built, built.on_cpu(built.train, request)
        self._parts, self._reads, variables = dict[str, _Draft](), dict[str, list[str]](), dict[str, Any]()
        data = built.task.train, built.task.val
        for name in PARTS:
            self._parts[name] = _Draft.of(getattr(built.task, name), drawing := Drawing(data), secrets)
            read = globals_read_by(drawing.met(), built.code.is_users) if built.code.root else {}
            self._reads[name], variables = list(read), variables | read
        self._globals = {key: _Draft.of(value, Drawing(data), secrets) for key, value in variables.items()}
        self._output = self._output_of(built.task.model)

    def tried(self, code: UserCode) -> tuple[tuple[str, ...], tuple[str, ...], list[str]]:
        """The parts that can be saved, the globals to save with them, and a warning for each other part."""
        with code.at_home():
            code.function()
            fresh = values_of(self._globals)
            changed = {
                key
                for key, draft in self._globals.items()
                if key not in fresh or not draft.is_like(_Draft.of(fresh[key], Drawing(), ()))
            }
            needs = {name: [key for key in keys if key in changed] for name, keys in self._reads.items()}
            faults = {name: fault for name in PARTS if (fault := self._fault(name, needs[name]))}
        advice = "Where it is needed, the task's function is called again, so an export then needs the task's data."
        warnings = [f"The task's `{name}` cannot be saved: {fault}. {advice}" for name, fault in faults.items()]
        saved = tuple(name for name in PARTS if name not in faults)
        return saved, tuple(dict.fromkeys(key for name in saved for key in needs[name])), warnings

    def _fault(self, name: str, keys: Sequence[str]) -> str | None:
        if fault := self._parts[name].fault:
            return f"it {fault}"
        if key := next((each for each in keys if self._globals[each].fault), None):
            return f"it reads {key.partition(':')[2]}, which {self._globals[key].fault}"
        try:
            set_globals({key: self._globals[key].rebuilt() for key in keys})
            part = self._parts[name].rebuilt()
            if name == "model" and not _same(self._output, self._output_of(part)):
                return "a copy of it answers otherwise, as when the function changes a library's settings"
        except Exception as error:
            cause = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
            return f"a copy of it raised {type(cause).__name__}: {cause}"
        return None

    @torch.no_grad()
    def _output_of(self, model: torch.nn.Module) -> list[Any]:
        self._built.val.reseed("draft")
        return leaves(answer(model.eval(), self._built.caller, self._batch, self._built.code)[0])


def _same(one: list[Any], other: list[Any]) -> bool:
    pairs = ((a, b) for a, b in zip(one, other, strict=True) if isinstance(a, torch.Tensor))
    return all(torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs)
