"""The start-up check on the real model, on inputs at its edges. tests/gpu/ has its injected faults."""

import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaModel

from qlora_dist.distributed.fsdp import FSDP1Strategy
from qlora_dist.engine.checks.real_model import choose_dry_run_tokens
from qlora_dist.engine.checks.reference import HostReferenceModel
from qlora_dist.engine.core import EngineCore
from tests import tiny
from tests.families import save_family
from tests.ranks import train


@pytest.fixture
def flags(base):
    return base | {"max_steps": 1, "warmup_steps": 0, "eval_dataset": None}


def assert_all_compared(outcome, blocks):
    assert f"{blocks}, the head against plain transformers; the summed" in outcome.succeeded().console
    assert "fails its check" not in outcome.console and "be compared" not in outcome.console, outcome.console


def test_rows_differ_though_all_examples_end_alike():
    store = [SimpleNamespace(input_ids=np.array([100 + number, *range(40)])) for number in range(6)]
    first, second = (choose_dry_run_tokens(store, replica, 16) for replica in range(2))
    assert torch.equal(first[0, :8], first[1, :8])
    assert len({tuple(row[8:].tolist()) for row in (*first, *second)}) == 6


@pytest.mark.slow
def test_conv1d_layers_with_a_short_context_and_one_row_of_two_tokens(flags, tmp_path):
    model = save_family(tmp_path / "base", "gpt2", n_positions=12)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}])
    outcome = train(
        tmp_path / "run", **flags | {"base_model": model, "dataset": rows, "global_batch_size": 1}
    )
    assert_all_compared(outcome, "block 0, block 1")


@pytest.mark.slow
def test_the_only_block_with_an_adapter_is_compared(flags, tmp_path):
    model = tiny.save_tiny_model(tmp_path / "base", num_hidden_layers=4)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], layers_to_transform=[1])
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(tmp_path / "first")
    flags |= {"base_model": model, "init_adapter": tmp_path / "first", "lora_r": None}
    assert_all_compared(train(tmp_path / "run", **flags), "block 0, block 1, block 3")


def spoil_the_references_gradient():
    run = HostReferenceModel.run

    def spoiled(*args):
        trace = run(*args)
        trace.input_gradients[1].fill_(torch.nan)
        return trace

    HostReferenceModel.run = spoiled


@pytest.mark.slow
def test_a_reference_that_is_not_finite_is_reported(flags, tmp_path):
    outcome = train(tmp_path, before=spoil_the_references_gradient, **flags).succeeded()
    assert "aren't finite: the backward pass of block 1." in outcome.console


def loop_twice():
    """As looped transformers do. LlamaModel runs a slice of its blocks."""
    forward = LlamaModel.forward

    def looped(*args, **options):
        with mock.patch.object(torch.nn.ModuleList, "__getitem__", lambda blocks, _: 2 * [*blocks]):
            return forward(*args, **options)

    LlamaModel.forward = looped


@pytest.mark.slow
def test_blocks_that_run_twice_raise_no_false_alarm(flags, tmp_path):
    outcome = train(tmp_path, before=loop_twice, **flags).succeeded()
    assert "they don't run once each" in outcome.console and "fails its check" not in outcome.console


def forget_to_free_the_root():
    """A pass before the restore then leaves the root's old weights gathered."""
    FSDP1Strategy.release = lambda _: None
    restore = EngineCore.restore

    def restore_after_a_pass(engine, *args):
        engine.verify_weights()
        restore(engine, *args)

    EngineCore.restore = restore_after_a_pass


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pass_that_misses_the_restored_weights_is_caught(base, tmp_path):
    flags = base | {"strategy": "fsdp1", "lora_r": 0, "max_steps": 3, "save_steps": 2}
    train(tmp_path / "whole", 2, **flags).succeeded()
    shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "again" / "checkpoint-2")
    resumed = train(tmp_path / "again", 2, before=forget_to_free_the_root, **flags)
    assert set(resumed.codes) == {1} and "not those that the optimizer holds" in resumed.console
