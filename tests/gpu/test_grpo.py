"""GRPO on a GPU: the CPU's run, from CUDA graphs that never outlive their weights, with few syncs."""

import gc
import re
import sys
from collections import Counter

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from qlora_dist.engine.core import EngineCore
from tests import tiny
from tests.gpu.checks import assert_whole_fast_step, needs_deepspeed
from tests.gpu.emulator import T4

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DIFFERENCE = "sampling_logp_difference"
STEPS, TOKENS = 3, 10
REWARD = """
def high(completion_ids, **_):
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def flags(llama, tmp_path_factory):
    """The learning rate is so high that weights of one update ago would show."""
    folder = tmp_path_factory.mktemp("grpo")
    (folder / "reward.py").write_text(REWARD)
    return {
        "command": "grpo",
        "base_model": llama,
        "dataset": tiny.write_jsonl(folder / "train.jsonl", tiny.sums(6)),
        "cache_dir": folder / "cache",
        "reward_funcs": f"{folder}/reward.py:high",
        "dtype": "float32",
        "global_batch_size": 2,
        "num_generations": 3,
        "per_device_batch_size": 2,
        "max_completion_length": TOKENS,
        "temperature": 0.7,
        "beta": 0.05,
        "max_steps": STEPS,
        "warmup_steps": 0,
        "learning_rate": 1e-2,
        "lora_r": 4,
    }


@pytest.fixture(scope="module")
def on_cpu(gpus, flags):
    return gpus.train_on_cpu(**flags)


def say(text):
    print(f"\n{text}\n", end="", file=sys.stderr, flush=True)


def watch_rounds():
    """Says in which update each replayed graph was captured, and what a round of sampling leaves on the GPU."""
    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(None))
    graph = torch.cuda.CUDAGraph
    capture_end, replay, sampling, log_probs = (
        graph.capture_end,
        graph.replay,
        EngineCore.sampling,
        EngineCore.log_probs,
    )
    before = []

    def ending(self):
        capture_end(self)
        self.update = len(steps)

    def replaying(self):
        say(f"replay {self.update} {len(steps)}")
        replay(self)

    def opening(*args):
        gc.disable()  # A run can't count on the collector.
        before.append(torch.cuda.memory_allocated())
        return sampling(*args)

    def scoring(*args):
        if before:
            say(f"left {torch.cuda.memory_allocated() - before.pop()}")
        return log_probs(*args)

    graph.capture_end, graph.replay = ending, replaying
    EngineCore.sampling, EngineCore.log_probs = opening, scoring


def assert_fresh_graphs_and_nothing_left(outcome):
    assert_whole_fast_step(outcome)
    assert "CUDA graph" not in outcome.console
    replays = set(re.findall(r"^replay (\d+) (\d+)$", outcome.console, re.MULTILINE))
    assert replays == {(str(update), str(update)) for update in range(STEPS)}
    left = list(map(int, re.findall(r"^left (-?\d+)$", outcome.console, re.MULTILINE)))
    assert len(left) >= STEPS and max(left) <= 0, left


def assert_same_run(outcome, on_cpu):
    assert outcome.column("reward") == pytest.approx(on_cpu.column("reward")), "other completions"
    for name in ("loss", "grad_norm", "kl", "entropy"):
        assert outcome.column(name) == pytest.approx(on_cpu.column(name), rel=2e-3, abs=1e-5), name
    assert outcome.column("kl")[-1] > 1e-3, "the policy has hardly moved"
    assert_sampler_agrees(outcome, 1e-4)


def assert_sampler_agrees(outcome, nats):
    differences = outcome.column(DIFFERENCE)
    assert len(differences) == STEPS and max(differences) < nats, differences


def test_float32_gives_the_run_of_the_cpu(gpus, flags, on_cpu):
    outcome = gpus.train(fault=watch_rounds, **flags).succeeded()
    assert_fresh_graphs_and_nothing_left(outcome)
    assert_same_run(outcome, on_cpu)


@pytest.mark.exhaustive
def test_two_ranks_under_fsdp_give_the_run_of_the_cpu(gpus, flags, on_cpu):
    outcome = gpus.train(2, fault=watch_rounds, strategy="fsdp", **flags).succeeded()
    assert_fresh_graphs_and_nothing_left(outcome)
    assert_same_run(outcome, on_cpu)


@pytest.mark.exhaustive
def test_bfloat16_samples_what_it_trains_on_and_no_pass_waits_for_the_host(gpus, flags):
    changes = {
        "dtype": "bfloat16",
        "per_device_batch_size": 1,
        "top_p": 0.9,
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
    }
    outcome = gpus.train(fault=watch_rounds, **flags | changes).succeeded()
    assert_fresh_graphs_and_nothing_left(outcome)
    assert_sampler_agrees(outcome, 0.1)
    by_file = Counter()
    for place, count in outcome.events.syncs(2).items():
        by_file[place.rpartition("qlora_dist/")[2].partition(":")[0]] += count
    # After the prompts, and after eight tokens and the last one.
    assert by_file.pop("generation/sampling.py") == 3
    # The loss, and each of the reference's six micro-batches; the gradient's norm.
    places = ("engine/outputs.py", "engine/core.py", "distributed/strategy.py")
    assert [by_file.pop(it) for it in places] == [1, 6, 1]
    # The log-probabilities, once the update has ended.
    assert set(by_file) == {"training/grpo.py"}


def keep_first_replica():
    replica_for, kept = EngineCore._replica_for, []

    def stale(engine, decoding):
        if not decoding.stops:  # The start-up check's.
            return replica_for(engine, decoding)
        kept.append(replica_for(engine, decoding))
        return kept[0]

    EngineCore._replica_for = stale


@pytest.mark.exhaustive
def test_stale_weights_would_show_in_the_difference(gpus, flags):
    first, *later = gpus.train(fault=keep_first_replica, **flags).succeeded().column(DIFFERENCE)
    assert first < 1e-4 and min(later) > 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", pytest.param("zero3", marks=needs_deepspeed)])
def test_the_other_strategies_give_the_run_of_the_cpu(gpus, flags, on_cpu, strategy):
    assert_same_run(gpus.train(2, strategy=strategy, **flags).succeeded(), on_cpu)


@pytest.mark.exhaustive
def test_float16_on_a_t4_with_two_updates_on_each_batch(gpus, flags):
    outcome = gpus.train(gpu=T4, **flags | {"dtype": "float16", "num_iterations": 2}).succeeded()
    assert_whole_fast_step(outcome)
    assert_sampler_agrees(outcome, 0.02)
    assert outcome.column("clip_ratio/region_mean")[0] == 0 < outcome.column("clip_ratio/region_mean")[1]
