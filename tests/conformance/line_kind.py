"""A small kind with a model class: a line through the origin. Each attribute of this module is it with that flaw."""

import random

import numpy as np
import pandas

from raykiln.data.columns import numbers
from raykiln.plugins.protocol import Model
from raykiln.reports.parts import Report, Table
from raykiln.sdk import Job, Kind, Patterns, Settings, model_folder


class Data(Settings):
    train: Patterns
    val: Patterns


class LineJob(Job):
    flaw: str
    data: Data

    def gpu_workers(self):
        return 0

    def resumes_exactly(self):
        return False


class Line(Model):
    def __init__(self, slope, flaw):
        self.slope, self.flaw = slope, flaw

    def predict(self, batch, *, scale: float = 1.0):
        x = numbers(batch, ["x"])[:, 0]
        x = {"sorts": np.sort(x), "centres": x - x.mean(), "drops_a_row": x[1:]}.get(self.flaw, x)
        return scale * self.slope * x

    def evaluate(self, batches):
        errors = [(self.slope * each["x"] - each["y"]).abs().to_numpy() for each in batches]
        mae = np.mean([*map(np.mean, errors)] if self.flaw == "mean_of_means" else np.concatenate(errors))
        extra = {"restless": random.random(), "not_finite": np.nan}.get(self.flaw, 0)
        return {"mae": np.float32(mae), "extra": extra}

    def save(self, folder):
        folder.write_json("line.json", [self.slope + (self.flaw == "saves_badly"), self.flaw])

    @classmethod
    def load(cls, folder):
        slope, flaw = folder.read_json("line.json")
        if flaw == "needs_its_run" and folder.name == "model":
            folder.parent.parent.read("job.yaml")
        return cls(slope, flaw)


def run(attempt):
    job = attempt.job
    train, val = (pandas.read_csv(files[0]) for files in (job.data.train, job.data.val))
    slope = float(train.x @ train.y / (train.x @ train.x))
    model_folder(attempt.folder).write_json("line.json", [slope, job.flaw])
    baseline = {"error" if job.flaw == "odd_baseline" else "val_mae": float(val.y.abs().mean())}
    mae = float((slope * val.x - val.y).abs().mean()) + (job.flaw == "wrong_score")
    return {"val_mae": mae, "flaw": job.flaw, "baselines": {"zero": baseline}}


def report(folder, result):
    scores = Table("Scores", [{"mae": result["val_mae"]}])
    return Report(parts=["no part" if result["flaw"] == "bad_report" else scores])


def examples(folder):
    for name, xs in (("train", range(1, 9)), ("val", (5, 1, 9, 2, 7, 3, 4))):
        pandas.DataFrame({"x": xs, "y": [x * x for x in xs]}).to_csv(folder / f"{name}.csv", index=False)
    return {"template": {}}


def __getattr__(flaw):
    if flaw.startswith("_"):
        raise AttributeError(flaw)
    return Kind(
        name="line",
        summary="Fit a line.",
        job=LineJob,
        template=f"kind: line\nflaw: {flaw}\ndata: {{train: train.csv, val: val.csv}}\n",
        run="line_kind:run",
        model="line_kind:Line",
        report="line_kind:report",
        examples="line_kind:examples",
    )
