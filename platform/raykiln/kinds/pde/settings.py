"""The keys of `pde.multipdenet`."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from raykiln import sdk
from raykiln.kinds.pde.equations import OWN, PRESETS, Form, Preset

Axis = Literal["trajectory", "time", "field", "x", "y"]
Part = Literal["stencils", "correction", "micro", "macro"]
Amount = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")]
Points = Annotated[list[Annotated[int, Field(ge=8, le=8192)]], sdk.OneOrMany, Field(min_length=1, max_length=2)]

_COEFFICIENTS = tuple(dict.fromkeys(name for each in PRESETS.values() for name in each.coefficients))
_OF_OWN = "params", "fields", "dimensions", "incompressible", "conserved"
_OF_GENERATED = "trajectories", "val_trajectories", "snapshots", "fine_grid", "seed"


class Equation(sdk.Settings):
    """A built-in equation with its coefficients, or a function of your own. The domain is periodic."""

    name: Literal["burgers", "kdv", "burgers-2d", "gray-scott", "kolmogorov"] | None = None
    """A built-in equation. Its coefficients have defaults."""
    length: Annotated[list[sdk.Positive], sdk.OneOrMany, Field(min_length=1, max_length=2)] | sdk.Auto = "auto"
    """Of the domain, or of each axis. auto follows the files' coordinates, or else the equation."""
    form: Form | None = None
    """How the advection term is written."""
    viscosity: Amount | None = None
    """Of burgers and burgers-2d."""
    dispersion: float | None = None
    """Of kdv."""
    diffusion_u: Amount | None = None
    """Of gray-scott."""
    diffusion_v: Amount | None = None
    """Of gray-scott."""
    feed: Amount | None = None
    """Of gray-scott."""
    kill: Amount | None = None
    """Of gray-scott."""
    reynolds: sdk.Positive | None = None
    """Of kolmogorov."""
    drag: Amount | None = None
    """Of kolmogorov."""
    forcing: float | None = None
    """Of kolmogorov: the amplitude of sin 4y."""
    function: sdk.ImportPath | None = None
    """Your own, as in heat.py:rate. rate(u, d, **params) gives the rate of change of each field."""
    params: dict[Name, float] = Field(default_factory=dict)
    """Your function's coefficients."""
    fields: Annotated[list[Name], sdk.OneOrMany, Field(min_length=1, max_length=16)] = Field(default=["u"])
    """The names of your function's fields, in its order."""
    dimensions: Literal[1, 2] = 1
    """Of your function's space."""
    incompressible: bool = False
    """Your function's two fields are a velocity, which a pressure keeps free of divergence."""
    conserved: bool = False
    """Your function keeps each field's mean, so the learned corrections must too."""
    start: sdk.ImportPath | None = None
    """start(random, x) or start(random, x, y) gives the fields from which a generated trajectory begins."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.name) == bool(self.function):
            advice = f"Give exactly one. The names are {', '.join(PRESETS)}."
            raise sdk.InputError.at("equation.name", f"or equation.function says what to solve. {advice}")
        others = [each for each in _COEFFICIENTS if each not in self.preset.coefficients]
        has = f"{self.name} has {', '.join(self.preset.coefficients)}" if self.name else "your function takes params"
        self.refuse_if_set("equation", *others, because=f"is not of this equation: {has}")
        if self.name:
            self.refuse_if_set("equation", *_OF_OWN, because="is for an equation.function")
        if self.incompressible and (self.dimensions, len(self.fields)) != (2, 2):
            raise sdk.InputError.at("equation.incompressible", "needs two dimensions, and two fields. Set those.")
        if len({*self.fields, "t", "x", "y"}) != len(self.fields) + 3:
            raise sdk.InputError.at("equation.fields", "must differ from each other, and from t, x and y. Rename one.")
        return self

    @property
    def preset(self) -> Preset:
        return PRESETS[self.name] if self.name else OWN[self.dimensions]

    def coefficients(self) -> dict[str, Any]:
        given = {name: value for name in _COEFFICIENTS if (value := getattr(self, name)) is not None}
        return {**self.preset.coefficients, **given, **self.params}


class FileLayout(sdk.Settings):
    """What a file of trajectories does not say itself."""

    dt: sdk.Positive | None = None
    """The time between snapshots, for files that have no array t."""
    arrays: Annotated[list[sdk.Text], sdk.OneOrMany] = Field(default_factory=list)
    """The array that holds the fields, or one for each. The default is the fields' names, or the only one there is."""
    axes: Annotated[list[Axis], sdk.OneOrMany] = Field(default_factory=list)
    """The order of its axes. The default is trajectory, time, field, x, y, or what the arrays t, x and y show."""


class Trajectories(FileLayout):
    """Your own fine trajectories. Without `train`, they are generated."""

    train: sdk.Patterns = Field(default_factory=list)
    """Files, folders or patterns: .npy, .npz or .mat."""
    val: sdk.Patterns = Field(default_factory=list)
    """Validation files, in place of val_fraction."""
    test: sdk.Patterns = Field(default_factory=list)
    """Files that are only scored, as test_<metric>."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the training trajectories that is held out. Of a single one, it is the end."""
    trajectories: Annotated[int, Field(ge=1, le=100_000)] | sdk.Auto = "auto"
    """Generated for training. auto is 32, or 8 where they are costly."""
    val_trajectories: Annotated[int, Field(ge=1, le=10_000)] | sdk.Auto = "auto"
    """Generated for validation. auto is 8 in one dimension, and 4 in two."""
    snapshots: Annotated[int, Field(ge=2, le=100_000)] | sdk.Auto = "auto"
    """Of a generated trajectory, one step apart."""
    fine_grid: Points | sdk.Auto = "auto"
    """The generator's points along each axis."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Of the generated starts. Runs with the same one share their cached trajectories."""

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        if self.train:
            self.refuse_if_set("data", *_OF_GENERATED, because="is for generated data, and this job has data.train")
        if self.val or not self.train:
            self.refuse_if_set("data", "val_fraction", because="applies only to data.train without data.val")
        if self.val:
            self.refuse_if_set("data", "val_trajectories", because="does not apply beside data.val")
        return self


class Learned(sdk.Settings):
    """What is learned."""

    parts: Annotated[list[Part], sdk.OneOrMany, Field(min_length=1)] = Field(default=list(get_args(Part)))
    """Without the correction network, a step takes less than half the time."""
    width: Annotated[int, Field(ge=1, le=512)] = 16
    """Of the Fourier operators. The U-Net has twice as many channels."""
    layers: Annotated[int, Field(ge=1, le=16)] = 2
    """Of the Fourier operators."""
    modes: Annotated[int, Field(ge=1, le=256)] = 16
    """The wavenumbers along an axis that they act on."""


class PdeOptimizer(sdk.AdamSettings):
    """AdamW, with a linear warm-up and a cosine decay."""

    lr: sdk.Positive = 0.01
    """The peak rate."""


class PdeTraining(sdk.SmallTrainSettings):
    """How long to train, and how the work is spread."""

    steps: sdk.Count = 300
    """Optimiser steps."""
    batch: sdk.Count = 16
    """Windows in a step, over all workers. The default is 16 in one dimension, and 4 in two."""
    window: Annotated[int, Field(ge=1, le=1000)] | sdk.Auto = "auto"
    """The steps that a training roll-out takes. auto is 5 in one dimension, and 2 in two."""
    precision: Literal["fp32", "tf32"] = "fp32"
    """tf32 is fp32 with a GPU's TF32 products. bf16 is too coarse for a solver."""


class PdeJob(sdk.GradientJob):
    """Learn a coarse solver that follows fine trajectories of a known equation."""

    FORKABLE = (*(sdk.GradientJob.FORKABLE or ()), "train.window")
    MEMORY_ADVICE: ClassVar[str] = "Resume with train.activation_checkpointing=true, or a lower train.micro_batch."

    equation: Equation
    data: Trajectories = Trajectories()
    grid: Points | sdk.Auto = "auto"
    """The coarse solver's points along each axis."""
    step: sdk.Positive | sdk.Auto = "auto"
    """The time of one macro step. auto is that between the files' snapshots, or the equation's usual one."""
    micro_steps: sdk.Count | sdk.Auto = "auto"
    """RK4 steps in a macro step. auto is 4, or where step is auto too, as many as stability takes."""
    model: Learned = Learned()
    optimizer: PdeOptimizer = PdeOptimizer()
    train: PdeTraining = PdeTraining()

    @model_validator(mode="before")
    @classmethod
    def _smaller_batches_in_two_dimensions(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(equation := values.get("equation"), dict):
            return values
        preset, train = PRESETS.get(str(equation.get("name"))), values.get("train") or {}
        in_two = (preset.dimensions if preset else equation.get("dimensions")) == 2
        return (
            values | {"train": train | {"batch": 4}}
            if in_two and isinstance(train, dict) and train.get("batch") is None
            else values
        )

    def by_dimensions(self, given: int | Literal["auto"], in_one: int, in_two: int) -> int:
        return (in_one, in_two)[self.equation.preset.dimensions - 1] if given == "auto" else given

    def import_paths(self) -> list[str]:
        return list(filter(None, [self.equation.function, self.equation.start]))
