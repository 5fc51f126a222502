"""An MLflow server, a client that is set up for it, why a call to it failed, and what `doctor` asks of it."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import botocore.exceptions
import requests

from raykiln.connections import GATEWAY_STATUSES, Cause, cause_of, chain
from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.offline import silence_telemetry
from raykiln.runs.folder import RunFolder
from raykiln.spec.job import Job
from raykiln.spec.secrets import WITHHELD
from raykiln.storage.aws_credentials import prefer_the_nodes
from raykiln.tracking import variables
from raykiln.tracking.links import without_password, without_passwords

silence_telemetry()

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, RunTag  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402
from mlflow.utils.workspace_context import WorkspaceContext  # noqa: E402

__all__ = ["Deleted", "Fault", "Metric", "MlflowException", "NoAnswer", "Param", "RunTag", "Server", "fault_of"]

_QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
_LONGEST_CAUSE = 300
_LOGIN_ADVICE = "Export MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
_PROBE_NAME = "raykiln-doctor"
_EMBEDDED_SECONDS = 120
"""On loopback a dead server refuses at once, so only one that is busy or paused takes this long."""
_NO_ANSWERS: dict[Cause, tuple[str, str]] = {
    "name": ("the server's host name was not found", "Check its address, and your VPN and DNS."),
    "no route": ("the server's machine cannot be reached", "Check its address, your VPN and its firewall."),
    "proxy": ("the proxy on the way to the server failed", "Correct HTTP(S)_PROXY, or add its host to NO_PROXY."),
    "silent": (
        "the server took the connection, and was too slow to answer",
        "It is busy or paused. To wait longer, set MLFLOW_HTTP_REQUEST_TIMEOUT to more seconds.",
    ),
    "hung up": ("the server closed the connection with no answer", "Check that MLflow is up behind any tunnel."),
    "not http": ("what answers at the server's address is not MLflow", "Check the port."),
}
_GATEWAY_ADVICE = "That comes from a gateway or a proxy. Check that MLflow is up behind it, and not overloaded."


class Fault(ServiceError):
    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.fix}" if self.fix else self.cause

    def advising(self, if_down: str) -> str:
        """As whole sentences, with a command's own advice for a server that is down."""
        fix = self.fix or (if_down if isinstance(self, NoAnswer) else "")
        return f"{self.cause.rstrip('.')}. {fix}".rstrip()


class NoAnswer(Fault):
    """The next call would only wait as long."""


class Deleted(Fault):
    """Somebody deleted the run or its experiment in MLflow."""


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
        written = {name: value for name, value in written.items() if value != WITHHELD}  # As in an unpacked run.
        workspace = written.get(variables.WORKSPACE) or submission.workspace
        return cls.at(uri, workspace, submission.registry_uri, submission.embedded_mlflow)

    @classmethod
    def at(cls, uri: str, workspace: str | None, registry: str | None, embedded: bool) -> "Server":
        """From what a run has stored, with what only the shell has."""
        registry = registry or variables.registry()
        if registry and registry == without_password(given := os.environ.get(variables.REGISTRY, "")).rstrip("/"):
            registry = given.rstrip("/")  # Only the shell has its password.
        return cls(uri, str(workspace) if workspace and not embedded else None, registry, embedded)

    @property
    def is_its_own_registry(self) -> bool:
        return without_password(self.registry_uri or self.uri) == without_password(self.uri)

    @contextlib.contextmanager
    def settings(self, *, seconds: int = 20, retries: int = 0) -> Iterator[None]:
        """MLflow reads these from the environment at each call. By default a dead server holds one for minutes."""
        prefer_the_nodes()
        seconds = max(seconds, _EMBEDDED_SECONDS) if self.embedded else seconds
        patience = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(seconds), "MLFLOW_HTTP_REQUEST_MAX_RETRIES": str(retries)}
        changes: dict[str, str | None] = {name: os.environ.get(name, value) for name, value in patience.items()}
        changes |= _QUIET | variables.carried_certificates()
        if self.embedded:
            changes |= dict.fromkeys((variables.SIGV4, variables.AUTH))
        before = variables.swap(changes)
        try:
            with WorkspaceContext(self.workspace):
                yield
        finally:
            variables.swap(before)  # The user's own calls to MLflow, in this process, keep the user's settings.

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


def fault_of(error: Exception) -> Fault:
    """MLflow lets through the errors of requests, boto3, SQLAlchemy and the OS, or raises its own over them."""
    for each in chain(error):
        match each:
            case Fault():
                return each
            case RaykilnError():
                return Fault(str(each))
            case requests.exceptions.RetryError():
                return Fault(f"the server fails: {_words(list(chain(each))[-1])}")
            case requests.exceptions.SSLError():
                fix = (
                    "Set MLFLOW_TRACKING_SERVER_CERT_PATH to the certificate of the server's authority, and "
                    "MLFLOW_TRACKING_CLIENT_CERT_PATH to yours if it asks for one."
                )
                return NoAnswer(f"TLS failed: {_words(list(chain(each))[-1])}", fix)
            case requests.ConnectionError() | requests.Timeout():
                # For a server that refuses, each command has its own advice.
                return NoAnswer(*_NO_ANSWERS.get(cause_of(each), ("the server does not answer", None)))
            case botocore.exceptions.ConnectionError() | botocore.exceptions.ReadTimeoutError():
                fix = "Set MLFLOW_S3_ENDPOINT_URL to the S3 server that holds MLflow's artifacts."
                return NoAnswer(f"the artifacts go straight to S3: {_words(each)}", fix)
            case botocore.exceptions.NoCredentialsError() | botocore.exceptions.ClientError():
                fix = "Export AWS keys that may write there, and MLFLOW_S3_ENDPOINT_URL if it is not Amazon's."
                return Fault(f"the artifacts go straight to S3: {_words(each)}", fix)
            case requests.HTTPError() if each.response is not None:
                status = each.response.status_code
                cause = f"the server answered {status} {each.response.reason}"
                return Fault(
                    cause, {401: _LOGIN_ADVICE, **dict.fromkeys(GATEWAY_STATUSES, _GATEWAY_ADVICE)}.get(status)
                )
    code = getattr(error, "error_code", None)
    if code in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED"):
        return Fault("the server refused the login", _LOGIN_ADVICE)
    if code == "PERMISSION_DENIED":
        return Fault(_words(error), "Ask its administrator for the right to write there, or set another `experiment`.")
    return Fault(_words(error))


def _words(error: BaseException) -> str:
    return without_passwords(" ".join(str(error).split()))[:_LONGEST_CAUSE]


def try_reading(server: Server, *, registry: bool = False) -> Fault | None:
    try:
        with server.client() as client:
            (client.search_registered_models if registry else client.search_experiments)(max_results=1)
    except Fault as fault:
        return fault
    return None


def try_writing(server: Server) -> Fault | None:
    """Do what the mirror does for a job that names no experiment, in a run that is deleted again."""
    step = "a run"
    try:
        with server.client() as client:
            experiment = server.experiment_id(client, Job.model_fields["experiment"].default)
            run = client.create_run(experiment, run_name=_PROBE_NAME).info
            try:
                step = "a metric"
                client.log_metric(run.run_id, _PROBE_NAME, 1.0)
                step = "an artifact"
                client.log_text(run.run_id, "", f"{_PROBE_NAME}.txt")
                _delete_artifact(server, run.artifact_uri)
            finally:
                # Jobs need no right to delete.
                with contextlib.suppress(Fault), server.client() as again:
                    again.set_terminated(run.run_id)
                    again.delete_run(run.run_id)
    except Fault as fault:
        return type(fault)(f"{step} was not written: {fault.cause}", fault.fix)
    return None


def _delete_artifact(server: Server, artifact_uri: str) -> None:
    """MLflow keeps a deleted run's artifacts."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    with contextlib.suppress(Fault), server.client():
        get_artifact_repository(artifact_uri, tracking_uri=server.uri).delete_artifacts(f"{_PROBE_NAME}.txt")
