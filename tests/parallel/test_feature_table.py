"""The table of strategies against features in docs/strategies.md, cell by cell."""

import re
from pathlib import Path

import pytest
import torch

from tests.families import save_family
from tests.ranks import train

pytestmark = pytest.mark.slow

FULL = {"lora_r": 0, "learning_rate": 1e-3, "weight_decay": 0.0}
FLAGS = {
    "LoRA and rsLoRA on a 4-bit base": {"use_rslora": True},
    "an int8 base": {"quantization": "int8"},
    "DoRA": {"use_dora": True},
    "modules trained whole": {"lora_modules_to_save": "input_layernorm"},
    "trained token rows": {"train_tokens": "<|im_end|>"},
    "LoRA on fused experts": {"base_model": "mixtral"},
    "packing and NEFTune": {
        "packing": True,
        "max_length": 128,
        "global_batch_size": 4,
        "neftune_noise_alpha": 5,
    },
    "float16": {"dtype": "float16"},
    "offload": {"offload": True},
    "bitsandbytes' 8-bit AdamW with LoRA": {"optim": "adamw_8bit", "lora_r": 64, "learning_rate": 1e-4},
    "torchao's 8-bit and 4-bit AdamW": {"optim": "adamw_torch_4bit"},
    "a full fine-tune": FULL,
    "bitsandbytes' 32-bit AdamW in a full fine-tune": {**FULL, "optim": "paged_adamw_32bit"},
    "int8 mixed-precision training": {**FULL, "quantized_training": "int8_mixed"},
    "BitNet training": {**FULL, "quantized_training": "bitnet"},
    "int8 weight training": {**FULL, "quantized_training": "int8_weights"},
}
ROWS = list(FLAGS)


def rows(*words):
    return [row for word in words for row in ROWS if word in row]


# Features that share a run, and how far its losses may be from one process's. In the last four, rounding to
# few bits turns a difference in the last one into a step of a weight or an activation.
BUNDLES = {
    "adapters": (rows("rsLoRA", "DoRA", "trained whole", "token rows", "NEFTune", "AdamW with LoRA"), 1e-4),
    "experts": (rows("int8 base", "experts", "offload", "torchao"), 1e-4),
    "float16": (rows("float16", "a full fine-tune"), 1e-2),
    "int8_mixed": (rows("mixed-precision"), 1e-2),
    "bitnet": (rows("BitNet"), 1e-2),
    "int8_weights": (rows("int8 weight"), 1e-2),
}


def read_table():
    text = (Path(__file__).parents[2] / "docs" / "strategies.md").read_text()
    header, _, *rows = (
        line.strip("| ").split(" | ")
        for line in re.search(r"\| feature .*?\n\n", text, re.S)[0].strip().splitlines()
    )
    return {
        strategy: {row[0]: row[column] for row in rows} for column, strategy in enumerate(header) if column
    }


TABLE = read_table()


def eager():
    """torchao would compile its optimizer's step for each shape."""
    torch.compiler.set_stance("force_eager")


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    mixtral = save_family(tmp_path_factory.mktemp("mixtral"), "mixtral")
    outcomes = {}

    def once(strategy, features):
        flags = {
            **base,
            "max_steps": 3,
            "warmup_steps": 0,
            "strategy": None if strategy == "single" else strategy,
        }
        for feature in features:
            flags |= FLAGS[feature]
        flags["base_model"] = mixtral if flags["base_model"] == "mixtral" else flags["base_model"]
        flags["before"] = eager
        if (key := (strategy, *features)) not in outcomes:
            ranks = {"single": 1, "hsdp": 4}.get(strategy, 2)
            outcomes[key] = train(tmp_path_factory.mktemp("run"), ranks, **flags)
        return outcomes[key]

    return once


def test_every_cell_is_covered():
    assert sorted(feature for features, _ in BUNDLES.values() for feature in features) == sorted(ROWS)
    assert all(
        list(column) == ROWS and set(column.values()) <= {"tested", "refused"} for column in TABLE.values()
    )


def cells(verdict):
    return [
        pytest.param(strategy, chosen, tolerance, id=f"{name}-{strategy}")
        for name, (features, tolerance) in BUNDLES.items()
        for strategy, column in TABLE.items()
        if (chosen := [feature for feature in features if column[feature] == verdict])
    ]


@pytest.mark.parametrize(("strategy", "features", "tolerance"), cells("tested"))
def test_a_tested_cell_gives_the_run_of_one_process(run, strategy, features, tolerance):
    outcome = run(strategy, features).succeeded()
    result = outcome.result
    assert result["strategy"] == ("fsdp" if strategy == "single" and "offload" in features else strategy)
    assert result["fast_path"] and result["skipped_updates"] < result["steps"]
    alone = run("single", [feature for feature in features if feature != "offload"]).succeeded()
    assert outcome.column("loss") == pytest.approx(alone.column("loss"), abs=tolerance, rel=0)
    assert result["eval_loss"] == pytest.approx(alone.result["eval_loss"], abs=tolerance, rel=0)
    assert outcome.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=tolerance * 10)


@pytest.mark.parametrize(("strategy", "features", "_"), cells("refused"))
def test_a_refused_cell_is_refused_at_the_start(run, strategy, features, _):
    for feature in features:
        outcome = run(strategy, [feature])
        assert set(outcome.codes) == {2} and "Fix: " in outcome.console and "Running" not in outcome.console
