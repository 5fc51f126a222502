"""The keys of a `causal.ate` job."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from raykiln import sdk

LOSSES = ("outcome_loss", "propensity_loss")
_TEXT_ENCODER, _IMAGE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"

Learner = Literal["linear", "splines", "lasso", "boosting", "mlp"]


class StudyData(sdk.TableFiles):
    """A table with a row for each case."""

    treatment: sdk.Column
    """The column that says who was treated. It has two values."""
    treated: sdk.Text | None = None
    """The value that means treated, unless it is 1, true, yes or treated."""
    outcome: sdk.Column
    """The column that the treatment may change: numbers, or yes and no."""
    outcome_value: sdk.Text | None = None
    """For an outcome with two values such as died and survived: the one whose chance is estimated."""
    covariates: sdk.Columns | None = None
    """Columns of numbers, dates or categories that were fixed before the treatment. [] for a randomised trial."""
    text: sdk.Columns = Field(default_factory=list)
    """Such columns of free text."""
    images: sdk.Columns = Field(default_factory=list)
    """Such columns of image files' paths, which start at the table's folder."""
    group: sdk.Column | None = None
    """A column such as a person's id. Rows with the same value stay in one fold, and the error is clustered."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.covariates is None and not (self.text or self.images):
            advice = "List the columns that were fixed before the treatment, or write [] for a randomised trial."
            raise sdk.InputError.at(
                "data.covariates", f"is required, as one that follows the treatment biases the estimate. {advice}"
            )
        roles: dict[str, str] = {}
        for key in ("treatment", "outcome", "covariates", "text", "images"):
            for name in self.named_columns()[key]:
                if roles.setdefault(name, key) != key:
                    raise sdk.InputError.at(f"data.{key}", f"has {name!r}, as data.{roles[name]} does. Remove one.")
        return self

    def named_columns(self) -> dict[str, list[str]]:
        single = {"treatment": [self.treatment], "outcome": [self.outcome], "group": [self.group] if self.group else []}
        several = {"covariates": self.covariates or [], "text": self.text, "images": self.images}
        return single | several | super().named_columns()

    def used_columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.named_columns().values() for name in names))


def _usual_encoder(values: dict[str, Any]) -> str | None:
    data = values.get("data")
    return data and (_TEXT_ENCODER if data.text else _IMAGE_ENCODER if data.images else None)


def _usual_image_encoder(values: dict[str, Any]) -> str | None:
    data = values.get("data")
    return _IMAGE_ENCODER if data and data.text and data.images else None


class AteJob(sdk.Job):
    """Estimate what a treatment changes on average."""

    data: StudyData
    estimator: Literal["aipw", "plr", "att"] = "aipw"
    """aipw is the average over everyone, att over the treated, and plr over those who could have gone either way."""
    learner: Annotated[list[Learner], sdk.OneOrMany, Field(min_length=1)] | sdk.Auto = "auto"
    """What predicts the treatment and the outcome. Among several, each prediction takes the best out of fold."""
    encoder: sdk.ModelRef | None = Field(default_factory=_usual_encoder)
    """What embeds the text, or in a job with none the images: a hub id or a Hugging Face folder."""
    image_encoder: sdk.ModelRef | None = Field(default_factory=_usual_image_encoder)
    """What embeds the images in a job that has text too."""
    folds: Annotated[int, Field(ge=2, le=50)] = 5
    """Each is predicted by models that were fitted on the others."""
    repeats: Annotated[int, Field(ge=1, le=100)] = 3
    """Splits into folds. The estimate is their median."""
    clip: Annotated[float, Field(gt=0, lt=0.5)] | sdk.Auto = "auto"
    """How near a propensity may come to 0 or 1. auto is 0.01, or a quarter of the share of a very small arm."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """Of the interval."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tune and self.tune.metric not in LOSSES:
            problem = "would choose among estimates, which makes the winner's interval false."
            advice = "Set tune.metric to outcome_loss or propensity_loss. `learner: auto` chooses by those in one run."
            raise sdk.InputError.at("tune.metric" if self.tune.metric else "tune", f"{problem} {advice}")
        if self.encoder and not (self.data.text or self.data.images):
            raise sdk.InputError.at("encoder", "has nothing to embed. Set data.text or data.images, or remove it.")
        if self.image_encoder and not (self.data.text and self.data.images):
            raise sdk.InputError.at("image_encoder", "is for a job with both text and images. Set encoder instead.")
        return self

    @property
    def learners(self) -> list[str]:
        if self.learner != "auto":
            return list(dict.fromkeys(self.learner))
        return [each for each in get_args(Learner) if self.data.covariates or each not in ("splines", "lasso")]

    def local_files(self) -> dict[str, list[Path]]:
        """The images travel with the table that names them."""
        files = super().local_files()
        if self.data.images:
            from raykiln.kinds.causal.ate.roles import image_files  # It imports pandas.

            with contextlib.suppress(sdk.InputError):  # The check and the preflight say what is wrong.
                frame = sdk.read_table(sdk.table_files(self.data)["files"], self.data, columns=self.data.images)
                found = (file for name in self.data.images for file in image_files(frame, name) if file)
                files[self.data.files[0]] = [*files[self.data.files[0]], *dict.fromkeys(found)]
        return files

    def gpu_workers(self) -> int | None:
        return None if self.encoder else 0

    def draws(self) -> bool:
        return True

    def shortened(self) -> dict[str, Any]:
        return {"folds": 2, "repeats": min(self.repeats, 2)}
