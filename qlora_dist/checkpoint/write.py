"""Writes checkpoints, the best weights and the final adapter, each whole or not at all."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.checkpoint.folder import (
    BEST_FOLDER,
    CHECKSUMS_FILE,
    DISCARDED_BEST_FOLDER,
    RunFolder,
    find_checksum_mismatch,
    find_user_files,
    read_checksums,
    remove_files,
    serialize_checksums,
    staging_folder,
    staging_path,
    unmodified_files,
)
from qlora_dist.checkpoint.format import (
    ADAPTER_FILE,
    MANIFEST_FILE,
    OPTIMIZER_STATE_SEPARATOR,
    CheckpointManifest,
    CorruptCheckpointError,
    checkpoint_name,
    file_digest,
    list_checkpoints,
    read_manifest,
)
from qlora_dist.checkpoint.migrate import TrainingState
from qlora_dist.distributed.strategy import Strategy
from qlora_dist.errors import ExplainedError
from qlora_dist.models.load import WeightReader
from qlora_dist.models.lora import bind_config_to_model_class
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.save import WeightWriter, stored_names_by_block
from qlora_dist.runtime.files import json_bytes, remove, replace_durably, write_atomically, write_durably

logger = logging.getLogger(__name__)

# With its two moments, this many elements make a file of 1.5 GiB.
_SHARD_ELEMENTS = 2**27

EVALUATION_FILE = "evaluation.json"
_BEST_METADATA_FILES = (CHECKSUMS_FILE, EVALUATION_FILE)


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

    def save(self, progress: TrainingState, small_files: Mapping[str, bytes]) -> Path:
        """All ranks call this. `small_files` go in beside the tensors."""
        target = self._folder.path / checkpoint_name(progress.step)
        partial, is_writer = staging_path(target), self._folder.is_writer
        with self._on_every_disk(target):
            if is_writer:
                partial.mkdir()
        digests = self._write_adapter(target) if self._is_adapter else self._write_shards(target)
        with self._on_every_disk(target):
            if is_writer:
                for name, content in {**self.constant_files, **small_files}.items():
                    digests[name] = _write_and_verify(partial / name, content)
                manifest = CheckpointManifest(progress, digests, self._with_optimizer)
                _write_and_verify(partial / MANIFEST_FILE, manifest.to_bytes())
                replace_durably(partial, target)
        if is_writer and self._keep:
            rotate_checkpoints(self._folder.path, self._keep)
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
            shutil.rmtree(staging_path(target), ignore_errors=True)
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
            files[ADAPTER_FILE] = {name: tensors.pop(name) for name in self.trainable}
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
                digests[name] = _write_and_verify(staging_path(target) / name, serialize_tensors(tensors))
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
            tensors |= {f"{name}{OPTIMIZER_STATE_SEPARATOR}{key}": value for key, value in state.items()}
            if keep:
                kept |= {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}
        return kept


def rotate_checkpoints(output_dir: Path, keep: int) -> None:
    """Remove what we wrote of all but `keep` checkpoints. Another trainer's stay, and so do a user's files."""
    ours = {}
    for path in list_checkpoints(output_dir).values():
        with contextlib.suppress(CorruptCheckpointError):
            ours[path] = read_manifest(path).files
    for old, digests in list(ours.items())[:-keep]:
        names = [*unmodified_files(old, digests, MANIFEST_FILE), MANIFEST_FILE]
        if old.is_symlink() or not find_user_files(old, names):
            remove(old.rename(staging_path(old)))
        else:
            remove_files(old, names)


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def serialize_adapter_config(lora_config: LoraConfig, model: PreTrainedModel) -> bytes:
    """`model` is the skeleton that it adapts."""
    fields = bind_config_to_model_class(lora_config, model).to_dict() | {"inference_mode": True}
    return json_bytes(json.loads(json.dumps(fields, default=sorted, sort_keys=True)))


def _write_and_verify(path: Path, content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()
    path.parent.mkdir(exist_ok=True)
    write_durably(path, content)
    if file_digest(path) != digest:
        raise OSError(0, f"{path.name} read back differently")
    return digest


def publish(folder: RunFolder, write: Callable[[Path | None], None]) -> None:
    """All ranks call `write`; the writers with a hidden folder, whose files appear once all are whole."""
    if not folder.is_writer:
        write(None)
        return
    with staging_folder(folder.path / "final") as partial:
        write(partial)
        paths = sorted(partial.iterdir())
        taken = [folder.path / path.name for path in paths if os.path.lexists(folder.path / path.name)]
        folder.move_aside(taken, "replaced")
        write_atomically(
            folder.path / CHECKSUMS_FILE, serialize_checksums(partial, folder.ranks.watchdog.tick)
        )
        for path in paths:
            replace_durably(path, folder.path / path.name)
        partial.rmdir()


def write_adapter(
    target: Path | None, strategy: Strategy, trainable: Mapping[str, nn.Parameter], meta_model: MetaModel
) -> None:
    """Gathers the trainable tensors alone, never the frozen base."""
    assert meta_model.lora_config
    tensors = {}
    for name, tensor in trainable.items():
        whole = strategy.gather(tensor)
        if target is not None:
            tensors[name] = whole.to("cpu", copy=True)
    if target is not None:
        write_durably(target / ADAPTER_FILE, serialize_tensors(tensors))
        write_durably(
            target / "adapter_config.json", serialize_adapter_config(meta_model.lora_config, meta_model.bare)
        )


def write_full_model(
    target: Path | None,
    strategy: Strategy,
    trainable: Mapping[str, nn.Parameter],
    meta_model: MetaModel,
    reader: WeightReader,
) -> None:
    """In the compute type, which is the model that was evaluated. A rank holds one file's worth at a time."""
    writer = None if target is None else WeightWriter(target, meta_model.bare, reader)
    untrained = meta_model.bare.state_dict()
    for names in stored_names_by_block(meta_model.bare):
        strategy.ranks.watchdog.tick()
        block = {}
        for name in names:
            if name in trainable:
                whole = meta_model.tensor_for_export(name, strategy.gather(trainable[name]))
                dtype = meta_model.storage.dtype(name, trainable=False, stored=whole.dtype)
                block[name] = whole.to("cpu", dtype, copy=True) if writer else whole
            elif writer:
                block[name] = (
                    reader.read_tensor(name).to(reader.dtype(name), copy=True)
                    if name in reader
                    else untrained[name]
                )
        if writer:
            writer.add(block)
    if writer:
        writer.close()


def read_best_step(folder: Path) -> int | None:
    """The update whose weights a folder like best/ holds. None if we didn't write it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / EVALUATION_FILE).read_bytes())["step"])
    return None


def list_best_folders(run: Path) -> dict[Path, int]:
    """best/ and the hidden ones, with their steps."""
    paths = [run / BEST_FOLDER, *sorted(run.glob(f".{BEST_FOLDER}-[0-9]*"))]
    return {path: step for path in paths if (step := read_best_step(path)) is not None}


@dataclass(frozen=True)
class BestModelFolder:
    folder: RunFolder

    @property
    def path(self) -> Path:
        return self.folder.path / BEST_FOLDER

    def replace(self, line: Mapping[str, object], write: Callable[[Path | None], None]) -> None:
        """All ranks call `write`, the writers with a folder. `line` is the evaluation's, as in metrics.jsonl."""
        if not self.folder.is_writer:
            write(None)
            return
        with staging_folder(self.path) as partial:
            write(partial)
            write_durably(
                partial / CHECKSUMS_FILE, serialize_checksums(partial, self.folder.ranks.watchdog.tick)
            )
            write_durably(partial / EVALUATION_FILE, json_bytes(line))
            self._put_in_place(partial)

    def bring_back(self, step: int | None, elsewhere: Path | None) -> bool:
        """Make best/ that of `step`, on every disk. Returns whether it is. `elsewhere` is another run's folder."""
        ranks = self.folder.ranks
        found = None
        if self.folder.is_writer:
            places = list_best_folders(self.folder.path) | (list_best_folders(elsewhere) if elsewhere else {})
            found = next((it for it in places if places[it] == step and not find_checksum_mismatch(it)), None)
            if found and found.parent == self.folder.path:
                self._put_in_place(found)
                found = self.path
            else:
                self._hide()
        holders = [rank for rank, has_it in enumerate(ranks.gather(bool(found))) if has_it]
        lacks_it = self.folder.is_writer and found != self.path
        if holders and ranks.max(lacks_it)[0]:
            self._copy(found, holders[0], lacks_it)
        return bool(holders)

    def forget_all_but(self, steps: Collection[int | None]) -> None:
        """Of the hidden ones."""
        for path, step in list_best_folders(self.folder.path).items() if self.folder.is_writer else ():
            if path != self.path and step not in steps:
                self._discard(path)

    def _put_in_place(self, source: Path) -> None:
        if source != self.path:
            is_same_step = read_best_step(self.path) == read_best_step(
                source
            )  # It is damaged, or is being written again.
            hidden = self._hide(ending="-old" * is_same_step)
            replace_durably(source, self.path)
            if hidden and is_same_step:
                self._discard(hidden)
        self._return_users_files()

    def _return_users_files(self) -> None:
        """What a user put in best/ stays there. After a kill it may be in any of the hidden ones."""
        for hidden in list_best_folders(self.folder.path):
            if hidden == self.path or hidden.is_symlink():
                continue
            for entry in find_user_files(hidden, [*(read_checksums(hidden) or ()), *_BEST_METADATA_FILES]):
                target = self.path / entry.relative_to(hidden)
                if (
                    read_best_step(self.path) is not None
                    and target.parent.is_dir()
                    and not os.path.lexists(target)
                ):
                    entry.rename(target)

    def _discard(self, hidden: Path) -> None:
        """Remove what we wrote. Anything else that can't go back to best/, such as an edited GPU, is moved aside."""
        self._return_users_files()
        own = [*unmodified_files(hidden, read_checksums(hidden) or {}, CHECKSUMS_FILE), *_BEST_METADATA_FILES]
        if hidden.is_symlink() or not find_user_files(hidden, own):
            remove(hidden.rename(staging_path(self.path.with_name(DISCARDED_BEST_FOLDER))))
            return
        aside = self.folder.free_name("replaced") / BEST_FOLDER
        aside.parent.mkdir()
        remove_files(hidden.rename(aside), own)
        logger.warning(f"The files that you changed or added in an earlier {self.path} are in {aside}.")

    def _hide(self, ending: str = "") -> Path | None:
        if (step := read_best_step(self.path)) is None:
            self.folder.move_aside([self.path] if os.path.lexists(self.path) else [], "replaced")
            return None
        hidden = self.path.with_name(f".{BEST_FOLDER}-{step}{ending}")
        if os.path.lexists(hidden):
            self._discard(hidden)
        return self.path.rename(hidden)

    def _copy(self, source: Path | None, holder: int, lacks_it: bool) -> None:
        ranks = self.folder.ranks
        held = source if ranks.rank == holder else None
        names = ranks.broadcast(
            [*(read_checksums(held) or ()), CHECKSUMS_FILE, EVALUATION_FILE] if held else [], holder
        )
        with staging_folder(self.path) if lacks_it else contextlib.nullcontext() as partial:
            for name in names:
                ranks.watchdog.tick()
                content = (held / name).read_bytes() if held else b""
                content = content if self.folder.is_shared else ranks.broadcast(content, holder)
                if partial:
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    write_durably(partial / name, content)
            if partial:
                self._put_in_place(partial)
