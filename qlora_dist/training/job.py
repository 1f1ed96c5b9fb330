"""A training job from start to end, however it ends: its plans, its trainer, its updates and its result."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from transformers import TrainerCallback

from qlora_dist.checkpoint.folder import MODEL_FILES, RESULT_FILE, RunFolder
from qlora_dist.checkpoint.format import RUN_RECORD_FILE, TrainingState
from qlora_dist.checkpoint.migrate import warn_of_damaged_base
from qlora_dist.checkpoint.resume import move_earlier_outputs_aside, restore_tensors
from qlora_dist.checkpoint.write import (
    BestModelFolder,
    CheckpointWriter,
    publish_final_model,
    serialize_adapter_config,
)
from qlora_dist.config.settings import Settings
from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.distributed.ranks import init_distributed_ranks
from qlora_dist.engine.build import build_model, confirm_layout, make_strategy
from qlora_dist.engine.checks.checksums import ModelCheckError, WeightChecksums
from qlora_dist.engine.checks.real_model import LoadedModelCheck
from qlora_dist.engine.forward import RouterAuxLoss
from qlora_dist.engine.step import LossScale, StepEngine
from qlora_dist.eval.metrics import MetricFunction, MetricFunctionError
from qlora_dist.losses import make_objective
from qlora_dist.losses.base import REFERENCE_FILE, detect_chosen_logp_collapse
from qlora_dist.memory.step_plan import explain_out_of_memory
from qlora_dist.models.load import BaseWeightCache
from qlora_dist.models.lora import trainable_tensors
from qlora_dist.models.save import tokenizer_files
from qlora_dist.models.skeleton import config_has_dropout, unwrap_peft
from qlora_dist.result import METRICS_FILE, MetricsFile, RunResult, RunStatus
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.host_memory import grow_heap_in_huge_pages, reuse_freed_memory
from qlora_dist.runtime.launch import StopListener, StopRequested
from qlora_dist.runtime.logs import log_to_file
from qlora_dist.training.callbacks import Callbacks, ThroughputMeter
from qlora_dist.training.evaluator import Evaluator, complete_reference, recall_reference
from qlora_dist.training.intervals import BestMetricState, generation_scores_of
from qlora_dist.training.prepare import (
    BASE_COMPLETIONS_FILE,
    DataPlan,
    ModelPlan,
    RunPlan,
    load_base_completions,
    prepare_run,
    safer_plans,
    serialize_base_completions,
)
from qlora_dist.training.report import REPORT_FILE
from qlora_dist.training.results import (
    ModelWriter,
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
    write_predictions,
    write_report,
    write_result,
)
from qlora_dist.training.session import Session, open_session
from qlora_dist.training.trainer import Diverged, Trainer, read_unlogged_figures

logger = logging.getLogger(__name__)


def build_trainer(
    model: ModelPlan,
    data: DataPlan,
    run: RunPlan,
    session: Session,
    callbacks: Sequence[TrainerCallback] = (),
) -> Trainer:
    """Load and shard the model, and put it where the run's checkpoint left it."""
    meta_model = model.meta_model
    settings = run.settings
    choices = run.step.memory_plan.choices
    balance = RouterAuxLoss.of(meta_model, settings.optimizer.router_aux_loss_coef)
    metrics = _begin_folder(run, data.examples.max_length, session)

    strategy = make_strategy(run.step.layout, session.ranks)
    checksums = WeightChecksums(unwrap_peft(meta_model.model), strategy)
    scorer = build_model(
        meta_model,
        model.reader,
        strategy,
        recomputing=run.step.recomputing,
        between_units=session.agree,
        kept=_base_to_share(model, run, session),
        images=model.images,
        checksums=checksums,
    )
    scorer.balance = balance
    trainable = trainable_tensors(meta_model.model)
    strategy.start(scorer, lambda: run.optimizer.make_optimizer(meta_model.model))
    held_bytes = confirm_layout(scorer, strategy)
    if not choices.lean:
        reuse_freed_memory()
        # Not where units are gathered: each large buffer would leave a hole of its size.
        if session.ranks.device.is_cpu and strategy.layout.shard_degree == 1:
            grow_heap_in_huge_pages()

    has_dropout = settings.adapter.lora_dropout > 0 or config_has_dropout(model.source.config)
    turns_dropout_off = has_dropout and settings.objective.objective != "sft"
    if turns_dropout_off:
        logger.warning(
            "Dropout is off in a preference run, as in TRL: its noise would drown the answers' margins."
        )
    reference = recall_reference(run, session)
    engine = StepEngine(
        scorer,
        strategy,
        make_objective(settings, reference, model.source.context_length),
        run.step.limit,
        choices.loss_chunk_tokens,
        seed=settings.optimizer.seed,
        noise_alpha=settings.optimizer.neftune_noise_alpha or 0.0,
        has_dropout=has_dropout and not turns_dropout_off,
        turns_dropout_off=turns_dropout_off,
    )
    engine.keep(choices.kept)
    check = LoadedModelCheck(engine, meta_model, model.reader, checksums)
    try:
        data = dataclasses.replace(data, decoding=check.before_training(data.examples.train, data.decoding))
    except ModelCheckError:
        strategy.close()
        raise
    checkpoints = CheckpointWriter(
        session.folder,
        strategy,
        trainable,
        is_adapter=bool(meta_model.lora_config),
        keep=settings.run.save_total_limit,
        with_optimizer=not settings.run.save_only_model,
    )
    checkpoints.constant_files[RUN_RECORD_FILE] = run.record.to_bytes()
    if session.folder.is_writer:
        template = chat_templates_to_save(data.examples.prompt_format, model.source.tokenizer)
        checkpoints.constant_files |= tokenizer_files(model.source.tokenizer, template)
    if meta_model.lora_config:
        checkpoints.constant_files["adapter_config.json"] = serialize_adapter_config(
            meta_model.lora_config, meta_model.bare
        )
    counted = reference.seconds if run.resume.checkpoint else 0.0
    if settings.objective.needs_reference:
        checkpoints.constant_files[REFERENCE_FILE] = complete_reference(reference, engine, data, run, session)
    if run.resume.checkpoint:
        restore_tensors(run.resume.checkpoint, strategy, trainable, meta_model.bare)
        check.compare_weights()
    progress = _progress_on_this_layout(run, session.ranks.world_size, engine.has_dropout)
    progress.train_seconds += reference.seconds - counted
    scheduler = run.optimizer.make_scheduler(strategy.optimizer, progress.step)
    writer = ModelWriter(model, data, run, strategy, trainable)
    evaluator = Evaluator(
        settings=settings.evaluation,
        engine=engine,
        data=data,
        tokenizer=model.source.tokenizer,
        best_state=BestMetricState.read(run.resume.checkpoint),
        best_weights=BestModelFolder(session.folder),
        write_model=functools.partial(writer.write_best, progress),
    )
    evaluator.take_over(progress, run.resume.checkpoint)
    return Trainer(
        evaluator=evaluator,
        session=session,
        engine=engine,
        check=check,
        step_plan=run.step,
        data=data,
        intervals=run.intervals,
        progress=progress,
        scheduler=scheduler,
        loss_scale=LossScale.of(settings.model.dtype, progress.loss_scale, progress.loss_scale_good_updates),
        trackers=Callbacks(
            run.arguments, run.intervals, callbacks, meta_model.model, model.source.tokenizer, scheduler
        ),
        metrics=metrics,
        pace=ThroughputMeter(session.ranks, run.step.sizes, run.speeds.matrix),
        checkpoints=checkpoints,
        unlogged_figures=read_unlogged_figures(run.resume.checkpoint),
        base_weight_bytes=held_bytes[session.ranks.rank],
    )


def _base_to_share(model: ModelPlan, run: RunPlan, session: Session) -> BaseWeightCache | None:
    """Only a frozen base that each rank holds whole can pass from one run of a sweep to the next."""
    if (kept := session.kept_base) is None:
        return None
    meta_model = model.meta_model
    is_whole = not run.step.layout.traits.shards_weights
    if not (is_whole and meta_model.lora_config and not meta_model.frozen_values):
        kept.clear_if_changed(None)
        logger.info(f"Each trial loads the base again, since it is {'changed' if is_whole else 'sharded'}.")
        return None
    kept.clear_if_changed(
        (
            run.record.model_fingerprint,
            meta_model.storage,
            meta_model.vocab_size,
            model.source.new_stop_token_ids,
        )
    )
    if kept:
        logger.info("The base is loaded already.")
    return kept


def _begin_folder(run: RunPlan, max_length: int, session: Session) -> MetricsFile:
    folder = session.folder
    move_earlier_outputs_aside(folder, run.resume)
    log_to_file(folder.path / "logs" / f"rank-{session.ranks.rank}.log")
    if folder.is_writer:
        strategy = run.step.layout.name
        named = {} if strategy == "single" else {"strategy": strategy}
        repeatable = run.settings.replace(resume="auto", max_length=max_length, **named)
        write_atomically(folder.path / "run_config.yaml", repeatable.to_yaml().encode())
        write_atomically(folder.path / RUN_RECORD_FILE, run.record.to_bytes())
    history = (run.resume.checkpoint / METRICS_FILE).read_bytes() if run.resume.checkpoint else b""
    return MetricsFile(folder.path if folder.is_writer else None, history)


def _progress_on_this_layout(run: RunPlan, world_size: int, has_dropout: bool) -> TrainingState:
    before = run.progress
    limit = run.step.limit
    now = dataclasses.replace(
        before,
        world_size=world_size,
        strategy=run.step.layout.name,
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


class TrainingOutcome(NamedTuple):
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
    """Start the run, go on with it, or say that it has ended. Every rank calls this."""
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
    """The same on ranks that have met already."""
    folder = session.folder
    model, data, run = prepare_run(settings, session)
    if run.resume.result:
        result = RunResult.from_json(run.resume.result)
        if folder.find(MODEL_FILES) and not folder.find([RESULT_FILE]):
            write_result(result, folder)  # A kill came before this node's copy.
        logger.info(
            f"This run has ended already, so nothing is trained. {format_run_summary(result, run.settings)}"
        )
        scores = format_stored_scores(result, run.settings)
    else:
        with session.ranks.watchdog.expecting_progress():
            while True:
                try:
                    result, progress, best_state = _train(model, data, run, session, callbacks)
                    break
                except ModelCheckError as failure:
                    model, data, run = safer_plans(failure, model, data, run, session.ranks)
            scores = _conclude(result, progress, best_state, model, data, run, folder)
    if (folder.path / REPORT_FILE).exists():
        logger.info(f"The report is {folder.path / REPORT_FILE}")
    session.ranks.barrier()  # The writer's files are whole by now.
    return TrainingOutcome(result.found_in(folder.path), format_preference_accuracy(result) + scores)


def _conclude(
    result: RunResult,
    progress: TrainingState,
    best_state: BestMetricState,
    model: ModelPlan,
    data: DataPlan,
    run: RunPlan,
    folder: RunFolder,
) -> list[str]:
    """Write the report, the predictions and the result, and say how it ended. Returns the scores' lines."""
    scores = build_score_report(result, best_state, data, model, run.settings)
    warnings = last_worse_than_best_warnings(result, best_state, run.settings)
    if folder.is_writer:
        report = make_report(result, progress, scores, model, data, run, folder.path)
        report.run_warnings.extend([*warnings, *filter(None, [detect_chosen_logp_collapse(report.metrics)])])
        if result.status in ("finished", "failed_gate"):
            report.data_warnings.extend(verify_output_tokenizer(model, data, folder.path))
        write_report(report, folder.path)
        after = generation_scores_of(final_evaluation(result.status, best_state, run.settings))
        if data.eval_set and after:
            write_predictions(data.eval_set, generation_scores_of(best_state.first), after, folder.path)
    write_result(result, folder)

    if result.stop_reason == "time_limit" and progress.step == run.progress.step:
        logger.warning("The time limit came before a single update ended. Give the job more time.")
    is_well = result.status in ("finished", "stopped")
    logger.log(logging.INFO if is_well else logging.WARNING, format_run_summary(result, run.settings))
    for warning in warnings:
        logger.warning(warning)
    return scores.console_lines() if scores else []


def _train(
    model: ModelPlan, data: DataPlan, run: RunPlan, session: Session, callbacks: Sequence[TrainerCallback]
) -> tuple[RunResult, TrainingState, BestMetricState]:
    result_of = functools.partial(
        gather_run_result, run=run, is_fast=model.meta_model.uses_fast_path, ranks=session.ranks
    )
    trainer = None
    try:
        trainer = build_trainer(model, data, run, session, callbacks)
        status, reason = _take_updates(trainer, run)
    except StopRequested as stop:
        best_state = BestMetricState.read(run.resume.checkpoint)
        return (
            result_of("stopped", stop.reason, run.progress, best_state, held=0),
            run.progress,
            BestMetricState(),
        )
    except torch.OutOfMemoryError as error:
        cause = f"It ran out of memory: {str(error).splitlines()[0]}"
        raise explain_out_of_memory(trainer.step_plan if trainer else run.step, cause) from error

    progress, best_state = trainer.progress, trainer.evaluator.best_state
    result = result_of(status, reason, progress, best_state, held=trainer.base_weight_bytes)
    if status == "finished":
        gate = run.settings.run.max_eval_loss
        if gate is not None and (result.eval_loss is None or result.eval_loss > gate):
            status = "failed_gate"
        _publish(trainer, model, run, dataclasses.replace(result, status=status))
        result = result_of(status, reason, progress, best_state, held=trainer.base_weight_bytes)
    trainer.engine.strategy.close()
    return result, progress, best_state


def _take_updates(trainer: Trainer, run: RunPlan) -> tuple[RunStatus, str | None]:
    shown = trainer.data.samples
    try:
        if run.resume.checkpoint:
            load_base_completions(shown, run.resume.checkpoint)
        else:
            _answer_samples(trainer, "before")
        if shown:
            trainer.checkpoints.constant_files[BASE_COMPLETIONS_FILE] = serialize_base_completions(shown)
        return "finished", trainer.train()
    except StopRequested as stop:
        trainer.save()
        return "stopped", stop.reason
    except MetricFunctionError:
        trainer.save()  # Once the function is mended, the same command goes on from here.
        raise
    except Diverged:
        return "diverged", None


def _publish(trainer: Trainer, model: ModelPlan, run: RunPlan, result: RunResult) -> None:
    """Put the last weights, or the best, in the run's folder."""
    evaluator = trainer.evaluator
    delivered = evaluator.best_state.delivered(evaluator.settings)
    if delivered and delivered.step != result.steps and evaluator.settings.load_best_model_at_end:
        publish_final_model(
            trainer.session.folder, functools.partial(copy_model_files, evaluator.best_weights.path)
        )
        if len(delivered.samples or ()) == len(trainer.data.samples):
            for sample, answer in zip(trainer.data.samples, delivered.samples or (), strict=True):
                sample.after = answer
    else:
        writer = ModelWriter(model, trainer.data, run, trainer.engine.strategy, trainer.checkpoints.trainable)
        publish_final_model(trainer.session.folder, functools.partial(writer.write, result))
        # The model is safe by now, so a stop costs only these answers.
        with contextlib.suppress(StopRequested):
            _answer_samples(trainer, "after")
    if model.meta_model.lora_config and (wrapper := describe_multimodal_base(model)):
        logger.info(wrapper.advice)


def _answer_samples(trainer: Trainer, when: str) -> None:
    """`when` is before or after."""
    if shown := trainer.data.samples:
        logger.info(f"Answering {len(shown)} held-out prompt(s) {when} training, for the report.")
        for sample, answer in zip(
            shown, trainer.evaluator.answer_samples(trainer.session.agree), strict=True
        ):
            setattr(sample, when, answer)
