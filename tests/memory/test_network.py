"""What the measured network changes in a plan at full size, and that it changes nothing in a run."""

import dataclasses
import functools
import json
import logging
import os
import re
import time
from unittest import mock

import pytest

from benchmarks.processes import write_examples
from benchmarks.random_model import write_config
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.speeds import Link, MeasuredSpeeds
from qlora_dist.memory.network import NetworkTuner
from qlora_dist.memory.planner import USABLE_MEMORY_FRACTION, DataLengths, Hardware, MemoryPlanner
from tests import reference as plain
from tests.gpu.checks import needs_deepspeed
from tests.launch.network import two_hosts
from tests.memory.test_estimate import GIB, sizes_of
from tests.ranks import train
from tests.sweeps import sweep

INFINIBAND = MeasuredSpeeds(650e12, {16: Link(300e9), 8: Link(350e9)})
ETHERNET = MeasuredSpeeds(650e12, {16: Link(3e9), 8: Link(350e9)})


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """On nodes of eight GPUs."""

    @functools.cache
    def sizes(shape):
        folder = tmp_path_factory.mktemp(shape)
        write_config(folder, shape)
        return sizes_of(folder, dtype="bfloat16", on_cpu=False)

    def tuned(shape, speeds, *, gib=40, mean=1000, earlier=None, gpus=16, **flags):
        settings = Settings.from_flat({"base_model": "unused", "dataset": "unused", **flags})
        lengths, hardware = DataLengths(2048, 2048, mean=mean), Hardware.of_gpus(gpus, gib * GIB, None)
        planner = MemoryPlanner(sizes(shape), settings, lengths, hardware)
        plan = NetworkTuner(planner, speeds, planner.fastest_plan().setup).tune_plan(earlier)
        assert plan.fits and plan.estimate.total <= USABLE_MEMORY_FRACTION * gib * GIB
        return plan.setup, plan.choices

    return tuned


def test_auto_takes_hsdp_only_between_slowly_linked_nodes(tune):
    assert tune("llama3-70b", INFINIBAND)[0].strategy == "fsdp"
    setup, _ = tune("llama3-70b", ETHERNET)
    assert (setup.strategy, setup.shard_degree) == ("hsdp", 8)


def test_the_same_link_is_fast_enough_for_slower_devices(tune):
    assert tune("llama3-70b", dataclasses.replace(ETHERNET, matrix=5e12))[0].strategy == "fsdp"


def test_latency_alone_can_make_a_link_slow(tune):
    distant = MeasuredSpeeds(650e12, {16: Link(300e9, latency=0.02), 8: Link(350e9)})
    assert tune("llama3-70b", distant)[0].strategy == "hsdp"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("shape", "gib", "between_pairs", "size"),
    [("llama3-70b", 40, 300e9, 16), ("llama3-70b", 40, 3e9, 8), ("llama3-405b", 40, 30e9, 16)],
)
def test_a_group_has_the_nodes_that_are_linked_well_or_that_the_model_needs(
    tune, shape, gib, between_pairs, size
):
    speeds = MeasuredSpeeds(650e12, {32: Link(3e9), 16: Link(between_pairs), 8: Link(350e9)})
    setup, _ = tune(shape, speeds, gib=gib, gpus=32)
    assert (setup.strategy, setup.shard_degree) == ("hsdp", size)


def test_a_run_that_splits_its_sequences_chooses_too_and_counts_the_exchanges(tune, caplog):
    caplog.set_level(logging.INFO, "qlora_dist")
    for bandwidth in (100e9, 1e9):
        speeds = dataclasses.replace(ETHERNET, exchanges={4: Link(bandwidth)})
        setup, _ = tune("llama3-70b", speeds, sequence_parallel=4, gradient_checkpointing=True)
        assert (setup.strategy, setup.shard_degree, setup.sequence_parallel) == ("hsdp", 8, 4)
    fast, slow = (
        [float(it) for it in found]
        for found in re.findall(r"takes ([\d.]+) s or more: .* ([\d.]+) s for sequence", caplog.text)
    )
    # 1,000 tokens, 80 blocks, three passes, and 144 heads of 128 in 16 bits.
    assert slow[1] == pytest.approx(1000 * 80 * 3 * 144 * 128 * 2 / 1e9, rel=0.01)
    assert slow[0] - fast[0] == pytest.approx(slow[1] - fast[1], rel=0.01)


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


@pytest.mark.exhaustive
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


def on_two_nodes(between, on_node=2):
    """The network is really measured, and then the plan is given this bandwidth between the nodes."""
    from qlora_dist.engine import plan

    os.environ |= {"LOCAL_RANK": str(int(os.environ["RANK"]) % on_node), "LOCAL_WORLD_SIZE": str(on_node)}
    measure = plan.measure_speeds

    def with_other_figures(*given):
        speeds = measure(*given)
        gathers = {size: Link(between if size > on_node else 100 * between) for size in speeds.gathers}
        return dataclasses.replace(speeds, gathers=gathers)

    plan.measure_speeds = with_other_figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "running"),
    sweep(
        [("auto", "hsdp"), pytest.param("zero3", "zero3", marks=needs_deepspeed)], usual=[("auto", "hsdp")]
    ),
)
def test_on_real_ranks_it_is_the_same_run(base, tmp_path, asked, running):
    flags = {**base, "max_steps": 3, "gradient_checkpointing": True}
    outcome = train(
        tmp_path, 4, before=functools.partial(on_two_nodes, 1e3), strategy=asked, **flags
    ).succeeded()
    measured = re.findall(r"[\d.]+ GB/s with a latency of [\d.]+ ms among (\d) ranks", outcome.console)
    assert measured == (["4", "2"] if asked == "auto" else ["4"])
    assert outcome.result["strategy"] == running and "2 blocks fetched ahead" in outcome.console
    plain.train_plainly(flags).check(outcome)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_throttled_link_between_two_hosts_is_measured_and_avoided(base, tmp_path):
    flags = {**base, "max_steps": 2, "gradient_checkpointing": True}
    with two_hosts(tmp_path) as network:
        network.throttle(megabits=40)
        outcome = train(tmp_path / "run", 4, before=network.placing(2), **flags).succeeded()
    found = re.search(
        r"all-gather moves ([\d.]+) GB/s [^,]* among 4 ranks, and [^,]* among 2", outcome.console
    )
    # Half of what is gathered must come from the other host. A busy machine can only make that slower.
    assert float(found[1]) * 1e9 / 2 <= 40e6 / 8
    assert outcome.result["strategy"] == "hsdp" and "each 2 rank(s) hold a copy" in outcome.console
    plain.train_plainly(flags).check(outcome)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_on_real_ranks_a_resume_on_a_faster_link_keeps_hsdp(base, tmp_path):
    """On nodes of one rank, each of which then holds the whole base."""
    flags = {**base, "max_steps": 4, "save_steps": 2, "gradient_checkpointing": True}
    train(tmp_path / "first", 2, before=functools.partial(on_two_nodes, 1e3, 1), **flags).succeeded()
    fast = functools.partial(on_two_nodes, 1e18, 1)
    assert train(tmp_path / "fresh", 2, before=fast, **flags).succeeded().result["strategy"] == "fsdp"
    resumed = train(
        tmp_path / "second", 2, before=fast, resume_from_checkpoint=tmp_path / "first/checkpoint-2", **flags
    ).succeeded()
    assert "saved by hsdp" in resumed.console and resumed.result["strategy"] == "hsdp"
    plain.train_plainly(flags).check(resumed)


def record_traffic(folder):
    """Of the last update: its all-to-alls and all-gathers, what the planner counts, and which ones the timer saw."""
    import torch.distributed as dist

    from qlora_dist.memory.network import count_exchanges, count_gathers
    from qlora_dist.training.trainer import Trainer

    seen, step = {"exchanges": [], "gathers": [], "timed": []}, Trainer.train_step
    name = "all_gather_single" if hasattr(dist.ProcessGroup, "all_gather_single") else "_allgather_base"
    exchange, gather = dist.all_to_all_single, getattr(dist.ProcessGroup, name)

    def noting_step(trainer):
        def noting_exchange(received, *args, **options):
            seen["exchanges"].append(received.nbytes)
            seen["timed"].append(len(trainer.engine.strategy.waits._marks) % 2 == 1)
            return exchange(received, *args, **options)

        def noting_gather(group, whole, *args, **options):
            seen["gathers"].append(whole.nbytes)
            return gather(group, whole, *args, **options)

        for values in seen.values():
            values.clear()
        with (
            mock.patch.object(dist, "all_to_all_single", noting_exchange),
            mock.patch.object(dist.ProcessGroup, name, noting_gather),
        ):
            metrics = step(trainer)
        given = (trainer.engine.plan.step.sizes, trainer.engine.plan.step.memory_plan, 2 * 32 / 2, 2)
        counted = {"exchanges": count_exchanges(*given), "gathers": count_gathers(*given)}
        (folder / f"{os.environ['RANK']}.json").write_text(json.dumps([seen, counted]))
        return metrics

    Trainer.train_step = noting_step


@pytest.mark.slow
def test_the_planner_counts_what_real_ranks_move_and_the_timer_sees_each_exchange(base, tmp_path):
    flags = {**base, "dataset": write_examples(tmp_path / "rows.jsonl", 4, 32), "eval_dataset": None}
    flags |= {"global_batch_size": 2, "per_device_batch_size": 1, "max_steps": 2, "lora_r": 0}
    flags |= {"sequence_parallel": 2, "gradient_checkpointing": True}
    outcome = train(tmp_path / "run", 2, before=functools.partial(record_traffic, tmp_path), **flags)
    assert re.search(r"An all-to-all moves [\d.]+ GB/s", outcome.succeeded().console)
    assert "s for sequence parallelism's exchanges" in outcome.console
    for rank in range(2):
        seen, counted = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [len(seen["exchanges"]), sum(seen["exchanges"])] == counted["exchanges"]
        assert all(seen["timed"])
        gradients = 2 * 4 * sum(tensor.numel() for tensor in outcome.weights.values())
        assert sum(seen["gathers"]) + gradients == pytest.approx(counted["gathers"][1], rel=0.01)


def slow_down_the_second_rank(place):
    """By sleeping before each block's forward pass, or in its backward pass, for longer than a busy core computes."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward

    def slow_forward(block, hidden, *args, **options):
        output = forward(block, hidden, *args, **options)
        if place == "forward":
            time.sleep(0.25)
        elif hidden.requires_grad:
            inner = hidden * 0
            inner.register_hook(lambda _: time.sleep(0.5))
            output = output + inner
        return output

    if os.environ["RANK"] == "1":
        mock.patch.object(LlamaDecoderLayer, "forward", slow_forward).start()


@pytest.mark.exhaustive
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
