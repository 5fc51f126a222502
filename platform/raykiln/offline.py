"""The switches that keep Ray, MLflow and Hugging Face from contacting their makers."""

import os

SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, a head still posts one opt-out notice. This address fails before a socket opens.
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Under `uv run`, Ray would upload the current folder and build a new environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    # `datasets` counts a download even when it loads a local file.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
}

LOOPBACK_COLLECTIVES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
LOOPBACK = {
    # Despite its name this applies on Linux: without it Ray swaps 127.0.0.1 for the routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    **LOOPBACK_COLLECTIVES,
}


def silence_telemetry() -> None:
    """Call this before importing one of those libraries, as they read their switches on import."""
    os.environ.update(SWITCHES)
