"""The driver's side of `mesh.transolver`."""

from typing import Any

from raykiln.kinds.mesh.data.cases import list_cases
from raykiln.kinds.mesh.data.dataset import Dataset, load_dataset
from raykiln.kinds.mesh.plan import check, left_out, plan_of, size_facts
from raykiln.kinds.mesh.settings import ForceSettings, TransolverJob
from raykiln.sdk import Attempt, InputError, Prepared, Store, train_on_ray


def preflight(job: TransolverJob, workers: int, cache: Store) -> Prepared:
    quick, data = check(job, workers), load_dataset(list_cases(job.data), job.data, cache)
    _check_forces(job, data)
    shape = job.model.shape_for(data.schema)
    largest = max(sample.rows for sample in data.train + data.val)
    facts = {
        "parameters": shape.parameters(),
        "train_samples": len(data.train),
        "val_samples": len(data.val),
        "location": data.schema.location,
        "epochs": round(job.train.steps * job.train.batch / len(data.train), 2),
        **size_facts(job, shape, largest, workers),
    }
    warnings = (left_out(data.copies),) if data.copies else ()
    plan = plan_of(job, quick.facts | facts, *warnings)
    return Prepared(plan, data.fingerprint(), data, data.inputs(), former_fingerprint=data.former_fingerprint)


def _check_forces(job: TransolverJob, data: Dataset) -> None:
    """Forces that the job asks for must be computable. Those that it does not ask for are a bonus."""
    if job.forces == ForceSettings():
        return
    if volume := next((sample for sample in data.val if not sample.surface), None):
        raise InputError.at("forces", f"{volume.case.paths[0]} is not a body's surface. Remove this section.")
    wanted = {"pressure": (job.forces.pressure_among(job.data.targets), (1,)), "shear": (job.forces.shear, (2, 3))}
    for key, (name, sizes) in wanted.items():
        if name and (size := data.schema.targets[name]) not in sizes:
            raise InputError.at(
                f"forces.{key}", f"{name!r} has {size} components, and needs {sizes[-1]}. Name another."
            )


def run(attempt: Attempt[TransolverJob]) -> dict[str, Any]:
    return train_on_ray("raykiln.kinds.mesh.task:TransolverTask", attempt)
