"""Drain this machine's Ray node at its cloud's preemption notice. The drivers then have their jobs checkpoint."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import psutil

from raykiln.cluster.waiting import in_background
from raykiln.errors import InputError, ServiceError
from raykiln.services.preemption_notices import ANSWER_SECONDS, Cloud, MetadataServer
from raykiln.terminal import note

_POLL_SECONDS = 1.0
_DRAIN_SECONDS = 60
_REPEAT_SECONDS = 15.0
"""Ray accepts the drain of a node that has not registered yet, and forgets it."""
_FAULTS_BEFORE_A_WARNING = 3


@dataclass(frozen=True)
class Raylet:
    """The process that is a Ray node."""

    process: psutil.Process
    node_id: str
    gcs_address: str
    logs: Path

    def drain(self, reason: str, deadline: float) -> None:
        """In the raylet's environment, which has the cluster's token and certificates."""
        options = {
            "address": self.gcs_address,
            "node-id": self.node_id,
            "reason": "DRAIN_NODE_REASON_PREEMPTION",
            "reason-message": reason,
            "deadline-remaining-seconds": max(1, round(deadline - time.time())),
        }
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "drain-node"]
        command += [f"--{option}={value}" for option, value in options.items()]
        try:
            env = self.process.environ()
            done = subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=_DRAIN_SECONDS)
        except subprocess.TimeoutExpired:
            raise ServiceError(f"the head did not answer in {_DRAIN_SECONDS} s") from None
        except (OSError, psutil.Error) as error:
            raise ServiceError(str(error)) from None
        if done.returncode:
            raise ServiceError(done.stderr.strip().rpartition("\n")[2][:300].rstrip("."))


def _raylets(processes: Iterable[psutil.Process]) -> list[Raylet]:
    """This account's."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, KeyError):
            if process.name() == "raylet" and process.uids() == psutil.Process().uids():
                given = dict(word.partition("=")[::2] for word in process.cmdline())
                found.append(Raylet(process, given["--node_id"], given["--gcs-address"], Path(given["--log_dir"])))
    return found


def find_raylet(node_id: str | None) -> Raylet:
    found = [each for each in _raylets(psutil.process_iter()) if node_id in (None, each.node_id)]
    if not found:
        named = f" with the id {node_id}" if node_id else ""
        raise InputError(
            f"This account has no Ray node{named} here. Run this after `ray start`, in the same container."
        )
    if len(found) > 1:
        ids = ", ".join(sorted(each.node_id for each in found))
        raise InputError(f"This machine has {len(found)} Ray nodes. Give --node-id with one of: {ids}.")
    return found[0]


def _alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def watch(server: MetadataServer, raylet: Raylet, notify: Callable[[str], None]) -> None:
    """Until the node ends."""
    cloud = server.cloud.upper()
    notify(f"Watching {server.url} for {cloud}'s preemption notice to node {raylet.node_id}.")
    if (deadline := _await_notice(server, raylet, notify)) is None:
        return
    notify(f"{cloud} takes this machine away in {max(0, deadline - time.time()):.0f} s. Draining its node.")
    drained_at, said = None, set[str]()
    while _alive(raylet.process):
        if drained_at is None or drained_at + _REPEAT_SECONDS < time.time() < deadline:
            try:
                raylet.drain(f"{cloud} sent a preemption notice", deadline)
                drained_at, words = time.time(), "The node is draining."
            except ServiceError as error:
                words = f"warning: Ray did not take the drain: {error}. Trying again."
            if words not in said:
                said.add(words)
                notify(words)
        time.sleep(_POLL_SECONDS)


def _await_notice(server: MetadataServer, raylet: Raylet, notify: Callable[[str], None]) -> float | None:
    """Its deadline, or None if the node ends first."""
    faults = 0
    while _alive(raylet.process):
        try:
            # A socket's time-out does not bound an answer that trickles.
            if (deadline := in_background(server.deadline).result(3 * ANSWER_SECONDS)) is not None:
                return deadline
            if faults >= _FAULTS_BEFORE_A_WARNING:
                notify("The metadata server answers again.")
            faults = 0
        except (ServiceError, TimeoutError) as error:
            if (faults := faults + 1) == _FAULTS_BEFORE_A_WARNING:
                cause = str(error) or "its answer did not end"
                notify(f"warning: A notice from {server.url} would be missed: {cause}. The node goes on.")
        time.sleep(_POLL_SECONDS)
    return None


def spawn(server: MetadataServer, pid: int, log: Path | None = None) -> None:
    """Watch, from another process, the raylet that has this id or that this process starts.

    With a log, the watcher outlives the terminal.
    """
    command = [sys.executable, "-P", "-m", __name__, server.cloud, server.url, str(pid)]
    with log.open("ab") if log else contextlib.nullcontext() as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=bool(log)
        )
    process.returncode = 0  # It is meant to outlive this object, which would otherwise warn.


def _main(cloud: str, url: str, pid: str) -> None:
    def notify(words: str) -> None:
        with contextlib.suppress(OSError):  # A full disk or a closed terminal must not cost the drain.
            note(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {words}")

    with contextlib.suppress(psutil.NoSuchProcess, KeyboardInterrupt):
        node = psutil.Process(int(pid))
        while _alive(node):
            if found := _raylets([node, *node.children()]):
                return watch(MetadataServer(cast(Cloud, cloud), url), found[0], notify)
            time.sleep(_POLL_SECONDS / 4)
    return None


if __name__ == "__main__":
    _main(*sys.argv[1:])
