"""From settings to a ready trainer: settings, model, examples, updates, micro-batches, weights, checkpoint."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from qlora_dist.checkpoint import resume
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import RECORD_FILE, RunRecord
from qlora_dist.checkpoint.saved_adapter import open_adapter
from qlora_dist.checkpoint.write import CheckpointWriter, adapter_config_bytes
from qlora_dist.config.combinations import refuse_unsupported
from qlora_dist.config.settings import Settings
from qlora_dist.data.schedule import Schedule
from qlora_dist.errors import InputError
from qlora_dist.model.adapters import trainable_tensors
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.source import ModelSource
from qlora_dist.model.weights import WeightReader
from qlora_dist.parallel.strategy import make_strategy
from qlora_dist.reporting.metrics import METRICS_FILE, MetricsFile
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.logs import log_to_file, quiet_imports
from qlora_dist.runtime.memory import reuse_freed_memory
from qlora_dist.step.assemble import StepShape, assemble, confirm_layout
from qlora_dist.step.engine import StepEngine
from qlora_dist.step.fit import has_own_dropout
from qlora_dist.step.loss_scale import LossScale
from qlora_dist.training import decide
from qlora_dist.training.arguments import TrainerArguments, refuse_missing_packages, trainer_arguments
from qlora_dist.training.cadence import Cadence
from qlora_dist.training.model_design import ModelDesigner
from qlora_dist.training.run import Run
from qlora_dist.training.session import Session
from qlora_dist.training.trainer import QLoRATrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decided:
    """A run whose settings, data and memory have been checked. No weights are loaded."""

    settings: Settings
    earlier: resume.Earlier
    source: ModelSource
    blueprint: Blueprint
    data: decide.PreparedData
    schedule: Schedule
    cadence: Cadence
    step: decide.StepDecisions
    arguments: TrainerArguments
    reader: WeightReader
    record: RunRecord

    @property
    def lora_config(self) -> Any:
        return (
            None if self.settings.adapter.trains_every_weight else self.blueprint.model.peft_config["default"]
        )

    @property
    def progress(self) -> Progress:
        return self.earlier.progress or Progress()


def decide_run(settings: Settings, session: Session) -> Decided:
    ranks, folder = session.ranks, session.folder
    refuse_missing_packages(settings, settings.parallel.strategy_on(ranks.world_size))
    if settings.adapter.trains_every_weight and not folder.is_shared:
        raise InputError(
            f"A full fine-tune's checkpoints are written in shards, but the nodes don't share {folder.path}.",
            "Put --output_dir on shared storage, or train LoRA, for which each node keeps a copy.",
        )
    earlier = resume.find_earlier_run(folder, settings.run.resume)
    first_adapter = open_adapter(Path(path)) if (path := settings.adapter.init_adapter) else None
    settings, source = decide.resolve(settings, earlier, first_adapter, ranks)
    refuse_unsupported(settings, settings.parallel.strategy_on(ranks.world_size))
    designer = ModelDesigner(settings, source, first_adapter, ranks)
    blueprint = designer.draw(untrained=[])
    date = decide.start_date(earlier, ranks)
    data = decide.tokenise(settings, source, date, ranks)
    pack_to = data.max_length if settings.data.packing else None
    batch_size = settings.batch.update_size(ranks.world_size)
    schedule = Schedule(data.train.lengths, batch_size, settings.optimizer.seed, pack_to)
    cadence = Cadence.of(settings.run, settings.optimizer, schedule.steps_per_epoch, data.eval is not None)
    step = decide.plan_step(settings, blueprint, data, ranks)
    arguments = trainer_arguments(settings, cadence, folder.path, ranks.device)
    reader = designer.open_weights(blueprint)
    if untrained := designer.find_untrained_tokens(blueprint, reader, data.train):
        blueprint = designer.draw(untrained)
    record = decide.identify(settings, source, reader, data, date, ranks)
    earlier.refuse_changes(record, folder)
    return Decided(
        settings, earlier, source, blueprint, data, schedule, cadence, step, arguments, reader, record
    )


def begin_folder(decided: Decided, session: Session) -> MetricsFile:
    folder, checkpoint = session.folder, decided.earlier.checkpoint
    resume.clear_the_way(folder, decided.earlier)
    log_to_file(folder.path / "logs" / f"rank-{session.ranks.rank}.log")
    if folder.is_keeper:
        strategy = decided.step.layout.name
        resolved = decided.settings.replace(
            resume="auto",
            max_length=decided.data.max_length,
            **({} if strategy == "single" else {"strategy": strategy}),
        )
        write_atomically(folder.path / "run_config.yaml", resolved.to_yaml().encode())
        write_atomically(folder.path / RECORD_FILE, decided.record.to_bytes())
    history = (checkpoint / METRICS_FILE).read_bytes() if checkpoint else b""
    return MetricsFile(folder.path if folder.is_keeper else None, history)


@dataclass(frozen=True)
class Ready:
    trainer: QLoRATrainer
    trainable: dict[str, nn.Parameter]
    base_weight_bytes: list[int]


def build_trainer(decided: Decided, session: Session) -> Ready:
    settings, blueprint, ranks = decided.settings, decided.blueprint, session.ranks
    choices = decided.step.plan.choices
    metrics = begin_folder(decided, session)
    with quiet_imports():  # accelerate imports DeepSpeed here, if it is installed.
        trainer = QLoRATrainer(blueprint.model, decided.arguments, decided.source.tokenizer)
    strategy = make_strategy(decided.step.layout, ranks)
    shape = StepShape(choices.micro_batch_tokens, choices.head_chunk_tokens, choices.recomputed_blocks)
    root = assemble(blueprint, decided.reader, strategy, shape, between_units=session.agree)
    trainable = trainable_tensors(blueprint.model)
    strategy.start(root, trainer.make_optimizer)
    base_weight_bytes = confirm_layout(root, strategy)
    if decided.earlier.checkpoint:
        resume.restore(decided.earlier.checkpoint, strategy, trainable)
    if not choices.lean:
        reuse_freed_memory()

    has_dropout = settings.adapter.lora_dropout > 0 or has_own_dropout(decided.source.config)
    engine = StepEngine(
        root,
        strategy,
        ranks,
        decided.step.limit,
        seed=settings.optimizer.seed,
        noise_alpha=settings.optimizer.neftune_noise_alpha or 0.0,
        may_share_prefix=blueprint.fast,
        has_dropout=has_dropout,
    )
    files = {RECORD_FILE: decided.record.to_bytes()}
    if decided.lora_config:
        files["adapter_config.json"] = adapter_config_bytes(decided.lora_config)
    checkpoints = CheckpointWriter(
        session.folder,
        strategy,
        trainable,
        is_adapter=bool(decided.lora_config),
        keep=settings.run.save_total_limit,
        with_optimizer=not settings.run.save_only_model,
    )
    progress = _progress_on_this_layout(decided, ranks.world_size, has_dropout)
    scale = LossScale.for_dtype(settings.model.dtype)
    scale.value, scale.good_updates = progress.loss_scale or scale.value, progress.loss_scale_good_updates
    trainer.attach(
        Run(
            session,
            engine,
            decided.data,
            decided.schedule,
            decided.cadence,
            progress,
            scale,
            metrics,
            checkpoints,
            files,
        )
    )
    return Ready(trainer, trainable, base_weight_bytes)


def _progress_on_this_layout(decided: Decided, world_size: int, has_dropout: bool) -> Progress:
    before, limit = decided.progress, decided.step.limit
    now = dataclasses.replace(
        before,
        world_size=world_size,
        strategy=decided.step.layout.name,
        micro_batch=[limit.tokens, limit.examples],
    )
    if decided.earlier.checkpoint:
        now.resumed_at = [*before.resumed_at, before.step]
        logger.info(
            f"Resuming from {decided.earlier.checkpoint}, saved by {before.strategy} on {before.world_size} rank(s)."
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
