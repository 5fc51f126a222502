"""A point process, as a model that reads tables of events."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch

from raykiln import sdk
from raykiln.kinds.events.hawkes import Hawkes
from raykiln.kinds.events.kind import Residual
from raykiln.kinds.events.neural import Network
from raykiln.kinds.events.process import Process
from raykiln.kinds.events.reading import Layout


@dataclass(eq=False)
class EventModel(sdk.Model):
    layout: Layout
    process: Process
    residual: Residual

    BATCH_ROWS = None

    def predict(self, batch: pd.DataFrame, *, last: bool = False) -> pd.DataFrame:
        """What follows each row's event. With `last`, only what follows each sequence."""
        layout, frame = self.layout, sdk.as_table(batch)
        log, rows = layout.log(frame)
        events = np.flatnonzero(np.r_[log.first[1:], True]) if last else np.arange(len(log))
        events = events[np.argsort(rows[events])]
        found, frame = self.process.forecast(log, events), frame.iloc[rows[events]].reset_index(drop=True)
        types = (
            layout.reader.predictions(found.probabilities)
            if layout.reader
            else pd.DataFrame({"prediction": "event"}, frame.index)
        )
        times = {
            "next_time": layout.later(frame, found.mean_wait),
            "wait": found.mean_wait,
            "median_wait": found.median_wait,
        }
        own = pd.DataFrame(times | {"weight": self.process.weights(log, self.residual)[events]})
        named = frame[list(filter(None, [layout.sequence, layout.time]))]
        return pd.concat(
            [named.rename(columns=lambda name: f"input_{name}" if name in (*types, *own) else name), types, own], axis=1
        )

    def evaluate(self, batches: Iterable[pd.DataFrame]) -> Mapping[str, Any]:
        """The files are one log, as in training."""
        frames = [
            each[list(self.column_types())] for each in map(sdk.as_table, batches) if len(self.layout.log(each)[0])
        ]
        log = self.layout.log(pd.concat(frames))[0]
        if not log.scored.any():
            raise sdk.InputError("No sequence has a second event, and a first one is not scored. Give longer ones.")
        return {"log_likelihood": self.process.log_likelihood(log), "events": int(log.scored.sum())}

    def save(self, folder: sdk.Store) -> None:
        process, network = self.process, self.process.network
        values = {"layout": self.layout.model_dump(), "residual": self.residual.model_dump(), "share": process.share}
        values |= {"reads_all": process.residual is None, "width": network and network.cell.hidden_size}
        weights = {
            f"network.{name}": each.cpu().numpy() for name, each in (network.state_dict() if network else {}).items()
        }
        sdk.Saved(values, vars(process.hawkes) | weights).write(folder)

    @classmethod
    def load(cls, folder: sdk.Store) -> Self:
        saved, network = sdk.Saved.read(folder), None
        values, arrays, residual = saved.values, saved.arrays, Residual(**saved.values["residual"])
        if values["width"]:
            with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's draws as they were.
                network = Network(len(arrays["base"]), len(arrays["network.decays"]), values["width"]).eval()
            network.load_state_dict({name: torch.tensor(arrays[f"network.{name}"]) for name in network.state_dict()})
        hawkes = Hawkes(arrays["base"], arrays["children"], arrays["decays"])
        process = Process(hawkes, values["share"], network, None if values["reads_all"] else residual)
        return cls(Layout.model_validate(values["layout"]), process, residual)

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        return self.layout.column_types()

    def example(self) -> pd.DataFrame:
        layout = self.layout
        times = ["2026-01-01 08:00:00", "2026-01-01 09:00:00"] if layout.unit else [0.0, 1.0]
        named = {layout.sequence: "a", layout.type: layout.types[0], layout.time: times}
        return pd.DataFrame({name: cells for name, cells in named.items() if name})

    def use_gpu(self) -> None:
        if self.process.network and (gpu := sdk.current_gpu()):
            self.process.network.to(gpu)
