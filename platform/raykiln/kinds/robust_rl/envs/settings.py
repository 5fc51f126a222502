"""The `env` section. Beside the keys that every kind has there, it names the system to control."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from raykiln.engines.rl.settings import Fraction
from raykiln.errors import InputError
from raykiln.spec.imports import ImportPath
from raykiln.spec.job import Environment
from raykiln.spec.values import Auto, FilePath, Parameters


def _is_import_path(text: str) -> bool:
    # Gymnasium's own `module:Name-v0` imports a module that registers an id.
    return bool(re.search(r":[\w.]+$", text))


def _settled(text: Any) -> Any:
    return TypeAdapter(ImportPath).validate_python(text) if isinstance(text, str) and _is_import_path(text) else text


class EnvSettings(Environment):
    """The system to control, and what the driver and the workers find in their environment."""

    mdp: FilePath | None = None
    """A finite model in a .json or .npz file."""
    name: Literal["garnet", "inventory", "machine-replacement"] | None = None
    """A built-in finite model."""
    id: Annotated[str, Field(min_length=1), BeforeValidator(_settled)] | None = None
    """A Gymnasium id, or a function that returns an environment, as module:name or file.py:name."""
    params: Parameters = Field(default_factory=dict)
    """The built-in model's parameters, or the environment's keyword arguments."""
    failure_penalty: Annotated[float, Field(ge=-1e30, le=1e30)] = 0.0
    """Gymnasium: taken from the reward when an episode terminates. Where that is the goal, a negative one pays."""
    action_noise: Fraction = 0.0
    """Gymnasium: uniform noise on continuous actions, in half ranges; or the chance of a random discrete one."""
    episode_steps: Annotated[int, Field(ge=1, le=10**12)] | Auto = "auto"
    """ppo: steps before an episode is truncated. auto is 25 on a finite model, and else 1000."""

    @property
    def is_import_path(self) -> bool:
        return _is_import_path(self.id or "")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in ("mdp", "name", "id") if getattr(self, key)]
        if len(given) != 1:
            has = f"has {' and '.join(given)}" if given else "names no system"
            raise InputError.at("env", f"{has}. Give exactly one of mdp, name and id.")
        if self.mdp:
            self.refuse_if_set("env", "params", because="a model from a file has no parameters")
        if not self.id:
            self.refuse_if_set("env", "failure_penalty", "action_noise", because="it is for Gymnasium environments")
        return self
