"""Translates the keys of TRL's command line, for `convert`."""

from qlora_dist.tools.convert_grpo import convert_trl_grpo, has_grpo_keys
from qlora_dist.tools.convert_job import (
    ConfigConversion,
    convert_eval_fraction,
    convert_objective,
    read_first_row,
)

_TRL_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "grpo": 1e-6, "reward": 1e-4}


def convert_trl(job: ConfigConversion, objective: str | None) -> None:
    """Translate the keys of TRL's command line. Its file doesn't say which command it is for."""
    if job.remaining.get("loss_type") in ("nll", "chunked_nll"):
        job.drop_keys("loss_type", why="it is so already")
    sources = _convert_datasets(job)
    convert_eval_fraction(job, "test_split_size")
    row = read_first_row(sources[0]["path"]) if sources else {}
    objective = objective or _guess_objective(job, row)
    job.remaining.setdefault("learning_rate", _TRL_LEARNING_RATES[objective])
    if objective == "grpo":
        convert_trl_grpo(job)
    else:
        _convert_trl_with_answers(job, objective, row)
    if job.remaining.get("use_peft") and (tensors := job.pop_key("lora_target_parameters")):
        modules = job.pop_key("lora_target_modules")
        names = [modules] if isinstance(modules, str) else modules
        job.set_flag("lora_targets", names + tensors, "lora_target_modules", "lora_target_parameters")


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
