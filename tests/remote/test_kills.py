"""Kills at random moments, with the disk wiped and the layout changed after each."""

import random

import pytest

from benchmarks.random_kills import LAYOUTS, Campaign, tiny_objectives

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_grpo_keeps_its_completions(s3, tmp_path):
    flags = {**tiny_objectives(tmp_path)["grpo"], "max_steps": 10}
    campaign = Campaign(tmp_path, {"grpo": flags}, random.Random(0), s3)
    while (left := 3 - campaign.kills.total()) > 0:
        campaign.on_vanishing_disk("grpo", [("fsdp", 2), ("auto", 1)], left)
    assert campaign.kills["in an upload"]


@pytest.mark.exhaustive
def test_one_run_comes_through_twenty(s3, tmp_path):
    flags = {**tiny_objectives(tmp_path)["sft"], "max_steps": 60}
    campaign = Campaign(tmp_path, {"sft": flags}, random.Random(0), s3)
    campaign.on_vanishing_disk("sft", LAYOUTS, 20)
    print(f"{campaign.kills}; losses within {campaign.largest_difference:.1e}")
    assert campaign.kills.total() == 20 and campaign.kills["in an upload"] == 5
