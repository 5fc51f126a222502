"""The machines that a job's own cluster needs, and the RayJob or the batch script that asks for them."""

import math
import re
import secrets
import shlex
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from raykiln.cluster.machine import installed_versions
from raykiln.errors import InputError
from raykiln.runs.folder import SCHEDULER_JOB_VARIABLE
from raykiln.runs.job_file import job_text
from raykiln.spec.job import Job
from raykiln.spec.placement import Node, requested
from raykiln.spec.threads import may_borrow

SECRET = "raykiln"
"""Its keys become variables on every node: the storage, its keys, the tracking URI, and a job's `env.secrets`."""

_ANNOTATION = "raykiln/job"
HEAD_GIB = 8
"""For Ray's own processes and the driver, which prepares the data."""
_CPU_WORKERS_ON_A_NODE = 4
_CPUS_PER_GPU = 4
"""Few GPU nodes have less, and a request that no node can meet would never start."""
_GIB_PER_CPU, _GIB_PER_GPU = 4, 32


@dataclass(frozen=True)
class Nodes:
    count: int
    cpus: int
    gpus: int
    """Like `cpus`, of each node."""

    @property
    def memory_gib(self) -> int:
        """For the workers of one node."""
        return max(self.cpus * _GIB_PER_CPU, self.gpus * _GIB_PER_GPU)

    @classmethod
    def of(cls, job: Job, gpus_per_node: int | None) -> "Nodes":
        """For the most workers that the job takes. A sweep gets room for `tune.concurrency` trials."""
        placement = requested(job, [Node(1, gpus_per_node or 0)])[0]
        trials = job.tune.concurrency if job.tune and job.tune.concurrency != "auto" else 1
        workers, gpus = placement.workers * trials, placement.gpus_per_worker
        holders = placement.parts()[0].workers * trials if gpus else 0
        most = 8 if gpus_per_node is None else gpus_per_node
        if gpus > most:
            raise InputError(f"A worker needs {gpus} GPUs, and a node has {most}. Raise --gpus-per-node.")
        count = math.ceil(holders / (most // gpus) if gpus else workers / _CPU_WORKERS_ON_A_NODE)
        cpus, gpus = math.ceil(workers / count) * placement.cpus_per_worker, math.ceil(holders / count) * gpus
        return cls(count, max(cpus, gpus * _CPUS_PER_GPU) if may_borrow(job) else cpus, gpus)


def plain_name(name: str) -> str:
    """A name that Kubernetes, Slurm and a shell all take as it is."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[:24].rstrip("-") or "job"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def ray_job(
    job: Job, nodes: Nodes, run_id: str, variables: Mapping[str, str], image: str, rdma: Mapping[str, str]
) -> str:
    """Each retry builds a new cluster, on which an interrupted run resumes. `rdma` is a resource with its count."""
    # KubeRay does not tell a retry from a first try, so the run's folder remembers this name.
    named = {**variables, SCHEDULER_JOB_VARIABLE: f"kuberay-{secrets.token_hex(4)}"}
    head = _pod("ray-head", image, {"cpu": "2", "memory": f"{HEAD_GIB}Gi"}, named)
    # The job is a file in the head's pod. In the entry point it would pass through two shells.
    head["metadata"] = {"annotations": {_ANNOTATION: job_text(job)}}
    source = {"path": "job.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{_ANNOTATION}']"}}
    head["spec"]["volumes"] = [{"name": "job", "downwardAPI": {"items": [source]}}]
    head["spec"]["containers"][0]["volumeMounts"] = [{"name": "job", "mountPath": "/raykiln"}]

    size = {"cpu": str(nodes.cpus), "memory": f"{nodes.memory_gib}Gi", **rdma}
    workers = _pod("ray-worker", image, size | ({"nvidia.com/gpu": str(nodes.gpus)} if nodes.gpus else {}), variables)
    if nodes.gpus:
        workers["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    if rdma:
        workers["spec"]["containers"][0]["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes.count)
    spec = {
        "entrypoint": f"raykiln node kuberay /raykiln/job.yaml --id {run_id} --address http://127.0.0.1:8265",
        "backoffLimit": job.retries,
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": {
            "rayVersion": installed_versions(["ray"])["ray"],
            "authOptions": {"mode": "token"},
            "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": head},
            "workerGroupSpecs": [{"groupName": "workers", **counts, "rayStartParams": {}, "template": workers}],
        },
    }
    manifest = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": run_id}, "spec": spec}
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _pod(name: str, image: str, size: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, Any]:
    container = {
        "name": name,
        "image": image,
        "envFrom": [{"secretRef": {"name": SECRET}}],
        # Kubernetes expands $(NAME) in a value, and reads $$ as $.
        "env": [{"name": key, "value": value.replace("$", "$$")} for key, value in variables.items()],
        "resources": {"requests": size, "limits": size},
    }
    return {"spec": {"containers": [container]}}


def batch_script(
    job: Job, nodes: Nodes, run_id: str | None, variables: Mapping[str, str], shells_own: Collection[str]
) -> str:
    """It starts a Ray cluster in its allocation, and runs the job to its end over any number of those.

    The shell that calls sbatch overrules the `shells_own` of `variables`, as it may add a password to them.
    """
    name = plain_name(job.name)
    exports = [
        f"[[ -n ${{{key}:-}} ]] || export {key}={shlex.quote(value)}"
        if key in shells_own
        else f"export {key}={shlex.quote(value)}"
        for key, value in variables.items()
    ]
    parts = {
        "NAME": name,
        "NODES": str(nodes.count),
        "CPUS": str(nodes.cpus),
        # Slurm gives every node the same, and the first is the head too.
        "MEMORY": str(nodes.memory_gib + HEAD_GIB),
        "GPUS": str(nodes.gpus),
        "GPU_LINE": f"#SBATCH --gpus-per-node={nodes.gpus}\n" * bool(nodes.gpus),
        "ID": run_id or f"{name}-$SLURM_JOB_ID",
        "PYTHON": shlex.quote(sys.executable),
        "EXPORTS": "\n".join(exports),
        "JOB": shlex.quote(job_text(job)),
    }
    template = Path(__file__).with_name("slurm.sh").read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda found: parts[found[1]], template)
