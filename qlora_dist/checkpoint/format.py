"""The format of a checkpoint: its run record, its training state and its manifest. It imports no torch."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qlora_dist.checkpoint.migrate import migrate_record
from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.config.settings import FLAG_FIELDS
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import file_digest, json_bytes

FORMAT_VERSION = 2
RUN_RECORD_FILE = "qlora_dist.json"
MANIFEST_FILE = "checkpoint.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
_TEMPLATES_FOLDER = "additional_chat_templates/"
# An optimizer's tensor is stored as "<plain name>/<key>". No plain name has a slash.
OPTIMIZER_STATE_SEPARATOR = "/"


@dataclass(frozen=True, kw_only=True)
class Notes:
    """What a run records about its start, besides its settings."""

    data_rules: int = DATA_RULES_VERSION
    """The `DATA_RULES_VERSION` of the release that began the run."""
    is_max_length_given: bool = False
    first_adapter_digest: str | None = None
    first_adapter_path: str | None = None
    """In a run whose reference it is: in full, to be found from any working folder."""
    choices: dict[str, Any] | None = None
    """The fields of its `Choices`. With no --choices, its answers if those are plainly labels."""
    teacher_fingerprint: str | None = None
    """Of a teacher's weights and its prompts."""
    teacher_path: str | None = None
    """--teacher_model in full, to be found from any working folder."""
    retain_fingerprint: str | None = None
    """Of the tokens of --retain_dataset."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of qlora_dist.json: the settings, data and base model that fix a run's result."""

    settings: dict[str, Any]
    base_model: str
    model_fingerprint: str
    data_fingerprint: str
    eval_fingerprint: str | None
    start_date: str
    prompt_format: dict[str, Any]
    notes: Notes = Notes()

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    def has_other_tokens(self, now: "RunRecord") -> bool:
        return (self.data_fingerprint, self.eval_fingerprint) != (now.data_fingerprint, now.eval_fingerprint)

    def differences(self, now: "RunRecord") -> list[str]:
        """List what `now` changes of this stored run, a line each."""
        stored = {name: self.settings.get(name, FLAG_FIELDS[name].default) for name in now.settings}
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
        if self.notes.teacher_fingerprint != now.notes.teacher_fingerprint and not self.has_other_tokens(now):
            lines.append(
                f"the teacher's weights or its prompts differ from those of {self.notes.teacher_path}"
            )
        if (retained := self.notes.retain_fingerprint) != now.notes.retain_fingerprint:
            change = "gives other tokens" if now.notes.retain_fingerprint else "is left out"
            lines.append(f"--retain_dataset {change if retained else 'is new'}")
        contents = {
            "model_fingerprint": f"the base model's weights or config differ from those of {self.base_model}",
            "data_fingerprint": "the training data gives other tokens or images",
            "eval_fingerprint": "the held-out data gives other tokens or images",
        }
        return lines + [line for name, line in contents.items() if getattr(self, name) != getattr(now, name)]


def read_run_record(folder: Path) -> RunRecord | None:
    """Read and migrate a folder's run record. None if it has none, as an adapter from plain peft."""
    path = folder / RUN_RECORD_FILE
    if not path.is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        _refuse_newer_format(fields["format_version"], folder)
        fields = migrate_record(fields)
        fields["notes"] = Notes(**fields["notes"])
        return RunRecord(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged: {error}", "Restore it from one of the run's checkpoints."
        ) from None


def _refuse_newer_format(version: int, folder: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}.",
            "Upgrade qlora-dist.",
        )


@dataclass
class TrainingState:
    """How far a run has come. With the tensors, this is all that a resume needs."""

    step: int = 0
    """Finished updates. With the seed it fixes the data, the learning rate and all random state."""
    tokens: int = 0
    train_seconds: float = 0.0
    loss_sum: float = 0.0
    loss_count: int = 0
    unlogged_losses: list[float] = field(default_factory=list)
    skipped_updates: int = 0
    failures_in_a_row: int = 0
    loss_scale: float | None = None
    loss_scale_good_updates: int = 0
    eval_step: int | None = None
    eval_loss: float | None = None
    best_eval_loss: float | None = None
    world_size: int = 1
    strategy: str = "single"
    micro_batch: list[int | None] = field(default_factory=list)
    """Its limits on tokens and examples, which with the ranks fix dropout's masks."""
    resumed_at: list[int] = field(default_factory=list)

    def count_update(self, loss: float, tokens: int) -> None:
        self.step += 1
        self.tokens += tokens
        if math.isfinite(loss):
            self.loss_sum += loss
            self.loss_count += 1
            self.unlogged_losses.append(loss)

    def count_evaluation(self, loss: float) -> None:
        self.eval_step, self.eval_loss = self.step, loss if math.isfinite(loss) else None
        if self.eval_loss is not None:
            self.best_eval_loss = min(loss, math.inf if self.best_eval_loss is None else self.best_eval_loss)

    @property
    def mean_loss(self) -> float | None:
        return self.loss_sum / self.loss_count if self.loss_count else None


class CorruptCheckpointError(Exception):
    """A checkpoint's manifest is missing, unreadable or altered."""


@dataclass(frozen=True)
class CheckpointManifest:
    """The content of checkpoint.json: the training state, and a checksum of each file."""

    progress: TrainingState
    files: dict[str, str]
    """The SHA-256 of every other file."""
    has_optimizer: bool = True

    @property
    def content_digests(self) -> list[tuple[str, str]]:
        """The checksums that all disks' copies share. Other files hold timings, which differ."""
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


def read_manifest(folder: Path) -> CheckpointManifest:
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        _refuse_newer_format(content["format_version"], folder)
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
    """Describe the first damage to a checkpoint. Ranks can split the reading, each a `share` of the files."""
    try:
        files = sorted(read_manifest(folder).files.items())
    except CorruptCheckpointError as damage:
        return str(damage)
    return find_changed_file(folder, dict(files[share]))


def find_changed_file(folder: Path, digests: Mapping[str, str]) -> str | None:
    """Describe the first of these files that is unreadable or has another SHA-256."""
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
    """Return the checkpoint folders by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", path.name) for path in output_dir.iterdir())
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))
