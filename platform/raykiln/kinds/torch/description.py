"""All that a trained model needs besides its weights, and its files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from raykiln.engines.gradient.tensor_file import write_tensors
from raykiln.engines.gradient.trained import tensors_in
from raykiln.kinds.torch.answers import Meaning
from raykiln.kinds.torch.blueprint import Drawing
from raykiln.kinds.torch.built import Built
from raykiln.kinds.torch.forms import Form
from raykiln.kinds.torch.module_globals import values_of
from raykiln.runs.trained import read_description
from raykiln.storage.store import Store

PARTS = ("model", "collate", "prepare", "loss", "metrics")
GLOBALS = "globals"
"""Beside the parts in a blueprint: the values of those variables that an import alone would not give."""
_FILE, _CONSTANTS_FILE = "task.json", "constants.safetensors"


def drawn(built: Built, names: Sequence[str], variables: Sequence[str]) -> tuple[Any, Drawing]:
    """The blueprint of these parts of the task. They are drawn together, as a loss may hold a layer of the model."""
    drawing = Drawing(barred=(built.task.train, built.task.val))
    return drawing.node({name: getattr(built.task, name) for name in names} | {GLOBALS: values_of(variables)}), drawing


@dataclass(frozen=True)
class Description:
    task: str
    folder: str
    params: Mapping[str, Any]
    seed: int
    batch: int
    """That of the run's validations."""
    target: str | None
    form: Form
    meaning: Meaning
    blueprint: Any
    constants: dict[str, Tensor]
    """The blueprint's tensors, but for the model's parameters."""

    def write(self, folder: Store) -> None:
        values = vars(self) | {"form": asdict(self.form), "meaning": asdict(self.meaning)}
        write_tensors(folder, _CONSTANTS_FILE, values.pop("constants"))
        folder.write(_FILE, json.dumps(values).encode())

    @classmethod
    def read(cls, folder: Store) -> "Description":
        def build(values: dict[str, Any]) -> dict[str, Any]:
            return values | {"form": Form.from_json(values["form"]), "meaning": Meaning(**values["meaning"])}

        return cls(**read_description(folder, _FILE, build), constants=tensors_in(folder, _CONSTANTS_FILE))


def constants_of(drawing: Drawing, built: Built) -> dict[str, Tensor]:
    own = {id(each) for each in built.task.model.parameters()}
    others = {key: each.detach().cpu().clone() for key, each in drawing.parameters.items() if id(each) not in own}
    return drawing.tensors | others
