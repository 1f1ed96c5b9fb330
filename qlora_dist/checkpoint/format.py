"""The format of a checkpoint: its run record, its manifest and its tensors."""

import dataclasses
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from qlora_dist.checkpoint.migrate import TrainingState, stored_value
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import json_bytes

FORMAT_VERSION = 1
RUN_RECORD_FILE = "qlora_dist.json"

MANIFEST_FILE = "checkpoint.json"
ADAPTER_FILE = "adapter_model.safetensors"
_TEMPLATES_FOLDER = "additional_chat_templates/"
# An optimizer's tensor is stored as "<plain name>/<key>". No plain name has a slash.
OPTIMIZER_STATE_SEPARATOR = "/"


@dataclass(frozen=True, kw_only=True)
class Notes:
    """What the first release didn't record. Stored among the settings, where it ignores what it doesn't know."""

    data_rules: int = 1
    """The `DATA_RULES_VERSION` of the release that began the run."""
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
            "data_fingerprint": "the training data gives other tokens or images",
            "eval_fingerprint": "the held-out data gives other tokens or images",
        }
        return lines + [line for name, line in contents.items() if getattr(self, name) != getattr(now, name)]


def read_run_record(folder: Path) -> RunRecord | None:
    """None for a folder that we didn't write, such as an adapter from plain peft."""
    path = folder / RUN_RECORD_FILE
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


class CorruptCheckpointError(Exception):
    pass


@dataclass(frozen=True)
class CheckpointManifest:
    progress: TrainingState
    files: dict[str, str]
    """The SHA-256 of every other file."""
    has_optimizer: bool = True

    @property
    def identity(self) -> list[tuple[str, str]]:
        """What the copies on several disks have in common. Their timings differ."""
        return sorted(
            (name, digest)
            for name, digest in self.files.items()
            if name.endswith(".safetensors") or name == RUN_RECORD_FILE
        )

    def to_bytes(self) -> bytes:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        return json_bytes({**content, "sha256": _json_sha256(content)})


def _json_sha256(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> CheckpointManifest:
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        refuse_newer_format(content["format_version"], folder)
        is_whole = content.pop("sha256") == _json_sha256(content)
    except (OSError, ValueError, KeyError, TypeError):
        raise CorruptCheckpointError(f"{MANIFEST_FILE} is missing or unreadable") from None
    if not is_whole or any(
        Path(name).name != name.removeprefix(_TEMPLATES_FOLDER) for name in content["files"]
    ):
        raise CorruptCheckpointError(f"{MANIFEST_FILE} fails its checksum")
    return CheckpointManifest(
        TrainingState(**content["progress"]), content["files"], content["has_optimizer"]
    )


def find_checkpoint_damage(folder: Path, share: slice = slice(None)) -> str | None:
    """Check the manifest and this `share` of the files, so that ranks can split the reading."""
    try:
        files = sorted(read_manifest(folder).files.items())
    except CorruptCheckpointError as damage:
        return str(damage)
    return find_changed_file(folder, dict(files[share]))


def find_changed_file(folder: Path, digests: Mapping[str, str]) -> str | None:
    """What is wrong with the first of these files that lacks its SHA-256."""
    for name, digest in digests.items():
        try:
            if file_digest(folder / name) != digest:
                return f"{name} fails its checksum"
        except OSError as error:
            return f"{name} can't be read ({error.strerror})"
    return None


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def list_checkpoints(output_dir: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", path.name) for path in output_dir.iterdir())
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))


def read_checkpoint_tensors(folder: Path) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each trainable tensor, by name, with its optimizer state. The tensors map the files."""
    places: dict[str, dict[str, Path]] = defaultdict(dict)
    for file_name in read_manifest(folder).files:
        if file_name.endswith(".safetensors"):
            with safe_open(folder / file_name, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    places[key.partition(OPTIMIZER_STATE_SEPARATOR)[0]][key] = folder / file_name
    for name, keys in sorted(places.items()):
        tensors: dict[str, Tensor] = {}
        for path in set(keys.values()):
            with safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in keys if keys[key] == path}
        weight = tensors.pop(name)
        yield (
            name,
            weight,
            {key.partition(OPTIMIZER_STATE_SEPARATOR)[2]: tensors[key] for key in sorted(tensors)},
        )
