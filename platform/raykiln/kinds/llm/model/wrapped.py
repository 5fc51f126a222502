"""Any causal model of `transformers`, called as our own `Transformer` is."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raykiln.engines.gradient.products import Linear
from raykiln.errors import InputError
from raykiln.kinds.llm.model.loss import IGNORED, chunked_loss
from raykiln.kinds.llm.model.shape import AnyShape

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_PROBED_TOKENS = 6
_LARGE_LOSS = 1e9


@dataclass(frozen=True)
class Traits:
    """Shortcuts that suit most architectures. `find_traits` tries them on the model, and assumes none."""

    one_head: bool = False
    """The logits come from one call of a linear head, which can then skip the tokens that are not scored."""
    plain_head: bool = False
    """They are its product, with no bias, scale or cap, so the loss can be formed in chunks."""
    packs: bool = False
    """Rows that share a line do not see each other, where the positions start again."""


class _Head(Linear):
    scoring: Callable[[Tensor], Tensor] | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        """The loss is inside the module's call, as that is when ZeRO-3 has gathered its weight."""
        return self.scoring(hidden) if self.scoring else super().forward(hidden)


class Wrapped(nn.Module):
    def __init__(self, network: Any, shape: AnyShape) -> None:
        super().__init__()
        self.network, self.shape, self.traits = network.eval(), shape, Traits()
        self.blocks: dict[str, str] = {}
        """Each parameter's block type."""
        self.balance = 0.0
        """The weight of the loss that spreads tokens over a mixture's experts."""
        if type(head := network.get_output_embeddings()) is Linear:
            head.__class__ = _Head
        self._accepted = set(inspect.signature(network.forward).parameters)

    def train(self, mode: bool = True) -> "Wrapped":
        """The network stays in eval mode: dropout would make the answer depend on the workers and the packing."""
        self.training = mode
        return self

    @property
    def longest_line(self) -> int | None:
        """Of rows that are packed. Some models have a causal mask of their context's size."""
        return self.shape.context if self.traits.packs else None

    def layers(self) -> list[nn.Module]:
        stacks = [each for each in self.network.get_decoder().modules() if isinstance(each, nn.ModuleList)]
        return list(max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()), default=[]))

    def recompute_layers(self) -> None:
        for layer in self.layers():
            layer.forward = functools.partial(_recomputed, layer.forward)

    def compile_parts(self) -> None:
        for layer in self.layers():
            layer.compile()

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        cache: list[Any] | None = None,
        *,
        positions: Tensor | None = None,
        exact: bool = False,
    ) -> Tensor:
        """Logits or, given `targets`, the summed cross-entropy in nats. `exact` leaves autocast."""
        if exact and torch.is_autocast_enabled(tokens.device.type):
            with torch.autocast(tokens.device.type, enabled=False):
                return self.forward(tokens, targets, cache, positions=positions)
        if cache is not None:
            return self._continued(tokens, cache)
        options = {"use_cache": False} | ({} if positions is None else {"position_ids": positions})
        if targets is None:
            return self._call(tokens, options).logits
        return self._loss(tokens, targets, options)

    def _call(self, tokens: Tensor, options: dict[str, Any]) -> Any:
        return self.network(input_ids=tokens, return_dict=True, **options)

    def _continued(self, tokens: Tensor, cache: list[Any]) -> Tensor:
        """`cache` holds the tokens so far, and the model's own state if it keeps any."""
        seen, state = (torch.cat([cache[0], tokens], dim=1), cache[1]) if cache else (tokens, {})
        last = {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
        output = self._call(tokens if state else seen, {"use_cache": True, **state, **last})
        name = next((each for each in _CACHE_NAMES if each in self._accepted and each in output), None)
        cache[:] = seen, {name: output[name]} if name else {}
        return output.logits

    def _loss(self, tokens: Tensor, targets: Tensor, options: dict[str, Any]) -> Tensor:
        scored, head, traits = targets != IGNORED, self.network.get_output_embeddings(), self.traits
        balances = bool(self.balance) and torch.is_grad_enabled()
        if traits.plain_head:
            head.scoring = lambda hidden: chunked_loss(hidden[scored], head.weight, targets[scored]).view(1, 1, 1)
        elif traits.one_head:
            head.scoring = lambda hidden: Linear.forward(head, hidden[scored][None])
        try:
            output = self._call(tokens, options | ({"output_router_logits": True} if balances else {}))
        finally:
            head.scoring = None
        if traits.plain_head:
            total = output.logits.sum()
        else:
            logits = output.logits[0] if traits.one_head else output.logits[scored]
            total = functional.cross_entropy(logits.float(), targets[scored], reduction="sum")
        if balances and output.get("router_logits"):
            penalty = self.balance * imbalance(output.router_logits, tokens.shape, self.shape.active_experts)
            total = total + (penalty - penalty.detach())  # The loss that is reported stays the cross-entropy.
        return total

    def find_traits(self, forward: Callable[..., Tensor], device: torch.device) -> Traits:
        """`forward` calls this model. Three lines of two rows each show what a row's logits depend on."""
        size = min(_PROBED_TOKENS, self.shape.context // 2)
        first, second, other = (torch.arange(3 * size, device=device) * 7 + 11).remainder(self.shape.vocab).view(3, -1)
        lines = torch.stack([torch.cat(pair) for pair in ((first, second), (other, second), (first, other))])
        head, products = self.network.get_output_embeddings(), list[Tensor]()
        with (head or self).register_forward_hook(lambda _, inputs, output: products.append(output.clone())):
            logits = forward(lines, exact=True)
        if _gap(logits[0, :size], logits[2, :size]) > 1e-2:
            problem = f"The model, of type {self.shape.family}, lets a token see those after it"
            raise InputError(f"{problem}, so its loss would mean nothing. Give a causal model.")
        one_head = isinstance(head, _Head) and [each.shape[:2] for each in products] == [lines.shape]
        plain_head = one_head and head.bias is None and torch.equal(products[0], logits)
        if plain_head:  # A clamp would leave these logits as they are, and not a loss.
            head.scoring = lambda hidden: torch.full((1, 1, 1), _LARGE_LOSS, device=device)
            plain_head, head.scoring = float(forward(lines, exact=True).sum()) == _LARGE_LOSS, None
        packs = "position_ids" in self._accepted
        if packs:
            packed = forward(lines, positions=torch.arange(size, device=device).repeat(3, 2), exact=True)
            alone = forward(second[None], exact=True)[0]
            packs = _gap(packed[0, size:], packed[1, size:]) < 1e-5 and _gap(packed[0, size:], alone) < 1e-2
        return Traits(one_head, plain_head, packs)


def imbalance(router_logits: tuple[Tensor, ...], size: torch.Size, chosen: int) -> Tensor:
    """The balancing loss of Fedus et al. (2022), for each token, summed.

    It is taken within each line and layer, so that it does not depend on how a batch is cut up.
    """
    odds = torch.stack([each.float().view(*size, -1) for each in router_logits]).softmax(dim=-1)
    picked = torch.zeros_like(odds).scatter_(-1, odds.topk(chosen, dim=-1).indices, 1.0)
    return odds.shape[-1] * (picked.mean(dim=2, keepdim=True) * odds).sum() / len(odds)


def _gap(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().max() / one.abs().max())


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    # The check compares saved shapes, and ZeRO-3 has emptied the weights by then.
    return checkpoint(functools.partial(forward, **options), *inputs, use_reentrant=False, determinism_check="none")
