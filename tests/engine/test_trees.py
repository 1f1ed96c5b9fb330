"""Examples that share prefixes as one tree, against plain transformers and peft on one example at a time."""

import copy
import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from qlora_dist.data.batch import collate_packed
from qlora_dist.data.cache import Example
from qlora_dist.engine import forward
from qlora_dist.kernels.registry import Kernel
from qlora_dist.models.patching import FusedLayerConfig, apply_kernels
from tests import reference as plain
from tests import tiny
from tests.families import FAMILIES, save_family
from tests.ranks import train
from tests.sweeps import sweep
from tests.trees import random_trees, scorer_of

KERNELS = frozenset(Kernel) - {Kernel.VARLEN_ATTENTION}


@functools.cache
def twins(family):
    model_type, shape = FAMILIES[family]
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **shape), attn_implementation="eager"
    )
    model = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)).eval()
    fast = copy.deepcopy(model)
    apply_kernels(fast.get_base_model(), FusedLayerConfig(torch.float32, KERNELS))
    return model, fast


def gradient(loss, model):
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    return torch.cat([it.flatten() for it in torch.autograd.grad(loss, trainable)])


@pytest.mark.parametrize("family", sweep(["llama", "mistral", "gemma2"], usual=["llama"]))
@settings(derandomize=True, max_examples=20, deadline=None)
@given(random_trees())
def test_a_random_tree_gives_each_examples_own_loss_and_gradient(family, examples):
    model, fast = twins(family)
    expected = []
    for example in examples:
        ids, labels = map(torch.from_numpy, example)
        log_probs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        expected.append(log_probs[labels[1:] != -100, 0])
    expected = torch.cat(expected)
    found = scorer_of(fast, KERNELS)(forward.MicroBatch(examples, loss_chunk_tokens=16, share_prefixes=True))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    found, expected = gradient(found.mean(), fast), gradient(expected.mean(), model)
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def test_a_supervised_prefix_goes_through_a_trained_head_once():
    model = copy.deepcopy(twins("llama")[0]).unload().requires_grad_(True)
    fast = copy.deepcopy(model)
    apply_kernels(fast, FusedLayerConfig(torch.float32, KERNELS))
    rows = np.array([[*range(3, 33), first, first] for first in (40, 41, 42)])
    examples = [Example(ids, ids) for ids in rows]
    assert len(collate_packed(examples, torch.device("cpu"), share=True).targets) == 29 + 3 * 2
    batch = forward.MicroBatch(
        examples, loss_chunk_tokens=16, share_prefixes=True, has_uniform_token_weights=True
    )
    found = gradient(-scorer_of(fast, KERNELS)(batch).mean(), fast)
    expected = gradient(model(input_ids=torch.tensor(rows), labels=torch.tensor(rows)).loss, model)
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def record_rows(folder):
    """For each packed row of the run's own examples: their tokens, the row's, and its deepest path."""
    collate_packed = forward.collate_packed

    def recorded(examples, device, **options):
        row = collate_packed(examples, device, **options)
        lengths = [len(example.input_ids) for example in examples]
        if min(lengths) > 50:
            with Path(folder, f"rows-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
                print([sum(lengths), row.input_ids.numel(), max(map(len, row.segments.paths))], file=file)
        return row

    forward.collate_packed = recorded


@pytest.fixture(scope="module")
def prompted(base, tmp_path_factory):
    """Three instructions, of which two start alike, on a model whose window is shorter than each."""
    folder = tmp_path_factory.mktemp("prompted")
    careful = "You are a careful clerk who checks every figure twice, and "
    instructions = [
        careful + "never explains a thing. ",
        careful + "shows all of the work. ",
        "Be brief now. " * 6,
    ]
    rows = [{**row, "prompt": instructions[at % 3] + row["prompt"]} for at, row in enumerate(tiny.sums(24))]
    flags = {
        **base,
        "base_model": save_family(folder / "model", "gemma3"),
        "dataset": tiny.write_jsonl(folder / "train.jsonl", rows),
        "global_batch_size": 24,
        "per_device_batch_size": None,
        "max_steps": 3,
    }
    return flags, plain.train_plainly(flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "ranks"),
    sweep(
        [("auto", 1), ("ddp", 2), ("fsdp", 2), ("hsdp", 4), ("fsdp1", 2), ("zero2", 2), ("zero3", 2)],
        usual=[("fsdp", 2)],
    ),
)
def test_real_ranks_share_each_prompt_and_equal_the_plain_loop(prompted, tmp_path, strategy, ranks):
    flags, reference = prompted
    lean = {"gradient_checkpointing": strategy == "fsdp" or None}
    before = functools.partial(record_rows, tmp_path)
    outcome = train(tmp_path / "run", ranks, **flags, **lean, strategy=strategy, before=before).succeeded()
    reference.check(outcome)
    assert outcome.result["strategy"] == ("single" if ranks == 1 else strategy)
    expected = {
        name.replace(".default", ""): it
        for name, it in reference.model.named_parameters()
        if it.requires_grad
    }
    torch.testing.assert_close(outcome.weights, expected, rtol=0, atol=1e-3)
    lines = [
        line for rank in range(ranks) for line in (tmp_path / f"rows-{rank}.jsonl").read_text().splitlines()
    ]
    tokens, computed, depths = zip(*map(json.loads, lines), strict=True)
    assert sum(computed) < 0.65 * sum(tokens) and max(depths) >= 2
