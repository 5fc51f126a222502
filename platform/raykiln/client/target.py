"""Which cluster runs a job, and which MLflow tracks it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from raykiln.cluster.jobs_client import JobsClient, dashboard_url, require_well_formed, users_token
from raykiln.cluster.machine import compare_versions, is_loopback, is_own_address, usable_part
from raykiln.cluster.profiles import NODES_S3_VARIABLE, NODES_TRACKING_VARIABLE
from raykiln.errors import InputError
from raykiln.runs.lookup import default_storage
from raykiln.runs.record import Submission
from raykiln.services.embedded import Embedded, Name
from raykiln.spec.job import Job
from raykiln.spec.placement import Placement, place, requested
from raykiln.spec.threads import on_own_machine, on_shared_nodes, runs_at_once
from raykiln.storage.store import Store
from raykiln.tracking.links import without_password


def given_address(address: str | None) -> str | None:
    return address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or None


@dataclass(frozen=True)
class Target:
    """None stands for the embedded service."""

    address: str | None
    tracking_uri: str | None
    local: bool = False
    """The job runs in this process, and needs neither."""

    @classmethod
    def choose(cls, address: str | None, earlier: Submission | None = None, *, local: bool = False) -> "Target":
        """From the argument and the environment. A resumed run keeps its MLflow, and by default its cluster."""
        if local:
            if address:
                raise InputError("--local runs the job in this process, and --address on a cluster. Remove one.")
            return cls(None, None, local=True)
        address, uri = given_address(address), os.environ.get("MLFLOW_TRACKING_URI") or None
        require_well_formed(uri or "", "MLFLOW_TRACKING_URI")
        if earlier:
            address = address or (None if earlier.embedded_ray else earlier.address)
        if earlier and earlier.tracking_uri:
            if earlier.embedded_mlflow:
                uri = None
            elif not uri or without_password(uri).rstrip("/") != without_password(earlier.tracking_uri):
                uri = earlier.tracking_uri
        embedded = Embedded()
        own_ray = not address or address == "local" or embedded.is_ray(address)
        own_mlflow = not uri or embedded.is_mlflow(uri)
        return cls(None if own_ray else dashboard_url(address or ""), None if own_mlflow else _checked_uri(uri or ""))

    @classmethod
    def of_tracking(cls, earlier: Submission | None, *, keep: bool, notify: Callable[[str], None]) -> "Target":
        """For a command that needs only MLflow. The embedded one is started."""
        if (target := cls.choose("local", earlier)).tracking_uri is None:
            Embedded().start(["mlflow"], keep=keep, notify=notify)
        return target

    def start_services(self, *, keep: bool, notify: Callable[[str], None]) -> None:
        needed: dict[Name, str | None] = {"ray": self.address, "mlflow": self.tracking_uri}
        if names := [name for name, given in needed.items() if given is None and not self.local]:
            Embedded().start(names, keep=keep, notify=notify)

    def jobs(self) -> JobsClient:
        return JobsClient(self.address, users_token()) if self.address else Embedded().jobs()

    def tracking(self) -> str:
        return self.tracking_uri or Embedded().tracking_uri

    def place(self, job: Job) -> Placement:
        """Refuse a job that the cluster can never hold. This starts no service."""
        if self.local:
            return requested(job, [])[-1]  # The driver cuts it down to one worker.
        if self.address is None:
            own = [Embedded().node()]
            return on_own_machine(job, place(job, own, embedded=True), usable_part(own), runs_at_once(job))
        nodes = self.jobs().nodes()
        resources = [node.resources for node in nodes]
        # Ray does not tell an autoscaler's limits.
        placement = requested(job, resources)[0] if any(node.in_group for node in nodes) else place(job, resources)
        return on_shared_nodes(job, placement, resources)

    def tracking_for_nodes(self) -> str:
        """Behind a tunnel or a published port, the nodes know the user's MLflow by another address."""
        own = self.tracking_uri == os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
        return (own and os.environ.get(NODES_TRACKING_VARIABLE)) or self.tracking()

    def has_other_machines(self) -> bool:
        return bool(self.address) and any(node.in_group or not is_own_address(node.ip) for node in self.jobs().nodes())

    def require_reach(self, storage: Store) -> None:
        """Refuse storage or tracking that a cluster on other machines cannot reach."""
        if not (self.address and (others := [each for each in self.jobs().nodes() if not is_own_address(each.ip)])):
            return
        remote = f"The cluster at {without_password(self.address)} has other machines, which cannot reach"
        problems = []
        if storage == default_storage():
            problems.append(
                f"{remote} {storage}. Set --storage to an s3:// address, or a folder that all of them mount."
            )
        endpoint = os.environ.get(NODES_S3_VARIABLE) or os.environ.get("AWS_ENDPOINT_URL", "")
        if storage.remote and is_loopback(urlsplit(endpoint).hostname):
            advice = "Give the address that they know it by, with `raykiln cluster add NAME --nodes-s3-endpoint URL`."
            problems.append(f"{remote} the S3 server at {without_password(endpoint)}. {advice}")
        uri = self.tracking_uri and self.tracking_for_nodes()
        local = uri is None or uri.startswith("sqlite:") or is_loopback(urlsplit(uri).hostname)
        if local and not all(node.is_worker for node in others):  # Only the head talks to MLflow.
            problems.append(f"{remote} this machine's MLflow. Set MLFLOW_TRACKING_URI to a server that they can.")
        if problems:
            raise InputError(*problems)

    def require_versions(self) -> list[str]:
        """Refuse a cluster that cannot run this machine's Raykiln. Returns warnings."""
        return compare_versions(self.jobs().versions()) if self.address else []


def _checked_uri(uri: str) -> str:
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}"
    if uri.startswith(("http://", "https://", "postgresql", "mysql", "databricks")):
        return uri.rstrip("/")
    raise InputError(
        f"MLFLOW_TRACKING_URI is {without_password(uri)!r}. Give a server's address, as in http://mlflow:5000, "
        "or unset it to use the embedded MLflow."
    )


def jobs_of(submission: Submission) -> JobsClient:
    """The client of the cluster that a run was handed to."""
    embedded = Embedded()
    return embedded.jobs() if embedded.is_ray(submission.address) else JobsClient(submission.address, users_token())
