"""From tables to logs, and back to the table's own times."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk
from raykiln.kinds.events.kind import EventData, EventsJob, Unit
from raykiln.kinds.events.log import Log

MOST_TYPES = 200
_MICROSECONDS = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}
_FEWEST_GAPS, _ENOUGH_SEQUENCES, _MANY_TIES = 20, 10, 0.2


class Layout(BaseModel, frozen=True):
    """How a table holds its events, as a model remembers it."""

    time: str
    sequence: str | None
    type: str | None
    unit: Unit | None
    """None if the times are numbers."""
    reader: sdk.Preprocessor | None
    """Its classes are the types."""

    @property
    def types(self) -> tuple[str, ...]:
        return self.reader.classes if self.reader else ("event",)

    def column_types(self) -> dict[str, Literal["number", "text"]]:
        return dict.fromkeys(filter(None, [self.sequence, self.type]), "text") | {
            self.time: "text" if self.unit else "number"
        }

    def times(self, frame: pd.DataFrame) -> np.ndarray:
        """Dates as whole microseconds. Whole numbers stay so, as a float cannot hold Unix nanoseconds."""
        sdk.require_columns(frame, [self.time])
        if not self.unit:
            values = sdk.numbers(frame, [self.time])[:, 0]
            return frame[self.time].to_numpy(np.int64) if pd.api.types.is_integer_dtype(frame[self.time]) else values
        dates = sdk.as_dates(frame[self.time])[0]
        sdk.refuse_cells(frame, self.time, np.isnat(dates), "Write a time like 2024-01-31 14:30:00, or remove the row.")
        return dates.astype(np.int64)

    def log(self, frame: pd.DataFrame) -> tuple[Log, np.ndarray]:
        """Also gives each event's row."""
        nothing = np.zeros(len(frame), int)
        sequences = pd.factorize(sdk.labels(frame, self.sequence), sort=True)[0] if self.sequence else nothing
        log, rows = Log.of(
            sequences, self.times(frame), self.reader.y(frame) if self.reader else nothing, len(self.types)
        )
        return replace(log, times=log.times / _MICROSECONDS[self.unit]) if self.unit else log, rows

    def later(self, frame: pd.DataFrame, waits: np.ndarray) -> Any:
        """Each row's time after its wait, written as the table's are. Dates are in UTC."""
        if not self.unit:
            return self.times(frame) + waits
        moments = self.times(frame) + (waits * _MICROSECONDS[self.unit]).clip(max=1e17).astype(np.int64)
        return np.char.replace(np.datetime_as_string(moments.astype("datetime64[us]"), "ms"), "T", " ")


@dataclass(frozen=True)
class Logs:
    layout: Layout
    train: Log
    held_out: dict[str, Log]
    """`val`, and `test` if there is one."""


def _layout(data: EventData, paths: list[Path], warnings: list[str]) -> tuple[Layout, pd.DataFrame]:
    named = [name for names in data.named_columns().values() for name in names]
    header = sdk.column_names(paths[0], data, "data.train")
    chosen = {key: getattr(data, key) for key in ("sequence", "type")}
    for key, name in chosen.items():
        if name == "auto":
            chosen[key] = next((each for each in header if each.casefold() == key and each not in named), "none")
    texts: dict[str, Any] = {name: "text" for name in chosen.values() if name != "none"}
    if data.time in texts or len(texts) < sum(name != "none" for name in chosen.values()):
        raise sdk.InputError.at("data", "names one column twice, among time, sequence and type. Give each its own.")
    if others := [each for each in header if each not in (data.time, *texts)]:
        for key, outcome in (("sequence", "one long sequence"), ("type", "of one type")):
            if getattr(data, key) == "auto" and chosen[key] == "none":
                advice = (
                    f"If one of {', '.join(others[:6])} is the {key}, name it in data.{key}. Else set that to none."
                )
                warnings.append(f"There is no column {key!r}, so the events are {outcome}. {advice}")
    frame = sdk.read_table(paths, data, columns=[data.time, *texts], types=texts, key="data.train")
    if len(frame) < _FEWEST_GAPS:
        raise sdk.InputError.at(
            "data.train", f"{paths[0]} has {len(frame)} events, which is too few. Give {_FEWEST_GAPS} or more."
        )
    sequence, kind = (None if name == "none" else name for name in chosen.values())
    if (count := len(set(sdk.labels(frame, kind))) if kind else 1) > MOST_TYPES:
        raise sdk.InputError.at(
            "data.type", f"{kind!r} has {count:,} values, and the most is {MOST_TYPES}. Merge the rare ones."
        )
    reader = sdk.Preprocessor.of_classes(kind, sdk.labels(frame, kind)) if kind else None
    unit = data.time_unit if sdk.as_numbers(frame[data.time])[1].any() else None
    if unit is None:
        data.refuse_if_set("data", "time_unit", because=f"is for dates, and {data.time!r} holds numbers")
    return Layout(time=data.time, sequence=sequence, type=kind, unit=unit, reader=reader), frame


def split(log: Log, fraction: float) -> tuple[Log, Log]:
    """By sequence. A few long ones are cut by time instead, and their validation events see the whole history."""
    lengths = np.bincount(log.starts)[log.starts]
    if (lengths[log.first] > 1).sum() >= _ENOUGH_SEQUENCES and lengths.max() < len(log) / 2:
        held_out = sdk.hold_out(len(log), fraction, groups=log.starts, strata=lengths > 1)
        return log.part(~held_out), log.part(held_out)
    late = log.tie_starts - log.starts >= (1 - fraction) * lengths
    return log.part(~late), replace(log, scored=log.scored & late)


def preflight(job: EventsJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    data, warnings, files = job.data, list[str](), sdk.table_files(job.data)
    layout, frame = _layout(data, files.pop("train"), warnings)
    logs = {"train": layout.log(frame)[0]}
    if not data.val:
        logs["train"], logs["val"] = split(logs["train"], data.val_fraction)
    types = layout.column_types()
    for name, paths in files.items():
        rows = sdk.read_table(paths, data, columns=types, types=types, key=f"data.{name}")
        if not len(rows):
            raise sdk.InputError.at(f"data.{name}", f"{paths[0]} has no events. Give some, or remove it.")
        logs[name] = layout.log(rows)[0]
    for name, log in logs.items():
        if (gaps := np.count_nonzero(log.gaps[log.scored])) < (fewest := _FEWEST_GAPS // 2 if name == "train" else 1):
            problem = f"leaves {gaps} gaps between a sequence's events for {name}, and that needs {fewest}."
            raise sdk.InputError.at(
                f"data.{name if name in files else 'train'}",
                f"{problem} Check data.time and data.sequence, or add events.",
            )
    train = logs.pop("train")
    if (tied := train.tied_share()) > _MANY_TIES:
        warnings.append(
            f"{tied:.0%} of the events have the time of the one before. What sets off what within a tie cannot be seen."
        )
    facts = {f"{name}_events": int(log.scored.sum()) for name, log in {"train": train, **logs}.items()}
    facts |= {"train_sequences": int(train.first.sum()), "types": len(layout.types)}
    return sdk.Prepared(sdk.Plan(facts, tuple(warnings)), data=Logs(layout, train, logs))
