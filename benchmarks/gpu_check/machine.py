"""What the check runs on."""

import os
from typing import Any

import torch

from raykiln.cluster.machine import installed_versions


def describe() -> dict[str, Any]:
    card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    return {
        "gpu": card and card.name,
        "gpu_mib": card and card.total_memory >> 20,
        "cores": len(os.sched_getaffinity(0)),
        **installed_versions(["deepspeed", "transformers"]),
        "torch": str(torch.__version__),
    }
