"""The keys that all three trainers spell alike, or nearly."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

from qlora_dist.config.fields import as_names
from qlora_dist.config.parsing.foreign_keys import ALREADY_SO
from qlora_dist.config.settings import OWN_NAMES
from qlora_dist.data.read.files import format_of, read_rows
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.errors import InputError
from qlora_dist.interop.convert import mapping
from qlora_dist.interop.convert.conversion import NO_EQUIVALENT, Conversion

REWRITE_DATA = "Rewrite the data in one of the shapes of docs/data.md."
_OF_THE_ADAPTER = ("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "use_dora", "use_rslora")
_NESTED_KEYS = ("use_bnb_nested_quant", "double_quantization", "bnb_4bit_use_double_quant")


def convert_method(job: Conversion) -> None:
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
            it for it in job.left if (OWN_NAMES.get(it) or mapping.RENAMED.get(it)) in _OF_THE_ADAPTER
        ]:
            job.drop(key, "the adapter that the run starts from has its own")
    is_4_bit = in_4_bits or bits == 4 or kind == "qlora"
    stored = code if is_4_bit else "int8" if in_8_bits or bits == 8 else "none"
    job.set("quantization", stored, *keys, "load_in_4bit", "load_in_8bit", "quantization_bit")
    nested = [job.take(key) for key in _NESTED_KEYS if key in job.left] or [job.trainer != mapping.TRL]
    if is_4_bit and not all(nested):
        job.cautions.append("The 4-bit scales are always quantised too, which rounds the base a little more.")


def convert_dtype(job: Conversion) -> None:
    keys = ("bf16", "bfloat16", "fp16", "float16")
    bf16, bfloat16, fp16, float16 = map(job.take, keys)
    for key in ("torch_dtype", "dtype", "bnb_4bit_compute_dtype"):
        job.drop(key, "dtype is the one compute type")
    if fp16 or float16:
        job.set("dtype", "float16", *keys)
    else:
        job.set("dtype", "auto" if bf16 == "auto" else "bfloat16" if bf16 or bfloat16 else "float32", *keys)


def convert_objective(job: Conversion, key: str, name: str) -> None:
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


def convert_template(job: Conversion, key: str, model: str) -> None:
    """A template that is built into the other trainer."""
    if (name := job.take(key)) is None:
        return
    if same := mapping.SAME_TEMPLATES[job.trainer].get(name):
        job.set("chat_template", same, key)
    elif _letters(mapping.TEMPLATE_FAMILIES.get(name, name).removesuffix("_nothink")) in _letters(model):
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


def convert_held_out_share(job: Conversion, key: str) -> None:
    """Unasked, they hold nothing out, and we would take a source's test split."""
    size = job.take(key, 0)
    if float(size) >= 1:
        job.refuse(f"{key} {size}", "Give a share of the rows, not a count.")
    elif "eval_dataset" not in job.flags:
        job.set("eval_fraction", float(size), key)


def local_rows(path: Path) -> Iterator[dict[str, object]]:
    """Yields the rows of a file that is at hand, or of the first training file in a folder; else none."""
    for file in [path] if path.is_file() else sorted(path.glob("**/train*.*"))[:1]:
        if format_of(file):
            with contextlib.suppress(InputError):
                rows = read_rows(file, ReadOptions(None, "document", lambda _: True))
                yield from (row.values for row in rows if isinstance(row.values, dict))


def convert_rest(job: Conversion) -> None:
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
        job.drop("fsdp_config", next(iter(mapping.NEEDLESS)))
    for key in list(job.left):
        value = job.take(key)
        if reason := _why_needless(key, value):
            job.drop(key, reason)
        elif key in mapping.UNSUPPORTED:
            job.refuse(key, mapping.UNSUPPORTED[key])
        elif flag := OWN_NAMES.get(key) or mapping.RENAMED.get(key):
            job.set(flag, value, key)
        else:
            job.refuse(key, NO_EQUIVALENT)
    for name in as_names(job.flags.get("lora_targets")):
        if name in ("embed_tokens", "lm_head"):
            job.refuse(f"an adapter on {name}", "Train it whole, by lora_modules_to_save, or leave it out.")
    # These two render a conversation once, so they learn earlier answers as the template rewrites them.
    if job.trainer != mapping.LLAMA_FACTORY and "objective" not in job.flags:
        job.set("exact_context", False)
    if "hub_model_id" in job.flags and job.trainer == mapping.AXOLOTL:
        job.set("push_to_hub", True, "hub_model_id")


def _why_needless(key: str, value: object) -> str | None:
    if value in ALREADY_SO.get(key, ()) or (
        value is False and key in mapping.UNSUPPORTED and key not in ALREADY_SO
    ):
        return "it is so already"
    if key == "wandb_name":
        return None
    for reason, patterns in mapping.NEEDLESS.items():
        if any(fnmatch.fnmatchcase(key, it) for it in patterns.split()):
            return reason
    return None
