"""A surrogate in MLflow's registry: the arrays of one mesh in, its fields out."""

from collections.abc import Mapping

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.ranges import Ranges
from raykiln.kinds.mesh.trained import Surrogate
from raykiln.plugins.interface import Served


def serve(surrogate: Surrogate) -> Served:
    schema, ranges = surrogate.description.schema, surrogate.description.ranges
    sizes = {"points": 3, **schema.inputs}

    def predict(inputs: Mapping[str, np.ndarray], extrapolate: bool = False) -> dict[str, np.ndarray]:
        if len(rows := {len(inputs[name]) for name in sizes}) > 1 or 0 in rows:
            raise InputError(f"{', '.join(sizes)} have {sorted(rows)} rows. Give each one row for every point.")
        for name in (*sizes, *schema.conditions):
            if not np.isfinite(inputs[name]).all():
                raise InputError(f"{name} has NaN or infinity. Give finite numbers.")
        for name in schema.conditions:
            if len(np.unique(inputs[name], axis=0)) != 1:
                raise InputError(f"The condition {name} holds for the whole mesh. Give it one row.")
        if not extrapolate and (excess := "; ".join(ranges.excesses(inputs["points"], inputs))):
            advice = "Check the units. To predict anyway, pass params={'extrapolate': True}."
            raise InputError(f"The input lies far outside what the model was trained on: {excess}. {advice}")
        conditions = np.array([value for name in schema.conditions for value in inputs[name][0]])
        values = surrogate.stream([inputs[name] for name in sizes], conditions)
        return {name: values[:, columns] for name, columns in schema.target_slices().items()}

    return Served(_example(ranges), predict, {"extrapolate": False}, extra="mesh")


def _example(ranges: Ranges) -> dict[str, np.ndarray]:
    """Two points that the model accepts, as MLflow tries the example."""
    box = ranges.coordinates
    middle, widths = np.add(box.low, box.high) / 2, np.subtract(box.high, box.low)
    half = widths / 2 * min(1.0, box.most / (float(np.linalg.norm(widths)) or 1)) / (1 if ranges.exact else 2)
    example = {"points": np.stack([middle - half, middle + half])}
    for name, each in ranges.fields.items():
        larger = np.where(np.abs(each.low) > np.abs(each.high), each.low, each.high)
        example[name] = np.tile(larger.astype(np.float64), (2, 1))
    return example
