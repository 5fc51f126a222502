"""What a rank finds in its environment."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

import raykiln
from raykiln.kinds.script.settings import ScriptJob
from raykiln.offline import LOOPBACK_COLLECTIVES
from raykiln.runs.attempt import Attempt

LOOPBACK = "localhost"
_SHORT_SPIN = "1000"
"""At OpenMP's 300,000, two jobs on the same cores spend most of their time spinning."""


@dataclass(frozen=True)
class Seat:
    """A node's place among the attempt's nodes."""

    index: int
    workers_by_node: tuple[int, ...]
    gpus: tuple[str, ...] = ()
    """Those of all its workers, in their order, as CUDA_VISIBLE_DEVICES names them."""
    address: str = LOOPBACK
    """Where the other nodes reach it."""

    @property
    def ranks(self) -> range:
        first = sum(self.workers_by_node[: self.index])
        return range(first, first + self.workers_by_node[self.index])


def python() -> str:
    """The job's own, which has the packages of `env.pip`."""
    return os.environ.get("RAYKILN_PYTHON") or sys.executable


def search_path(variables: Mapping[str, str]) -> str:
    return os.pathsep.join([os.path.dirname(python()), variables.get("PATH", os.defpath)])


def torchrun_variables(attempt: Attempt[ScriptJob], seat: Seat, rank: int, master: tuple[str, int]) -> dict[str, str]:
    workers = attempt.placement.workers
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), workers),
        "LOCAL_RANK": rank - seat.ranks[0],
        "LOCAL_WORLD_SIZE": len(seat.ranks),
        "GROUP_RANK": seat.index,
        "GROUP_WORLD_SIZE": len(seat.workers_by_node),
        "ROLE_NAME": "default",
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": attempt.folder.store.name,
        "TORCHELASTIC_RESTART_COUNT": attempt.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": attempt.job.retries,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        # Each rank sees all of the job's GPUs on its node, and takes that of its LOCAL_RANK.
        "CUDA_VISIBLE_DEVICES": ",".join(seat.gpus),
    }
    return {name: str(value) for name, value in variables.items()}


def inherited(attempt: Attempt[ScriptJob], seat: Seat, modules: Path) -> dict[str, str]:
    """The worker's variables, with what the job does not set itself. `modules` is a folder for the script's imports."""
    usual = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONUNBUFFERED": "1", **_interfaces(seat)}
    if attempt.placement.borrowed_cpus:
        usual["GOMP_SPINCOUNT"] = _SHORT_SPIN
    threads = {"OMP_NUM_THREADS": str(attempt.placement.threads)}
    variables = usual | dict(os.environ) | threads | attempt.job.env.vars
    # A Python other than the job's, as under `uv run`, can then call `raykiln.log` too.
    (modules / "raykiln").symlink_to(Path(raykiln.__file__).parent)
    paths = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    return variables | {"PATH": search_path(variables), "PYTHONPATH": os.pathsep.join([*paths, str(modules)])}


def _interfaces(seat: Seat) -> dict[str, str]:
    """Gloo would use the address of the host's name, which is open to others on one node, and often no use on two."""
    if seat.address == LOOPBACK:
        return LOOPBACK_COLLECTIVES
    own = (name for name, each in psutil.net_if_addrs().items() if seat.address in (one.address for one in each))
    return {"GLOO_SOCKET_IFNAME": name} if (name := next(own, None)) else {}
