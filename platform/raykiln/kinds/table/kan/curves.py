"""What a trained KAN does with each input."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from raykiln import sdk
from raykiln.kinds.table.kan.kind import MOST_CURVES
from raykiln.kinds.table.kan.layers import features

_ROWS, _POINTS, _EDGES = 128, 33, 6


def input_curves(model: sdk.TableModel, frame: pd.DataFrame) -> list[dict[str, Any]]:
    """For each input, the strongest first: its values, the mean outputs when it is set to each, and its edges."""
    preprocessor, sample = model.preprocessor, frame.sample(min(len(frame), _ROWS), random_state=0)
    x, everything, curves, first = preprocessor.x(sample), preprocessor.x(frame), [], 0
    for column in preprocessor.input_columns[:MOST_CURVES]:
        own = slice(first, first := first + len(column.features))
        curve: dict[str, Any] = {"input": column.name, "type": column.type}
        if column.type == "category":
            settings, curve["values"] = np.eye(len(column.categories)), column.categories
        else:
            low, high = np.quantile(everything[:, own.start], [0.005, 0.995])
            points = np.linspace(low, high, _POINTS)
            settings = np.outer(points, np.eye(len(column.features))[0])  # A second feature marks an empty cell.
            curve |= {
                "values": (points * column.scale + column.mean).tolist(),
                "edges": _edges(model, own.start, points),
            }
        changed = np.tile(x, (len(settings), 1))
        changed[:, own] = settings.repeat(len(x), axis=0)
        outputs = model.outputs(changed).reshape(len(settings), len(x), -1).mean(1)
        means = preprocessor.predictions(outputs).filter(
            regex="^probability" if preprocessor.classes else "^prediction"
        )
        curves.append(curve | {"strength": float(np.ptp(outputs, axis=0).max()), "means": means.to_dict("list")})
    return sorted(curves, key=lambda each: -each["strength"])


@torch.no_grad()
def _edges(model: sdk.TableModel, feature: int, points: np.ndarray) -> list[list[float]]:
    """The curves that vary most, of those from this feature to the first hidden layer."""
    x = torch.zeros(len(points), len(model.preprocessor.features))
    x[:, feature] = torch.tensor(points)
    layer = model.network["kan"].layers[0]
    found = layer.weight[:, feature] @ features(model.network["start"](x)[0][:, feature], layer.grid).T
    return found[found.std(1).argsort(descending=True, stable=True)[:_EDGES]].tolist()
