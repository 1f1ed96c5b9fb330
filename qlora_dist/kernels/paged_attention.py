"""A Triton kernel with which each sequence's one new token attends to its pages where they lie.

torch's own kernel for a page table needs pages of 256 tokens, and gathering them first moves each key three times.
Import this only once Triton is known to start.
"""

# Triton reads a kernel's annotations as its own.
# ruff: noqa: ANN001, ANN202

import functools
from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_SPLITS = 32
# The least size of a side in `tl.dot`.
_LEAST_TILE = 16


def attend_paged(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """From queries [rows, heads, dim] to outputs of that shape. A row sees its keys up to its position.

    Keys and values are contiguous [KV heads, pages, a page's tokens, dim]. With few rows, several programs share a
    row's keys, and a second kernel joins their results.
    """
    rows, heads, dim = query.shape
    kv_heads, pages, page_tokens, _ = keys.shape
    splits = max(1, min(_MOST_SPLITS, 2 * _multiprocessors(query.device) // (rows * kv_heads)))
    padded_dim = max(_LEAST_TILE, triton.next_power_of_2(dim))
    output = query.new_empty(rows, heads, dim)
    parts = output if splits == 1 else query.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    log_sums = query.new_empty(rows, heads, splits, dtype=torch.float32)
    with torch.cuda.device(query.device):
        _paged_attention_kernel[rows, kv_heads, splits](
            query,
            keys,
            values,
            page_table,
            positions,
            parts,
            log_sums,
            *query.stride(),
            *page_table.stride(),
            positions.stride(0),
            pages,
            scale,
            WINDOW=window or 0,
            PAGE=page_tokens,
            GROUP=heads // kv_heads,
            DIM=dim,
            PADDED_GROUP=max(_LEAST_TILE, triton.next_power_of_2(heads // kv_heads)),
            PADDED_DIM=padded_dim,
            BLOCK=64 if padded_dim * query.itemsize <= 256 else 32,
            num_stages=2,
        )
        if splits > 1:
            _join_splits_kernel[(rows * heads,)](
                parts, log_sums, output, splits, DIM=dim, PADDED_DIM=padded_dim, PADDED_SPLITS=_MOST_SPLITS
            )
    return output


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit(do_not_specialize=["table_row_stride", "position_stride", "pages"])
@no_type_check
def _paged_attention_kernel(
    query_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    positions_ptr,
    parts_ptr,
    log_sums_ptr,
    query_row_stride,
    query_head_stride,
    query_dim_stride,
    table_row_stride,
    table_page_stride,
    position_stride,
    pages,
    scale,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The query heads of one KV head, in one row, over one split of its keys, by an online softmax."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(positions_ptr + row * position_stride).to(tl.int32) + 1
    first = 0
    if WINDOW > 0:
        first = tl.maximum(length - WINDOW, 0)
    share = tl.cdiv(length - first, splits * BLOCK) * BLOCK
    start = first + split * share
    stop = tl.minimum(start + share, length)

    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    heads = kv_head * GROUP + members
    is_real = (members < GROUP)[:, None] & (dims < DIM)[None, :]
    query_ptr += (
        row * query_row_stride + heads[:, None] * query_head_stride + dims[None, :] * query_dim_stride
    )
    query = tl.load(query_ptr, is_real, 0.0)

    highest = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    mixed = tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32)
    for block in range(start, stop, BLOCK):
        places = block + tl.arange(0, BLOCK)
        is_seen = places < stop
        page = tl.load(table_ptr + row * table_row_stride + places // PAGE * table_page_stride, is_seen, 0)
        slots = (kv_head.to(tl.int64) * pages + page) * PAGE + places % PAGE
        offsets = slots[:, None] * DIM + dims[None, :]
        is_read = is_seen[:, None] & (dims < DIM)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys_ptr + offsets, is_read, 0.0)), input_precision="ieee")
        scores = tl.where(is_seen[None, :], scores * scale, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        values = tl.load(values_ptr + offsets, is_read, 0.0)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total = total * fading + tl.sum(weights, 1)
        highest = higher

    # A split with no keys gives zeros, and a log-sum of minus infinity.
    total = tl.where(total == 0, 1.0, total)
    part = (row * tl.num_programs(1) * GROUP + heads) * splits + split
    mixed = (mixed / total[:, None]).to(parts_ptr.dtype.element_ty)
    tl.store(parts_ptr + part[:, None] * DIM + dims[None, :], mixed, is_real)
    tl.store(log_sums_ptr + part, highest + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
@no_type_check
def _join_splits_kernel(
    parts_ptr,
    log_sums_ptr,
    output_ptr,
    splits,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
):
    """One head of one row."""
    head, own, dims = tl.program_id(0), tl.arange(0, PADDED_SPLITS), tl.arange(0, PADDED_DIM)
    part = head * splits + own
    log_sums = tl.load(log_sums_ptr + part, own < splits, float("-inf"))
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    is_real = (own < splits)[:, None] & (dims < DIM)[None, :]
    parts = tl.load(parts_ptr + part[:, None] * DIM + dims[None, :], is_real, 0.0)
    joined = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_ptr + head * DIM + dims, joined.to(output_ptr.dtype.element_ty), dims < DIM)
