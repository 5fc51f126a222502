"""An MLflow server, and a client that is set up for it."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raykiln.errors import InputError
from raykiln.offline import silence_telemetry
from raykiln.runs.folder import RunFolder
from raykiln.storage.aws_credentials import prefer_the_nodes
from raykiln.tracking import variables
from raykiln.tracking.faults import Deleted, fault_of
from raykiln.tracking.links import without_password

silence_telemetry()

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, RunTag  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402
from mlflow.utils.workspace_context import WorkspaceContext  # noqa: E402

__all__ = ["Metric", "MlflowException", "Param", "RunTag", "Server"]

_QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


@dataclass(frozen=True)
class Server:
    uri: str
    workspace: str | None = None
    """None is the server's default one, whatever the shell says."""
    registry_uri: str | None = None
    """None if the server is its own registry."""
    embedded: bool = False

    @classmethod
    def of(cls, folder: RunFolder, uri: str) -> "Server":
        """The workspace and the registry are those that the run began with, in whichever shell."""
        submission, written = folder.record().submission, dict[str, Any]()
        with contextlib.suppress(InputError):
            written = (folder.job_document().values.get("env") or {}).get("vars") or {}
        workspace = None if submission.embedded_mlflow else written.get(variables.WORKSPACE) or submission.workspace
        registry = submission.registry_uri or variables.registry()
        if registry and registry == without_password(given := os.environ.get(variables.REGISTRY, "")).rstrip("/"):
            registry = given.rstrip("/")  # Only the shell has its password.
        return cls(uri, workspace and str(workspace), registry, submission.embedded_mlflow)

    @property
    def is_its_own_registry(self) -> bool:
        return without_password(self.registry_uri or self.uri) == without_password(self.uri)

    @contextlib.contextmanager
    def settings(self, *, seconds: int = 20, retries: int = 0) -> Iterator[None]:
        """MLflow reads these from the environment at each call. By default a dead server holds one for minutes."""
        prefer_the_nodes()
        patience = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(seconds), "MLFLOW_HTTP_REQUEST_MAX_RETRIES": str(retries)}
        changes: dict[str, str | None] = {name: os.environ.get(name, value) for name, value in patience.items()}
        changes |= _QUIET | variables.carried_certificates()
        if self.embedded:
            changes |= dict.fromkeys((variables.SIGV4, variables.AUTH))
        with _environment(changes), WorkspaceContext(self.workspace):
            yield

    @contextlib.contextmanager
    def client(self, **patience: int) -> Iterator[Any]:
        """Whatever goes wrong in the block is raised as a `Fault`."""
        try:
            with self.settings(**patience):
                yield MlflowClient(self.uri, self.registry_uri or self.uri)
        except Exception as error:
            raise fault_of(error) from None

    def find_run(self, client: Any, run_id: str | None) -> Any:
        """None if the server has no such run, as after `mlflow gc`."""
        try:
            return client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def require_undeleted(self, client: Any, run: Any) -> None:
        if run.info.lifecycle_stage == "deleted":
            self._require_undeleted_experiment(client.get_experiment(run.info.experiment_id))
            restore = self._command(f"runs restore --run-id {run.info.run_id}")
            raise Deleted("the run is deleted in MLflow", f"Its folder is whole. To bring it back there: `{restore}`.")

    def experiment_id(self, client: Any, name: str) -> str:
        """It is created if it is missing. Of two jobs that do so at once, one fails, and finds it next time."""
        if experiment := client.get_experiment_by_name(name):
            self._require_undeleted_experiment(experiment)
            return str(experiment.experiment_id)
        # Without this tag, MLflow's page opens the experiment as one for tracing LLM applications.
        return str(client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"}))

    def _require_undeleted_experiment(self, experiment: Any) -> None:
        if experiment.lifecycle_stage == "deleted":
            restore = self._command(f"experiments restore -x {experiment.experiment_id}")
            raise Deleted(
                f"the experiment {experiment.name!r} is deleted, which keeps its name taken",
                f"Bring it back with `{restore}`, or give new jobs another `experiment`.",
            )

    def _command(self, words: str) -> str:
        given = {"MLFLOW_TRACKING_URI": without_password(self.uri), variables.WORKSPACE: self.workspace}
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in given.items() if value), "mlflow", words])


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """The user's own calls to MLflow, in this process, keep the user's settings."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)
