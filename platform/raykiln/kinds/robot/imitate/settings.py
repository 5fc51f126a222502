"""The keys of `robot.imitate`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raykiln import sdk

FACTORS = {
    "mass": ("kg", 1e-4, 1e4),
    "size": ("m", 1e-3, 10),
    "friction": ("times the scene's", 1e-3, 100),
    "x": ("m", -10, 10),
    "y": ("m", -10, 10),
    "yaw": ("rad", -6.3, 6.3),
    "turn": ("rad", -6.3, 6.3),
    "offset": ("m", -10, 10),
    "bias": ("m", -10, 10),
    "noise": ("m", 0, 10),
}
"""Each one's unit, and its least and greatest value."""
NOMINAL = "nominal"
"""The shift that changes nothing."""
_MOST_SHIFTS, _MOST_ROWS = 100, 2_000_000

_BUILT_IN: dict[str, dict[str, Any]] = {
    "push": {"steps": 50},
    "grasp": {"steps": 60, "gripper": ["left", "right"], "jitter": {"position": 0.01, "yaw": 0.1, "turn": 0.1}},
}
_LIMITS = {
    "push": {"mass": (0.05, 1.0), "size": (0.025, 0.06), "turn": (-2.0, 2.0), "offset": (-0.2, 0.2)},
    "grasp": {"x": (-0.15, 0.15), "y": (-0.15, 0.15), "yaw": (-1.0, 1.0), "size": (0.03, 0.055)},
}

Range = tuple[float, float]


def _by_factor(values: dict[str, Any]) -> dict[str, Any]:
    """In one order, so that the order in the job file changes no draw."""
    for name, value in values.items():
        if name not in FACTORS:
            raise ValueError(f"there is no factor {name!r}. {sdk.suggest(name, list(FACTORS))}")
        (low, high), (unit, least, most) = as_range(value), FACTORS[name]
        if low > high:
            raise ValueError(f"the range of {name} is reversed. Write [{high:g}, {low:g}].")
        if low < least or high > most:
            wrong = low if low < least else high
            raise ValueError(f"{name} is {wrong:g}. Give it from {least:g} to {most:g} ({unit}).")
    return {name: values[name] for name in FACTORS if name in values}


def _without_nulls(values: Any) -> Any:
    """So that an override can remove an entry."""
    return {name: each for name, each in values.items() if each is not None} if isinstance(values, dict) else values


def _shift_names(shifts: dict[str, Any]) -> dict[str, Any]:
    if shifts.get(NOMINAL):
        raise ValueError(f"{NOMINAL} is the scene as it is, which is always scored. Rename that shift.")
    return shifts


def as_range(value: float | Sequence[float]) -> Range:
    return (value[0], value[1]) if isinstance(value, Sequence) else (value, value)


Number = Annotated[float, Field(strict=True)]
Name = Annotated[sdk.Text, Field(min_length=1, max_length=200)]
Limits = Annotated[dict[str, tuple[Number, Number]], BeforeValidator(_without_nulls), AfterValidator(_by_factor)]
Shift = Annotated[
    dict[str, Number | tuple[Number, Number]], BeforeValidator(_without_nulls), AfterValidator(_by_factor)
]
Shifts = Annotated[
    dict[Name, Shift], Field(max_length=_MOST_SHIFTS), BeforeValidator(_without_nulls), AfterValidator(_shift_names)
]
Episodes = Annotated[int, Field(ge=1, le=10_000)]
Share = Annotated[float, Field(ge=0, le=1)]


class Jitter(sdk.Settings):
    """How far each episode's start strays, either way, on top of the factors."""

    position: Annotated[float, Field(ge=0, le=10)] = 0.03
    """Of the object and its goal, along x and y, in metres."""
    yaw: Annotated[float, Field(ge=0, le=3.2)] = 0.0
    """Of the object about the vertical, in radians."""
    turn: Annotated[float, Field(ge=0, le=3.2)] = 0.2
    """Of the goal around the object, in radians."""


class SceneSettings(sdk.Settings):
    """A hand that must bring an object to a goal. `scene: push` and `scene: cell.xml` are short for name and file."""

    name: Literal["push", "grasp"] | None = None
    """A built-in scene."""
    file: sdk.FilePath | None = None
    """Your own MJCF file. Its includes and assets travel with it."""
    hand: Name = "hand"
    """The site or body that the actions move."""
    object: Name = "object"
    """The body to bring to the goal."""
    goal: Name = "goal"
    """A body without joints, which marks where the object's origin must end."""
    gripper: Annotated[list[Name], sdk.OneOrMany] = Field(default_factory=list)
    """The position actuators of the fingers."""
    closes: Literal["low", "high"] = "low"
    """The end of their control range that closes the gripper."""
    keyframe: Name | None = None
    """The robot's pose at the start. The default is the file's first keyframe, if it has any."""
    steps: Annotated[int, Field(ge=1, le=5000)] = 100
    """Actions in an episode."""
    rate: Annotated[float, Field(ge=1, le=1000)] = 20.0
    """Actions in a second. It is rounded to a whole number of the simulator's steps."""
    speed: Annotated[float, Field(gt=0, le=100)] = 0.4
    """Of the hand at an action of 1, in m/s."""
    yaw_speed: Annotated[float, Field(gt=0, le=100)] = 2.0
    """Of its turn about the vertical at an action of 1, in rad/s."""
    tolerance: sdk.Positive = 0.03
    """An episode succeeds if the object ends within so many metres of the goal."""
    frame: Literal["auto", "object", "goal"] = "auto"
    """The adapted frame's first axis is the object's own, or points at the goal. auto is object if the hand turns."""
    jitter: Jitter = Jitter()

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(name := values.get("name"), str) or name not in _BUILT_IN:
            return values
        own, given = _BUILT_IN[name], _without_nulls(values)
        jitter = own.get("jitter", {}) | each if isinstance(each := given.get("jitter", {}), dict) else each
        return own | given | {"jitter": jitter}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.name) == bool(self.file):
            raise sdk.InputError.at("scene", "needs exactly one of name (push or grasp) and file (your own MJCF).")
        return self

    @property
    def path(self) -> Path:
        return Path(self.file) if self.file else Path(__file__).with_name(f"{self.name}.xml")


class ExpertSettings(sdk.Settings):
    """Who demonstrates. `expert: scripted`, `expert: my.py:act` and `expert: RUN` are short for these keys."""

    scripted: Literal["push", "grasp"] | sdk.Auto | None = None
    """A built-in expert. auto is that of the built-in scene."""
    function: sdk.ImportPath | None = None
    """Your own, from an observation to an action. A class is built anew for each episode, and then called."""
    policy: sdk.ModelRef | None = None
    """A robust-rl run that trained on this scene's environment."""

    @model_validator(mode="after")
    def _one_expert(self) -> Self:
        if sum(map(bool, (self.scripted, self.function, self.policy))) != 1:
            raise sdk.InputError.at("expert", "needs exactly one of scripted, function and policy.")
        return self


class Units(sdk.Settings):
    """For the columns whose names carry none."""

    time: Literal["s", "ms", "us", "ns"] | None = None
    """Of the time."""
    length: Literal["m", "cm", "mm", "in"] | None = None
    """Of the positions."""
    angle: Literal["rad", "deg"] | None = None
    """Of the yaws."""


Role = Literal[
    "time", "hand_x", "hand_y", "hand_z", "hand_yaw", "opening", "object_x", "object_y", "object_z", "object_yaw",
    "episode",
]  # fmt: skip


class Recordings(sdk.TableFormat):
    """Paths of a hand that did the task. `recordings: grasp.csv` is short for files."""

    files: Annotated[sdk.Patterns, Field(min_length=1)]
    """Tables, or .npz or .mat files with an array for each column."""
    units: Units = Units()
    columns: dict[Role, sdk.Column] = Field(default_factory=dict)
    """Your names for the columns, as {hand_x: tcp_x}."""


class Demonstrations(sdk.Settings):
    """The data that each arm learns from."""

    count: Annotated[int, Field(ge=2, le=100_000)] = 300
    """Successful episodes."""
    noise: Share = 0.2
    """The standard deviation of noise on the executed actions. The clean ones are learned, and so show recoveries."""


class Randomization(sdk.Settings):
    """Automatic domain randomisation: each range starts at the nominal value, and grows while the policy copes."""

    rounds: Annotated[int, Field(ge=0, le=200)] = 10
    """Of collecting, training and testing the edges. With 0, the ranges are the hard limits from the start."""
    trials: Episodes = 20
    """Episodes at each edge in a round."""
    step: Annotated[float, Field(gt=0, le=1)] = 0.1
    """How far an edge moves, as a share of the span between the factor's limits."""
    widen: Share = 0.8
    """An edge moves out if the policy's success there is at least this."""
    narrow: Share = 0.4
    """And in, if it is at most this."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.narrow >= self.widen:
            raise sdk.InputError.at("adr.narrow", f"is {self.narrow:g}. Keep it under adr.widen ({self.widen:g}).")
        return self


class Cloning(sdk.Settings):
    """The policy's network, and its training."""

    hidden: Annotated[list[Annotated[int, Field(ge=1, le=2048)]], Field(max_length=8)] = Field(default=[64, 64])
    """The widths of its hidden layers."""
    steps: Annotated[int, Field(ge=1, le=10**7)] = 2000
    """Of Adam, rounded up to whole passes over the demonstrations."""
    batch: sdk.Count = 256
    """The most rows in a step."""
    lr: sdk.Positive = 0.01
    """The first rate, which decays along a cosine."""


def _long_scene(value: Any) -> Any:
    return {"file" if Path(value).suffix else "name": value} if isinstance(value, str | Path) else value


def _long_expert(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    if value == "scripted":
        return {"scripted": "auto"}
    text = str(value)
    is_code = text.endswith(".py") or (":" in text and ":/" not in text)  # models:/NAME and s3://… name a policy.
    return {"function" if is_code else "policy": value}


def _long_recordings(value: Any) -> Any:
    return {"files": value} if isinstance(value, str | Path | list) else value


AnyScene = Annotated[SceneSettings, BeforeValidator(_long_scene, json_schema_input_type=str | SceneSettings)]
_Expert = Annotated[
    ExpertSettings | None, BeforeValidator(_long_expert, json_schema_input_type=str | ExpertSettings | None)
]
_Recordings = Annotated[
    Recordings | None, BeforeValidator(_long_recordings, json_schema_input_type=str | list[str] | Recordings | None)
]
Baseline = Literal["plain", "randomized", "adapted", "fixed"]


class ImitateJob(sdk.Job):
    """Multiply an expert or a few recordings into demonstrations, imitate them, and score on unseen shifts."""

    MEMORY_ADVICE: ClassVar[str] = "Lower demonstrations.count or scene.steps."

    scene: AnyScene
    """push, grasp, your own MJCF file, or a section."""
    expert: _Expert = None
    """Who demonstrates: scripted, a function as my.py:act, or a robust-rl run."""
    recordings: _Recordings = None
    """In place of an expert: files with recorded paths of a hand, or a section."""
    factors: Limits | None = None
    """What to randomise, with its hard limits, as {mass: [0.05, 1]}. A built-in scene has defaults."""
    shifts: Shifts = Field(default_factory=dict)
    """The conditions to score on, by name. Each gives some factors a value or a range, as {heavy: {mass: 0.8}}."""
    episodes: Episodes = 50
    """For each arm on each shift. val_success takes four times as many."""
    adapt: bool = True
    """Whether the policy sees and acts in the object's frame."""
    baselines: Annotated[list[Baseline], sdk.OneOrMany] = Field(default=["plain", "randomized", "adapted", "fixed"])
    """The other arms to train, each on as many demonstrations and for as many steps."""
    demonstrations: Demonstrations = Demonstrations()
    adr: Randomization = Randomization()
    train: Cloning = Cloning()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.expert) == bool(self.recordings):
            advice = "Remove one, as with expert=null" if self.expert else "Give one, such as expert: scripted"
            raise sdk.InputError.at("expert", f"or recordings shows the task, and not both. {advice}.")
        if self.expert and self.expert.scripted == "auto" and not self.scene.name:
            advice = "Give your own function, or borrow one with expert: {scripted: push} or {scripted: grasp}."
            raise sdk.InputError.at("expert", f"is scripted, and only a built-in scene has a script. {advice}")
        if not self.limits:
            raise sdk.InputError.at("factors", "is required. Say what to randomise, as in {mass: [0.05, 1]}.")
        if (count := self.demonstrations.count) < 2 * self.adr.rounds:
            advice = f"Give at least two for each of the {self.adr.rounds} adr.rounds."
            raise sdk.InputError.at("demonstrations.count", f"is {count}. {advice}")
        if (rows := count * self.scene.steps) > _MOST_ROWS:
            problem = f"times scene.steps makes {rows:,} rows, and the limit is {_MOST_ROWS:,}. Lower it."
            raise sdk.InputError.at("demonstrations.count", problem)
        return self

    @property
    def limits(self) -> dict[str, Range]:
        return _by_factor(_LIMITS.get(self.scene.name or "", {})) if self.factors is None else self.factors

    def import_paths(self) -> list[str]:
        return [self.expert.function] if self.expert and self.expert.function else []

    def local_files(self) -> dict[str, list[Path]]:
        """A scene's includes and assets travel with it."""
        files = super().local_files()
        if self.scene.file:
            with contextlib.suppress(sdk.InputError, ImportError):  # The check says what is wrong.
                from raykiln.kinds.robot.imitate.mjcf import parts_of  # It imports MuJoCo.

                files[self.scene.file] = parts_of(self.scene.path)
        return files

    def shortened(self) -> dict[str, Any]:
        small = {"demonstrations.count": 4, "adr.rounds": 1, "adr.trials": 1, "train.steps": 20, "episodes": 1}
        return super().shortened() | small

    def draws(self) -> bool:
        return True

    def gpu_workers(self) -> int | None:
        return 0
