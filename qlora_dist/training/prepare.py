"""Plans a run before a weight is read: its settings, its data, its schedule and its engine."""

import dataclasses
import datetime
import logging
from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.checkpoint.format import Notes, RunRecord, TrainingState
from qlora_dist.checkpoint.hub import prepare_hub_repo
from qlora_dist.checkpoint.migrate import settings_for_resume
from qlora_dist.checkpoint.resume import (
    ResumeState,
    find_resume_state,
    initial_adapter_digest,
    refuse_moving_inputs,
    reopen_finished_run,
)
from qlora_dist.config.flags import is_url
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import GlobalBatchSampler
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.data.render.choices import Choices
from qlora_dist.data.render.prompt_format import PromptDefaults
from qlora_dist.data.render.prompts import RolloutOptions
from qlora_dist.data.summary import describe_dataset
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.choices import warn_if_prompts_are_repeated
from qlora_dist.engine.plan import EnginePlan, plan_training, require_same_on_all_ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import check_installed_packages, open_init_adapter, resolve_training_settings
from qlora_dist.engine.tokenizer import check_framing, inherited_framing, prepare_tokenizer
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import EvalSet
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.models.source import ModelSource
from qlora_dist.rl.distillation import open_teacher
from qlora_dist.rl.tools import rollout_options
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.distill import DistillPlan
from qlora_dist.training.grpo import GRPOPlan
from qlora_dist.training.held_out import compile_eval_schema, name_source_losses
from qlora_dist.training.retain import RetainedPlan
from qlora_dist.training.samples import (
    ReportSample,
    RewardedPair,
    choose_report_samples,
    sample_max_new_tokens,
)
from qlora_dist.training.schedule import (
    BestMetricState,
    Intervals,
    LRSchedule,
    asks_for_extension,
    check_extension,
    refuse_idle_flags,
    refuse_missing_trackers,
    validate_best_model_metric,
    warn_if_patience_unreachable,
    warn_of_kto_imbalance,
)
from qlora_dist.training.session import Session
from qlora_dist.training.updates import RunOutline, UpdatePlan
from qlora_dist.vision.encoder import build_image_source
from qlora_dist.vision.processor import LazyImageProcessor, load_image_processor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    """All that is decided about a run before its weights load."""

    settings: Settings
    resume: ResumeState
    record: RunRecord
    engine: EnginePlan
    data: PreparedData
    batches: GlobalBatchSampler
    intervals: Intervals
    lr_schedule: LRSchedule
    eval_set: EvalSet | None
    """The held-out prompts whose completions are scored."""
    updates: UpdatePlan
    source_losses: dict[int, str]
    """The name of each held-out source's loss, if there are several."""
    samples: list[ReportSample]
    loads_initial_weights: bool
    """Whether the model, until a checkpoint is restored, is the one that the run started from."""
    rewarded_pairs: list[RewardedPair] = field(default_factory=list)
    """What a reward run's report shows in place of `samples`, once it has finished."""

    @property
    def progress(self) -> TrainingState:
        """The run's state as this start finds it."""
        return self.resume.progress or TrainingState()

    @property
    def has_evaluation(self) -> bool:
        return self.data.eval is not None or self.settings.retain.retain_dataset is not None


def prepare_run(settings: Settings, session: Session) -> RunPlan:
    """Checks the settings, the model, the examples and the memory; and last, what needs the weight files."""
    ranks = session.ranks
    if launch.is_elastic():
        settings = _fit_groups_to_ranks(settings, ranks)
    check_installed_packages(settings, ranks.world_size)
    refuse_missing_trackers(settings.run.trackers)
    if settings.objective.has_rewards:
        settings.grpo.require_rewards()
    resume = find_resume_state(session.folder, settings.run.resume)
    if resume.record:
        settings = settings_for_resume(settings, resume.record.settings, resume.record.notes.data_rules)
    if asks_for_extension(settings, resume.record):
        resume = reopen_finished_run(resume, session.folder)
    refuse_moving_inputs(session.folder, resume, settings)

    own_adapter = _own_adapter(settings, resume, session)
    init_adapter = open_init_adapter(settings, own_adapter)
    settings = _resolve_batch_size(settings, resume.record, launch.first_world_size() or ranks.world_size)
    settings, source = resolve_training_settings(settings, init_adapter, ranks, resume.record)
    if settings.run.push_to_hub and ranks.rank == 0:
        prepare_hub_repo(settings.run)
    with ranks.local_main_first():
        prepare_tokenizer(source, settings, init_adapter)
        inherited = inherited_framing(source, init_adapter, resume.record)
        teacher = open_teacher(settings, source.tokenizer) if settings.objective.has_teacher else None
    planner = ModelPlanner.for_training(settings, source, init_adapter, ranks)
    meta_model = planner.build()

    today = ranks.broadcast(datetime.date.today())
    date = datetime.date.fromisoformat(resume.record.start_date) if resume.record else today
    with ranks.local_main_first():
        processor = load_image_processor(source, source.tokenizer, settings.data.max_image_pixels)
    loader = FunctionLoader(session.functions)
    data = _prepare_examples(
        settings, source, processor, inherited, date, rollout_options(settings, loader), ranks
    )
    source_losses = name_source_losses(settings, data, data.eval)
    validate_best_model_metric(settings, source_losses.values())
    pack_to = data.max_length if settings.data.packing else None
    batch_size, seed = settings.batch.update_size(ranks.world_size), settings.optimizer.seed
    batches = GlobalBatchSampler(
        data.train.lengths, batch_size, seed, pack_to, continues=data.train.continues
    )
    intervals = Intervals.of(settings, batches.steps_per_epoch, data.eval is not None)
    warn_if_patience_unreachable(settings, intervals)
    lr_schedule = LRSchedule.of(settings.optimizer, intervals)
    outline = RunOutline(
        settings=settings,
        resume=resume,
        data=data,
        batches=batches,
        intervals=intervals,
        source_losses=source_losses,
        planner=planner,
        processor=processor,
        teacher=teacher,
        loader=loader,
        functions=session.functions,
    )
    updates = _update_plan_class(settings)(outline, meta_model)
    settings, eval_set = updates.settings, updates.eval_set

    # A run's own adapter has all the token rows that its first start chose.
    has_own_adapter = ranks.broadcast(own_adapter is not None)
    engine = plan_training(
        settings,
        planner,
        meta_model,
        updates.lengths,
        None if has_own_adapter else data.train,
        data.image_store,
        _earlier_step(resume.progress, ranks),
    )
    samples = choose_report_samples(engine, data, eval_set)
    _plan_decoding(engine, data, samples, updates)
    if eval_set:
        warn_if_prompts_are_repeated(engine, eval_set.choice_prompts)
        compile_eval_schema(engine, eval_set, source.tokenizer)
        _refuse_other_schema_for_best(settings, resume, eval_set)
    record = _make_run_record(engine, data, resume, date, updates)
    engine.images = build_image_source(
        data, processor, settings.data, record.model_fingerprint, settings.model.dtype, ranks
    )
    resume.refuse_changes(record, session.folder, settings.run.remote_dir if session.remote.fetched else None)
    lora_config = engine.meta_model.lora_config
    resume.refuse_other_trained_tokens(lora_config and lora_config.trainable_token_indices)
    if resume.result:
        updates.check_finished_run(session.folder)
    if resume.is_extended:
        check_extension(settings, resume, intervals, lr_schedule)
    return RunPlan(
        settings,
        resume,
        record,
        engine,
        data,
        batches,
        intervals,
        lr_schedule,
        eval_set,
        updates,
        source_losses,
        samples,
        not has_own_adapter,
    )


def _update_plan_class(settings: Settings) -> type[UpdatePlan]:
    if settings.objective.has_rewards:
        return GRPOPlan
    if settings.objective.has_teacher:
        return DistillPlan
    return RetainedPlan if settings.retain.retain_dataset else UpdatePlan


def _fit_groups_to_ranks(settings: Settings, ranks: Ranks) -> Settings:
    """Gives up groups that the ranks of an elastic job can't form just now. They don't change the result."""
    parallel, count = settings.parallel, ranks.world_size
    if parallel.sequence_parallel != "auto" and count % parallel.sequence_parallel:
        logger.warning(
            f"--sequence_parallel {parallel.sequence_parallel} doesn't divide {count} rank(s), so for now it is auto."
        )
        settings = settings.replace(sequence_parallel="auto")
    if parallel.strategy == "hsdp" and count > 1:
        size, *others = set(ranks.gather(parallel.shard_group_size or ranks.on_node))
        if others or count % size:
            logger.warning(f"hsdp can't split these {count} ranks into its groups, so for now they use fsdp.")
            settings = settings.replace(strategy="fsdp", shard_group_size=None)
    return settings


def _own_adapter(settings: Settings, resume: ResumeState, session: Session) -> Path | None:
    """The adapter that the run has saved, if it is to be opened in place of --init_adapter."""
    own, initial = resume.own_adapter(session.folder), settings.adapter.init_adapter
    # The reference of an extended run may have more to score.
    needs_initial = resume.is_extended and settings.objective.needs_reference
    return (
        None
        if needs_initial and initial and all(session.ranks.gather(initial_adapter_digest(initial)))
        else own
    )


def _resolve_batch_size(settings: Settings, resumed: RunRecord | None, world_size: int) -> Settings:
    """Fixes the global batch size and the warm-up. A `resumed` run keeps the size that it began with."""
    batch = settings.batch
    if resumed and (batch.per_device_batch_size or batch.global_batch_size):
        size = batch.global_batch_size or resumed.settings["global_batch_size"]
    else:
        size = batch.update_size(world_size)
        if batch.per_device_batch_size and not batch.global_batch_size and launch.is_elastic():
            logger.warning(
                f"The global batch size is {size}, from the {world_size} rank(s) that came first."
                " Give --global_batch_size, and the result won't depend on that."
            )
    if batch.gradient_accumulation_steps and resumed:
        logger.info(f"The global batch size stays {size}, as at the first start.")
    return settings.replace(
        global_batch_size=size, gradient_accumulation_steps=None, warmup_steps=settings.optimizer.warmup
    )


def _prepare_examples(
    settings: Settings,
    source: ModelSource,
    processor: LazyImageProcessor | None,
    inherited: PromptDefaults,
    date: datetime.date,
    rollouts: RolloutOptions | None,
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
            rollouts=rollouts,
        )
    require_same_on_all_ranks(ranks, "data", (data.fingerprint, data.eval_fingerprint))
    refuse_idle_flags(settings, has_eval=data.eval is not None)
    logger.info(describe_dataset(data.summary, data.train, source.tokenizer))
    check_framing(source, data)
    warn_of_kto_imbalance(settings, data.train)
    return data


def _earlier_step(progress: TrainingState | None, ranks: Ranks) -> tuple[str, int] | None:
    if progress and progress.world_size == ranks.world_size and progress.micro_batch:
        return progress.strategy, progress.micro_batch[0] or 0
    return None


def _plan_decoding(
    engine: EnginePlan, data: PreparedData, samples: list[ReportSample], updates: UpdatePlan
) -> None:
    """Prepares the engine to generate, if the report, the updates or the evaluations ask for it."""
    lengths = [len(sample.prompt) + sample_max_new_tokens(samples) for sample in samples]
    lengths += [engine.lengths.longest] * bool(engine.lengths.completion)
    if (eval_set := updates.eval_set) and not eval_set.choice_prompts:
        teacher = engine.lengths.teacher
        lengths.append(eval_set.max_sequence_length + (teacher.extra_tokens if teacher else 0))
    if updates.longest_decoded:
        lengths.append(updates.longest_decoded)
    if lengths:
        engine.plan_decoding(data.prompt_format.stop_token_ids, max(lengths))


def _refuse_other_schema_for_best(settings: Settings, resume: ResumeState, eval_set: EvalSet) -> None:
    """Where a score chooses the best weights, all evaluations must have one schema."""
    best = BestMetricState.read(resume.checkpoint).best
    name = settings.evaluation.best_metric_name
    if best and best.marks and name in best.marks.scores and best.marks.schema != eval_set.schema_text:
        raise InputError(
            f"--json_schema has changed, and the run's best weights so far were chosen by {name} as it was.",
            f"To go on with the run, put it back as it was: {best.marks.schema or 'none':.300}.",
        )


def _make_run_record(
    engine: EnginePlan, data: PreparedData, resume: ResumeState, date: datetime.date, updates: UpdatePlan
) -> RunRecord:
    settings, ranks = engine.settings, engine.planner.ranks
    first = settings.adapter.init_adapter
    digest = initial_adapter_digest(first) if ranks.rank == 0 else None
    known = resume.record.notes if resume.record else Notes()
    choices = data.choices or Choices.of_answers(data.label_counts)
    notes = Notes(
        choices=dataclasses.asdict(choices) if choices.column or len(choices.labels) > 1 else None,
        data_rules=settings.data.rules,
        is_max_length_given=settings.data.max_length is not None,
        first_adapter_digest=known.first_adapter_digest or ranks.broadcast(digest),
        first_adapter_path=ranks.broadcast(
            first if is_url(first) else str(Path(first).expanduser().absolute())
        )
        if first and (settings.objective.needs_reference or settings.retain.retain_dataset)
        else None,
    )
    notes = updates.open_weights(engine, notes)
    return RunRecord(
        settings=settings.replace(max_length=data.max_length).fixed_on_resume(),
        base_model=settings.model.base_model,
        model_fingerprint=engine.base_fingerprint,
        data_fingerprint=data.fingerprint,
        eval_fingerprint=data.eval_fingerprint,
        start_date=date.isoformat(),
        prompt_format=data.prompt_format.to_json(),
        notes=notes,
    )
