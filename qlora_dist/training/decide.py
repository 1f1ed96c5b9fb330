"""Decide first, load later: everything about a run that is settled before a weight is read."""

import datetime
import logging
from dataclasses import dataclass
from typing import Any

from qlora_dist.checkpoint.record import RunRecord
from qlora_dist.checkpoint.resume import Earlier
from qlora_dist.checkpoint.saved_adapter import SavedAdapter
from qlora_dist.config.fields import as_names
from qlora_dist.config.model import AdapterSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.describe import describe
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.data.schedule import MicroBatchLimit
from qlora_dist.errors import InputError
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.quantize import stored_quantization
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.model.weights import WeightReader, model_fingerprint
from qlora_dist.parallel.strategy import Layout
from qlora_dist.planning.choose import Plan, choose, workload
from qlora_dist.planning.estimate import Setup
from qlora_dist.planning.sizes import measure
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.runtime.memory import format_bytes
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.fit import has_length_dependent_positions

logger = logging.getLogger(__name__)


def resolve(
    settings: Settings, earlier: Earlier, first_adapter: SavedAdapter | None, ranks: Ranks
) -> tuple[Settings, ModelSource]:
    """Give each open setting its value. Those that depend on the hardware keep the one from the first start."""
    first = earlier.record.settings if earlier.record else {}
    batch, dtype = settings.batch, str(settings.model.dtype)
    if dtype == "auto":
        dtype = first.get("dtype") or ranks.broadcast(ranks.device.fastest_dtype)
    if dtype == "bfloat16" and not ranks.device.has_native_bfloat16:
        logger.warning(
            f"This device has no native bfloat16: {ranks.device.fastest_dtype} is many times faster."
        )
    changes: dict[str, Any] = {
        "dtype": dtype,
        "global_batch_size": _update_size(settings, first, ranks.world_size),
        "gradient_accumulation_steps": None,
        "warmup_steps": settings.optimizer.warmup,
    }
    if batch.gradient_accumulation_steps and first:
        logger.info(f"The global batch size stays {changes['global_batch_size']}, as at the first start.")
    if first_adapter:
        changes |= _lora_settings_of(first_adapter, settings.adapter)
    elif not settings.adapter.trains_every_weight:
        changes |= {"lora_alpha": settings.adapter.alpha, "lora_targets": settings.adapter.target_names}
    with ranks.node_leader_first():
        source = open_model(settings.model)
        stored = stored_quantization(source.config, settings.model)
    if stored:
        logger.info(f"The checkpoint is {stored} already, and is used as it is.")
        changes["quantization"] = stored
    settings = settings.replace(**changes)
    if settings.model.quantization == "fp4" and not ranks.device.has_fp4:
        raise InputError(f"bitsandbytes has no fp4 on {ranks.device.type}.", "Use --quantization nf4.")
    return settings, open_model(settings.model)


def _lora_settings_of(adapter: SavedAdapter, given: AdapterSettings) -> dict[str, Any]:
    config = adapter.config
    targets = [
        *as_names(
            sorted(config.target_modules) if isinstance(config.target_modules, set) else config.target_modules
        ),
        *(config.target_parameters or []),
    ]
    theirs = {
        "lora_r": config.r,
        "lora_alpha": float(config.lora_alpha),
        "lora_dropout": config.lora_dropout,
        "lora_targets": sorted(targets),
        "use_rslora": config.use_rslora,
        "use_dora": config.use_dora,
        "lora_modules_to_save": sorted(config.modules_to_save or []),
    }
    ours = vars(given) | {
        "lora_targets": given.target_names,
        "lora_modules_to_save": given.saved_module_names,
    }
    for name, value in theirs.items():
        if getattr(given, name) != getattr(AdapterSettings, name) and ours[name] != value:
            raise InputError(
                f"--{name} is {getattr(given, name)}, and {adapter.folder} has {value}.",
                f"Remove --{name}: the run takes its LoRA settings from --init_adapter.",
            )
    logger.info(
        f"Starting from {adapter.folder}, with its settings: r {config.r}, alpha {config.lora_alpha}."
    )
    return theirs


def _update_size(settings: Settings, first: dict[str, Any], world_size: int) -> int:
    batch = settings.batch
    if first and batch.per_device_batch_size:
        return batch.global_batch_size or first["global_batch_size"]
    return batch.global_batch_size if first and batch.global_batch_size else batch.update_size(world_size)


def start_date(earlier: Earlier, ranks: Ranks) -> datetime.date:
    if earlier.record:
        return datetime.date.fromisoformat(earlier.record.start_date)
    return ranks.broadcast(datetime.date.today())


def tokenise(settings: Settings, source: ModelSource, date: datetime.date, ranks: Ranks) -> PreparedData:
    with ranks.node_leader_first():
        data = prepare_data(
            settings.data,
            source.tokenizer,
            context_length=source.context_length,
            vocab_size=source.vocab_size,
            start_date=date,
            show_progress=shows_bars(),
        )
    _refuse_disagreement(ranks, "data", (data.fingerprint, data.eval_fingerprint))
    run = settings.run
    asked = {"max_eval_loss": run.max_eval_loss is not None, "eval_steps": run.eval_steps}
    asked["eval_strategy"] = run.eval_strategy in ("epoch", "steps")
    if data.eval is None and (flag := next((name for name, is_asked in asked.items() if is_asked), None)):
        raise InputError(
            f"--{flag} needs held-out data, and there is none.", "Add --eval_dataset or --eval_fraction."
        )
    logger.info(describe(data, source.tokenizer))
    return data


@dataclass(frozen=True)
class StepDecisions:
    plan: Plan
    layout: Layout
    limit: MicroBatchLimit


def plan_step(settings: Settings, blueprint: Blueprint, data: PreparedData, ranks: Ranks) -> StepDecisions:
    batch, parallel = settings.batch, settings.parallel
    strategy = parallel.strategy_on(ranks.world_size)
    if strategy == "single" and parallel.strategy != "auto":
        logger.warning(
            f"--strategy {parallel.strategy} has only one process to spread over, so this runs as single."
        )
    if batch.update_size(ranks.world_size) < ranks.world_size and not settings.data.packing:
        logger.warning(
            f"An update has {batch.global_batch_size} examples, so some of {ranks.world_size} ranks idle."
        )
    ranks_per_copy = parallel.ranks_per_copy(ranks.world_size, ranks.broadcast(ranks.on_node))
    on_cpu, optim = ranks.device.is_cpu, settings.optimizer.optim
    setup = Setup(strategy, ranks.world_size, ranks_per_copy, parallel.offload, on_cpu, optim)
    longest = max(int(store.lengths.max()) for store in (data.train, data.eval) if store is not None)
    work = workload(batch, longest, data.max_length if settings.data.packing else longest, ranks.world_size)
    memory = min(ranks.gather(ranks.device.memory))
    plan = choose(measure(blueprint), setup, work, batch.gradient_checkpointing, memory)
    choices = plan.choices

    most_examples = None if settings.data.packing else batch.per_device_batch_size
    if has_length_dependent_positions(blueprint.bare.config, longest):
        logger.info("This model's rotary scaling depends on the length, so each example is a micro-batch.")
        most_examples = 1
    logger.info(
        f"{'Fast step' if blueprint.fast else 'Plain path'} in {settings.model.dtype}: micro-batches of up to"
        f" {choices.micro_batch_tokens:,} tokens, {choices.recomputed_blocks} blocks recomputed,"
        f"{' gathered blocks kept beside the shards,' if choices.keep_gathered else ''}"
        f"{' adapters sharded,' if choices.shard_adapters else ''}"
        f" about {format_bytes(plan.estimate.total)} of {format_bytes(memory)} for each rank."
    )
    if not plan.fits:
        logger.warning(
            "This run probably won't fit in memory. `qlora-dist plan` with the same flags says what would:"
            " a lower --max_length, more ranks, --strategy fsdp, or --offload true."
        )
    is_mixed = settings.adapter.trains_every_weight and settings.model.dtype != "float32"
    layout = Layout(
        name=strategy,
        ranks_per_copy=ranks_per_copy,
        offload=parallel.offload,
        keep_gathered=choices.keep_gathered,
        shard_adapters=choices.shard_adapters and not settings.optimizer.needs_whole_tensors,
        working_dtype=blueprint.storage.compute if is_mixed else None,
        max_grad_norm=settings.optimizer.max_grad_norm,
        deepspeed_file=parallel.deepspeed,
    )
    return StepDecisions(
        plan, layout, MicroBatchLimit(choices.micro_batch_tokens, most_examples, not blueprint.fast)
    )


def identify(
    settings: Settings,
    source: ModelSource,
    reader: WeightReader,
    data: PreparedData,
    date: datetime.date,
    ranks: Ranks,
) -> RunRecord:
    own = model_fingerprint(source, reader) if ranks.local_rank == 0 else None
    return RunRecord(
        settings=settings.replace(max_length=data.max_length).result_defining(),
        base_model=settings.model.base_model,
        model_fingerprint=_refuse_disagreement(ranks, "base model", own),
        data_fingerprint=data.fingerprint,
        eval_fingerprint=data.eval_fingerprint,
        start_date=date.isoformat(),
        prompt_format=data.prompt_format.to_json(),
    )


def _refuse_disagreement(ranks: Ranks, what: str, own: Any) -> Any:
    values = ranks.gather(own)
    for rank, value in enumerate(values):
        if value not in (None, values[0]):
            raise InputError(
                f"Rank {rank} sees other content in the {what} than rank 0.",
                "Give every node the same files.",
            )
    return values[0]
