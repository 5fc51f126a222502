"""The `data` section of a mesh job."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln.errors import InputError, suggest
from raykiln.kinds.mesh.data.layouts import LAYOUTS
from raykiln.spec.values import Auto, FilePath, Label, Labels, Patterns, Settings

Names = Annotated[Labels, Field(max_length=1000)]


class DataSettings(Settings):
    """The meshes, and which of their fields go in and come out."""

    train: Patterns = Field(default_factory=list)
    """Files, folders or patterns."""
    val: Patterns = Field(default_factory=list)
    """Validation files. Without them, val_fraction of the samples is held out."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The part of the samples to hold out, spread evenly over their order."""
    layout: str | None = Field(default=None, examples=list(LAYOUTS))
    """A public benchmark's layout, in place of train and val. It brings its own fields and split."""
    root: FilePath | None = None
    """The folder that holds the layout's files."""
    inputs: Names = Field(default_factory=list)
    """Fields that the model is given, beside the coordinates. normals is computed where a surface lacks it."""
    targets: Names = Field(default_factory=list)
    """Fields to predict."""
    conditions: Names = Field(default_factory=list)
    """Numbers that hold for a whole sample, such as its Mach number."""
    conditions_file: FilePath | None = None
    """A CSV table of conditions, whose first column is the mesh file's name."""
    location: Literal["point", "cell"] | Auto = "auto"
    """Learn on the points, or on the cells' centres. auto is points if all targets are point fields."""
    coordinates: Label | None = None
    """The array of coordinates in .npz and .h5 files, if its name does not tell."""
    blocks: Names = Field(default_factory=list)
    """The blocks, zones or patches to read, by name or pattern. By default the body, without its boundaries."""

    @model_validator(mode="before")
    @classmethod
    def _expand_layout(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("layout") is None:
            return values
        name = str(values["layout"])
        if name not in LAYOUTS:
            raise InputError.at("data.layout", f"there is no layout {name!r}. {suggest(name, LAYOUTS)}")
        usual = {key: list(getattr(LAYOUTS[name], key)) for key in ("inputs", "targets", "conditions")}
        return usual | {key: value for key, value in values.items() if value is not None}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.layout:
            self.refuse_if_set(
                "data",
                "train",
                "val",
                "val_fraction",
                "coordinates",
                "blocks",
                because="does not apply beside data.layout",
            )
            if not self.root:
                raise InputError.at("data.root", "is required with data.layout. Give the data set's folder.")
        else:
            self.refuse_if_set("data", "root", because="applies only with data.layout")
            if not self.train:
                raise InputError.at("data.train", 'is required. Give files, as in `train: "cases/*.vtu"`.')
        if self.val:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val")
        if not self.conditions:
            self.refuse_if_set("data", "conditions_file", because="needs data.conditions to name its columns")
        if not self.targets:
            raise InputError.at("data.targets", "is required. `raykiln mesh inspect FILE` lists a file's fields.")
        names = [*self.inputs, *self.targets, *self.conditions]
        if repeated := [name for name in names if names.count(name) > 1]:
            advice = "is named twice among the inputs, targets and conditions. Keep one."
            raise InputError.at("data.targets", f"{repeated[0]!r} {advice}")
        return self
