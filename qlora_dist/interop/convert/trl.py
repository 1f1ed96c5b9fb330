"""The keys of TRL's command line and scripts."""

import contextlib
from pathlib import Path

from qlora_dist.data.read.files import read_rows
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.errors import InputError
from qlora_dist.interop.convert import common, mapping
from qlora_dist.interop.convert.conversion import Conversion


def convert_trl(job: Conversion, objective: str | None) -> None:
    """Its file doesn't say which command it is for."""
    if job.left.get("loss_type") in ("nll", "chunked_nll"):
        job.drop("loss_type", "it is so already")
    objective = objective or _guess_objective(job)
    common.convert_objective(job, "loss_type", objective)
    job.left.setdefault("learning_rate", mapping.TRL_LEARNING_RATES[objective])
    sources = _convert_data(job)
    if objective == "sft":
        _convert_masks(job, sources)
    elif job.left.get("disable_dropout", True):
        job.drop("lora_dropout", "TRL turns dropout off for preferences")
    if job.left.get("use_peft") and (tensors := job.take("lora_target_parameters")):
        modules = job.take("lora_target_modules")
        names = [modules] if isinstance(modules, str) else modules
        job.set("lora_targets", names + tensors, "lora_target_modules", "lora_target_parameters")


def _guess_objective(job: Conversion) -> str:
    if job.left.keys() & {"desirable_weight", "undesirable_weight"} or job.left.get("loss_type") == "kto":
        return "kto"
    if job.left.keys() & {"beta", "loss_type"}:
        return "dpo"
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


def _convert_masks(job: Conversion, sources: list[dict[str, str]]) -> None:
    """Unasked, it learns a conversation whole, and of a prompt and a completion only the latter."""
    keys = ("assistant_only_loss", "completion_only_loss")
    assistant_only, completion_only = map(job.take, keys)
    if assistant_only or completion_only is not None:
        job.set("completion_only", bool(assistant_only or completion_only), *keys)
        return
    columns = _columns(Path(sources[0]["path"])) if sources else set()
    if not columns:
        job.cautions.append(
            "completion_only: false is what TRL does with messages and text. If the rows have prompt and"
            " completion, it learns only the completion: remove that line."
        )
    job.set("completion_only", {"prompt", "completion"} <= columns, *keys)


def _columns(path: Path) -> set[str]:
    """Of a file that is at hand, or of the first training file in a folder."""
    for file in [path] if path.is_file() else sorted(path.glob("**/train*.*")):
        with contextlib.suppress(InputError):
            for row in read_rows(file, ReadOptions(None, "document", lambda _: True)):
                return set(row.values) if isinstance(row.values, dict) else set()
    return set()
