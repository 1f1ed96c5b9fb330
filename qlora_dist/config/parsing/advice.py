"""What to do about a key that is no flag. Following it keeps the run that the config meant, or it says so."""

import contextlib
import difflib
import fnmatch
from collections.abc import Collection, Mapping
from dataclasses import Field

import yaml

from qlora_dist.config.parsing.foreign_keys import ADVICE, ALREADY_SO, METHOD_KEYS, NO_EFFECT, RENAMED

_HARMLESS = "Remove it: that doesn't change what is trained."
_NO_EQUIVALENT = "Nothing here does that, so a run without it may give another result than was meant."


def find_replacement(name: str, flags: Collection[str]) -> str | None:
    """Find the flag that `name` stands for, or is a misspelling of."""
    name = name.replace("-", "_")
    if name in ADVICE or name in ALREADY_SO or name in METHOD_KEYS:
        return None
    if name in RENAMED:
        return RENAMED[name] if RENAMED[name] in flags else None
    return next(iter(difflib.get_close_matches(name, flags, n=1, cutoff=0.75)), None)


def advise(name: str, given: Mapping[str, object], flags: Mapping[str, Field[object]]) -> str:
    """Word the fix for the unknown key `name`, from its value and the other keys in `given`.

    `flags` are the command's, by each name. Advice about training is for the commands that take training's flags.
    """
    values = {key.replace("-", "_"): _as_typed(value) for key, value in given.items()}
    name = name.replace("-", "_")
    if name in flags:
        return f"Did you mean --{name}?"
    if "adapter" in flags:
        values.pop("adapter", None)  # Ours names a folder.
    if ("lora_r" in flags or name.endswith("token")) and (advice := _advise_training(name, values)):
        return advice
    flag = find_replacement(name, flags)
    if flag and name in RENAMED:
        for other, value in values.items():
            is_rival = flag == (flags[other].name if other in flags else RENAMED.get(other))
            if is_rival and value not in (None, values[name]):
                return f"Both it and {other} are --{flag} here. They differ, so keeping one changes the run."
        return f"Did you mean --{flag}? {_carry_value(name, values[name])}"
    if flag:
        return f"Did you mean --{flag}? If it is another setting, a run without it may give another result."
    return f"{_NO_EQUIVALENT} --help lists the flags."


def _advise_training(name: str, values: Mapping[str, object]) -> str | None:
    value = values[name]
    if name in METHOD_KEYS:
        return _advise_method(values)
    is_idle = value is None or value in ALREADY_SO.get(name, ())
    if is_idle or any(fnmatch.fnmatchcase(name, pattern) for pattern in NO_EFFECT):
        return _HARMLESS
    if name == "special_tokens" and isinstance(value, Mapping) and set(value) == {"pad_token"}:
        return _HARMLESS
    if name == "stage" and value == "pt":
        return "Remove it if the rows are plain text, which is learned whole. Of others, only answers are learned."
    if name in ALREADY_SO and name not in ADVICE:
        return f"Here it is always {str(ALREADY_SO[name][0]).lower()}, so removing it changes the run."
    return ADVICE.get(name)


def _advise_method(values: Mapping[str, object]) -> str:
    """The default here is QLoRA, which the other trainers must be asked for, so the keys are read together."""
    kinds = {str(values[key]).lower() for key in ("adapter", "use_peft", "finetuning_type") if key in values}
    keys = ", ".join(key for key in METHOD_KEYS if key in values)
    bits = values.get("quantization_bit")
    if kinds - {"lora", "qlora", "true", "full", "false", "none"} or bits not in (None, 4, 8):
        return f"Here there is LoRA on a base of 4, 8 or 16 bits, or a full fine-tune. {_NO_EQUIVALENT}"
    if kinds & {"full", "false", "none"}:
        return f"Use --lora_r 0 in place of {keys}: that trains every weight, and the default here is QLoRA."
    if "quantization" in values:
        return f"Remove {keys}: --quantization {values['quantization']} says how the base is stored."
    code = values.get("bnb_4bit_quant_type") or values.get("quantization_type")
    # The code asks for 4 bits only where it stands alone: TRL writes one beside `load_in_4bit: false` too.
    if values.get("load_in_4bit") or bits == 4 or "qlora" in kinds or (code and keys in METHOD_KEYS):
        if code == "fp4":
            return f"Use --quantization fp4 in place of {keys}."
        return f"Remove {keys}: LoRA on a 4-bit base (--quantization nf4) is the default."
    if values.get("load_in_8bit") or bits == 8:
        return f"Use --quantization int8 in place of {keys}."
    return f"Use --quantization none in place of {keys}, to keep the base unquantised. The default here is 4 bits."


def _carry_value(name: str, value: object) -> str:
    flag = RENAMED[name]
    if name == "datasets":
        return (
            "Each entry keeps `path`, `name` and `split`. `type: alpaca` becomes `prompt_template: alpaca`;"
            " for other types the columns tell the shape, so check with `qlora-dist inspect` what is learned."
        )
    if flag == "eval_fraction" and isinstance(value, int | float) and value >= 1:
        return f"It takes a share of the rows, not a count: divide {value} by their number."
    if name == "sequence_len":
        return "It takes the same value. Axolotl drops longer examples; here that takes --overlong drop."
    if flag == "lora_targets" and value == "all":
        return "There, all is all-linear, the default."
    if flag == "init_adapter":
        return "It starts from that adapter; without it, training starts from the base."
    return "It takes the same value."


def _as_typed(value: object) -> object:
    """Flags, and the scalars of a config file, arrive as text."""
    if isinstance(value, str):
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            return value if (typed := yaml.safe_load(value)) is None else typed
    return value
