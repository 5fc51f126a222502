"""From what `doctor` saw on the nodes to findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raykiln.plugins.interface import Kind

Level = Literal["ok", "warning", "error"]
Seen = Mapping[str, Any]

_LEAST_DISK_GIB = 10


@dataclass(frozen=True)
class Finding:
    topic: Literal["cluster", "versions", "packages", "devices", "storage", "tracking"]
    level: Level
    message: str
    fix: str | None = None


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
