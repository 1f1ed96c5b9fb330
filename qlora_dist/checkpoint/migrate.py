"""What earlier releases stored differently, and how their runs and adapters go on today.

`migrate_record` is applied whenever a run's record is read, so all other code sees today's format. One thing can't be
migrated: a resumed run must get the tokens and scores that it began with. So the data code and the metrics keep their
former behaviour under `DataSettings.has_legacy_rules`. This module imports no torch.
"""

import copy
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_dist.config.data import is_null_string
from qlora_dist.config.settings import Settings
from qlora_dist.models.source import find_token_id, find_vocab_entry, is_one_token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

FORMER_DEFAULTS: dict[int, dict[str, Any]] = {
    3: {
        "exact_context": False,
        "learning_rate": 2e-4,
        "router_aux_loss_coef": 0.0,
    },
}
"""For each number of `DATA_RULES_VERSION`: the flags whose default changed with it, and what runs did before.

A new flag belongs here too, unless its default gives what runs did without it.
"""


def migrate_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a stored qlora_dist.json as today's release would have written them."""
    fields = copy.deepcopy(dict(stored))
    if fields.pop("format_version") == 1:
        # Format 1 has its notes among the settings. The first release wrote none.
        fields["notes"] = {"data_rules": 1, **fields["settings"].pop("notes", {})}
        fields["prompt_format"].setdefault("rules", 2)
    for name, value in former_defaults(fields["notes"]["data_rules"]).items():
        fields["settings"].setdefault(name, value)
    fields["settings"].setdefault("base_matmul", "exact")
    return fields


def former_defaults(rules: int) -> dict[str, Any]:
    """Return the defaults of a run begun under `rules`, where they aren't today's."""
    defaults: dict[str, Any] = {}
    for number, changed in sorted(FORMER_DEFAULTS.items(), reverse=True):
        defaults |= changed if number > rules else {}
    return defaults


def settings_for_resume(settings: Settings, stored: Mapping[str, Any], rules: int) -> Settings:
    """Give `settings` a stored run's data rules, and its release's default for each flag left open."""
    given = settings.to_flat()
    changed = former_defaults(rules)
    # A default may depend on other flags, as the learning rate does on the objective and the rank.
    defaults = Settings.from_flat({name: it for name, it in given.items() if name not in changed}).to_flat()
    former = {
        name: value
        for name, value in changed.items()
        if given[name] == defaults[name] != value and stored.get(name, value) == value
    }
    if former:
        kept = ", ".join(f"--{name} {json.dumps(value)}" for name, value in former.items())
        logger.info(f"The run keeps the defaults of the release that began it: {kept}.")
    return settings.replace(**former, rules=rules)


def settings_for_evaluation(settings: Settings, stored: Mapping[str, Any], rules: int) -> Settings:
    """Give `settings` a stored run's data rules, so that they make the tokens and held-out rows that it had."""
    settings = settings.replace(rules=rules)
    # Under those rules, "none" would be read as a system prompt with that text.
    asks_for_none = is_null_string(settings.data.system_prompt) and not is_null_string(
        stored.get("system_prompt")
    )
    return (
        settings.replace(system_prompt=None) if settings.data.has_legacy_rules and asks_for_none else settings
    )


def adapts_misnamed_layers(rules: int) -> bool:
    """Whether `all-linear` takes in the layers whose adapters peft can't load again, as in the first release."""
    return rules == 1


def warn_of_damaged_base(stored: Mapping[str, Any], rules: int, strategy: str, world_size: int) -> None:
    """Warn if FSDP2 rewrote a resumed run's packed weights, as it did on GPUs. A checkpoint names no devices."""
    is_packed_in_16_bits = stored["quantization"] != "none" and stored["dtype"] != "float32"
    if rules < 3 and is_packed_in_16_bits and strategy in ("fsdp", "hsdp") and world_size > 1:
        logger.warning(
            "An earlier release began this run under FSDP. If that was on GPUs, it trained against a damaged base."
            "\nFix: Then start afresh with --resume never. CHANGELOG.md says how to tell."
        )


def rebuild_legacy_tokenizer(
    folder: Path, rules: int, published: "PreTrainedTokenizerBase", added: Sequence[str]
) -> "PreTrainedTokenizerBase | None":
    """Return the tokenizer of a first-release run that added tokens, or None for any other run.

    That release saved no tokenizer in its checkpoints, and elsewhere one that makes ordinary tokens special.
    """
    if rules > 1 or not added:
        return None
    tokenizer = copy.deepcopy(published)
    # It made all of them special, but never trained on an ordinary token as a special one. So those stay.
    listed = {name for name in added if find_vocab_entry(published, name) is not None}
    ordinary = {name for name in listed - published.get_added_vocab().keys() if is_one_token(published, name)}
    tokenizer.add_tokens([name for name in added if name not in ordinary], special_tokens=True)
    if new := [name for name in added if find_token_id(published, name) is None]:
        logger.warning(
            f"The release that trained {folder} cut {', '.join(new)} into pieces wherever a row had it."
            " It is one token now, which the model has not learned there."
            "\nFix: Train again, or train further with --init_adapter."
        )
    return tokenizer
