"""A Hawkes process with exponential decays, and the weights that say which events it explains."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, optimize, special

from raykiln import sdk
from raykiln.kinds.events.log import Log

_LEAST_BASE = 0.01
"""Of a type's Poisson rate. With no floor, one event out of the blue could cost any amount."""
_EVENTS_TO_CHOOSE_BY, _CELLS_TO_CHOOSE_BY = 50_000, 1_000_000


def decayed_counts(log: Log, decay: float) -> np.ndarray:
    """For each event and type, the sum of exp(-decay * age) over the events up to it, itself included."""
    # Each row is the one before, faded, plus the event: a system with two diagonals, which LAPACK solves in one pass.
    faded = np.where(log.first, 0, np.exp(-decay * log.gaps))
    own = np.zeros((len(log), log.type_count), order="F")
    own[np.arange(len(log)), log.types] = log.is_real
    return linalg.lapack.dtbtrs(np.stack([np.ones(len(log)), np.r_[-faded[1:], 0]]), own, uplo="L", overwrite_b=True)[0]


def _excitement(log: Log, decay: float) -> tuple[np.ndarray, np.ndarray]:
    """For each event and type: the rate that the strictly earlier events give it, and its integral over the gap."""
    before = decayed_counts(log, decay)[log.tie_starts - 1]
    before[log.first[log.tie_starts]] = 0
    rates = before * (decay * np.exp(-decay * log.gaps[log.tie_starts]))[:, None]
    before *= -np.expm1(-decay * log.gaps)[:, None]
    return rates, before


@dataclass(frozen=True)
class Hawkes:
    base: np.ndarray
    """Each type's rate when nothing has happened."""
    children: np.ndarray
    """[m, k, j] is how many events of type k one of type j sets off, through decay m."""
    decays: np.ndarray

    @classmethod
    def fit(cls, log: Log, decays: np.ndarray) -> Self:
        """Without decays, the Poisson process."""
        rates, count = log.rates(), log.type_count
        if not len(decays):
            return cls(rates, np.zeros((0, count, count)), decays)
        scored = np.flatnonzero(log.counted)
        scored = scored[np.argsort(log.types[scored], kind="stable")]
        features, totals = np.ones((len(scored), 1 + len(decays) * count)), [log.gaps[log.scored].sum()]
        for index, decay in enumerate(decays):
            found, integrals = _excitement(log, decay)
            features[:, 1 + index * count : 1 + (index + 1) * count] = found[scored]
            totals += list(log.scored @ integrals)
        inverse = np.divide(1, totals, out=np.zeros(len(totals)), where=np.array(totals) > 0)
        features *= inverse * totals[0]
        ends = np.searchsorted(log.types[scored], np.arange(count + 1))
        shares = np.array(sdk.map(functools.partial(_shares, features, ends), range(count)))
        weights = shares * inverse * (rates * totals[0])[:, None]
        return cls(weights[:, 0], weights[:, 1:].reshape(count, len(decays), count).swapaxes(0, 1), decays)

    def terms(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        """Each event's own intensity, and the integral of all types' over the gap before it."""
        intensities, integrals = self.base[log.types], self.base.sum() * log.gaps
        for decay, children in zip(self.decays, self.children, strict=True):
            rates, areas = _excitement(log, decay)
            intensities = intensities + np.einsum("ij,ij->i", rates, children[log.types])
            integrals = integrals + areas @ children.sum(0)
        return intensities, integrals

    def still_to_come(self, log: Log, events: np.ndarray) -> np.ndarray:
        """[i, k, m] is the expected children of type k, through decay m, of all that has happened up to event i."""
        found = np.zeros((len(events), log.type_count, len(self.decays)))
        for index, (decay, children) in enumerate(zip(self.decays, self.children, strict=True)):
            found[..., index] = decayed_counts(log, decay)[events] @ children.T
        return found


def _shares(features: np.ndarray, ends: np.ndarray, kind: int) -> np.ndarray:
    """The share of a type's events that each feature accounts for. The likelihood is concave in them."""
    own, count = features[ends[kind] : ends[kind + 1]], features.shape[1]
    if not len(own):
        return np.eye(1, count)[0]

    def loss(shares: np.ndarray) -> tuple[float, np.ndarray]:
        intensities = own @ shares
        return shares.sum() - np.log(intensities).mean(), 1 - (1 / intensities) @ own / len(own)

    start = np.r_[0.5, np.full(count - 1, 0.5 / (count - 1))]
    for _ in range(10):  # EM steps, which are safe far from the optimum and slow near it.
        start *= 1 - loss(start)[1]
    bounds = [(_LEAST_BASE, None), *[(0, None)] * (count - 1)]
    return optimize.minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 200}).x


def log_likelihood(log: Log, intensities: np.ndarray, integrals: np.ndarray) -> float:
    """Of a scored event."""
    return float((np.log(intensities[log.counted]).sum() - integrals[log.scored].sum()) / log.counted.sum())


def time_scales(log: Log, count: int) -> np.ndarray:
    """Decays in equal ratios, from that of ten long gaps to that of the shortest."""
    short, long = np.quantile(log.gaps[log.gaps > 0], [0.01, 0.9])
    return np.geomspace(0.1 / long, 2 / short, count)


def choose_decays(train: Log, val: Log) -> np.ndarray:
    """One decay, a pair, or a spread of them: what is best on the validation events. Long logs give only a part."""
    grid, begin = time_scales(train, 12), val.tie_starts[val.counted.argmax()]
    most = min(_EVENTS_TO_CHOOSE_BY, _CELLS_TO_CHOOSE_BY // train.type_count)
    start = max(0, (train.counted & (train.gaps > 0)).argmax() - most // 10)
    train, val = train.window(start, start + most), val.window(begin - most // 10, begin + most)

    def score(decays: np.ndarray) -> float:
        return log_likelihood(val, *Hawkes.fit(train, decays).terms(val))

    def best(choices: list[np.ndarray], name: str) -> np.ndarray:
        return choices[int(np.argmax(sdk.map(score, choices, name=name)))]

    [single], ratio = best(list(grid[:, None]), "one decay"), grid[1] / grid[0]
    near = [single * ratio ** np.array(powers) for powers in ([0], [-1 / 3], [1 / 3], [-1, 1], [-1.5, 0, 1.5])]
    return best([*near, grid[::2], grid[1::2], grid[1::3]], "several decays")


def weights(integrals: np.ndarray, a: float, b: float) -> np.ndarray:
    """1 where one event was expected in the gap before an event, and less for far fewer or far more."""
    expected = np.maximum(integrals, 1e-300)
    # A short gap weighs as much as the long one with the same value of y * exp(-y).
    short = np.minimum(expected, 1 - 1e-4)
    x = np.where(expected < 1, -special.lambertw(-short * np.exp(-short), -1).real, expected) - 1
    near = np.minimum(x, a)
    return (1 + near) / (1 + near + near**2 / 2) * np.clip((b - x) / (b - a), 0, 1) ** 2
