"""The built-in finite models. Each is a set of parameters that builds one."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from raykiln.engines.rl.settings import Fraction
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.errors import InputError, suggest
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.spec.values import Count, Positive, Settings

_MOST_ENTRIES = 200_000_000
_MOST_BRANCHING = 2000
"""Drawing a Garnet's row takes the square of its length."""

Amount = Annotated[float, Field(ge=0, le=1e50)]


class Example(Settings):
    def shape(self) -> tuple[int, int, int]:
        """States, actions, and the most successors of a row."""
        raise NotImplementedError

    def build(self) -> Mdp:
        raise NotImplementedError


class Garnet(Example):
    """Each state and action has random successors, random probabilities and a reward from 0 to 1."""

    states: Count = 20
    actions: Count = 5
    branching: Count = 5
    seed: Annotated[int, Field(ge=0)] = 0

    def shape(self) -> tuple[int, int, int]:
        return self.states, self.actions, min(self.branching, self.states)

    @model_validator(mode="after")
    def _short_rows(self) -> Self:
        if self.shape()[2] > _MOST_BRANCHING:
            raise InputError.at("env.params.branching", f"is {self.branching:,}. Keep it to {_MOST_BRANCHING:,}.")
        return self

    def build(self) -> Mdp:
        (states, actions, width), random = self.shape(), random_stream(self.seed)
        rows = states * actions
        successors = np.empty((rows, width), dtype=np.int32)
        for column, top in enumerate(range(states - width, states)):  # Floyd's draw without replacement.
            drawn = random.integers(top + 1, size=rows)
            successors[:, column] = np.where((successors[:, :column] == drawn[:, None]).any(axis=1), top, drawn)
        probabilities = random.dirichlet(np.ones(width), rows).ravel()
        return Mdp(random.random((states, actions)), np.arange(rows + 1) * width, successors.ravel(), probabilities)


class Inventory(Example):
    """The state is the stock, and the action an order that arrives at once. Poisson demand that is not met is lost."""

    capacity: Count = 20
    largest_order: Count = 10
    demand: Positive = 4.0
    price: Amount = 2.0
    unit_cost: Amount = 1.0
    order_cost: Amount = 2.0
    holding_cost: Amount = 0.1

    def shape(self) -> tuple[int, int, int]:
        return self.capacity + 1, self.largest_order + 1, self.capacity + 1

    def build(self) -> Mdp:
        stock, orders = np.arange(self.capacity + 1), np.arange(self.largest_order + 1)
        demands = np.exp(stock * math.log(self.demand) - self.demand - [math.lgamma(count + 1) for count in stock])
        left = np.tril(demands[np.abs(stock[:, None] - stock)])  # [on the shelf, left over]
        left[:, 0] = np.maximum(1 - left[:, 1:].sum(axis=1), 0)
        shelf = np.minimum(stock[:, None] + orders, self.capacity)
        unsold = (left @ stock)[shelf]
        costs = self.unit_cost * orders + self.order_cost * (orders > 0) + self.holding_cost * unsold
        return Mdp.from_dense(left[shelf], self.price * (shelf - unsold) - costs)


class MachineReplacement(Example):
    """The state is the wear, and the last one a breakdown. Action 0 runs the machine, and 1 replaces it."""

    levels: Annotated[int, Field(ge=2)] = 10
    wear: Fraction = 0.2
    """The chance that a step adds a level."""
    decline: Fraction = 0.2
    """The share of the output that is gone just before a breakdown."""
    replacement_cost: Amount = 2.0
    breakdown_cost: Amount = 10.0

    def shape(self) -> tuple[int, int, int]:
        return self.levels, 2, 2

    def build(self) -> Mdp:
        levels = np.arange(self.levels)
        rewards = np.stack(
            [1 - self.decline * levels / max(1, self.levels - 2), np.full(self.levels, -self.replacement_cost)], axis=1
        )
        rewards[-1] -= [rewards[-1, 0] + self.breakdown_cost, self.breakdown_cost]
        rows = np.concatenate([2 * levels, 2 * levels, 2 * levels + 1])
        successors = np.concatenate([levels, np.minimum(levels + 1, levels[-1]), 0 * levels])
        return Mdp.from_entries(rewards, rows, successors, np.repeat([1 - self.wear, self.wear, 1], self.levels))


EXAMPLES: dict[str, type[Example]] = {
    "garnet": Garnet,
    "inventory": Inventory,
    "machine-replacement": MachineReplacement,
}


def example(name: str, params: Mapping[str, Any], section: str = "env.params") -> Example:
    try:
        chosen = EXAMPLES[name].model_validate(params)
    except ValidationError as error:
        finding = error.errors()[0]
        key, message = (
            str(finding["loc"][0]),
            f"{finding['msg'].replace('Input should be', 'expected')}, got {finding['input']!r}.",
        )
        if finding["type"] == "extra_forbidden":
            message = f"{name} has no such parameter. {suggest(key, EXAMPLES[name].model_fields)}"
        raise InputError.at(f"{section}.{key}", message) from None
    if (entries := math.prod(chosen.shape())) > _MOST_ENTRIES:
        raise InputError.at(section, f"give a model of {entries:,} transitions. Keep it to {_MOST_ENTRIES:,}.")
    return chosen
