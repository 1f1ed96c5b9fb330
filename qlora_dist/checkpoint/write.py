"""Writes checkpoints, the best weights and the final adapter, each whole or not at all."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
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
    staging_folder,
    staging_path,
    unmodified_files,
    write_checksums,
)
from qlora_dist.checkpoint.format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    MANIFEST_FILE,
    OPTIMIZER_STATE_SEPARATOR,
    CheckpointManifest,
    CorruptCheckpointError,
    TrainingState,
    checkpoint_name,
    list_checkpoints,
    read_manifest,
)
from qlora_dist.distributed.ranks import Ranks, first_rank_on_each_disk
from qlora_dist.distributed.strategy import Strategy
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.models.load import WeightReader
from qlora_dist.models.lora import bind_config_to_model_class
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.save import WeightWriter, stored_names_by_block
from qlora_dist.result import METRICS_FILE
from qlora_dist.runtime.files import file_digest, json_bytes, remove, replace_durably, write_durably

logger = logging.getLogger(__name__)

# With its two moments, this many elements make a file of 1.5 GiB.
_SHARD_ELEMENTS = 2**27

EVALUATION_FILE = "evaluation.json"
_BEST_METADATA_FILES = (CHECKSUMS_FILE, EVALUATION_FILE)


def save_state(
    target: Path,
    strategy: Strategy,
    trainable: Mapping[str, nn.Parameter],
    state: TrainingState,
    small_files: Mapping[str, bytes],
    *,
    is_adapter: bool,
) -> None:
    """Write the trainable tensors, their optimizer state and `small_files` as the folder `target`, whole or not at all.

    All ranks call this, and all raise if one fails. It replaces a state that it wrote before, and nothing else.
    """
    ranks, target = strategy.ranks, target.expanduser().resolve()
    if len(set(ranks.gather(target.name))) > 1:
        raise InputError("The ranks name different folders for one state.", "Give all of them the same.")
    with _writing_on_all_ranks(target, ranks):
        target.parent.mkdir(parents=True, exist_ok=True)
    writers = first_rank_on_each_disk(target.parent, ranks)
    if not is_adapter and set(writers) != {0}:
        raise InputError(
            f"A full fine-tune's state is written by all ranks, but they don't share {target.parent}.",
            "Give a folder on a file system that every node mounts.",
        )
    if not all(ranks.gather(_is_replaceable(target))):
        raise InputError(f"{target} holds other files than a saved state.", "Give a new or empty folder.")
    writer = CheckpointWriter(
        RunFolder(target.parent, ranks, writers), strategy, trainable, is_adapter=is_adapter
    )
    writer.write(target, state, small_files)


def _is_replaceable(target: Path) -> bool:
    """Whether `target` is absent, empty or no more than a saved state. A run's checkpoint has its metrics."""
    if not target.is_dir():
        return not target.exists()
    try:
        manifest = read_manifest(target)
    except CorruptCheckpointError:
        return not any(target.iterdir())
    return not (METRICS_FILE in manifest.files or find_user_files(target, [*manifest.files, MANIFEST_FILE]))


@dataclass
class CheckpointWriter:
    """Writes checkpoints: into a hidden folder, read back, and renamed."""

    folder: RunFolder
    strategy: Strategy
    trainable: Mapping[str, nn.Parameter]
    _: KW_ONLY
    is_adapter: bool
    with_optimizer: bool = True
    constant_files: dict[str, bytes] = field(default_factory=dict)
    """They go into every checkpoint."""

    def save(self, progress: TrainingState, small_files: Mapping[str, bytes]) -> Path:
        """Write checkpoint-STEP, with `small_files` beside the tensors. All ranks call this."""
        target = self.folder.path / checkpoint_name(progress.step)
        self.write(target, progress, {**self.constant_files, **small_files})
        return target

    def write(self, target: Path, progress: TrainingState, small_files: Mapping[str, bytes]) -> None:
        """Write one checkpoint as the folder `target`. All ranks call this."""
        staging, ranks = staging_path(target), self.folder.ranks
        with _writing_on_all_ranks(target, ranks):
            if self.folder.is_writer:
                remove(staging)
                staging.mkdir()
        digests = self._write_adapter(target) if self.is_adapter else self._write_shards(target)
        with _writing_on_all_ranks(target, ranks):
            if self.folder.is_writer:
                for name, content in small_files.items():
                    digests[name] = _write_and_verify(staging / name, content)
                manifest = CheckpointManifest(progress, digests, self.with_optimizer)
                _write_and_verify(staging / MANIFEST_FILE, manifest.to_bytes())
                previous = previous_state_path(target)
                if target.exists() and _is_replaceable(target):
                    remove(previous)
                    target.rename(previous)
                replace_durably(staging, target)
                remove(previous)

    def _write_adapter(self, target: Path) -> dict[str, str]:
        tensors = self._gather_tensors(list(self.trainable), keep=self.folder.is_writer)
        files = {}
        if self.folder.is_writer:
            files[ADAPTER_FILE] = {name: tensors.pop(name) for name in self.trainable}
            if self.with_optimizer:
                files["optimizer.safetensors"] = tensors
        return self._write_tensors(target, files)

    def _write_shards(self, target: Path) -> dict[str, str]:
        """Write a full fine-tune in rounds: each rank gathers one file's tensors, then all write at once."""
        ranks = self.folder.ranks
        groups = list(self._names_by_shard())
        digests: dict[str, str] = {}
        for first in range(0, len(groups), ranks.world_size):
            own: dict[str, Tensor] = {}
            for writer, names in enumerate(groups[first : first + ranks.world_size]):
                own |= self._gather_tensors(names, keep=writer == ranks.rank)
            name = f"shard-{first + ranks.rank + 1:05d}-of-{len(groups):05d}.safetensors"
            digests |= self._write_tensors(target, {name: own} if own else {})
        return {name: digest for theirs in ranks.gather(digests) for name, digest in theirs.items()}

    def _write_tensors(self, target: Path, files: dict[str, dict[str, Tensor]]) -> dict[str, str]:
        digests = {}
        with _writing_on_all_ranks(target, self.folder.ranks):
            for name, tensors in files.items():
                digests[name] = _write_and_verify(staging_path(target) / name, serialize_tensors(tensors))
        return digests

    def _names_by_shard(self) -> Iterator[list[str]]:
        sizes = {name: self.strategy.shape(tensor).numel() for name, tensor in self.trainable.items()}
        limit = min(_SHARD_ELEMENTS, sum(sizes.values()) / self.folder.ranks.world_size)
        names: list[str] = []
        for name, size in sizes.items():
            if names and sum(sizes[other] for other in names) + size > limit:
                yield names
                names = []
            names.append(name)
        yield names

    def _gather_tensors(self, names: list[str], *, keep: bool) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = {}
        for name in names:
            self.folder.ranks.watchdog.tick()
            tensors = {name: self.strategy.gather(self.trainable[name])}
            state = self.strategy.gather_state(self.trainable[name]) if self.with_optimizer else {}
            tensors |= {f"{name}{OPTIMIZER_STATE_SEPARATOR}{key}": value for key, value in state.items()}
            if keep:
                kept |= {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}
        return kept


def previous_state_path(target: Path) -> Path:
    """Return the hidden path at which a saved state waits while its successor is renamed into place."""
    return target.with_name(f".{target.name}.previous")


@contextlib.contextmanager
def _writing_on_all_ranks(target: Path, ranks: Ranks) -> Iterator[None]:
    """Raise on all ranks if the body fails to write on any, and give the staged files' space back."""
    fault = None
    try:
        yield
    except OSError as error:
        fault = f"{error.strerror}" + f" (rank {ranks.rank} on {ranks.host})" * (ranks.world_size > 1)
    if fault := next(filter(None, ranks.gather(fault)), None):
        shutil.rmtree(staging_path(target), ignore_errors=True)
        ranks.barrier()
        raise ExplainedError(
            f"Can't write {target}: {fault}. Any earlier checkpoints are whole.",
            "Free some space or fix the disk, then run the same command again.",
        )


def rotate_checkpoints(output_dir: Path, keep: int, in_use: Collection[str] = ()) -> None:
    """Remove what we wrote of all but `keep` checkpoints (0 is all) and those `in_use`.

    Another trainer's stay, and so do a user's files.
    """
    ours = {}
    for path in list_checkpoints(output_dir).values():
        with contextlib.suppress(CorruptCheckpointError):
            ours[path] = read_manifest(path).files
    for old, digests in list(ours.items())[:-keep]:
        if old.name in in_use:
            continue
        names = [*unmodified_files(old, digests, MANIFEST_FILE), MANIFEST_FILE]
        if old.is_symlink() or not find_user_files(old, names):
            remove(old.rename(staging_path(old)))
        else:
            remove_files(old, names)


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def serialize_adapter_config(lora_config: LoraConfig, model: PreTrainedModel) -> bytes:
    """Return the content of adapter_config.json for an adapter of `model`, which may be on the meta device."""
    fields = bind_config_to_model_class(lora_config, model).to_dict() | {"inference_mode": True}
    return json_bytes(json.loads(json.dumps(fields, default=sorted, sort_keys=True)))


def _write_and_verify(path: Path, content: bytes) -> str:
    """Write a file durably, read it back, and return its SHA-256."""
    digest = hashlib.sha256(content).hexdigest()
    path.parent.mkdir(exist_ok=True)
    write_durably(path, content)
    if file_digest(path) != digest:
        raise OSError(0, f"{path.name} read back differently")
    return digest


def publish_final_model(
    folder: RunFolder, write: Callable[[Path | None], None], *, replaces_own: bool = False
) -> None:
    """Put the files that `write` makes into the run's folder, once all are whole.

    All ranks call `write`: the writers with a hidden folder, and the others with None. Files of the same
    names are moved aside; with `replaces_own`, not those that an earlier call wrote and nobody has changed.
    """
    if not folder.is_writer:
        write(None)
        return
    with staging_folder(folder.path / "final") as staging:
        write(staging)
        paths = sorted(staging.iterdir())
        taken = [folder.path / path.name for path in paths if os.path.lexists(folder.path / path.name)]
        digests = (read_checksums(folder.path) or {}) if replaces_own else {}
        own = unmodified_files(folder.path, digests, CHECKSUMS_FILE) if digests else []
        folder.move_aside([path for path in taken if path.name not in own], "replaced")
        remove_files(folder.path, [name for name in own if "/" in name or not (staging / name).exists()])
        write_checksums(staging, folder.path, folder.ranks.watchdog.tick)
        for path in paths:
            replace_durably(path, folder.path / path.name)
        staging.rmdir()


def write_adapter(
    target: Path | None, strategy: Strategy, trainable: Mapping[str, nn.Parameter], meta_model: MetaModel
) -> None:
    """Write the adapter as peft saves one. It gathers the trainable tensors alone, never the frozen base."""
    assert meta_model.lora_config
    tensors = {}
    for name, tensor in trainable.items():
        whole = strategy.gather(tensor)
        if target is not None:
            tensors[name] = whole.to("cpu", copy=True)
    if target is not None:
        write_durably(target / ADAPTER_FILE, serialize_tensors(tensors))
        write_durably(
            target / ADAPTER_CONFIG_FILE, serialize_adapter_config(meta_model.lora_config, meta_model.bare)
        )


def write_full_model(
    target: Path | None,
    strategy: Strategy,
    trainable: Mapping[str, nn.Parameter],
    meta_model: MetaModel,
    reader: WeightReader,
) -> None:
    """Write all weights in the compute dtype, as they were evaluated. A rank holds one file's worth at a time."""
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
    """Return the step whose weights a folder like best/ holds. None if we didn't write it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / EVALUATION_FILE).read_bytes())["step"])
    return None


def list_best_folders(run: Path) -> dict[Path, int]:
    """Return best/ and its hidden earlier copies, each with its step."""
    paths = [run / BEST_FOLDER, *sorted(run.glob(f".{BEST_FOLDER}-[0-9]*"))]
    return {path: step for path in paths if (step := read_best_step(path)) is not None}


@dataclass(frozen=True)
class BestModelFolder:
    """Keeps the best evaluation's weights in best/. Replaced ones stay hidden while a checkpoint needs them."""

    folder: RunFolder

    @property
    def path(self) -> Path:
        return self.folder.path / BEST_FOLDER

    def replace(self, line: Mapping[str, object], write: Callable[[Path | None], None]) -> None:
        """Make best/ what `write` writes, with `line`, the evaluation's line of metrics.jsonl.

        All ranks call `write`: the writers with a hidden folder, and the others with None.
        """
        if not self.folder.is_writer:
            write(None)
            return
        with staging_folder(self.path) as staging:
            write(staging)
            write_checksums(staging, staging, self.folder.ranks.watchdog.tick)
            write_durably(staging / EVALUATION_FILE, json_bytes(line))
            self._rename_to_best(staging)

    def restore_step(self, step: int | None, elsewhere: Path | None) -> bool:
        """Make best/ that of `step` on every disk, and return whether it is. `elsewhere` is another run's folder."""
        ranks = self.folder.ranks
        found = None
        if self.folder.is_writer:
            places = list_best_folders(self.folder.path) | (list_best_folders(elsewhere) if elsewhere else {})
            found = next((it for it in places if places[it] == step and not find_checksum_mismatch(it)), None)
            if found and found.parent == self.folder.path:
                self._rename_to_best(found)
                found = self.path
            else:
                self._hide_best()
        holders = [rank for rank, has_it in enumerate(ranks.gather(bool(found))) if has_it]
        lacks_it = self.folder.is_writer and found != self.path
        if holders and ranks.max(lacks_it)[0]:
            names = [*(read_checksums(found) or ()), *_BEST_METADATA_FILES] if found else []
            with staging_folder(self.path) if lacks_it else contextlib.nullcontext() as staging:
                self.folder.broadcast_files(holders[0], found, names, staging)
                if staging:
                    self._rename_to_best(staging)
        return bool(holders)

    def prune_hidden_copies(self, steps: Collection[int | None]) -> None:
        """Remove the hidden copies, but for those of `steps`."""
        for path, step in list_best_folders(self.folder.path).items() if self.folder.is_writer else ():
            if path != self.path and step not in steps:
                self._discard_hidden_copy(path)

    def _rename_to_best(self, source: Path) -> None:
        if source != self.path:
            # Then best/ is damaged, or is being written again.
            is_same_step = read_best_step(self.path) == read_best_step(source)
            hidden = self._hide_best(ending="-old" * is_same_step)
            replace_durably(source, self.path)
            if hidden and is_same_step:
                self._discard_hidden_copy(hidden)
        self._move_user_files_to_best()

    def _move_user_files_to_best(self) -> None:
        """Keep in best/ what a user put there. After a kill it may be in any of the hidden copies."""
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

    def _discard_hidden_copy(self, hidden: Path) -> None:
        """Remove what we wrote. What can't go back to best/, such as an edited model card, is moved aside."""
        self._move_user_files_to_best()
        own = [*unmodified_files(hidden, read_checksums(hidden) or {}, CHECKSUMS_FILE), *_BEST_METADATA_FILES]
        if hidden.is_symlink() or not find_user_files(hidden, own):
            remove(hidden.rename(staging_path(self.path.with_name(DISCARDED_BEST_FOLDER))))
            return
        aside = self.folder.unused_path("replaced") / BEST_FOLDER
        aside.parent.mkdir()
        remove_files(hidden.rename(aside), own)
        logger.warning(f"The files that you changed or added in an earlier {self.path} are in {aside}.")

    def _hide_best(self, ending: str = "") -> Path | None:
        if (step := read_best_step(self.path)) is None:
            self.folder.move_aside([self.path] if os.path.lexists(self.path) else [], "replaced")
            return None
        hidden = self.path.with_name(f".{BEST_FOLDER}-{step}{ending}")
        if os.path.lexists(hidden):
            self._discard_hidden_copy(hidden)
        return self.path.rename(hidden)
