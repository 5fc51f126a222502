"""A plug-in for MLflow's client in a user's script: whichever run the script starts, it is the job's.

Metrics, params and tags go to the journal, as those of `raykiln.log` do, and artifacts to the output folder. So they
feed a sweep, need no server, and reach MLflow through the mirror, which alone sets the run's status. All other calls,
such as those for logged models, go to the job's server. Where there is none, they go to a database among the outputs.
"""

import functools
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlflow.entities import Experiment, Run, RunData, RunInfo, RunInputs
from mlflow.store.tracking.rest_store import RestStore
from mlflow.utils.async_logging.run_operations import RunOperations
from mlflow.utils.credentials import get_default_host_creds

from raykiln.script_log import FILE_VARIABLE, append
from raykiln.tracking.script_variables import NO_SERVER, OWN_URI, RUN_FILE

_NAMING_SECONDS = 15.0
_RESERVED = ("mlflow.", "raykiln.")


def store_for(store_uri: str, **_: object) -> Any:
    """A script that names another server than the job's gets that server."""
    if store_uri == NO_SERVER:
        return _JobsRun(None)
    server = RestStore(functools.partial(get_default_host_creds, store_uri))
    return _JobsRun(server) if store_uri.rstrip("/") == os.environ[OWN_URI].rstrip("/") else server


class _JobsRun:
    def __init__(self, server: Any) -> None:
        self._server, self._outputs = server, Path(os.environ["RAYKILN_OUTPUT_DIR"])
        self._began = int(time.time() * 1000)
        self._metrics, self._params, self._tags = dict[str, Any](), dict[str, Any](), dict[str, Any]()
        self.supports_workspaces = server is not None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and self._server is None:
            raise AttributeError(name)
        return getattr(self._server or self._database, name)

    @functools.cached_property
    def _database(self) -> Any:
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        return SqlAlchemyStore(f"sqlite:///{self._outputs}/mlflow.db", self._outputs.as_uri())

    @functools.cached_property
    def _ids(self) -> tuple[str, str]:
        """Of the run and its experiment. A server that is down holds the script up for a moment only."""
        file, deadline = Path(os.environ[RUN_FILE]), time.monotonic() + _NAMING_SECONDS
        while self._server and not file.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        return tuple(json.loads(file.read_text())) if file.exists() else (os.environ["RAYKILN_RUN_ID"], "0")

    def _is_own(self, run_id: str) -> bool:
        """Another rank may have given it either name."""
        return run_id in (self._ids[0], os.environ["RAYKILN_RUN_ID"])

    def get_experiment(self, experiment_id: str | None = None) -> Any:
        return self.get_experiment_by_name("raykiln")

    def get_experiment_by_name(self, name: str) -> Any:
        return Experiment(self._ids[1], name, self._outputs.as_uri(), "active")

    def create_experiment(self, *_: object, **__: object) -> str:
        return self._ids[1]

    def create_run(self, tags: Iterable[Any] = (), **_: object) -> Any:
        self.log_batch(self._ids[0], tags=tags)
        return self.get_run(self._ids[0])

    def get_run(self, run_id: str) -> Any:
        if not self._is_own(run_id):
            return self.__getattr__("get_run")(run_id)
        name, outputs = os.environ["RAYKILN_RUN_ID"], self._outputs.as_uri()
        info = RunInfo(*self._ids, "", "RUNNING", self._began, None, "active", outputs, name)
        data = RunData(*(list(each.values()) for each in (self._metrics, self._params, self._tags)))
        return Run(info, data, RunInputs([]))

    def update_run_info(self, run_id: str, *arguments: Any, **options: Any) -> Any:
        if not self._is_own(run_id):
            return self.__getattr__("update_run_info")(run_id, *arguments, **options)
        return self.get_run(run_id).info

    def log_batch(
        self, run_id: str, metrics: Iterable[Any] = (), params: Iterable[Any] = (), tags: Iterable[Any] = ()
    ) -> RunOperations:
        """An append to a file is quick, so it serves for the calls that are not to wait too."""
        if not self._is_own(run_id):
            self.__getattr__("log_batch")(run_id, metrics, params, tags)
            return RunOperations([])
        path = os.environ[FILE_VARIABLE]
        for metric in metrics:
            # MLflow gives step 0 to all values that have none. The journal keeps one value for each step.
            step = None if not metric.step and metric.key in self._metrics else max(0, int(metric.step or 0))
            append(path, {"step": step, "time": time.time(), "metrics": {metric.key: float(metric.value)}})
            self._metrics[metric.key] = metric
        new_params = {each.key: each for each in params}
        new_tags = {each.key: each for each in tags if not each.key.startswith(_RESERVED)}
        if new_params or new_tags:
            append(path, {"params": _as_texts(new_params), "tags": _as_texts(new_tags)})
        self._params |= new_params
        self._tags |= new_tags
        return RunOperations([])

    def log_metric(self, run_id: str, metric: Any) -> RunOperations:
        return self.log_batch(run_id, metrics=[metric])

    def log_param(self, run_id: str, param: Any) -> RunOperations:
        return self.log_batch(run_id, params=[param])

    def set_tag(self, run_id: str, tag: Any) -> RunOperations:
        return self.log_batch(run_id, tags=[tag])

    log_batch_async, log_metric_async, log_param_async, set_tag_async = log_batch, log_metric, log_param, set_tag

    def _on_the_server(self, name: str, *arguments: Any, **options: Any) -> None:
        """For links between the run and models or data sets, which need a run that a server knows."""
        if self._server and self._ids[0] != os.environ["RAYKILN_RUN_ID"]:
            getattr(self._server, name)(*arguments, **options)

    log_inputs = functools.partialmethod(_on_the_server, "log_inputs")
    log_outputs = functools.partialmethod(_on_the_server, "log_outputs")
    record_logged_model = functools.partialmethod(_on_the_server, "record_logged_model")
    flush_async_logging = functools.partialmethod(_on_the_server, "flush_async_logging")
    shut_down_async_logging = functools.partialmethod(_on_the_server, "shut_down_async_logging")


def _as_texts(entities: dict[str, Any]) -> dict[str, str]:
    return {key: str(each.value) for key, each in entities.items()}
