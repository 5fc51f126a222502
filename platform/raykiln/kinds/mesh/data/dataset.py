"""A job's samples: cached, checked against each other, split and measured."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.cases import describe_copy
from raykiln.kinds.mesh.data.conditions import ConditionsTable, read_conditions
from raykiln.kinds.mesh.data.copies import copies_of
from raykiln.kinds.mesh.data.entries import AREA_COLUMNS, Recipe, describe_entry, rows_file
from raykiln.kinds.mesh.data.formats import BadMesh
from raykiln.kinds.mesh.data.layouts import Case
from raykiln.kinds.mesh.data.mesh import flat_axes
from raykiln.kinds.mesh.data.moments import Moments
from raykiln.kinds.mesh.data.parallel import cache_cases
from raykiln.kinds.mesh.data.ranges import Ranges
from raykiln.kinds.mesh.data.reading import naming
from raykiln.kinds.mesh.data.schema import Schema
from raykiln.kinds.mesh.data.settings import DataSettings
from raykiln.storage.store import Store


@dataclass(frozen=True)
class Sample:
    case: Case
    rows_file: Path | Store
    """In a bucket it is the cache entry, so that only a node that reads the rows fetches them."""
    first_row: int
    rows: int
    moments: np.ndarray
    """[3, columns]: counts, means and sums of squares."""
    conditions: dict[str, list[float]]
    form: dict[str, Any]
    """All that must be the same in every sample of a set, by what to call it in a message."""
    surface: bool
    digest: str
    ends: np.ndarray
    """[2, columns]: the lowest and the highest values."""
    pairing: float
    """As in `copies.pairing`."""

    def read(self, part: range) -> np.ndarray:
        """These rows in their own units, as float64 [rows, columns + areas]. No other row is touched."""
        centre = np.pad(self.moments[1], (0, AREA_COLUMNS))
        if not part:
            return np.empty((0, len(centre)))
        offset, span = 4 * len(centre) * (self.first_row + part.start), len(part)
        file = rows_file(self.rows_file) if isinstance(self.rows_file, Store) else self.rows_file
        mapped = np.memmap(file, "<f4", "r", offset, shape=(span, len(centre)))
        rows: np.ndarray = np.asarray(mapped) + centre
        return rows

    def condition_values(self) -> np.ndarray:
        return np.array([value for values in self.conditions.values() for value in values])


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    train: list[Sample]
    val: list[Sample]
    ranges: Ranges
    copies: list[tuple[Path, Path]]
    """The file of each sample that is left out of training, and that of the validation sample which it repeats."""
    former_fingerprint: str | None
    """With those samples in training, as release 0.1.0 had them."""

    def fingerprint(self) -> str:
        return _fingerprint(self.train, self.val, self.schema)

    def inputs(self) -> dict[str, str]:
        """What each file gave, by its path."""
        return {str(each.case.paths[0]): f"{each.digest} {each.conditions}" for each in self.train + self.val}


def _fingerprint(train: list[Sample], val: list[Sample], schema: Schema) -> str:
    parts = [[(each.digest, each.conditions, each.moments.tolist()) for each in part] for part in (train, val)]
    return hashlib.sha256(json.dumps([parts, asdict(schema)]).encode()).hexdigest()


def load_samples(cases: Sequence[Case], data: DataSettings, cache: Store) -> list[Sample]:
    location = None if data.location == "auto" else data.location
    recipe = Recipe(tuple(data.inputs), tuple(data.targets), location, data.coordinates, tuple(data.blocks))
    table = read_conditions(Path(data.conditions_file), data.conditions) if data.conditions_file else None
    if table:
        table.require_own_rows(case.paths[0] for case in cases)
    samples: list[Sample] = []
    for case, key in zip(cases, cache_cases(cases, recipe, cache / "meshes"), strict=True):
        entry, first_row = cache / "meshes" / key, 0
        described = describe_entry(entry)
        for each in described["samples"]:
            with naming(case.paths[0], case.key):
                sample = _sample(case, entry, first_row, each, described["digest"], data, table)
                if samples:
                    _require_same_form(sample, samples[0])
            samples.append(sample)
            first_row += sample.rows
    return samples


def _sample(
    case: Case,
    entry: Store,
    first_row: int,
    each: dict[str, Any],
    digest: str,
    data: DataSettings,
    table: ConditionsTable | None,
) -> Sample:
    found = each["conditions"] | (table.of(case.paths[0]) if table else {})
    conditions = choose_conditions(data.conditions, found, "or give a table in data.conditions_file")
    form = {
        "location": each["location"],
        "components": each["components"] | {name: len(values) for name, values in conditions.items()},
        "computed_normals": each["computed_normals"],
    }
    moments, own_digest = np.array(each["moments"]), f"{digest} {first_row}"
    file = entry if entry.remote else rows_file(entry)
    facts = each["surface"], own_digest, np.array(each["ends"]), each["pairing"]
    return Sample(case, file, first_row, each["rows"], moments, conditions, form, *facts)


def choose_conditions(names: Sequence[str], found: Mapping[str, Any], other_way: str) -> dict[str, list[float]]:
    for name in names:
        if name not in found:
            advice = f"Store it in the file as field data, {other_way}."
            raise BadMesh(f"has no condition {name!r}. It has {', '.join(found) or 'none'}. {advice}")
        if not np.isfinite(found[name]).all():
            raise BadMesh(f"has NaN or infinity in the condition {name!r}. Mend the file, or leave it out.")
    return {name: [float(value) for value in found[name]] for name in names}


def _require_same_form(sample: Sample, first: Sample) -> None:
    own, other, path = sample.form, first.form, first.case.paths[0]
    advice = "Export them alike, or leave one out."
    if own["location"] != other["location"]:
        where = f"has its targets on {own['location']}s, and {path} on {other['location']}s."
        raise BadMesh(f"{where} Set data.location to one of the two.")
    if own["computed_normals"] != other["computed_normals"]:
        has, lacks = ("has no", "has") if own["computed_normals"] else ("has a", "has none")
        raise BadMesh(f"{has} field 'normals', and {path} {lacks}. {advice}")
    for name, count in own["components"].items():
        if count != other["components"][name]:
            raise BadMesh(f"has {count} components in {name!r}, and {path} has {other['components'][name]}. {advice}")


def load_dataset(cases: Sequence[Case], data: DataSettings, cache: Store) -> Dataset:
    samples = load_samples(cases, data, cache)
    train, val = ([each for each in samples if each.case.part == part] for part in ("train", "val"))
    if not val:
        if len(train) < 2:
            raise InputError.at("data.train", "holds one sample, so none can be held out. Add more, or give data.val.")
        count = min(len(train) - 1, max(1, round(len(train) * data.val_fraction)))
        held_out = {(2 * index + 1) * len(train) // (2 * count) for index in range(count)}
        train, val = (
            [each for index, each in enumerate(samples) if index not in held_out],
            [samples[index] for index in sorted(held_out)],
        )
    # A benchmark's scores compare with others' only on its published split.
    repeated = {} if data.layout else copies_of(val, train)
    copies = [(train[index].case.paths[0], original.case.paths[0]) for index, original in sorted(repeated.items())]
    former = _fingerprint(train, val, _schema(train, data)) if copies else None
    if not (train := [each for index, each in enumerate(train) if index not in repeated]):
        problem = f"has only samples that validation has too: {describe_copy(*copies[0])}."
        raise InputError.at("data.train", f"{problem} Add other meshes to train on.")
    schema = _schema(train, data)
    ends = np.stack([np.hstack([each.ends, np.tile(each.condition_values(), (2, 1))]) for each in train])
    return Dataset(schema, train, val, Ranges.measured(schema, ends), copies, former)


def _schema(train: list[Sample], data: DataSettings) -> Schema:
    of_rows = Moments(*np.stack([each.moments for each in train], axis=1))
    of_conditions = Moments.of([np.stack([each.condition_values() for each in train])])
    mean, spread = np.concatenate([of_rows.mean_and_spread(), of_conditions.mean_and_spread()], axis=1).tolist()
    spread[:3] = np.where(flat_axes(np.array(spread[:3])), 0, spread[:3]).tolist()
    sizes = train[0].form["components"]
    inputs, targets, conditions = (
        {name: sizes[name] for name in names} for names in (data.inputs, data.targets, data.conditions)
    )
    return Schema(train[0].form["location"], 3 if spread[2] else 2, inputs, targets, conditions, mean, spread)
