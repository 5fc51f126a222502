"""A node's load as MLflow's system metrics, under the names that MLflow's own sampler gives them."""

import re
from collections.abc import Mapping
from typing import Any


def system_metrics(usage: Mapping[str, Any], node: str) -> dict[str, float]:
    """`usage` is a node's entry in the summary of Ray's dashboard."""
    values = {"cpu_utilization_percentage": usage.get("cpu")}
    if memory := usage.get("mem"):
        total, available = memory[:2]
        values["system_memory_usage_megabytes"] = (total - available) / 1e6
        values["system_memory_usage_percentage"] = 100 * (1 - available / total)
    for direction, speed in zip(("transmit", "receive"), usage.get("networkSpeed") or (), strict=False):
        values[f"network_{direction}_megabytes_per_second"] = speed / 1e6
    for gpu in usage.get("gpus") or ():
        values[f"gpu_{gpu['index']}_utilization_percentage"] = gpu.get("utilizationGpu")
        values[f"gpu_{gpu['index']}_memory_usage_megabytes"] = gpu.get("memoryUsed")
    name = re.sub(r"[^\w.-]", "_", node, flags=re.ASCII)
    return {f"system/{name}/{key}": value for key, value in values.items() if value is not None}
