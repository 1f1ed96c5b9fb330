"""From a file to a conversion that has been checked as `sft` would check it."""

from pathlib import Path

import yaml

from qlora_dist.config.parsing.documents import KeyTwice, load_yaml
from qlora_dist.config.parsing.faults import Faults, ManyFaults
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.parsing.foreign_keys import AXOLOTL, LLAMA_FACTORY, TRL, trainer_of
from qlora_dist.config.settings import PARTS, Settings
from qlora_dist.errors import InputError
from qlora_dist.interop.convert import common
from qlora_dist.interop.convert.axolotl import convert_axolotl
from qlora_dist.interop.convert.conversion import Conversion
from qlora_dist.interop.convert.llama_factory import convert_llama_factory
from qlora_dist.interop.convert.switches import settle_switches
from qlora_dist.interop.convert.trl import convert_trl

_LARGEST_FILE = 2**20


def convert_file(path: Path, objective: str | None = None) -> Conversion:
    given = _read(path)
    trainer = trainer_of(given) or (TRL if "model_name_or_path" in given else None)
    if trainer is None:
        raise InputError(
            f"{path} is no config of Axolotl, LLaMA-Factory or TRL.",
            "If it is one of ours, give it as --config.",
        )
    if objective and trainer != TRL:
        raise InputError(f"A config of {trainer} says itself what is trained.", "Remove --objective.")
    job = Conversion(path, trainer, given)
    try:
        settle_switches(job)
        if trainer == AXOLOTL:
            convert_axolotl(job)
        elif trainer == LLAMA_FACTORY:
            convert_llama_factory(job)
        else:
            convert_trl(job, objective)
        common.convert_method(job)
        common.convert_dtype(job)
        common.convert_rest(job)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} has a value that {trainer} doesn't take ({type(error).__name__}: {error}).",
            f"Check that {trainer} runs it.",
        ) from None
    _check(job)
    return job


def _read(path: Path) -> dict[str, object]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} has more than 1 MiB.", "Give the trainer's config, not its data.")
        given = load_yaml(path.read_bytes())
    except KeyTwice as twice:
        raise InputError(f"{path}, {twice}.", "Keep the line that you mean.") from None
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Can't read {path}: {error}", "Give a YAML file.") from None
    if not isinstance(given, dict):
        raise InputError(f"{path} is not a mapping of keys.", "Give the trainer's config.")
    return {str(key): value for key, value in given.items()}


def _check(job: Conversion) -> None:
    """A value or a combination that a run would refuse is unsupported. DeepSpeed's file is read by the run."""
    faults = Faults()
    flags = {name: value for name, value in job.flags.items() if name != "deepspeed"}
    values = Flags("sft", "", list(PARTS.values())).read_mapping(flags, "", faults)
    required = {"base_model": "-", "dataset": "-", "objective": values.get("objective", "sft")}
    try:
        faults.build(Settings.from_flat, values, required)
    except InputError as error:
        for fault in error.faults if isinstance(error, ManyFaults) else [error]:
            job.refuse(fault.cause.removesuffix("."), fault.fix)
