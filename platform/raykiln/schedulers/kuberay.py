"""A RayJob that starts a cluster for the job. Each retry builds a new one, on which the run resumes."""

from collections.abc import Mapping
from typing import Any

import yaml

from raykiln.launch.versions import installed_versions
from raykiln.runs.job_file import job_text
from raykiln.schedulers.nodes import Nodes
from raykiln.spec.job import Job

SECRET = "raykiln"
"""Its keys become variables on every node: the storage, its keys, the tracking URI, and a job's `env.secrets`."""

_ANNOTATION = "raykiln/job"
_HEAD_GIB, _GIB_PER_CPU, _GIB_PER_GPU = 8, 4, 32


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def ray_job(job: Job, nodes: Nodes, run_id: str, variables: Mapping[str, str], image: str) -> str:
    head = _pod("ray-head", image, {"cpu": "2", "memory": f"{_HEAD_GIB}Gi"}, variables)
    # The job is a file in the head's pod. In the entry point it would pass through two shells.
    head["metadata"] = {"annotations": {_ANNOTATION: job_text(job)}}
    source = {"path": "job.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{_ANNOTATION}']"}}
    head["spec"]["volumes"] = [{"name": "job", "downwardAPI": {"items": [source]}}]
    head["spec"]["containers"][0]["volumeMounts"] = [{"name": "job", "mountPath": "/raykiln"}]

    size = {"cpu": str(nodes.cpus), "memory": f"{max(nodes.cpus * _GIB_PER_CPU, nodes.gpus * _GIB_PER_GPU)}Gi"}
    workers = _pod("ray-worker", image, size | ({"nvidia.com/gpu": str(nodes.gpus)} if nodes.gpus else {}), variables)
    if nodes.gpus:
        workers["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes.count)
    spec = {
        "entrypoint": f"raykiln run /raykiln/job.yaml --id {run_id} --address http://127.0.0.1:8265",
        # A retry would resume a run that has stopped at its time limit.
        "backoffLimit": 0 if job.time_limit else job.retries,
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
