"""The keys of `image.field`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raykiln import sdk

Share = Annotated[float, Field(ge=0, le=100)]


class FieldData(sdk.TableFormat):
    """One image or gridded array, or a table of scattered samples."""

    image: sdk.FilePath | None = None
    """An image file, or a .npy, .npz or .mat file with one array. Transparent pixels and NaN are holes."""
    mask: sdk.FilePath | None = None
    """An image or array of the same size. Non-zero is observed, and 0 is a hole."""
    points: sdk.FilePath | None = None
    """A table with a row for each sample, in place of an image."""
    coordinates: Annotated[sdk.Columns, Field(min_length=2, max_length=2)] = Field(default=["x", "y"])
    """The table's two columns of positions."""
    values: sdk.Columns = Field(default_factory=list)
    """The table's columns to fit. The default is all the others."""
    test: sdk.FilePath | None = None
    """The whole image, or a table of further samples. It is only scored, as test_psnr."""
    val_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The share of the observed points that is held back while the settings are chosen."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.image) == bool(self.points):
            raise sdk.InputError.at("data.image", "or data.points says what to fit. Give exactly one of them.")
        if self.image:
            keys = "coordinates", "values", *sdk.TableFormat.model_fields
            self.refuse_if_set("data", *keys, because="is for a table, and this job has data.image")
        else:
            self.refuse_if_set("data", "mask", because="is for an image, and this job has data.points")
        return self


class FieldSettings(sdk.Settings):
    """The function from a position to its values."""

    encoding: Literal["grid", "hash", "fourier"] = "grid"
    """What the network sees of a position, beside PEAK's polynomial."""
    finest: Annotated[float, Field(ge=1, le=1024)] | sdk.Auto = "auto"
    """The finest level's cell, in pixels. auto tries 1, 2 and 4."""
    features: Annotated[int, Field(ge=1, le=16)] | sdk.Auto = "auto"
    """Learned numbers at each point of a level's grid. auto is one for each channel, and at least 2."""
    hash_rows: Annotated[int, Field(ge=16, le=2**24)] = 2**16
    """Of a level's table, with the hash encoding. A level with fewer points stays a grid."""
    degree: Annotated[int, Field(ge=0, le=8)] = 1
    """Of PEAK's polynomial."""
    width: Annotated[int, Field(ge=1, le=1024)] | sdk.Auto = "auto"
    """Of the two hidden layers. auto is 16, or 128 with Fourier features."""


class Kar(sdk.Settings):
    """The regulariser, which asks each pixel to agree with a weighted mean of its neighbours."""

    weight: Share | sdk.Auto = "auto"
    """λ. auto tries 0.01, 0.1, 1 and 10, and 0 turns the regulariser off."""
    similarity: bool = True
    """Learn which neighbours are alike, with a small network of their positions."""
    steering: Share = 1.0
    """How strongly the weights follow edges. With 0 they do not."""
    tension: Share = 0.03
    """A penalty on slopes, which keeps a large hole from bulging."""


class FieldOptimizer(sdk.AdamSettings):
    """AdamW, with a cosine decay."""

    lr: sdk.Positive = 0.02
    """The peak rate."""
    warmup_steps: Annotated[int, Field(ge=0)] | sdk.Auto = 0
    """auto is a tenth of the steps."""
    eps: sdk.Positive = 1e-15
    """Adam's epsilon. One pixel's gradient is tiny. The similarity network takes at least 1e-8."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled weight decay."""


class FieldTraining(sdk.SmallTrainSettings):
    """Every step takes the whole image, in bands of rows."""

    steps: sdk.Count = 150
    """Optimiser steps, of the final fit and of each trial fit."""
    batch: sdk.Count = 24
    """The bands that the workers share. More bands take less memory, and give the same answer."""
    clip: Annotated[float, Field(ge=0)] = 0.0
    """The largest global gradient norm. 0 turns clipping off."""


class FieldJob(sdk.GradientJob):
    """Fit a continuous function to an image with holes, a gridded array or scattered samples."""

    MEMORY_ADVICE: ClassVar[str] = "Raise train.batch, which cuts the image into thinner bands, or model.finest."

    data: FieldData
    model: FieldSettings = FieldSettings()
    kar: Kar = Kar()
    optimizer: FieldOptimizer = FieldOptimizer()
    train: FieldTraining = FieldTraining()

    def shortened(self) -> dict[str, Any]:
        return super().shortened() | {"optimizer.warmup_steps": 0}
