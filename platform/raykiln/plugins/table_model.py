"""A torch network behind a table's preprocessor, as a kind's model."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch

from raykiln.data.columns import Floats, as_table, labels, require_columns
from raykiln.data.preprocessing import Preprocessor
from raykiln.errors import InputError
from raykiln.plugins.network_model import NetworkModel
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_PREPROCESSOR_FILE = "preprocessor.json"


class TableModel(NetworkModel):
    """Write `build`, which gives a network from the preprocessor's `features` to its `outputs`. The rest follows."""

    def __init__(self, preprocessor: Preprocessor, **shape: Any) -> None:
        self.preprocessor = preprocessor
        super().__init__(**shape)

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
        return self.preprocessor.predictions(self.outputs(self.preprocessor.x(as_table(batch))))

    def evaluate(self, batches: Iterable[pd.DataFrame]) -> Mapping[str, Any]:
        truths, outputs = [], []
        for rows in self.with_targets(batches):
            truths.append(rows[self.preprocessor.targets])
            outputs.append(self.outputs(self.preprocessor.x(rows)))
        return self.preprocessor.scores(pd.concat(truths), np.concatenate(outputs))

    def with_targets(self, batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """The rows to score. As in training, it leaves out those whose target is empty."""
        targets, kept, left_out = self.preprocessor.targets, 0, 0
        for batch in map(as_table, batches):
            require_columns(batch, targets)
            known = np.all([labels(batch, name, allow_empty=True) != "" for name in targets], axis=0)
            kept, left_out = kept + int(known.sum()), left_out + int((~known).sum())
            self.preprocessor.y(rows := batch[known])  # Only here is it still known which line a wrong target is on.
            yield rows
        if left_out:
            logger.warning("The target is empty in %d of the rows, which are not scored.", left_out)
        if not kept:
            raise InputError("There are no rows to score. Give a table that has some.")

    def save(self, folder: Store) -> None:
        folder.write(_PREPROCESSOR_FILE, self.preprocessor.to_json().encode())
        super().save(folder)

    @classmethod
    def load(cls, folder: Store, *leading: Any) -> Self:
        return super().load(folder, *leading, Preprocessor.from_json(folder.read(_PREPROCESSOR_FILE)))

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        return self.preprocessor.types

    def example(self) -> pd.DataFrame:
        return self.preprocessor.example()
