"""The base of optimisers that need to know whose elements they update, which ZeRO's flat shards hide."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from raykiln.engines.gradient.process_groups import World

STEP = "step"
"""The one piece of an optimiser's state that is not a value for each element."""


@dataclass(frozen=True)
class Shard:
    """A run of one parameter's elements, in row-major order, that this worker's optimiser updates."""

    name: str
    start: int
    length: int
    flat: torch.Tensor
    """The tensor that the optimiser knows, which may hold parts of many parameters."""
    flat_start: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of these elements in `flat`, or in a piece of optimiser state that is shaped like it."""
        return tensor.detach().view(-1)[self.flat_start : self.flat_start + self.length]


@dataclass(frozen=True)
class Part:
    """One tensor of the optimiser. Every worker has its own cut of it, and steps the parts in the same order."""

    flat: torch.Tensor
    names: list[str]
    """The parameters in it, on any worker."""
    shards: list[Shard]
    """Those on this one."""


class ShardedOptimizer(torch.optim.Optimizer):
    """An ordinary optimiser, until `spread` tells it that its tensors are shards.

    State with one value per element goes in `state`. Any other goes in `whole_state`, which is the same on all workers.
    """

    def __init__(self, model: torch.nn.Module, groups: Iterable[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(list(groups), defaults)
        named = dict(model.named_parameters())
        self.shapes = {name: tensor.shape for name, tensor in named.items()}
        self._parts: dict[torch.Tensor, Part] = {
            each: Part(each, [name], [Shard(name, 0, each.numel(), each, 0)]) for name, each in named.items()
        }
        self.world: World | None = None
        """None while this worker holds every element."""
        self.cut: set[str] = set()
        """The parameters that no worker holds whole."""
        self.bf16 = False
        self.device: torch.device | None = None
        self.whole_state: dict[str, torch.Tensor] = {}
        """Flat tensors, by parameter."""

    def spread(self, parts: list[Part], world: World, *, bf16: bool) -> None:
        """All workers call this together."""
        self._parts, self.bf16, self.device = {part.flat: part for part in parts}, bf16, world.device
        held = {shard.name: shard.length for part in parts for shard in part.shards}
        lengths = world.gather_objects(held)
        whole = {name: self.shapes[name].numel() for part in parts for name in part.names}
        self.cut = {name for name, size in whole.items() if all(each.get(name) != size for each in lengths)}
        self.world = None if all(each == whole for each in lengths) else world

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group, part in self._stepped():
            self.update(group, part, self.state[part.flat])

    def update(self, group: dict[str, Any], part: Part, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _stepped(self) -> Iterator[tuple[dict[str, Any], Part]]:
        # DeepSpeed calls `step` once for each flat tensor, with the others taken out of the groups.
        for group in self.param_groups:
            yield from ((group, self._parts[flat]) for flat in group["params"] if flat.grad is not None)


def moment(state: dict[str, Any], field: str, like: torch.Tensor) -> torch.Tensor:
    if field not in state:
        state[field] = torch.zeros_like(like)
    tensor: torch.Tensor = state[field]
    return tensor
