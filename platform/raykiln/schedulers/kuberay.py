"""A RayJob that starts a cluster for the job. Each retry builds a new one, on which an interrupted run resumes."""

import secrets
from collections.abc import Mapping
from typing import Any

import yaml

from raykiln.cluster.versions import installed_versions
from raykiln.runs.folder import SCHEDULER_JOB_VARIABLE
from raykiln.runs.job_file import job_text
from raykiln.schedulers.nodes import HEAD_GIB, Nodes
from raykiln.spec.job import Job

SECRET = "raykiln"
"""Its keys become variables on every node: the storage, its keys, the tracking URI, and a job's `env.secrets`."""

_ANNOTATION = "raykiln/job"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def ray_job(job: Job, nodes: Nodes, run_id: str, variables: Mapping[str, str], image: str) -> str:
    # KubeRay does not tell a retry from a first try, so the run's folder remembers this name.
    named = {**variables, SCHEDULER_JOB_VARIABLE: f"kuberay-{secrets.token_hex(4)}"}
    head = _pod("ray-head", image, {"cpu": "2", "memory": f"{HEAD_GIB}Gi"}, named)
    # The job is a file in the head's pod. In the entry point it would pass through two shells.
    head["metadata"] = {"annotations": {_ANNOTATION: job_text(job)}}
    source = {"path": "job.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{_ANNOTATION}']"}}
    head["spec"]["volumes"] = [{"name": "job", "downwardAPI": {"items": [source]}}]
    head["spec"]["containers"][0]["volumeMounts"] = [{"name": "job", "mountPath": "/raykiln"}]

    size = {"cpu": str(nodes.cpus), "memory": f"{nodes.memory_gib}Gi"}
    workers = _pod("ray-worker", image, size | ({"nvidia.com/gpu": str(nodes.gpus)} if nodes.gpus else {}), variables)
    if nodes.gpus:
        workers["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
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
