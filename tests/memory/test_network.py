"""What the measured network changes in a plan at full size, and that it changes nothing in a run."""

import functools
import logging
import os
import re
import time
from unittest import mock

import pytest

from benchmarks.random_model import write_config
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import MeasuredSpeeds
from qlora_dist.memory.planner import USABLE_MEMORY_FRACTION, DataLengths, Hardware, MemoryPlanner
from qlora_dist.memory.step_plan import NetworkTuner
from tests import reference as plain
from tests.gpu.checks import needs_deepspeed
from tests.memory.test_estimate import GIB, sizes_of
from tests.ranks import train

INFINIBAND = MeasuredSpeeds(650e12, 300e9, 350e9)
ETHERNET = MeasuredSpeeds(650e12, 3e9, 350e9)


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """On two nodes of eight GPUs."""

    @functools.cache
    def sizes(shape):
        folder = tmp_path_factory.mktemp(shape)
        write_config(folder, shape)
        return sizes_of(folder, dtype="bfloat16", on_cpu=False)

    def tuned(shape, speeds, *, gib=40, mean=1000, earlier=None, **flags):
        settings = Settings.from_flat({"base_model": "unused", "dataset": "unused", **flags})
        lengths, hardware = DataLengths(2048, 2048, mean=mean), Hardware.of_gpus(16, gib * GIB, None)
        plan = NetworkTuner(MemoryPlanner(sizes(shape), settings, lengths, hardware), speeds).tune_plan(
            earlier
        )
        assert plan.fits and plan.estimate.total <= USABLE_MEMORY_FRACTION * gib * GIB
        return plan.setup, plan.choices

    return tuned


def test_auto_takes_hsdp_only_between_slowly_linked_nodes(tune):
    assert tune("llama3-70b", INFINIBAND)[0].strategy == "fsdp"
    setup, _ = tune("llama3-70b", ETHERNET)
    assert (setup.strategy, setup.shard_degree) == ("hsdp", 8)


def test_a_model_that_stays_gathered_is_indifferent_to_the_network(tune):
    assert tune("llama3-8b", ETHERNET) == tune("llama3-8b", INFINIBAND)


def test_a_named_strategy_stays_and_gets_longer_micro_batches_and_advice(tune, caplog):
    flags = {"strategy": "fsdp", "global_batch_size": 256}
    _, usual = tune("llama3-70b", INFINIBAND, **flags)
    assert usual.prefetched_blocks == 1 and not caplog.text
    setup, slow = tune("llama3-70b", ETHERNET, **flags)
    assert setup.strategy == "fsdp" and slow.micro_batch_tokens >= 4 * usual.micro_batch_tokens
    assert slow.checkpointed_blocks > usual.checkpointed_blocks
    assert "--strategy hsdp is the same run" in caplog.text


def test_blocks_are_fetched_further_ahead_where_gathering_takes_long(tune):
    assert tune("llama3-70b", INFINIBAND, gib=24, strategy="fsdp")[1].prefetched_blocks == 2


def test_a_resumed_run_keeps_its_layout_whatever_is_measured_now(tune):
    for before, now in ((ETHERNET, INFINIBAND), (INFINIBAND, ETHERNET)):
        setup, choices = tune("llama3-70b", before, global_batch_size=256)
        earlier = setup.strategy, choices.micro_batch_tokens
        again, chosen = tune("llama3-70b", now, global_batch_size=256, earlier=earlier)
        assert again == setup and chosen.micro_batch_tokens == choices.micro_batch_tokens


def test_examples_too_short_for_a_gpu_get_a_batch_that_fills_it(tune, caplog):
    caplog.set_level(logging.INFO, "qlora_dist")
    tune("llama3-8b", INFINIBAND, mean=200)
    advised = re.search(r"launch kernels. With --global_batch_size (\d+), .* another run", caplog.text)
    assert advised and int(advised[1]) > 16
    caplog.clear()
    tune("llama3-8b", INFINIBAND, mean=200, global_batch_size=256)
    assert not caplog.text


def on_two_slowly_linked_nodes():
    """The network is really measured, and then the plan is given other figures."""
    from qlora_dist.engine import plan

    os.environ |= {"LOCAL_RANK": str(int(os.environ["RANK"]) % 2), "LOCAL_WORLD_SIZE": "2"}
    measure = plan.measure_speeds
    plan.measure_speeds = lambda *given: MeasuredSpeeds(measure(*given).matrix, 1e3, 1e5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "running"), [("auto", "hsdp"), pytest.param("zero3", "zero3", marks=needs_deepspeed)]
)
def test_on_real_ranks_it_is_the_same_run(base, tmp_path, asked, running):
    flags = {**base, "max_steps": 3, "gradient_checkpointing": True}
    outcome = train(tmp_path, 4, before=on_two_slowly_linked_nodes, strategy=asked, **flags).succeeded()
    assert re.search(r"all gather at [\d.]+ GB/s; within a node, at [\d.]+ GB/s", outcome.console)
    assert outcome.result["strategy"] == running and "2 blocks fetched ahead" in outcome.console
    plain.train_plainly(flags).check(outcome)


def slow_down_the_second_rank(place):
    """By sleeping before each block's forward pass, or in its backward pass."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward

    def slow_forward(block, hidden, *args, **options):
        output = forward(block, hidden, *args, **options)
        if place == "forward":
            time.sleep(0.1)
        elif hidden.requires_grad:
            inner = hidden * 0
            inner.register_hook(lambda _: time.sleep(0.2))
            output = output + inner
        return output

    if os.environ["RANK"] == "1":
        mock.patch.object(LlamaDecoderLayer, "forward", slow_forward).start()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "place"),
    [("ddp", "forward"), ("fsdp", "backward"), pytest.param("zero3", "forward", marks=needs_deepspeed)],
)
def test_the_log_says_how_long_the_ranks_wait_for_a_slow_one(base, tmp_path, strategy, place):
    flags = {**base, "max_steps": 3, "eval_dataset": None, "gradient_checkpointing": strategy != "ddp"}
    before = functools.partial(slow_down_the_second_rank, place)
    outcome = train(tmp_path, 2, before=before, strategy=strategy, **flags).succeeded()
    shares = re.search(r"step 3/3, .* MFU (\d+)%, (\d+)% waiting", outcome.console)
    # One of the two waits nearly all the time.
    assert shares and 20 <= int(shares[2]) <= 75, outcome.console
