"""A training job from start to end, however it ends: its plan, its trainer, its updates and its result."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from transformers import TrainerCallback

from qlora_dist.checkpoint.folder import MODEL_FILES, RESULT_FILE, RunFolder
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE, RUN_RECORD_FILE, TrainingState
from qlora_dist.checkpoint.migrate import warn_of_damaged_base
from qlora_dist.checkpoint.resume import move_earlier_outputs_aside
from qlora_dist.checkpoint.write import CheckpointWriter, publish_final_model, serialize_adapter_config
from qlora_dist.config.settings import Settings
from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.distributed.ranks import init_distributed_ranks
from qlora_dist.engine.core import EngineCore, explaining_out_of_memory
from qlora_dist.engine.load import load_engine
from qlora_dist.eval.metrics import MetricFunction, MetricFunctionError
from qlora_dist.losses import make_objective
from qlora_dist.losses.base import REFERENCE_FILE, detect_chosen_logp_collapse
from qlora_dist.models.save import tokenizer_files
from qlora_dist.result import METRICS_FILE, MetricsFile, RunResult, RunStatus
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.launch import StopListener, StopRequested
from qlora_dist.runtime.logs import log_to_file
from qlora_dist.training.callbacks import Callbacks, make_run_arguments
from qlora_dist.training.evaluator import Evaluator, complete_reference, load_reference
from qlora_dist.training.prepare import (
    BASE_COMPLETIONS_FILE,
    RunPlan,
    load_base_completions,
    prepare_run,
    serialize_base_completions,
)
from qlora_dist.training.report import REPORT_FILE
from qlora_dist.training.results import (
    build_score_report,
    copy_model_files,
    describe_multimodal_base,
    final_evaluation,
    format_preference_accuracy,
    format_run_summary,
    format_stored_scores,
    gather_run_result,
    last_worse_than_best_warnings,
    make_report,
    verify_output_tokenizer,
    write_best_model,
    write_model,
    write_predictions,
    write_report,
    write_result,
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
        scores = format_stored_scores(result, run.settings)
    else:
        with session.ranks.watchdog.expecting_progress(), explaining_out_of_memory(run.engine):
            result, progress, best_state = _train(run, session, callbacks)
            scores = _write_results(result, progress, best_state, run, folder)
    if (folder.path / REPORT_FILE).exists():
        logger.info(f"The report is {folder.path / REPORT_FILE}")
    session.ranks.barrier()  # The writer's files are whole by now.
    return TrainingOutcome(result.found_in(folder.path), format_preference_accuracy(result) + scores)


def build_trainer(run: RunPlan, session: Session, callbacks: Sequence[TrainerCallback] = ()) -> Trainer:
    """The trainer factory: loads the engine, and puts it where the run's checkpoint left it."""
    settings, checkpoint = run.settings, run.resume.checkpoint
    metrics_file = _prepare_output_dir(run, session)
    reference = load_reference(run, session)
    objective = make_objective(settings, reference, run.engine.source.context_length)
    engine = load_engine(
        run.engine,
        run.data.train,
        objective,
        between_units=session.check_for_stop,
        base_cache=session.base_cache,
    )
    if run.engine.has_dropout and not engine.uses_dropout:
        logger.warning(
            "Dropout is off in a preference run, as in TRL: its noise would drown the completions' margins."
        )

    checkpoints = _make_checkpoint_writer(run, engine, session.folder)
    counted = reference.seconds if checkpoint else 0.0
    if settings.objective.needs_reference:
        checkpoints.constant_files[REFERENCE_FILE] = complete_reference(
            reference, engine, objective, run, session
        )
    progress = _progress_on_this_layout(run, session.ranks.world_size, engine.uses_dropout)
    progress.train_seconds += reference.seconds - counted
    if checkpoint:
        engine.restore(checkpoint, progress)

    evaluator = Evaluator(
        run, engine, objective, session.folder, functools.partial(write_best_model, run, engine, progress)
    )
    evaluator.resume_from(progress, checkpoint)
    scheduler = run.lr_schedule.make_scheduler(engine.strategy.optimizer, progress.step)
    arguments = make_run_arguments(
        settings, run.intervals, run.lr_schedule.warmup_steps, session.folder.path, session.ranks.device.torch
    )
    model, tokenizer = run.engine.meta_model.model, run.engine.source.tokenizer
    return Trainer(
        run=run,
        session=session,
        engine=engine,
        objective=objective,
        evaluator=evaluator,
        progress=progress,
        scheduler=scheduler,
        callbacks=Callbacks(arguments, run.intervals, callbacks, model, tokenizer, scheduler),
        metrics_file=metrics_file,
        checkpoints=checkpoints,
    )


def _make_checkpoint_writer(run: RunPlan, engine: EngineCore, folder: RunFolder) -> CheckpointWriter:
    meta_model, tokenizer = run.engine.meta_model, run.engine.source.tokenizer
    checkpoints = CheckpointWriter(
        folder,
        engine.strategy,
        engine.trainable,
        is_adapter=bool(meta_model.lora_config),
        keep=run.settings.run.save_total_limit,
        with_optimizer=not run.settings.run.save_only_model,
    )
    files = checkpoints.constant_files
    files[RUN_RECORD_FILE] = run.record.to_bytes()
    if folder.is_writer:
        files |= tokenizer_files(tokenizer, chat_templates_to_save(run.data.prompt_format, tokenizer))
    if meta_model.lora_config:
        files[ADAPTER_CONFIG_FILE] = serialize_adapter_config(meta_model.lora_config, meta_model.bare)
    return checkpoints


def _prepare_output_dir(run: RunPlan, session: Session) -> MetricsFile:
    folder = session.folder
    move_earlier_outputs_aside(folder, run.resume)
    log_to_file(folder.path / "logs" / f"rank-{session.ranks.rank}.log")
    if folder.is_writer:
        strategy = run.engine.step.layout.name
        named = {} if strategy == "single" else {"strategy": strategy}
        repeatable = run.settings.replace(resume="auto", max_length=run.data.max_length, **named)
        write_atomically(folder.path / "run_config.yaml", repeatable.to_yaml().encode())
        write_atomically(folder.path / RUN_RECORD_FILE, run.record.to_bytes())
    history = (run.resume.checkpoint / METRICS_FILE).read_bytes() if run.resume.checkpoint else b""
    return MetricsFile(folder.path if folder.is_writer else None, history)


def _progress_on_this_layout(run: RunPlan, world_size: int, has_dropout: bool) -> TrainingState:
    before = run.progress
    limit = run.engine.step.limit
    now = dataclasses.replace(
        before,
        world_size=world_size,
        strategy=run.engine.step.layout.name,
        micro_batch=[limit.tokens, limit.examples],
    )
    if run.resume.checkpoint:
        now.resumed_at = [*before.resumed_at, before.step]
        logger.info(
            f"Resuming from {run.resume.checkpoint}, saved by {before.strategy} on {before.world_size} rank(s)."
        )
        warn_of_damaged_base(
            run.record.settings, run.record.notes.data_rules, before.strategy, before.world_size
        )
        layout = ("strategy", "world_size", "micro_batch")
        if has_dropout and any(getattr(before, name) != getattr(now, name) for name in layout):
            logger.warning(
                "The layout has changed, so dropout's masks differ from the unbroken run's from here on."
            )
    elif has_dropout:
        logger.info(
            "Dropout is on: its masks depend on the layout, so only the same layout repeats this run exactly."
        )
    return now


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
    result = gather_run_result(status, reason, progress, best_state, run, held)
    if status == "finished":
        gate = run.settings.run.max_eval_loss
        if gate is not None and (result.eval_loss is None or result.eval_loss > gate):
            status = "failed_gate"
        _save_final_model(trainer, dataclasses.replace(result, status=status))
        result = gather_run_result(
            status, reason, progress, best_state, run, held
        )  # With the save's peak memory.
    trainer.engine.close()
    return result, progress, best_state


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
    except MetricFunctionError:
        trainer.save_checkpoint()  # Once the function is fixed, the same command goes on from here.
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
