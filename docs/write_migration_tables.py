"""Writes the tables at the end of docs/migrating.md from the mapping that `convert` uses."""

import json
from collections.abc import Iterable
from pathlib import Path

from qlora_dist.config.foreign_keys import FOREIGN_KEYS
from qlora_dist.tools.convert.job import SAME_TEMPLATES, TRAINER_DEFAULTS

_MARK = "<!-- `make docs` writes the rest of this page from qlora_dist/config/foreign_keys.py. -->\n"
# The keys that are read together, or whose values are translated.
_READ_TOGETHER = {
    "adapter use_peft finetuning_type load_in_4bit load_in_8bit quantization_bit bnb_config_kwargs": (
        "`quantization`, and `lora_r: 0` for a full fine-tune"
    ),
    "bf16 fp16 bfloat16 float16": "`dtype`",
    "rl stage reward_model pref_loss pref_ftx rpo_alpha": "`objective`, `loss_type` and `loss_weights`",
    "lora_target_linear lora_target_modules lora_target_parameters lora_target": "`lora_targets`",
    "train_on_inputs train_on_prompt assistant_only_loss completion_only_loss": "`completion_only`",
    "evals_per_epoch saves_per_epoch": "`eval_steps` and `save_steps`, as shares of the run",
    "cosine_min_lr_ratio": "the schedule `cosine_with_min_lr`",
    "fsdp_config": "`offload`",
    """
    context_parallel context_parallel_size sequence_parallel_degree cp_size tensor_parallel_size
    tensor_model_parallel_size pipeline_model_parallel_size
    """: "a smaller batch on each rank, or `global_batch_size`, for the same update. The plan chooses the layout",
    "unfrozen_parameters": "nothing, if it names the whole language model",
    "model_config": "nothing, if it only gives a full fine-tune the routers' loss, which is otherwise off",
    "peft_config quant_config dist_config": "the flags that their keys name",
    "batching_strategy": "`packing`, if it is dynamic",
    "use_wandb use_tensorboard wandb_project": "`report_to`",
    "datasets test_datasets dataset dataset_dir max_samples dataset_name dataset_config train_dataset": (
        "the sources of `dataset` and `eval_dataset`, each with its columns and its template"
    ),
    "media_dir": "each source's `image_folder`",
    "create_new_adapter ref_model ref_model_adapters": "nothing, if the run and its reference start alike",
    "default_system": "`system_prompt`, unless a source has a column of system prompts",
    "trl": "with `rl: grpo`, the flags that its keys name",
    "vllm vllm_max_model_length": "`max_length`, if vLLM is on and its context is given",
    "steps_per_generation generation_batch_size": "nothing or `global_batch_size`, if what is sampled is one update",
    "chat_template template": "`chat_template`, or the model's own",
}


def tables() -> str:
    read_together = {key for keys in _READ_TOGETHER for key in keys.split()}
    renamed: dict[str, list[str]] = {}
    for key, rule in FOREIGN_KEYS.items():
        if rule.flag and not (key in read_together or rule.needless or rule.advice):
            renamed.setdefault(rule.flag, []).append(key)
    sections = [
        _table(
            "Their defaults, which are written out",
            ("trainer", "where the file says nothing"),
            (
                (name, _code(f"{key}: {_value(it)}" for key, it in own.items()))
                for name, own in TRAINER_DEFAULTS.items()
            ),
        ),
        _table(
            "Keys that are translated",
            ("theirs", "ours"),
            [(_code(keys.split()), ours) for keys, ours in _READ_TOGETHER.items()]
            + [(_code(keys), f"`{flag}`") for flag, keys in renamed.items()],
        ),
        _table(
            "Templates that have an equivalent here",
            ("trainer", "theirs: ours"),
            (
                (name, _code(f"{key}: {it}" for key, it in own.items()))
                for name, own in SAME_TEMPLATES.items()
            ),
        ),
    ]
    return _MARK + "".join(sections)


def _table(title: str, heads: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [heads, ("---", "---"), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {left} | {right} |\n" for left, right in lines)


def _code(texts: Iterable[str]) -> str:
    return ", ".join(f"`{it}`" for it in texts)


def _value(value: object) -> str:
    return json.dumps(value).replace('"', "")


if __name__ == "__main__":
    page = Path(__file__).with_name("migrating.md")
    page.write_text(page.read_text().partition(_MARK)[0] + tables())
