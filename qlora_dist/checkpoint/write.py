"""Write a checkpoint: into a hidden folder, read back, renamed, and only then the old ones go."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.checkpoint import stored
from qlora_dist.checkpoint.folder import RunFolder, partial_path
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.written import foreign_entries, remove_files, unedited
from qlora_dist.errors import ExplainedError
from qlora_dist.model.adapters.lora import bound_to_class
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime.files import json_bytes, remove, replace_durably, write_durably

# With its two moments, this many elements make a file of 1.5 GiB.
_SHARD_ELEMENTS = 2**27


class CheckpointWriter:
    def __init__(
        self,
        folder: RunFolder,
        strategy: Strategy,
        trainable: Mapping[str, nn.Parameter],
        *,
        is_adapter: bool,
        keep: int,
        with_optimizer: bool = True,
    ) -> None:
        self._folder, self._strategy, self.trainable = folder, strategy, trainable
        self._is_adapter, self._keep, self._with_optimizer = is_adapter, keep, with_optimizer
        self._ranks = folder.ranks
        self.constant_files: dict[str, bytes] = {}
        """They go into every checkpoint."""

    def save(self, progress: Progress, small_files: Mapping[str, bytes]) -> Path:
        """All ranks call this. `small_files` go in beside the tensors."""
        target = self._folder.path / stored.checkpoint_name(progress.step)
        partial, is_writer = partial_path(target), self._folder.is_writer
        with self._on_every_disk(target):
            if is_writer:
                partial.mkdir()
        digests = self._write_adapter(target) if self._is_adapter else self._write_shards(target)
        with self._on_every_disk(target):
            if is_writer:
                for name, content in {**self.constant_files, **small_files}.items():
                    digests[name] = _write_checked(partial / name, content)
                manifest = stored.Manifest(progress, digests, self._with_optimizer)
                _write_checked(partial / stored.MANIFEST_FILE, manifest.to_bytes())
                replace_durably(partial, target)
        if is_writer and self._keep:
            remove_oldest(self._folder.path, self._keep)
        return target

    @contextlib.contextmanager
    def _on_every_disk(self, target: Path) -> Iterator[None]:
        """No rank goes on unless every rank's writing worked. If one failed, the space is given back."""
        fault = None
        try:
            yield
        except OSError as error:
            fault = error
        if not self._ranks.max(fault is not None)[0]:
            return
        if self._folder.is_writer:
            shutil.rmtree(partial_path(target), ignore_errors=True)
        self._ranks.barrier()
        if fault:
            raise ExplainedError(
                f"Can't write {target}: {fault.strerror}. Any earlier checkpoints are whole.",
                "Free some space or mend the disk, then run the same command again.",
            ) from fault
        self._ranks.barrier()  # The rank that failed never comes: its report ends the job.

    def _write_adapter(self, target: Path) -> dict[str, str]:
        tensors = self._collect(list(self.trainable), keep=self._folder.is_writer)
        files = {}
        if self._folder.is_writer:
            files[stored.ADAPTER_FILE] = {name: tensors.pop(name) for name in self.trainable}
            if self._with_optimizer:
                files["optimizer.safetensors"] = tensors
        return self._write_tensors(target, files)

    def _write_shards(self, target: Path) -> dict[str, str]:
        """In rounds: each rank collects one file's tensors, then all write at once."""
        rank, world_size = self._ranks.rank, self._ranks.world_size
        groups = list(self._groups())
        digests: dict[str, str] = {}
        for first in range(0, len(groups), world_size):
            own: dict[str, Tensor] = {}
            for writer, names in enumerate(groups[first : first + world_size]):
                own |= self._collect(names, keep=writer == rank)
            name = f"shard-{first + rank + 1:05d}-of-{len(groups):05d}.safetensors"
            digests |= self._write_tensors(target, {name: own} if own else {})
        return {name: digest for theirs in self._ranks.gather(digests) for name, digest in theirs.items()}

    def _write_tensors(self, target: Path, files: dict[str, dict[str, Tensor]]) -> dict[str, str]:
        digests = {}
        with self._on_every_disk(target):
            for name, tensors in files.items():
                digests[name] = _write_checked(partial_path(target) / name, tensor_bytes(tensors))
        return digests

    def _groups(self) -> Iterator[list[str]]:
        sizes = {name: self._strategy.shape(tensor).numel() for name, tensor in self.trainable.items()}
        limit = min(_SHARD_ELEMENTS, sum(sizes.values()) / self._ranks.world_size)
        names: list[str] = []
        for name, size in sizes.items():
            if names and sum(sizes[other] for other in names) + size > limit:
                yield names
                names = []
            names.append(name)
        yield names

    def _collect(self, names: list[str], *, keep: bool) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = {}
        for name in names:
            self._ranks.watchdog.tick()
            tensors = {name: self._strategy.gather(self.trainable[name])}
            state = self._strategy.gather_state(self.trainable[name]) if self._with_optimizer else {}
            tensors |= {f"{name}{stored.STATE_SEPARATOR}{key}": value for key, value in state.items()}
            if keep:
                kept |= {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}
        return kept


def remove_oldest(output_dir: Path, keep: int) -> None:
    """Remove what we wrote of all but `keep` checkpoints. Another trainer's stay, and so do a user's files."""
    ours = {}
    for path in stored.list_checkpoints(output_dir).values():
        with contextlib.suppress(stored.Damaged):
            ours[path] = stored.read_manifest(path).files
    for old, digests in list(ours.items())[:-keep]:
        names = [*unedited(old, digests, stored.MANIFEST_FILE), stored.MANIFEST_FILE]
        if old.is_symlink() or not foreign_entries(old, names):
            remove(old.rename(partial_path(old)))
        else:
            remove_files(old, names)


def tensor_bytes(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def adapter_config_bytes(lora_config: LoraConfig, model: PreTrainedModel) -> bytes:
    """`model` is the skeleton that it adapts."""
    fields = bound_to_class(lora_config, model).to_dict() | {"inference_mode": True}
    return json_bytes(json.loads(json.dumps(fields, default=sorted, sort_keys=True)))


def _write_checked(path: Path, content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()
    path.parent.mkdir(exist_ok=True)
    write_durably(path, content)
    if stored.file_digest(path) != digest:
        raise OSError(0, f"{path.name} read back differently")
    return digest
