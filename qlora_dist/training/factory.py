"""From a run's plans to its trainer: the folder, the weights, the optimizer, the checkpoint."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from transformers import TrainerCallback

from qlora_dist.checkpoint import resume
from qlora_dist.checkpoint.migrate import may_have_had_damaged_base
from qlora_dist.checkpoint.outputs.best import BestWeights
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.write import CheckpointWriter, adapter_config_bytes
from qlora_dist.data.framing import saved_templates
from qlora_dist.model.adapters.lora import trainable_tensors
from qlora_dist.model.skeleton import causal_lm
from qlora_dist.model.traits import has_own_dropout
from qlora_dist.model.weights.kept import KeptBase
from qlora_dist.model.weights.save import tokenizer_files
from qlora_dist.objectives.factory import make_objective
from qlora_dist.objectives.reference import REFERENCE_FILE
from qlora_dist.parallel.factory import make_strategy
from qlora_dist.reporting.metrics import METRICS_FILE, MetricsFile
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.logs import log_to_file
from qlora_dist.runtime.memory import grow_heap_in_huge_pages, reuse_freed_memory
from qlora_dist.step.balance import RouterBalance
from qlora_dist.step.build import build_model, confirm_layout
from qlora_dist.step.check.checksums import Checksums
from qlora_dist.step.check.faults import CheckFailed
from qlora_dist.step.check.real_model import RealModelCheck
from qlora_dist.step.engine import StepEngine
from qlora_dist.step.loss_scale import LossScale
from qlora_dist.training.evaluation.evaluator import Evaluator
from qlora_dist.training.evaluation.standing import Standing
from qlora_dist.training.pace import Pace
from qlora_dist.training.prepare import DataPlan, ModelPlan, RunPlan
from qlora_dist.training.results.weights import ModelWriter
from qlora_dist.training.session import Session
from qlora_dist.training.start.reference import complete_reference, recall_reference
from qlora_dist.training.trackers import Trackers
from qlora_dist.training.trainer import Trainer, read_unlogged_figures

logger = logging.getLogger(__name__)


def build_trainer(
    model: ModelPlan,
    data: DataPlan,
    run: RunPlan,
    session: Session,
    callbacks: Sequence[TrainerCallback] = (),
) -> Trainer:
    """Load and shard the model, and put it where the run's checkpoint left it."""
    blueprint = model.blueprint
    settings = run.settings
    choices = run.step.memory_plan.choices
    balance = RouterBalance.of(blueprint, settings.optimizer.router_aux_loss_coef)
    metrics = _begin_folder(run, data.examples.max_length, session)

    strategy = make_strategy(run.step.layout, session.ranks)
    checksums = Checksums(causal_lm(blueprint.model), strategy)
    scorer = build_model(
        blueprint,
        model.reader,
        strategy,
        recomputing=run.step.recomputing,
        between_units=session.agree,
        kept=_base_to_share(model, run, session),
        pictures=model.pictures,
        checksums=checksums,
    )
    scorer.balance = balance
    trainable = trainable_tensors(blueprint.model)
    strategy.start(scorer, lambda: run.optimizer.make_optimizer(blueprint.model))
    held_bytes = confirm_layout(scorer, strategy)
    if not choices.lean:
        reuse_freed_memory()
        # Not where units are gathered: each large buffer would leave a hole of its size.
        if session.ranks.device.is_cpu and strategy.layout.ranks_per_copy == 1:
            grow_heap_in_huge_pages()

    has_dropout = settings.adapter.lora_dropout > 0 or has_own_dropout(model.source.config)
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
        choices.head_chunk_tokens,
        seed=settings.optimizer.seed,
        noise_alpha=settings.optimizer.neftune_noise_alpha or 0.0,
        has_dropout=has_dropout and not turns_dropout_off,
        turns_dropout_off=turns_dropout_off,
    )
    engine.keep(choices.kept)
    check = RealModelCheck(engine, blueprint, model.reader, checksums)
    try:
        data = dataclasses.replace(data, decoding=check.before_training(data.examples.train, data.decoding))
    except CheckFailed:
        strategy.close()
        raise
    checkpoints = CheckpointWriter(
        session.folder,
        strategy,
        trainable,
        is_adapter=bool(blueprint.lora_config),
        keep=settings.run.save_total_limit,
        with_optimizer=not settings.run.save_only_model,
    )
    checkpoints.constant_files[RECORD_FILE] = run.record.to_bytes()
    if session.folder.is_writer:
        template = saved_templates(data.examples.prompt_format, model.source.tokenizer)
        checkpoints.constant_files |= tokenizer_files(model.source.tokenizer, template)
    if blueprint.lora_config:
        checkpoints.constant_files["adapter_config.json"] = adapter_config_bytes(
            blueprint.lora_config, blueprint.bare
        )
    counted = reference.seconds if run.resume.checkpoint else 0.0
    if settings.objective.needs_reference:
        checkpoints.constant_files[REFERENCE_FILE] = complete_reference(reference, engine, data, run, session)
    if run.resume.checkpoint:
        resume.restore(run.resume.checkpoint, strategy, trainable, blueprint.bare)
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
        standing=Standing.read(run.resume.checkpoint),
        best_weights=BestWeights(session.folder),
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
        cadence=run.cadence,
        progress=progress,
        scheduler=scheduler,
        loss_scale=LossScale.of(settings.model.dtype, progress.loss_scale, progress.loss_scale_good_updates),
        trackers=Trackers(
            run.arguments, run.cadence, callbacks, blueprint.model, model.source.tokenizer, scheduler
        ),
        metrics=metrics,
        pace=Pace(session.ranks, run.step.sizes, run.speeds.matrix),
        checkpoints=checkpoints,
        unlogged_figures=read_unlogged_figures(run.resume.checkpoint),
        base_weight_bytes=held_bytes[session.ranks.rank],
    )


def _base_to_share(model: ModelPlan, run: RunPlan, session: Session) -> KeptBase | None:
    """Only a frozen base that each rank holds whole can pass from one run of a sweep to the next."""
    if (kept := session.kept_base) is None:
        return None
    blueprint = model.blueprint
    is_whole = not run.step.layout.traits.shards_weights
    if not (is_whole and blueprint.lora_config and not blueprint.frozen_values):
        kept.expect(None)
        logger.info(f"Each trial loads the base again, since it is {'changed' if is_whole else 'sharded'}.")
        return None
    kept.expect(
        (run.record.model_fingerprint, blueprint.storage, blueprint.vocab_size, model.source.new_endings)
    )
    if kept:
        logger.info("The base is loaded already.")
    return kept


def _begin_folder(run: RunPlan, max_length: int, session: Session) -> MetricsFile:
    folder = session.folder
    resume.clear_the_way(folder, run.resume)
    log_to_file(folder.path / "logs" / f"rank-{session.ranks.rank}.log")
    if folder.is_writer:
        strategy = run.step.layout.name
        named = {} if strategy == "single" else {"strategy": strategy}
        repeatable = run.settings.replace(resume="auto", max_length=max_length, **named)
        write_atomically(folder.path / "run_config.yaml", repeatable.to_yaml().encode())
        write_atomically(folder.path / RECORD_FILE, run.record.to_bytes())
    history = (run.resume.checkpoint / METRICS_FILE).read_bytes() if run.resume.checkpoint else b""
    return MetricsFile(folder.path if folder.is_writer else None, history)


def _progress_on_this_layout(run: RunPlan, world_size: int, has_dropout: bool) -> Progress:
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
        if may_have_had_damaged_base(run.record.settings, run.record.notes.data_rules, before):
            logger.warning(
                "An earlier release began this run under FSDP. If that was on GPUs, it trained against a damaged base."
                "\nFix: Then start afresh with --resume never. CHANGELOG.md says how to tell."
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
