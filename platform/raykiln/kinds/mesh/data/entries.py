"""One case in the cache: its rows as raw float32, and a description of each sample in it.

A row holds the coordinates, the inputs and the targets, each less its sample's mean, so that float32 keeps
the small variation of a large value. The last four columns are the area vector and the area, or zeros.
"""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raykiln.engines.tasks.parallel_map import preflight_map
from raykiln.errors import InputError, WorkerLost
from raykiln.kinds.mesh.data.cases import DataSettings
from raykiln.kinds.mesh.data.layout_readers import read_case
from raykiln.kinds.mesh.data.layouts import Case
from raykiln.kinds.mesh.data.schema import Moments
from raykiln.kinds.mesh.data.table import tabulate
from raykiln.kinds.mesh.files.formats import BadMesh, format_of
from raykiln.kinds.mesh.files.reading import naming
from raykiln.runs.checkpoints import file_digest
from raykiln.runs.staged import Staged
from raykiln.storage.cache import cached
from raykiln.storage.shared_check import CACHE_SETTING, SharedCheck
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

ROWS_FILE = "rows.f32"
AREA_COLUMNS = 4
DESCRIPTION_FILE = "samples.json"
_VERSION = 2
"""Part of the key. Raise it whenever the same input would give other files."""


def cache_cases(cases: Sequence[Case], data: DataSettings, cache: Store) -> list[str]:
    """Each case's name in the cache. On a cluster, Ray tasks read them."""
    if not (parallel_map := preflight_map()).tasks:
        return [cache_case(case, data, cache) for case in cases]
    logger.info("Reading %d cases in Ray tasks, %d at a time.", len(cases), parallel_map.tasks)
    staged = Staged.holding(path for case in cases for path in case.paths)
    items = ((case, staged and staged.only(case.files())) for case in cases)
    names = []
    try:
        for name in parallel_map.stream(_cache_on_a_node, (data, SharedCheck.of(cache, CACHE_SETTING)), items):
            names.append(name)
    except WorkerLost:
        case = cases[len(names)]
        advice = "crashed its reader twice. It may be damaged, or too large for a node's memory."
        raise InputError.at(case.key, f"{case.paths[0]} {advice}") from None
    return names


def _cache_on_a_node(shared: tuple[DataSettings, SharedCheck], item: tuple[Case, Staged | None]) -> str:
    (data, shared_check), (case, staged) = shared, item
    shared_check.require()
    if staged:
        staged.require()
    return cache_case(case, data, shared_check.store)


def cache_case(case: Case, data: DataSettings, cache: Store) -> str:
    """Put a case in the cache if it is not there, and return its name there."""
    files = case.files()
    identity = {
        "version": _VERSION,
        "files": [(file_digest(path), format_of(path)) for path in files],
        # An OpenFOAM field and its time are named only by their file's path.
        "companions": [os.path.relpath(path, files[0].parent) for path in files[len(case.paths) :]],
        # A layout's reader depends on the part, and may take conditions from the folder's name.
        "layout": case.layout and (case.layout, case.part, case.paths[0].parent.name),
        **{name: getattr(data, name) for name in ("inputs", "targets", "location", "coordinates", "blocks")},
        "location": None if data.location == "auto" else data.location,  # As the keys of stored entries spell it.
    }
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    with naming(case.paths[0], case.key):
        return cached(cache, key, lambda store: _build(store, case, data)).name


def _build(store: Store, case: Case, data: DataSettings) -> None:
    samples, digest = [], hashlib.sha256()
    with store.writing(ROWS_FILE) as path, path.open("wb") as file:
        for mesh in read_case(case, data.coordinates, data.blocks):
            table = tabulate(mesh, data.inputs, data.targets, data.location)
            blocks = [table.positions, *table.fields.values()]
            columns, moments = [column for block in blocks for column in block.T], Moments.of(blocks)
            areas = np.zeros((len(table.positions), AREA_COLUMNS)) if table.areas is None else table.areas
            centre = np.pad(moments.means[0], (0, AREA_COLUMNS))
            for start in range(0, len(areas), 1 << 16):
                rows = np.concatenate([block[start : start + (1 << 16)] for block in (*blocks, areas)], axis=1)
                packed = (rows - centre).astype("<f4").tobytes()
                file.write(packed)
                digest.update(packed)
            samples.append(
                {
                    "rows": len(areas),
                    "location": table.location,
                    "components": {name: values.shape[1] for name, values in table.fields.items()},
                    "computed_normals": table.computed_normals,
                    "surface": table.areas is not None,
                    "conditions": {name: values.tolist() for name, values in mesh.conditions.items()},
                    "moments": [values[0].tolist() for values in vars(moments).values()],
                    "ends": [[float(end.reduce(column)) for column in columns] for end in (np.fmin, np.fmax)],
                    "pairing": pairing(columns, *moments.mean_and_spread()),
                }
            )
    if not samples:
        raise BadMesh(f"has no {case.part} sample. Give a file with more of them.")
    store.write(DESCRIPTION_FILE, json.dumps({"digest": digest.hexdigest(), "samples": samples}).encode())


@functools.cache
def rows_file(entry: Store) -> Path:
    """On this machine. An entry never changes, so a bucket is asked once."""
    return entry.path(ROWS_FILE)


def pairing(columns: list[np.ndarray], means: np.ndarray, spreads: np.ndarray) -> float:
    """A number that tells which values share a row, whatever the rows' order. Means and spreads do not."""
    phases = np.zeros(len(columns[0]))
    for index, (column, mean, spread) in enumerate(zip(columns, means, spreads, strict=True)):
        if spread > 1e-9 * spreads.max():
            phases += np.nan_to_num(column - mean) / (spread * np.sqrt(2 + index))
    return float(np.cos(phases + 1).mean())
