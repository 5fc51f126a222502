"""The torch side of `Network`."""

import itertools
from collections.abc import Sequence

import torch

from raykiln.engines.rl.network import Network
from raykiln.errors import Diverged


class Perceptron(torch.nn.Sequential):
    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, last_gain: float) -> None:
        linear = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise([inputs, *hidden, outputs])]
        super().__init__(*[part for layer in linear[:-1] for part in (layer, torch.nn.Tanh())], linear[-1])
        self._last_gain = last_gain
        self.restart()

    def _linear(self) -> list[torch.nn.Linear]:
        return [part for part in self if isinstance(part, torch.nn.Linear)]

    @torch.no_grad()
    def restart(self) -> None:
        """Fresh weights, drawn on the CPU so that a seed means the same on every device."""
        for layer in self._linear():
            gain = self._last_gain if layer is self[-1] else 2**0.5
            layer.weight.copy_(torch.nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            layer.bias.zero_()

    def frozen(self, rate_key: str) -> Network:
        """A copy that later training leaves alone. `rate_key` is the setting to blame if it is not finite."""
        layers = [(layer.weight.T, layer.bias) for layer in self._linear()]
        network = Network(tuple((w.numpy(force=True).copy(), b.numpy(force=True).copy()) for w, b in layers))
        if not network.finite():
            raise Diverged(f"Training diverged: a network's weights are not finite. Lower {rate_key}.")
        return network
