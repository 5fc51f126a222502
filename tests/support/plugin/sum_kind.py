"""A plug-in kind whose model adds a number: its steps, and what the model `base` adds. It starts in a moment."""

import os
import time

from raykiln.plugins.models import open_model
from raykiln.plugins.protocol import Model
from raykiln.runs.references import ModelRef
from raykiln.sdk import Count, Job, Kind, Objective, Plan, Prepared, Progress, Stopped, model_folder


class SumJob(Job):
    base: ModelRef | None = None
    steps: Count = 2
    gate: str | None = None
    """After its first step the run waits for this file, and fails if that has any text."""


class Adder(Model):
    BATCH_ROWS = 1000

    def __init__(self, total):
        self.total = total

    def predict(self, batch, *, times: int = 1, tag: str | None = None):
        from raykiln.plugins.batches import values_in

        return {"prediction": values_in(batch, "x") + times * self.total} | ({"tag": [tag] * len(batch)} if tag else {})

    def evaluate(self, batches):
        return {"largest": max(batch["x"].max() for batch in batches) + self.total}

    def save(self, folder):
        folder.write_json("total.json", self.total)

    @classmethod
    def load(cls, folder):
        print("A model's own code may print.")
        return cls(folder.read_json("total.json"))


def preflight(job, workers, cache):
    total = open_model(job.base).total if job.base else 0
    return Prepared(Plan({"base": total}), data=total)


def run(attempt):
    job, folder = attempt.job, attempt.folder
    with attempt.journal() as journal:
        for step in range(attempt.checkpoint.step + 1 if attempt.checkpoint else 1, job.steps + 1):
            journal.set_progress(Progress(step, job.steps))
            folder.checkpoints.commit(step, attempt.number, files={}, state={}, keep=1)
            while job.gate and not os.path.exists(job.gate):
                if attempt.stop_requested():
                    raise Stopped
                time.sleep(0.02)
            if job.gate and os.path.getsize(job.gate):
                raise RuntimeError("the gate was shut")
    Adder(total := attempt.data + job.steps).save(model_folder(folder))
    return {"total": total}


SUM = Kind(
    name="sum",
    summary="Add a number.",
    job=SumJob,
    template="kind: sum\n",
    objective=Objective("total", "max"),
    preflight="sum_kind:preflight",
    run="sum_kind:run",
    model="sum_kind:Adder",
)
