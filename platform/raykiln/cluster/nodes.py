"""The cluster as a driver sees it: its nodes, and the actor that holds its admission ledger."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import ray
import ray.exceptions
from ray._private.state import state as global_state
from ray._private.worker import global_worker

from raykiln.spec.placement import Node

_ENDING_SECONDS = 5.0
Address = tuple[str, int]
Answer = Literal["alive", "silent", "gone"]
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ANSWER_SECONDS = 2.0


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


def ping(address: Address) -> Answer:
    """Ray's processes greet back from a native thread, however long Python is busy. A frozen one only connects."""
    try:
        with socket.create_connection(address, _ANSWER_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            connection.recv(1)
    except ConnectionRefusedError:
        return "gone"
    except TimeoutError:
        return "silent"
    except OSError:
        pass  # Under TLS it hangs up, which is an answer too.
    return "alive"


def ping_all(addresses: Sequence[Address]) -> list[Answer]:
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(ping, addresses))
