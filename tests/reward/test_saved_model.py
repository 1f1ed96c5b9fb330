"""What a reward run saves, judged by the programs that load it."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

import qlora_dist
from qlora_dist import InputError
from qlora_dist.cli import run as run_command
from qlora_dist.config.commands import ExportSettings
from qlora_dist.export.gguf import run_export
from tests import tiny
from tests.export.adapters import peft_adapter
from tests.export.test_checks import edit_json
from tests.reward import plain
from tests.reward.conftest import train
from tests.runtime import faults
from tests.sweeps import sweep
from tests.vision.models import save_seeing_model

pytestmark = pytest.mark.slow

ENDS_IN_EOS = tiny.CHAT_TEMPLATE.replace("<|im_end|>\n", "<|im_end|>")
# The base's family and config, and the run's flags.
VARIANTS = {
    "pad is eos, which ends the text": ("llama", {"pad_token_id": 2}, {"chat_template": ENDS_IN_EOS}),
    "pad is eos, as in SmolLM2": ("llama", {"pad_token_id": 2, "tie_word_embeddings": True}, {}),
    "a format string and a system prompt": (
        "qwen3",
        {"head_dim": 16},
        {"prompt_template": "Q: {prompt}\nA: {chosen}", "system_prompt": "Judge."},
    ),
    "a new token": ("llama", {"vocab_size": 259}, {"train_tokens": "Add"}),
    "a trained embedding, and DoRA": (
        "mistral",
        {},
        {"lora_modules_to_save": "embed_tokens", "use_dora": True},
    ),
    "soft caps": ("gemma2", {"head_dim": 16, "pad_token_id": 0}, {}),
    "experts": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, {}),
    "gpt2": ("gpt2", {}, {}),
}


def our_rewards(dataset, **model):
    return [
        it
        for row in qlora_dist.generate(dataset=dataset, **model)
        for it in (row.reward, row.rejected_reward)
    ]


def assert_evaluation_is_of(rewards, result):
    chosen, rejected = torch.tensor(rewards).view(-1, 2).T
    loss = F.softplus(rejected - chosen).mean() + 0.01 * (chosen + rejected).square().mean()
    assert result["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert result["eval_metrics"] == pytest.approx(
        {
            "accuracy": (chosen > rejected).float().mean().item(),
            "margin": (chosen - rejected).mean().item(),
            "mean_reward": sum(rewards) / len(rewards),
            "min_reward": min(rewards),
            "max_reward": max(rewards),
        },
        abs=1e-4,
    )


def test_plain_peft_gives_the_scores_alone_and_padded(flags, trained):
    chats, ours = (
        plain.chats_of(flags["eval_dataset"]),
        our_rewards(flags["eval_dataset"], adapter=trained.folder),
    )
    assert_evaluation_is_of(ours, trained.result)
    assert max(ours) - min(ours) > 0.05
    for base in (None, flags["base_model"]):
        loaded = plain.load(trained.folder, "nf4", base=base)
        assert plain.score_alone(*loaded, chats) == pytest.approx(ours, abs=1e-4)
        assert plain.score_padded(*loaded, chats) == pytest.approx(ours, abs=1e-4)


def test_the_merged_model_scores_in_plain_transformers_and_in_evaluate(flags, trained, tmp_path):
    chats = plain.chats_of(flags["eval_dataset"])
    assert qlora_dist.merge(trained.folder, tmp_path / "exact", dtype="float32").difference < 1e-5
    model, tokenizer = plain.load(tmp_path / "exact")
    assert model.config.pad_token_id == tokenizer.pad_token_id == 0
    rewards = plain.score_padded(model, tokenizer, chats)
    assert_evaluation_is_of(rewards, trained.result)
    assert plain.score_alone(*plain.load(trained.folder / "merged"), chats) == pytest.approx(
        rewards, abs=0.02
    )
    assert_evaluation_is_of(
        rewards, vars(qlora_dist.evaluate(None, flags["eval_dataset"], base_model=tmp_path / "exact"))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", VARIANTS)
def test_other_models_and_framings_score_alike_everywhere(flags, tmp_path, name):
    family, config, own = VARIANTS[name]
    base_model = tiny.save_tiny_model(tmp_path / "base", family, **config)
    changed = {"base_model": base_model, "quantization": "none", "max_steps": 3, **own}
    run = qlora_dist.finetune(objective="reward", output_dir=tmp_path / "run", **flags | changed)
    qlora_dist.merge(run.output_dir, tmp_path / "merged", dtype="float32")
    chats, ours = (
        plain.chats_of(flags["eval_dataset"]),
        our_rewards(flags["eval_dataset"], adapter=run.output_dir),
    )
    assert_evaluation_is_of(ours, vars(run))
    for folder in (tmp_path / "run", tmp_path / "merged"):
        loaded = plain.load(folder)
        assert plain.score_alone(*loaded, chats) == pytest.approx(ours, abs=1e-4)
        assert plain.score_padded(*loaded, chats) == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize("family", sweep(["gemma3", "qwen3_5"], usual=[]))
def test_a_base_with_a_vision_tower_scores_text_in_its_own_class(flags, tmp_path, family):
    save_seeing_model(tmp_path / "base", family)
    changed = {"base_model": tmp_path / "base", "quantization": "none", "max_steps": 3}
    run = qlora_dist.finetune(objective="reward", output_dir=tmp_path / "run", **flags | changed)
    qlora_dist.merge(run.output_dir, tmp_path / "merged", dtype="float32")
    for folder in (tmp_path / "run", tmp_path / "merged"):
        assert_evaluation_is_of(
            plain.score_padded(*plain.load(folder), plain.chats_of(flags["eval_dataset"])), vars(run)
        )


@pytest.mark.parametrize("strategy", sweep(["fsdp", "zero3"], usual=[]))
def test_a_full_fine_tune_is_a_whole_classifier_that_trains_further(flags, tmp_path, strategy):
    whole = flags | {"lora_r": 0, "learning_rate": 1e-3}
    assert train(tmp_path / "run", 2, **whole, strategy=strategy, before=faults.stop_in_update(3)).codes == [
        75,
        75,
    ]
    run = train(tmp_path / "run", **whole).succeeded()
    rewards = plain.score_padded(*plain.load(run.folder), plain.chats_of(flags["eval_dataset"]))
    assert_evaluation_is_of(rewards, run.result)
    further = flags | {"base_model": run.folder, "quantization": "none", "max_steps": 1}
    again = qlora_dist.finetune(
        objective="reward", output_dir=tmp_path / "again", eval_on_start=True, **further
    )
    assert again.base_eval_loss == pytest.approx(run.result["eval_loss"], abs=1e-4)


def test_the_report_the_card_and_the_best_weights(flags, trained):
    page, card = ((trained.folder / it).read_text() for it in ("report.html", "README.md"))
    shown = [float(it) for it in re.findall(r"(?:Chosen|Rejected): reward (\S+)", page)]
    rewards = plain.score_alone(*plain.load(trained.folder, "nf4"), plain.chats_of(flags["eval_dataset"]))
    assert len(shown) == 4 and all(min(abs(it - other) for other in rewards) < 1e-3 for it in shown)
    assert "held-out accuracy" in page and "Accuracy: in" in trained.console.splitlines()[-1]
    assert "pipeline_tag: text-classification" in card and "| pairs | 23 |" in card
    margins = trained.column("eval_margin")
    assert trained.result["best_step"] == (4, 6)[margins.index(max(margins))]


def test_what_needs_a_language_model_refuses_a_reward_model(flags, base, trained, tmp_path, capsys):
    adapter, merged = str(trained.folder), str(trained.folder / "merged")
    for argv in (
        ["serve", "--adapter", adapter, "--port", "0"],
        ["chat", "--base_model", merged],
        ["generate", "--adapter", adapter, "--prompt", "Hello"],
        ["evaluate", "--adapter", adapter, "--objective", "sft", "--dataset", base["dataset"]],
    ):
        assert run_command(argv) == 2 and "is a reward model" in capsys.readouterr().err, argv
    for start in ({"init_adapter": adapter}, {"base_model": merged}):
        with pytest.raises(InputError, match="is a reward model"):
            qlora_dist.finetune(output_dir=tmp_path, **base | start)
    with pytest.raises(InputError, match="has no score head"):
        qlora_dist.evaluate(None, flags["dataset"], base_model=flags["base_model"], objective="reward")


def test_export_refuses_a_reward_model(trained, tmp_path):
    with pytest.raises(InputError, match="is a reward model"):
        run_export(ExportSettings(adapter=str(trained.folder), output_dir=str(tmp_path / "gguf")), None)


@pytest.mark.parametrize(
    ("family", "message"),
    [("granite", "no sequence-classification class for granite"), ("bert", "no decoder")],
)
def test_a_family_that_cannot_be_a_reward_model_is_refused_without_its_weights(
    flags, tmp_path, family, message
):
    base_model = tiny.save_tiny_model(tmp_path / "base", family)
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        qlora_dist.finetune(
            objective="reward", output_dir=tmp_path / "run", **flags | {"base_model": base_model}
        )


def test_a_classifier_of_several_labels_is_no_reward_model(flags, trained, tmp_path):
    shutil.copytree(trained.folder / "merged", tmp_path / "two")
    edit_json(tmp_path / "two" / "config.json", id2label={"0": "no", "1": "yes"})
    with pytest.raises(InputError, match="2 labels"):
        qlora_dist.generate(base_model=tmp_path / "two", dataset=flags["dataset"])


@pytest.mark.exhaustive
def test_a_language_models_adapter_loses_its_lm_head(flags, tmp_path):
    peft_adapter(tmp_path / "first", flags["base_model"], modules_to_save=["lm_head"])
    own = flags | {"init_adapter": tmp_path / "first", "lora_r": None}
    assert train(tmp_path / "run", **own, before=faults.stop_in_update(3)).codes == [75]
    run = train(tmp_path / "run", **own).succeeded()
    assert "lm_head" not in json.dumps([*run.weights]) + (run.folder / "adapter_config.json").read_text()
    rewards = plain.score_alone(*plain.load(run.folder, "nf4"), plain.chats_of(flags["eval_dataset"]))
    assert_evaluation_is_of(rewards, run.result)
