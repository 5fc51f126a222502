"""Leave frozen and unused parameters as they are, as plain PyTorch does."""

from collections.abc import Callable, Iterable, Mapping

import torch

from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.sharded import STEP, Shard
from raykiln.errors import TrainingError


class Frozen:
    """The parameters that need no gradient or are not the optimiser's. Making this takes them out of it."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
        handed = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        self.parameters = {
            name: each for name, each in parameters.items() if not (each.requires_grad and each in handed)
        }
        self._taken_out = {name: each for name, each in self.parameters.items() if each in handed}
        for tensor in self.parameters.values():
            tensor.requires_grad_(False)  # Else its gradient would count towards the norm under ZeRO-0 only.
            optimizer.state.pop(tensor, None)
        for group in optimizer.param_groups:
            group["params"] = [tensor for tensor in group["params"] if tensor.requires_grad]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        if not optimizer.param_groups:
            raise TrainingError("Every parameter of the optimiser is frozen. Give it one with requires_grad=True.")

    def require_unchanged(self) -> None:
        for name, tensor in self._taken_out.items():
            if tensor.requires_grad:
                raise TrainingError(
                    f"{name} was frozen when the optimiser was built, and ZeRO cannot take it in later. "
                    "Build it unfrozen, and give its group a rate of 0 until it is to be trained."
                )


class Unused:
    """Undoes the update of each parameter that had no gradient in a step.

    DeepSpeed gives it zeros for one, and so weight decay and momentum would move it.
    """

    def __init__(
        self,
        trained: Mapping[str, torch.Tensor],
        optimizer: torch.optim.Optimizer,
        shards: Callable[[], Iterable[Shard]],
    ) -> None:
        self._names = {id(tensor): name for name, tensor in trained.items()}
        self._optimizer, self._shards = optimizer, shards
        self._used: set[int] = set()
        self._unused: set[str] = set()
        self._before: list[tuple[Shard, torch.Tensor, dict[str, torch.Tensor]]] = []
        self.hooks = [
            each.register_post_accumulate_grad_hook(lambda tensor: self._used.add(id(tensor)))
            for each in trained.values()
        ]
        optimizer.register_step_pre_hook(lambda *_: self._remember())
        optimizer.register_step_post_hook(lambda *_: self._restore())

    def find(self, world: World | None) -> None:
        """Call it after a step's last backward pass, and with the world if its workers may differ in what they use."""
        used = [key in self._used for key in self._names]
        used = [any(each) for each in world.gather(used)] if world else used
        self._unused = {name for name, was_used in zip(self._names.values(), used, strict=True) if not was_used}
        self._used.clear()

    def _remember(self) -> None:
        for shard in self._shards() if self._unused else ():
            if shard.name in self._unused and shard.flat.grad is not None:
                state = {field: values.clone() for field, values in self._state(shard).items()}
                self._before.append((shard, shard.of(shard.flat).clone(), state))

    def _restore(self) -> None:
        while self._before:
            shard, weights, state = self._before.pop()
            shard.of(shard.flat).copy_(weights)
            for field, values in self._state(shard).items():
                values.copy_(state[field] if field in state else torch.zeros_like(values))

    def _state(self, shard: Shard) -> dict[str, torch.Tensor]:
        state = self._optimizer.state.get(shard.flat, {})
        return {field: shard.of(values) for field, values in state.items() if field != STEP}
