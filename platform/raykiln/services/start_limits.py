"""Lift the limits that Ray puts on its own start. They suit an idle machine, and on a busy one they end the node."""

from collections.abc import Container

from raykiln.services.processes import free_ports

_SECONDS = 600
START_LIMITS = {
    "RAY_gcs_server_port_wait_time_s": str(_SECONDS),  # For the GCS to listen, and to answer its first call.
    "RAY_gcs_rpc_server_connect_timeout_s": "60",  # This and the next are for one try of several.
    "RAY_py_gcs_connect_timeout_s": "120",
    "RAY_raylet_start_wait_time_s": str(_SECONDS),
    "RAY_agent_register_timeout_ms": str(_SECONDS * 1000),
    "RAY_worker_register_timeout_seconds": str(_SECONDS),
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(_SECONDS),
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(_SECONDS),
}
"""The health checks and the time to reconnect stay as they are, since they are how a lost node or head is found."""

_AGENT_PORTS = ("dashboard-agent-listen", "dashboard-agent-grpc", "metrics-export", "runtime-env-agent")


def agent_ports(avoid: Container[int]) -> dict[str, int]:
    """Options of `ray start`, with a free port for each.

    An agent that is left to pick its port has 15 s to import Ray and name it, or the raylet aborts. No setting
    changes that, but a raylet that is given the ports does not wait.
    """
    return free_ports({f"{name}-port": 0 for name in _AGENT_PORTS}, avoid)
