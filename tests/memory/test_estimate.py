"""The estimate against what autograd really keeps, and the choices that follow from it."""

import dataclasses

import numpy as np
import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.random_model import write_config
from qlora_dist.config.model import AdapterSettings, ModelSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import MicroBatchLimit
from qlora_dist.data.cache import Example
from qlora_dist.distributed.strategy import ParallelLayout
from qlora_dist.engine.forward import MicroBatch
from qlora_dist.errors import ExplainedError
from qlora_dist.kernels.registry import LIGER_KERNELS, Kernel
from qlora_dist.memory.candidates import RankWorkload
from qlora_dist.memory.estimate import estimate_memory
from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.planner import (
    USABLE_MEMORY_FRACTION,
    DataLengths,
    Hardware,
    MemoryPlanner,
    fit_to_memory,
)
from qlora_dist.memory.sizes import measure_model_sizes
from qlora_dist.memory.step_plan import StepPlan, plan_after_oom
from qlora_dist.models.lora import lora_config
from qlora_dist.models.meta_model import build_meta_model
from qlora_dist.models.patching import FusedLayerConfig, apply_kernels
from qlora_dist.models.skeleton import build_empty_model, find_decoder_blocks, unwrap_peft
from qlora_dist.models.source import open_model
from tests import tiny
from tests.trees import scorer_of

GIB = 2**30
WITHOUT_TRITON = frozenset(Kernel) - LIGER_KERNELS - {Kernel.FLEX_ATTENTION}
KERNELS = WITHOUT_TRITON - {Kernel.VARLEN_ATTENTION}


def sizes_of(folder, *, fast=True, dtype="float32", quantization="nf4", on_cpu=True, **adapter):
    source = open_model(ModelSettings(base_model=str(folder), dtype=dtype, quantization=quantization))
    bare, settings = build_empty_model(source.config, getattr(torch, dtype)), AdapterSettings(**adapter)
    config = None if settings.is_full_finetune else lora_config(bare, settings)
    kernels = KERNELS if on_cpu else WITHOUT_TRITON
    meta_model = build_meta_model(
        source, bare, config, kernels=kernels if fast else frozenset(), loadable=False
    )
    return measure_model_sizes(meta_model, on_cpu=on_cpu)


def kept_by_the_middle_block(model, fast, lengths):
    """The bytes that autograd saves, weights aside. The first block's input needs no gradient."""
    weights, saved = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}, {}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    hooks, block = (
        torch.autograd.graph.saved_tensors_hooks(note, lambda it: it),
        find_decoder_blocks(unwrap_peft(model))[1],
    )
    block.register_forward_pre_hook(lambda *_: hooks.__enter__())
    block.register_forward_hook(lambda *_: hooks.__exit__())
    examples = [Example(np.arange(length) + 3, np.arange(length) + 3) for length in lengths]
    scorer_of(model.train(), KERNELS if fast else None)(MicroBatch(examples, loss_chunk_tokens=64))
    return sum(saved.values())


@pytest.mark.parametrize(
    ("family", "fast", "adapter"),
    [
        ("llama", True, {}),
        ("llama", True, {"lora_dropout": 0.1}),
        ("llama", True, {"lora_r": 0}),
        ("llama", False, {}),
        ("qwen3", True, {}),
        ("gemma2", False, {}),
        ("gpt_neox", True, {}),
    ],
    ids=str,
)
def test_activations_are_those_that_autograd_keeps(tmp_path, family, fast, adapter):
    shape = tiny.SHAPE | {
        "num_hidden_layers": 3,
        "hidden_size": 128,
        "intermediate_size": 448,
        "head_dim": 32,
    }
    if family == "gpt_neox":
        del shape["num_key_value_heads"]
    folder = tiny.save_tiny_model(tmp_path, family, shape=shape, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager" if family == "gemma2" else None
    )
    if adapter.get("lora_r") != 0:
        model = get_peft_model(model, lora_config(model, AdapterSettings(**adapter)))
    if fast:
        apply_kernels(unwrap_peft(model), FusedLayerConfig(torch.float32, KERNELS))
    kept = kept_by_the_middle_block(model, fast, (48, 48) if fast else (48, 40))

    token = sizes_of(folder, fast=fast, quantization="none", **adapter).tokens[1]
    assert 96 * (token.kept + token.attention.saved_bytes(48)) == pytest.approx(kept, rel=0.08)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("8b")
    write_config(path, "llama3-8b", blocks=8)
    return path


@pytest.fixture(scope="module")
def sizes(folder):
    return sizes_of(folder, dtype="bfloat16", on_cpu=False)


def on_gpus(strategy, ranks, **more):
    per_copy = ranks if strategy in ("fsdp", "fsdp1", "zero3") else 1
    return dataclasses.replace(ParallelSetup(strategy, ranks, per_copy, offload=False, on_cpu=False), **more)


LEAN = MemoryOptions(512, 256, checkpointed_blocks=8, lean=True)


@pytest.mark.parametrize(
    ("strategy", "divided"),
    [
        ("ddp", set()),
        ("zero1", {"optimizer"}),
        ("zero2", {"optimizer", "gradients"}),
        ("zero3", {"optimizer", "gradients", "adapters", "base_weights", "scales"}),
        ("fsdp", {"base_weights", "scales"}),
        ("fsdp1", {"optimizer", "gradients", "adapters", "base_weights"}),
    ],
)
def test_each_strategy_divides_its_own_parts(sizes, strategy, divided):
    choices = dataclasses.replace(LEAN, micro_batch_tokens=16384)  # More than loading takes.
    two, four = (estimate_memory(sizes, on_gpus(strategy, ranks), choices).parts for ranks in (2, 4))
    for part in ("base_weights", "scales", "adapters", "gradients", "optimizer"):
        assert two[part] == four[part] * (2 if part in divided else 1) > 0


def test_hsdp_holds_a_second_gradient_shard_by_the_end_of_the_backward_pass(folder, sizes):
    full = sizes_of(folder, dtype="bfloat16", quantization="none", on_cpu=False, lora_r=0)
    layouts = on_gpus("fsdp", 8), on_gpus("hsdp", 16, shard_degree=8)
    fsdp, hsdp = (estimate_memory(full, setup, LEAN) for setup in layouts)
    assert hsdp.moment == "the end of the backward pass"
    # Beside the embedding's whole gradient, in both types.
    assert hsdp.parts["buffers"] == fsdp.parts["gradients"] + 6 * 128256 * 4096
    kept = estimate_memory(full, layouts[1], dataclasses.replace(LEAN, keep_gathered=True))
    assert (kept.moment, kept.parts["gathered_blocks"]) == (hsdp.moment, 2 * full.trainable)
    # Adapters that stay whole are averaged apart from FSDP.
    assert len({estimate_memory(sizes, setup, LEAN).total for setup in layouts}) == 1


def test_offloading_moves_the_shard_to_the_host(sizes):
    kept, moved = (
        estimate_memory(sizes, on_gpus("fsdp", 2, offload=offload), LEAN) for offload in (False, True)
    )
    assert moved.parts["base_weights"] == 2 * 128256 * 4096  # Half of the embedding and the head stay.
    shard = kept.parts["base_weights"] + kept.parts["scales"] - moved.parts["base_weights"]
    # On FSDP2's own streams the buffer that a block was gathered into lives until the next block starts.
    assert 2 * moved.parts["gathered_blocks"] == pytest.approx(3 * kept.parts["gathered_blocks"], rel=1e-3)
    buffer = moved.parts["gathered_blocks"] - kept.parts["gathered_blocks"]
    assert kept.total - moved.total == shard - buffer
    # Pinned, half of each MLP matrix's codes takes 16 MiB for 14, and scales just over a power of two take double.
    codes, scales = 3 * 16 + 2 * 4 + 2 * 1, 3 * 0.5 + 2 * 0.25 + 2 * 0.0625
    assert moved.host_bytes - kept.host_bytes == pytest.approx(8 * (codes + scales) * 2**20, rel=1e-3)


def test_fsdp1_loads_the_whole_model_on_each_host(sizes):
    whole = estimate_memory(sizes, on_gpus("ddp", 8), LEAN).parts["base_weights"]
    first, second = (estimate_memory(sizes, on_gpus(name, 8), LEAN).host_bytes for name in ("fsdp1", "fsdp"))
    assert first - second == whole - 2 * 128256 * 4096


def test_int8_and_small_optimizers_are_counted(folder, sizes):
    in_layers = 8 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    usual = estimate_memory(sizes, on_gpus("ddp", 2), LEAN).parts
    int8 = sizes_of(folder, dtype="bfloat16", quantization="int8", on_cpu=False)
    assert (
        estimate_memory(int8, on_gpus("ddp", 2), LEAN).parts["base_weights"]
        == usual["base_weights"] + in_layers // 2
    )
    for optim, share in (("adamw_8bit", 4), ("adamw_torch_4bit", 8)):
        assert (
            estimate_memory(sizes, on_gpus("ddp", 2, optim=optim), LEAN).parts["optimizer"]
            == usual["optimizer"] // share
        )


def test_auto_checkpoints_no_more_than_memory_demands(sizes):
    setup, work = on_gpus("single", 1), RankWorkload(4096, 16 * 4096)
    plans = {memory: fit_to_memory(sizes, setup, work, "auto", memory * GIB) for memory in (80, 12, 7, 6, 3)}
    assert [plan.fits for plan in plans.values()] == [True, True, True, True, False]
    assert plans[80].choices.micro_batch_tokens > plans[12].choices.micro_batch_tokens >= 4096
    counts = [plan.choices.checkpointed_blocks for plan in plans.values()]
    assert counts[0] == counts[1] == 0 < counts[2] < counts[3]
    fewer = dataclasses.replace(plans[7].choices, checkpointed_blocks=counts[2] - 1)
    assert (
        plans[7].estimate.total
        <= USABLE_MEMORY_FRACTION * 7 * GIB
        < estimate_memory(sizes, setup, fewer).total
    )


def test_a_long_shared_prefix_gets_a_larger_micro_batch(sizes):
    cpu = ParallelSetup("single", 1, 1, offload=False, on_cpu=True)
    plans = [
        fit_to_memory(sizes, cpu, RankWorkload(800, 3200, prefix), "auto", 80 * GIB) for prefix in (0, 500)
    ]
    assert [plan.choices.micro_batch_tokens for plan in plans] == [1024, 2000]


def test_blocks_are_checkpointed_before_a_prefix_fills_the_micro_batch(sizes):
    plan = fit_to_memory(sizes, on_gpus("single", 1), RankWorkload(2100, 8400, 2000), "auto", 8 * GIB)
    assert plan.choices.micro_batch_tokens == 4000
    assert plan.choices.checkpointed_blocks > 0


def test_a_prefix_counts_once_only_where_it_is_shared(sizes):
    settings = Settings.from_flat({"base_model": "model", "dataset": "data", "global_batch_size": 64})
    lengths = DataLengths(2100, 2100, prefix=2000, common=2000)
    gpus = Hardware.of_gpus(16, 80 * GIB, None)
    assert MemoryPlanner(sizes, settings, lengths, gpus).workload().max_tokens == 2000 + 4 * 100
    with_dropout = dataclasses.replace(sizes, shares_prefixes=False)
    for unshared in (
        MemoryPlanner(with_dropout, settings, lengths, gpus).workload(),
        MemoryPlanner(sizes, settings.replace(neftune_noise_alpha=5), lengths, gpus).workload(),
        MemoryPlanner(sizes, settings, dataclasses.replace(lengths, common=0), gpus).workload(),
    ):
        assert unshared.max_tokens == 4 * 2100


def test_a_crowded_gpu_gets_a_smaller_plan(sizes):
    free, crowded = (
        fit_to_memory(
            sizes, on_gpus("single", 1, device_overhead=taken), RankWorkload(2048, 16384), "auto", 24 * GIB
        )
        for taken in (GIB // 2, 12 * GIB)
    )
    assert (free.estimate.parts["runtime"], crowded.estimate.parts["runtime"]) == (GIB // 2, 12 * GIB)
    assert crowded.fits and crowded.choices.micro_batch_tokens < free.choices.micro_batch_tokens


def test_the_flag_beats_the_memory(sizes):
    setup, work = on_gpus("fsdp", 2), RankWorkload(4096, 4096)
    lean, never = (
        fit_to_memory(sizes, setup, work, True, 80 * GIB),
        fit_to_memory(sizes, setup, work, False, 4 * GIB),
    )
    assert (lean.choices.checkpointed_blocks, lean.choices.keep_gathered) == (8, False)
    assert (never.choices.checkpointed_blocks, never.fits) == (0, False)
    assert fit_to_memory(sizes, setup, work, "auto", 80 * GIB).choices.keep_gathered


@pytest.mark.parametrize("sp_size", [1, 2])
def test_each_retry_takes_less_and_still_holds_the_longest_example(sizes, sp_size):
    flags = {"base_model": "model", "dataset": "data", "global_batch_size": 64, "sequence_parallel": sp_size}
    hardware = Hardware.of_gpus(2, 80 * GIB, None)
    planner = MemoryPlanner(sizes, Settings.from_flat(flags), DataLengths(1000, 1000), hardware)
    plan = planner.fastest_plan()
    steps = [StepPlan(plan, ParallelLayout("fsdp"), MicroBatchLimit(plan.micro_batch_tokens, None), planner)]
    with pytest.raises(ExplainedError, match="ran out of memory"):
        while True:
            steps.append(plan_after_oom(steps[-1]))
    tokens = [step.limit.tokens for step in steps]
    assert tokens == sorted(tokens, reverse=True) and tokens[0] > tokens[-1] == 1000
