"""A conversion of another trainer's config, and the keys that all such trainers share."""

import contextlib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.foreign_keys import (
    ALREADY_SO,
    AXOLOTL,
    CONVERTED_NAMES,
    DEFAULTS,
    LLAMA_FACTORY,
    NEEDLESS,
    SAME_TEMPLATES,
    TEMPLATE_FAMILIES,
    TRL,
    TRL_LEARNING_RATES,
    UNSUPPORTED,
)
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES, FLAG_FIELDS
from qlora_dist.data.read.files import file_format, read_rows
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.errors import InputError

NO_EQUIVALENT = "Nothing here does that."

REWRITE_DATA = "Rewrite the data in one of the shapes of docs/data.md."
_OF_THE_ADAPTER = ("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "use_dora", "use_rslora")
_NESTED_KEYS = ("use_bnb_nested_quant", "double_quantization", "bnb_4bit_use_double_quant")

# As pydantic reads them for Axolotl, and argparse for TRL.
_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n", "0"), False),
}
# Those that are neither a flag of ours nor in ALREADY_SO.
_SWITCHES = """
    load_in_4bit load_in_8bit use_peft bf16 bfloat16 fp16 float16 use_wandb use_tensorboard enable_thinking
    freeze_vision_tower create_new_adapter offload_params fsdp_offload_params pissa_init relora
""".split()  # noqa: SIM905
_WITH_NAMES = ("rl", "fsdp")  # These are false, or else a name.


class ConfigConversion:
    def __init__(self, path: Path, trainer: str, given: Mapping[str, object]) -> None:
        self.path = path
        self.trainer = trainer
        self.given = {key: value for key, value in given.items() if value is not None}
        self.left: dict[str, Any] = DEFAULTS[trainer] | self.given
        self.flags: dict[str, Any] = {}
        self.needless: dict[str, list[str]] = defaultdict(list)
        self.needless["they are empty"] = [key for key in given if key not in self.left]
        self.cautions: list[str] = []
        self.unsupported: list[str] = []
        self._origins: dict[str, str] = {}

    def take(self, key: str, default: object = None) -> Any:
        return self.left.pop(key, default)

    def set(self, flag: str, value: object, *keys: str) -> None:
        """`keys` are those that the value comes from."""
        if self.flags.setdefault(flag, value) != value:
            self.refuse(" and ".join(keys), f"Another key already makes {flag} {self.flags[flag]}. Keep one.")
        named = [key for key in keys if key in self.given]
        if named != [flag]:
            self._origins[flag] = f"from {', '.join(named)}" if named else f"{self.trainer}'s default"

    def drop(self, key: str, reason: str) -> None:
        self.take(key)
        self.needless[reason] += [key] if key in self.given else []

    def refuse(self, what: str, why: str = NO_EQUIVALENT) -> None:
        self.unsupported.append(f"{what}: {why}")

    def to_yaml(self) -> str:
        command = self.flags.get("objective", "sft")
        lines = [
            _yaml_comment(f"Converted from {self.path.name}, a config of {self.trainer}."),
            _yaml_comment(f"Run it with: qlora-dist {command} --config THIS_FILE"),
            *(_yaml_comment(f"UNSUPPORTED {it}") for it in self.unsupported),
            *(_yaml_comment(f"Check: {it}") for it in self.cautions),
            "",
        ]
        for flag in (it for it in FLAG_FIELDS if it in self.flags):
            own = yaml.safe_dump({flag: self.flags[flag]}, allow_unicode=True, sort_keys=False, width=10**6)
            own, origin = own.removesuffix("\n"), self._origins.get(flag)
            if origin and "\n" not in own:
                lines.append(f"{own}  {_yaml_comment(origin)}")
            else:
                lines += [_yaml_comment(origin), own] if origin else [own]
        lines.append("")
        lines += [
            _yaml_comment(f"Needless, as {reason}: {', '.join(keys)}")
            for reason, keys in self.needless.items()
            if keys
        ]
        return "\n".join(lines).rstrip("\n") + "\n"


def _yaml_comment(text: str) -> str:
    """A line break in a user's key must not start a line of YAML."""
    return "# " + "".join(it if it.isprintable() else " " for it in text)


def convert_method(job: ConfigConversion) -> None:
    """Whether there is an adapter, and how the base is stored."""
    keys = ("adapter", "use_peft", "finetuning_type")
    kind = next((str(job.take(key)).lower() for key in keys if key in job.left), "full")
    in_4_bits, in_8_bits, bits = (job.take(it) for it in ("load_in_4bit", "load_in_8bit", "quantization_bit"))
    code = job.take("bnb_4bit_quant_type") or job.take("quantization_type") or "nf4"
    if kind not in ("lora", "qlora", "true", "full", "false") or bits not in (None, 4, 8):
        job.refuse(f"{kind} in {bits or 16} bits", "There is LoRA on 4, 8 or 16 bits, or a full fine-tune.")
    if kind in ("full", "false"):
        for key in [it for it in job.left if it.startswith(("lora_", "peft_"))]:
            job.drop(key, "there is no adapter")
        job.set("lora_r", 0, *keys)
    elif job.left.keys() & {"adapter_name_or_path", "lora_model_dir"}:
        for key in [
            it
            for it in job.left
            if (CANONICAL_FLAG_NAMES.get(it) or CONVERTED_NAMES.get(it)) in _OF_THE_ADAPTER
        ]:
            job.drop(key, "the adapter that the run starts from has its own")
    is_4_bit = in_4_bits or bits == 4 or kind == "qlora"
    stored = code if is_4_bit else "int8" if in_8_bits or bits == 8 else "none"
    job.set("quantization", stored, *keys, "load_in_4bit", "load_in_8bit", "quantization_bit")
    nested = [job.take(key) for key in _NESTED_KEYS if key in job.left] or [job.trainer != TRL]
    if is_4_bit and not all(nested):
        job.cautions.append("The 4-bit scales are always quantised too, which rounds the base a little more.")


def convert_dtype(job: ConfigConversion) -> None:
    keys = ("bf16", "bfloat16", "fp16", "float16")
    bf16, bfloat16, fp16, float16 = map(job.take, keys)
    for key in ("torch_dtype", "dtype", "bnb_4bit_compute_dtype"):
        job.drop(key, "dtype is the one compute type")
    if fp16 or float16:
        job.set("dtype", "float16", *keys)
    else:
        job.set("dtype", "auto" if bf16 == "auto" else "bfloat16" if bf16 or bfloat16 else "float32", *keys)


def convert_objective(job: ConfigConversion, key: str, name: str) -> None:
    """`name` is an objective, or one of dpo's losses."""
    if name in ("ipo", "orpo", "simpo"):
        job.set("loss_type", name, key)
        name = "dpo"
    if name not in ("sft", "dpo", "kto"):
        job.refuse(f"{key} {name}", "There are sft, dpo with its losses, and kto.")
    elif name != "sft":
        job.set("objective", name, key)
    for share in ("pref_ftx", "rpo_alpha"):
        if weight := job.take(share):
            job.set("loss_type", [job.flags.pop("loss_type", "sigmoid"), "sft"], share)
            job.set("loss_weights", [1, weight], share)


def convert_template(job: ConfigConversion, key: str, model: str) -> None:
    """A template that is built into the other trainer."""
    if (name := job.take(key)) is None:
        return
    if same := SAME_TEMPLATES[job.trainer].get(name):
        job.set("chat_template", same, key)
    elif _letters(TEMPLATE_FAMILIES.get(name, name).removesuffix("_nothink")) in _letters(model):
        job.cautions.append(
            f"The model's own chat template stands for {job.trainer}'s {name}, and may differ in its default"
            " system prompt or its spaces. `qlora-dist inspect` shows the text."
        )
    else:
        job.refuse(
            f"{key} {name}", "Give that template's Jinja file as chat_template, or use the model's own."
        )


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def convert_held_out_share(job: ConfigConversion, key: str) -> None:
    """Unasked, they hold nothing out, and we would take a source's test split."""
    size = job.take(key, 0)
    if float(size) >= 1:
        job.refuse(f"{key} {size}", "Give a share of the rows, not a count.")
    elif "eval_dataset" not in job.flags:
        job.set("eval_fraction", float(size), key)


def local_rows(path: Path) -> Iterator[dict[str, object]]:
    """Yields the rows of a file that is at hand, or of the first training file in a folder; else none."""
    for file in [path] if path.is_file() else sorted(path.glob("**/train*.*"))[:1]:
        if file_format(file):
            with contextlib.suppress(InputError):
                rows = read_rows(file, ReadOptions(None, "document", lambda _: True))
                yield from (row.values for row in rows if isinstance(row.values, dict))


def convert_rest(job: ConfigConversion) -> None:
    """Whatever no other step has taken."""
    if "constant" in (job.left.get("lr_scheduler"), job.left.get("lr_scheduler_type")):
        for key in ("warmup_ratio", "warmup_steps"):
            job.drop(key, "a constant schedule has no warm-up")
    if "warmup_ratio" in job.left:
        job.drop(
            "warmup_ratio" if float(str(job.given.get("warmup_steps", 0))) else "warmup_steps",
            "another key overrides it",
        )
    if not job.flags.get("eval_fraction") and "eval_dataset" not in job.flags:
        for key in ("eval_steps", "eval_strategy", "evaluation_strategy"):
            job.drop(key, "nothing is held out")
    config = job.take("fsdp_config")
    if isinstance(config, dict) and (config.get("fsdp_offload_params") or config.get("offload_params")):
        job.set("offload", True, "fsdp_config")
    elif config is not None:
        job.drop("fsdp_config", next(iter(NEEDLESS)))
    for key in list(job.left):
        value = job.take(key)
        if reason := _why_needless(key, value):
            job.drop(key, reason)
        elif key in UNSUPPORTED:
            job.refuse(key, UNSUPPORTED[key])
        elif flag := CANONICAL_FLAG_NAMES.get(key) or CONVERTED_NAMES.get(key):
            job.set(flag, value, key)
        else:
            job.refuse(key, NO_EQUIVALENT)
    for name in split_comma_list(job.flags.get("lora_targets")):
        if name in ("embed_tokens", "lm_head"):
            job.refuse(f"an adapter on {name}", "Train it whole, by lora_modules_to_save, or leave it out.")
    # These two render a conversation once, so they learn earlier answers as the template rewrites them.
    if job.trainer != LLAMA_FACTORY and "objective" not in job.flags:
        job.set("exact_context", False)
    if "hub_model_id" in job.flags and job.trainer == AXOLOTL:
        job.set("push_to_hub", True, "hub_model_id")


def _why_needless(key: str, value: object) -> str | None:
    if value in ALREADY_SO.get(key, ()) or (value is False and key in UNSUPPORTED and key not in ALREADY_SO):
        return "it is so already"
    if key == "wandb_name":
        return None
    for reason, patterns in NEEDLESS.items():
        if any(fnmatch.fnmatchcase(key, it) for it in patterns.split()):
            return reason
    return None


def settle_switches(job: ConfigConversion) -> None:
    """Gives each switch, at any depth, the value that its trainer reads; or refuses it."""

    def settled(key: str, value: Any) -> object:
        if not (isinstance(value, str) and _is_switch(key)) or (key, value) == ("bf16", "auto"):
            return value
        meant = _WORDS.get(value.strip().lower())
        if meant is None and key in _WITH_NAMES:
            return value
        if meant is None:
            job.refuse(f"{key} {value!r}", "Write true or false.")
        elif not meant and job.trainer == LLAMA_FACTORY:
            job.refuse(
                f"{key} {value!r}",
                f"In quotes it is text, which {LLAMA_FACTORY} takes for true. Write true or false, without them.",
            )
        return bool(meant)

    job.left = _mapped(job.left, settled)


def _is_switch(key: str) -> bool:
    flag = FLAG_FIELDS.get(CANONICAL_FLAG_NAMES.get(key) or CONVERTED_NAMES.get(key, ""))
    is_ours = flag is not None and flag.type in (bool, bool | None)
    return is_ours or key in _SWITCHES or any(isinstance(it, bool) for it in ALREADY_SO.get(key, ()))


def _mapped(value: Any, change: Callable[[str, Any], object]) -> Any:
    if isinstance(value, dict):
        return {key: change(str(key), _mapped(item, change)) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else value


def convert_trl(job: ConfigConversion, objective: str | None) -> None:
    """Its file doesn't say which command it is for."""
    if job.left.get("loss_type") in ("nll", "chunked_nll"):
        job.drop("loss_type", "it is so already")
    sources = _convert_trl_datasets(job)
    row = next(local_rows(Path(sources[0]["path"])), {}) if sources else {}
    objective = objective or _guess_objective(job, row)
    convert_objective(job, "loss_type", objective)
    job.left.setdefault("learning_rate", TRL_LEARNING_RATES[objective])
    job.set("overlong", "truncate")
    if isinstance(row.get("prompt"), str) and isinstance(row.get("completion", row.get("chosen")), str):
        job.set("prompt_template", "raw")
    if objective == "sft":
        _convert_loss_masking(job, set(row))
    elif job.left.get("disable_dropout", True):
        job.drop("lora_dropout", "TRL turns dropout off for preferences")
    if job.left.get("use_peft") and (tensors := job.take("lora_target_parameters")):
        modules = job.take("lora_target_modules")
        names = [modules] if isinstance(modules, str) else modules
        job.set("lora_targets", names + tensors, "lora_target_modules", "lora_target_parameters")


def _guess_objective(job: ConfigConversion, row: dict[str, object]) -> str:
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


def _convert_trl_datasets(job: ConfigConversion) -> list[dict[str, str]]:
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
    convert_held_out_share(job, "test_split_size")
    return sources


def _convert_loss_masking(job: ConfigConversion, columns: set[str]) -> None:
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
