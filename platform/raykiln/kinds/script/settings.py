"""The settings of a `script` job."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raykiln.errors import InputError, nearest
from raykiln.kinds.script import command as commands
from raykiln.plugins.interface import is_under
from raykiln.spec.document import KeyPath, WrittenFloat, WrittenInt
from raykiln.spec.job import Checkpointing, Job, TravellingFolder, flatten
from raykiln.spec.values import Count, Duration, FilePath, FullPath, Label, Parameters, Settings, Text

OF_THE_NODE = ("checkpoint_dir", "output_dir", "nodes", "workers_per_node")
"""The placeholders whose values are known only once the workers are placed."""


def _as_spelled(value: Any) -> Any:
    """A script must get 007 and 3.10 as they were written, as only it knows whether they are numbers."""
    if isinstance(value, dict):
        return {name: _as_spelled(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_as_spelled(each) for each in value]
    is_written = isinstance(value, WrittenInt | WrittenFloat)
    return str(value.text) if is_written and re.fullmatch(r"0\d+|\d+\.\d+0", value.text) else value


def _overlaps(name: str, others: Iterable[str]) -> bool:
    return any(is_under(name, each) or is_under(each, name) for each in others)


class ScriptObjective(Settings):
    """What ranks runs of this script."""

    metric: Label
    """A name that the script logs."""
    mode: Literal["min", "max"] = "min"
    """Whether less or more of it is better."""


class FolderCopies(Checkpointing):
    """When the script's checkpoint folder is copied into the run, if it has changed. It is also copied at the end."""

    every: Count | Duration = "10s"
    """The least time between two copies, or the least number of steps."""


class ScriptJob(Job):
    RESUMABLE: ClassVar[tuple[str, ...]] = (*Job.RESUMABLE, "stop_timeout", "folder")
    DECISIVE = (*Job.DECISIVE, "env.vars", "resources.workers")
    MEMORY_ADVICE: ClassVar[str] = "Lower the script's batch size, or give it larger nodes."
    BORROWS_CPUS = True

    command: Text | list[Text]
    """The program and its arguments. {name} stands for a value of params. No shell reads it."""
    params: Annotated[Parameters, BeforeValidator(_as_spelled)] = Field(default_factory=dict)
    """The values of the command's placeholders. Overrides and sweeps can set them."""
    objective: ScriptObjective | None = None
    """What ranks runs in a sweep, and in `compare`."""
    steps: Count | None = None
    """The last step that the script will log. It gives the progress bar its length, and ASHA its first rung."""
    data: dict[Label, FilePath] = Field(default_factory=dict)
    """Files or folders that the script reads, each {data.NAME} in the command. They go to the nodes that lack them."""
    folder: FullPath = "."
    """The folder that travels with the job, in a copy of which the command runs. The default is the job file's."""
    stop_timeout: Duration = "30s"
    """How long the script has between SIGTERM and SIGKILL."""
    checkpoint: FolderCopies = FolderCopies()

    @model_validator(mode="before")
    @classmethod
    def _beside_the_job_file(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("folder") is not None:
            return values
        return {**values, "folder": os.path.abspath(getattr(values.get("kind"), "folder", Path.cwd()))}

    def remember_written(self, keys: Iterable[KeyPath]) -> Self:
        """`folder` follows from where the job file was, which the stored job cannot tell."""
        return super().remember_written([*keys, ("folder",)])

    @model_validator(mode="after")
    def _command_can_be_filled(self) -> Self:
        known = self.placeholder_values() | dict.fromkeys(OF_THE_NODE, "0")
        if own := next((name for name in self.params if name in (*OF_THE_NODE, "data") and self._hides(name)), None):
            raise InputError.at(f"params.{own}", f"{{{own}}} is Raykiln's own placeholder. Rename the parameter.")
        space = self.tune.space if self.tune else {}
        tuned = {key.removeprefix("params."): key for key in space if key.startswith("params.")}
        for name in commands.placeholders(self.words):
            if name not in known and name not in space and not _overlaps(name, tuned):
                near = f"Did you mean {{{near}}}? " if (near := nearest(name, known)) else ""
                advice = f"Add {name} to params, or write {{{{{name}}}}} for the text itself."
                raise InputError.at("command", f"{{{name}}} has no value. {near}{advice}")
        for name, key in tuned.items():
            if not self.uses(name):
                advice = f"Add {{{name}}} to it."
                raise InputError.at(
                    f"tune.space.{key}", f"is not in the command, so all trials would be alike. {advice}"
                )
        if not self.tune:
            commands.fill(self.words, known)
        if (script := commands.script_in(self.words)) and script.startswith("../"):
            advice = "Set `folder` to one that holds it, and give its path from there."
            raise InputError.at("command", f"{script} lies outside {self.folder}, which is all that travels. {advice}")
        return self

    @model_validator(mode="after")
    def _sweep_can_rank(self) -> Self:
        if not self.tune or self.ranks_by_its_objective():
            return self
        if not self.tune.metric:
            advice = "Name what the script logs, as in `objective: {metric: val/loss, mode: min}`."
            raise InputError.at("objective", f"is required in a sweep. {advice}")
        if self.tune.mode == "auto":
            raise InputError.at("tune.mode", f"only you know which way {self.tune.metric} is better. Write min or max.")
        return self

    def ranks_by_its_objective(self) -> bool:
        """A sweep may spell it as the result does."""
        named = self.tune.metric if self.tune else None
        metric = self.objective.metric if self.objective else None
        return metric is not None and named in (None, metric, metric.replace("/", "_"))

    def _hides(self, name: str) -> bool:
        return name != "data" or bool(self.data)

    @property
    def words(self) -> list[str]:
        return commands.split(self.command)

    def placeholder_values(self) -> dict[str, Any]:
        data = {f"data.{name}": path for name, path in self.data.items()}
        own = {"seed": self.seed} | ({"steps": self.steps} if self.steps else {})
        return own | data | commands.named_values(self.params)

    def uses(self, name: str) -> bool:
        return _overlaps(name, commands.placeholders(self.words))

    def unused_params(self) -> list[str]:
        return [name for name, _ in flatten(self.params) if not self.uses(name)]

    def data_inside(self) -> dict[str, str]:
        """By its name in the folder, each path of `data` that lay there. A staged path ends with the user's own."""
        parts = {path: path.rpartition(f"{self.folder}/") for path in self.data.values()}
        return {name: path for path, (_, found, name) in parts.items() if found}

    def travelling_folder(self) -> TravellingFolder:
        script = commands.script_in(self.words)
        advice = "List data under `data:`, put the rest in .gitignore, or set `folder` to the one with your code."
        needs = {script: "command"} if script else {}
        return TravellingFolder(self.folder, "folder", needs, list(self.data_inside()), advice)

    def total_steps(self) -> int | None:
        return self.steps

    def resumes_exactly(self) -> bool:
        return False

    def draws(self) -> bool:
        return self.uses("seed") and "seed" not in self.params
