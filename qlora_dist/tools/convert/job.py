"""A conversion in progress, and the steps that the keys of several trainers share."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qlora_dist.config.foreign_keys import (
    AXOLOTL,
    LAYOUT_IS_CHOSEN_HERE,
    LLAMA_FACTORY,
    LLAMA_FACTORY_V1,
    TRL,
    find_key_rule,
)
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES
from qlora_dist.data.read.files import file_format, read_rows
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.errors import InputError

REWRITE_DATA = "Rewrite the data in one of the shapes of docs/data.md."

# A key that the file leaves out has this value there, which is not what our default gives.
TRAINER_DEFAULTS: dict[str, dict[str, object]] = {
    AXOLOTL: {
        "num_epochs": 1,
        "lr_scheduler": "cosine",
        "micro_batch_size": 1,
        "sequence_len": 512,
        "excess_length_strategy": "drop",
        "val_set_size": 0,
        "bf16": "auto",
    },
    LLAMA_FACTORY: {
        "finetuning_type": "lora",
        "lora_rank": 8,
        "learning_rate": 5e-5,
        "warmup_steps": 0,
        "per_device_train_batch_size": 8,
        "cutoff_len": 2048,
        "val_size": 0,
        "bf16": False,
    },
    LLAMA_FACTORY_V1: {
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.01,
        "micro_batch_size": 1,
        "cutoff_len": 2048,
        "bf16": True,
    },
    TRL: {
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "lora_target_modules": ["q_proj", "v_proj"],
        "warmup_steps": 0,
        "per_device_train_batch_size": 8,
        "max_length": 1024,
        "bf16": True,
    },
}

# The template here that writes a conversation without tools as theirs does.
SAME_TEMPLATES = {
    AXOLOTL: {
        "aya": "cohere",
        "chatml": "chatml",
        "cohere": "cohere",
        "gemma": "gemma",
        "gemma3": "gemma3",
        "llama3": "llama3",
        "mistral_v1": "mistral",
        "qwen2_vl": "qwen2_5_vl",
        "qwen_25": "qwen2_5",
    },
    LLAMA_FACTORY: {"chatml": "chatml", "llama3": "llama3", "qwen": "qwen2_5", "qwen3_nothink": "chatml"},
}
# Any other template is taken for the model's own if the model's name has the template's, or one of these.
_TEMPLATE_FAMILIES = {
    "deepseek3": "deepseekv3",
    "gemma4_unified": "gemma4",
    "llama3_2_vision": "llama32",
    "mllama": "llama32",
    "phi_35": "phi35",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3",
}
# For a model of another family, the family's own template is shipped under the same name.
_SHIPPED_FAMILY_TEMPLATES = ("qwen3",)


class ConfigConversion:
    """Another trainer's config on its way to ours. Each key leaves `remaining` once, as a flag or as a comment."""

    def __init__(self, path: Path, trainer: str, given: Mapping[str, object]) -> None:
        self.path = path
        self.trainer = trainer
        self.given = {key: value for key, value in given.items() if value is not None}
        self.remaining: dict[str, Any] = TRAINER_DEFAULTS[trainer] | self.given
        self.flags: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.needless: dict[str, list[str]] = defaultdict(list)
        self.needless["they are empty"] = [key for key in given if key not in self.remaining]
        self.cautions: list[str] = []
        self.unsupported: list[str] = []

    def pop_key(self, key: str, default: object = None) -> Any:
        return self.remaining.pop(key, default)

    def set_flag(self, flag: str, value: object, *keys: str) -> None:
        """Set one of our flags, and note the `keys` that its value comes from."""
        if self.flags.setdefault(flag, value) != value:
            self.refuse(" and ".join(keys), f"Another key already makes {flag} {self.flags[flag]}. Keep one.")
        named = [key for key in keys if key in self.given]
        if named != [flag]:
            self.origins[flag] = f"from {', '.join(named)}" if named else f"{self.trainer}'s default"

    def drop_keys(self, *keys: str, why: str) -> None:
        """Leave out keys that don't change what is trained."""
        for key in keys:
            self.pop_key(key)
        self.needless[why] += [key for key in keys if key in self.given]

    def refuse(self, what: str, why: str | None = None) -> None:
        """List something as unsupported."""
        self.unsupported.append(f"{what}: {why or 'Nothing here does that.'}")

    def lift_block(self, block: Mapping[str, object]) -> None:
        """Put the keys of a nested block beside the others."""
        keys = {str(key): value for key, value in block.items() if value is not None}
        self.remaining |= keys
        self.given |= keys

    def caution(self, text: str) -> None:
        """Note, once, how the run may differ from theirs."""
        if text not in self.cautions:
            self.cautions.append(text)


def flag_for_key(key: str) -> str | None:
    return CANONICAL_FLAG_NAMES.get(key) or find_key_rule(key).flag


def convert_objective(job: ConfigConversion, key: str, name: str) -> None:
    """Set the objective from `name`, which is an objective or one of dpo's losses."""
    if name in ("ipo", "orpo", "simpo"):
        job.set_flag("loss_type", name, key)
        name = "dpo"
    if name not in ("sft", "dpo", "kto", "reward"):
        job.refuse(f"{key} {name}", "There are sft, dpo with its losses, kto, reward, grpo and distill.")
    elif name != "sft":
        job.set_flag("objective", name, key)
    if name == "reward":
        _convert_reward_keys(job)
    for share in ("pref_ftx", "rpo_alpha"):
        if weight := job.pop_key(share):
            job.set_flag("loss_type", [job.flags.pop("loss_type", "sigmoid"), "sft"], share)
            job.set_flag("loss_weights", [1, weight], share)


def _convert_reward_keys(job: ConfigConversion) -> None:
    """Take the keys that ask for a classifier with one label, which `reward` always trains."""
    for key, value in (("num_labels", 1), ("lora_task_type", "SEQ_CLS"), ("peft_task_type", "SEQ_CLS")):
        if job.remaining.get(key) == value:
            job.drop_keys(key, why="it is so already")
    if job.remaining.get("lora_modules_to_save") in ("score", ["score"]):
        job.drop_keys("lora_modules_to_save", why="the score head is always trained whole")


def convert_chat_template(job: ConfigConversion, key: str, model: str) -> None:
    """Translate the name of a chat template that is built into the other trainer."""
    if (name := job.pop_key(key)) is None:
        return
    family = _TEMPLATE_FAMILIES.get(name, name).removesuffix("_nothink")
    may_differ = (
        f"stands for {job.trainer}'s {name}, and may differ in its default system prompt or its spaces."
        " `qlora-dist inspect` shows the text."
    )
    if same := SAME_TEMPLATES[job.trainer].get(name):
        job.set_flag("chat_template", same, key)
    elif _alphanumeric_only(family) in _alphanumeric_only(model):
        job.caution(f"The model's own chat template {may_differ}")
    elif name in _SHIPPED_FAMILY_TEMPLATES:
        job.set_flag("chat_template", name, key)
        job.caution(f"The template that {name}'s makers publish {may_differ}")
    else:
        job.refuse(
            f"{key} {name}", "Give that template's Jinja file as chat_template, or use the model's own."
        )


def _alphanumeric_only(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def convert_eval_fraction(job: ConfigConversion, key: str) -> None:
    """Set eval_fraction, also to 0: by default they hold nothing out, and we would take a source's test split."""
    size = job.pop_key(key, 0)
    if float(size) >= 1:
        job.refuse(f"{key} {size}", "Give a share of the rows, not a count.")
    elif "eval_dataset" not in job.flags:
        job.set_flag("eval_fraction", float(size), key)


def convert_rank_groups(
    job: ConfigConversion, micro_batch_key: str, group_keys: Sequence[str], count_keys: Sequence[str] = ()
) -> None:
    """Keep the update's size. There, ranks that share a micro-batch count as one; here every rank counts.

    The product of `group_keys` is the ranks in such a group, and that of `count_keys` the number of groups.
    """
    size = math.prod(int(job.remaining.get(key, 1)) for key in group_keys)
    job.drop_keys(*group_keys, why=LAYOUT_IS_CHOSEN_HERE)
    if size == 1 or "global_batch_size" in job.remaining:
        return
    batch_keys = ("gradient_accumulation_steps", micro_batch_key)
    if key := next((it for it in batch_keys if int(job.remaining.get(it, 1)) % size == 0), None):
        job.set_flag(flag_for_key(key) or key, int(job.pop_key(key)) // size, key, *group_keys)
    elif job.flags.get("objective") == "grpo":
        job.refuse(f"groups of {size} ranks", "Give --global_batch_size, which counts prompts and no ranks.")
    else:
        groups = math.prod(int(job.remaining.get(key, 1)) for key in count_keys)
        update = groups * math.prod(int(job.pop_key(key, 1)) for key in batch_keys)
        job.set_flag("global_batch_size", update, *batch_keys, *count_keys)
        job.caution(
            f"global_batch_size is their update on {groups * size} GPUs. If it ran on more, multiply it to match."
        )


def convert_prompt_format(job: ConfigConversion, column: str, *, is_chat: bool = False) -> None:
    """Translate how prompts for sampling are read. They take one column, and give a text no chat template."""
    job.set_flag("prompt_column", column, "dataset_prompt_column")
    rows = [read_first_row(it["path"]) for it in job.flags.get("dataset", ())]
    if is_chat:
        job.set_flag("prompt_template", "chat", "dataset_prompt_column", "system_prompt")
    elif any(isinstance(row.get(column), str) for row in rows):
        job.set_flag("prompt_template", "raw")
    elif not all(rows):
        job.caution(
            f"If the prompts are texts and not messages, add prompt_template: raw. {job.trainer} gives them no"
            " chat template."
        )


def convert_sampling_keys(job: ConfigConversion) -> None:
    """Translate the dropout and vLLM's context of an objective whose model samples while it trains."""
    has_adapter = job.remaining.get("adapter" if job.trainer == AXOLOTL else "use_peft")
    dropout = float(job.remaining.get("lora_dropout", 0))
    if has_adapter and dropout and not job.remaining.get("disable_dropout"):
        job.caution(
            f"There the adapter trains with a dropout of {dropout}. Here it is off, so that the model that trains"
            " is the one that sampled."
        )
    job.drop_keys("lora_dropout", "disable_dropout", why="dropout is always off where the model samples")
    # Of vLLM's keys, only its context changes the completions: it ends them.
    if job.trainer == AXOLOTL:
        key, mode, tokens = "vllm", "server", job.remaining.get("vllm", {}).get("max_model_len")
    else:
        key, mode = "vllm_max_model_length", "colocate"
        tokens = job.remaining.get(key)
    if tokens and job.remaining.get("use_vllm") and job.remaining.get("vllm_mode", mode) == mode:
        job.pop_key(key)
        job.set_flag("max_length", tokens, key)


def read_first_row(path: object) -> dict[str, object]:
    """The first row of data that is at hand; else an empty one."""
    return next(read_local_rows(Path(str(path))), {})


def read_local_rows(path: Path) -> Iterator[dict[str, object]]:
    """Yields the rows of a file that is at hand, or of the first training file in a folder; else none."""
    for file in [path] if path.is_file() else sorted(path.glob("**/train*.*"))[:1]:
        if file_format(file):
            with contextlib.suppress(InputError):
                rows = read_rows(file, ReadOptions(None, "document", lambda _: True))
                yield from (row.values for row in rows if isinstance(row.values, dict))
