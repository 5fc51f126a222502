"""The kind `events`, and its keys."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from raykiln import sdk

_HERE = "raykiln.kinds.events"

Unit = Literal["seconds", "minutes", "hours", "days"]


class EventData(sdk.SplitFiles):
    """Tables with a row for each event, in any order."""

    time: sdk.Column = "time"
    """The column of times: numbers in any unit, or dates."""
    sequence: sdk.Column = "auto"
    """The column that says whose event it is. auto is one named sequence, if there is one, and none is one long log."""
    type: sdk.Column = "auto"
    """The column that says what happened. auto is one named type, if there is one, and none is a single type."""
    time_unit: Unit = "days"
    """What a date is counted in. Numbers keep their own unit."""
    time_format: sdk.Text | None = None
    """How the dates are written, such as %d/%m/%Y %H:%M. Those that start with the year need none."""
    end: Literal["sequence", "log"] = "sequence"
    """Whether a sequence is watched until its own last event, or until the last of the whole log."""

    @field_validator("time_format")
    @classmethod
    def _is_a_format(cls, form: str) -> str:
        try:
            datetime.strptime(datetime(2024, 1, 31, tzinfo=UTC).strftime(form), form)
        except (ValueError, re.error):
            form = ""
        if "%" not in form:
            raise ValueError("expected a form with the codes of strptime, such as '%d/%m/%Y %H:%M'.")
        return form

    def named_columns(self) -> dict[str, list[str]]:
        named = {key: [name] for key in ("sequence", "type") if (name := getattr(self, key)) not in ("auto", "none")}
        return {"time": [self.time]} | named | super().named_columns()


class Residual(sdk.Settings):
    """Which events the Hawkes process leaves to the network. x is the number expected in the gap before one, less 1."""

    a: sdk.Positive = 0.5
    """The x at which an event's weight begins to fall quickly."""
    b: sdk.Positive = 2.0
    """The x at which the weight reaches 0."""
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    """An event with a lower weight is residual."""
    training: Literal["combined", "apart"] = "combined"
    """Whether the network is trained on the likelihood of the sum, or as in the paper on the residual events alone."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.b <= self.a:
            raise sdk.InputError.at(
                "residual.b", f"is {self.b:g}, and must be above residual.a ({self.a:g}). Raise it."
            )
        return self


class EventsJob(sdk.Job):
    """Learn what comes next in logs of events, and when."""

    MEMORY_ADVICE: ClassVar[str] = "Merge rare types, or list fewer decays."

    data: EventData
    decays: Annotated[list[sdk.Positive], sdk.OneOrMany, Field(min_length=1, max_length=16)] | sdk.Auto = "auto"
    """How fast the Hawkes process forgets an event, for each unit of time. auto takes them from the gaps."""
    residual: Residual = Residual()
    width: Annotated[int, Field(ge=1, le=1024)] = 32
    """Of the network's state."""
    steps: sdk.Count | sdk.Auto = "auto"
    """Of each network's training. auto is 600, or 3 passes over a long log."""
    lr: sdk.Positive = 0.01
    """Adam's first learning rate. It falls to 0."""
    serve: Literal["auto", "residual", "neural", "hawkes", "poisson"] = "auto"
    """Which arm becomes the run's model. auto is the best on the validation events."""

    def draws(self) -> bool:
        return True

    def shortened(self) -> dict[str, Any]:
        return {"steps": 8}


def redefines(job: EventsJob, key: str, metric: str) -> str | None:
    if sdk.is_under(key, "data.time", "data.sequence", "data.type", "data.time_unit", "data.time_format", "data.end"):
        return "the events, or their unit of time"
    return sdk.tables_redefine(job, key, metric)


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    header, *rows = (sdk.EXAMPLES / "alerts.csv").read_text(encoding="utf-8").splitlines()
    files = {"train": rows[:400], "test": rows[400:600]}
    for name, lines in files.items():
        (folder / f"{name}.csv").write_text("\n".join([header, *lines]), encoding="utf-8")
    return {"residual": {f"data.{name}": str(folder / f"{name}.csv") for name in files} | {"serve": "residual"}}


EVENTS = sdk.Kind(
    name="events",
    summary="Predict the next event in a log and find which types set off which, with Residual TPP.",
    job=EventsJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val_log_likelihood", "max"),
    redefines=redefines,
    check=sdk.check_tables,
    preflight=f"{_HERE}.reading:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:EventModel",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    workers_read_files=False,
)
