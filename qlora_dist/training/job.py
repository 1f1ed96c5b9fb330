"""A training job from start to end, however it ends: its plan, its trainer, its updates and its result."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from transformers import TrainerCallback

from qlora_dist.checkpoint.folder import MODEL_FILES, RESULT_FILE, RunFolder
from qlora_dist.checkpoint.format import TrainingState
from qlora_dist.checkpoint.write import publish_final_model
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import init_distributed_ranks
from qlora_dist.engine.plan import explaining_out_of_memory
from qlora_dist.eval.metrics import MetricFunction
from qlora_dist.eval.user_code import UserFunctionError
from qlora_dist.losses.base import detect_chosen_logp_collapse
from qlora_dist.result import RunResult, RunStatus
from qlora_dist.runtime import launch
from qlora_dist.runtime.launch import StopListener, StopRequested
from qlora_dist.training.factory import build_trainer
from qlora_dist.training.prepare import RunPlan, prepare_run
from qlora_dist.training.report import REPORT_FILE
from qlora_dist.training.results import (
    build_score_report,
    copy_model_files,
    describe_multimodal_base,
    final_evaluation,
    format_held_out_figures,
    format_preference_accuracy,
    format_run_summary,
    format_stored_scores,
    gather_run_result,
    last_worse_than_best_warnings,
    make_report,
    verify_output_tokenizer,
    write_model,
    write_predictions,
    write_report,
    write_result,
)
from qlora_dist.training.samples import (
    BASE_COMPLETIONS_FILE,
    load_base_completions,
    reward_report_pairs,
    serialize_base_completions,
)
from qlora_dist.training.schedule import BestMetricState, generation_scores_of
from qlora_dist.training.session import Session, open_session
from qlora_dist.training.trainer import Diverged, Trainer

logger = logging.getLogger(__name__)


class TrainingOutcome(NamedTuple):
    """How a job ended."""

    result: RunResult
    last_lines: list[str]
    """The scores, for the console once all else is said."""


def run_training(
    settings: Settings,
    listener: StopListener,
    callbacks: Sequence[TrainerCallback] = (),
    config_file: str | None = None,
    functions: Mapping[str, MetricFunction] | None = None,
) -> TrainingOutcome:
    """Starts the run, resumes it, or says that it has ended. Every rank calls this."""
    parallel = settings.parallel
    with (
        init_distributed_ranks(hang_minutes=parallel.hang_minutes, needs_group=parallel.offload) as ranks,
        open_session(settings, ranks, listener, config_file) as session,
    ):
        ending = run_in_session(settings, dataclasses.replace(session, functions=functions or {}), callbacks)
        launch.record_exit(ending.result.exit_code, ending.result.stop_reason)
    return ending


def run_in_session(
    settings: Settings, session: Session, callbacks: Sequence[TrainerCallback] = ()
) -> TrainingOutcome:
    """Does as `run_training`, on ranks that have met already."""
    folder = session.folder
    run = prepare_run(settings, session)
    if run.resume.result:
        result = RunResult.from_json(run.resume.result)
        if folder.find(MODEL_FILES) and not folder.find([RESULT_FILE]):
            write_result(result, folder)  # A kill came before this node's copy.
        logger.info(
            f"This run has ended already, so nothing is trained. {format_run_summary(result, run.settings)}"
        )
        scores = [*filter(None, [result.no_signal]), *format_stored_scores(result, run.settings)]
    else:
        with session.ranks.watchdog.expecting_progress(), explaining_out_of_memory(run.engine):
            result, progress, best_state = _train(run, session, callbacks)
            scores = _write_results(result, progress, best_state, run, folder)
    session.remote.upload_result(result)
    if (folder.path / REPORT_FILE).exists():
        logger.info(f"The report is {folder.path / REPORT_FILE}")
    session.ranks.barrier()  # The writer's files are whole by now.
    last_lines = [*format_preference_accuracy(result), *scores, *format_held_out_figures(result, run)]
    return TrainingOutcome(result.found_in(folder.path), last_lines)


def _train(
    run: RunPlan, session: Session, callbacks: Sequence[TrainerCallback]
) -> tuple[RunResult, TrainingState, BestMetricState]:
    """Builds the trainer, takes the updates and, if the run finishes, saves its model."""
    try:
        trainer = build_trainer(run, session, callbacks)
    except StopRequested as stop:
        stored = BestMetricState.read(run.resume.checkpoint)
        return (
            gather_run_result("stopped", stop.reason, run.progress, stored, run),
            run.progress,
            BestMetricState(),
        )
    status, reason = _take_updates(trainer)
    progress, best_state, held = (
        trainer.progress,
        trainer.evaluator.best_state,
        trainer.engine.base_weight_bytes,
    )
    no_signal = trainer.updates.no_signal
    if status == "finished" and no_signal and no_signal.ends_run and no_signal.is_untrained:
        status = "no_signal"
    result = gather_run_result(status, reason, progress, best_state, run, held)
    if status == "finished":
        gate = run.settings.run.max_eval_loss
        if gate is not None and (result.eval_loss is None or result.eval_loss > gate):
            status = "failed_gate"
        _save_final_model(trainer, dataclasses.replace(result, status=status))
        result = gather_run_result(
            status, reason, progress, best_state, run, held
        )  # With the save's peak memory.
    trainer.updates.close()
    trainer.engine.close()
    return (
        dataclasses.replace(result, no_signal=no_signal.explanation if no_signal else None),
        progress,
        best_state,
    )


def _take_updates(trainer: Trainer) -> tuple[RunStatus, str | None]:
    samples, checkpoint = trainer.run.samples, trainer.run.resume.checkpoint
    try:
        if checkpoint:
            load_base_completions(samples, checkpoint)
        else:
            _generate_report_samples(trainer, "before")
        if samples:
            trainer.checkpoints.constant_files[BASE_COMPLETIONS_FILE] = serialize_base_completions(samples)
        return "finished", trainer.train()
    except StopRequested as stop:
        trainer.save_checkpoint()
        return "stopped", stop.reason
    except UserFunctionError:
        trainer.save_checkpoint()  # Once the function is fixed, the same command goes on from here.
        trainer.session.remote.wait(has_ended=False)
        raise
    except Diverged:
        return "diverged", None


def _save_final_model(trainer: Trainer, result: RunResult) -> None:
    """Puts the last weights, or the best, in the run's folder."""
    run, evaluator = trainer.run, trainer.evaluator
    final = evaluator.best_state.of_final_model(evaluator.settings)
    if final and final.step != result.steps and evaluator.settings.load_best_model_at_end:
        publish_final_model(
            trainer.session.folder, functools.partial(copy_model_files, evaluator.best_weights.path)
        )
        if len(final.samples or ()) == len(run.samples):
            for sample, completion in zip(run.samples, final.samples or (), strict=True):
                sample.after = completion
    else:
        publish_final_model(
            trainer.session.folder, functools.partial(write_model, run, trainer.engine, result)
        )
        # The model is safe by now, so a stop costs only these completions.
        with contextlib.suppress(StopRequested):
            _generate_report_samples(trainer, "after")
    if run.settings.model.has_score_head and run.data.eval is not None:
        count, tokenizer = run.settings.run.report_prompts, run.engine.source.tokenizer
        with contextlib.suppress(StopRequested):
            run.rewarded_pairs.extend(
                reward_report_pairs(
                    trainer.engine, run.data.eval, count, tokenizer, trainer.session.check_for_stop
                )
            )
    if run.engine.meta_model.lora_config and (base := describe_multimodal_base(run.engine)):
        logger.info(base.advice)


def _generate_report_samples(trainer: Trainer, when: Literal["before", "after"]) -> None:
    if samples := trainer.run.samples:
        logger.info(f"Generating for {len(samples)} held-out prompt(s) {when} training, for the report.")
        completions = trainer.evaluator.generate_samples(trainer.session.check_for_stop)
        for sample, completion in zip(samples, completions, strict=True):
            setattr(sample, when, completion)


def _write_results(
    result: RunResult,
    progress: TrainingState,
    best_state: BestMetricState,
    run: RunPlan,
    folder: RunFolder,
) -> list[str]:
    """Writes the report, the predictions and the result, and says how it ended. Returns the scores' lines."""
    scores = build_score_report(result, best_state, run)
    warnings = last_worse_than_best_warnings(result, best_state, run.settings)
    warnings += [result.no_signal] if result.no_signal else []
    if folder.is_writer:
        report = make_report(result, progress, scores, run, folder.path)
        report.run_warnings.extend([*warnings, *filter(None, [detect_chosen_logp_collapse(report.metrics)])])
        if result.status in ("finished", "failed_gate"):
            report.data_warnings.extend(verify_output_tokenizer(run, folder.path))
        write_report(report, folder.path)
        after = generation_scores_of(final_evaluation(result.status, best_state, run.settings))
        if run.eval_set and after:
            write_predictions(run.eval_set, generation_scores_of(best_state.first), after, folder.path)
    write_result(result, folder)

    if result.stop_reason == "time_limit" and progress.step == run.progress.step:
        logger.warning("The time limit came before a single update ended. Give the job more time.")
    is_well = result.status in ("finished", "stopped")
    logger.log(logging.INFO if is_well else logging.WARNING, format_run_summary(result, run.settings))
    for warning in warnings:
        logger.warning(warning)
    return scores.console_lines() if scores else []
