"""The kind `causal.counterfactual`, and its keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln import sdk

_HERE = "raykiln.kinds.causal.counterfactual"


class Measurements(sdk.TableFiles):
    """A table with a row for each case."""

    order: Annotated[sdk.Columns, Field(min_length=1, max_length=100)]
    """Columns, causes first: each may influence only those after it. Only leading ones may be categories."""
    context: sdk.Columns = Field(default_factory=list)
    """Columns that come before all those, and do not influence each other. They may be categories."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the rows that is held out for validation."""
    group: sdk.Column | None = None
    """A column such as a patient's id. Rows with the same value are held out together."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if both := [name for name in self.context if name in self.order]:
            raise sdk.InputError.at("data.context", f"has {both[0]!r}, as data.order does. Remove one.")
        if len(self.order) + len(self.context) < 2:
            raise sdk.InputError.at("data.order", "needs a cause and an effect. List two columns or more.")
        return self

    def named_columns(self) -> dict[str, list[str]]:
        group = [self.group] if self.group else []
        return {"order": self.order, "context": self.context, "group": group} | super().named_columns()

    def used_columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.named_columns().values() for name in names))


class CounterfactualJob(sdk.Job):
    """Fit a causal model that answers what would have happened to a single row."""

    data: Measurements
    flow: Literal["auto", "affine", "spline"] = "auto"
    """Whether a spline follows the affine layers, for noise that is not normal. auto chooses by validation."""
    layers: Annotated[int, Field(ge=1, le=16)] = 3
    """Affine layers."""
    width: Annotated[int, Field(ge=1, le=2048)] | sdk.Auto = "auto"
    """Units in each of a layer's two hidden layers. auto is 64, or four for each column."""
    seeds: Annotated[int, Field(ge=2, le=100)] = 5
    """Flows. An answer is their mean, and their disagreement shows the noise of fitting."""
    steps: sdk.Count | sdk.Auto = "auto"
    """Of each flow's training. auto is 800, or 25 passes over a large table."""
    lr: sdk.Positive = 4e-3
    """AdamW's first learning rate. It falls to 0."""

    def draws(self) -> bool:
        return True

    def shortened(self) -> dict[str, Any]:
        return {"seeds": 2, "steps": 12, "layers": 1}


def check(job: CounterfactualJob, workers: int) -> sdk.Plan:
    sdk.require_extra("causal.counterfactual", "causal", "zuko")
    return sdk.check_tables(job, workers)


def redefines(job: CounterfactualJob, key: str, metric: str) -> str | None:
    if sdk.is_under(key, "data.order"):
        return "the causal order, which no likelihood can confirm"
    return "the rows or columns that are scored" if sdk.is_under(key, "data") else None


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    header, *rows = (sdk.EXAMPLES / "batches.csv").read_text(encoding="utf-8").splitlines()[:201]
    lines = [f"{header},shift", *(f"{row},{'day' if number % 3 else 'night'}" for number, row in enumerate(rows))]
    (file := folder / "batches.csv").write_text("\n".join(lines), encoding="utf-8")
    return {"with context": {"data.files": str(file), "data.context": "shift", "flow": "spline"}}


COUNTERFACTUAL = sdk.Kind(
    name="causal.counterfactual",
    summary="Ask what would have happened to each row, with a triangular monotone causal model.",
    job=CounterfactualJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val_log_likelihood", "max"),
    redefines=redefines,
    check=check,
    preflight=f"{_HERE}.columns:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:CausalModel",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    score=f"{_HERE}.method:score",
    workers_read_files=False,
    packages=("torch", "zuko"),
    extra="causal",
)
