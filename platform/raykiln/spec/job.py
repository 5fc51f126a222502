"""The keys that every kind of job takes."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raykiln.errors import InputError
from raykiln.spec.document import KeyPath
from raykiln.spec.files import files_of
from raykiln.spec.secrets import secret_names, shareable, webhook_variable
from raykiln.spec.tune import Tune
from raykiln.spec.values import Auto, Count, Duration, Label, Labels, OneOrMany, Settings, Text, seconds

_YEAR = 365 * 86400


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        # The text is not repeated, as it may be a secret's value.
        raise ValueError("expected the name of an environment variable: letters, digits and _, with no value.")
    return name


def _tag_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w\-. ]{0,199}", name):
        raise ValueError("MLflow takes letters, digits, spaces and _ - . in a tag's name. Rename it.")
    if name.startswith(("mlflow.", "raykiln.")):
        raise ValueError("names that start with mlflow. or raykiln. are reserved. Rename it.")
    return name


def _ordered(bounds: tuple[int, int]) -> tuple[int, int]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the range is reversed. Write [{bounds[1]}, {bounds[0]}].")
    return bounds


def _without_nulls(values: Any) -> Any:
    """So that an override can remove one."""
    return {name: each for name, each in values.items() if each is not None} if isinstance(values, dict) else values


VariableName = Annotated[str, AfterValidator(_variable_name)]


class Resources(Settings):
    """What the job takes from the cluster."""

    workers: Count | Annotated[tuple[Count, Count], AfterValidator(_ordered)] = 1
    """Worker processes. With [min, max], each attempt takes the most that the cluster can hold."""
    cpus_per_worker: Count | Auto = "auto"
    """CPU cores, and so threads, of each worker. auto reserves one, and computes on the worker's share of the cores."""
    gpus_per_worker: Annotated[int, Field(ge=0)] | Auto = "auto"
    """GPUs of each worker. auto is 1 if the cluster has GPUs and else 0, settled anew at each attempt."""
    gpu_type: Label | None = None
    """Ray's name for the GPU model to use, such as A100 or H100."""

    @model_validator(mode="after")
    def _type_needs_a_gpu(self) -> Self:
        if self.gpu_type and self.gpus_per_worker == 0:
            raise InputError.at("resources.gpu_type", "is set, but gpus_per_worker is 0. Remove one of them.")
        return self


class Checkpointing(Settings):
    """When the run saves its state. It also saves when it is stopped, and at the end."""

    every: Count | Duration = "10m"
    """Steps between checkpoints, or a time such as 10m."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""

    def due(self, step: int, seconds_since_last: float) -> bool:
        return step % self.every == 0 if isinstance(self.every, int) else seconds_since_last >= seconds(self.every)


class Environment(Settings):
    """What the driver and the workers find in their environment."""

    vars: Annotated[dict[VariableName, Text], BeforeValidator(_without_nulls)] = Field(default_factory=dict)
    """Environment variables. They are saved in the run's folder, so what looks like a secret is refused."""
    secrets: Annotated[list[VariableName], OneOrMany] = Field(default_factory=list)
    """Names of variables whose values are taken from your shell at submit and resume, and never saved."""
    pip: Labels = Field(default_factory=list)
    """Extra packages, as pip requirements. ${NAME} in one stands for a secret."""


@dataclass(frozen=True)
class _Written:
    keys: frozenset[KeyPath] | None = field(default=None, compare=False)
    """Jobs with the same values are equal, whichever of those were written out."""


@dataclass(frozen=True)
class TravellingFolder:
    """A folder of the user's that is stored with the run. Names in it are relative, with slashes."""

    path: str
    key: str
    """The setting that names it."""
    needs: Mapping[str, str]
    """The files that must travel, each with the setting that asks for it."""
    without: list[str]
    if_too_large: str


class Job(Settings):
    """The base of every kind's settings."""

    RESUMABLE: ClassVar[tuple[str, ...]] = (
        "resources",
        "checkpoint",
        "retries",
        "priority",
        "after",
        "time_limit",
        "env",
        "tune.concurrency",
        "hang_timeout",
        "tags",
        "notify",
        "stage_files",
    )
    """Keys and sections that `resume` may change, as they leave the answer alone."""
    DECISIVE: ClassVar[tuple[str, ...]] = ("data", "env.pip")
    """Those of them with which a run from the start may give another answer, so that a pipeline repeats the job."""
    FORKABLE: ClassVar[tuple[str, ...] | None] = None
    """What else may differ in a run that starts from another's checkpoint. None allows any change."""
    SCORING: ClassVar[tuple[str, ...]] = ()
    """Those of them that only say how the model is scored. A fork that changes one need take no further step."""
    SCREENS_CODE: ClassVar[bool] = False
    """Whether the user's packages travel without their files that may hold secrets, as a script's folder does."""
    MEMORY_ADVICE: ClassVar[str] = "Lower the job's sizes, or give it larger nodes."
    """What to tell a user whose worker ran out of memory."""
    IMPORT_ENGINE: ClassVar[str | None] = None
    """For an engine that is slow to import: the `module:function` with which a driver on a cluster does so early."""
    WHOLE_MODEL: ClassVar[str | None] = None
    """For an engine that can make up for damage: the `module:function` that gives a run's model files, checked."""
    CARRY_MODEL: ClassVar[str | None] = None
    """For a model that reads files outside its folder: the `module:function` that gives those to `pack`, by name."""
    BORROWS_CPUS: ClassVar[bool] = False
    """Whether `cpus_per_worker: auto` may give a worker several threads, which changes how its sums round."""

    kind: str
    """What to run. `raykiln kinds` lists the choices."""
    name: Label = "job"
    """The run's name. The default is the job file's, without its ending."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the first weights, the data order and every other random choice."""
    resources: Resources = Resources()
    priority: int = 0
    """Among jobs that wait for room, a higher one starts first."""
    after: Annotated[list[Annotated[Text, Field(min_length=1)]], OneOrMany] = Field(default_factory=list)
    """Runs that must finish before this one starts. It takes no model from them, and fails if one does not finish."""
    time_limit: Duration | None = None
    """Checkpoint and stop after running this long, such as 12h. A resume gets the full time again."""
    experiment: Label = "raykiln"
    """The MLflow experiment. It is created if it is missing."""
    tags: dict[Annotated[str, AfterValidator(_tag_name)], Text] = Field(default_factory=dict)
    """Tags of the MLflow run."""
    notify: Annotated[str | None, BeforeValidator(webhook_variable)] = None
    """The variable in your shell that holds a webhook's address. It is told when the run ends, fails or restarts."""
    env: Environment = Environment()
    checkpoint: Checkpointing = Checkpointing()
    retries: Annotated[int, Field(ge=0)] = 3
    """New attempts after a lost worker, node, driver or head. A mistake in the job is never retried."""
    hang_timeout: Duration | Auto = "auto"
    """A worker counts as lost once it is frozen (auto: 5m), or keeps the others waiting (auto: 30m), for this long."""
    stage_files: bool | Auto = "auto"
    """Copy the data files to the storage, for nodes that lack them. auto does if other machines may lack them."""
    tune: Tune | None = None
    """Makes the job a sweep."""

    _written: _Written = _Written()

    def secret_names(self) -> list[str]:
        return secret_names({"env": {"secrets": self.env.secrets}, "notify": self.notify})

    def total_steps(self) -> int | None:
        """The run's last step, if the settings tell."""
        return None

    def shortened(self) -> dict[str, Any]:
        """Overrides that make this a run of a few steps, with a checkpoint in its first half, for `verify`."""
        return {"checkpoint.every": 1}

    def resumes_exactly(self) -> bool:
        """Whether a resumed run gives the numbers of an unbroken one."""
        return True

    def draws(self) -> bool:
        """Whether another seed must give another result."""
        return False

    def hang_seconds(self) -> tuple[float, float]:
        """How long a worker may be frozen, and how long the others wait for one that is not."""
        if self.hang_timeout == "auto":
            return 300, 1800
        # Workers do not start or compile at quite the same pace.
        frozen = min(seconds(self.hang_timeout), _YEAR)  # A far longer time-out overflows in the collectives.
        return frozen, max(60, frozen)

    def worker_counts(self) -> list[int]:
        """The worker counts that this job can run on, the preferred one first."""
        workers = self.resources.workers
        least, most = (workers, workers) if isinstance(workers, int) else workers
        return list(range(min(most, least + 100_000), least - 1, -1))

    def on_one_worker(self) -> Self:
        """The job as `--local` runs it."""
        return self.model_copy(update={"resources": self.resources.model_copy(update={"workers": 1})})

    def gpu_workers(self) -> int | None:
        """How many of the workers can use a GPU, if not all can."""
        return None

    def import_paths(self) -> list[str]:
        """The user's own code that the settings name. It is shipped with the job."""
        return []

    def travelling_folder(self) -> TravellingFolder | None:
        return None

    def local_files(self) -> dict[str, list[Path]]:
        """The files that the job reads, by the path or pattern that names them. These are what is staged."""
        return files_of(self)

    def watched_files(self) -> dict[str, list[Path]]:
        """The same files, under names that each stand for the same ones in every trial of a sweep."""
        return self.local_files()

    def values(self) -> dict[str, Any]:
        """Every setting, with the defaults filled in."""
        return self.model_dump(mode="json")

    def shareable_values(self) -> dict[str, Any]:
        """As `values`, for MLflow and exports: of the variables it has only the names."""
        return shareable(self.values())

    def stored_values(self) -> dict[str, Any]:
        """As `values`, without the defaults that may depend on other keys: filled in, they would overrule a change.

        A sweep leaves all of its kind's defaults open.
        """
        values, written = self.values(), self._written.keys
        if written is None:
            return values
        stored = _without_implied(self, values, written, (), left_open=self.tune is not None)
        stored |= {key: values[key] for key in Job.model_fields}
        stored = {key: stored[key] for key in values if key in stored}
        # A job that code has changed since it was read may differ in a key that nobody wrote.
        with contextlib.suppress(InputError, ValueError):
            if self.tune or type(self).model_validate(stored).values() == values:
                return stored
        return values

    def remember_written(self, keys: Iterable[KeyPath]) -> Self:
        self._written = _Written(frozenset(keys))
        return self


def _without_implied(section: Any, values: Any, written: Set[KeyPath], path: KeyPath, left_open: bool) -> Any:
    if not isinstance(section, Settings):
        return values
    left_open = left_open or section.derives_defaults()
    return {
        name: _without_implied(getattr(section, name, None), value, written, (*path, name), left_open)
        for name, value in values.items()
        if not left_open or (*path, name) in written
    }


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (dotted key, value) pairs."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
