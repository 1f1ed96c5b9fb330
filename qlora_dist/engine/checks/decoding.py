"""The start-up check of decoding: on the loaded model, it must give the log-probabilities of a whole pass."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.cache import Example
from qlora_dist.engine.checks.checksums import ModelCheckError, ModelFault, raise_fault_on_all_ranks
from qlora_dist.engine.core import EngineCore
from qlora_dist.generation.cuda_graphs import CUDAGraphError
from qlora_dist.generation.paged import PagedScheduler
from qlora_dist.generation.sampling import Request, force_token
from qlora_dist.generation.scheduler import DecodingPlan
from qlora_dist.kernels.attention import AttentionOptions
from qlora_dist.kernels.kv_cache import PAGE_TOKENS, PagedBatch, PagedKVCache, pages_for
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.models.skeleton import AttentionHeadShape, attention_head_shapes
from qlora_dist.runtime.logs import summarize_error

logger = logging.getLogger(__name__)

_DECODED_TOKENS = 3
# More than a page of the KV cache.
_INFERENCE_CHECK_TOKENS = 24
# Of a decoded token's log-probability, beside the logits' spread. All blocks' rounding adds up in it.
_DECODING_TOLERANCE = 0.15
# The lengths of prompts and their completions: a batch with a filler row, a smaller one, and a page's end.
_GRAPH_CHECK_LENGTHS = ((14, 7), (9, 7), (5, 4))
# Sequences' lengths and a window.
_KERNEL_CHECK_BATCHES = (((333,), None), ((200, 129, 64, 17, 1), 150))


def check_decoding_for_inference(engine: EngineCore, decoding: DecodingPlan) -> DecodingPlan:
    """Checks an engine that has no data to try, on random tokens. Returns a way of decoding that passes."""
    length = min(_INFERENCE_CHECK_TOKENS, decoding.context or _INFERENCE_CHECK_TOKENS)
    # Special tokens come first or last in a vocabulary.
    highest = min(engine.plan.meta_model.vocab_size, 2000)
    ids = np.random.default_rng(0).integers(highest // 8, highest * 7 // 8, (3, length))
    expected = engine.log_probs([ExampleGroup((), tuple(Example(row, row) for row in ids))])[0]
    return choose_passing_decoding(engine, decoding, torch.from_numpy(ids), expected, None)


def choose_passing_decoding(
    engine: EngineCore, decoding: DecodingPlan, ids: Tensor, expected: Tensor, spread: float | None
) -> DecodingPlan:
    """Returns `decoding`, or the fastest fallback that gives the `expected` log-probabilities of `ids` [rows, tokens].

    `spread` is that of the reference's logits, if it is known. All ranks call this with the same.
    """
    if decoding.triton_attention:
        meta_model, device = engine.plan.meta_model, engine.ranks.device.torch
        own = find_paged_attention_fault(
            attention_head_shapes(meta_model.bare.config), meta_model.storage.compute, device
        )
        if reason := next(filter(None, engine.ranks.gather(own)), None):
            logger.warning(
                f"Decoding gathers the KV cache's pages, which is slower: our Triton kernel {reason}."
            )
            decoding = dataclasses.replace(decoding, triton_attention=False)
    while True:
        try:
            detail = _find_decoding_fault(engine, decoding, ids, expected.view(len(ids), -1), spread)
        except Exception as error:
            if not decoding.replica or isinstance(error, torch.OutOfMemoryError):
                raise
            logger.debug("Decoding with a copy of the model failed:", exc_info=True)
            detail = f"the copy for decoding can't run ({summarize_error(error)})"
        try:
            fault = ModelFault("the whole model", "decoding", detail, True) if detail else None
            raise_fault_on_all_ranks(fault, engine.ranks)
            return decoding
        except ModelCheckError as failure:
            if (fallback := decoding.fallback()) is None:
                raise
            decoding, way = fallback
            logger.warning(f"Decoding fails its check {failure.summary}. Trying a slower way: {way}.")


@torch.no_grad()
def find_paged_attention_fault(
    shapes: Iterable[AttentionHeadShape], dtype: torch.dtype, device: torch.device
) -> str | None:
    """Compares the Triton kernel with gathered pages, on random keys and more of them than the model's check has."""
    generator = torch.Generator().manual_seed(0)
    for (heads, kv_heads, size), (lengths, window) in itertools.product(shapes, _KERNEL_CHECK_BATCHES):
        widths = [pages_for(length) for length in lengths]
        cache = PagedKVCache(1 + len(widths) * widths[0])
        table = 1 + torch.randperm(cache.pages - 1, generator=generator).view(len(widths), -1).to(device)
        positions = torch.tensor(lengths).to(device) - 1
        pages = (kv_heads, cache.pages, PAGE_TOKENS, size)
        new = [(1, count, len(lengths), size) for count in (heads, kv_heads, kv_heads)]
        keys, values, query, key, value = (
            torch.randn(it, generator=generator).to(device, dtype) for it in (pages, pages, *new)
        )
        cache.layers.append([keys, values])
        outputs = []
        for cache.uses_triton in (False, True):
            batch = PagedBatch.for_decode(cache, positions, positions, table, widths)
            try:
                outputs.append(
                    batch.attend(query, key, value, AttentionOptions(size**-0.5, window), None)[0].float()
                )
            except Exception as error:
                return f"can't run ({summarize_error(error)})"
        expected, found = (it.flatten(1) for it in outputs)
        difference = ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        if not difference <= max(1e-4, 3 * torch.finfo(dtype).eps):
            return f"is off by {difference:.1e}"
    return None


def _find_graph_fault(scheduler: PagedScheduler, ids: Tensor, resolution: float) -> str | None:
    """Compares each replay with the same step run eagerly. The kernels are the same, so little may differ."""
    scheduler.graph_tolerance = max(1e-4, 2 * resolution)
    for row, (length, new_tokens) in zip(itertools.cycle(ids[:, :-1].tolist()), _GRAPH_CHECK_LENGTHS):
        scheduler.add(Request(row[:length], new_tokens, temperature=1.0, seed=length))
    try:
        while scheduler.has_work:
            scheduler.step()
    except CUDAGraphError as error:
        return str(error)
    scheduler.graph_tolerance = None
    return None


def _find_decoding_fault(
    engine: EngineCore, decoding: DecodingPlan, ids: Tensor, expected: Tensor, spread: float | None
) -> str | None:
    """Forces each example's own next tokens. Each rank decodes them all, so a sharded model's passes pair up."""
    errors = torch.zeros(len(ids), _DECODED_TOKENS)
    resolution = torch.finfo(engine.plan.meta_model.storage.compute).eps

    def force(example: int, length: int, logits: Tensor, so_far: Sequence[int]) -> Tensor:
        position, row = length + len(so_far), logits.cpu()
        token = int(ids[example, position])
        difference = row.log_softmax(0)[token] - expected[example, position - 1]
        # GPT-2's logits lie near -100, where bfloat16 has steps of a seventh of their spread.
        beyond = (difference.abs() - resolution * row.max().abs()).clamp(min=0)
        errors[example, len(so_far)] = (beyond / (spread or row.std())).nan_to_num(math.inf)
        return force_token(logits, token)

    with engine.open_scheduler(dataclasses.replace(decoding, stops=())) as scheduler:
        if decoding.cuda_graphs and (
            fault := _find_graph_fault(cast(PagedScheduler, scheduler), ids, resolution)
        ):
            return fault
        for example, row in enumerate(ids.tolist()):
            length = max(1, len(row) - _DECODED_TOKENS - example)
            processor = functools.partial(force, example, length)
            scheduler.add(Request(row[:length], _DECODED_TOKENS, logits_processor=processor))
        while scheduler.has_work:
            scheduler.step()
            engine.ranks.watchdog.tick()
    # Medians, since rounding sends the odd token to other experts.
    error = max(errors[:, 0].median().item(), errors[:, 1:].median().item())
    logger.debug(f"Relative errors of decoding: {errors.tolist()}")
    if error > _DECODING_TOLERANCE and expected.isfinite().all():
        return f"a log-probability differs from the training pass's by {error:.1e} of the logits' spread"
    return None
