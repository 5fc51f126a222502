"""Which device a worker with a GPU computes on.

Other code asks `device.type != "cpu"` and calls `torch.get_device_module(device)`. Where it names CUDA instead, the
conformance suite's simulated GPU does not follow, so that is for what only CUDA has, such as allocating pinned memory.
"""

import torch


def current_gpu() -> torch.device | None:
    """None if this process sees no GPU."""
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
