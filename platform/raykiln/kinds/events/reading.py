"""Read a job's logs, hold some events out, and say what in them would mislead."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.events.kind import EventData, EventsJob
from raykiln.kinds.events.layout import Layout, dates_in
from raykiln.kinds.events.log import Log

MOST_TYPES = 200
_FEWEST_EVENTS, _FEWEST_GAPS, _ENOUGH_SEQUENCES = 20, 10, 10
_MANY_TIES, _SHORT_SEQUENCE, _HUGE_GAP = 0.2, 10, 0.5
_PACKED_DATES = {6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


class Logs(NamedTuple):
    layout: Layout
    train: Log
    held_out: dict[str, Log]
    """`val`, and `test` if there is one."""


def _columns(data: EventData, header: list[str], warnings: list[str]) -> list[str | None]:
    """Of the sequences and of the types."""
    named, found = [name for names in data.named_columns().values() for name in names], []
    others = [each for each in header if each not in named and each.casefold() not in ("sequence", "type")]
    for key, without in (("sequence", "one long sequence"), ("type", "of one type")):
        if (name := getattr(data, key)) == "auto":
            name = next((each for each in header if each.casefold() == key and each not in named), "none")
            if name == "none" and others:
                advice = f"If one of {', '.join(others[:6])} is the {key}, name it in data.{key}, and else none."
                warnings.append(f"There is no column {key!r}, so the events are {without}. {advice}")
        found.append(None if name == "none" else name)
    if len(used := list(filter(None, [data.time, *found]))) > len(set(used)):
        raise sdk.InputError.at("data", "names one column twice, among time, sequence and type. Give each its own.")
    return found


def _packed_format(frame: pd.DataFrame, name: str) -> str | None:
    """As a number, 20241231 would be 8,870 short of the next day."""
    digits = sdk.labels(frame.head(1), name, allow_empty=True)[0]
    form = _PACKED_DATES.get(len(digits)) if digits.isdecimal() and digits.startswith(("19", "20")) else None
    return form if form and np.isnat(dates_in(frame, name, form)).mean() < 0.01 else None


def _read(data: EventData, paths: list[Path], warnings: list[str]) -> tuple[Layout, pd.DataFrame]:
    sequence, kind = _columns(data, sdk.column_names(paths[0], data, "data.train"), warnings)
    texts: dict[str, Any] = dict.fromkeys(filter(None, [sequence, kind, data.time_format and data.time]), "text")
    frame = sdk.read_table(paths, data, columns=[data.time, *texts], types=texts, key="data.train")
    if len(frame) < _FEWEST_EVENTS:
        raise sdk.InputError.at("data.train", f"{paths[0]} has {len(frame)} events. Give {_FEWEST_EVENTS} or more.")
    reader = sdk.Preprocessor.of_classes(kind, sdk.labels(frame, kind)) if kind else None
    if reader and len(reader.classes) > MOST_TYPES:
        problem = f"{kind!r} has {len(reader.classes):,} values, and the most is {MOST_TYPES}."
        raise sdk.InputError.at("data.type", f"{problem} Merge the rare ones.")
    form = data.time_format or _packed_format(frame, data.time)
    if not (unit := data.time_unit if form or sdk.as_numbers(frame[data.time])[1].any() else None):
        data.refuse_if_set("data", "time_unit", because=f"is for dates, and {data.time!r} holds numbers")
    times: dict[str, Any] = {"time": data.time, "unit": unit, "time_format": form}
    return Layout(sequence=sequence, type=kind, reader=reader, watched_to_the_end=data.end == "log", **times), frame


def _doubts(layout: Layout, frame: pd.DataFrame) -> Iterator[str]:
    log, rows = layout.log(frame)
    yield from layout.reader.warnings if layout.reader else ()
    if (tied := log.tied_share()) > _MANY_TIES:
        yield f"{tied:.0%} of the events have the time of the one before, and within a tie none can set off another."
    if (longest := log.gaps.max()) > _HUGE_GAP * log.gaps.sum() and len(log) > 5 * _FEWEST_EVENTS:
        lines = ("{}:{}".format(*frame.index[each]) for each in rows[log.gaps.argmax() + np.array([-1, 0])])
        problem = f"The gap between {' and '.join(lines)} is {longest / log.gaps.sum():.0%} of all the time."
        yield f"{problem} If one is a placeholder, remove it: it makes all other events look like bursts."
    if len(log) < _SHORT_SEQUENCE * log.first.sum() and not layout.watched_to_the_end:
        problem = "The sequences are short, and the silence after each one's last event does not count."
        yield f"{problem} If they were watched until the log ends, set data.end to log, or the waits are too short."


def split(log: Log, fraction: float) -> tuple[Log, Log]:
    """By sequence. A few long ones are cut by time instead, and their validation events see the whole history."""
    lengths = np.bincount(log.starts)[log.starts]
    if (lengths[log.first] > 1).sum() >= _ENOUGH_SEQUENCES and lengths.max() < len(log) / 2:
        held_out = sdk.hold_out(len(log), fraction, groups=log.starts, strata=lengths > 1)
        return log.part(~held_out), log.part(held_out)
    if log.is_real.all():
        late = log.tie_starts - log.starts >= (1 - fraction) * lengths
    else:  # They end together, and are cut together, so that training sees their silences up to the cut.
        ends = log.times[log.lasts][np.cumsum(log.first) - 1]
        cuts = ends - np.quantile((ends - log.times)[log.is_real], fraction)
        late = (log.times > cuts) | ~log.is_real
        crossing = np.flatnonzero(late & ~log.first & ~np.roll(late, 1))
        log, late = log.with_marks(crossing, cuts[crossing]), np.insert(late, crossing, False)
    return log.part(~late), replace(log, scored=log.scored & late)


def preflight(job: EventsJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    data, warnings, files = job.data, list[str](), sdk.table_files(job.data)
    layout, frame = _read(data, files.pop("train"), warnings)
    logs, types = {"train": layout.log_to_score(frame)}, layout.column_types()
    if not data.val:
        logs["train"], logs["val"] = split(logs["train"], data.val_fraction)
    for name, paths in files.items():
        if not len(rows := sdk.read_table(paths, data, columns=types, types=types, key=f"data.{name}")):
            raise sdk.InputError.at(f"data.{name}", f"{paths[0]} has no events. Give some, or remove it.")
        logs[name] = layout.log_to_score(rows)
    for name, log in logs.items():
        if (gaps := np.count_nonzero(log.gaps[log.counted])) < (fewest := _FEWEST_GAPS if name == "train" else 1):
            problem = f"leaves {gaps} gaps between a sequence's events for {name}, and that needs {fewest}."
            key = f"data.{name if name in files else 'train'}"
            raise sdk.InputError.at(key, f"{problem} Check data.time and data.sequence, or add events.")
    facts = {f"{name}_events": int(log.counted.sum()) for name, log in logs.items()}
    facts |= {"train_sequences": int(logs["train"].first.sum()), "types": len(layout.types)}
    plan = sdk.Plan(facts, (*warnings, *_doubts(layout, frame)))
    return sdk.Prepared(plan, data=Logs(layout, logs.pop("train"), logs))
