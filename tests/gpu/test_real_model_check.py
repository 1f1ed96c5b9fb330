"""Faults put into the GPU's kernels and collectives, of which the check on the real model knows nothing.

Each begins as the weights load, so the checks on the small copy and on the network have passed by then.
"""

import functools
import os
import re
import sys
import weakref
from dataclasses import dataclass, field
from operator import call
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM

from qlora_dist.engine.build import ModelBuilder
from tests.families import save_family
from tests.gpu.checks import assert_same_run, needs_deepspeed
from tests.gpu.test_faults_are_caught import needs_varlen_kernel
from tests.gpu.watch import wrap_kernel
from tests.tiny import SHAPE, sums, tiny_tokenizer, write_jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def is_loading():
    return Path(sys.argv[sys.argv.index("--output_dir") + 1], "run_config.yaml").exists()


def inject(operation, faulty, rank):
    def wrapper(kernel, *args, **options):
        is_on = is_loading() and rank in (None, int(os.environ.get("RANK", 0)))
        return faulty(kernel, *args, **options) if is_on else kernel(*args, **options)

    wrap_kernel(operation, wrapper)


def after_collective(change):
    """`change` gets what the collective has received."""

    def faulty(kernel, received, *args, **options):
        result = kernel(received, *args, **options)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        change(received)
        return result

    return faulty


def flip_one_bit(tensor):
    octets = tensor.view(-1).view(torch.uint8)
    octets[len(octets) // 8 * 2] ^= 1


def is_block(gathered):
    """Only a block has several types, and so travels as bytes."""
    return gathered.dtype == torch.uint8


def flipped_bit(*args, **options):
    return after_collective(lambda it: is_block(it) and flip_one_bit(it))(*args, **options)


def flipped_bit_going_back(kernel, *args, **options):
    is_backward = torch._C._current_graph_task_id() != -1
    return flipped_bit(kernel, *args, **options) if is_backward else kernel(*args, **options)


def stale_gather(*args, _earlier={}, **options):  # noqa: B006
    def repeat_first(gathered):
        gathered.copy_(_earlier.setdefault((gathered.dtype, gathered.numel()), gathered.clone()))

    return after_collective(lambda it: is_block(it) and repeat_first(it))(*args, **options)


def flipped_bit_in_a_part(*args, **options):
    return after_collective(lambda lists: flip_one_bit(lists[0][0]))(*args, **options)


def swapped_parts(*args, **options):
    def swap(first, second):
        kept = first.clone()
        first.copy_(second)
        second.copy_(kept)

    return after_collective(lambda lists: swap(*lists[0]))(*args, **options)


def rolled_exchange(*args, **options):
    return after_collective(lambda it: it.copy_(it.roll(1, 1)))(*args, **options)


def one_nan_for_all(kernel, targets, sources, *args):
    kernel(targets, [it.masked_fill(it.isnan(), torch.nan) for it in sources], *args)


def nothing_summed(kernel, tensors, *args, **options):
    for tensor in tensors:
        tensor.zero_()
    return kernel(tensors, *args, **options)


def nothing_summed_of_a_bucket(kernel, tensors, *args, **options):
    """ZeRO gathers single tensors by an all-reduce too, and those are smaller."""
    return (nothing_summed if tensors[0].numel() > 512 else call)(kernel, tensors, *args, **options)


def nothing_scattered(kernel, received, sent, *args, **options):
    return kernel(received, torch.zeros_like(sent), *args, **options)


def larger_result(kernel, *args, **options):
    return kernel(*args, **options) * 1.125


def no_boundaries(
    kernel, query, key, value, query_starts, key_starts, _longest, _longest_key, *rest, **options
):
    if query_starts is None:
        return kernel(query, key, value, None, None, _longest, _longest_key, *rest, **options)
    ends = [torch.stack([it[0], it[-1]]) for it in (query_starts, key_starts)]
    return kernel(query, key, value, *ends, len(query), len(key), *rest, **options)


def no_value_gradient(kernel, *args, **options):
    query, key, value = kernel(*args, **options)
    is_varlen = query.ndim == 3
    return query, key, value * (not is_varlen)


def no_key_gradient(kernel, *args, **options):
    query, key, value = kernel(*args, **options)
    return query, key * (query.ndim != 3), value


def own_gradient_twice(kernel, tensors, *args, **options):
    """As if both ranks had read one buffer."""
    own = [tensor.clone() for tensor in tensors]
    result = kernel(tensors, *args, **options)
    dist.Work.unbox(result[-1]).wait()
    for tensor, kept in zip(tensors, own, strict=True):
        tensor.copy_(2 * kept)
    return result


def half_the_vocabulary(kernel, left, right, **options):
    product = kernel(left, right, **options)
    if product.shape[1] == SHAPE["vocab_size"]:
        product[:, ::2] = 0
    return product


def negated_cache_entries(kernel, target, dim, index, source):
    """Only the paged KV cache is written to along the tokens of [KV heads, tokens, size]."""
    is_cache = (target.ndim, len(target), dim) == (3, SHAPE["num_key_value_heads"], 1)
    return kernel(target, dim, index, source * -4 if is_cache else source)


@dataclass(frozen=True)
class Case:
    operation: str
    faulty: object
    named: str
    """The place and the stage."""
    flags: dict = field(default_factory=dict)
    rank: int | None = None
    safe_path: str | None = None
    """What the log says of it, if there is one."""


FSDP = {"strategy": "fsdp"}
GATHER = "c10d::_allgather_base_"
CASES = {
    "flipped bit": Case(GATHER, flipped_bit, "block 0, in the weights of the forward pass", FSDP, rank=1),
    "flipped bit going back": Case(
        GATHER,
        flipped_bit_going_back,
        "block 1, in the weights of the backward pass",
        FSDP | {"gradient_checkpointing": True},
    ),
    "stale gather": Case(GATHER, stale_gather, "block 1, in the weights of the forward pass", FSDP),
    "one NaN for all": Case(
        "aten::_foreach_copy_", one_nan_for_all, "block 0, in the weights", FSDP | {"dtype": "float32"}
    ),
    "damaged codes": Case(
        "c10d::allgather_", flipped_bit_in_a_part, "block 0, in quantising", {"strategy": "ddp"}
    ),
    "swapped shards": Case(
        "c10d::allgather_", swapped_parts, "in the gather for a save", FSDP | {"lora_r": 0}
    ),
    "rank left out": Case(
        "c10d::allreduce_", nothing_summed, "block 0, in reducing the gradients", {"strategy": "ddp"}, rank=1
    ),
    "rank left out by zero": Case(
        "c10d::allreduce_",
        nothing_summed_of_a_bucket,
        "in reducing the gradients",
        {"strategy": "zero2"},
        rank=1,
    ),
    "rank left out of shards": Case(
        "c10d::_reduce_scatter_base_",
        nothing_scattered,
        "in reducing the gradients",
        FSDP | {"lora_r": 0},
        rank=1,
    ),
    "wrong all-to-all": Case(
        "c10d::alltoall_base_",
        rolled_exchange,
        "block 0, in the forward pass",
        {"strategy": "ddp", "sequence_parallel": 2},
    ),
    "wrong scale": Case("aten::amax", larger_result, "block 0, in the forward pass"),
    "wrong embedding": Case("aten::index_select", larger_result, "the embedding, in the forward pass"),
    "wrong head": Case("aten::mm", half_the_vocabulary, "the head, in the forward pass"),
    "ignored boundary": Case(
        "aten::_flash_attention_forward",
        no_boundaries,
        "block 0, in the forward pass",
        safe_path="train without .*variable-length attention",
    ),
    "wrong attention gradient": Case(
        "aten::_flash_attention_backward",
        no_value_gradient,
        "block 0, in the backward pass",
        safe_path="train without .*variable-length attention",
    ),
    "wrong KV cache": Case(
        "aten::index_copy_",
        negated_cache_entries,
        "the whole model, in decoding",
        {"report_prompts": 1},
        safe_path="slower way: padded",
    ),
}
USUAL = ("flipped bit", "rank left out", "wrong scale", "ignored boundary")


def marks_of(name):
    case = CASES[name]
    return [
        *[pytest.mark.exhaustive] * (name not in USUAL),
        *[needs_deepspeed] * case.flags.get("strategy", "").startswith("zero"),
        *[needs_varlen_kernel] * ("flash" in case.operation),
    ]


@pytest.fixture(scope="module")
def flags(bundles):
    return bundles["lora"] | {"dtype": "bfloat16"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in CASES])
def test_a_fault_is_caught_before_the_first_update(gpus, flags, on_cpu, name):
    case = CASES[name]
    fault = functools.partial(inject, case.operation, case.faulty, case.rank)
    outcome = gpus.train(2 if "strategy" in case.flags else 1, fault=fault, **flags | case.flags)
    assert case.named in outcome.console, outcome.console
    if case.safe_path:
        outcome.succeeded()
        assert re.search(case.safe_path, outcome.console)
        assert_same_run(outcome, on_cpu("lora", "bfloat16"))
    else:
        assert set(outcome.codes) == {1} and "Traceback" not in outcome.console, outcome.console
        assert not outcome.events.has_stepped and not outcome.metrics


@needs_varlen_kernel
@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.exhaustive)])
def test_a_wrong_gradient_is_caught_where_it_is_small(gpus, flags, tmp_path, family):
    """As in real models, the keys have a small share of a block's gradient. GPT-2's layers are Conv1D."""
    model = save_family(tmp_path, family, initializer_range=0.02)
    faulty = no_key_gradient if family == "llama" else no_value_gradient
    fault = functools.partial(inject, "aten::_flash_attention_backward", faulty, None)
    outcome = gpus.train(fault=fault, **flags | {"base_model": model, "max_steps": 1}).succeeded()
    assert re.search("block 0, in the backward pass.*train without .*variable-length", outcome.console)


@pytest.mark.exhaustive
def test_an_unsummed_gradient_is_caught_though_all_examples_end_alike(gpus, flags, tmp_path):
    rows = [row | {"completion": "That is a sum that I can't do."} for row in sums(12)]
    flags = flags | {"dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "strategy": "ddp"}
    fault = functools.partial(inject, "c10d::allreduce_", own_gradient_twice, None)
    outcome = gpus.train(2, fault=fault, **flags)
    assert set(outcome.codes) == {1} and "in reducing the gradients" in outcome.console, outcome.console


@pytest.mark.exhaustive
def test_large_logits_raise_no_false_alarm_in_decoding(gpus, flags, tmp_path):
    """Beyond 128, as GPT-2's own can be, bfloat16 has only whole numbers."""
    model = AutoModelForCausalLM.from_pretrained(save_family(tmp_path / "plain", "gpt2"))
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, -150
        model.transformer.wte.weight[:, 0] = 1
    model.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    flags = flags | {"base_model": tmp_path / "base", "max_steps": 1, "report_prompts": 1}
    outcome = gpus.train(fault=round_decoding_otherwise, **flags).succeeded()
    assert "decoding." in outcome.console and "fails its check" not in outcome.console, outcome.console


def round_decoding_otherwise():
    """A GPU multiplies a few rows by another kernel than many. Here the logits then lie one step off."""

    def next_number(kernel, left, right, **options):
        product = kernel(left, right, **options)
        if product.shape[1] == SHAPE["vocab_size"] and len(product) <= 3:
            product[:, ::2] += 1
            product[:, 1::2] -= torch.arange(product.shape[1] // 2, device=product.device) % 2
        return product

    inject("aten::mm", next_number, None)


def fail_once_and_count_what_stays():
    inject("aten::_flash_attention_forward", no_boundaries, None)
    load, earlier = ModelBuilder.load, []

    def counting(builder, unit, role, **options):
        if role == "embedding" and earlier:
            print(f"{sum(it() is not None for it in earlier)} modules stay.", file=sys.stderr)
        load(builder, unit, role, **options)
        if role == "root" and is_loading():
            earlier.extend(map(weakref.ref, builder.model.modules()))

    ModelBuilder.load = counting


@needs_varlen_kernel
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp1", pytest.param("zero3", marks=needs_deepspeed)])
def test_the_model_that_failed_is_freed_before_the_next_is_loaded(gpus, flags, strategy):
    flags = flags | {"strategy": strategy, "max_steps": 1}
    outcome = gpus.train(2, fault=fail_once_and_count_what_stays, **flags).succeeded()
    assert re.findall(r"(\d+) modules stay", outcome.console) == ["0", "0"]


def damage_after_the_fourth_update(target):
    """As a GPU's memory may, with no error correction."""
    layers, steps = [], []
    torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: layers.append(module.base_layer) if hasattr(module, "lora_A") else None
    )

    def damage(*_):
        steps.append(None)
        if len(steps) == 4:
            flip_one_bit(layers[-1].weight.data if target == "codes" else layers[-1].dequant_cache.dense)

    register_optimizer_step_post_hook(damage)


@pytest.mark.parametrize("target", ["codes", pytest.param("cache", marks=pytest.mark.exhaustive)])
def test_later_damage_is_caught_before_anything_is_saved(gpus, flags, target):
    outcome = gpus.train(fault=functools.partial(damage_after_the_fourth_update, target), **flags)
    assert outcome.codes == [1] and "block 1, in the weights of the forward pass" in outcome.console
    assert [path.name for path in outcome.folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert not outcome.weights


@pytest.mark.exhaustive
def test_inference_checks_its_weights_too(gpus, base):
    flags = {"dataset": base["eval_dataset"], "cache_dir": base["cache_dir"], "dtype": "bfloat16"}
    fault = functools.partial(wrap_kernel, GATHER, flipped_bit)
    outcome = gpus.run("evaluate", 2, fault=fault, base_model=base["base_model"], **FSDP, **flags)
    assert set(outcome.codes) == {1} and "block 0, in the weights of the forward pass" in outcome.console
