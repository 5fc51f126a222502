"""MLflow copies this file into each registered model, and runs it to load one. Nothing is pickled."""

import warnings
from typing import Any

import mlflow

import raykiln
from raykiln.kinds import load_kind, serve

# MLflow asks for type hints on `predict` at each load, and would take them for the model's signature.
with warnings.catch_warnings(record=True):

    class RegisteredModel(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
        def load_context(self, context: Any) -> None:
            run = raykiln.open_run(context.artifacts["run"])
            self._served = serve(load_kind(run.record.entry), raykiln.load_model(run))

        def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
            return self._served.predict(model_input, **self._served.params | (params or {}))


mlflow.models.set_model(RegisteredModel())
