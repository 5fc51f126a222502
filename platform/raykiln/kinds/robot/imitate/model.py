"""A run's policy, with the scene that it is scored in."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import Field

from raykiln import sdk
from raykiln.kinds.robot.imitate.frames import Observation, View
from raykiln.kinds.robot.imitate.policy import Policy
from raykiln.kinds.robot.imitate.settings import Episodes, ImitateJob, SceneSettings, Shifts

if TYPE_CHECKING:
    from raykiln.kinds.robot.imitate.scene import Scene

_DESCRIPTION_FILE, _WEIGHTS_FILE, _SCENE_FOLDER = "policy.json", "policy.safetensors", "scene"
_COLUMNS = Observation._fields


@dataclass(frozen=True)
class Imitator(sdk.Model):
    """To act, it needs neither Ray, torch nor MuJoCo."""

    policy: Policy
    actions: tuple[str, ...]
    """The names of an action's entries."""
    task: Mapping[str, Any]
    """The `scene`, `limits`, `shifts`, `episodes` and `seed` of the run, and the scene's `start`."""
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, policy: Policy, scene: "Scene", job: ImitateJob) -> Self:
        task = job.model_dump(include={"shifts", "episodes", "seed"}) | {"limits": job.limits}
        task |= {"scene": scene.settings.model_dump(mode="json"), "start": scene.nominal_start}
        return cls(policy, scene.actions, task, scene.files)

    @functools.cached_property
    def scene(self) -> "Scene":
        from raykiln.kinds.robot.imitate.scene import Scene

        return Scene(SceneSettings.model_validate(self.task["scene"]), self.files)

    def act(self, observation: Any) -> np.ndarray:
        """From an observation's numbers, in order or by name, to an action."""
        if isinstance(observation, Mapping):
            if missing := [name for name in _COLUMNS if name not in observation]:
                raise sdk.InputError(f"The observation has no {missing[0]}. Give all of {', '.join(_COLUMNS)}.")
            observation = [observation[name] for name in _COLUMNS]
        try:
            values = np.asarray(observation, dtype=float)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.shape != (len(_COLUMNS),) or not (np.abs(values) < 1e9).all():
            wanted = f"{len(_COLUMNS)} finite numbers, in metres and radians: {', '.join(_COLUMNS)}"
            raise sdk.InputError(f"The observation is {observation!r:.200}. Give {wanted}.")
        return self.policy.act(Observation._make(values.tolist()))

    def predict(self, batch: Any) -> dict[str, np.ndarray]:
        import pandas as pd

        if isinstance(batch, Mapping):
            batch = pd.DataFrame({name: list(each) for name, each in batch.items()})
        rows = sdk.numbers(batch, _COLUMNS) if isinstance(batch, pd.DataFrame) else batch
        actions = np.array(sdk.row_by_row(batch, self.act, rows))
        return {f"prediction_{name}": column for name, column in zip(self.actions, actions.T, strict=True)}

    def evaluate(
        self,
        *,
        shifts: Shifts | None = None,
        episodes: Episodes | None = None,
        seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None,
    ) -> dict[str, Any]:
        """Score the policy as the run did, but for these keys. New `shifts` replace the job's."""
        from raykiln.kinds.robot.imitate.episodes import play
        from raykiln.kinds.robot.imitate.scoring import interval, scores

        task, count = self.task, episodes or self.task["episodes"]
        shifts, seed = task["shifts"] if shifts is None else shifts, task["seed"] if seed is None else seed
        succeeds = functools.partial(play, self.scene, self.policy.act)
        found = scores("the model", succeeds, task["limits"], shifts, count, seed)
        return found | {"interval": {name: interval(share, count) for name, share in found["success"].items()}}

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        return dict.fromkeys(_COLUMNS, "number")

    def example(self) -> Any:
        import pandas as pd

        start = Observation._make(self.task["start"])
        return pd.DataFrame([start._replace(hand_y=start.hand_y + each) for each in (-0.02, 0, 0.02)])

    def save(self, folder: sdk.Store) -> None:
        description = {"observation": _COLUMNS, "actions": self.actions, "view": asdict(self.policy.view)}
        folder.write_json(_DESCRIPTION_FILE, description | {"task": self.task, "files": list(self.files)})
        arrays = {
            f"{index}.{name}": np.ascontiguousarray(each)
            for index, layer in enumerate(self.policy.layers)
            for name, each in zip(("weight", "bias"), layer, strict=True)
        }
        folder.write(_WEIGHTS_FILE, safetensors.numpy.save(arrays))
        for name, content in self.files.items():
            (folder / _SCENE_FOLDER).write(name, content)

    @classmethod
    def load(cls, folder: sdk.Store) -> Self:
        saved, arrays = folder.read_json(_DESCRIPTION_FILE), safetensors.numpy.load(folder.read(_WEIGHTS_FILE))
        layers = tuple((arrays[f"{index}.weight"], arrays[f"{index}.bias"]) for index in range(len(arrays) // 2))
        files = {name: (folder / _SCENE_FOLDER).read(name) for name in saved["files"]}
        return cls(Policy(View(**saved["view"]), layers), tuple(saved["actions"]), saved["task"], files)
