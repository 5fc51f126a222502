"""The kind `table.controllable`, and its keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln import sdk
from raykiln.kinds.table.settings import NetworksJob, Strengths

_HERE = "raykiln.kinds.table.controllable"


class Certificate(sdk.Settings):
    """The band around the trade-off curve."""

    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """The probability that all the bands hold together."""
    fraction: Annotated[float, Field(gt=0, le=0.9)] = 0.15
    """The share of the training rows to set aside for it. With data.test and no data.group, the test rows serve."""


class ControllableJob(NetworksJob):
    """Train one model for every balance of its errors."""

    control: Literal["embedding", "hypernetwork"] = "embedding"
    """Whether the preference is one more input, or generates the last layer's weights."""
    width: Annotated[int, Field(ge=1, le=4096)] = 64
    """Units in each of the two hidden layers."""
    weight_decay: Strengths = Field(default=[1.0, 0.2, 0.01])
    """AdamW's. Two networks are trained with each, and validation picks among them."""
    certificate: Certificate = Certificate()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.data.target) > 1:
            raise sdk.InputError.at("data.target", "names several columns, and a preference is about one. Name one.")
        if not self.reserves_rows:
            self.certificate.refuse_if_set("certificate", "fraction", because="does not apply beside data.test")
        return self

    @property
    def reserves_rows(self) -> bool:
        """Test rows cannot certify if they come in groups, as the band needs rows that are independent."""
        return bool(self.data.group or not self.data.test)

    def shortened(self) -> dict[str, Any]:
        return {"weight_decay": self.weight_decay[-1:], "steps": 30}


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    found = sdk.table_examples(folder)
    return found | {"classification": found["classification"] | {"control": "hypernetwork"}}


CONTROLLABLE = sdk.table_kind(
    name="table.controllable",
    summary="Predict a column with one model for all costs of errors, and certify its trade-off.",
    job=ControllableJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val_mean_cost"),
    metrics=lambda job: (),
    preflight=f"{_HERE}.certificate:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:Controllable",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
)
