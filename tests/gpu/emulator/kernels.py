"""Gives the GPU a kernel for each operation: the CPU's wherever there is one."""

import enum

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from tests.gpu.emulator import attention, dense_attention, native
from tests.gpu.emulator.cuda_module import plugged_in

aten = torch.ops.aten
_aten = torch.library.Library("aten", "IMPL")
_own = torch.library.Library("emulator", "DEF")


class Way(enum.IntEnum):
    ON_HOST = 0
    AS_IT_IS = 1
    HOST_VIEW = 2


# These have one kernel for all devices, which then looks at the device and asks for CUDA's code.
_ALSO_ON_HOST = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
_AS_THEY_ARE = ("aten::set_", "aten::resize_", "aten::is_set_to")


def _count_integers(tensor, bins=100, min=0, max=0):
    counts = torch.empty(bins, device=tensor.device)
    return torch.histc(tensor.float(), bins, min, max, out=counts).to(tensor.dtype)


def _softmax_by(on_host):
    def softmax(tensor, dim, half_to_float):
        tensor = tensor.float() if half_to_float else tensor
        return on_host(tensor, dim, False, out=tensor.new_empty(tensor.shape))

    return softmax


def _softmax_backward_by(on_host):
    def backward(grad, output, dim, input_dtype):
        return on_host(grad, output, dim, grad.dtype, grad.new_empty(grad.shape)).to(input_dtype)

    return backward


def _multiply_int8(left, right):
    if len(left) <= 16 or right.shape[0] % 8 or right.shape[1] % 8:
        raise RuntimeError(f"_int_mm on CUDA takes no {tuple(left.shape)} by {tuple(right.shape)}")
    return aten._int_mm.out(left, right, out=left.new_empty(len(left), right.shape[1], dtype=torch.int32))


def _multiply_groups(left, right, offs=None, bias=None, out_dtype=None):
    """Only in bfloat16 on an H100 or a B200 is this one kernel. Elsewhere CUDA reads the offsets back, and loops."""
    if left.data_ptr() % 16 or right.data_ptr() % 16:
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    if left.dtype != torch.bfloat16 or plugged_in.gpu.capability[0] not in (9, 10):
        torch.cuda.synchronize()
    on_host = [
        tensor if tensor is None else torch.ops.emulator.host_view(tensor)
        for tensor in (left, right, offs, bias)
    ]
    product = aten._grouped_mm(*on_host, out_dtype)
    if (left.ndim, right.ndim) == (2, 3):
        product[on_host[2][-1] :] = torch.nan  # Rows after the last group are never written.
    return product.to(left.device, non_blocking=True)


def _is_one_kernel(targets, sources):
    """Whether CUDA copies these lists by its fused kernel. Otherwise it calls `copy_` for each pair."""

    def layout(tensor):
        return [
            (size, size > 1 and stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]

    return (
        len({tensor.device for tensor in (*targets, *sources)}) == 1
        and all(len({tensor.dtype for tensor in each}) == 1 for each in (targets, sources))
        and all(layout(target) == layout(source) for target, source in zip(targets, sources, strict=True))
        and all(is_dense(target) for target in targets)
    )


def _copy_each(targets, sources, non_blocking=False):
    """The fused kernel takes 16-bit floats through float32, which gives all NaNs the same bits: pytorch#159333."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)
    dtype = targets[0].dtype
    if dtype in (torch.bfloat16, torch.float16) and _is_one_kernel(targets, sources):
        # Before Ampere, torch rounds to bfloat16 by code of its own.
        nan = 0x7FC0 if dtype == torch.bfloat16 and plugged_in.gpu.capability < (8, 0) else 0x7FFF
        for target in map(torch.ops.emulator.host_view, targets):
            target.view(torch.int16).masked_fill_(target.isnan(), nan)


# Where CUDA's kernel takes other arguments than the CPU's, or gives another result.
_WRITTEN_HERE = {
    "aten::histc": _count_integers,
    "aten::_softmax": _softmax_by(aten._softmax.out),
    "aten::_log_softmax": _softmax_by(aten._log_softmax.out),
    "aten::_softmax_backward_data": _softmax_backward_by(
        lambda *args: aten._softmax_backward_data.out(*args[:-1], grad_input=args[-1])
    ),
    "aten::_log_softmax_backward_data": _softmax_backward_by(
        lambda *args: aten._log_softmax_backward_data.out(*args[:-1], out=args[-1])
    ),
    "aten::mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    "aten::bmm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    "aten::_int_mm": _multiply_int8,
    "aten::_grouped_mm": _multiply_groups,
    "aten::_foreach_copy_": _copy_each,
    "aten::record_stream": lambda tensor, stream: None,
    **attention.KERNELS,
    **dense_attention.KERNELS,
}


def operations_of(namespace):
    """Each operation of a namespace, by its full name, and whether the CPU has a kernel of its own for it."""
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        if space == namespace:
            base, _, overload = rest.partition(".")
            operation = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
            yield name, operation, torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


def _add_kernel(name, way):
    base, _, overload = name.partition(".")
    native.library().add_kernel(base.encode(), overload.encode(), way)


def install():
    _own.define("host_view(Tensor tensor) -> Tensor")
    _add_kernel("emulator::host_view", Way.HOST_VIEW)
    for name, kernel in _WRITTEN_HERE.items():
        _aten.impl(name, kernel, "CUDA")
    for namespace in ("aten", "bitsandbytes"):
        for name, operation, has_cpu_kernel in operations_of(namespace):
            # bitsandbytes' fallbacks for any device would wait for the host, where its CUDA kernels don't.
            is_needed = has_cpu_kernel or name in _ALSO_ON_HOST or namespace == "bitsandbytes"
            if is_needed and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
                computes_nothing = operation.is_view or name.partition(".")[0] in _AS_THEY_ARE
                _add_kernel(name, Way.AS_IT_IS if computes_nothing else Way.ON_HOST)
