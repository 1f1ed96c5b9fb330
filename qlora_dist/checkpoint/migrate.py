"""The defaults of earlier releases, under which the runs that they stored go on."""

from collections.abc import Mapping
from typing import Any

from qlora_dist.checkpoint.progress import Progress
from qlora_dist.config.settings import FLAGS, Settings

FORMER_DEFAULTS: dict[int, dict[str, Any]] = {
    3: {
        "exact_context": False,
        "router_aux_loss_coef": 0.0,
    },
}
"""For each number of `DATA_RULES`: the flags whose default changed with it, and what runs did before.

A new flag belongs here too, unless its default gives what runs did without it.
"""


def former_defaults(rules: int) -> dict[str, Any]:
    """The defaults of a run begun under `rules`, where they aren't today's."""
    defaults: dict[str, Any] = {}
    for number, changed in sorted(FORMER_DEFAULTS.items(), reverse=True):
        defaults |= changed if number > rules else {}
    return defaults


def stored_value(name: str, stored: Mapping[str, Any], rules: int) -> Any:
    """A flag's value in a stored run, which may be older than the flag."""
    return stored.get(name, former_defaults(rules).get(name, FLAGS[name].default))


def as_begun(settings: Settings, stored: Mapping[str, Any], rules: int) -> Settings:
    """The settings by which a stored run goes on: its rules, and its release's default for each flag left open."""
    given = settings.to_flat()
    former = {
        name: value
        for name, value in former_defaults(rules).items()
        if given[name] == FLAGS[name].default != stored_value(name, stored, rules)
    }
    return settings.replace(**former, rules=rules)


def adapts_misnamed_layers(rules: int) -> bool:
    """Whether `all-linear` takes in the layers whose adapters peft can't load again, as in the first release."""
    return rules == 1


def may_have_had_damaged_base(stored: Mapping[str, Any], rules: int, progress: Progress) -> bool:
    """Whether FSDP2 rewrote the run's packed weights, if it ran on GPUs. A checkpoint doesn't name its devices."""
    is_packed_in_16_bits = stored["quantization"] != "none" and stored["dtype"] != "float32"
    return (
        rules < 3
        and is_packed_in_16_bits
        and progress.strategy in ("fsdp", "hsdp")
        and progress.world_size > 1
    )
