"""The keys of TRL's command line and scripts."""

from pathlib import Path

from qlora_dist.interop.convert import common, mapping
from qlora_dist.interop.convert.conversion import Conversion


def convert_trl(job: Conversion, objective: str | None) -> None:
    """Its file doesn't say which command it is for."""
    if job.left.get("loss_type") in ("nll", "chunked_nll"):
        job.drop("loss_type", "it is so already")
    sources = _convert_data(job)
    row = next(common.local_rows(Path(sources[0]["path"])), {}) if sources else {}
    objective = objective or _guess_objective(job, row)
    common.convert_objective(job, "loss_type", objective)
    job.left.setdefault("learning_rate", mapping.TRL_LEARNING_RATES[objective])
    job.set("overlong", "truncate")
    if isinstance(row.get("prompt"), str) and isinstance(row.get("completion", row.get("chosen")), str):
        job.set("prompt_template", "raw")
    if objective == "sft":
        _convert_masks(job, set(row))
    elif job.left.get("disable_dropout", True):
        job.drop("lora_dropout", "TRL turns dropout off for preferences")
    if job.left.get("use_peft") and (tensors := job.take("lora_target_parameters")):
        modules = job.take("lora_target_modules")
        names = [modules] if isinstance(modules, str) else modules
        job.set("lora_targets", names + tensors, "lora_target_modules", "lora_target_parameters")


def _guess_objective(job: Conversion, row: dict[str, object]) -> str:
    """`row` is the data's first, if that is at hand."""
    if row.keys() >= {"completion", "label"}:
        return "kto"
    if job.left.keys() & {"desirable_weight", "undesirable_weight"} or job.left.get("loss_type") == "kto":
        return "kto"
    if job.left.keys() & {"beta", "loss_type"} or "rejected" in row:
        return "dpo"
    if not row:
        job.cautions.append("It was taken for a config of sft. If it isn't, convert it with --objective.")
    return "sft"


def _convert_data(job: Conversion) -> list[dict[str, str]]:
    keys = ("datasets", "dataset_name", "dataset_config", "dataset_train_split")
    mixture, path, name, split = map(job.take, keys)
    sources = []
    for given in mixture or [{"path": path, "name": name, "split": split}] * bool(path):
        entry = {key: value for key, value in given.items() if value is not None}
        if isinstance(entry.get("data_files"), str) and entry.get("path") in ("json", "csv", "parquet"):
            entry["path"] = entry.pop("data_files")
        sources.append({key: entry.pop(key) for key in ("path", "name", "split") if key in entry})
        for key in entry:
            job.refuse(f"{key} of {given.get('path')}")
    if sources:
        job.set("dataset", sources, *keys)
    test_split = job.take("dataset_test_split", "test")
    if job.left.get("eval_strategy") not in (None, "no", False) and "test_split_size" not in job.left:
        job.set(
            "eval_dataset",
            [it | {"split": test_split} for it in sources],
            "eval_strategy",
            "dataset_test_split",
        )
    common.convert_held_out_share(job, "test_split_size")
    return sources


def _convert_masks(job: Conversion, columns: set[str]) -> None:
    """Unasked, it learns a conversation whole, and of a prompt and a completion only the latter."""
    keys = ("assistant_only_loss", "completion_only_loss")
    assistant_only, completion_only = map(job.take, keys)
    if assistant_only or completion_only is not None:
        job.set("completion_only", bool(assistant_only or completion_only), *keys)
        return
    if not columns:
        job.cautions.append(
            "completion_only: false is what TRL does with messages and text. If the rows have prompt and"
            " completion, it learns only the completion: remove that line."
        )
    job.set("completion_only", {"prompt", "completion"} <= columns, *keys)
