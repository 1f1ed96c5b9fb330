"""Plans a run's model, data and updates before a weight is read."""

import dataclasses
import datetime
import importlib.util
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from qlora_dist.checkpoint.folder import adapter_digest
from qlora_dist.checkpoint.format import Notes, RunRecord, TrainingState
from qlora_dist.checkpoint.hub import prepare_hub_repo
from qlora_dist.checkpoint.migrate import adapts_misnamed_layers, settings_for_resume
from qlora_dist.checkpoint.resume import (
    ResumeState,
    find_resume_state,
    refuse_moving_inputs,
    reopen_finished_run,
)
from qlora_dist.config.model import STRATEGY_TRAITS, StrategyTraits
from qlora_dist.config.settings import Settings, check_strategy_support
from qlora_dist.data.batch import GlobalBatchSampler
from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.data.prepare import PreparedData, describe_dataset, prepare_data
from qlora_dist.data.render.prompt_format import PromptDefaults
from qlora_dist.distributed.ranks import (
    MeasuredSpeeds,
    Ranks,
    measure_all_gather_bandwidth,
    measure_matmul_flops,
)
from qlora_dist.engine.checks.checksums import ModelCheckError
from qlora_dist.engine.optimizer import OptimizerPlan, count_warmup, plan_optimizer
from qlora_dist.engine.plan import ModelPlanner
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import EvalSet
from qlora_dist.generation import DecodingPlan
from qlora_dist.kernels.layers import matmul
from qlora_dist.kernels.registry import DEVICE_SPECIFIC_KERNELS, Kernels
from qlora_dist.memory.planner import DataLengths, describe_memory_plan
from qlora_dist.memory.step_plan import StepPlan, plan_generation, plan_step
from qlora_dist.models.load import WeightReader, model_fingerprint
from qlora_dist.models.lora import layers_to_leave_unquantized
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.quantize import check_bnb_optimizer_size, stored_bnb_quant_type
from qlora_dist.models.skeleton import embedding_and_head_names
from qlora_dist.models.source import ModelSource
from qlora_dist.runtime.host_memory import format_bytes
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.callbacks import RunArguments, describe_run, refuse_missing_trackers
from qlora_dist.training.defaults import (
    asks_for_extension,
    check_extension,
    fill_in_settings,
    open_init_adapter,
    start_date,
)
from qlora_dist.training.intervals import (
    Intervals,
    refuse_idle_flags,
    validate_best_model_metric,
    warn_if_patience_unreachable,
    warn_of_kto_imbalance,
)
from qlora_dist.training.session import Session
from qlora_dist.training.tokenizer import check_framing, inherited_framing, prepare_tokenizer
from qlora_dist.vision.encoder import ImageSource, build_image_source
from qlora_dist.vision.processor import LazyImageProcessor, load_image_processor

logger = logging.getLogger(__name__)

BASE_COMPLETIONS_FILE = "first_answers.json"
_SAMPLE_CANDIDATES = 64
_SAMPLE_MAX_NEW_TOKENS = 128
_OPENING_TOKENS = 32

T = TypeVar("T")


@dataclass
class ReportSample:
    prompt: list[int]
    expected: list[int]
    before: list[int] | None = None
    after: list[int] | None = None


def choose_report_samples(
    held_out: TokenizedDataset | None, count: int, most_tokens: int
) -> list[ReportSample]:
    """The shortest of the first prompts. Side by side they take no more tokens than a micro-batch."""
    if held_out is None:
        return []
    firsts = np.flatnonzero(~held_out.is_bad)[: max(count, _SAMPLE_CANDIDATES)].tolist()
    candidates = (_sample_from_first_turn(held_out[index]) for index in firsts)
    distinct = {tuple(sample.prompt): sample for sample in candidates}
    shortest = sorted(distinct.values(), key=lambda sample: len(sample.prompt))[:count]
    return [
        sample for rows, sample in enumerate(shortest, start=1) if rows * len(sample.prompt) <= most_tokens
    ]


def _sample_from_first_turn(example: Example) -> ReportSample:
    ids, is_supervised = example.input_ids.tolist(), example.labels != IGNORE_LABEL
    start = int(is_supervised.argmax())
    if start <= 1:  # Nothing marks a prompt, so the text's opening serves as one.
        start = max(1, min(_OPENING_TOKENS, len(ids) // 2))
        while start < len(ids) - 1 and not is_supervised[start] and min(ids) < 0:
            start += 1  # To the image's end.
    length = int(np.append(is_supervised[start:], False).argmin())
    return ReportSample(ids[:start], ids[start : start + length])


def sample_max_new_tokens(samples: list[ReportSample]) -> int:
    return min(_SAMPLE_MAX_NEW_TOKENS, 8 + 2 * max(len(sample.expected) for sample in samples))


def serialize_base_completions(samples: list[ReportSample]) -> bytes:
    """For the checkpoints: after a resume the untrained model is gone."""
    return json.dumps([{"prompt": it.prompt, "answer": it.before} for it in samples if it.before]).encode()


def load_base_completions(samples: list[ReportSample], checkpoint: Path) -> None:
    if (path := checkpoint / BASE_COMPLETIONS_FILE).exists():
        known = {tuple(it["prompt"]): it["answer"] for it in json.loads(path.read_bytes())}
        for sample in samples:
            sample.before = known.get(tuple(sample.prompt))


def measure_speeds(ranks: Ranks, dtype: torch.dtype, strategy: StrategyTraits) -> MeasuredSpeeds:
    """The network only if weights will cross it."""
    matrix = measure_matmul_flops(ranks, matmul, dtype)
    speeds = MeasuredSpeeds(
        matrix,
        *(measure_all_gather_bandwidth(ranks) if strategy.shards_weights and ranks.world_size > 1 else ()),
    )
    words = f"Each rank multiplies large matrices at {matrix / 1e9:,.0f} GFLOP/s"
    words += f", and all gather at {speeds.gather / 1e9:,.1f} GB/s" if speeds.gather else ""
    words += f"; within a node, at {speeds.gather_in_node / 1e9:,.1f} GB/s" if speeds.gather_in_node else ""
    logger.info(f"{words}.")
    return speeds


@dataclass(frozen=True)
class ModelPlan:
    source: ModelSource
    meta_model: MetaModel
    reader: WeightReader
    model_planner: ModelPlanner
    untrained_tokens: list[int]
    """With these two, the blueprint can be drawn again."""
    images: ImageSource | None = None


@dataclass(frozen=True)
class DataPlan:
    examples: PreparedData
    schedule: GlobalBatchSampler
    samples: list[ReportSample]
    """Held-out prompts that the report shows."""
    eval_set: EvalSet | None
    decoding: DecodingPlan | None
    """None if nothing is answered."""
    lengths: DataLengths
    longest_decoded: int


@dataclass(frozen=True)
class RunPlan:
    settings: Settings
    resume: ResumeState
    record: RunRecord
    intervals: Intervals
    step: StepPlan
    speeds: MeasuredSpeeds
    optimizer: OptimizerPlan
    arguments: RunArguments
    loads_first_weights: bool
    """Whether the model, until a checkpoint is restored, is the one that the run started from."""

    @property
    def progress(self) -> TrainingState:
        """As this start finds it."""
        return self.resume.progress or TrainingState()


def prepare_run(settings: Settings, session: Session) -> tuple[ModelPlan, DataPlan, RunPlan]:
    """Check the settings, the model, the examples and the memory; and last, what needs the weight files."""
    ranks = session.ranks
    strategy = settings.parallel.resolve_strategy(ranks.world_size)
    _refuse_missing_packages(settings, strategy)
    resume = find_resume_state(session.folder, settings.run.resume)
    if resume.record:
        settings = settings_for_resume(settings, resume.record.settings, resume.record.notes.data_rules)
    if asks_for_extension(settings, resume.record):
        resume = reopen_finished_run(resume, session.folder)
    refuse_moving_inputs(session.folder, resume, settings)
    own_adapter = resume.own_adapter(session.folder)
    first = settings.adapter.init_adapter
    if (
        resume.is_extended
        and settings.objective.needs_reference
        and first
        and all(ranks.gather(adapter_digest(Path(first))))
    ):
        own_adapter = None  # The reference may have more to score.
    first_adapter = open_init_adapter(settings, own_adapter)
    settings, source = fill_in_settings(settings, resume, first_adapter, ranks)
    check_strategy_support(settings, strategy)
    validate_best_model_metric(settings)
    if settings.run.push_to_hub and ranks.rank == 0:
        prepare_hub_repo(settings.run)

    with ranks.local_main_first():
        prepare_tokenizer(source, settings, first_adapter)
        inherited = inherited_framing(source, first_adapter, resume.record)
    seed = settings.optimizer.seed
    skips_unloadable = not adapts_misnamed_layers(settings.data.rules)
    model_planner = ModelPlanner(
        source, ranks, first_adapter, settings.adapter, STRATEGY_TRAITS[strategy], seed, skips_unloadable
    )
    meta_model = model_planner.draw()
    _check_saved_layers(meta_model, source)
    if settings.optimizer.is_from_bitsandbytes and not ranks.device.is_cpu:
        check_bnb_optimizer_size(
            meta_model.model, settings.optimizer.optim, STRATEGY_TRAITS[strategy].zero_stage, ranks.world_size
        )

    date = start_date(resume, ranks)
    with ranks.local_main_first():
        processor = load_image_processor(source, source.tokenizer, settings.data.max_image_pixels)
    examples = _tokenise(settings, source, processor, inherited, date, ranks)
    meta_model = model_planner.with_images(meta_model, examples.image_store)
    pack_to = examples.max_length if settings.data.packing else None
    update_size = settings.batch.update_size(ranks.world_size)
    schedule = GlobalBatchSampler(
        examples.train.lengths, update_size, seed, pack_to, continues=examples.train.continues
    )
    intervals = Intervals.of(settings, schedule.steps_per_epoch, examples.eval is not None)
    warn_if_patience_unreachable(settings, intervals)
    eval_set = None
    if examples.eval is not None and settings.evaluation.metrics:
        eval_set = EvalSet.from_dataset(
            settings.evaluation,
            examples,
            examples.eval,
            source.tokenizer,
            session.functions,
            settings.data.rules,
        )
    speeds = measure_speeds(ranks, meta_model.storage.compute, STRATEGY_TRAITS[strategy])
    all_lengths = DataLengths.of([examples.train, examples.eval], pack_to)
    step = plan_step(settings, meta_model, all_lengths, ranks, speeds, _earlier_step(resume.progress, ranks))
    _announce(step, settings, meta_model, ranks)
    warmup = count_warmup(settings.optimizer, intervals)
    arguments = describe_run(settings, intervals, warmup, session.folder.path, ranks.device.torch)
    optimizer = plan_optimizer(settings, arguments, intervals, ranks.device)
    most_tokens = min(step.limit.tokens, plan_generation(step, meta_model, 0).cached_tokens)
    samples = choose_report_samples(examples.eval, settings.run.report_prompts, most_tokens)
    lengths = [len(it.prompt) + sample_max_new_tokens(samples) for it in samples] + (
        [eval_set.max_sequence_length] if eval_set else []
    )
    stops = examples.prompt_format.stop_token_ids
    decoding = model_planner.choose_decoding(meta_model, step, stops, max(lengths)) if lengths else None

    reader = model_planner.open_weights(meta_model)
    # A run's own adapter has all the rows that its first start chose.
    is_settled = ranks.broadcast(own_adapter is not None)
    untrained = [] if is_settled else model_planner.find_untrained_tokens(meta_model, reader, examples.train)
    if untrained:
        meta_model = model_planner.draw(untrained, image_store=examples.image_store)
    model = ModelPlan(source, meta_model, reader, model_planner, untrained)
    record = _identify(settings, model, examples, resume, date, ranks)
    images = build_image_source(
        examples, processor, settings.data, record.model_fingerprint, settings.model.dtype, ranks
    )
    model = dataclasses.replace(model, images=images)
    resume.refuse_changes(record, session.folder)
    resume.refuse_other_trained_tokens(
        meta_model.lora_config and meta_model.lora_config.trainable_token_indices
    )
    if resume.is_extended:
        check_extension(settings, resume, intervals, optimizer)
    run = RunPlan(settings, resume, record, intervals, step, speeds, optimizer, arguments, not is_settled)
    return (
        model,
        DataPlan(examples, schedule, samples, eval_set, decoding, all_lengths, max(lengths, default=0)),
        run,
    )


def _earlier_step(progress: TrainingState | None, ranks: Ranks) -> tuple[str, int] | None:
    if progress and progress.world_size == ranks.world_size and progress.micro_batch:
        return progress.strategy, progress.micro_batch[0] or 0
    return None


def _refuse_missing_packages(settings: Settings, strategy: str) -> None:
    if STRATEGY_TRAITS[strategy].engine == "deepspeed" and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f"{strategy} needs DeepSpeed, which isn't installed.", "Run `pip install deepspeed`."
        )
    needs_torchao = settings.optimizer.is_from_torchao or settings.model.quantized_training != "none"
    if needs_torchao and importlib.util.find_spec("torchao") is None:
        raise InputError("This optimizer or quantised training needs torchao.", "Run `pip install torchao`.")
    refuse_missing_trackers(settings.run.trackers)


def _check_saved_layers(meta_model: MetaModel, source: ModelSource) -> None:
    """Linear layers that are trained whole can't be 4-bit, here or where the adapter is loaded."""
    is_four_bit = meta_model.lora_config and source.settings.quantization in ("nf4", "fp4")
    if not (is_four_bit and (layers := layers_to_leave_unquantized(meta_model.model, meta_model.bare))):
        return
    if stored_bnb_quant_type(source.config, source.settings):
        raise InputError(
            f"--lora_modules_to_save trains {', '.join(layers)} whole, but the base is stored in 4 bits.",
            "Give the unquantised model; it is quantised while loading.",
        )
    skipped = [*layers, embedding_and_head_names(meta_model.bare)[1]]
    logger.warning(
        f"--lora_modules_to_save trains {', '.join(layers)} whole and unquantised, so plain peft can't load this"
        " adapter onto a base that is 4-bit throughout."
        f"\nFix: Load the base with BitsAndBytesConfig(llm_int8_skip_modules={skipped}, ...), or merge the adapter."
    )


def _tokenise(
    settings: Settings,
    source: ModelSource,
    processor: LazyImageProcessor | None,
    inherited: PromptDefaults,
    date: datetime.date,
    ranks: Ranks,
) -> PreparedData:
    with ranks.local_main_first():
        data = prepare_data(
            settings.data,
            source.tokenizer,
            context_length=source.context_length,
            vocab_size=source.vocab_size,
            start_date=date,
            show_progress=shows_progress_bars(),
            objective=settings.objective.objective,
            processor=processor,
            inherited=inherited,
        )
    _refuse_disagreement(ranks, "data", (data.fingerprint, data.eval_fingerprint))
    refuse_idle_flags(settings, has_eval=data.eval is not None)
    logger.info(describe_dataset(data, source.tokenizer))
    check_framing(source, data)
    warn_of_kto_imbalance(settings, data.train)
    return data


def _announce(step: StepPlan, settings: Settings, meta_model: MetaModel, ranks: Ranks) -> None:
    asked = settings.parallel.strategy
    if asked not in ("auto", step.layout.name):
        logger.warning(f"--strategy {asked} has only one process to spread over, so this runs as single.")
    batch_size = settings.batch.update_size(ranks.world_size)
    if batch_size * step.setup.sequence_parallel < ranks.world_size and not settings.data.packing:
        logger.warning(
            f"An update has {batch_size} examples, so some of {ranks.world_size} ranks idle."
            " With --sequence_parallel they would share the examples."
        )
    plan = step.memory_plan
    logger.info(
        f"{'Fast step' if meta_model.uses_fast_path else 'Plain path'} in {settings.model.dtype}:"
        f" {describe_memory_plan(step.setup, plan.choices)},"
        f" about {format_bytes(plan.estimate.total)} of {format_bytes(step.memory)} for each rank."
    )
    if not plan.fits:
        logger.warning(
            "This run probably won't fit in memory. `qlora-dist plan` with the same flags says what would:"
            " more ranks, --strategy fsdp, --offload true, or a lower --max_length, which loses answers."
        )


def _identify(
    settings: Settings,
    model: ModelPlan,
    data: PreparedData,
    resume: ResumeState,
    date: datetime.date,
    ranks: Ranks,
) -> RunRecord:
    own = model_fingerprint(model.source, model.reader.files) if ranks.local_rank == 0 else None
    fingerprint = _refuse_disagreement(ranks, "base model", own)
    assert fingerprint is not None
    first = settings.adapter.init_adapter
    digest = adapter_digest(Path(first)) if first and ranks.rank == 0 else None
    known = resume.record.notes if resume.record else Notes()
    notes = Notes(
        data_rules=settings.data.rules,
        is_max_length_given=settings.data.max_length is not None,
        first_adapter_digest=known.first_adapter_digest or ranks.broadcast(digest),
        first_adapter_path=ranks.broadcast(str(Path(first).expanduser().absolute()))
        if first and settings.objective.needs_reference
        else None,
    )
    return RunRecord(
        settings=settings.replace(max_length=data.max_length).fixed_on_resume(),
        base_model=settings.model.base_model,
        model_fingerprint=fingerprint,
        data_fingerprint=data.fingerprint,
        eval_fingerprint=data.eval_fingerprint,
        start_date=date.isoformat(),
        prompt_format=data.prompt_format.to_json(),
        notes=notes,
    )


def _refuse_disagreement(ranks: Ranks, what: str, own: T) -> T:
    """Returns rank 0's value. A rank with None has no opinion."""
    values = ranks.gather(own)
    for rank, value in enumerate(values):
        if value not in (None, values[0]):
            raise InputError(
                f"Rank {rank} sees other content in the {what} than rank 0.",
                "Give every node the same files. In a script, seed whatever shuffles or splits the rows.",
            )
    return values[0]


def safer_plans(
    failure: ModelCheckError, model: ModelPlan, data: DataPlan, run: RunPlan, ranks: Ranks
) -> tuple[ModelPlan, DataPlan, RunPlan]:
    """First without the kernels that are made for the device, then on the plain path. After that, raise `failure`."""
    before = model.meta_model.kernels
    if not (failure.fault.is_arithmetic and before):
        raise failure
    kernels: Kernels = before - DEVICE_SPECIFIC_KERNELS if before & DEVICE_SPECIFIC_KERNELS else frozenset()
    meta_model = model.model_planner.draw(
        model.untrained_tokens, image_store=data.examples.image_store, kernels=kernels
    )
    way = f"without {', '.join(sorted(before - kernels))}" if kernels else "on the plain path"
    try:
        step = plan_step(run.settings, meta_model, data.lengths, ranks, run.speeds)
    except InputError as refusal:
        logger.warning(f"Training {way} might pass the check, but isn't possible: {refusal}")
        raise failure from None
    if run.step.memory_plan.fits and not step.memory_plan.fits:
        logger.warning(
            f"Training {way} might pass the check, but wouldn't fit in memory."
            "\nFix: Give it more ranks or a lower --max_length."
        )
        raise failure
    logger.warning(
        f"The model fails its check {failure.summary}. Loading it again to train {way}, which is slower."
    )
    if data.decoding:
        stops = data.examples.prompt_format.stop_token_ids
        decoding = model.model_planner.choose_decoding(meta_model, step, stops, data.longest_decoded)
        data = dataclasses.replace(data, decoding=decoding)
    # Any earlier run has been moved aside by now.
    resume = dataclasses.replace(run.resume, displaces_run=False)
    return (
        dataclasses.replace(model, meta_model=meta_model),
        data,
        dataclasses.replace(run, step=step, resume=resume),
    )
