"""A surrogate in MLflow's registry: the arrays of one mesh in, its fields out."""

from collections.abc import Mapping

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds import Served
from raykiln.kinds.mesh.trained import Surrogate


def serve(surrogate: Surrogate) -> Served:
    schema = surrogate.description.schema
    sizes = {"points": 3, **schema.inputs}

    def predict(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if len(rows := {len(inputs[name]) for name in sizes}) > 1:
            raise InputError(f"{', '.join(sizes)} have {sorted(rows)} rows. Give each one row for every point.")
        conditions = np.array([value for name in schema.conditions for value in inputs[name][0]])
        values = surrogate.stream([inputs[name] for name in sizes], conditions)
        return {name: values[:, columns] for name, columns in schema.target_slices().items()}

    example = {name: np.zeros((2, size)) for name, size in (sizes | schema.conditions).items()}
    return Served(example, predict, extra="mesh")
