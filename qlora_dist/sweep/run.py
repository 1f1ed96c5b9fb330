"""Runs a sweep's trials one after another, on ranks that meet once."""

import contextlib
import dataclasses
import gc
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash
import yaml

from qlora_dist.checkpoint.folder import RunFolder, claim_folder
from qlora_dist.checkpoint.outputs.hub import claim_repository
from qlora_dist.checkpoint.record import RECORD_FILE, RunRecord, read_record
from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache.store import IGNORE_LABEL
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.export.deliver import deliver
from qlora_dist.model.weights.kept import KeptBase
from qlora_dist.objectives.factory import figures_of
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import log_to_file, only_errors, printable
from qlora_dist.runtime.ranks import Ranks, join_ranks
from qlora_dist.runtime.stop import STOP_FILE, StopListener
from qlora_dist.sweep.table import PAGE_FILE, Entry, SweepTable, read_entries, stored_result
from qlora_dist.sweep.trials import Trial
from qlora_dist.training.job import run_in_session
from qlora_dist.training.prepare import prepare_run
from qlora_dist.training.session import open_session
from qlora_dist.training.start.inputs import find_inputs
from qlora_dist.training.start.rehearsal import check_ahead, tokenise_ahead

logger = logging.getLogger(__name__)

_ACCURACY = "rewards/accuracies"


def check_trials(trials: Sequence[Trial]) -> None:
    """With no device and no weights."""
    for trial in trials:
        with _naming(trial):
            source, data = tokenise_ahead(trial.settings, may_resume=True)
            check_ahead(trial.settings, source, data)
        _refuse_unjudged(trial, has_eval=data.eval is not None)
    logger.info(f"All {len(trials)} trials pass the check, and their tokens are in the cache.")


def run_trials(
    settings: Settings, trials: Sequence[Trial], listener: StopListener, config_file: str | None
) -> SweepTable:
    """Every rank calls this. It returns early if a trial is stopped."""
    run = settings.run
    offloads = any(trial.settings.parallel.offload for trial in trials)
    with (
        join_ranks(hang_minutes=settings.parallel.hang_minutes, needs_group=offloads) as ranks,
        claim_folder(run.output_dir, ranks, find_inputs(settings, config_file)) as folder,
    ):
        if any(ranks.gather((folder.path / RECORD_FILE).exists())):
            raise InputError(f"{folder.path} holds a single run.", "Give the sweep another --output_dir.")
        if run.push_to_hub and ranks.rank == 0:
            claim_repository(run)
        listener.watch(folder.path, run.time_limit_seconds)
        logger.info(f"Checking all {len(trials)} trials before any weights load.")
        checked = [_check(trial, ranks, listener, config_file) for trial in trials]
        table = _begin_table(settings, trials, checked, folder)
        entries = {entry.name: entry for entry in table.entries}
        kept = KeptBase()
        for number, trial in enumerate(trials, start=1):
            logger.info(f"Trial {number} of {len(trials)}: {trial.name}")
            with open_session(trial.settings, ranks, listener, config_file) as session:
                result, _ = run_in_session(trial.settings, dataclasses.replace(session, kept_base=kept))
            listener.forget(session.folder.path)
            log_to_file(None)
            gc.collect()
            entries[trial.name].result = result
            table.stop_reason = result.stop_reason if result.status == "stopped" else None
            if folder.is_writer:
                table.write()
            if result.status == "stopped":
                break
        if folder.is_writer and table.stop_reason in (None, "stop_file"):
            (folder.path / STOP_FILE).unlink(missing_ok=True)
        launch.record_exit(table.exit_code, table.stop_reason)
    return table


def conclude(settings: Settings, table: SweepTable) -> int:
    """Merge and push the best trial if asked, and show the table. Returns the exit code."""
    run = settings.run
    if table.exit_code == ExitCode.FINISHED and (best := table.best) and best.result and launch.rank() == 0:
        name = run.hub_model_id or Path(run.output_dir).expanduser().resolve().name
        # It may be of an earlier grid. Its own config says where its base is.
        trial = table.folder / best.name
        own = yaml.safe_load((trial / "run_config.yaml").read_bytes()) if run.merge else {}
        located = {flag: own[flag] for flag in ("base_model", "revision", "trust_remote_code") if flag in own}
        hub_model_id = name if run.push_to_hub else None
        deliver(settings.replace(**located, output_dir=str(trial), hub_model_id=hub_model_id), best.result)
    logger.info(f"The table and its chart are in {Path(run.output_dir, PAGE_FILE)}")
    if launch.rank() == 0:
        print(printable(table.as_text()))
    return table.exit_code


class _Checked(NamedTuple):
    tests: dict[str, str]
    """For each figure by which trials can be ranked, a digest of what it measures."""
    record: RunRecord


def _check(trial: Trial, ranks: Ranks, listener: StopListener, config_file: str | None) -> _Checked:
    """Its warnings come when it runs."""
    settings = trial.settings
    with only_errors(), open_session(settings, ranks, listener, config_file) as session, _naming(trial):
        _, data, run = prepare_run(settings, session)
    listener.forget(session.folder.path)
    held_out = data.examples.eval
    _refuse_unjudged(trial, has_eval=held_out is not None)
    assert held_out is not None
    # A loss is that of the supervised tokens, however their prompts are framed.
    answers = xxhash.xxh3_64()
    for index in range(len(held_out)):
        labels = held_out[index].labels
        answers.update(labels[labels != IGNORE_LABEL].astype("<i8").tobytes())
    objective = json.dumps(vars(settings.objective), sort_keys=True)
    rows = json.dumps([it.row for it in data.exam.questions] if data.exam else [], default=str)
    tests = {name: answers.hexdigest() + objective for name in ("loss", *figures_of(settings))}
    tests |= {name: answers.hexdigest() for name in tests if name == _ACCURACY}
    tests |= dict.fromkeys(settings.evaluation.metrics, rows)
    return _Checked({name: xxhash.xxh3_64_hexdigest(it.encode()) for name, it in tests.items()}, run.record)


def _begin_table(
    settings: Settings, trials: Sequence[Trial], checked: Sequence[_Checked], folder: RunFolder
) -> SweepTable:
    """With this grid's trials and those that earlier grids left in the folder, in the order of their first runs."""
    figure, wants_greater = _choose_figure(settings.evaluation, checked)
    entries = {entry.name: entry for entry in (read_entries(folder) if folder.is_writer else [])}
    for entry in entries.values():
        # Earlier releases stored no tests.
        record = None if entry.tests else read_record(folder.path / entry.name)
        alike = (it.tests for it in checked if record and _is_same_test(record, it.record))
        entry.tests = next(alike, entry.tests)
    for trial, own in zip(trials, checked, strict=True):
        result = None if settings.run.resume == "never" else stored_result(folder.path / trial.name)
        entries[trial.name] = Entry(trial.name, trial.values, own.tests, result)
    tests = {it.tests[figure] for it in checked}
    return SweepTable(
        folder.path, folder.ranks.broadcast(list(entries.values())), figure, wants_greater, tests
    )


def _is_same_test(one: RunRecord, other: RunRecord) -> bool:
    flags = [field.name for field in dataclasses.fields(ObjectiveSettings)]
    objectives = (json.dumps([it.settings.get(flag) for flag in flags]) for it in (one, other))
    return one.eval_fingerprint == other.eval_fingerprint and len(set(objectives)) == 1


def _choose_figure(settings: EvaluationSettings, checked: Sequence[_Checked]) -> tuple[str, bool]:
    """A figure that measures the same in all trials, and whether more of it is better."""
    figure = settings.deciding_figure
    shared = [
        name
        for name in (figure, *settings.metrics, _ACCURACY)
        if name in checked[0].tests and len({it.tests.get(name) for it in checked}) == 1
    ]
    if figure in shared or any(it.record.notes.data_rules < 3 for it in checked):
        return figure, settings.wants_greater
    if shared and settings.metric_for_best_model is None:
        logger.info(f"The trials' losses measure different things, so eval_{shared[0]} ranks them.")
        return shared[0], not shared[0].endswith("loss")
    raise InputError(
        f"The trials' eval_{figure} would be of different tokens, rows or objectives, so it can't rank them.",
        f"Give --metric_for_best_model {shared[0]}."
        if shared
        else "Hold out the same rows in each, and add --eval_metric, whose score then ranks them. Or run each alone.",
    )


@contextlib.contextmanager
def _naming(trial: Trial) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the trial {trial.name}: {error.cause}", error.fix) from None


def _refuse_unjudged(trial: Trial, *, has_eval: bool) -> None:
    if not has_eval or (trial.settings.run.eval_strategy == "no" and not trial.settings.evaluation.metrics):
        raise InputError(
            "A sweep compares its trials on held-out data, and these are never evaluated.",
            "Add --eval_dataset or --eval_fraction, and don't give --eval_strategy no.",
        )
