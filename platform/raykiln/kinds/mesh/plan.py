"""The quick check of a `mesh.transolver` job."""

import importlib.util
from pathlib import Path

from raykiln.errors import InputError
from raykiln.kinds import Plan
from raykiln.kinds.mesh.data.cases import list_cases
from raykiln.kinds.mesh.data.conditions import read_conditions
from raykiln.kinds.mesh.data.formats import ending_problem
from raykiln.kinds.mesh.settings import TransolverJob

_PEEKED_FILES = 500


def check(job: TransolverJob, workers: int) -> Plan:
    if importlib.util.find_spec("pyvista") is None:
        raise InputError.at("kind", "needs VTK. Install Raykiln with its extra: pip install 'PATH[mesh]'.")
    data, model, cases = job.data, job.model, list_cases(job.data)
    for case in cases[:_PEEKED_FILES]:
        if problem := ending_problem(case.paths[0]):
            raise InputError.at(case.key, f"{case.paths[0]} {problem}")
    if data.conditions_file:
        table = read_conditions(Path(data.conditions_file), data.conditions)
        for case in cases:
            table.of(case.paths[0])

    switches = [name for name in ("adaptive_temperature", "gumbel") if getattr(model, name)]
    variant = {0: "Transolver", 2: "Transolver++"}.get(len(switches)) or f"Transolver with {switches[0]}"
    paths = {path for case in cases for path in case.paths}
    facts = {
        "model": f"{variant}, {model.layers} layers, {model.heads} heads, width {model.width}, {model.slices} slices",
        # The files are not read yet, so each field counts as one number. The preflight has the exact figure.
        "parameters": model.shape(3 + len(data.inputs), len(data.targets), len(data.conditions), 3).parameters(),
        "steps": job.train.steps,
        "batch": job.train.batch,
        "shards": job.shards,
        "replicas": workers // job.shards,
        "zero_stage": job.train.zero,
        "files": len(paths),
        "file_bytes": sum(path.stat().st_size for path in paths),
    }
    parts = [{case.paths[0].resolve() for case in cases if case.part == part} for part in ("train", "val")]
    shared = set() if data.layout else parts[0] & parts[1]
    return Plan(
        facts, (f"{min(shared)} is in both data.train and data.val, so validation is too kind.",) if shared else ()
    )
