import json

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.ranks import Job, as_argv, train

# Another wording, and another token that ends an answer.
OTHER_TEMPLATE = (
    "{% for message in messages %}<|im_start|>The {{ message.role }} says: {{ message.content }}<|endoftext|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>The assistant says: {% endif %}"
)


def distill(folder, ranks=1, *, before=None, env=None, **flags):
    argv = ["distill", *as_argv(output_dir=folder, **flags)]
    return Job(argv, ranks, before=before, env=env, folder=folder).wait()


def completions(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]


def assert_same_run(outcome, expected):
    outcome.succeeded()
    assert completions(outcome.folder) == completions(expected.folder)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert outcome.column(name) == pytest.approx(expected.column(name), rel=1e-4, abs=1e-5), name
    assert outcome.result["teacher_metrics"] == expected.result["teacher_metrics"]
    assert min(expected.column("grad_norm")) > 0.01


@pytest.fixture(scope="session")
def teachers(base, tmp_path_factory):
    """`larger` has another family, width, padding and template. `adapter` is a run on the student's own base."""
    larger = tiny.save_tiny_model(
        tmp_path_factory.mktemp("larger"), "qwen2", seed=1, hidden_size=96, vocab_size=264, eos_token_id=0
    )
    tokenizer = AutoTokenizer.from_pretrained(base["base_model"])
    tokenizer.chat_template, tokenizer.eos_token = OTHER_TEMPLATE, "<|endoftext|>"
    tokenizer.save_pretrained(larger)
    own = {
        "lora_r": 6,
        "lora_targets": ["q_proj", "v_proj", "up_proj"],
        "learning_rate": 3e-2,
        "max_steps": 12,
    }
    adapter = train(tmp_path_factory.mktemp("teacher"), **base | own).succeeded().folder
    return {"larger": larger, "adapter": str(adapter)}


@pytest.fixture(scope="session")
def flags(base):
    return base | {"max_steps": 4, "max_completion_length": 12}
