"""Translates the keys of TRL's command line, for `convert`."""

from qlora_dist.config.foreign_distill import DISTILLATION_KEYS, translate_distillation
from qlora_dist.tools.convert_grpo import convert_trl_grpo, has_grpo_keys
from qlora_dist.tools.convert_job import (
    ConfigConversion,
    convert_eval_fraction,
    convert_objective,
    convert_prompt_format,
    convert_sampling_keys,
    read_first_row,
)

_TRL_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "grpo": 1e-6, "reward": 1e-4, "distill": 1e-6}
_GKD_KEYS = ("lmbda", "seq_kd", "max_new_tokens", "max_length")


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
        convert_trl_grpo(job)
    elif objective == "distill":
        _convert_distillation(job, is_gkd=is_gkd)
    else:
        _convert_trl_with_answers(job, objective, row)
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


def _convert_trl_with_answers(job: ConfigConversion, objective: str, row: dict[str, object]) -> None:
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
    if has_grpo_keys(job):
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
