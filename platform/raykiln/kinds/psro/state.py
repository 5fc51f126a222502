"""All that PSRO carries from one iteration to the next, and its form on disk."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.saved import Saved
from raykiln.kinds.psro.exploration import Buffer
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.play import Neural, Policy, Steps, Tabular, Uniform

Populations = tuple[tuple[Policy, ...], ...]
"""One for each seat, or in a symmetric game one for both. Member i was added by iteration i."""


@dataclass(frozen=True)
class State:
    populations: Populations
    payoffs: np.ndarray
    """The empirical game: [seat, seat 0's member, seat 1's member]."""
    errors: np.ndarray
    """The standard error of each payoff."""
    joint: np.ndarray
    """The meta-solver's probability of each pair of members."""
    history: np.ndarray
    """[iteration, seat, member]: the mixtures so far."""
    buffer: Buffer | None = None
    measures: dict[str, float] = field(default_factory=dict)

    @property
    def iteration(self) -> int:
        return len(self.populations[0]) - 1

    def population(self, seat: int) -> tuple[Policy, ...]:
        return self.populations[seat % len(self.populations)]

    def mixture(self, seat: int) -> np.ndarray:
        return self.joint.sum(axis=1 - seat)

    def saved(self, game: GameSettings) -> Saved:
        arrays = {"payoffs": self.payoffs, "errors": self.errors, "joint": self.joint, "history": self.history}
        if self.buffer:
            columns = {"scores": self.buffer.scores, **self.buffer.steps.columns()}
            arrays |= {f"buffer.{name}": column for name, column in columns.items() if name != "hints"}
        keys: list[list[str]] = [[] for _ in self.populations]
        for seat, population in enumerate(self.populations):
            for index, policy in enumerate(population):
                if isinstance(policy, Neural):
                    arrays |= policy.network.arrays(f"policy.{seat}.{index}")
                elif isinstance(policy, Tabular):
                    arrays[f"policy.{seat}.{index}.choices"] = policy.choices.astype(np.int32)
                    keys[seat] = keys[seat] or list(policy.numbers)
        values: dict[str, Any] = {
            "game": game.model_dump(mode="json"),
            "mixtures": [self.mixture(seat).tolist() for seat in (0, 1)],
            "measures": self.measures,
            "information_states": keys,
        }
        return Saved(values, arrays)

    @classmethod
    def restore(cls, saved: Saved) -> "State":
        arrays, buffer = saved.arrays, None

        def member(name: str, numbers: dict[str, int]) -> Policy:
            if f"{name}.choices" in arrays:
                return Tabular(numbers, arrays[f"{name}.choices"])
            return Neural(network) if (network := Network.from_arrays(arrays, name)).layers else Uniform()

        numbered = [{key: index for index, key in enumerate(keys)} for keys in saved.values["information_states"]]
        populations = tuple(
            tuple(member(f"policy.{seat}.{index}", numbers) for index in range(len(arrays["joint"])))
            for seat, numbers in enumerate(numbered)
        )
        if columns := {name.removeprefix("buffer."): arrays[name] for name in arrays if name.startswith("buffer.")}:
            buffer = Buffer(columns.pop("scores"), Steps(**columns | {"hints": columns["observations"][:, :0]}))
        payoffs, errors, joint, history = (arrays[name] for name in ("payoffs", "errors", "joint", "history"))
        return cls(populations, payoffs, errors, joint, history, buffer, saved.values["measures"])
