"""How a table holds its events: from its rows to a log, and back to its own times."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk
from raykiln.kinds.events.kind import Unit
from raykiln.kinds.events.log import Log

_MICROSECONDS = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}


def dates_in(frame: pd.DataFrame, column: str, form: str | None) -> np.ndarray:
    """In UTC, with NaT for a cell that is none."""
    if form is None:
        return sdk.as_dates(frame[column])[0]
    cells = pd.Series(sdk.labels(frame, column, allow_empty=True))
    return pd.to_datetime(cells, format=form, utc=True, errors="coerce").to_numpy("datetime64[us]")


class Layout(BaseModel, frozen=True):
    time: str
    sequence: str | None
    type: str | None
    unit: Unit | None
    """None if the times are numbers."""
    time_format: str | None
    watched_to_the_end: bool
    reader: sdk.Preprocessor | None
    """Its classes are the types."""

    @property
    def types(self) -> tuple[str, ...]:
        return self.reader.classes if self.reader else ("event",)

    @property
    def ticks(self) -> float:
        """Of `times`, in a unit."""
        return _MICROSECONDS[self.unit] if self.unit else 1

    def column_types(self) -> dict[str, Literal["number", "text"]]:
        names = filter(None, [self.sequence, self.type, self.time])
        return {name: "number" if name == self.time and not self.unit else "text" for name in names}

    def times(self, frame: pd.DataFrame) -> np.ndarray:
        """Dates as whole microseconds. Whole numbers stay so, as a float cannot hold Unix nanoseconds."""
        sdk.require_columns(frame, [self.time])
        if not self.unit:
            values = sdk.numbers(frame, [self.time])[:, 0]
            return frame[self.time].to_numpy(np.int64) if pd.api.types.is_integer_dtype(frame[self.time]) else values
        dates = dates_in(frame, self.time, self.time_format)
        usual = "Write a time like 2024-01-31 14:30:00, or set data.time_format to a form like '%d/%m/%Y %H:%M'."
        advice = f"Write a time in the form {self.time_format}." if self.time_format else usual
        sdk.refuse_cells(frame, self.time, np.isnat(dates), advice)
        return dates.astype(np.int64)

    def log(self, frame: pd.DataFrame) -> tuple[Log, np.ndarray]:
        """Also gives each event's row."""
        nothing = np.zeros(len(frame), int)
        sequences = pd.factorize(sdk.labels(frame, self.sequence), sort=True)[0] if self.sequence else nothing
        types = self.reader.y(frame) if self.reader else nothing
        log, rows = Log.of(sequences, self.times(frame), types, len(self.types))
        return replace(log, times=log.times / self.ticks), rows

    def log_to_score(self, frame: pd.DataFrame) -> Log:
        log, rows = self.log(frame)
        if not self.watched_to_the_end:
            return log
        times = self.times(frame)
        return log.with_marks(log.lasts + 1, log.times[log.lasts] + (times.max() - times[rows[log.lasts]]) / self.ticks)

    def later(self, times: np.ndarray, waits: np.ndarray) -> Any:
        """Each time after its wait, as a number or as a date in UTC."""
        if not self.unit:
            return times + waits
        moments = times + (waits * self.ticks).clip(max=1e17).astype(np.int64)
        return np.char.replace(np.datetime_as_string(moments.astype("datetime64[us]"), "ms"), "T", " ")
