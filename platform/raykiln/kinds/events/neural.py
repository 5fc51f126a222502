"""A recurrent network that reads some of the events, and gives an intensity whose integral is exact.

After an event that it reads, type k has the rate c[k] + sum over m of b[k, m] * d[m] * exp(-d[m] * s), s later.
A b may be below 0, for a rate that rises while nothing happens. The rate itself stays above 0.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.events.log import Log, latest

_OWN, _WARM_UP = 48, 16
"""A window answers for so many events, and first reads so many before them. Long sequences then run side by side."""
_EVENTS_IN_A_STEP, _WINDOWS_AT_ONCE = 1024, 256
_LEAST_STEPS, _LEAST_EPOCHS = 600, 3


class Network(nn.Module):
    rates: Tensor
    """Of each type, before any event. Rates and decays are in the file's unit, so the weights do not depend on it."""
    decays: Tensor
    may_rise: Tensor
    """0 for coarse times. There all events come at the ends of gaps, and a rising rate would gain for nothing."""

    def __init__(self, types: int, decays: int, width: int) -> None:
        super().__init__()
        self.embedding, self.of_gap = nn.Embedding(types, width), nn.Linear(1, width)
        self.cell, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, types * (1 + 2 * decays))
        self.register_buffer("rates", torch.ones(types, dtype=torch.float64))
        self.register_buffer("decays", torch.ones(decays, dtype=torch.float64))
        self.register_buffer("may_rise", torch.ones(1))

    def start_from(self, rates: np.ndarray, decays: np.ndarray, *, may_rise: bool) -> None:
        self.rates, self.decays, self.may_rise = (
            torch.tensor(rates),
            torch.tensor(decays),
            torch.tensor([1.0 * may_rise]),
        )
        nn.init.zeros_(self.head.weight)
        self.head.bias.data = torch.tensor([-0.7, *[-3.0] * 2 * len(decays)]).repeat(len(rates))

    def forward(self, types: Tensor, gaps: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """c and b after the events at `places` in the flattened windows."""
        pace = torch.log(gaps * self.rates.sum() + 0.1 * self.rates.sum() / self.decays.max()).clamp(max=8).float()
        states = self.cell(self.embedding(types) + self.of_gap(pace[..., None] / 2))[0].flatten(0, 1)[places]
        # An exponential reaches the rates of rare types and quiet sequences in few steps.
        found = self.head(states).unflatten(1, (len(self.rates), -1)).clamp(-14, 7).exp().double()
        steady, falling, rising = (found * self.rates[:, None]).split([1, len(self.decays), len(self.decays)], dim=2)
        rising = rising * self.may_rise
        return steady[..., 0] + rising.sum(2), falling / self.rates.sum() - rising / self.decays


class Terms(NamedTuple):
    events: np.ndarray
    intensities: Tensor
    integrals: Tensor


@dataclass
class Reading:
    """A log, cut into the windows that the network reads."""

    log: Log
    is_read: np.ndarray

    def __post_init__(self) -> None:
        log = self.log
        self.read = np.flatnonzero(flags := self.is_read & log.is_real | log.first)
        self.last_read = np.cumsum(flags) - 1
        """For each event, the last one up to it that is read, as a place in `read`."""
        places, begins = np.arange(len(self.read)), latest(log.first[self.read])
        self.own = np.r_[np.flatnonzero((places - begins) % _OWN == 0), len(places)]
        self.begins = np.maximum(self.own[:-1] - _WARM_UP, begins[self.own[:-1]])
        self.gaps = np.where(log.first[self.read], 0, np.diff(log.times[self.read], prepend=0))
        self.has_past = ~log.first[log.tie_starts]
        self.seen = np.where(self.has_past, self.last_read[log.tie_starts - 1], self.last_read[log.starts])
        """For each event, the last one read at an earlier time."""
        self.first_event: Any = np.searchsorted(self.seen, self.own)

    def __len__(self) -> int:
        return len(self.begins)

    def outputs(
        self, network: Network, windows: np.ndarray, rows: np.ndarray, places: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """c and b after the read events at `places`. `rows` says which of the windows each lies in."""
        begins, ends = self.begins[windows], self.own[windows + 1]
        padded = np.minimum(begins[:, None] + np.arange(length := (ends - begins).max()), ends[:, None] - 1)
        inputs = self.log.types[self.read[padded]], self.gaps[padded], rows * length + places - begins[rows]
        return network(*(torch.tensor(each).to(network.rates.device) for each in inputs))

    def terms(self, network: Network, windows: np.ndarray) -> Terms:
        """Of the events that depend on these windows: each one's intensity, and the integral over its gap."""
        log, (rows, events) = self.log, _ranges(self.first_event[windows], self.first_event[windows + 1])
        base, bursts = self.outputs(network, windows, rows, self.seen[events])
        arrays = (
            log.times[events] - log.times[self.read[self.seen[events]]],
            log.gaps[events],
            log.types[events],
            self.has_past[events],
        )
        since, gaps, types, has_past = (torch.tensor(each).to(base.device) for each in arrays)
        own, decays = (torch.arange(len(events), device=base.device), types), network.decays
        intensities = base[own] + (bursts[own] * decays * torch.exp(-decays * since[:, None])).sum(1)
        faded = torch.exp(-decays * (since - gaps).clamp(min=0)[:, None]) * -torch.expm1(-decays * gaps[:, None])
        # An event that ties with the first has no gap, so a learned rate for it could grow without limit.
        return Terms(
            events,
            torch.where(has_past, intensities, network.rates[types]),
            base.sum(1) * gaps + (bursts.sum(1) * faded).sum(1),
        )

    def _in_batches(self) -> list[np.ndarray]:
        return np.array_split(np.arange(len(self)), -(-len(self) // _WINDOWS_AT_ONCE))

    @torch.no_grad()
    def all_terms(self, network: Network) -> tuple[np.ndarray, np.ndarray]:
        parts = [self.terms(network, windows) for windows in self._in_batches()]
        return torch.cat([each.intensities for each in parts]).cpu().numpy(), torch.cat(
            [each.integrals for each in parts]
        ).cpu().numpy()

    @torch.no_grad()
    def after(self, network: Network, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """c, and what is left of b, just after each of these events."""
        parts = [
            self.outputs(network, each, *_ranges(self.own[each], self.own[each + 1])) for each in self._in_batches()
        ]
        base, bursts = (torch.cat(each).cpu().numpy()[self.last_read[events]] for each in zip(*parts, strict=True))
        since = self.log.times[events] - self.log.times[self.read[self.last_read[events]]]
        return base, bursts * np.exp(-np.outer(since, network.decays.cpu().numpy()))[:, None]


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the numbers of these ranges, and before that which range each is from."""
    rows = np.repeat(np.arange(len(starts)), stops - starts)
    return rows, np.arange(len(rows)) + (stops - np.cumsum(stops - starts))[rows]


class Task(NamedTuple):
    """What a network should add to."""

    reading: Reading
    intensities: np.ndarray
    integrals: np.ndarray
    """Those of the rest of the model."""
    counted: np.ndarray
    """Whether an event's intensity counts. Its gap's integral counts if it is scored."""


def train(network: Network, tasks: tuple[Task, Task], steps: int | str, lr: float) -> sdk.Fitted[Network]:
    """`tasks` are for training and for validation. A sample is a window that has scored events."""
    windows = []
    for task in tasks:
        scored = np.r_[0, np.cumsum(task.reading.log.scored)][task.reading.first_event]
        windows.append(np.flatnonzero(np.diff(scored)))
    sizes = [task.reading.log.counted.sum() / len(each) for task, each in zip(tasks, windows, strict=True)]

    def loss(network: Network, chosen: Tensor, which: Tensor) -> Any:
        task = tasks[split := int(which[0])]
        events, intensities, integrals = task.reading.terms(network, chosen.cpu().numpy())
        arrays = task.intensities, task.integrals, task.counted, task.reading.log.scored
        others, more, counted, scored = (torch.tensor(each[events]).to(integrals) for each in arrays)
        losses = integrals + more - counted * (intensities + others).log()
        return (scored * losses).sum() / (len(chosen) * sizes[split])

    rows, val = ((each, np.full(len(each), split)) for split, each in enumerate(windows))
    batch = max(1, round(_EVENTS_IN_A_STEP / sizes[0]))
    count = steps if isinstance(steps, int) else max(_LEAST_STEPS, _LEAST_EPOCHS * len(windows[0]) // batch)
    return sdk.fit(network, rows, val, loss=loss, steps=count, batch=batch, lr=lr, cosine=True, clip=1.0, patience=60)
