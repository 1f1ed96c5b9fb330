"""The reloaded export equals the trained model."""

import json

import pytest
import torch

from tests import ranks, reference, tiny
from tests.export.adapters import load_merged
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "config", "count", "flags"),
    sweep(
        [
            ("qwen3_moe", MIXTURE, 2, {"strategy": "fsdp", "lora_targets": "all-linear,gate"}),
            ("mixtral", {"num_local_experts": 4}, 2, {"strategy": "zero3"}),
            ("llama", {"tie_word_embeddings": True}, 1, {"quantization": "int8"}),
            ("llama", {"vocab_size": 259}, 1, {"train_tokens": ["<|tool|>", "<|im_end|>"]}),
        ],
        usual=[("qwen3_moe", MIXTURE, 2, {"strategy": "fsdp", "lora_targets": "all-linear,gate"})],
    ),
)
def test_a_merged_run_has_the_runs_eval_loss(family, config, count, flags, base, tmp_path):
    model = tiny.save_tiny_model(tmp_path / "base", family, **config)
    flags = {**base, **flags, "base_model": model, "max_steps": 3, "learning_rate": 2e-2}
    run = ranks.train(tmp_path / "run", count, **flags).succeeded()
    merged = tmp_path / "merged"
    console = (
        ranks.command("merge", adapter=run.folder, output_dir=merged, dtype="float32").succeeded().console
    )
    with torch.no_grad():
        loss = reference.mean_loss(load_merged(merged), reference.encode(merged, base["eval_dataset"]))
    assert loss.item() == pytest.approx(run.result["eval_loss"], abs=1e-5)
    assert "differ from those of base plus adapter by at most 0.000%" in console
    assert json.loads((merged / "merge.json").read_text())["adapter_effect"] > 0.01
    data = {"dataset": base["eval_dataset"], "cache_dir": base["cache_dir"]}
    evaluated = ranks.command("evaluate", adapter=run.folder, json=True, **data).succeeded()
    assert json.loads(evaluated.stdout)["eval_loss"] == pytest.approx(run.result["eval_loss"], abs=1e-5)
