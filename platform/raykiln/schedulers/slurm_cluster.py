"""A Ray cluster on a Slurm job's nodes, which other users' jobs may share. As a program, it is one of its workers."""

import contextlib
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from raykiln.cluster.jobs_client import JobsClient
from raykiln.errors import RaykilnError, ServiceError
from raykiln.schedulers.slurm_job import shield_children, srun
from raykiln.services.embedded import Embedded
from raykiln.services.node import RayStart, head_start, worker_start
from raykiln.services.processes import free_ports

_START_SECONDS = 300
_END_SECONDS = 20
_POLL_SECONDS = 0.5


class _Node:
    def __init__(self, start: RayStart) -> None:
        self.start, self._log = start, start.folder / "start.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                start.command, env=start.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _members(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def listens_on(self, port: int) -> bool:
        for process in self._members():
            with contextlib.suppress(psutil.Error):
                listening = [each.laddr[1:] for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
                if (port,) in listening:
                    return True
        return False

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])
            raise ServiceError(f"Ray went down on {os.environ['SLURMD_NODENAME']}. Its output ends:\n{tail}")

    def close(self) -> None:
        for process in self._members():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        shutil.rmtree(self.start.folder, ignore_errors=True)


@contextlib.contextmanager
def own_cluster(gpus: int, while_waiting: Callable[[], None]) -> Iterator[str]:
    """Its dashboard's address. It has its own token, home and ports, which this process's environment gets too."""
    for name in ("RAYKILN_CLUSTER", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    token, count = secrets.token_hex(32), int(os.environ["SLURM_JOB_NUM_NODES"])
    with contextlib.ExitStack() as stack:
        # A job's staged files have one path on all nodes, so each makes a home of this name.
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="raykiln-", dir="/tmp", ignore_cleanup_errors=True)
        )
        os.environ.update(RAY_AUTH_TOKEN=token, RAYKILN_HOME=home)
        stack.callback(Embedded().stop)
        port = free_ports({"dashboard": 0})["dashboard"]
        head = stack.enter_context(contextlib.closing(_Node(head_start(None, 0, "127.0.0.1", port, _offer(gpus)))))
        deadline = time.monotonic() + _START_SECONDS

        def pause(missing: str) -> None:
            while_waiting()
            head.require_alive()
            if time.monotonic() > deadline:
                raise ServiceError(f"After {_START_SECONDS} s, {missing}.")
            time.sleep(_POLL_SECONDS)

        # Until Ray holds a port, a neighbour could, and would be sent the token.
        while not ((address := head.start.head_address()) and head.listens_on(port)):
            pause("Ray's head is not up")
        step = stack.enter_context(_workers(count - 1, address, gpus)) if count > 1 else None
        jobs = JobsClient(f"http://127.0.0.1:{port}", token)
        while (found := _nodes_up(jobs)) < count:
            pause(f"{found} of {count} nodes are up")
            if step and step.poll() is not None:
                raise ServiceError("The other nodes did not join. Their output, above, says why.")
        yield jobs.address


def _nodes_up(jobs: JobsClient) -> int:
    with contextlib.suppress(RaykilnError):
        return len(jobs.nodes(seconds=10))
    return 0


@contextlib.contextmanager
def _workers(count: int, head: str, gpus: int) -> Iterator[subprocess.Popen[bytes]]:
    where = [f"--nodes={count}", f"--ntasks={count}", f"--exclude={os.environ['SLURMD_NODENAME']}"]
    options = [*where, f"--cpus-per-task={_cpus()}", "--job-name=ray"]
    step = subprocess.Popen(srun(*options, sys.executable, "-m", __name__, head, str(gpus)), stdin=subprocess.PIPE)
    try:
        yield step
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.communicate(timeout=_END_SECONDS)


def _cpus() -> str:
    return os.environ.get("SLURM_CPUS_PER_TASK", "1")


def _offer(gpus: int) -> list[str]:
    return [f"--num-cpus={_cpus()}", f"--num-gpus={gpus}"]


def _be_a_worker(head: str, gpus: str) -> None:
    """Until standard input ends. The batch step answers Slurm's signals, and needs this node for the checkpoint."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    shield_children()
    home = Path(os.environ["RAYKILN_HOME"])
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.geteuid():
        raise ServiceError(f"Another account has made {home} on {os.environ['SLURMD_NODENAME']}. Submit the job again.")
    try:
        with contextlib.closing(_Node(worker_start(head, None, _START_SECONDS, _offer(int(gpus))))) as node:
            while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                node.require_alive()
    finally:
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    try:
        _be_a_worker(*sys.argv[1:])
    except RaykilnError as error:
        sys.exit(f"error: {error}")
