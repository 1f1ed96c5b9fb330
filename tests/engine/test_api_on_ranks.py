"""A user's loop gives the same numbers on every layout, and its mistakes end in a message and no hang."""

import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import qlora_dist
from qlora_dist import InputError
from tests import reference as plain
from tests import tiny
from tests.engine.loops import (
    SHARED,
    adam_steps,
    check_sgd_step,
    make_examples,
    one_sgd_step,
    own_loss,
    run_script,
    start_script,
)
from tests.export.adapters import peft_adapter
from tests.ranks import Job, as_argv, free_port
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYOUTS = {
    **{name: {"strategy": name} for name in ("ddp", "fsdp", "fsdp1", "zero1", "zero2", "zero3")},
    "hsdp": {"strategy": "hsdp", "shard_group_size": 2},
    "fsdp-offload": {"strategy": "fsdp", "offload": True},
    "zero2-offload": {"strategy": "zero2", "offload": True},
    "zero3-offload": {"strategy": "zero3", "offload": True},
    **{f"{name}-ulysses": {"strategy": name, "sequence_parallel": 2} for name in ("ddp", "fsdp", "zero3")},
}


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, peft_adapter(folder, llama, quantization="nf4")


@pytest.fixture(scope="module")
def whole_bytes(llama):
    return qlora_dist.Engine(llama, dtype="float32")._core.base_weight_bytes


@pytest.mark.parametrize("layout", sweep(list(LAYOUTS), usual=["zero3", "fsdp-ulysses"]))
def test_the_gradient_of_a_callers_loss_is_plain_pefts(llama, adapter, whole_bytes, tmp_path, layout):
    flags = {"base_model": llama, "init_adapter": adapter[0], "per_device_batch_size": 1, **LAYOUTS[layout]}
    outcome, returned = run_script(one_sgd_step, 2, flags, tmp_path)
    check_sgd_step(adapter[1], returned, tmp_path)
    assert f"Running {flags['strategy']} on 2 rank(s)" in outcome.console
    assert ("sequence parallel over 2" in outcome.console) == ("ulysses" in layout)
    is_sharded = flags["strategy"] in ("fsdp", "hsdp", "fsdp1", "zero3")
    # FSDP1 holds the embedding in float32, which makes its one copy 1.65 times as large.
    assert (sum(own["base_weight_bytes"] for own in returned) < 1.7 * whole_bytes) == is_sharded


@pytest.mark.parametrize("layout", sweep(["fsdp", "fsdp1", "zero2", "zero3"], ["fsdp"]))
def test_so_is_that_of_a_full_fine_tune(llama, tmp_path, layout):
    _, returned = run_script(one_sgd_step, 2, {"base_model": llama, "lora_r": 0, **LAYOUTS[layout]}, tmp_path)
    check_sgd_step(plain.load_base(llama, quantization="none"), returned, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("first", "second"),
    [("fsdp", "zero3"), ("zero2", "fsdp1"), ("zero3", "ddp-ulysses")],
)
def test_a_state_goes_on_across_layouts_as_the_unbroken_loop(llama, tmp_path, first, second):
    flags = {"base_model": llama, "lora_r": 4}
    unbroken = adam_steps(flags, 6)
    _, [start, *_] = run_script(adam_steps, 3, flags | LAYOUTS[first], 2, None, tmp_path / "state")
    _, [middle, _] = run_script(
        adam_steps, 2, flags | LAYOUTS[second], 4, tmp_path / "state", tmp_path / "state"
    )
    assert start + middle + adam_steps(flags, 6, tmp_path / "state") == pytest.approx(unbroken, rel=1e-4)


def make_mistakes(flags, folder):
    """Each is caught. Then the engine must go on as if none had been made."""
    engine = qlora_dist.Engine(**flags, dtype="float32")
    examples, rank = make_examples(4), engine.rank
    engine.save_state(folder / "start")
    engine.forward_backward(examples)
    engine.optim_step(1e-2)
    engine.load_state(folder / "start")

    def nan_for_one(log_probs, example):
        return own_loss(log_probs, example) * (math.nan if example is examples[2] else 1)

    engine.forward_backward(examples)
    mistakes = [
        lambda: engine.forward_backward(examples[rank::2]),
        lambda: engine.forward_backward([{**examples[0], "advantage": rank}], own_loss),
        lambda: engine.forward_backward([{"input_ids": [1, 2], "weights": [0, math.nan if rank else 1]}]),
        lambda: engine.optim_step(1e-3 * (1 + rank)),
        lambda: engine.log_probs(examples) if rank else engine.save(folder),
        lambda: engine.forward_backward(examples, nan_for_one),
    ]
    messages = []
    for mistake in mistakes if engine.world_size > 1 else mistakes[-1:]:
        with pytest.raises(InputError) as refusal:
            mistake()
        messages.append(refusal.value.cause)
    figures = []
    for _ in range(2):
        engine.forward_backward([])
        figures += [engine.forward_backward(examples[:1], own_loss).loss, engine.optim_step(1e-2).grad_norm]
    samples = engine.sample([SHARED, SHARED[:5]], num_samples=2, max_new_tokens=5)
    engine.save(folder / "adapter")
    # Another command, on the ranks that the open engine holds.
    answer = qlora_dist.generate(folder / "adapter", "Add 1, 2.", max_new_tokens=3)[0].answer
    figures.append(engine.forward_backward(examples).loss)
    return messages, figures, [[it.token_ids for it in own] for own in samples], answer


@pytest.mark.parametrize("layout", sweep(["ddp", "fsdp", "fsdp1", "zero2", "zero3"], ["fsdp"]))
def test_misuse_is_refused_on_all_ranks_and_the_loop_can_go_on(llama, tmp_path, layout):
    _, figures, *generated = make_mistakes({"base_model": llama}, tmp_path / "one")
    _, returned = run_script(make_mistakes, 2, {"base_model": llama, **LAYOUTS[layout]}, tmp_path / "two")
    assert returned[0] == returned[1]
    assert returned[0][0] == [
        *["Rank 1 gave forward_backward other arguments than rank 0."] * 2,
        "On rank 1: examples[0] has a weight that isn't finite.",
        "Rank 1 gave optim_step other arguments than rank 0.",
        "Rank 0 is at save, and rank 1 at log_probs.",
        "The loss of examples[2] is nan.",
    ]
    assert returned[0][1] == pytest.approx(figures, rel=1e-4)
    assert list(returned[0][2:]) == generated


def leave_alone(base_model, how):
    engine = qlora_dist.Engine(base_model, dtype="float32", strategy="fsdp")
    if engine.rank == 1 and how == "raises":
        raise ValueError("The reward server is down.")
    if engine.rank == 0:
        engine.forward_backward(make_examples(2))


@pytest.mark.parametrize(
    ("how", "words"),
    [("raises", "rank 1 on .*The reward server is down"), ("ends", "rank 1 at the end of its script")],
)
def test_a_rank_that_leaves_the_script_ends_the_job(llama, how, words):
    outcome, _ = start_script(leave_alone, 2, llama, how)
    assert outcome.codes[0] != 0
    assert re.search(f"(?s){words}", outcome.console), outcome.console


def run_example(name, *argv):
    sys.argv = [name, *map(str, argv)]
    runpy.run_path(str(EXAMPLES / name))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("command", "rows"), [("sft", tiny.sums(20)), ("dpo", tiny.pairs(20))])
def test_the_examples_give_the_commands_losses(llama, tmp_path, command, rows):
    name, dataset = f"engine_{command}.py", tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    assert len((EXAMPLES / name).read_text().splitlines()) < 60
    flags = {"base_model": llama, "dataset": dataset, "cache_dir": tmp_path / "cache", "num_epochs": 1}
    flags |= {"global_batch_size": 6, "warmup_steps": 0, "logging_steps": 1, "output_dir": tmp_path / "run"}
    shared = as_argv(learning_rate=3e-3, dtype="float32")
    expected = Job([command, *as_argv(**flags), *shared], folder=tmp_path / "run").wait().succeeded()

    argv = [llama, dataset, tmp_path / "adapter", "--batch_size", "6", *shared]
    if command == "sft":  # As a user starts it, with the script's own end.
        torchrun = ["torchrun", "--nproc_per_node", "2", "--master_port", str(free_port()), EXAMPLES / name]
        stdout = subprocess.run(
            [*torchrun, *argv], check=True, stdout=subprocess.PIPE, text=True, timeout=240
        ).stdout
    else:
        stdout = run_script(run_example, 1, name, *argv)[0].stdout
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert len(lines) == 4
    for field in ("loss", "grad_norm"):
        assert [line[field] for line in lines] == pytest.approx(expected.column(field), abs=1e-5)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
