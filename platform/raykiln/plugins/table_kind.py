"""All that kinds which predict a column of a table have in common, besides their model."""

import csv
import math
import random
from pathlib import Path
from typing import Any

import yaml

from raykiln.data.settings import PredictiveData
from raykiln.plugins.interface import Kind, Objective
from raykiln.plugins.tables import PREPARE_TABLES, check_tables, tables_redefine
from raykiln.spec.job import Job
from raykiln.spec.values import EXAMPLE_PREFIX

_EXAMPLE_ROWS = {"train": 120, "test": 40}


class TableJob(Job):
    """The base of the settings of a kind that predicts columns of a table."""

    data: PredictiveData

    def draws(self) -> bool:
        return True


def table_kind(**parts: Any) -> Kind:
    """A `Kind` whose `attempt.data` is the job's `Splits`. It takes what `Kind` takes, and that wins."""
    usual: dict[str, Any] = {
        "check": check_tables,
        "preflight": PREPARE_TABLES,
        "redefines": tables_redefine,
        "objective": Objective("val_rmse", also=("val_log_loss",)),
        "metrics": lambda job: [
            Objective("val_log_loss"),
            Objective("val_accuracy", "max"),
            Objective("val_auc", "max"),
        ],
        "examples": f"{__name__}:table_examples",
        "workers_read_files": False,
    }
    return Kind(**usual | parts)


def table_examples(folder: Path) -> dict[str, dict[str, Any]]:
    """A regression and a classification, with a category and empty cells. It also writes the files of the template."""
    data, draw = yaml.safe_load((folder / "job.yaml").read_text(encoding="utf-8"))["data"], random.Random(0)
    named, examples = {key: each for key, each in data.items() if not str(each).startswith(EXAMPLE_PREFIX)}, {}
    for task, place in (("regression", folder), ("classification", folder / "classes")):
        files = {split: place / named.get(split, f"{split}.csv") for split in _EXAMPLE_ROWS}
        for split, file in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("w", encoding="utf-8", newline="") as stream:
                rows = (_row(draw, task) for _ in range(_EXAMPLE_ROWS[split]))
                csv.writer(stream).writerows([("length", "angle", "colour", data["target"]), *rows])
        examples[task] = {f"data.{split}": str(file) for split, file in files.items()}
    return examples


def _row(draw: random.Random, task: str) -> tuple[Any, ...]:
    length, angle, colour = draw.gauss(0, 1), draw.uniform(-3, 3), draw.choice(["red", "green", "blue"])
    amount = length + 2 * math.sin(angle) + (colour == "red") + draw.gauss(0, 0.2)
    target = amount if task == "regression" else "low" if amount < -0.5 else "middle" if amount < 1 else "high"
    return "" if draw.random() < 0.05 else length, angle, colour, target
