"""A checkpoint on disk: its manifest, its check, and reading its tensors. docs/resuming.md has the format."""

import dataclasses
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import FORMAT_VERSION, RECORD_FILE, refuse_newer_format
from qlora_dist.runtime.files import json_bytes

MANIFEST_FILE = "checkpoint.json"
ADAPTER_FILE = "adapter_model.safetensors"
_TEMPLATES_FOLDER = "additional_chat_templates/"
# An optimizer's tensor is stored as "<plain name>/<key>". No plain name has a slash.
STATE_SEPARATOR = "/"


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    files: dict[str, str]
    """The SHA-256 of every other file."""
    has_optimizer: bool = True

    @property
    def identity(self) -> list[tuple[str, str]]:
        """What the copies on several disks have in common. Their timings differ."""
        return sorted(
            (name, digest)
            for name, digest in self.files.items()
            if name.endswith(".safetensors") or name == RECORD_FILE
        )

    def to_bytes(self) -> bytes:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        return json_bytes({**content, "sha256": _digest_of(content)})


def _digest_of(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        refuse_newer_format(content["format_version"], folder)
        is_whole = content.pop("sha256") == _digest_of(content)
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST_FILE} is missing or unreadable") from None
    if not is_whole or any(
        Path(name).name != name.removeprefix(_TEMPLATES_FOLDER) for name in content["files"]
    ):
        raise Damaged(f"{MANIFEST_FILE} fails its checksum")
    return Manifest(Progress(**content["progress"]), content["files"], content["has_optimizer"])


def find_damage(folder: Path, share: slice = slice(None)) -> str | None:
    """Check the manifest and this `share` of the files, so that ranks can split the reading."""
    try:
        files = sorted(read_manifest(folder).files.items())
    except Damaged as damage:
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


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each trainable tensor, by name, with its optimizer state. The tensors map the files."""
    places: dict[str, dict[str, Path]] = defaultdict(dict)
    for file_name in read_manifest(folder).files:
        if file_name.endswith(".safetensors"):
            with safe_open(folder / file_name, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    places[key.partition(STATE_SEPARATOR)[0]][key] = folder / file_name
    for name, keys in sorted(places.items()):
        tensors: dict[str, Tensor] = {}
        for path in set(keys.values()):
            with safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in keys if keys[key] == path}
        weight = tensors.pop(name)
        yield name, weight, {key.partition(STATE_SEPARATOR)[2]: tensors[key] for key in sorted(tensors)}
