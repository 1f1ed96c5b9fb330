"""A decode step of our scheduler and of transformers' `generate`, with 512 tokens in each sequence's KV cache.

Ours has an adapter of rank 16 and Liger's kernels. transformers gets merged weights, no padding and its
default cache. Both sample at a temperature of 1. The slower of the host and the GPU counts, so on a slower
host the eager ways fall in proportion. Prefill, the scheduler's own Python and the graphs' captures are left
out.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from benchmarks.gpu_model.costs import ATTENTION, HOST_SECONDS, MULTIPROCESSORS, Launch
from benchmarks.gpu_model.meter import SHAPE, Meter
from benchmarks.plan_trace import cuda_kernels
from benchmarks.plan_trace.trace import Case, fake_trainer
from qlora_dist.engine.core import EngineCore
from qlora_dist.generation.sampling import Request
from qlora_dist.generation.scheduler import DecodingPlan
from qlora_dist.memory.step_plan import GenerationLimits

ROWS = (1, 32, 256)
CONTEXT = 512
WAYS: dict[str, dict[str, Any]] = {
    "dense, CUDA graphs": {},
    "dense, eager": {"cuda_graphs": False},
    "dense, CUDA graphs, gathered pages": {"triton_attention": False},
    "4-bit, CUDA graphs": {"replica": "stored"},
    "4-bit, eager": {"replica": "stored", "cuda_graphs": False},
}
# The tokens between two syncs.
_STEPS = 8
# A product with a larger matrix than this is one of the base's, and not of the adapter's.
_ADAPTER_ELEMENTS = 2**21
_PARTS = {
    "Triton: _join_splits_kernel": ATTENTION,
    "index_select": "gathering pages",
    "thin products": "the adapter's products",
    **dict.fromkeys(("dequantize_4bit", "dequantize_blockwise"), "dequantising"),
}


class Step(NamedTuple):
    """The mean over some decode steps."""

    kernels: float
    host_launches: float
    parts: dict[str, float]
    """The GPU's milliseconds, largest first."""

    @property
    def seconds(self) -> float:
        """The host works ahead of the GPU, so the slower of the two counts."""
        return max(self.host_launches * HOST_SECONDS, sum(self.parts.values()) / 1000)


class _Graph:
    """Stands in for a CUDA graph, which on fake tensors is only its list of launches."""

    saved_launches = 0

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def capture_begin(self, **_: object) -> None:
        self._start = len(self._meter.launches)

    def capture_end(self) -> None:
        self._kernels = self._meter.launches[self._start :]

    def replay(self) -> None:
        self._meter.launches.extend(self._kernels)
        _Graph.saved_launches += len(self._kernels) - 1

    def pool(self) -> None: ...

    def reset(self) -> None: ...


def _summarize(launches: list[Launch], saved: int, steps: int, rows: int, config: PreTrainedConfig) -> Step:
    parts: collections.Counter[str] = collections.Counter()
    for launch in launches:
        if (
            launch.part == "Triton: _paged_attention_kernel"
        ):  # Of the whole cache, it reads each row's own pages.
            launch = Launch(ATTENTION, rows * CONTEXT * 2 * config.num_key_value_heads * config.head_dim * 2)
        is_base = "products" in launch.part and launch.operations > 2 * rows * _ADAPTER_ELEMENTS
        name = "the weights' products" if is_base else _PARTS.get(launch.part, launch.part)
        parts[name] += 1000 * launch.seconds / steps
    return Step(len(launches) / steps, (len(launches) - saved) / steps, dict(parts.most_common()))


def _trace_ours(engine: EngineCore, meter: Meter, way: dict[str, Any]) -> Iterator[tuple[int, Step]]:
    """Samples of one prompt, which spares the trace a long prefill. A decode step gains nothing from that."""
    limit = GenerationLimits(max(ROWS), CONTEXT, 4 * max(ROWS) * CONTEXT)
    plan = DecodingPlan("paged", limit, (), None, "dense", cuda_graphs=True, triton_attention=True)
    prompt = list(range(300, 300 + CONTEXT - 2 * _STEPS))
    with engine.open_scheduler(dataclasses.replace(plan, **way)) as scheduler:
        for rows in ROWS:
            for seed in range(rows):
                scheduler.add(Request(prompt, 1 + 2 * _STEPS, temperature=1.0, seed=seed))
            scheduler.step()
            scheduler.step()  # This one captures.
            _Graph.saved_launches = 0
            with meter.counting():
                scheduler.step()
            assert not scheduler.has_work
            config = engine.plan.source.config
            yield rows, _summarize(meter.profile.launches, _Graph.saved_launches, _STEPS, rows, config)


def _trace_transformers(config: PreTrainedConfig, meter: Meter) -> Iterator[tuple[int, Step]]:
    """At its best with default settings: merged bfloat16 weights, no padding, and no cut of the distribution."""
    with torch.device("cuda", 0):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    marks: list[int] = []

    def mark(_ids: Tensor, scores: Tensor) -> Tensor:
        marks.append(len(meter.launches))
        if len(marks) == 3:
            raise StopIteration
        return scores

    for rows in ROWS:
        ids = torch.full((rows, CONTEXT - 2), 300, device="cuda")
        marks.clear()
        with contextlib.suppress(StopIteration):
            model.eval().generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=9,
                do_sample=True,
                top_k=0,
                logits_processor=[mark],
            )
        yield rows, _summarize(meter.launches[marks[1] : marks[2]], 0, 1, rows, config)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """With no mask an H100 takes FlashAttention, which needs no copies of grouped heads."""
    if attn_mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
    return cuda_kernels.memory_efficient_attention(query, key, value, attn_mask, **options)


def trace_decoding(blocks: int | None) -> dict[str, dict[int, Step]]:
    """It uses up the process."""
    meter = Meter()
    mock.patch.object(cuda_kernels, "install", functools.partial(cuda_kernels.install, _attention)).start()
    mock.patch("torch.cuda.CUDAGraph", functools.partial(_Graph, meter)).start()
    mock.patch("qlora_dist.kernels.paged_attention._multiprocessors", return_value=MULTIPROCESSORS).start()
    mock.patch("qlora_dist.generation.paged._FIRST_PAGES", 4 * max(ROWS)).start()
    with fake_trainer(Case(SHAPE, own=CONTEXT, blocks=blocks, flags={"lora_r": 16}), meter) as (trainer, _):
        steps = {name: dict(_trace_ours(trainer.engine, meter, way)) for name, way in WAYS.items()}
        return steps | {
            "transformers, dense": dict(_trace_transformers(trainer.engine.plan.source.config, meter))
        }


def report(blocks: int | None, *, explain: bool, as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        ways = trace_decoding(blocks)
    if as_json:
        print(
            json.dumps({name: {rows: it._asdict() for rows, it in own.items()} for name, own in ways.items()})
        )
        return
    print(f"| modelled tokens a second | {' | '.join(map(str, ROWS))} | kernels | launches by the host |")
    print("| --- " * (3 + len(ROWS)) + "|")
    for name, steps in ways.items():
        rates = " | ".join(f"{rows / step.seconds:,.0f}" for rows, step in steps.items())
        print(f"| {name} | {rates} | {steps[1].kernels:,.0f} | {steps[1].host_launches:,.0f} |")
    for name, steps in ways.items() if explain else ():
        for rows, step in steps.items():
            largest = ", ".join(f"{part} {time:.2f}" for part, time in list(step.parts.items())[:8])
            print(f"\n{name}, {rows} sequence(s), {sum(step.parts.values()):.1f} ms on the GPU: {largest}")
