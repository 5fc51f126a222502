"""The device's memory: host memory that carries the device's name, so that each side can have a view of the other."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

NAME = "simgpu"

_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def device() -> torch.device:
    return torch.device(NAME, 0)


def is_on_device(tensor: Tensor) -> bool:
    return tensor.device.type == NAME


def by_cpu_kernel(operation: Any, *arguments: Any, **options: Any) -> Any:
    """For an operation that changes only sizes and strides, the CPU's kernel suits a tensor of any device."""
    return operation.redispatch(_CPU_KERNEL, *arguments, **options)


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device(), host.nbytes())
    vars(storage)["host"] = host  # It does not own its bytes. torch keeps this attribute for as long as it lives.
    return storage


def host_view(tensor: Tensor) -> Tensor:
    # A kernel may grow an empty output, which must not move the memory that other tensors point at.
    storage = vars(tensor.untyped_storage())["host"] if tensor.numel() else UntypedStorage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _with_signs(view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()), tensor)


def device_view(host: Tensor) -> Tensor:
    return follow(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def follow(tensor: Tensor, host: Tensor) -> Tensor:
    """Give a tensor of the device the memory and the shape of `host`."""
    storage = device_storage(host.untyped_storage())
    by_cpu_kernel(_SET, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return _with_signs(tensor, host)


def _with_signs(tensor: Tensor, like: Tensor) -> Tensor:
    """torch conjugates and negates lazily, by flags."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor
