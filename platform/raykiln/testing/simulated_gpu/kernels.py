"""The device's operations. Each refuses what CUDA refuses, and then runs the CPU's kernel on the same memory."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from raykiln.testing.simulated_gpu.memory import (
    NAME,
    by_cpu_kernel,
    device,
    device_view,
    follow,
    host_view,
    is_on_device,
)

computed = Counter[str]()
"""How often each operation has run on the device, other than those that only make, fill or move a tensor."""

_MOVING = ("copy_", "_to_copy", "_copy_from")
_NOT_COMPUTING = (*_MOVING, "empty", "empty_strided", "resize_", "fill_", "zero_", "_local_scalar_dense")
_TAKING_CPU_INDICES = ("index", "index_put_", "_index_put_impl_")
_TAKING_CPU_LENGTHS = ("_ctc_loss", "_ctc_loss_backward")
_WITHOUT_A_GENERIC_FORM = ("convolution", "convolution_backward", "copy_", "_to_copy")
"""They have no kernel of the CPU's own, and their shared one expects each device to bring more."""
_RECURRENT = ("lstm.input", "lstm.data", "gru.input", "gru.data", "lstm_cell", "gru_cell")

# As in torch's "CUDA op-specific behavior" of autocast.
_IN_LOW_PRECISION = """addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input einsum linear matmul mm mv prelu scaled_dot_product_attention"""
_IN_FP32 = """binary_cross_entropy_with_logits cosine_similarity cumprod cumsum exp expm1 group_norm huber_loss kl_div
    l1_loss layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp mse_loss nll_loss nll_loss2d
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod reciprocal rsqrt smooth_l1_loss softmax.int softplus sum
    sum.dim_IntList"""
_AUTOCAST = torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

_libraries: list[torch.library.Library] = []
"""A kernel is registered for as long as its library lives."""
_device_generators: dict[int, "Generator"] = {}
"""By address, as a kernel is handed another Python object for the same generator."""


class DeviceMistake(RuntimeError):
    """What a GPU would refuse too."""


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, which cannot make one for a device that is written in Python."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != NAME:
            return torch._C.Generator(device)
        generator: Any = super().__new__(cls)
        _device_generators[generator._cdata] = generator
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return device()


def register_kernels() -> None:
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, others])
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and not _has_kernel(name, "CompositeImplicitAutograd"):
            aten.impl(name, _kernel(name.removeprefix("aten::")), "PrivateUse1")
    for name in _WITHOUT_A_GENERIC_FORM:
        aten.impl(name, _kernel(name), "PrivateUse1")
    for name in _RECURRENT:
        aten.impl(name, functools.partial(_run_recurrent, _operation(name)), "AutogradPrivateUse1")
    # `tensor.data = ...` asks this, and `Module.to` keeps its parameters only if it may do so.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", lambda one, other: one.layout == other.layout, key)
    others.fallback(_run, "PrivateUse1")

    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, low in ((_IN_LOW_PRECISION, True), (_IN_FP32, False)):
        for name in names.split():
            aten.impl(name, functools.partial(_run_cast, _operation(name), low), "AutocastPrivateUse1")


def _has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@functools.cache
def _operation(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _kernel(name: str) -> Callable[..., Any]:
    def kernel(*arguments: Any, **options: Any) -> Any:
        operation = _operation(name)
        if operation.is_view or name.startswith(("set_.", "is_set_to")):
            return by_cpu_kernel(operation, *arguments, **options)
        return _run(operation, *arguments, **options)

    return kernel


class _Parameter(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool


@functools.cache
def _parameters(operation: Any) -> list[_Parameter]:
    return [_Parameter(each.name, str(each.type) == "Tensor", each.is_write) for each in operation._schema.arguments]


def _run(operation: Any, *arguments: Any, **options: Any) -> Any:
    name, parameters = operation.overloadpacket.__name__, _parameters(operation)
    given = list(zip(parameters, arguments, strict=False))
    given += [(each, options[each.name]) for each in parameters if each.name in options]
    if name not in _MOVING:
        _refuse_mistakes(operation, given)
    if name not in _NOT_COMPUTING:
        computed[name] += 1
    views: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(to_host, value))
        if isinstance(value, Tensor):
            view = host_view(value) if is_on_device(value) else value
            views[id(view)] = value, view
            return view
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(host: Tensor) -> Tensor:
        return views[id(host)][0] if id(host) in views else device_view(host)

    if name == "_to_copy":
        options.pop("non_blocking", None)
    # A number that torch made into a tensor arrives here as a number again, and then needs another overload.
    has_number = any(each.is_tensor and not isinstance(value, Tensor | None) for each, value in given)
    call = operation.overloadpacket if has_number else operation
    with torch._C._DisableAutocast():
        result = call(*map(to_host, arguments), **{key: to_host(value) for key, value in options.items()})
    for tensor, view in views.values():
        if view is not tensor and (view.shape, view.data_ptr()) != (tensor.shape, tensor.data_ptr()):
            follow(tensor, view)  # The kernel has resized it.
    if options.get("device") == torch.device("cpu"):
        return result
    return to_device(result) if isinstance(result, Tensor) else tree_map_only(Tensor, to_device, result)


def _refuse_mistakes(operation: Any, given: list[tuple[_Parameter, Any]]) -> None:
    name = operation.overloadpacket.__name__
    for parameter, value in given:
        if isinstance(value, torch._C.Generator) and value._cdata not in _device_generators:  # type: ignore[attr-defined]
            advice = "Draw on the CPU and move the result, or use torch.Generator(device)."
            raise DeviceMistake(f"{operation} draws on the GPU with a generator of the CPU. {advice}")
        if parameter.name == "indices" and name in _TAKING_CPU_INDICES:
            continue
        if parameter.name.endswith("_lengths") and name in _TAKING_CPU_LENGTHS:
            continue
        if isinstance(value, Tensor) and not value.ndim and not parameter.is_written:
            continue  # It is passed as a number.
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and not is_on_device(tensor):
                found = f"its `{parameter.name}`, of shape {tuple(tensor.shape)}, is on the CPU"
                raise DeviceMistake(f"{operation} has tensors on the GPU, but {found}. Move it with .to(device).")


def _run_recurrent(operation: Any, *arguments: Any) -> Any:
    """On a GPU these call fused cells, which the CPU lacks. So they run there whole, and autograd sees the copies."""
    given = list(zip(_parameters(operation), arguments, strict=False))
    _refuse_mistakes(operation, [(each, value) for each, value in given if each.name != "batch_sizes"])
    computed[operation.overloadpacket.__name__] += 1
    return tree_map_only(
        Tensor, lambda each: each.to(device()), operation(*tree_map_only(Tensor, Tensor.cpu, arguments))
    )


def _run_cast(operation: Any, low: bool, *arguments: Any, **options: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if low else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        eligible = is_on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        arguments, options = tree_map_only(Tensor, cast, (arguments, options))
        return operation(*arguments, **options)
