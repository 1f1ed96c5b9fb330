"""A resumed run ends where the unbroken one does. An epoch has four updates, and a run six."""

import random
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from benchmarks.random_kills import Campaign
from tests import reference as plain
from tests.ranks import train
from tests.runtime import faults
from tests.runtime.outcomes import (
    assert_fails_with,
    assert_same_run,
    assert_stopped,
    checkpoints,
    flip_last_bit,
)
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

NOISE = {"lora_dropout": 0.1, "neftune_noise_alpha": 5}


@pytest.mark.parametrize(
    ("strategy", "ranks", "dtype"),
    sweep(
        [("auto", 1, "bfloat16"), ("fsdp", 2, "float32"), ("zero3", 2, "bfloat16")],
        usual=[("auto", 1, "bfloat16"), ("fsdp", 2, "float32")],
    ),
)
def test_the_same_layout_repeats_the_run_bit_for_bit(base, tmp_path, strategy, ranks, dtype):
    flags = {**base, **NOISE, "strategy": strategy, "dtype": dtype, "logging_steps": 3}
    unbroken = train(tmp_path / "unbroken", ranks, **flags).succeeded()
    folder = tmp_path / "broken"
    in_the_middle = faults.stop_in_update(3, micro_batch=1)
    assert_stopped(train(folder, ranks, **flags, before=in_the_middle), "SIGTERM", 2)
    train(folder, ranks, **flags, before=faults.kill_in_update(6))
    assert checkpoints(folder) == [2, 4]
    resumed = train(folder, ranks, **flags)
    assert "checkpoint-4, saved by" in resumed.console
    assert "layout has changed" not in resumed.console
    assert_same_run(resumed, unbroken)
    assert checkpoints(folder) == [4, 6]


@pytest.mark.parametrize(
    "extra", sweep([{}, {"lora_r": 0, "learning_rate": 1e-3}], usual=[{}]), ids=["lora", "full"]
)
def test_a_run_moves_from_layout_to_layout(base, tmp_path, extra):
    flags = {**base, **extra}
    for strategy, ranks, steps in [("fsdp", 2, 2), ("zero3", 2, 3), ("fsdp", 3, 5)]:
        outcome = train(tmp_path, ranks, **flags, strategy=strategy, before=faults.stop_in_update(steps + 1))
        assert_stopped(outcome, "SIGTERM", steps)
        assert (outcome.result["strategy"], outcome.result["world_size"]) == (strategy, ranks)
    stored = [load_file(path) for path in (tmp_path / "checkpoint-5").glob("*.safetensors")]
    if extra:
        sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in stored]
        assert max(sizes) < 0.34 * sum(sizes)
    else:
        assert all(".lora_" in name for tensors in stored for name in tensors)

    expected = plain.train_plainly(flags)
    expected.check(train(tmp_path, **{**flags, "per_device_batch_size": 3}).succeeded())
    if not extra:
        reloaded = PeftModel.from_pretrained(plain.load_base(base["base_model"]), tmp_path / "checkpoint-6")
        with torch.no_grad():
            loss = plain.mean_loss(reloaded, plain.encode(base["base_model"], base["eval_dataset"]))
        assert loss.item() == pytest.approx(expected.eval_loss, abs=1e-4)


@pytest.mark.exhaustive
def test_the_first_start_fixes_the_batch_and_a_new_layout_with_dropout_warns(base, tmp_path):
    flags = {**base, **NOISE, "global_batch_size": None, "gradient_accumulation_steps": 2}
    assert_stopped(train(tmp_path, 2, **flags, before=faults.stop_in_update(2)), "SIGTERM", 1)
    resumed = train(tmp_path, **{**flags, "dtype": "auto"}).succeeded()
    assert "The global batch size stays 8" in resumed.console
    assert "Warning: The layout has changed" in resumed.console
    assert resumed.result["dtype"] == "float32"


def test_three_kills_at_random_moments(base, tmp_path):
    campaign = Campaign(tmp_path, {"sft": {**base, **NOISE}}, random.Random(0))
    while campaign.kills.total() < 3:
        campaign.on_lasting_disk("sft", ("auto", 1), kills=3 - campaign.kills.total())
    assert campaign.kills["in a save"]


def test_nodes_with_private_disks_agree_on_the_newest_whole_checkpoint(base, tmp_path):
    flags = {**base, "strategy": "ddp", "save_steps": 1, "save_total_limit": 3}
    disks = [tmp_path / "first", tmp_path / "second"]

    def train_on_both(**options):
        return train(disks[0], 2, **{**flags, **options}, nodes=[["--output_dir", disk] for disk in disks])

    train_on_both(before=faults.kill_in_update(5))
    assert checkpoints(disks[0]) == checkpoints(disks[1]) == [2, 3, 4]
    # Step 4 is whole nowhere, and step 3 only on the second node.
    flip_last_bit(disks[0] / "checkpoint-4" / "optimizer.safetensors")
    shutil.rmtree(disks[1] / "checkpoint-4")
    flip_last_bit(disks[0] / "checkpoint-3" / "adapter_model.safetensors")
    resumed = train_on_both().succeeded()
    assert "Copying checkpoint-3 from the disk of rank 1" in resumed.console
    assert checkpoints(disks[0] / "damaged-1") == [3, 4]
    plain.train_plainly(flags).check(resumed)
    first, second = ((disk / "adapter_model.safetensors").read_bytes() for disk in disks)
    assert first == second

    refused = train_on_both(lora_r=0)
    assert_fails_with(refused, 2, "the nodes don't share", "Put --output_dir on shared storage")


@pytest.mark.exhaustive
def test_a_node_with_a_checkpoint_of_another_attempt_takes_the_first_nodes(base, tmp_path):
    disks = [tmp_path / "first", tmp_path / "second"]
    train(disks[0], **base, before=faults.stop_in_update(3))
    train(disks[1], **base, seed=1, before=faults.stop_in_update(3))
    resumed = train(disks[0], 2, **base, nodes=[["--output_dir", disk] for disk in disks]).succeeded()
    assert "it differs from the copy of rank 0" in resumed.console
    plain.train_plainly(base).check(resumed)
