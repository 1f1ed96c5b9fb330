"""The table of strategies against features in docs/strategies.md, cell by cell."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torchao.prototype import quantized_training
from torchao.quantization import quantize_

from tests import reference as plain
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


@dataclass(frozen=True)
class Bundle:
    """Features that share a run, and how far that may be from its reference."""

    features: list[str]
    loss: float = 1e-4
    grad_norm: float = 1e-4
    """As a share of the norm."""
    libraries_can: bool = True
    """Whether transformers, peft and torchao alone can make the run. If not, our plain path is the reference."""


BUNDLES = {
    # NEFTune's noise is our own, and transformers quantises no fused experts.
    "adapters": Bundle(
        rows("rsLoRA", "DoRA", "trained whole", "token rows", "NEFTune", "AdamW with LoRA"),
        libraries_can=False,
    ),
    "experts": Bundle(rows("int8 base", "experts", "offload", "torchao"), libraries_can=False),
    # float16 keeps 11 bits, and its reference is in float32.
    "float16_lora": Bundle(rows("float16", "rsLoRA"), loss=1e-3, grad_norm=2e-3),
    # Adam's first step moves each weight by its gradient's sign, which rounding decides for the smallest.
    "float16_full": Bundle(rows("float16", "a full fine-tune"), loss=1e-2, grad_norm=1e-2),
    # A weight's gradient is rounded to 8 bits by a scale that depends on the micro-batch.
    "int8_mixed": Bundle(rows("mixed-precision"), loss=1e-2, grad_norm=5e-3),
    # In the last two, a difference in the last bit can move an activation or a weight by a whole step.
    "bitnet": Bundle(rows("BitNet"), loss=2e-3, grad_norm=2e-3),
    # Its weights are rounded at random, from our own seeds.
    "int8_weights": Bundle(rows("int8 weight"), loss=2e-3, grad_norm=2e-3, libraries_can=False),
}
TORCHAO_MODES = {
    # Without the swap, torchao leaves the products of a transformers model in float32.
    "int8_mixed": quantized_training.Int8MixedPrecisionTrainingConfig(module_swap=True),
    "bitnet": quantized_training.bitnet_training(),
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
def flags_of(base, tmp_path_factory):
    mixtral = save_family(tmp_path_factory.mktemp("mixtral"), "mixtral")

    def combine(features):
        flags = {**base, "max_steps": 3, "warmup_steps": 0}
        for feature in features:
            flags |= FLAGS[feature]
        return flags | ({"base_model": mixtral} if flags["base_model"] == "mixtral" else {})

    return combine


@pytest.fixture
def run(flags_of, tmp_path_factory):
    def under(strategy, features):
        ranks = {"single": 1, "hsdp": 4}.get(strategy, 2)
        flags = {**flags_of(features), "strategy": None if strategy == "single" else strategy}
        return train(tmp_path_factory.mktemp("run"), ranks, before=eager, **flags)

    return under


def by_the_libraries(flags):
    """Always in float32, so that float16's loss scale has no part in the reference."""
    flags = {**flags, "dtype": "float32"}
    model = None
    if mode := flags.get("quantized_training"):
        model = plain.load_base(flags["base_model"], quantization="none")
        quantize_(model.model.layers, TORCHAO_MODES[mode])
    with torch.compiler.set_stance("force_eager"):
        return plain.train_plainly(flags, model=model, use_rslora=flags.get("use_rslora", False))


@pytest.fixture(scope="module")
def reference(flags_of, tmp_path_factory):
    """A run that shares no fast code with the one under test, and that takes its examples one at a time."""

    @functools.cache
    def once(libraries_can, *features):
        if libraries_can:
            return by_the_libraries(flags_of(features))
        flags = {**flags_of(features), "fast_path": False, "per_device_batch_size": 1}
        outcome = train(tmp_path_factory.mktemp("plain"), before=eager, **flags).succeeded()
        assert not outcome.result["fast_path"]
        losses, norms = outcome.column("loss"), outcome.column("grad_norm")
        return plain.Reference(None, losses, norms, outcome.result["eval_loss"], outcome.result["tokens"])

    return lambda bundle, features: once(bundle.libraries_can, *(f for f in features if f != "offload"))


def test_every_cell_is_covered():
    assert {feature for bundle in BUNDLES.values() for feature in bundle.features} == set(ROWS)
    assert all(
        list(column) == ROWS and set(column.values()) <= {"tested", "refused"} for column in TABLE.values()
    )


# The other columns are left to `make test-all`. test_same_run.py has each strategy in every run.
USUAL = ("adapters-fsdp", "adapters-zero3", "float16_full-fsdp", "float16_lora-zero3")


def cells(verdict):
    return [
        pytest.param(
            strategy,
            chosen,
            bundle,
            id=f"{name}-{strategy}",
            marks=() if f"{name}-{strategy}" in USUAL else pytest.mark.exhaustive,
        )
        for name, bundle in BUNDLES.items()
        for strategy, column in TABLE.items()
        if (chosen := [feature for feature in bundle.features if column[feature] == verdict])
    ]


@pytest.mark.parametrize(("strategy", "features", "bundle"), cells("tested"))
def test_a_tested_cell_gives_the_plain_run(run, reference, strategy, features, bundle):
    outcome = run(strategy, features).succeeded()
    result = outcome.result
    assert result["strategy"] == ("fsdp" if strategy == "single" and "offload" in features else strategy)
    assert result["fast_path"] and not result["skipped_updates"]
    expected = reference(bundle, features)
    assert result["tokens"] == expected.tokens
    assert outcome.column("loss") == pytest.approx(expected.losses, abs=bundle.loss, rel=0)
    assert result["eval_loss"] == pytest.approx(expected.eval_loss, abs=bundle.loss, rel=0)
    assert outcome.column("grad_norm") == pytest.approx(expected.grad_norms, rel=bundle.grad_norm)


@pytest.mark.parametrize(("strategy", "features", "_"), cells("refused"))
def test_a_refused_cell_is_refused_at_the_start(run, strategy, features, _):
    for feature in features:
        outcome = run(strategy, [feature])
        assert set(outcome.codes) == {2} and "Fix: " in outcome.console and "Running" not in outcome.console
