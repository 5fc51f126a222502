"""The keys of `image.steerable`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raykiln import sdk

MOST_POSITIONS = 1024
_USUAL_MAP, _USUAL_WIDTH = {2: 8, 3: 4}, {2: 6, 3: 3}
_VERIFIED_STEPS = 30

Baseline = Literal["cnn_augmented", "no_attention"]


class ImageData(sdk.Settings):
    """Labelled images or volumes."""

    train: Annotated[sdk.Patterns, Field(min_length=1)]
    """A folder with a folder for each class, or with images and labels to segment; or .npz files with both arrays."""
    val: sdk.Patterns = Field(default_factory=list)
    """Validation files, in place of val_fraction."""
    test: sdk.Patterns = Field(default_factory=list)
    """Files that are only scored, as test_<metric>."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the training images that is held out for validation."""
    dimensions: Literal[2, 3] | sdk.Auto = "auto"
    """Whether an array holds images or volumes, where its shape does not tell."""
    size: Annotated[int, Field(ge=4, le=1024)] | sdk.Auto = "auto"
    """Each image is scaled to fit a square or cube of this side. auto is the usual longest side, up to a limit."""

    @model_validator(mode="after")
    def _one_way_to_validate(self) -> Self:
        if self.val:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val")
        return self


class NetworkSettings(sdk.Settings):
    """Convolutions on ever coarser maps, and then attention on the coarsest."""

    steerable: bool = True
    """With false it is an ordinary CNN, which has no attention."""
    width: Annotated[int, Field(ge=1, le=512)] | sdk.Auto = "auto"
    """Channels of each degree at full size; coarser maps have up to three times as many. auto is 6, or in 3D 3."""
    degree: Annotated[int, Field(ge=1, le=7)] = 2
    """The highest angular frequency, or in 3D the highest degree of the spherical harmonics."""
    levels: Annotated[int, Field(ge=0, le=8)] | sdk.Auto = "auto"
    """How often the map is halved. auto leaves up to 8 x 8, or 4 x 4 x 4."""
    blocks: Annotated[int, Field(ge=0, le=48)] = 1
    """Transformer blocks."""
    heads: sdk.Count = 3
    """Of the attention. They must divide three times the width."""

    def width_for(self, dimensions: int) -> int:
        if 3 * (width := _USUAL_WIDTH[dimensions] if self.width == "auto" else self.width) % self.heads:
            raise sdk.InputError.at("model.heads", f"{self.heads} does not divide {3 * width} channels. Try 1 or 3.")
        return width

    def levels_for(self, size: int, dimensions: int) -> int:
        sides = [-(-size // 2**level) for level in range(12)]
        usual = next(level for level, side in enumerate(sides) if side <= _USUAL_MAP[dimensions])
        side = sides[levels := usual if self.levels == "auto" else self.levels]
        if self.steerable and self.blocks and side**dimensions > MOST_POSITIONS:
            found = f"leaves {side**dimensions:,} positions to attend over, and the limit is {MOST_POSITIONS:,}"
            raise sdk.InputError.at("model.levels", f"{found}. Try {usual}, or lower data.size.")
        if side < 2:
            raise sdk.InputError.at("model.levels", f"halves a side of {size} down to one point. Try {usual}.")
        return levels


class SteerableOptimizer(sdk.AdamSettings):
    """AdamW, with a linear warm-up and a cosine decay."""

    lr: sdk.Positive = 0.01
    """The peak rate."""


class SteerableTraining(sdk.EpochSettings):
    """How long to train, and how the work is spread."""

    epochs: Annotated[sdk.Count, Field(le=10**9)] | None = None
    """Passes over the training set. With neither this nor steps, there are 6, or as many as make 600 steps."""
    batch: sdk.Count = 32
    """Images in a step, over all workers. The workers must be able to share it evenly."""
    precision: sdk.Precision = "fp32"
    """bf16 is autocast on fp32 weights, and auto picks it where it is fast. The final scores are always in fp32."""
    compile: bool = False
    """Use torch.compile."""
    turns: bool = False
    """Turn each training image by a random angle."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Of a classifier's targets."""

    def steps_over(self, samples: int) -> int:
        usual = max(600, 6 * self.epoch_steps(samples))
        return super().steps_over(samples) if self.steps or self.epochs else usual


class SteerableJob(sdk.GradientJob):
    """Classify or segment images and volumes that have no natural up."""

    FORKABLE = (*(sdk.GradientJob.FORKABLE or ()), "train.epochs", "train.turns", "train.label_smoothing", "baselines")
    MEMORY_ADVICE: ClassVar[str] = "Resume with a lower train.micro_batch, or start again with a lower data.size."

    data: ImageData
    model: NetworkSettings = NetworkSettings()
    optimizer: SteerableOptimizer = SteerableOptimizer()
    train: SteerableTraining = SteerableTraining()
    baselines: Annotated[list[Baseline], sdk.OneOrMany] = Field(default=["cnn_augmented", "no_attention"])
    """Each trains as a child run, on the same data and for as many steps."""

    def total_steps(self) -> int | None:  # type: ignore[override]
        return self.train.steps

    def shortened(self) -> dict[str, Any]:
        steps = min(self.train.steps or _VERIFIED_STEPS, _VERIFIED_STEPS)
        short = self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})
        return sdk.GradientJob.shortened(short) | {"train.epochs": None}
