"""The kernels behind `scaled_dot_product_attention` on CUDA: which one it takes, and what that one does otherwise.

cuDNN's is left out, since every run switches it off. Tensors are [rows, heads, tokens, size].
"""

import math

import torch
from torch.nn.attention import SDPBackend

from tests.gpu.emulator.attention import is_aligned, on_gpu, on_host
from tests.gpu.emulator.cuda_module import plugged_in


def _choose(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    tensors = (query, key, value)
    is_ampere = plugged_in.gpu.capability >= (8, 0)
    is_half = query.dtype == torch.float16 or (query.dtype == torch.bfloat16 and is_ampere)
    if (
        all(tensor.ndim == 4 and len(tensor) == len(query) for tensor in tensors)
        and all(tensor.stride(-1) == 1 for tensor in (*tensors, attn_mask) if tensor is not None)
        and key.shape[1] == value.shape[1]
    ):
        has_all_heads = key.shape[1] == query.shape[1]
        if (
            torch.backends.cuda.flash_sdp_enabled()
            and is_ampere
            and is_half
            and attn_mask is None
            and query.shape[3] == value.shape[3] <= 256
            and (has_all_heads or (enable_gqa and query.shape[1] % key.shape[1] == 0))
            and (not is_causal or query.shape[2] == key.shape[2])
        ):
            return int(SDPBackend.FLASH_ATTENTION)
        multiple = 8 if is_half else 4 if is_ampere else 1
        if (
            torch.backends.cuda.mem_efficient_sdp_enabled()
            and (is_half or query.dtype == torch.float32)
            and has_all_heads
            and query.shape[3] % multiple == value.shape[3] % multiple == 0
        ):
            return int(SDPBackend.EFFICIENT_ATTENTION)
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return int(SDPBackend.MATH)


def _for_each_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _weights(query, key, bias, causal, scale):
    scores = query.float() @ _for_each_head(key, query).mT * scale
    if bias is not None:
        # The kernel works in powers of two, where the lowest float32 or bfloat16 overflows to minus infinity.
        scores = (scores + bias) * math.log2(math.e) * math.log(2)
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return torch._safe_softmax(scores, -1)


def _dropped(weights, dropout, seed):
    if not dropout:
        return weights
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return weights * (draws >= dropout) / (1 - dropout)


@torch.autocast("cpu", enabled=False)
def _attend(query, key, value, bias, dropout, causal, scale):
    """On the host. Return the output in float32, and the seed of its dropout."""
    seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
    weights = _weights(query, key, bias, causal, scale or query.shape[3] ** -0.5)
    return _dropped(weights, dropout, seed) @ _for_each_head(value, query), seed


@torch.autocast("cpu", enabled=False)
def _gradients(grad, query, key, value, bias, dropout, seed, causal, scale):
    """On the host, in float32: those of the query, the key, the value and the bias."""
    scale = scale or query.shape[3] ** -0.5
    grad = grad.float()
    weights = _weights(query, key, bias, causal, scale)
    weight_grad = _dropped(grad @ _for_each_head(value, query).mT, dropout, seed)
    score_grad = weights * (weight_grad - (weights * weight_grad).sum(-1, keepdim=True))
    by_head = score_grad.mT @ query.float() * scale, _dropped(weights, dropout, seed).mT @ grad
    key_grad, value_grad = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in by_head)
    return score_grad @ _for_each_head(key, query) * scale, key_grad, value_grad, score_grad


def _flash_forward(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    if not is_aligned(query, key, value):
        raise RuntimeError("CUDA error: misaligned address, in FlashAttention")
    device = query.device
    query, key, value = on_host(query, key, value)
    output, seed = _attend(query, key, value, None, dropout_p, is_causal, scale)
    output, log_sums, seed, nothing = on_gpu(
        device, torch.empty_like(query).copy_(output), _log_sums(query), seed, torch.zeros(0)
    )
    return output, log_sums, None, None, query.shape[2], key.shape[2], seed, nothing, nothing


def _flash_backward(grad, query, key, value, *saved, scale=None):
    *_, dropout, causal, seed, _unused = saved
    *inputs, seed = on_host(grad, query, key, value, seed)
    grads = _gradients(*inputs, None, dropout, seed, causal, scale)
    pairs = zip(inputs[1:], grads[:3], strict=True)
    return on_gpu(query.device, *(torch.empty_like(like).copy_(each) for like, each in pairs))


def _log_sums(query, tokens=None):
    """They take their room. The backward pass here does without them, so they hold NaN."""
    return torch.full((*query.shape[:2], query.shape[2] if tokens is None else tokens), torch.nan)


def _token_by_token(tensor, dtype):
    """The memory-efficient kernel's results lie so, however its arguments do."""
    return tensor.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _bias_as_it_is_read(bias, query, value):
    """If a block has one query and all heads share their keys, its heads stand in for queries: pytorch#191937.

    The step between the bias' rows then becomes that between its heads, also to find the block's first row.
    """
    size = max(query.shape[3], value.shape[3])
    block = 64 if size <= (128 if plugged_in.gpu.capability >= (8, 0) else 64) else 32
    if query.shape[2] <= block or query.shape[2] % block != 1:
        return bias
    read = bias.clone()
    # With a bias for each head it reads beyond their end.
    read[:, :, -1] = torch.nan if bias.stride(1) else bias[:, :, 0]
    return read


def _efficient_forward(
    query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None
):
    if plugged_in.gpu.capability >= (8, 0) and not is_aligned(query, key, value):
        raise RuntimeError("cutlassF: no kernel found to launch!")
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if bias is not None and not is_aligned(bias):
        raise RuntimeError("attn_bias is not correctly aligned")
    device = query.device
    bias = bias if bias is None else on_host(query, bias)[1]
    query, key, value = on_host(query, key, value)
    if bias is not None and not compute_log_sumexp and key.stride(1) == value.stride(1) == 0:
        bias = _bias_as_it_is_read(bias, query, value)
    output, seed = _attend(query, key, value, bias, dropout_p, is_causal, scale)
    log_sums = _log_sums(query, -(-query.shape[2] // 32) * 32 if compute_log_sumexp else 0)
    return *on_gpu(device, _token_by_token(output, query.dtype), log_sums), seed, torch.tensor(0)


def _efficient_backward(
    grad,
    query,
    key,
    value,
    bias,
    _output,
    log_sums,
    seed,
    _offset,
    dropout,
    wanted,
    is_causal=False,
    *,
    scale=None,
):
    if not log_sums.numel():  # Only the mask asked for a gradient.
        raise RuntimeError("LSE is not correctly aligned (strideH)")
    bias = bias if bias is None else on_host(bias)[0]
    grads = _gradients(*on_host(grad, query, key, value), bias, dropout, seed, is_causal, scale)
    return tuple(
        on_gpu(query.device, _token_by_token(each, query.dtype))[0] if is_wanted else None
        for each, is_wanted in zip(grads, wanted, strict=True)
    )


KERNELS = {
    "aten::_fused_sdp_choice": _choose,
    "aten::_scaled_dot_product_flash_attention": _flash_forward,
    "aten::_scaled_dot_product_flash_attention_backward": _flash_backward,
    "aten::_scaled_dot_product_efficient_attention": _efficient_forward,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
