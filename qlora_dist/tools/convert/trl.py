"""Translates the keys of TRL's command line. Axolotl runs TRL's GRPO trainer, and shares those keys."""

import importlib.util
from pathlib import Path

from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.foreign_distill import DISTILLATION_KEYS, translate_distillation
from qlora_dist.config.functions import FunctionSpec
from qlora_dist.config.grpo import GRPO_FLAGS, TRL_REWARDS, GRPOSettings
from qlora_dist.config.objective import LOSS_TYPES
from qlora_dist.tools.convert.job import (
    ConfigConversion,
    convert_eval_fraction,
    convert_objective,
    convert_prompt_format,
    convert_sampling_keys,
    read_first_row,
)

_TRL_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "grpo": 1e-6, "reward": 1e-4, "distill": 1e-6}
_GKD_KEYS = ("lmbda", "seq_kd", "max_new_tokens", "max_length")

_TRL_SIGNATURE_KEYS = {*GRPO_FLAGS, "reward_model_name_or_path", "use_vllm"} - {
    "temperature",
    "top_p",
    "tools",
}
NOT_READ_BY_GRPO = "their GRPO doesn't read it"


def convert_trl(job: ConfigConversion, objective: str | None) -> None:
    """Translate the keys of TRL's command line. Its file doesn't say which command it is for."""
    if job.remaining.get("loss_type") in ("nll", "chunked_nll"):
        job.drop_keys("loss_type", why="it is so already")
    sources = _convert_datasets(job)
    convert_eval_fraction(job, "test_split_size")
    row = read_first_row(sources[0]["path"]) if sources else {}
    objective = objective or _guess_objective(job, row)
    # GKD's config is derived from that of sft.
    is_gkd = objective == "distill" and not job.given.keys().isdisjoint(_GKD_KEYS)
    job.remaining.setdefault("learning_rate", _TRL_LEARNING_RATES["sft" if is_gkd else objective])
    if objective == "grpo":
        _convert_grpo(job)
    elif objective == "distill":
        _convert_distillation(job, is_gkd=is_gkd)
    else:
        _convert_with_answers(job, objective, row)
    if job.remaining.get("use_peft") and (tensors := job.pop_key("lora_target_parameters")):
        modules = job.pop_key("lora_target_modules")
        names = [modules] if isinstance(modules, str) else modules
        job.set_flag("lora_targets", names + tensors, "lora_target_modules", "lora_target_parameters")


def _convert_distillation(job: ConfigConversion, *, is_gkd: bool) -> None:
    """Translate the keys of `trl distillation`, or of the script of GKD."""
    given = {key: job.pop_key(key) for key in DISTILLATION_KEYS if key in job.remaining}
    translated = translate_distillation(given, is_gkd=is_gkd)
    origins = {"objective": "teacher_model_name_or_path", "teacher_model": "teacher_model_name_or_path"}
    origins |= {"max_completion_length": "max_new_tokens"} if is_gkd else {}
    for flag, value in translated.flags.items():
        job.set_flag(flag, value, origins.get(flag, flag))
    for text in translated.cautions.values():
        job.caution(text)
    for what, fix in translated.refusals.values():
        job.refuse(what, fix)
    if "teacher_model_name_or_path" not in given:
        job.refuse("a config without teacher_model_name_or_path", "Name the teacher that its script gave.")
    job.caution(
        "There the teacher reads the student's tokens. Here it gets each prompt in its own chat template."
    )
    if is_gkd:
        job.remaining.setdefault("disable_dropout", True)
        job.caution("GKD cuts the start of a row that is longer than max_length. Here that row is dropped.")
    else:
        job.drop_keys("max_length", why="their trainer doesn't read it")
        convert_prompt_format(job, "prompt")
        if "max_completion_length" not in given:
            job.caution(
                "It was taken for a config of `trl distillation`. If it is of GKD, add its lmbda, 0.5."
            )
    convert_sampling_keys(job)


def _convert_with_answers(job: ConfigConversion, objective: str, row: dict[str, object]) -> None:
    """Translate what is particular to the objectives that learn from the data's own answers."""
    convert_objective(job, "loss_type", objective)
    job.set_flag("overlong", "drop" if objective == "reward" else "truncate")
    if isinstance(row.get("prompt"), str) and isinstance(row.get("completion", row.get("chosen")), str):
        job.set_flag("prompt_template", "raw")
    if objective == "sft":
        _convert_loss_masking(job, set(row))
    elif job.remaining.get("disable_dropout", True):
        job.drop_keys("lora_dropout", why="TRL turns dropout off for preferences")


def _guess_objective(job: ConfigConversion, row: dict[str, object]) -> str:
    """Guess a TRL config's objective from its keys, and from the data's first row if that is at hand."""
    if job.given.keys() & {"teacher_model_name_or_path", "lmbda"}:
        return "distill"
    if _has_grpo_keys(job):
        job.caution("It was taken for a config of grpo. Those of rloo, which isn't here, look the same.")
        return "grpo"
    if _has_reward_keys(job, row):
        return "reward"
    if row.keys() >= {"completion", "label"}:
        return "kto"
    if (
        job.remaining.keys() & {"desirable_weight", "undesirable_weight"}
        or job.remaining.get("loss_type") == "kto"
    ):
        return "kto"
    if job.remaining.keys() & {"beta", "loss_type"}:
        return "dpo"
    if "rejected" in row:
        job.caution("It was taken for a config of dpo. For a reward model, add --objective reward.")
        return "dpo"
    if not row:
        job.caution("It was taken for a config of sft. If it isn't, convert it with --objective.")
    return "sft"


def _has_reward_keys(job: ConfigConversion, row: dict[str, object]) -> bool:
    """Whether a config of TRL, or its data's first row, has what only `trl reward` reads."""
    is_classifier = job.given.get("lora_task_type") == "SEQ_CLS"
    return is_classifier or "center_rewards_coefficient" in job.given or {"margin", "rejected"} <= row.keys()


def _convert_loss_masking(job: ConfigConversion, columns: set[str]) -> None:
    """Set completion_only. By default TRL learns a conversation whole, and of a prompt and a completion the latter."""
    keys = ("assistant_only_loss", "completion_only_loss")
    assistant_only, completion_only = map(job.pop_key, keys)
    if assistant_only or completion_only is not None:
        job.set_flag("completion_only", bool(assistant_only or completion_only), *keys)
        return
    if not columns:
        job.caution(
            "completion_only: false is what TRL does with messages and text. If the rows have prompt and"
            " completion, it learns only the completion: remove that line."
        )
    job.set_flag("completion_only", {"prompt", "completion"} <= columns, *keys)


def _convert_datasets(job: ConfigConversion) -> list[dict[str, str]]:
    """Translate TRL's data set keys, and return the sources of the training data."""
    keys = ("datasets", "dataset_name", "dataset_config", "dataset_train_split")
    mixture, path, name, split = map(job.pop_key, keys)
    sources = []
    for given in mixture or [{"path": path, "name": name, "split": split}] * bool(path):
        entry = {key: value for key, value in given.items() if value is not None}
        if isinstance(entry.get("data_files"), str) and entry.get("path") in ("json", "csv", "parquet"):
            entry["path"] = entry.pop("data_files")
        sources.append({key: entry.pop(key) for key in ("path", "name", "split") if key in entry})
        for key in entry:
            job.refuse(f"{key} of {given.get('path')}")
    if sources:
        job.set_flag("dataset", sources, *keys)
    test_split = job.pop_key("dataset_test_split", "test")
    if (
        job.remaining.get("eval_strategy") not in (None, "no", False)
        and "test_split_size" not in job.remaining
    ):
        job.set_flag(
            "eval_dataset",
            [it | {"split": test_split} for it in sources],
            "eval_strategy",
            "dataset_test_split",
        )
    return sources


def _has_grpo_keys(job: ConfigConversion) -> bool:
    """Whether a config of TRL has keys that its sft, dpo and kto don't take."""
    return not _TRL_SIGNATURE_KEYS.isdisjoint(job.given) or job.given.get("loss_type") in LOSS_TYPES["grpo"]


def _convert_grpo(job: ConfigConversion) -> None:
    """Translate the keys of `trl grpo`."""
    job.set_flag("objective", "grpo", "reward_funcs")
    job.drop_keys("max_length", why=NOT_READ_BY_GRPO)
    if "max_prompt_length" in job.remaining:
        job.caution(
            "max_prompt_length is of an older TRL, whose defaults of beta, loss_type and max_completion_length"
            " may differ. Those of TRL 1.20 are taken."
        )
    # These are of open-r1's script, which makes a conversation of each row's text.
    is_chat = not job.given.keys().isdisjoint(("dataset_prompt_column", "system_prompt"))
    convert_prompt_format(job, job.pop_key("dataset_prompt_column", "prompt"), is_chat=is_chat)
    convert_grpo_keys(job, "per_device_train_batch_size")


def has_kl_term(job: ConfigConversion) -> bool:
    return bool(float(job.remaining.get("beta", job.remaining.get("rl_beta", 0))))


def convert_grpo_keys(job: ConfigConversion, micro_batch_key: str) -> None:
    """Translate the keys of TRL's GRPO trainer."""
    _convert_rewards(job)
    _convert_generation_batch(job, int(job.remaining[micro_batch_key]))
    # They go on however long all of a prompt's rewards are equal.
    job.remaining.setdefault("no_signal_patience", 0)
    if not has_kl_term(job):
        job.drop_keys("use_bias_correction_kl", why="there is no KL term without beta")
    if "tools" not in job.remaining:
        job.drop_keys("max_tool_calling_iterations", why="there are no tools")
    convert_sampling_keys(job)
    keeps_best = job.remaining.get("load_best_model_at_end") or job.remaining.get("early_stopping_patience")
    if keeps_best and "metric_for_best_model" not in job.remaining:
        job.caution("The best model is chosen by its held-out reward here, and by its loss there.")


def _convert_rewards(job: ConfigConversion) -> None:
    names = split_comma_list(job.pop_key("reward_funcs"))
    models = split_comma_list(job.pop_key("reward_model_name_or_path"))
    if not (names or models):
        job.refuse("a config without reward_funcs", "Name the rewards that its script gave the trainer.")
    names = [*models, *names]  # TRL's order, which the weights follow.
    specs = [spec for name in names if (spec := _convert_reward(job, name))]
    if specs:
        job.set_flag("reward_funcs", specs, "reward_funcs", "reward_model_name_or_path")
    if len(specs) < len(names):
        job.drop_keys("reward_weights", why="some of their rewards are unsupported")


def _convert_reward(job: ConfigConversion, name: str) -> str | None:
    """Translate one reward's name. They import from the working folder, where we need a file's name."""
    if name in TRL_REWARDS or FunctionSpec.parse_model(name):
        return name
    spec = FunctionSpec.parse(name)
    if not (spec and spec.origin):
        job.refuse(f"the reward {name}", _advise_on_reward(name))
        return None
    if spec.file:
        return name
    if Path(f"{spec.origin}.py").is_file() and "." not in spec.origin:
        return f"{spec.origin}.py:{spec.name}"
    package = spec.origin.partition(".")[0]
    if Path(package).is_dir() or not importlib.util.find_spec(package):
        job.caution(f"The rewards' module {package} must be installed, or its folder be in PYTHONPATH.")
    return f"{spec.origin}:{spec.name}"


def _advise_on_reward(name: str) -> str | None:
    if name == "get_soft_overlong_punishment":
        return f"In a file, write `overlong = trl.rewards.{name}(1280, 256)`, and give FILE.py:overlong."
    return (
        "Only their script knows that name. Give it as MODULE.FUNCTION, like open_r1.rewards.accuracy_reward."
    )


def _convert_generation_batch(job: ConfigConversion, micro_batch: int) -> None:
    """Check that what is sampled at once is one update, as it always is here."""
    # Axolotl's batch_size is the product of the two.
    steps = int(
        job.remaining.get("gradient_accumulation_steps")
        or job.remaining.get("batch_size", 0) // micro_batch
        or 1
    )
    if int(job.remaining.get("steps_per_generation", steps)) == steps:
        job.drop_keys("steps_per_generation", why="it is so already")
    if "generation_batch_size" not in job.remaining:
        return
    size = int(job.remaining["generation_batch_size"])
    ranks, beyond_ranks = divmod(size, micro_batch * steps)
    prompts, beyond_prompts = divmod(
        size, int(job.remaining.get("num_generations", GRPOSettings.num_generations))
    )
    if beyond_ranks or beyond_prompts:
        return  # Its rule refuses it.
    job.pop_key("generation_batch_size")
    job.set_flag("global_batch_size", prompts, "generation_batch_size")
    if "batch_size" not in job.remaining:
        # With all three sizes, a run on another number of ranks is refused.
        job.remaining["gradient_accumulation_steps"] = steps
    job.caution(
        f"generation_batch_size is one update on {ranks} rank(s), so run it on as many. On fewer, {job.trainer}"
        " splits it into several updates, which isn't done here."
    )
