"""The cluster as a driver sees it: its nodes, and the actor that holds its admission ledger."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
import ray.exceptions
from ray._private.state import state as global_state
from ray._private.worker import global_worker

from raykiln.launch.admission import Ledger, Ticket
from raykiln.launch.arrivals import Arrivals, mark_arrived, mark_preparing
from raykiln.launch.liveness import ping_all
from raykiln.spec.placement import Node, Placement

_WAITING_POLL_SECONDS = 0.5
_HEARTBEAT_SECONDS = 3.0
_ENDING_SECONDS = 5.0


def draining_nodes() -> set[str]:
    """The ids of those that Ray has been told will go, as after a cloud's preemption notice."""
    return set(global_state.get_draining_nodes())


def live_nodes(*, asking: bool = False) -> dict[str, Node]:
    """By id. Ray takes some 15 seconds to miss a node, and `asking` finds out at once."""
    draining = draining_nodes()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]
    if asking:
        answers = ping_all([(node["NodeManagerAddress"], node["NodeManagerPort"]) for node in nodes])
        nodes = [node for node, answer in zip(nodes, answers, strict=True) if answer == "alive"]
    return {node["NodeID"]: Node.from_ray(node["Resources"]) for node in nodes}


def cluster_nodes(*, asking: bool = False) -> list[Node]:
    return list(live_nodes(asking=asking).values())


def on_each_node(function: Callable[..., Any], *arguments: Any, seconds: float | None) -> dict[str, Any]:
    """By node id, what `function` returned or raised there, in a process that nothing uses afterwards."""
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(function)
    calls = {
        node_id: task.options(label_selector={"ray.io/node-id": node_id}).remote(*arguments)
        for node_id in live_nodes(asking=True)
    }
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)
    answers = {}
    for node_id, call in calls.items():
        try:
            answers[node_id] = ray.get(call, timeout=0.5)
        except ray.exceptions.RayError as error:
            ray.cancel(call)
            answers[node_id] = error
    return answers


def nodes_of_own_actors() -> set[str]:
    actors = global_state.actor_table(None, ray.JobID.from_hex(ray.get_runtime_context().get_job_id())).values()
    return {each["Address"]["NodeID"] for each in actors if each["State"] == "ALIVE" and not each["IsDetached"]}


def end_own_actors() -> None:
    """End this driver's actors, and with them theirs, and wait a little until they are gone."""
    job_id, deadline = ray.get_runtime_context().get_job_id(), time.monotonic() + _ENDING_SECONDS
    while time.monotonic() < deadline:
        actors = global_state.actor_table(None, ray.JobID.from_hex(job_id)).values()
        if not (alive := [each for each in actors if each["State"] != "DEAD" and not each["IsDetached"]]):
            return
        for actor in alive:
            # It refuses an actor that this process has no handle of. Such a one ends with its owner.
            with contextlib.suppress(ValueError, ray.exceptions.RayError):
                global_worker.core_worker.kill_actor(ray.ActorID.from_hex(actor["ActorID"]), True)
        time.sleep(0.1)


def end_idle_coordinator() -> None:
    """Ray Train leaves Ray Data's autoscaling actor behind for good. It goes once no other Ray job could need it."""
    alive = [each for each in global_state.actor_table(None).values() if each["State"] != "DEAD"]
    if sum(each["ActorClassName"] == "JobSupervisor" for each in alive) <= 1:
        for actor in (each for each in alive if each["Name"] == "AutoscalingCoordinator"):
            with contextlib.suppress(ValueError, ray.exceptions.RayError):
                ray.kill(ray.get_actor(actor["Name"], namespace="AutoscalingCoordinator"))


class _LedgerActor(Ledger):
    def __init__(self) -> None:
        super().__init__()
        self._arrivals = Arrivals()

    def expected(self) -> list[Ticket]:
        return self._arrivals.expected()

    def leave(self, ticket_id: str) -> None:
        # Nothing stays on an idle cluster. The next driver makes a new ledger.
        if self.release(ticket_id):
            ray.actor.exit_actor()


class Admission:
    """One driver's dealings with the ledger."""

    def __init__(self, ray_job_id: str | None = None) -> None:
        """`ray_job_id` is that of the Ray job that has held this driver's place so far."""
        self._placeholder = ray_job_id
        self._ledger: Any = None
        self._ticket: Ticket | None = None
        self._calling = threading.Lock()
        threading.Thread(target=self._keep_showing, daemon=True).start()

    def prepare(self) -> None:
        """Say that the driver is up. Its place is held for a limited time from here."""
        if self._placeholder:
            mark_preparing(self._placeholder)

    def wait(
        self,
        ticket: Callable[[list[Node]], Ticket],
        waiting: Callable[[str], None],
        find_nodes: Callable[[], list[Node]] = cluster_nodes,
    ) -> Ticket:
        """Block until the ticket, which is made anew as the nodes change, is granted."""
        while True:
            nodes = find_nodes()
            with self._calling:
                self._ticket = ticket(nodes)
                if (reason := self._show(self._ticket, nodes)) is None:
                    self._ticket = replace(self._ticket, granted=True)
                    return self._ticket
            waiting(reason)
            time.sleep(_WAITING_POLL_SECONDS)

    def resize(self, choices: list[Placement], nodes: list[Node]) -> Placement | None:
        """Swap the granted ticket for the first of these that the ledger has room for. It keeps that for the job."""
        # A ledger that an older release has made has no such method.
        with self._calling, contextlib.suppress(ray.exceptions.RayError, AttributeError):
            if self._ticket and (
                chosen := ray.get(self._ledger.resize.remote(self._ticket, choices, nodes), timeout=10)
            ):
                self._ticket = replace(self._ticket, placement=chosen)
                return self._ticket.placement
        return None

    def leave(self) -> None:
        """Give back the ticket, if there is one."""
        with self._calling, contextlib.suppress(ray.exceptions.RayError):
            ticket, self._ticket = self._ticket, None
            self._arrive()
            if ticket and self._ledger:
                ray.get(self._ledger.leave.remote(ticket.id), timeout=5)

    def _arrive(self) -> None:
        if self._placeholder and ray.is_initialized():
            mark_arrived(self._placeholder)
            self._placeholder = None

    def _keep_showing(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._calling:
                if self._ticket and self._ticket.granted:
                    self._show(self._ticket, [])

    def _show(self, ticket: Ticket, nodes: list[Node]) -> str | None:
        try:
            if self._ledger is None:
                options = {
                    "name": "ledger",
                    "namespace": "raykiln",
                    "lifetime": "detached",
                    "get_if_exists": True,
                }
                head = {"node:__internal_head__": 0.001}
                self._ledger = ray.remote(_LedgerActor).options(num_cpus=0, resources=head, **options).remote()
            reason: str | None = ray.get(self._ledger.show.remote(ticket, nodes), timeout=10)
            self._arrive()
            return reason
        except (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError, ValueError):
            self._ledger = None
            return "asking the cluster for room"
