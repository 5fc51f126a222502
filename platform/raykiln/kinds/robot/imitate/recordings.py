"""Read recorded paths of a hand, with their units, into metres, radians and seconds."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.robot.imitate.settings import Recordings

MOST_RECORDINGS, MOST_BYTES = 1000, 256 << 20
_MOST_VALUES = MOST_BYTES // 8
_UNITS = {
    "time": {"s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9},
    "length": {"m": 1, "cm": 1e-2, "mm": 1e-3, "in": 0.0254},
    "angle": {"rad": 1, "deg": math.pi / 180, "°": math.pi / 180},
}
_SPELLED = {"second": "s", "metre": "m", "centimetre": "cm", "millimetre": "mm", "degree": "deg", "radian": "rad"}
_ANY_UNIT = "|".join(unit for units in _UNITS.values() for unit in units)
_WITH_UNIT = re.compile(rf"(.+?)(?:\s*[\[(]\s*([^\d\s].*?)\s*[\])]|[_\s/]+({_ANY_UNIT}))", re.IGNORECASE)


@dataclass(frozen=True)
class Recording:
    name: str
    columns: dict[str, np.ndarray]
    """By role, such as `hand_x`. The time starts at 0, and yaws are unwrapped."""


def _plain(name: str) -> str:
    """So that `Hand X` and `hand.x` are `hand_x`."""
    return re.sub(r"[\s._-]+", "_", name.strip().lower())


def _split(column: str) -> tuple[str, str | None]:
    """`hand_x [mm]`, `hand_x (mm)` and `hand_x_mm` are a name and a unit. `tcp[0]` is a name."""
    if not (found := _WITH_UNIT.fullmatch(column.strip())):
        return _plain(column), None
    unit = (found[2] or found[3]).lower()
    return _plain(found[1]), _SPELLED.get(unit.removesuffix("s").replace("meter", "metre"), unit)


def _columns_of(file: Path, names: Sequence[str], settings: Recordings, actions: Sequence[str]) -> dict[str, str]:
    """The file's column for each role that the scene has a use for."""
    moves = [each for each in actions if each != "grip"]
    needed = ["time", *(f"hand_{each}" for each in moves), *["opening"] * ("grip" in actions)]
    optional = ["object_x", "object_y", *["object_z"] * ("z" in moves), "object_yaw", "episode"]
    given, chosen = dict[str, str](settings.columns.items()), {}
    for role in (*needed, *optional):
        wanted = given.get(role, role)
        found = [each for each in names if each == wanted and role in given]
        found = found or [each for each in names if _split(each)[0] == _plain(wanted)]
        if len(found) > 1:
            problem = f"{file} has both {found[0]!r} and {found[1]!r}."
            raise sdk.InputError.at("recordings", f"{problem} Choose one with recordings.columns.{role}.")
        if found:
            chosen[role] = found[0]
        elif role in needed or role in given or (role in optional[:-2] and chosen.keys() & {"object_x"}):
            advice = f"It has {', '.join(names[:20])}. Name the right one with recordings.columns.{role}."
            raise sdk.InputError.at("recordings", f"{file} has no column {wanted!r}. {advice}")
    if "object_x" not in chosen and (stray := [each for each in chosen if each.startswith("object_")]):
        problem = f"{file} has {chosen[stray[0]]!r}, and no column 'object_x'."
        raise sdk.InputError.at("recordings", f"{problem} Name it with recordings.columns.object_x.")
    return chosen


def _scale(file: Path, role: str, column: str, settings: Recordings) -> float:
    if role == "opening":  # Only its rises and falls count.
        return 1
    sort = "time" if role == "time" else "angle" if role.endswith("yaw") else "length"
    units, own, given = _UNITS[sort], _split(column)[1], getattr(settings.units, sort)
    key, choices = f"recordings.units.{sort}", ", ".join(each for each in units if each.isascii() and each != "sec")
    if own is None and given is None:
        advice = f"Write it in the name, as in '{column} [{next(iter(units))}]', or set {key} to one of {choices}."
        raise sdk.InputError.at("recordings", f"{file} gives no unit for {column!r}. {advice}")
    if own is not None and own not in units:
        raise sdk.InputError.at(
            "recordings", f"{file} has {column!r}, which is no {sort}'s unit. Use one of {choices}."
        )
    if own and given and units[own] != units[given]:
        raise sdk.InputError.at(key, f"is {given}, and {file} has the column {column!r}. Correct one of them.")
    return units[own or given]


def _frame_of(file: Path, settings: Recordings, actions: Sequence[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    if file.suffix.lower() not in (".npz", ".mat"):
        chosen = _columns_of(file, sdk.column_names(file, settings, "recordings.files"), settings, actions)
        types = {column: "text" if role == "episode" else "number" for role, column in chosen.items()}
        return sdk.read_table(file, settings, columns=types, types=types, key="recordings.files"), chosen  # type: ignore[arg-type]
    arrays = sdk.read_arrays(file, _MOST_VALUES)
    chosen = _columns_of(file, list(arrays), settings, actions)
    columns = {name: np.atleast_1d(arrays[name].squeeze()) for name in chosen.values()}
    if len(shapes := {each.shape for each in columns.values()}) > 1 or len(shapes.pop()) > 1:
        found = ", ".join(f"{name} is {each.shape}" for name, each in columns.items())
        raise sdk.InputError.at("recordings", f"In {file}, {found}. Give each array one number for each moment.")
    return pd.DataFrame(columns), chosen


def _recordings_in(file: Path, settings: Recordings, actions: Sequence[str]) -> Iterator[Recording]:
    frame, chosen = _frame_of(file, settings, actions)
    episode = chosen.pop("episode", None)
    scales = [_scale(file, role, column, settings) for role, column in chosen.items()]
    for label, rows in frame.groupby(sdk.labels(frame, episode), sort=False) if episode else [("", frame)]:
        name = f"{file.name}, episode {label}" if episode else file.name
        if len(rows) < 2:
            raise sdk.InputError.at("recordings", f"{name} has under two rows. Give a row for each moment of a path.")
        try:
            values = sdk.numbers(rows, list(chosen.values()))
            advice = "Times must rise. Sort the rows, or tell several recordings apart by a column 'episode'."
            sdk.refuse_cells(rows, chosen["time"], np.append(False, np.diff(values[:, 0]) <= 0), advice)
        except sdk.InputError as error:
            raise sdk.InputError.at(
                "recordings", str(error) if file.name in str(error) else f"{file}: {error}"
            ) from None
        values[:, 0] -= values[0, 0]
        columns = zip(chosen, (values * scales).T, strict=True)
        yield Recording(name, {role: np.unwrap(each) if role.endswith("yaw") else each for role, each in columns})


def files_of(settings: Recordings) -> list[Path]:
    files = sdk.match_files(settings.files, "recordings.files")
    if (size := sum(each.stat().st_size for each in files)) > MOST_BYTES:
        problem = f"take {size >> 20} MiB, and the limit is {MOST_BYTES >> 20}."
        raise sdk.InputError.at("recordings.files", f"{problem} A few good recordings are enough.")
    return files


def read_recordings(settings: Recordings, actions: Sequence[str]) -> list[Recording]:
    """With the columns that a scene of these actions needs."""
    found: list[Recording] = []
    for file in files_of(settings):
        for recording in _recordings_in(file, settings, actions):
            if len(found) == MOST_RECORDINGS:
                raise sdk.InputError.at("recordings.files", f"hold over {MOST_RECORDINGS:,} recordings. Give fewer.")
            found.append(recording)
    if not found:
        raise sdk.InputError.at("recordings.files", "hold no row. Give a row for each moment of a path.")
    return found
