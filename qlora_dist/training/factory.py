"""From a decided run to a ready trainer: the folder, the weights, the checkpoint."""

import dataclasses
import logging
from dataclasses import dataclass

from torch import nn

from qlora_dist.checkpoint import resume
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.write import CheckpointWriter, adapter_config_bytes
from qlora_dist.model.adapters.lora import trainable_tensors
from qlora_dist.model.traits import has_own_dropout
from qlora_dist.parallel.strategy import Strategy, make_strategy
from qlora_dist.reporting.metrics import METRICS_FILE, MetricsFile
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.logs import log_to_file, quiet_imports
from qlora_dist.runtime.memory import grow_heap_in_huge_pages, reuse_freed_memory
from qlora_dist.step.assemble import assemble, confirm_layout
from qlora_dist.step.engine import StepEngine
from qlora_dist.step.loss_model import LossModel
from qlora_dist.step.loss_scale import LossScale
from qlora_dist.training.decide import Decided
from qlora_dist.training.run import Run
from qlora_dist.training.session import Session
from qlora_dist.training.trainer import QLoRATrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ready:
    trainer: QLoRATrainer
    trainable: dict[str, nn.Parameter]
    base_weight_bytes: list[int]


def build_trainer(decided: Decided, session: Session) -> Ready:
    blueprint, choices = decided.blueprint, decided.step.plan.choices
    metrics = _begin_folder(decided, session)
    with quiet_imports():  # accelerate imports DeepSpeed here, if it is installed.
        trainer = QLoRATrainer(blueprint.model, decided.arguments, decided.source.tokenizer)

    strategy = make_strategy(decided.step.layout, session.ranks)
    root = assemble(
        blueprint,
        decided.reader,
        strategy,
        head_chunk_tokens=choices.head_chunk_tokens,
        recomputed_blocks=choices.recomputed_blocks,
        between_units=session.agree,
    )
    trainable = trainable_tensors(blueprint.model)
    strategy.start(root, trainer.make_optimizer)
    base_weight_bytes = confirm_layout(root, strategy)
    if decided.earlier.checkpoint:
        resume.restore(decided.earlier.checkpoint, strategy, trainable)
    if not choices.lean:
        reuse_freed_memory()
        # Not where units are gathered: each large buffer would leave a hole of its size.
        if session.ranks.device.is_cpu and strategy.layout.ranks_per_copy == 1:
            grow_heap_in_huge_pages()

    engine = _engine(decided, root, strategy)
    progress = _progress_on_this_layout(decided, session.ranks.world_size, engine.has_dropout)
    scale = LossScale.for_dtype(decided.settings.model.dtype)
    scale.value, scale.good_updates = progress.loss_scale or scale.value, progress.loss_scale_good_updates
    checkpoints = _checkpoint_writer(decided, session, strategy, trainable)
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
        )
    )
    return Ready(trainer, trainable, base_weight_bytes)


def _begin_folder(decided: Decided, session: Session) -> MetricsFile:
    folder, checkpoint = session.folder, decided.earlier.checkpoint
    resume.clear_the_way(folder, decided.earlier)
    log_to_file(folder.path / "logs" / f"rank-{session.ranks.rank}.log")
    if folder.is_writer:
        strategy = decided.step.layout.name
        resolved = decided.settings.replace(
            resume="auto",
            max_length=decided.data.max_length,
            **({} if strategy == "single" else {"strategy": strategy}),
        )
        write_atomically(folder.path / "run_config.yaml", resolved.to_yaml().encode())
        write_atomically(folder.path / RECORD_FILE, decided.record.to_bytes())
    history = (checkpoint / METRICS_FILE).read_bytes() if checkpoint else b""
    return MetricsFile(folder.path if folder.is_writer else None, history)


def _engine(decided: Decided, root: LossModel, strategy: Strategy) -> StepEngine:
    settings = decided.settings
    return StepEngine(
        root,
        strategy,
        strategy.ranks,
        decided.step.limit,
        seed=settings.optimizer.seed,
        noise_alpha=settings.optimizer.neftune_noise_alpha or 0.0,
        may_share_prefix=decided.blueprint.fast,
        has_dropout=settings.adapter.lora_dropout > 0 or has_own_dropout(decided.source.config),
    )


def _checkpoint_writer(
    decided: Decided, session: Session, strategy: Strategy, trainable: dict[str, nn.Parameter]
) -> CheckpointWriter:
    run = decided.settings.run
    writer = CheckpointWriter(
        session.folder,
        strategy,
        trainable,
        is_adapter=bool(decided.lora_config),
        keep=run.save_total_limit,
        with_optimizer=not run.save_only_model,
    )
    writer.constant_files[RECORD_FILE] = decided.record.to_bytes()
    if decided.lora_config:
        writer.constant_files["adapter_config.json"] = adapter_config_bytes(decided.lora_config)
    return writer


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
