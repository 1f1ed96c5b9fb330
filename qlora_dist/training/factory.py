"""The trainer factory: from a run's plan to its trainer, with the folder prepared and any checkpoint restored."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from transformers import TrainerCallback

from qlora_dist.checkpoint.folder import RunFolder
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE, RUN_RECORD_FILE, TrainingState
from qlora_dist.checkpoint.migrate import warn_of_damaged_base
from qlora_dist.checkpoint.resume import move_earlier_outputs_aside
from qlora_dist.checkpoint.write import CheckpointWriter, serialize_adapter_config
from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.engine.checks.int8_gradient import confirm_int8
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.load import load_engine
from qlora_dist.losses import make_objective
from qlora_dist.losses.base import REFERENCE_FILE
from qlora_dist.models.save import tokenizer_files
from qlora_dist.result import METRICS_FILE, MetricsFile
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.logs import log_to_file
from qlora_dist.training.callbacks import Callbacks, make_run_arguments
from qlora_dist.training.evaluator import Evaluator, complete_reference, load_reference
from qlora_dist.training.prepare import RunPlan
from qlora_dist.training.results import write_best_model
from qlora_dist.training.session import Session
from qlora_dist.training.trainer import Trainer

logger = logging.getLogger(__name__)


def build_trainer(run: RunPlan, session: Session, callbacks: Sequence[TrainerCallback] = ()) -> Trainer:
    """Loads the engine, and puts it where the run's checkpoint left it."""
    settings, checkpoint = run.settings, run.resume.checkpoint
    metrics_file = _prepare_output_dir(run, session)
    reference = load_reference(run, session)
    source = run.engine.source
    objective = make_objective(settings, reference, source.context_length, source.tokenizer.pad_token_id)
    run.updates.load_models()
    engine = load_engine(
        run.engine,
        run.data.train,
        objective,
        between_units=session.check_for_stop,
        base_cache=session.base_cache,
    )
    if engine.plan.settings.model.base_matmul == "int8" and not checkpoint:
        is_auto = settings.model.base_matmul == "auto"
        if not confirm_int8(engine, run.data.train, session.check_for_stop, is_auto=is_auto):
            run.record.settings["base_matmul"] = "exact"
            reference.log_probs.clear()  # Any that an earlier start has scored are in int8.
    _write_settings(run, session.folder, engine.plan.settings.model.base_matmul)
    session.remote.upload_state()
    if run.engine.has_dropout and not engine.uses_dropout:
        logger.warning(
            "Dropout is off: the model that trains must be the one that sampled."
            if settings.objective.samples
            else "Dropout is off in a preference run, as in TRL: its noise would drown the completions' margins."
        )

    checkpoints = _make_checkpoint_writer(run, engine, session.folder)
    counted = reference.seconds if checkpoint else 0.0
    if settings.objective.needs_reference:
        checkpoints.constant_files[REFERENCE_FILE] = complete_reference(
            reference, engine, objective, run, session
        )
    progress = _progress_on_this_layout(run, session.ranks.world_size, engine.uses_dropout)
    progress.train_seconds += reference.seconds - counted
    updates = run.updates.start(engine, objective, session)
    if checkpoint:
        engine.restore(checkpoint, progress)

    evaluator = Evaluator(
        run, engine, session.folder, functools.partial(write_best_model, run, engine, progress)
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
        updates=updates,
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
    move_earlier_outputs_aside(folder, run.resume, samples=run.settings.objective.samples)
    log_to_file(folder.path / "logs" / f"rank-{session.ranks.rank}.log")
    _write_settings(run, folder, run.settings.model.base_matmul)
    history = (run.resume.checkpoint / METRICS_FILE).read_bytes() if run.resume.checkpoint else b""
    return MetricsFile(folder.path if folder.is_writer else None, history)


def _write_settings(run: RunPlan, folder: RunFolder, base_matmul: str) -> None:
    if folder.is_writer:
        strategy = run.engine.step.layout.name
        named = {} if strategy == "single" else {"strategy": strategy}
        repeatable = run.settings.replace(
            resume="auto", max_length=run.data.max_length, base_matmul=base_matmul, **named
        )
        write_atomically(folder.path / "run_config.yaml", repeatable.to_yaml().encode())
        write_atomically(folder.path / RUN_RECORD_FILE, run.record.to_bytes())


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
