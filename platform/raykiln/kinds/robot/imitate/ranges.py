"""Automatic domain randomisation: each factor's range grows from its nominal value while the policy copes."""

from collections.abc import Mapping
from typing import NamedTuple

from raykiln import sdk
from raykiln.kinds.robot.imitate.episodes import Episode, draw
from raykiln.kinds.robot.imitate.settings import Randomization, Range

Ranges = Mapping[str, Range]


class Edge(NamedTuple):
    factor: str
    side: int
    """0 is the low end, and 1 the high one."""


def edges_of(limits: Ranges, nominal: Mapping[str, float]) -> list[Edge]:
    """Those that can move."""
    return [Edge(name, side) for name, ends in limits.items() for side in (0, 1) if ends[side] != nominal[name]]


def pinned(ranges: Ranges, edge: Edge) -> dict[str, Range]:
    value = ranges[edge.factor][edge.side]
    return {**ranges, edge.factor: (value, value)}


def training_episode(ranges: Ranges, edges: list[Edge], *key: int) -> Episode:
    """Half of them have one factor at an edge, where the policy has seen least."""
    choice = int(sdk.random_stream(*key, 0).integers(2 * len(edges)))
    return draw(pinned(ranges, edges[choice]) if choice < len(edges) else ranges, *key)


def moved(
    ranges: Ranges, success: Mapping[Edge, float], limits: Ranges, nominal: Mapping[str, float], adr: Randomization
) -> dict[str, Range]:
    """After a round with this success at each edge. An edge stays between its limit and the nominal value."""
    ends = {name: list(each) for name, each in ranges.items()}
    for (name, side), share in success.items():
        outward = (1 if side else -1) * adr.step * (limits[name][1] - limits[name][0])
        value = ends[name][side] + outward * (1 if share >= adr.widen else -1 if share <= adr.narrow else 0)
        least, most = sorted([nominal[name], limits[name][side]])
        ends[name][side] = min(most, max(least, round(value, 12)))  # Ten steps of 0.1 must reach 1.
    return {name: (low, high) for name, (low, high) in ends.items()}
