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
from raykiln.kinds.events.layout import Layout
from raykiln.kinds.events.neural import Network
from raykiln.kinds.events.process import Process

Unseen = Literal["refuse", "skip"]


@dataclass(eq=False)
class EventModel(sdk.Model):
    layout: Layout
    process: Process
    residual: Residual

    BATCH_ROWS = None

    def predict(
        self, batch: pd.DataFrame, *, last: bool = False, now: str | None = None, unseen: Unseen = "refuse"
    ) -> pd.DataFrame:
        """What follows each row's event. With `last` or `now`, only what follows each sequence."""
        layout, frame = self.layout, self._known(batch, unseen)
        log, rows = layout.log(frame)
        events = log.lasts if last or now else np.arange(len(log))
        events = events[np.argsort(rows[events])]
        since = self._since(frame := frame.iloc[rows[events]], now)
        found = self.process.forecast(log, events, (since - layout.times(frame)) / layout.ticks)
        answers = layout.reader.predictions(found.probabilities) if layout.reader else {"prediction": "event"}
        answers = pd.DataFrame(answers, range(len(events))).assign(
            next_time=layout.later(since, found.mean_wait),
            wait=found.mean_wait,
            median_wait=found.median_wait,
            weight=self.process.weights(log, self.residual)[events],
        )
        for name in filter(None, [layout.time, layout.sequence]):
            answers.insert(0, f"input_{name}" if name in answers else name, frame[name].array)
        return answers

    def _since(self, frame: pd.DataFrame, now: str | None) -> np.ndarray:
        """The time from which each row's wait is counted."""
        times = self.layout.times(frame)
        if now is None:
            return times
        try:
            [moment] = self.layout.times(pd.DataFrame({self.layout.time: [now]}))
        except sdk.InputError:
            raise sdk.InputError.at("now", f"is {now!r}. Write it as the times in {self.layout.time!r} are.") from None
        sdk.refuse_cells(frame, self.layout.time, times > moment, f"That is after now={now}. Give a later time.")
        return np.full(len(times), moment)

    def _known(self, batch: Any, unseen: Unseen) -> pd.DataFrame:
        """The rows whose types the model knows."""
        frame, reader = sdk.as_table(batch), self.layout.reader
        sdk.require_columns(frame, self.column_types())
        if reader is None:
            return frame
        column: Any = reader.target_columns[0]
        unknown = column.codes(frame) < 0
        if unseen == "refuse" or unknown.all():
            advice = "The model has no such type." + " unseen=skip leaves those events out." * (unseen == "refuse")
            sdk.refuse_cells(frame, column.name, unknown, advice)
        return frame[~unknown]

    def evaluate(self, batches: Iterable[pd.DataFrame], *, unseen: Unseen = "refuse") -> Mapping[str, Any]:
        """The files are one log, as in training."""
        log = self.layout.log_to_score(
            pd.concat(self._known(each, unseen)[list(self.column_types())] for each in batches)
        )
        if not log.counted.any():
            raise sdk.InputError("No sequence has a second event, and a first one is not scored. Give longer ones.")
        return {"log_likelihood": self.process.log_likelihood(log), "events": int(log.counted.sum())}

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
        dates = pd.date_range("2026-01-01", periods=2, tz="UTC").strftime(layout.time_format or "%Y-%m-%d %H:%M:%S")
        times = dates.tolist() if layout.unit else [0.0, 1.0]
        named = {layout.sequence: "a", layout.type: layout.types[0], layout.time: times}
        return pd.DataFrame({name: cells for name, cells in named.items() if name})

    def use_gpu(self) -> None:
        if self.process.network and (gpu := sdk.current_gpu()):
            self.process.network.to(gpu)
