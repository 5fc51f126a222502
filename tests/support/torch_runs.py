"""Jobs of kind `torch`, in this process or on a group of processes without Ray."""

from pathlib import Path

import raykiln
from raykiln.checks.job import load_job, preflight
from raykiln.engines.gradient import loop
from raykiln.kinds.torch.task import UsersTask
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder
from raykiln.spec.placement import Placement

TASKS = Path(__file__).parents[1] / "fixtures/torch"


def job_of(function, folder=TASKS, **params):
    task = {"kind": "torch", "task": f"{folder}/tasks.py:{function}", "folder": str(folder), "params": params}
    return task | {"optimizer": {"lr": 0.03}, "train": {"epochs": 2, "batch": 8}}


def run_here(job, changes=(), **options):
    return raykiln.run(job, changes, local=True, **options)


def train_cases(world, root, cases):
    """`cases` maps a name to a job, changes to it, and the name and step of a checkpoint to begin at."""
    for name, (values, changes, start) in cases.items():
        loaded = load_job(values, changes)
        data = preflight(loaded.kind, loaded.job, world.size, root / "cache").data
        job = load_job(
            values, changes | {"train.epochs": None, "train.steps": loaded.job.train.steps_over(data.samples)}
        ).job
        kept = RunFolder(root / start[0]).checkpoints.committed() if start else ()
        checkpoint = next((each for each in kept if each.step == start[1]), None)
        attempt = Attempt(job, RunFolder(root / name), 1, Placement(world.size), checkpoint, data)
        loop.train(UsersTask(attempt, world), attempt, world)
        world.gather([0])
