"""Runs a sweep's trials one after another, on ranks that meet once."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from qlora_dist.checkpoint.folder import claim_folder
from qlora_dist.checkpoint.outputs.hub import claim_repository
from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.config.settings import Settings
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.export.deliver import deliver
from qlora_dist.model.weights.kept import KeptBase
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import log_to_file, only_errors, printable
from qlora_dist.runtime.ranks import Ranks, join_ranks
from qlora_dist.runtime.stop import STOP_FILE, StopListener
from qlora_dist.sweep.table import PAGE_FILE, SweepTable
from qlora_dist.sweep.trials import Trial
from qlora_dist.training.job import run_in_session
from qlora_dist.training.prepare import prepare_run
from qlora_dist.training.session import open_session
from qlora_dist.training.start.rehearsal import check_ahead, tokenise_ahead

logger = logging.getLogger(__name__)


def check_trials(trials: Sequence[Trial]) -> None:
    """With no device and no weights."""
    for trial in trials:
        with _naming(trial):
            source, data = tokenise_ahead(trial.settings)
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
        claim_folder(run.output_dir, ranks) as folder,
    ):
        if any(ranks.gather((folder.path / RECORD_FILE).exists())):
            raise InputError(f"{folder.path} holds a single run.", "Give the sweep another --output_dir.")
        if run.push_to_hub and ranks.rank == 0:
            claim_repository(run)
        listener.watch(folder.path, run.time_limit_seconds)
        logger.info(f"Checking all {len(trials)} trials before any weights load.")
        tests = {_check(trial, ranks, listener, config_file) for trial in trials}
        table = SweepTable(list(trials), settings.evaluation, is_one_test=len(tests) == 1)
        kept = KeptBase()
        for number, trial in enumerate(trials, start=1):
            logger.info(f"Trial {number} of {len(trials)}: {trial.name}")
            with open_session(trial.settings, ranks, listener, config_file) as session:
                result, _ = run_in_session(trial.settings, dataclasses.replace(session, kept_base=kept))
            listener.forget(session.folder.path)
            log_to_file(None)
            gc.collect()
            table.results.append(result)
            if folder.is_writer:
                table.write(folder.path)
            if result.status == "stopped":
                break
        if folder.is_writer and table.stop_reason in (None, "stop_file"):
            (folder.path / STOP_FILE).unlink(missing_ok=True)
        launch.record_exit(table.exit_code, table.stop_reason)
    return table


def conclude(settings: Settings, table: SweepTable) -> int:
    """Merge and push the best trial if asked, and show the table. Returns the exit code."""
    run = settings.run
    if table.exit_code == ExitCode.FINISHED and table.best is not None:
        name = run.hub_model_id or Path(run.output_dir).expanduser().resolve().name
        wishes = {
            "merge": run.merge,
            "push_to_hub": run.push_to_hub,
            "hub_model_id": name if run.push_to_hub else None,
        }
        deliver(table.trials[table.best].settings.replace(**wishes), table.results[table.best])
    logger.info(f"The table and its chart are in {Path(run.output_dir, PAGE_FILE)}")
    if launch.rank() == 0:
        print(printable(table.as_text()))
    return table.exit_code


def _check(trial: Trial, ranks: Ranks, listener: StopListener, config_file: str | None) -> object:
    """Returns what its deciding figure is a figure of. Its warnings come when it runs."""
    settings = trial.settings
    with only_errors(), open_session(settings, ranks, listener, config_file) as session, _naming(trial):
        _, data, _ = prepare_run(settings, session)
    listener.forget(session.folder.path)
    _refuse_unjudged(trial, has_eval=data.examples.eval is not None)
    figure = settings.evaluation.deciding_figure
    if data.exam and figure in settings.evaluation.metrics:
        return tuple(question.place for question in data.exam.questions)
    return data.examples.eval_fingerprint, figure == "rewards/accuracies" or repr(settings.objective)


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
