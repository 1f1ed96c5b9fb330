"""True and false in quotes, which Python would take for true alike."""

from collections.abc import Callable
from typing import Any

from qlora_dist.config.parsing.foreign_keys import ALREADY_SO, LLAMA_FACTORY
from qlora_dist.config.settings import FLAGS, OWN_NAMES
from qlora_dist.interop.convert.conversion import Conversion
from qlora_dist.interop.convert.mapping import RENAMED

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


def settle_switches(job: Conversion) -> None:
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
    flag = FLAGS.get(OWN_NAMES.get(key) or RENAMED.get(key, ""))
    is_ours = flag is not None and flag.type in (bool, bool | None)
    return is_ours or key in _SWITCHES or any(isinstance(it, bool) for it in ALREADY_SO.get(key, ()))


def _mapped(value: Any, change: Callable[[str, Any], object]) -> Any:
    if isinstance(value, dict):
        return {key: change(str(key), _mapped(item, change)) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else value
