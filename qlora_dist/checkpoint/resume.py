"""Finds what an output folder already holds, and restores the newest whole checkpoint or a saved state."""

import contextlib
import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.checkpoint.folder import (
    ADAPTER_OUTPUT_FILES,
    BEST_FOLDER,
    CHECKSUMS_FILE,
    COMPLETIONS_FILE,
    FULL_MODEL_OUTPUT_FILES,
    LAUNCH_FILE,
    MERGED_FOLDER,
    MODEL_FILES,
    RESULT_FILE,
    RUN_FILES,
    START_AFRESH_HINT,
    TASK_SCORES_FILE,
    RunFolder,
    adapter_digest,
    find_damage_to_model,
    model_files,
    staging_folder,
)
from qlora_dist.checkpoint.format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    MANIFEST_FILE,
    OPTIMIZER_STATE_SEPARATOR,
    RUN_RECORD_FILE,
    RunRecord,
    TrainingState,
    checkpoint_name,
    find_checkpoint_damage,
    list_checkpoints,
    read_manifest,
    read_run_record,
)
from qlora_dist.checkpoint.write import list_best_folders, previous_state_path
from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import Strategy
from qlora_dist.errors import InputError
from qlora_dist.models.skeleton import get_towers, translate_weight_name
from qlora_dist.remote.inputs import locate_adapter_if_any, locate_checkpoint
from qlora_dist.result import METRICS_FILE, STATUSES_WITHOUT_MODEL
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import replace_durably, write_atomically

logger = logging.getLogger(__name__)

RESUME_FIX = f"To train, {START_AFRESH_HINT}."
_ABSENT = "absent"
_MODEL_RESULT_FILES = (METRICS_FILE, "report.html", "predictions.jsonl", TASK_SCORES_FILE)
RUN_LENGTH_FLAGS = ("num_epochs", "max_steps", "early_stopping_patience")
"""Those that --extend may change."""


@dataclass(frozen=True)
class ResumeState:
    """What an earlier start left for this one to go on from. All None for a new run."""

    record: RunRecord | None = None
    checkpoint: Path | None = None
    progress: TrainingState | None = None
    result: dict[str, Any] | None = None
    """Of a run that has ended for good."""
    displaces_run: bool = False
    """The folder holds a run other than the one that goes on."""
    keeps_merged: bool = False
    """Only the same model is written again."""
    is_extended: bool = False

    @property
    def step(self) -> int:
        """The updates that the run goes on after."""
        return self.progress.step if self.progress else 0

    def own_adapter(self, folder: RunFolder) -> Path | None:
        """Return the folder of the run's own adapter, if it began from --init_adapter, which may be gone by now."""
        if not (self.record and self.record.settings.get("init_adapter")):
            return None
        ended = [folder.path, *reversed(list_checkpoints(folder.path).values())] if self.result else []
        return self.checkpoint or next((it for it in ended if (it / ADAPTER_FILE).is_file()), None)

    def refuse_other_trained_tokens(self, trained_rows: object) -> None:
        """Refuse a checkpoint that trained other tokens' embeddings. It holds those without their ids."""
        if not (self.checkpoint and (path := self.checkpoint / ADAPTER_CONFIG_FILE).is_file()):
            return
        if (before := json.loads(path.read_bytes()).get("trainable_token_indices")) != trained_rows:
            raise InputError(
                f"{self.checkpoint} trained the rows of the tokens {before}, and this release finds {trained_rows}.",
                f"To train its adapter further, give --init_adapter {self.checkpoint} and another --output_dir."
                f" To start afresh, {START_AFRESH_HINT}.",
            )

    def refuse_changes(self, now: RunRecord, folder: RunFolder, fetched_from: str | None = None) -> None:
        """Refuse to go on with a stored run if `now` would give another result. It may have come from a URL."""
        if self.record is None:
            return
        differences = self.record.differences(now) + _init_adapter_differences(self.record, now)
        others = [
            line for line in differences if not line.startswith(tuple(f"--{it} " for it in RUN_LENGTH_FLAGS))
        ]
        differences = others if self.is_extended else differences
        if not differences:
            return
        saved = self.checkpoint or folder.path
        shown, afresh = str(saved), START_AFRESH_HINT
        other_place = "another --output_dir"
        if fetched_from:
            shown = fetched_from + (f"/{self.checkpoint.name}" if self.checkpoint else "")
            other_place = "another --remote_dir"
            afresh = f"give {other_place}, or add --resume never, which keeps that run's snapshots"
        cause = f"{shown} is from a run with another result:\n  " + "\n  ".join(differences)
        fix = "To go on with it, put those back."
        if self.record.notes.data_rules < DATA_RULES_VERSION and self.record.has_other_tokens(now):
            cause += (
                "\nIf neither the files nor the flags have changed, the release that started it misread this data."
                " Then it can't be resumed, though `merge` and `evaluate` still take what it saved."
            )
            fix = "If you changed those, put them back."
        if not others:
            fix = "To train it for longer, with its optimizer's state, add --extend true."
        if (saved / ADAPTER_FILE).exists():
            fix += f" To train its adapter further, give --init_adapter {shown} and {other_place}."
        raise InputError(cause, f"{fix} To start afresh, {afresh}.")


def initial_adapter_digest(given: str | None) -> str | None:
    """The SHA-256 of the adapter that --init_adapter names, by its path or URL, if it is still there."""
    folder = locate_adapter_if_any(given)
    return adapter_digest(folder) if folder else None


def _init_adapter_differences(before: RunRecord, now: RunRecord) -> list[str]:
    """List how --init_adapter changed. It may have moved or be gone: the run's own tensors have taken over."""
    old_path = before.settings.get("init_adapter")
    new_path = now.settings["init_adapter"]
    if not (old_path and new_path):
        return []
    found = initial_adapter_digest(new_path)
    if found is None:
        return (
            []
            if new_path == old_path
            else [f"--init_adapter was {old_path}, and {new_path} holds no adapter"]
        )
    expected = before.notes.first_adapter_digest or initial_adapter_digest(old_path) or found
    return [] if found == expected else [f"--init_adapter {new_path} is not the adapter that it started from"]


def find_resume_state(folder: RunFolder, resume: str) -> ResumeState:
    """Find what --resume goes on from, the same on all ranks. Only damaged checkpoints are moved yet."""
    ranks = folder.ranks
    if resume != "auto" and any(ranks.gather(_is_job_restart(folder))):
        join_restarted_job(folder)
        earlier = find_resume_state(folder, "auto")
        if earlier.checkpoint or earlier.result or resume == "never":
            logger.info(f"This is a restart, so --resume {resume} has been obeyed already.")
            return earlier
    if resume == "never":
        return ResumeState(displaces_run=True)
    if resume != "auto":
        return _resume_from_given_path(folder, locate_checkpoint(resume))
    if ended := _find_run_on_any_disk(folder, read_finished_run):
        return _verify_finished_run(folder, ended)
    if checkpoint := find_latest_checkpoint(folder):
        return _resume_from_checkpoint(checkpoint)
    if any(ranks.gather(bool(folder.find(MODEL_FILES)) and not (folder.path / RUN_RECORD_FILE).exists())):
        raise InputError(
            f"{folder.path} holds a model that no run of ours wrote there.", f"To train, {START_AFRESH_HINT}."
        )
    if unsaved := _find_run_on_any_disk(folder, _read_run_without_checkpoint):
        logger.warning(f"The run in {folder.path} has no checkpoint, so it starts from its first update.")
    return unsaved or ResumeState()


def reopen_finished_run(earlier: ResumeState, folder: RunFolder) -> ResumeState:
    """Make a finished run go on from its last checkpoint, for --extend."""
    if earlier.result:
        if earlier.result["status"] == "diverged":
            raise InputError(
                f"The run in {folder.path} diverged, so it can't be extended.",
                f"Lower --learning_rate, and {START_AFRESH_HINT}.",
            )
        if earlier.result["status"] == "no_signal":
            raise InputError(
                f"The run in {folder.path} had nothing to learn from, so it can't be extended.",
                f"Mend the cause that its result.json names, and {START_AFRESH_HINT}.",
            )
        if not (checkpoint := find_latest_checkpoint(folder)):
            raise InputError(
                f"The run in {folder.path} has no checkpoint, so its optimizer's state is gone.",
                "To train its weights further, give it as --init_adapter (a whole model as --base_model),"
                " and another --output_dir.",
            )
        earlier = _resume_from_checkpoint(checkpoint)
    return dataclasses.replace(earlier, is_extended=True)


def _find_run_on_any_disk(
    folder: RunFolder, look: Callable[[Path], ResumeState | None]
) -> ResumeState | None:
    return next(filter(None, folder.ranks.gather(look(folder.path) if folder.is_writer else None)), None)


def join_restarted_job(folder: RunFolder) -> None:
    """On a disk that is new to a job which has obeyed --resume, move any run aside. All ranks call this."""
    if folder.is_writer and not _is_job_restart(folder):
        folder.move_aside(_outputs_to_move_aside(folder, ResumeState(displaces_run=True)), "earlier-run")
        write_atomically(folder.path / LAUNCH_FILE, launch.launch_id().encode())
    folder.ranks.barrier()


def _is_job_restart(folder: RunFolder) -> bool:
    mark = folder.path / LAUNCH_FILE
    return launch.may_be_restart() and mark.exists() and mark.read_text() == launch.launch_id()


def read_finished_run(folder: Path) -> ResumeState | None:
    """Read the record and the result of a run that has ended for good."""
    path = folder / RESULT_FILE
    if not (path.exists() and (folder / RUN_RECORD_FILE).exists()):
        return None
    try:
        result = json.loads(path.read_bytes())
        return None if result["status"] == "stopped" else ResumeState(read_run_record(folder), result=result)
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged.", "Remove it, and the run goes on from its last checkpoint."
        ) from None


def _verify_finished_run(folder: RunFolder, ended: ResumeState) -> ResumeState:
    """Return `ended` if its model is intact, or else the newest checkpoint, from which it is written again."""
    assert ended.result is not None
    has_model = (
        folder.is_writer
        and ended.result["status"] not in STATUSES_WITHOUT_MODEL
        and folder.find([RESULT_FILE])
    )
    own = find_damage_to_model(folder.path, ended.result["steps"]) if has_model else None
    if not (damage := next(filter(None, folder.ranks.gather(own)), None)):
        return ended
    cause = f"The run in {folder.path} has ended, but its model is no longer what it wrote: {damage}."
    checkpoint = find_latest_checkpoint(folder)
    if not (checkpoint and read_manifest(checkpoint).has_optimizer):
        saved = f" {checkpoint} has the weights of that step." if checkpoint else ""
        raise InputError(cause, f"Restore it from a backup.{saved} To train again, {START_AFRESH_HINT}.")
    logger.warning(f"{cause} It is restored from {checkpoint.name}.")
    state = _resume_from_checkpoint(checkpoint)
    return dataclasses.replace(state, keeps_merged=checkpoint.name == checkpoint_name(ended.result["steps"]))


def _read_run_without_checkpoint(folder: Path) -> ResumeState | None:
    """Read a run that has logged an update. One that crashed earlier doesn't count, so its settings can be fixed."""
    metrics = folder / METRICS_FILE
    has_begun = (folder / RESULT_FILE).exists() or (metrics.exists() and metrics.stat().st_size > 0)
    return ResumeState(record) if has_begun and (record := read_run_record(folder)) else None


def _resume_from_checkpoint(checkpoint: Path, *, displaces_run: bool = False) -> ResumeState:
    manifest = read_manifest(checkpoint)
    if not manifest.has_optimizer:
        raise InputError(
            f"{checkpoint} was saved with --save_only_model, so it has no optimizer state to resume from.",
            f"To start afresh, {START_AFRESH_HINT}; --init_adapter starts the new run from a saved adapter.",
        )
    if (record := read_run_record(checkpoint)) is None or not (checkpoint / METRICS_FILE).exists():
        raise InputError(
            f"{checkpoint} is a state that Engine.save_state wrote, and no run's checkpoint.",
            "Load it with Engine.load_state.",
        )
    return ResumeState(record, checkpoint, manifest.progress, displaces_run=displaces_run)


def _resume_from_given_path(folder: RunFolder, checkpoint: Path) -> ResumeState:
    for rank, damage in enumerate(folder.ranks.gather(find_checkpoint_damage(checkpoint, folder.work_slice))):
        if damage:
            raise InputError(
                f"--resume {checkpoint} is not a whole checkpoint for rank {rank}: {damage}.",
                "Give auto, never, or a checkpoint-STEP folder that every node can read.",
            )
    own = [path.resolve() for path in list_checkpoints(folder.path).values()]
    return _resume_from_checkpoint(checkpoint, displaces_run=checkpoint.resolve() not in own)


def find_latest_checkpoint(folder: RunFolder) -> Path | None:
    """Find the newest whole checkpoint, copy it to the disks that lack it, and move newer, damaged ones aside."""
    ranks, own = folder.ranks, list_checkpoints(folder.path)
    damaged: list[tuple[int, int, str]] = []
    for step in sorted({step for steps in ranks.gather(list(own)) for step in steps}, reverse=True):
        faults = _checkpoint_damage_by_disk(folder, own.get(step))
        damaged += [(writer, step, fault) for writer, fault in faults.items() if fault != _ABSENT]
        if whole := sorted(set(folder.writers) - set(faults)):
            for writer, bad_step, fault in damaged:
                disk = "" if folder.is_shared else f" on the disk of rank {writer}"
                logger.warning(f"{checkpoint_name(bad_step)}{disk} is damaged: {fault}.")
            folder.move_aside([own[bad] for writer, bad, _ in damaged if writer == ranks.rank], "damaged")
            checkpoint = folder.path / checkpoint_name(step)
            if faults:
                _copy_checkpoint_to_nodes(folder, checkpoint, whole[0], needs_it=ranks.rank in faults)
            ranks.barrier()
            return checkpoint
    if damaged:
        faults_found = "; ".join(f"{checkpoint_name(step)}: {fault}" for _, step, fault in damaged)
        raise InputError(
            f"No checkpoint in {folder.path} is whole ({faults_found}).",
            f"Restore one from a backup. To start afresh, {START_AFRESH_HINT}.",
        )
    return None


def _checkpoint_damage_by_disk(folder: RunFolder, own: Path | None) -> dict[int, str]:
    """Return why each disk's copy of one checkpoint can't be used, by the disk's writer."""
    ranks = folder.ranks
    damages = ranks.gather(find_checkpoint_damage(own, folder.work_slice) if own else _ABSENT)
    faults = {folder.writers[rank]: damage for rank, damage in enumerate(damages) if damage}
    # A node may keep a checkpoint of this step from another attempt, and the ranks must start out equal.
    is_candidate = folder.is_writer and ranks.rank not in faults
    identities = ranks.gather(read_manifest(own).content_digests if own and is_candidate else None)
    first, *others = [rank for rank, content_digests in enumerate(identities) if content_digests] or [0]
    return faults | {
        rank: f"it differs from the copy of rank {first}"
        for rank in others
        if identities[rank] != identities[first]
    }


def _copy_checkpoint_to_nodes(folder: RunFolder, checkpoint: Path, source: int, *, needs_it: bool) -> None:
    ranks = folder.ranks
    logger.info(f"Copying {checkpoint.name} from the disk of rank {source} to the nodes that lack it.")
    names = [*read_manifest(checkpoint).files, MANIFEST_FILE] if ranks.rank == source else []
    with staging_folder(checkpoint) if needs_it else contextlib.nullcontext() as staging:
        folder.broadcast_files(source, checkpoint, names, staging)
        # Too large to be in the checkpoint, they lie beside it. In a folder with no run, the name may be a user's.
        is_free = (folder.path / RUN_RECORD_FILE).exists() or not folder.find([COMPLETIONS_FILE])
        beside = [path.name for path in folder.find([COMPLETIONS_FILE])]
        folder.broadcast_files(source, folder.path, beside, folder.path if staging and is_free else None)
        if staging:
            replace_durably(staging, checkpoint)


def refuse_moving_inputs(folder: RunFolder, earlier: ResumeState, settings: Settings) -> None:
    """Refuse at the start if this run would ever move one of its own inputs, or write over one."""
    paths = folder.find([MERGED_FOLDER] if settings.run.merge else [])
    if not earlier.result:
        is_whole = settings.adapter.is_full_finetune
        paths += folder.find(FULL_MODEL_OUTPUT_FILES if is_whole else ADAPTER_OUTPUT_FILES)
        paths += _outputs_to_move_aside(folder, earlier)
        paths += folder.find([BEST_FOLDER, *[COMPLETIONS_FILE] * settings.objective.samples])
    folder.refuse_moving_inputs(paths)


def move_earlier_outputs_aside(folder: RunFolder, earlier: ResumeState, *, samples: bool = False) -> None:
    """Move aside whatever this start would overwrite. Call it once the settings are known to be good."""
    if folder.is_writer:
        paths = _outputs_to_move_aside(folder, earlier)
        # Only a run that samples writes this file, and it may be the user's unless that very run goes on.
        is_own = earlier.record and not earlier.displaces_run
        paths += folder.find([COMPLETIONS_FILE]) if samples and not is_own else []
        folder.move_aside(paths, "earlier-run")
        (folder.path / RESULT_FILE).unlink(missing_ok=True)
    # Only when every disk is clear may a restart take --resume for obeyed.
    folder.ranks.barrier()
    if folder.is_writer and launch.launch_id():
        write_atomically(folder.path / LAUNCH_FILE, launch.launch_id().encode())


def _outputs_to_move_aside(folder: RunFolder, earlier: ResumeState) -> list[Path]:
    checkpoints = list_checkpoints(folder.path)
    has_record = (folder.path / RUN_RECORD_FILE).exists()
    model = model_files(folder.path)
    bests = list_best_folders(folder.path)
    final = model + folder.find(
        [CHECKSUMS_FILE, RESULT_FILE, *([] if earlier.keeps_merged else [MERGED_FOLDER])]
    )
    if earlier.displaces_run and (has_record or model or checkpoints):
        return [*checkpoints.values(), *final, *bests, *folder.find(RUN_FILES)]
    later = [path for number, path in checkpoints.items() if number > earlier.step]
    if later or model:
        later += [path for path, number in bests.items() if number > earlier.step]
        config = folder.path / "run_config.yaml"
        if model and config.exists() and config.resolve() not in {it.resolve() for it in folder.inputs}:
            later.append(config)
        # Without its record, the model couldn't be merged as it was trained.
        return later + final + folder.find([*_MODEL_RESULT_FILES, *([RUN_RECORD_FILE] if model else [])])
    # With no record here, these are the user's own.
    return (
        []
        if has_record
        else [*bests, *folder.find((RESULT_FILE, *_MODEL_RESULT_FILES, "run_config.yaml", "reference.npz"))]
    )


def find_whole_state(folder: Path, ranks: Ranks) -> Path:
    """Verifies what `save_state` or a run wrote, and returns where it is. All ranks raise if one finds damage."""
    folder = folder.expanduser().resolve()
    if not folder.exists() and previous_state_path(folder).exists():
        folder = previous_state_path(folder)  # A save was killed between its two renames.
    share = slice(ranks.local_rank, None, max(ranks.gather(ranks.local_rank)) + 1)
    for rank, damage in enumerate(ranks.gather(find_checkpoint_damage(folder, share))):
        if damage:
            raise InputError(
                f"{folder} is not a whole saved state for rank {rank}: {damage}.",
                "Give a folder that save_state wrote, or a run's checkpoint, that every node can read.",
            )
    if not read_manifest(folder).has_optimizer:
        raise InputError(
            f"{folder} has no optimizer state.", "Give it as init_adapter to start from its weights."
        )
    return folder


def restore_tensors(
    checkpoint: Path,
    strategy: Strategy,
    trainable: Mapping[str, nn.Parameter],
    model: PreTrainedModel,
    fix: str,
) -> None:
    """Put a verified checkpoint's tensors and optimizer state into the live model. All ranks call this."""

    def tensors() -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
        for stored_name, weight, state in _read_tensors(checkpoint):
            strategy.ranks.watchdog.tick()
            # It may have been saved from the model's text-only class, or with adapters in its towers.
            name = translate_weight_name(stored_name, model)
            if name in trainable or not get_towers(model).contains(name):
                yield name, weight, state

    missing = set(trainable)
    for name, weight, _ in tensors():
        if name not in missing or weight.shape != strategy.shape(trainable[name]):
            raise InputError(f"{checkpoint} holds {name}, which this model lacks in that shape.", fix)
        missing.remove(name)
    if missing:
        raise InputError(f"{checkpoint} lacks {min(missing)}.", fix)
    strategy.restore((trainable[name], weight, state) for name, weight, state in tensors())


def _read_tensors(folder: Path) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Yield each trainable tensor, by name, with its optimizer state. The tensors map the files."""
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
