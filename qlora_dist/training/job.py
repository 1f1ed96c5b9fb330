"""A training job from start to end, however it ends: plans, a trainer, updates, a result."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from transformers import TrainerCallback

from qlora_dist.checkpoint.folder import RESULT_FILE, RunFolder
from qlora_dist.checkpoint.outputs import final
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.written import MODEL_FILES
from qlora_dist.config.settings import Settings
from qlora_dist.objectives.rewards import find_collapse
from qlora_dist.planning.leaner import explain_out_of_memory
from qlora_dist.reporting.report import REPORT_FILE
from qlora_dist.reporting.result import RunResult, Status
from qlora_dist.runtime import launch
from qlora_dist.runtime.ranks import join_ranks
from qlora_dist.runtime.stop import StopListener, StopRequested
from qlora_dist.scoring.metrics import ScoreFailed, UserFunction
from qlora_dist.step.check.faults import CheckFailed
from qlora_dist.training.evaluation.standing import Standing, marks_of
from qlora_dist.training.factory import build_trainer
from qlora_dist.training.prepare import DataPlan, ModelPlan, RunPlan, prepare_run
from qlora_dist.training.results import files, samples, verdict
from qlora_dist.training.results.summary import gather_result, make_report, summarise
from qlora_dist.training.results.weights import ModelWriter, copy_model, describe_wrapper
from qlora_dist.training.session import Session, open_session
from qlora_dist.training.start.fallback import safer_plans
from qlora_dist.training.trainer import Diverged, Trainer

logger = logging.getLogger(__name__)


class Ending(NamedTuple):
    result: RunResult
    last_lines: list[str]
    """The scores, for the console once all else is said."""


def run_training(
    settings: Settings,
    listener: StopListener,
    callbacks: Sequence[TrainerCallback] = (),
    config_file: str | None = None,
    functions: Mapping[str, UserFunction] | None = None,
) -> Ending:
    """Start the run, go on with it, or say that it has ended. Every rank calls this."""
    parallel = settings.parallel
    with (
        join_ranks(hang_minutes=parallel.hang_minutes, needs_group=parallel.offload) as ranks,
        open_session(settings, ranks, listener, config_file) as session,
    ):
        ending = run_in_session(settings, dataclasses.replace(session, functions=functions or {}), callbacks)
        launch.record_exit(ending.result.exit_code, ending.result.stop_reason)
    return ending


def run_in_session(settings: Settings, session: Session, callbacks: Sequence[TrainerCallback] = ()) -> Ending:
    """The same on ranks that have met already."""
    folder = session.folder
    model, data, run = prepare_run(settings, session)
    if run.resume.result:
        result = RunResult.from_json(run.resume.result)
        if folder.find(MODEL_FILES) and not folder.find([RESULT_FILE]):
            files.write_result(result, folder)  # A kill came before this node's copy.
        logger.info(f"This run has ended already, so nothing is trained. {summarise(result, run.settings)}")
        scores = verdict.recall_scores(result, run.settings)
    else:
        with session.ranks.watchdog.expecting_progress():
            while True:
                try:
                    result, progress, standing = _train(model, data, run, session, callbacks)
                    break
                except CheckFailed as failure:
                    model, data, run = safer_plans(failure, model, data, run, session.ranks)
            scores = _conclude(result, progress, standing, model, data, run, folder)
    if (folder.path / REPORT_FILE).exists():
        logger.info(f"The report is {folder.path / REPORT_FILE}")
    session.ranks.barrier()  # The writer's files are whole by now.
    return Ending(result.found_in(folder.path), verdict.describe_preference(result) + scores)


def _conclude(
    result: RunResult,
    progress: Progress,
    standing: Standing,
    model: ModelPlan,
    data: DataPlan,
    run: RunPlan,
    folder: RunFolder,
) -> list[str]:
    """Write the report, the predictions and the result, and say how it ended. Returns the scores' lines."""
    scores = verdict.show_scores(result, standing, data, model, run.settings)
    warnings = verdict.warn_of_a_worse_end(result, standing, run.settings)
    if folder.is_writer:
        report = make_report(result, progress, scores, model, data, run, folder.path)
        report.run_warnings.extend([*warnings, *filter(None, [find_collapse(report.metrics)])])
        if result.status in ("finished", "failed_gate"):
            report.data_warnings.extend(files.check_tokenizer(model, data, folder.path))
        files.write_report(report, folder.path)
        after = marks_of(verdict.evaluation_after(result.status, standing, run.settings))
        if data.exam and after:
            files.write_predictions(data.exam, marks_of(standing.first), after, folder.path)
    files.write_result(result, folder)

    if result.stop_reason == "time_limit" and progress.step == run.progress.step:
        logger.warning("The time limit came before a single update ended. Give the job more time.")
    is_well = result.status in ("finished", "stopped")
    logger.log(logging.INFO if is_well else logging.WARNING, summarise(result, run.settings))
    for warning in warnings:
        logger.warning(warning)
    return scores.lines() if scores else []


def _train(
    model: ModelPlan, data: DataPlan, run: RunPlan, session: Session, callbacks: Sequence[TrainerCallback]
) -> tuple[RunResult, Progress, Standing]:
    result_of = functools.partial(gather_result, run=run, is_fast=model.blueprint.fast, ranks=session.ranks)
    trainer = None
    try:
        trainer = build_trainer(model, data, run, session, callbacks)
        status, reason = _take_updates(trainer, run)
    except StopRequested as stop:
        standing = Standing.read(run.resume.checkpoint)
        return result_of("stopped", stop.reason, run.progress, standing, held=0), run.progress, Standing()
    except torch.OutOfMemoryError as error:
        cause = f"It ran out of memory: {str(error).splitlines()[0]}"
        raise explain_out_of_memory(trainer.step_plan if trainer else run.step, cause) from error

    progress, standing = trainer.progress, trainer.evaluator.standing
    result = result_of(status, reason, progress, standing, held=trainer.base_weight_bytes)
    if status == "finished":
        gate = run.settings.run.max_eval_loss
        if gate is not None and (result.eval_loss is None or result.eval_loss > gate):
            status = "failed_gate"
        _publish(trainer, model, run, dataclasses.replace(result, status=status))
        result = result_of(status, reason, progress, standing, held=trainer.base_weight_bytes)
    trainer.engine.strategy.close()
    return result, progress, standing


def _take_updates(trainer: Trainer, run: RunPlan) -> tuple[Status, str | None]:
    shown = trainer.data.samples
    try:
        if run.resume.checkpoint:
            samples.recall_first_answers(shown, run.resume.checkpoint)
        else:
            _answer_samples(trainer, "before")
        if shown:
            trainer.checkpoints.constant_files[samples.ANSWERS_FILE] = samples.first_answers_bytes(shown)
        return "finished", trainer.train()
    except StopRequested as stop:
        trainer.save()
        return "stopped", stop.reason
    except ScoreFailed:
        trainer.save()  # Once the function is mended, the same command goes on from here.
        raise
    except Diverged:
        return "diverged", None


def _publish(trainer: Trainer, model: ModelPlan, run: RunPlan, result: RunResult) -> None:
    """Put the last weights, or the best, in the run's folder."""
    evaluator = trainer.evaluator
    delivered = evaluator.standing.delivered(evaluator.settings)
    if delivered and delivered.step != result.steps and evaluator.settings.load_best_model_at_end:
        final.publish(trainer.session.folder, functools.partial(copy_model, evaluator.best_weights.path))
        if len(delivered.samples or ()) == len(trainer.data.samples):
            for sample, answer in zip(trainer.data.samples, delivered.samples or (), strict=True):
                sample.after = answer
    else:
        writer = ModelWriter(model, trainer.data, run, trainer.engine.strategy, trainer.checkpoints.trainable)
        final.publish(trainer.session.folder, functools.partial(writer.write, result))
        # The model is safe by now, so a stop costs only these answers.
        with contextlib.suppress(StopRequested):
            _answer_samples(trainer, "after")
    if model.blueprint.lora_config and (wrapper := describe_wrapper(model)):
        logger.info(wrapper.advice)


def _answer_samples(trainer: Trainer, when: str) -> None:
    """`when` is before or after."""
    if shown := trainer.data.samples:
        logger.info(f"Answering {len(shown)} held-out prompt(s) {when} training, for the report.")
        for sample, answer in zip(
            shown, trainer.evaluator.answer_samples(trainer.session.agree), strict=True
        ):
            setattr(sample, when, answer)
