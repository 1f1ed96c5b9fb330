"""FlashAttention's variable-length kernel, from its definition, with the limits of the real one."""

import itertools
from dataclasses import dataclass

import torch

from tests.gpu.emulator.cuda_module import plugged_in


@dataclass
class _Sequence:
    """One sequence of a row. Its tensors are [query heads, tokens, size], in float32."""

    queries: slice
    keys: slice
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scores: torch.Tensor


def on_host(*tensors):
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(devices)}")
    return [torch.ops.emulator.host_view(tensor) for tensor in tensors]


def is_aligned(*tensors):
    """Whether each row starts at a multiple of 16 bytes, which is how much the fused kernels load at once."""

    def offsets(tensor):
        steps = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
        return [tensor.data_ptr(), *(stride * tensor.itemsize for size, stride in steps if size > 1)]

    return not any(offset % 16 for tensor in tensors for offset in offsets(tensor))


def on_gpu(device, *tensors):
    return tuple(tensor.to(device, non_blocking=True) for tensor in tensors)


def _by_head(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1).transpose(0, 1)


def _refuse_unless(holds, limit):
    if not holds:
        raise RuntimeError(f"FlashAttention only supports {limit}")


def _sequences(query, key, value, query_starts, key_starts, longest, dropout, causal, scale, left, right):
    size = query.shape[-1]
    _refuse_unless(plugged_in.gpu.capability >= (8, 0), "Ampere GPUs or newer")
    _refuse_unless(query.dtype == key.dtype == value.dtype != torch.float32, "fp16 and bf16 data type")
    _refuse_unless(query_starts.dtype == key_starts.dtype == torch.int32, "cu_seqlens of dtype int32")
    _refuse_unless(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "a contiguous last dimension")
    _refuse_unless(
        size == value.shape[-1] <= 256 and size % 8 == 0, "heads of one size, up to 256, in eights"
    )
    _refuse_unless(query_starts.is_contiguous() and key_starts.is_contiguous(), "contiguous cu_seqlens")
    _refuse_unless(
        len(query_starts) == len(key_starts) > 1, "as many sequences of keys as of queries, and some"
    )
    _refuse_unless(key.shape == value.shape and query.shape[1] % key.shape[1] == 0, "whole groups of heads")
    # The real kernel checks neither of these. It faults, or reads what lies beyond.
    _refuse_unless(is_aligned(query, key, value), "rows that are aligned to 16 bytes")
    _refuse_unless(query_starts[-1] <= len(query) and key_starts[-1] <= len(key), "cu_seqlens within the row")
    _refuse_unless(not dropout, "no dropout, as it is emulated")
    bounds = [
        itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in (query_starts, key_starts)
    ]
    for queries, keys in zip(*bounds, strict=True):
        q, k, v = (_by_head(part, query.shape[1]) for part in (query[queries], key[keys], value[keys]))
        _refuse_unless(q.shape[1] <= longest[0] and k.shape[1] <= longest[1], "lengths up to max_seqlen")
        # The last query lines up with the last key.
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        hidden = _beyond(behind, left) | _beyond(-behind, 0 if causal else right)
        yield _Sequence(queries, keys, q, k, v, (q @ k.mT * scale).masked_fill(hidden, -torch.inf))


def _beyond(distance, window):
    return distance > (torch.inf if window in (None, -1) else window)


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, _debug, *, scale=None, **options):
    device = query.device
    query, key, value, cu_q, cu_k = on_host(query, key, value, cu_q, cu_k)
    scale = scale or query.shape[-1] ** -0.5
    window = options.get("window_size_left"), options.get("window_size_right")
    output = torch.full_like(query, torch.nan)
    log_sums = torch.full((query.shape[1], len(query)), torch.nan)
    for each in _sequences(query, key, value, cu_q, cu_k, (max_q, max_k), dropout, causal, scale, *window):
        # A query that sees no key gives zeros, and a log-sum of plus infinity.
        is_blind = (each.scores == -torch.inf).all(-1)
        weights = each.scores.softmax(-1).masked_fill(is_blind[..., None], 0)
        output[each.queries] = (weights @ each.value).transpose(0, 1)
        log_sums[:, each.queries] = each.scores.logsumexp(-1).masked_fill(is_blind, torch.inf)
    return on_gpu(device, output, log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0))


@torch.autocast("cpu", enabled=False)
def _backward(
    grad,
    query,
    key,
    value,
    output,
    log_sums,
    cu_q,
    cu_k,
    max_q,
    max_k,
    dropout,
    causal,
    *_,
    scale=None,
    **options,
):
    """It reads the output and the log-sums that it is given, as the real one does: callers may merge parts."""
    device = query.device
    grad, query, key, value, output, log_sums, cu_q, cu_k = on_host(
        grad, query, key, value, output, log_sums, cu_q, cu_k
    )
    _refuse_unless(
        grad.dtype == output.dtype == query.dtype, "one type for the query, the output and its gradient"
    )
    _refuse_unless(log_sums.is_contiguous() and log_sums.dtype == torch.float32, "its own form of log-sums")
    scale = scale or query.shape[-1] ** -0.5
    window = options.get("window_size_left"), options.get("window_size_right")
    query_grad, key_grad, value_grad = (torch.full_like(tensor, torch.nan) for tensor in (query, key, value))

    def summed_by_key_head(tensor):
        return tensor.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for each in _sequences(query, key, value, cu_q, cu_k, (max_q, max_k), dropout, causal, scale, *window):
        own_grad, own_output = (_by_head(tensor[each.queries], query.shape[1]) for tensor in (grad, output))
        weights = (each.scores - log_sums[:, each.queries, None]).exp()
        mean = (own_grad * own_output).sum(-1, keepdim=True)
        score_grad = weights * (own_grad @ each.value.mT - mean) * scale
        query_grad[each.queries] = (score_grad @ each.key).transpose(0, 1)
        key_grad[each.keys] = summed_by_key_head(score_grad.mT @ each.query)
        value_grad[each.keys] = summed_by_key_head(weights.mT @ own_grad)
    return on_gpu(device, query_grad, key_grad, value_grad)


KERNELS = {"aten::_flash_attention_forward": _forward, "aten::_flash_attention_backward": _backward}
