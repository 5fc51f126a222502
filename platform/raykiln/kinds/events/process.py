"""Every arm is one sum: a share of a Hawkes process, and perhaps a network."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raykiln.kinds.events import hawkes
from raykiln.kinds.events.hawkes import Hawkes
from raykiln.kinds.events.kind import Residual
from raykiln.kinds.events.log import Log
from raykiln.kinds.events.neural import Network, Reading

_ROWS_AT_ONCE, _WAITS = 1024, 200


class Forecast(NamedTuple):
    probabilities: np.ndarray
    """Of each type being the next."""
    mean_wait: np.ndarray
    median_wait: np.ndarray


@dataclass(frozen=True)
class Process:
    hawkes: Hawkes
    share: float = 1.0
    network: Network | None = None
    residual: Residual | None = None
    """Which events the network reads. With None, all."""

    def weights(self, log: Log, residual: Residual) -> np.ndarray:
        return np.where(log.first, 1, hawkes.weights(self.hawkes.terms(log)[1], residual.a, residual.b))

    def reading(self, log: Log) -> Reading:
        return Reading(log, self.weights(log, self.residual) < self.residual.threshold if self.residual else ~log.first)

    def terms(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        """Each event's intensity, and the integral of all types' over the gap before it."""
        intensities, integrals = self.hawkes.terms(log)
        more = self.reading(log).all_terms(self.network) if self.network else (0, 0)
        return self.share * intensities + more[0], self.share * integrals + more[1]

    def log_likelihood(self, log: Log) -> float:
        return hawkes.log_likelihood(log, *self.terms(log))

    def forecast(self, log: Log, events: np.ndarray, quiet: np.ndarray | None = None) -> Forecast:
        """What follows each of these events and any others at its time, once all has been `quiet` for so long."""
        events, decays = log.tie_ends[events], self.hawkes.decays
        base, bursts = (
            np.tile(self.share * self.hawkes.base, (len(events), 1)),
            self.share * self.hawkes.still_to_come(log, events),
        )
        if self.network:
            more = self.reading(log).after(self.network, events)
            base, bursts, decays = (
                base + more[0],
                np.dstack([bursts, more[1]]),
                np.r_[decays, self.network.decays.cpu().numpy()],
            )
        bursts = bursts if quiet is None else bursts * np.exp(-np.outer(quiet, decays))[:, None]
        starts = range(0, len(events), _ROWS_AT_ONCE)
        parts = (next_event(base[at : at + _ROWS_AT_ONCE], bursts[at : at + _ROWS_AT_ONCE], decays) for at in starts)
        return Forecast(*map(np.concatenate, zip(*parts, strict=True)))


def next_event(base: np.ndarray, bursts: np.ndarray, decays: np.ndarray) -> Forecast:
    """Under the rates base[i, k] + sum of bursts[i, k, m] * decays[m] * exp(-decays[m] * wait).

    The integrals are sums over waits in equal ratios, from one in which nothing happens to one in which all has.
    """
    rate, burst = base.sum(1, keepdims=True), bursts.sum(1)
    fastest = np.maximum(rate[:, 0] + np.abs(burst) @ decays, decays.max(initial=0))
    waits = np.geomspace(1e-7 / fastest, (40 + np.abs(burst).sum(1)) / rate[:, 0], _WAITS, axis=1)
    gone = -np.expm1(-waits[..., None] * decays)
    expected = rate * waits + np.einsum("im,iwm->iw", burst, gone)
    pieces = np.exp(-expected) * waits * np.log(waits[:, 1:2] / waits[:, :1])
    chances = base * pieces.sum(1, keepdims=True) + np.einsum(
        "ikm,im->ik", bursts, np.einsum("iw,iwm->im", pieces, 1 - gone) * decays
    )
    rows, past = np.arange(len(base))[:, None], (expected >= np.log(2)).argmax(1)[:, None] + [-1, 0]
    (low, high), (before, after) = np.log(expected[rows, past]).T, np.log(waits[rows, past]).T
    median = np.exp(before + (after - before) * (np.log(np.log(2)) - low) / (high - low))
    return Forecast(chances / chances.sum(1, keepdims=True), pieces.sum(1), median)
