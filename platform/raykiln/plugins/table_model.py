"""A torch network behind a table's preprocessor, as a kind's model."""

import abc
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from raykiln.data.columns import Floats, labels, require_columns
from raykiln.data.preprocessing import Preprocessor
from raykiln.engines.devices import current_gpu
from raykiln.errors import InputError
from raykiln.plugins.protocol import Model
from raykiln.runs.trained import WEIGHTS_FILE, read_description
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_PREPROCESSOR_FILE, _SHAPE_FILE = "preprocessor.json", "shape.json"


class TableModel(Model):
    """Write `build`. Saving, loading, `predict` and `evaluate` follow."""

    def __init__(self, preprocessor: Preprocessor, **shape: Any) -> None:
        """`shape` is the arguments of `build`, as values that JSON takes."""
        self.preprocessor, self.shape = preprocessor, shape
        self.network = self.build(**shape)

    @abc.abstractmethod
    def build(self, *shape: Any, **named: Any) -> torch.nn.Module:
        """The untrained network, from `len(self.preprocessor.features)` inputs to `self.preprocessor.outputs`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Logits, or standardised targets."""
        return self.network(x)

    @torch.no_grad()
    def outputs(self, x: Floats) -> Floats:
        """Probabilities, or standardised targets, as the preprocessor takes them."""
        like, rows = next(self.network.eval().parameters()), self.BATCH_ROWS or len(x) or 1
        parts = (torch.tensor(x[start : start + rows]).to(like) for start in range(0, len(x) or 1, rows))
        found = torch.cat([self.forward(part).cpu() for part in parts]).double()
        return (found.softmax(-1) if self.preprocessor.classes else found).numpy()

    def predict(self, batch: pd.DataFrame) -> pd.DataFrame:
        return self.preprocessor.predictions(self.outputs(self.preprocessor.x(_table(batch))))

    def evaluate(self, batches: Iterable[pd.DataFrame]) -> Mapping[str, Any]:
        """As in training, it leaves out the rows whose target is empty."""
        preprocessor, truths, outputs, left_out = self.preprocessor, [], [], 0
        for batch in map(_table, batches):
            require_columns(batch, preprocessor.targets)
            known = np.all([labels(batch, name, allow_empty=True) != "" for name in preprocessor.targets], axis=0)
            left_out += int((~known).sum())
            preprocessor.y(rows := batch[known])  # Only here is it still known which line a wrong target is on.
            truths.append(rows[preprocessor.targets])
            outputs.append(self.outputs(preprocessor.x(rows)))
        if left_out:
            logger.warning("The target is empty in %d of the rows, which are not scored.", left_out)
        if not truths:
            raise InputError("There are no rows to score. Give a table that has some.")
        return preprocessor.scores(pd.concat(truths), np.concatenate(outputs))

    def save(self, folder: Store) -> None:
        folder.write(_PREPROCESSOR_FILE, self.preprocessor.to_json().encode())
        folder.write_json(_SHAPE_FILE, self.shape)
        # Copies, as safetensors refuses tied weights.
        weights = {name: each.cpu().contiguous().clone() for name, each in self.network.state_dict().items()}
        folder.write(WEIGHTS_FILE, safetensors.torch.save(weights))

    @classmethod
    def load(cls, folder: Store) -> Self:
        preprocessor = Preprocessor.from_json(folder.read(_PREPROCESSOR_FILE))
        with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's draws as they were.
            model = cls(preprocessor, **read_description(folder, _SHAPE_FILE, dict))
        model.network.load_state_dict(safetensors.torch.load(folder.read(WEIGHTS_FILE)))
        model.network.eval()
        return model

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        return self.preprocessor.types

    def example(self) -> pd.DataFrame:
        return self.preprocessor.example()

    def use_gpu(self) -> None:
        if gpu := current_gpu():
            self.network.to(gpu)


def _table(batch: Any) -> pd.DataFrame:
    if not isinstance(batch, pd.DataFrame):
        raise InputError(
            "This model takes tables, whose columns have names. Give a file such as a .csv, or a data frame."
        )
    return batch
