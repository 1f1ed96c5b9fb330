"""A run's identity: the settings, data and base model that fix its result. Stored beside each adapter."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qlora_dist.checkpoint.migrate import stored_value
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import json_bytes

FORMAT_VERSION = 1
RECORD_FILE = "qlora_dist.json"


@dataclass(frozen=True, kw_only=True)
class Notes:
    """What the first release didn't record. Stored among the settings, where it ignores what it doesn't know."""

    data_rules: int = 1
    """The `DATA_RULES` of the release that began the run."""
    is_max_length_given: bool = False
    first_adapter_digest: str | None = None
    first_adapter_path: str | None = None
    """In a preference run, whose reference it is: in full, to be found from any working folder."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    base_model: str
    model_fingerprint: str
    data_fingerprint: str
    eval_fingerprint: str | None
    start_date: str
    prompt_format: dict[str, Any]
    notes: Notes = Notes()

    def to_bytes(self) -> bytes:
        fields = dataclasses.asdict(self)
        fields["settings"]["notes"] = fields.pop("notes")
        return json_bytes(fields)

    def has_other_tokens(self, now: "RunRecord") -> bool:
        return (self.data_fingerprint, self.eval_fingerprint) != (now.data_fingerprint, now.eval_fingerprint)

    def differences(self, now: "RunRecord") -> list[str]:
        """What `now` changes of this stored run."""
        stored = {name: stored_value(name, self.settings, self.notes.data_rules) for name in now.settings}
        before, after = json.loads(json.dumps([stored, now.settings]))
        for it in (before, after):
            it["chat_template_kwargs"] = it.get("chat_template_kwargs") or None
        # What only follows from another difference would send the user to the wrong flag.
        is_length_given = self.notes.is_max_length_given or now.notes.is_max_length_given
        if self.has_other_tokens(now) and not is_length_given:
            del after["max_length"]
        if all(it["lora_alpha"] in (None, 2 * it["lora_r"]) for it in (before, after)):
            del after["lora_alpha"]
        if before["init_adapter"] and after["init_adapter"]:
            del after["init_adapter"]  # It may have moved; its content is compared.
        lines = [
            f"--{name} was {before[name]}, and is now {value}"
            for name, value in after.items()
            if before[name] != value
        ]
        contents = {
            "model_fingerprint": f"the base model's weights or config differ from those of {self.base_model}",
            "data_fingerprint": "the training data gives other tokens or pictures",
            "eval_fingerprint": "the held-out data gives other tokens or pictures",
        }
        return lines + [line for name, line in contents.items() if getattr(self, name) != getattr(now, name)]


def read_record(folder: Path) -> RunRecord | None:
    """None for a folder that we didn't write, such as an adapter from plain peft."""
    path = folder / RECORD_FILE
    if not path.is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        refuse_newer_format(fields["format_version"], folder)
        notes = fields["settings"].pop("notes", {})
        known = {name: notes[name] for name in vars(Notes()) if name in notes}
        return RunRecord(**fields, notes=Notes(**known))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged: {error}", "Restore it from one of the run's checkpoints."
        ) from None


def refuse_newer_format(version: int, folder: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}.",
            "Upgrade qlora-dist.",
        )
