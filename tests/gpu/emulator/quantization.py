"""What bitsandbytes' CUDA kernels assume. They get bare addresses and check little, where its CPU code adapts."""

import functools
import math
import warnings

import torch

_library = torch.library.Library("bitsandbytes", "IMPL")


def _assume(name, tensor, dtype, count):
    """The kernel takes `count` elements of `dtype` from the tensor's address."""
    if tensor.dtype != dtype or not tensor.is_contiguous() or tensor.numel() < count:
        raise RuntimeError(
            f"bitsandbytes' CUDA kernel would misread {name}: it takes {count} contiguous {dtype}, and gets"
            f" {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )


def _assume_codes(codes, shape):
    _assume("the codes", codes, codes.dtype, math.ceil(math.prod(shape) / 2 / codes.itemsize))


def _dequantize_4bit(codes, scales, block, _kind, shape, *_):
    _assume_codes(codes.contiguous(), shape)
    _assume("the scales", scales, torch.float32, math.ceil(math.prod(shape) / block))


def _dequantize_blockwise(codes, scales, table, block, *_):
    _assume("the codes", codes, torch.uint8, 0)
    _assume("the scales", scales, torch.float32, math.ceil(codes.numel() / block))
    _assume("the table", table, torch.float32, 256)


def _multiply(inputs, codes, shape, scales, block, _kind, bias=None, small_scales=None, table=None, *_):
    """With few rows it is one kernel. With many it dequantises, but no caller can know which."""
    _assume_codes(codes, shape)
    blocks = math.ceil(math.prod(shape) / block)
    if small_scales is None:
        _assume("the scales", scales, torch.float32, blocks)
    else:
        _assume("the small scales", small_scales, torch.uint8, blocks)
        _dequantize_blockwise(small_scales, scales, table, 256)
    if bias is not None:
        _assume("the bias", bias, inputs.dtype, shape[0])
    if shape[1] % block == 0 and (codes.data_ptr() % 16 or inputs.contiguous().data_ptr() % 16):
        raise RuntimeError("CUDA error: misaligned address, in bitsandbytes' 4-bit product")


def _step(state_dtype, _name, grad, weight, *rest):
    _assume("the gradient", grad, weight.dtype, weight.numel())
    _assume("the weight", weight, grad.dtype, grad.numel())
    for state in rest[:2]:
        if state is not None:
            _assume("the optimizer's state", state, state_dtype, grad.numel())


_CHECKS = {
    "dequantize_4bit": _dequantize_4bit,
    "dequantize_blockwise": _dequantize_blockwise,
    "gemm_4bit": _multiply,
    "optimizer_update_32bit": functools.partial(_step, torch.float32),
    "optimizer_update_8bit_blockwise": functools.partial(_step, torch.uint8),
}


def _checked(check, kernel, keys, *arguments, **options):
    check(*arguments)
    return kernel.call_boxed(keys, *arguments, **options)


def install():
    with warnings.catch_warnings(action="ignore"):
        for name, check in _CHECKS.items():
            if hasattr(torch.ops.bitsandbytes, name):  # Older releases have no gemm_4bit.
                kernel = torch.library.get_kernel(f"bitsandbytes::{name}", "CUDA")
                checked = functools.partial(_checked, check, kernel)
                _library.impl(name, checked, "CUDA", with_keyset=True, allow_override=True)
