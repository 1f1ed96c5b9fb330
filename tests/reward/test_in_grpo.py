"""Reward models as grpo's rewards: ours, and published ones of other kinds."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

import qlora_dist
from qlora_dist import InputError
from qlora_dist.cli import run as run_command
from tests import tiny
from tests.export.test_checks import edit_json
from tests.ranks import as_argv
from tests.reward import plain
from tests.reward.conftest import train
from tests.rl.conftest import assert_same_run, completions
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

OWN_CODE = """
from transformers import LlamaForSequenceClassification


class Judge(LlamaForSequenceClassification):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits + 100
        return output
"""


@pytest.fixture(scope="module")
def policy(base, tmp_path_factory):
    return base | {
        "dataset": tiny.write_jsonl(tmp_path_factory.mktemp("prompts") / "rows.jsonl", tiny.sums(8)),
        "num_generations": 4,
        "max_completion_length": 8,
        "global_batch_size": 3,
        "per_device_batch_size": None,
        "max_steps": 3,
    }


def save_encoder(folder, **config):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "add", *"0123456789,.+="]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    own = BertConfig(vocab_size=len(tokens), num_labels=1, initializer_range=0.3, **shape, **config)
    BertForSequenceClassification(own).save_pretrained(folder)
    return folder


def exchanges(folder):
    """Each sampled completion, with the user's text."""
    lines = completions(folder)
    return [(it["prompt"].split("\n")[1].removesuffix("<|im_end|>"), it["completion"]) for it in lines]


def rewards_of(folder, name):
    return [it["rewards"][name] for it in completions(folder)]


@pytest.mark.exhaustive
def test_sft_reward_and_grpo_run_in_a_chain(base, flags, policy, tmp_path):
    first, judge, last = (tmp_path / it for it in ("sft", "judge", "grpo"))
    train(first, command="sft", **base, system_prompt="Add.").succeeded()
    url = f"file://{tmp_path}/store/judge"
    (tmp_path / "store").mkdir()
    train(judge, **flags | {"lora_r": None}, init_adapter=first, remote_dir=url).succeeded()
    cache = faults.assign("huggingface_hub.constants", "HF_HOME", str(tmp_path / "home"))
    run = train(
        last, command="grpo", **policy | {"lora_r": None}, init_adapter=first, reward_funcs=url, before=cache
    ).succeeded()
    asked = [
        (it["prompt"].split("\n")[3].removesuffix("<|im_end|>"), it["completion"]) for it in completions(last)
    ]
    chats = [plain.chat(*it) for it in asked]
    model, tokenizer = plain.load(judge, "nf4")
    assert tokenizer.apply_chat_template(chats[0], tokenize=False).startswith("<|im_start|>system\nAdd.")
    assert rewards_of(last, "judge") == pytest.approx(plain.score_alone(model, tokenizer, chats), abs=1e-4)
    assert len(run.column("rewards/judge/mean")) == 3 and min(run.column("grad_norm")) > 0.01


@pytest.mark.parametrize(("first", "second"), sweep([("fsdp", "zero3")], usual=[]))
def test_the_rewards_are_the_same_on_any_layout(policy, trained, tmp_path, first, second):
    models = [trained.folder, trained.folder / "merged", save_encoder(tmp_path / "encoder")]
    own = policy | {"command": "grpo", "reward_funcs": list(map(str, models))}
    whole = train(tmp_path / "whole", **own).succeeded()
    assert train(tmp_path / "run", 2, **own, strategy=first, before=faults.stop_in_update(2)).codes == [
        75,
        75,
    ]
    assert_same_run(train(tmp_path / "run", 2, **own, strategy=second), whole)
    assert "has ended already" in train(tmp_path / "run", **own).succeeded().console
    measured = qlora_dist.evaluate(whole.folder, policy["eval_dataset"])
    assert measured.eval_metrics["reward"] == pytest.approx(whole.result["eval_metrics"]["reward"], abs=1e-5)


@pytest.mark.exhaustive
def test_published_models_read_by_their_own_tokenizers_and_code(policy, trained, tmp_path):
    encoder, other, coded = save_encoder(tmp_path / "encoder"), tmp_path / "other", tmp_path / "coded"
    for folder in (other, coded):
        shutil.copytree(trained.folder / "merged", folder)
        for name in ("qlora_dist.json", "merge.json"):
            (folder / name).unlink()
    (other / "chat_template.jinja").write_text("{% for it in messages %}[{{ it.content }}]{% endfor %}")
    (coded / "judge.py").write_text(OWN_CODE)
    edit_json(
        coded / "config.json",
        architectures=["Judge"],
        auto_map={"AutoModelForSequenceClassification": "judge.Judge"},
    )
    own = policy | {
        "max_steps": 1,
        "eval_dataset": None,
        "reward_funcs": list(map(str, (encoder, other, coded))),
    }
    modules = {"HF_MODULES_CACHE": tmp_path / "modules"}
    run = train(tmp_path / "run", command="grpo", **own, trust_remote_code=True, env=modules).succeeded()

    pairs = exchanges(run.folder)
    chats = [plain.chat(*it) for it in pairs]
    assert rewards_of(run.folder, "other") == pytest.approx(
        plain.score_alone(*plain.load(other), chats), abs=1e-4
    )
    expected = [100 + it for it in plain.score_alone(*plain.load(trained.folder / "merged"), chats)]
    assert rewards_of(run.folder, "coded") == pytest.approx(expected, abs=1e-4)
    model, tokenizer = plain.load(encoder)
    expected = [model(**tokenizer(*it, return_tensors="pt")).logits.item() for it in pairs]
    assert rewards_of(run.folder, "encoder") == pytest.approx(expected, abs=1e-4) and len(set(expected)) > 1


def test_what_is_no_safe_reward_model_is_refused(policy, tmp_path):
    pickled, headless = save_encoder(tmp_path / "pickled"), save_encoder(tmp_path / "headless")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    tensors = load_file(headless / "model.safetensors")
    save_file({it: tensors[it] for it in tensors if "classifier" not in it}, headless / "model.safetensors")
    coded = save_encoder(tmp_path / "coded")
    edit_json(coded / "config.json", auto_map={"AutoModelForSequenceClassification": "judge.Judge"})
    for folder, message in (
        (coded, "own Python code"),
        (policy["base_model"], "is no reward model"),
        (pickled, "no safetensors weights"),
        (headless, "its rewards would be random"),
        (tmp_path / "absent", "neither a folder nor a model"),
    ):
        with pytest.raises(InputError, match=message):
            qlora_dist.finetune(
                objective="grpo", output_dir=tmp_path / "run", **policy, reward_funcs=str(folder)
            )


@pytest.mark.exhaustive
def test_a_text_beyond_the_reward_models_context_loses_its_start_with_a_warning(policy, tmp_path):
    short = save_encoder(tmp_path / "short", max_position_embeddings=8)
    run = train(tmp_path / "run", command="grpo", **policy | {"max_steps": 1}, reward_funcs=short).succeeded()
    assert run.console.count("reads at most 8 tokens") == 1


def test_the_plan_counts_each_reward_model_on_every_rank(policy, trained, capsys):
    def plan(**flags):
        asked = {"objective": "grpo", "max_length": 200, "gpus": 2, "gpu_memory": "16GiB", "json": True}
        assert run_command(["plan", *as_argv(base_model=policy["base_model"], **asked, **flags)]) == 0
        return json.loads(capsys.readouterr().out)["per_rank_bytes"]

    merged = trained.folder / "merged"
    without, beside = plan(reward_funcs="chrf"), plan(reward_funcs=merged)
    assert without["reward_models"] == 0 and beside["total"] - without["total"] == beside["reward_models"]
    assert beside["reward_models"] > Path(merged, "model.safetensors").stat().st_size / 2
