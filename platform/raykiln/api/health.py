"""`doctor`: check a cluster from this machine, and then from each of its nodes."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raykiln.api.jobs import log_notice
from raykiln.client.code import pack_code
from raykiln.client.submission import Notify
from raykiln.client.target import Target
from raykiln.cluster import doctor_job
from raykiln.cluster.environment import runtime_env
from raykiln.cluster.worker_setup import python_command
from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.plugins.interface import Kind, installed_kinds, load_kind
from raykiln.runs.lookup import PathLike, cache_for, open_storage, require_writable
from raykiln.services.embedded import Embedded
from raykiln.spec.job import Job
from raykiln.storage.store import Store
from raykiln.tracking import variables
from raykiln.tracking.links import without_password

_SECONDS = 180.0
Level = Literal["ok", "warning", "error"]
Seen = Mapping[str, Any]

_LEAST_DISK_GIB = 10


@dataclass(frozen=True)
class Finding:
    topic: Literal["cluster", "versions", "packages", "devices", "storage", "tracking"]
    level: Level
    message: str
    fix: str | None = None


def doctor(
    *, address: str | None = None, storage: PathLike | None = None, notify: Notify = log_notice
) -> list[Finding]:
    """A finding that is not ok has a fix. With no address, it starts the embedded services to check them."""
    findings: list[Finding] = []
    with Embedded().in_use():
        try:
            findings.extend(_examine(Target.choose(address), open_storage(storage), notify))
        except RaykilnError as error:
            findings.append(_finding("cluster", str(error)))
    return findings


def _examine(target: Target, storage: Store, notify: Notify) -> Iterator[Finding]:
    target.start_services(keep=False, notify=notify)
    count = len(target.jobs().nodes())
    shown = without_password(target.jobs().address)
    yield Finding("cluster", "ok", f"Ray at {shown} has {count} node{'s' * (count != 1)}.")
    try:
        yield from (_finding("versions", warning, "warning") for warning in target.require_versions())
    except InputError as error:
        yield from (_finding("versions", problem.message) for problem in error.problems)
    server = {"workspace": target.tracking_uri and variables.workspace(), "embedded": target.tracking_uri is None}
    yield from _from_this_machine(target.tracking(), server)

    stores, probe = {"storage": storage, "cache": cache_for(storage)}, f".doctor-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as written:
        for name, store in list(stores.items()):
            try:
                require_writable(store)
                store.write(probe, b"")
                written.callback(store.remove, probe)
            except RaykilnError as error:
                del stores[name]
                yield _finding("storage", str(error))
        notify("Asking each node.")
        kinds, places = list(_kinds()), {name: str(store) for name, store in stores.items()}
        order = {"stores": places, "probe": probe, "modules": [each for kind in kinds for each in kind.packages]}
        seen = _ask_nodes(target, order | {"mlflow": server}, s3=any(store.remote for store in stores.values()))
    yield from judge(seen["nodes"], kinds, places)
    yield judge_tracking(seen["tracking"], without_password(target.tracking_for_nodes()))


def _from_this_machine(uri: str, settings: Mapping[str, Any]) -> Iterator[Finding]:
    """`sync` and `register` run here."""
    from raykiln.tracking.server import Server, try_reading

    server = Server(uri, registry_uri=os.environ.get(variables.REGISTRY) or None, **settings)
    if fault := try_reading(server):
        message = f"MLflow at {without_password(uri)}, from this machine: {fault.cause}"
        yield Finding(
            "tracking", "warning", message, fault.fix or "To open its pages here, check the address and any tunnel."
        )
    if not server.is_its_own_registry and (fault := try_reading(server, registry=True)):
        message = f"The registry at {variables.registry()}, from this machine: {fault.cause}"
        yield Finding("tracking", "warning", message, fault.fix or f"Correct {variables.REGISTRY}, or unset it.")


def _kinds() -> Iterator[Kind]:
    for entry in installed_kinds().values():
        with contextlib.suppress(InputError):
            yield load_kind(entry.value)


def _ask_nodes(target: Target, order: Mapping[str, Any], *, s3: bool) -> dict[str, Any]:
    jobs, job_id = target.jobs(), f"raykiln-doctor-{secrets.token_hex(4)}"
    # Ray hides the GPUs from a task that reserves none. A dead S3 server is not worth a second try here.
    settings = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "AWS_MAX_ATTEMPTS": "1"}
    job = Job.model_validate({"kind": "doctor", "env": {"vars": settings}})
    code = jobs.upload(pack_code("raykiln", None))
    env = runtime_env(job, code, target.tracking_for_nodes(), embedded=target.address is None, s3=s3)
    jobs.submit(job_id, python_command(doctor_job.__name__, json.dumps(order)), env, {})
    deadline = time.monotonic() + _SECONDS
    while (state := jobs.job(job_id, seconds=None)) and state.active:
        if time.monotonic() > deadline:
            jobs.stop(job_id)
            raise ServiceError(f"A small job did not end in {_SECONDS:g} s. Look for {job_id} in Ray's dashboard.")
        time.sleep(0.5)
    _, found, answer = jobs.log(job_id, seconds=None).partition(doctor_job.MARK)
    if not found:
        last = (state.message if state else "").strip().rpartition("\n")[2].rstrip(".")
        raise ServiceError(f"The head cannot run a job: {last}. Install Raykiln on every node, or in their image.")
    return dict(json.loads(answer.splitlines()[0]))


def _finding(topic: Any, text: str, level: Any = "error") -> Finding:
    """A message's first sentence is what is wrong, and the rest is what to do."""
    message, _, fix = text.partition(". ")
    return Finding(topic, level, f"{message.rstrip('.')}.", fix or None)


def judge(nodes: Sequence[Seen], kinds: Sequence[Kind], places: Mapping[str, str]) -> Iterator[Finding]:
    """`places` has the storage and the cache, as the user knows them."""
    for node in nodes:
        if "error" in node:
            message = f"{node['host']} could not run a task: {node['error']}"
            yield Finding("cluster", "error", message, "Install Raykiln there, and restart the node.")
    if seen := [node for node in nodes if "error" not in node]:
        yield from _versions(seen)
        yield from _packages(seen, kinds)
        yield from _devices(seen)
        yield from _storage(seen, places)


def _hosts(nodes: Sequence[Seen]) -> str:
    names = sorted({node["host"] for node in nodes})
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _versions(nodes: Sequence[Seen]) -> Iterator[Finding]:
    agreed = {}
    for package in dict.fromkeys(name for node in nodes for name in node["versions"]):
        groups: dict[str, list[Seen]] = {}
        for node in (node for node in nodes if package in node["versions"]):
            # A head may have the CPU build of the same release.
            groups.setdefault(node["versions"][package].partition("+")[0], []).append(node)
        if len(groups) == 1:
            agreed[package] = next(iter(groups))
        else:
            spread = "; ".join(f"{version} on {_hosts(group)}" for version, group in groups.items())
            fix = "Install every node from one image, or with pip's -c constraints.txt."
            yield Finding("versions", "error", f"{package} differs: {spread}.", fix)
    shown = ", ".join(f"{name} {agreed[name]}" for name in ("python", "ray", "torch", "deepspeed") if name in agreed)
    yield Finding("versions", "ok", f"{shown} on every node.")


def _packages(nodes: Sequence[Seen], kinds: Sequence[Kind]) -> Iterator[Finding]:
    ready = []
    for kind in kinds:
        if not (short := [node for node in nodes if set(node["missing"]) & set(kind.packages)]):
            ready.append(kind.name)
            continue
        modules = ", ".join(each for each in kind.packages if any(each in node["missing"] for node in short))
        message = f"{kind.name} needs {modules}, missing on {_hosts(short)}."
        yield Finding("packages", "warning" if kind.extra else "error", message, kind.install_advice())
    if ready:
        yield Finding("packages", "ok", f"Every node can run {', '.join(ready)}.")
    if bare := [node for node in nodes if node["cpus"] and not node["compiler"]]:
        message = f"There is no C++ compiler on {_hosts(bare)}, so models are not compiled there."
        yield Finding("packages", "warning", message, "Install g++.")


def _devices(nodes: Sequence[Seen]) -> Iterator[Finding]:
    if blind := [node for node in nodes if node["gpus_usable"] < node["gpus"]]:
        fix = "Install a CUDA build of torch that suits the driver, and in a container NVIDIA's toolkit."
        yield Finding("devices", "error", f"Ray offers GPUs on {_hosts(blind)} that torch cannot use.", fix)
    if idle := [node for node in nodes if node["cpus"] and node["gpus_present"] > node["gpus"]]:
        fix = "Restart those nodes without --gpus and CUDA_VISIBLE_DEVICES, if that is not meant."
        yield Finding("devices", "warning", f"{_hosts(idle)} has GPUs that Ray does not offer.", fix)
    if not blind:
        cpus, gpus = (sum(node[key] for node in nodes) for key in ("cpus", "gpus"))
        yield Finding("devices", "ok", f"{cpus:g} CPUs and {gpus:g} GPUs are on offer.")


def _storage(nodes: Sequence[Seen], places: Mapping[str, str]) -> Iterator[Finding]:
    for name in nodes[0]["stores"]:
        if not (failing := [node for node in nodes if node["stores"][name]]):
            yield Finding("storage", "ok", f"Every node reads and writes the {name}, {places[name]}.")
            continue
        fix = "Mount it at that path on every node, or set --storage to an s3:// address."
        if places[name].startswith("s3://"):
            fix = "Export the keys here or on the nodes. If they know the server by another name: --nodes-s3-endpoint."
        yield Finding("storage", "error", f"The {name} on {_hosts(failing)}: {failing[0]['stores'][name]}", fix)
    if full := [node for node in nodes if node["free_disk_gib"] < _LEAST_DISK_GIB]:
        message = f"{_hosts(full)} has less than {_LEAST_DISK_GIB} GiB of scratch space."
        yield Finding("storage", "warning", message, "Make room, or set TMPDIR. RAYKILN_HOME/cache can be deleted.")


def judge_tracking(problem: Seen | None, uri: str) -> Finding:
    if not problem:
        return Finding("tracking", "ok", f"The head writes metrics and artifacts to MLflow at {uri}.")
    fix = problem["fix"]
    if "Host header" in problem["cause"]:  # The server gives this refusal no code of its own.
        fix = "Add its name to the server's --allowed-hosts, both as NAME and as NAME:*."
    return Finding("tracking", "error", f"MLflow at {uri}, from the head: {problem['cause'].rstrip('.')}.", fix)
