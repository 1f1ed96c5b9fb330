"""The order of gathers and arithmetic on real ranks: what is under way, and not yet waited for, as a block computes."""

import functools
import itertools
import json
import math
import os
from pathlib import Path

import pytest
import torch.distributed as dist

from tests import reference as plain
from tests import tiny
from tests.gpu.checks import needs_deepspeed
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

BLOCKS = 4
# The first has that name from torch 2.13 on. FSDP1 calls the last on a CPU.
GATHERS = ("all_gather_single", "_allgather_base", "allgather")


@pytest.fixture(scope="module")
def flags(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deeper")
    model = tiny.save_tiny_model(folder, num_hidden_layers=BLOCKS)
    # One micro-batch on each rank.
    return {**base, "base_model": model, "global_batch_size": 4, "max_steps": 3}


def record_events(folder, checkpointed, ahead):
    """Of the last update: the start of each gather or broadcast, the first wait for it, and the arithmetic."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    from qlora_dist.kernels import head
    from qlora_dist.memory import candidates, network
    from qlora_dist.training.trainer import Trainer

    events, pending = [], {}
    wait, forward = dist.Work.wait, LlamaDecoderLayer.forward
    tiles, step = head._vocabulary_tiles, Trainer.train_step

    def noting_start(kind, start):
        def started(*args, **options):
            work = start(*args, **options)
            pending[work] = len(events)
            events.append([kind, len(events)])
            return work

        return started

    def noting_wait(work, *args, **options):
        if work in pending:
            events.append(["wait", pending.pop(work)])
        return wait(work, *args, **options)

    def noting_block(block, *args, **options):
        number = block.self_attn.layer_idx
        events.append(["block", number])
        output = forward(block, *args, **options)
        if output.grad_fn:
            output.grad_fn.register_prehook(lambda _: events.append(["backward", number]))
        return output

    def noting_tiles(*args):
        for tile in tiles(*args):
            events.append(["slice", tile[1].start])
            yield tile

    def noting_step(trainer):
        events.clear()
        pending.clear()
        metrics = step(trainer)
        Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(events))
        return metrics

    for name in (*GATHERS, "broadcast"):
        if start := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, noting_start("gather" if name in GATHERS else name, start))
    dist.Work.wait, LlamaDecoderLayer.forward = noting_wait, noting_block
    head._vocabulary_tiles, Trainer.train_step = noting_tiles, noting_step
    network._PREFETCH_THRESHOLD = 0 if ahead == 2 else math.inf
    if not checkpointed:
        candidates._weight_cache_levels = lambda *_: [(False, "nothing")]  # Or the blocks stay gathered.


def events_of(folder, ranks, *, checkpointed, ahead=1, **flags):
    before = functools.partial(record_events, folder, checkpointed, ahead)
    outcome = train(folder / "run", ranks, before=before, gradient_checkpointing=checkpointed, **flags)
    plain.train_plainly({name: it for name, it in flags.items() if name != "strategy"}).check(
        outcome.succeeded()
    )
    assert ("2 blocks fetched ahead" in outcome.console) == (ahead == 2)
    return [
        [tuple(event) for event in json.loads((folder / f"{rank}.json").read_text())] for rank in range(ranks)
    ]


def assert_hidden(events, kind, steps):
    """Whatever is waited for between two steps began before the first, so it had all that step to arrive."""
    started = {number for name, number in events if name == kind}
    for this, following in itertools.pairwise(map(events.index, steps)):
        awaited = [it for name, it in events[this:following] if name == "wait" and it in started]
        assert awaited and max(awaited) < this, (events[this], events)


@pytest.mark.parametrize(
    ("strategy", "ranks", "checkpointed", "lora_r", "ahead"),
    sweep(
        [
            ("fsdp", 2, True, 4, 1),
            ("fsdp", 2, False, 0, 2),
            ("hsdp", 4, False, 4, 1),
            pytest.param("zero3", 2, True, 4, 1, marks=needs_deepspeed),
        ],
        usual=[("fsdp", 2, True, 4, 1)],
    ),
)
def test_the_next_block_arrives_while_this_one_computes(
    flags, tmp_path, strategy, ranks, checkpointed, lora_r, ahead
):
    flags = flags | {"strategy": strategy, "lora_r": lora_r}
    for events in events_of(tmp_path, ranks, checkpointed=checkpointed, ahead=ahead, **flags):
        assert events.count(("block", 0)) == 1 + checkpointed
        assert_hidden(events, "gather", [("block", number) for number in range(BLOCKS)])
        assert_hidden(events, "gather", [("backward", number) for number in reversed(range(BLOCKS))])
        slices = [event for event in events if event[0] == "slice"]
        # A frozen head comes in a slice from each rank of a group.
        assert len(slices) == (2 if lora_r else 0)
        assert_hidden(events, "broadcast", slices)


def test_fsdp1_asks_for_the_next_block_before_this_one_computes(flags, tmp_path):
    """On a CPU it then waits at once, so only the order of its requests shows."""
    for events in events_of(tmp_path, 2, checkpointed=True, **flags | {"strategy": "fsdp1", "lora_r": 0}):
        names = [name for name, _ in events[: events.index(("block", BLOCKS - 1))] if name != "wait"]
        # The root and two blocks come first, and the last block has nothing to ask for.
        assert names == ["gather"] * 3 + ["block", "gather"] * (BLOCKS - 2) + ["block"]
