"""Fixtures that the tests on a GPU use too."""

import functools

import pytest

from tests import tiny
from tests.vision.models import save_seeing_model
from tests.vision.reference import HELD_OUT, ROWS, write_images


@pytest.fixture(scope="session")
def image_index(tmp_path_factory):
    """A folder with images, train.jsonl and eval.jsonl."""
    folder = tmp_path_factory.mktemp("album")
    write_images(folder)
    tiny.write_jsonl(folder / "train.jsonl", ROWS)
    tiny.write_jsonl(folder / "eval.jsonl", HELD_OUT)
    return folder


@pytest.fixture(scope="session")
def seeing(image_index, tmp_path_factory):
    """Gives the flags of a small run of a family."""

    @functools.cache
    def flags(name):
        folder = tmp_path_factory.mktemp(name)
        return {
            "base_model": save_seeing_model(folder / "model", name),
            "dataset": image_index / "train.jsonl",
            "eval_dataset": image_index / "eval.jsonl",
            "cache_dir": folder / "cache",
            "dtype": "float32",
            "global_batch_size": 5,
            "max_steps": 3,
            "warmup_steps": 0,
            "learning_rate": 1e-3,
            "weight_decay": 0,
            "lora_r": 4,
            "report_prompts": 0,
            # The reference has no adapters on fused experts.
            **({"lora_targets": "q_proj"} if name.endswith("moe") else {}),
        }

    return flags
