"""Write a job for KubeRay or Slurm, in place of submitting it."""

import os
import re
from dataclasses import replace
from typing import Literal
from urllib.parse import urlsplit

import raykiln
from raykiln.api.jobs import log_notice
from raykiln.checks.job import JobSource, LoadedJob, load_job, located
from raykiln.checks.sweep import require_comparable
from raykiln.client.bundle import Bundle, check_here
from raykiln.client.submission import Notify, new_run_id, require_valid_id
from raykiln.cluster.machine import is_loopback
from raykiln.cluster.profiles import NODES_S3_VARIABLE, NODES_TRACKING_VARIABLE
from raykiln.errors import InputError, StorageError, suggest
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.lookup import PathLike, default_storage, open_storage
from raykiln.schedulers.templates import SECRET, Nodes, batch_script, plain_name, ray_job
from raykiln.spec.overrides import Overrides
from raykiln.spec.secrets import secrets_in
from raykiln.storage.store import Store
from raykiln.tracking import variables as mlflow_variables
from raykiln.tracking.links import without_password

Scheduler = Literal["kuberay", "slurm"]


def emit(
    job: JobSource,
    overrides: Overrides = (),
    *,
    scheduler: Scheduler,
    storage: PathLike | None = None,
    run_id: str | None = None,
    image: str | None = None,
    gpus_per_node: int | None = None,
    rdma: str | None = None,
    notify: Notify = log_notice,
) -> str:
    """A RayJob manifest, or a batch script. It holds no secret. `rdma` is a pod's RDMA resource, or NAME=COUNT."""
    if scheduler not in ("kuberay", "slurm"):
        raise InputError(f"There is no scheduler {scheduler!r}. {suggest(scheduler, ['kuberay', 'slurm'])}")
    if (image or rdma) and scheduler == "slurm":
        raise InputError(f"{'--image' if image else '--rdma'} applies only to --emit kuberay. Remove it.")
    if run_id is not None:
        require_valid_id(run_id)
        if scheduler == "kuberay" and run_id[0].isdigit():
            raise InputError(f"--id is {run_id!r}, but a RayJob's name must start with a letter.")
    loaded, store = load_job(job, overrides), open_storage(storage)
    nodes, variables = Nodes.of(loaded.job, gpus_per_node), _variables(store)
    with located(loaded.places):
        check_here(loaded, loaded.job.worker_counts()[0])
        require_comparable(loaded.kind, loaded.job)
    private = [name for name, value in variables.items() if secrets_in(value)]
    if scheduler == "slurm":
        for name in private:
            notify(f"{name} holds a secret, which the script leaves out. Export it in the shell that calls sbatch.")
        # An address loses its login. One that holds a secret in another place is left out.
        variables |= {name: without_password(variables[name]) for name in private}
        variables = {name: value for name, value in variables.items() if not secrets_in(value)}
        return batch_script(loaded.job, nodes, run_id, variables, {"MLFLOW_TRACKING_URI", *private})

    devices = _rdma_resource(rdma, nodes, notify)
    run_id = run_id or f"{plain_name(loaded.job.name)}-{new_run_id()[:6]}"
    if store == default_storage():
        del variables["RAYKILN_STORAGE"]
        notify(f"With no --storage, the Secret {SECRET} must have RAYKILN_STORAGE.")
    for name, value in list(variables.items()):
        if name in private:
            del variables[name]
            notify(f"{name} holds a secret, so the Secret {SECRET} must have it.")
        elif "://" in value and is_loopback(urlsplit(value).hostname):
            notify(f"No pod reaches {variables.pop(name)}, so the Secret {SECRET} must have {name}.")
    _pack(loaded, store, run_id, notify)
    image = image or f"raykiln:{raykiln.__version__}-{'cuda' if nodes.gpus else 'cpu'}"
    return ray_job(loaded.job, nodes, run_id, variables, image, devices)


def _rdma_resource(given: str | None, nodes: Nodes, notify: Notify) -> dict[str, str]:
    if given is None:
        if nodes.gpus and nodes.count > 1:
            notify(f"The GPUs of the {nodes.count} pods will talk over TCP. If the cluster has RDMA, add --rdma.")
        return {}
    if not nodes.gpus:
        raise InputError("--rdma is for GPUs, and this job has none. Add --gpus-per-node, or remove --rdma.")
    if not (found := re.fullmatch(r"([a-z0-9.-]+/[\w.-]+)(?:=([1-9]\d*))?", given, re.ASCII)):
        advice = "Give a resource that `kubectl describe node` lists, as in rdma/ib or, with a count, rdma/ib=8."
        raise InputError(f"--rdma is {given!r}. {advice}")
    return {found[1]: found[2] or "1"}


def _variables(storage: Store) -> dict[str, str]:
    """As the shell has them, so an address may hold a password."""
    given = os.environ.get
    variables = {
        "RAYKILN_STORAGE": str(storage),
        "RAYKILN_CACHE": given("RAYKILN_CACHE"),
        "MLFLOW_TRACKING_URI": given(NODES_TRACKING_VARIABLE) or given("MLFLOW_TRACKING_URI"),
        "AWS_ENDPOINT_URL": storage.remote and (given(NODES_S3_VARIABLE) or given("AWS_ENDPOINT_URL")),
        **{name: given(name) for name in mlflow_variables.shareable()},
    }
    return {name: value for name, value in variables.items() if isinstance(value, str) and value}


def _pack(loaded: LoadedJob, storage: Store, run_id: str, notify: Notify) -> None:
    """Leave the job's files and modules where its run will be."""
    cause = "Only s3:// storage can bring them there."
    if storage.remote:
        try:
            folder, bundle = RunFolder(storage / run_id), Bundle.pack(loaded, storage, True, notify)
            # A run that has begun keeps its code.
            (replace(bundle, code=None) if folder.store.exists(RECORD_FILE) else bundle).keep_in(folder)
            return
        except StorageError as error:
            cause = f"They were not staged: {error}"
    if loaded.job.import_paths() or (loaded.job.stage_files and loaded.job.local_files()):
        notify(f"warning: the pods must have the job's files and modules at the same paths. {cause}")
