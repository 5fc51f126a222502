"""A model's state besides its parameters: its buffers, and what its modules give as `get_extra_state`.

Each worker has its own, as BatchNorm sees only that worker's rows. The leader's are the model's.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.tensor_file import DTYPE_NAMES, bytes_of

_EXTRA_STATE = "_extra_state"
_SERIALISED = ".serialised"
"""Ends the name of what safetensors cannot hold, such as None or a sparse tensor. Its bytes are `torch.save`'s."""


class Buffers:
    """Make it from the model as its task built it. What that rebuilds, such as a table of angles, is not saved."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._as_built = dict(_copy(name, value) for name, value, persistent in _entries(model) if not persistent)

    def copies(self) -> dict[str, torch.Tensor]:
        """On the CPU: the persistent ones, and any other that has changed."""
        copies = (_copy(name, value) for name, value, _ in _entries(self._model))
        return {key: copy for key, copy in copies if not _same(self._as_built.get(key), copy)}

    @contextlib.contextmanager
    def as_saved(self, world: World) -> Iterator[None]:
        """Every worker holds the leader's inside the block, and its own again afterwards. All enter it together."""
        own = self.copies()
        leaders = world.from_leader(own)
        if not world.leads:
            self._restore(leaders, world.device)
        yield
        self._restore(own, world.device)

    @contextlib.contextmanager
    def unchanged(self, device: torch.device) -> Iterator[None]:
        """What the block does to them is undone."""
        own = self.copies()
        yield
        self._restore(own, device)

    def _restore(self, copies: Mapping[str, torch.Tensor], device: torch.device) -> None:
        names = {key.removesuffix(_SERIALISED) for key in copies}
        unchanged = {key: copy for key, copy in self._as_built.items() if key.removesuffix(_SERIALISED) not in names}
        load_buffers(self._model, {**unchanged, **copies}, device)


def load_buffers(model: torch.nn.Module, copies: Mapping[str, torch.Tensor], device: torch.device) -> None:
    """`device` is for those that the model does not hold yet."""
    modules, filled = dict(model.named_modules(remove_duplicate=False)), set()
    for key, copy in copies.items():
        path, _, name = key.removesuffix(_SERIALISED).rpartition(".")
        module, value = modules[path], _value(key, copy)
        if name == _EXTRA_STATE:
            module.set_extra_state(value)
        elif (held := module._buffers.get(name)) is None or value is None:
            _assign(module, name, value if value is None else value.to(device))
        elif _same(held, value):
            filled.add(id(held))
        elif _fits(held, value) and id(held) not in filled:
            held.detach().copy_(value)  # In place, as other modules and the task may hold this tensor too.
            filled.add(id(held))
        else:
            _assign(module, name, value.to(held.device))


def owner_of(key: str) -> str:
    """The name of the module that a saved buffer belongs to."""
    return key.removesuffix(_SERIALISED).rpartition(".")[0]


def _assign(module: torch.nn.Module, name: str, value: torch.Tensor | None) -> None:
    module.register_buffer(name, value, persistent=name not in module._non_persistent_buffers_set)


def _entries(model: torch.nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Each one's name and value, and whether `state_dict` would hold it. `named_buffers` leaves out None."""
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, value in module._buffers.items():
            yield prefix + name, value, value is not None and name not in module._non_persistent_buffers_set
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            yield prefix + _EXTRA_STATE, module.get_extra_state(), True


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.dtype in DTYPE_NAMES


def _copy(name: str, value: Any) -> tuple[str, torch.Tensor]:
    if _is_plain(value):
        return name, torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    torch.save(value.detach().cpu() if isinstance(value, torch.Tensor) else value, file := io.BytesIO())
    return name + _SERIALISED, torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _value(key: str, copy: torch.Tensor) -> Any:
    if key.endswith(_SERIALISED):
        return torch.load(io.BytesIO(copy.numpy().tobytes()), map_location="cpu", weights_only=True)
    return copy.clone()


def _alike(one: Any, other: Any) -> bool:
    return _is_plain(one) and _is_plain(other) and (one.shape, one.dtype) == (other.shape, other.dtype)


def _fits(held: torch.Tensor, value: torch.Tensor) -> bool:
    return _alike(held, value) and held.is_contiguous()


def _same(one: Any, other: Any) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    return _alike(one, other) and torch.equal(bytes_of(one.cpu()), bytes_of(other))
