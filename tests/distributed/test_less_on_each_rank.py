"""Scales that are sharded, an embedding and a head that are never whole, and the plan's last resorts."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest

from tests import reference as plain
from tests import tiny
from tests.distributed.test_sequence import assert_same_run
from tests.families import save_family
from tests.gpu.checks import needs_deepspeed
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def record_largest_tensor(folder):
    """The most elements that any operation of an update gives, collectives' buffers included."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from qlora_dist.training.trainer import Trainer

    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            results = operation(*args, **kwargs or {})
            sizes = [it.untyped_storage().nbytes() for it in tree_leaves(results) if type(it) is torch.Tensor]
            Watch.largest = max([Watch.largest, *sizes])
            return results

    def update(trainer, plainly=Trainer.train_step):
        with Watch():
            figures = plainly(trainer)
        Path(folder, f"largest-{os.environ['RANK']}").write_text(str(Watch.largest))
        return figures

    Trainer.train_step = update
    mock.patch("qlora_dist.distributed.strategy.SLICE_ELEMENTS", 2**16).start()


@pytest.mark.parametrize(
    ("strategy", "is_tied"),
    sweep([("fsdp", False), pytest.param("zero3", True, marks=needs_deepspeed)], usual=[("fsdp", False)]),
)
def test_no_rank_ever_holds_the_whole_head_or_all_scales(base, tmp_path, strategy, is_tied):
    model = tiny.save_tiny_model(tmp_path / "model", vocab_size=20_011, tie_word_embeddings=is_tied)
    flags = {**base, "base_model": model, "max_steps": 4, "gradient_checkpointing": True}
    before = functools.partial(record_largest_tensor, tmp_path)
    outcome = train(tmp_path / "run", 3, before=before, strategy=strategy, **flags).succeeded()
    plain.train_plainly(flags).check(outcome)
    head_bytes = 20_011 * tiny.SHAPE["hidden_size"] * 2
    assert all(int((tmp_path / f"largest-{rank}").read_text()) < 0.34 * head_bytes for rank in range(3))
    whole = (
        train(tmp_path / "alone", **flags | {"max_steps": 1})
        .succeeded()
        .result["ranks"][0]["base_weight_bytes"]
    )
    # Unsharded, the scales alone would add 2,304 bytes.
    assert whole <= sum(rank["base_weight_bytes"] for rank in outcome.result["ranks"]) < whole + 500


def with_room_for(tile_tokens, sp_size):
    """The rank's memory becomes just what the smallest plan with these takes."""
    import dataclasses

    from qlora_dist.memory import planner

    fastest_plan = planner.MemoryPlanner.fastest_plan

    def with_less_memory(self):
        setup = dataclasses.replace(self.requested_setup, tile_tokens=tile_tokens, sequence_parallel=sp_size)
        smallest = planner.fit_to_memory(self.sizes, setup, self.workload(sp_size), True, 0)
        memory = int(smallest.estimate.total / planner.USABLE_MEMORY_FRACTION) + 1
        return fastest_plan(
            dataclasses.replace(self, hardware=dataclasses.replace(self.hardware, memory=memory))
        )

    planner._TILE_TOKENS = (tile_tokens or 4096,)
    planner.MemoryPlanner.fastest_plan = with_less_memory


@pytest.fixture(scope="module")
def long(base, tmp_path_factory):
    rows = [{"input_ids": [3 + (7 * place + row) % 250 for place in range(501 - row)]} for row in range(3)]
    path = tiny.write_jsonl(tmp_path_factory.mktemp("long") / "rows.jsonl", rows)
    return {**base, "dataset": path, "eval_dataset": path, "global_batch_size": 2, "max_steps": 3}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "ranks", "tile_tokens", "chosen"),
    [
        ("llama", 2, None, "split among 2 ranks (--sequence_parallel)"),
        ("llama", 2, 24, "in tiles of 24 tokens"),
        ("gemma2", 1, 24, "in tiles of 24 tokens"),
        pytest.param("gpt_oss", 1, 24, "in tiles of 24 tokens", marks=pytest.mark.exhaustive),
    ],
)
def test_short_of_memory_the_plan_says_what_it_takes_up_and_the_run_is_the_same(
    long, tmp_path, family, ranks, tile_tokens, chosen
):
    flags = {**long, "base_model": save_family(tmp_path / "model", family, intermediate_size=512)}
    before = functools.partial(with_room_for, tile_tokens, ranks)
    outcome = train(tmp_path / "lean", ranks, before=before, **flags).succeeded()
    assert chosen in outcome.console and "won't fit" not in outcome.console
    assert_same_run(outcome, train(tmp_path / "roomy", **flags).succeeded())
