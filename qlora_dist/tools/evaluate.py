"""`evaluate`: loss, perplexity and metrics of a model on a data set."""

import contextlib
import dataclasses
import datetime
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerState

from qlora_dist.checkpoint.migrate import settings_for_evaluation
from qlora_dist.config.choices import ChoicesFlag, parse_choices, splits_by_label
from qlora_dist.config.data import PER_DATASET_FLAGS, DataSettings, parse_dataset_specs
from qlora_dist.config.distill import DISTILL_FLAGS
from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.config.objective import ObjectiveSettings, flag_applies_to_objective
from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.framing import TrainedRowFormat, describe_prompt_defaults, without_source_flags
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.data.render.choices import Choices
from qlora_dist.data.render.prompt_format import PromptDefaults, PromptFormat
from qlora_dist.data.render.prompts import RolloutOptions
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.choices import lengths_for_choices, warn_if_prompts_are_repeated
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError, UnfitFlag
from qlora_dist.eval.classification import ClassificationReport
from qlora_dist.eval.eval_set import EvalSet
from qlora_dist.eval.metrics import MetricFunction
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.losses import make_objective
from qlora_dist.losses.base import ReferenceLogProbs
from qlora_dist.memory.planner import DataLengths
from qlora_dist.rl.distillation import Distillation, open_teacher
from qlora_dist.rl.environment import Environment, prompt_eval_set
from qlora_dist.rl.tools import rollout_options
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.tools.initial_model import DriftPlan, score_initial_model
from qlora_dist.training.held_out import (
    compile_eval_schema,
    evaluate_loss,
    name_source_losses,
    score_eval_set,
    score_teacher,
)
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import LazyImageProcessor, load_image_processor

logger = logging.getLogger(__name__)

# The flags by which a run turned rows into tokens and masks. Its length limit fitted only its own data.
_TEMPLATE_FLAGS = (
    "prompt_column",
    "completion_column",
    "option_index_base",
    "chosen_column",
    "rejected_column",
    "label_column",
    "dataset_text_field",
    "ignore_columns",
    "prompt_template",
    "no_input_template",
    "system_prompt",
    "drop_system_message",
    "input_separator",
    "chat_template_kwargs",
    "exact_context",
    "response_template",
    "instruction_template",
    "completion_only",
    "sample_by",
    "max_image_pixels",
)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The result of `evaluate`."""

    eval_loss: float
    perplexity: float
    """Not a number, unless the objective is sft."""
    objective: str
    eval_metrics: dict[str, float]
    scored_rows: int
    examples: int
    supervised_tokens: int
    held_out: bool
    """Whether these are the held-out rows, as sft finds them, and not those of --dataset."""
    quantization: str
    dtype: str
    strategy: str
    world_size: int
    intervals: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The 95% intervals of accuracy and macro_f1."""
    classification: ClassificationReport | None = None
    teacher_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """In distill: the teacher's scores on the same rows."""


def inherited_flags(subject: InferenceModel, objective: str | None = None) -> dict[str, Any]:
    """The flags that the user needn't repeat. `objective` is the one that was asked for, if any was."""
    located = subject.source.settings
    defaults = {"base_model": located.base_model, "quantization": subject.quantization}
    recorded = dict(subject.record.settings) if subject.record else {}
    recorded |= {"objective": "reward"} if subject.is_reward_model else {}
    if subject.record:  # a resume may change this flag, so it is stored only with the format
        recorded["ignore_columns"] = subject.record.prompt_format.get("ignore_columns") or None
    inherited = {name: recorded[name] for name in _TEMPLATE_FLAGS if recorded.get(name) is not None}
    if parse_choices(recorded.get("choices")) and (choices := subject.known_choices):
        inherited["choices"] = choices.column or choices.labels
    if objective not in (None, recorded.get("objective", "sft")):
        unfit = ("completion_only", "sample_by")
        return defaults | {
            name: it
            for name, it in inherited.items()
            if flag_applies_to_objective(name, objective) and name not in unfit
        }
    recorded["teacher_model"] = subject.record and subject.record.notes.teacher_path
    of_loss = (
        "seed",
        *GRPO_FLAGS,
        *DISTILL_FLAGS,
        *(field.name for field in dataclasses.fields(ObjectiveSettings)),
    )
    return defaults | inherited | {name: recorded[name] for name in of_loss if recorded.get(name) is not None}


def inherited_retain_flags(subject: InferenceModel) -> dict[str, Any]:
    """Those by which the run read its retained set, so that the same file gives the rows that it held out."""
    recorded = subject.record.settings if subject.record else {}
    return {it: recorded[it] for it in ("retain_max_length", "retain_max_new_tokens") if it in recorded}


def _refuse_other_answer_form(trained: Choices | None, found: Choices | None) -> None:
    """Scored by the other form, the accuracy wouldn't be that of what `generate` answers."""
    if trained and trained.column and found and found.column and trained.are_letters != found.are_letters:
        forms = {True: "an option's letter", False: "an option's text"}
        raise InputError(
            f"The run answers with {forms[trained.are_letters]}, and these rows with {forms[found.are_letters]}.",
            f"Write each answer as {forms[trained.are_letters]}.",
        )


def run_evaluation(
    subject: InferenceModel,
    settings: Settings,
    ranks: Ranks,
    predictions: str | None = None,
    functions: Mapping[str, MetricFunction] | None = None,
) -> Evaluation:
    """Evaluates the model on a data set. All ranks call this, and rank 0 writes the file `predictions`."""
    if record := subject.record:  # Under the run's data rules, it gets its own tokens and held-out rows.
        settings = settings_for_evaluation(settings, record.settings, record.notes.data_rules)
    known = subject.known_choices
    if known and settings.data.asked_choices == ChoicesFlag():
        settings = settings.replace(choices=known.column or known.labels)
    asked = settings.model
    _check_head(subject, settings)
    if predictions is not None and not settings.evaluation.scores_completions:
        raise InputError("--predictions holds the answers that are scored.", "Add --eval_metric.")
    target = predictions_file(predictions, ranks)
    planner = ModelPlanner.for_inference(subject, ranks, asked.quantization, asked.dtype, asked.fast_path)
    model_settings = planner.source.settings
    meta_model = planner.build()
    with ranks.local_main_first():
        processor = load_image_processor(subject.source, subject.tokenizer(), settings.data.max_image_pixels)
        teacher = open_teacher(settings, subject.tokenizer()) if settings.objective.has_teacher else None
    loader = FunctionLoader(functions or {})
    data, store = _load_examples(
        subject, meta_model.vocab_size, settings, rollout_options(settings, loader), processor, ranks
    )
    _refuse_other_answer_form(known, data.choices)
    images = ImageSource(data.image_store, processor) if processor and data.image_store else None
    tokenizer = subject.tokenizer()
    lengths = DataLengths.of([store])
    eval_set = marks = teacher_marks = environment = distillation = None
    if teacher:
        distillation = Distillation.prepare(settings, teacher, data, planner, meta_model)
        lengths = distillation.lengths([store], on_cpu=ranks.device.is_cpu)
        eval_set = prompt_eval_set(settings, data, store, loader) if settings.evaluation.metrics else None
    elif settings.objective.has_rewards:
        # Reward models compute in the policy's dtype, as in the run.
        resolved = settings.replace(dtype=model_settings.dtype)
        environment = Environment.prepare(resolved, data, tokenizer, processor, loader, ranks)
        eval_set = environment.eval_set(store)
        lengths = lengths.with_completions(settings.grpo, data.max_length)
        lengths = lengths.with_reward_models(it.memory_bytes for it in environment.rewards.models)
    elif settings.evaluation.metrics:
        eval_set = EvalSet.from_dataset(
            settings.evaluation,
            data,
            store,
            tokenizer,
            functions or {},
            context_length=subject.source.context_length,
        )
        if known and known.labels:
            eval_set = dataclasses.replace(eval_set, labels=[it.strip() for it in known.labels])
    choice_prompts = eval_set.choice_prompts if eval_set else []
    lengths = lengths_for_choices(lengths, choice_prompts)
    drift = DriftPlan.of(subject, settings, planner, meta_model) if settings.retain.retain_dataset else None
    if drift:
        lengths = drift.retention.lengths(lengths, on_cpu=ranks.device.is_cpu)
    plan = plan_inference(settings, planner, meta_model, lengths, images)
    warn_if_prompts_are_repeated(plan, choice_prompts)
    decoded = [eval_set.max_sequence_length] if eval_set and not choice_prompts else []
    if drift and drift.retention.longest_decoded:
        decoded.append(drift.retention.longest_decoded)
    if distillation and lengths.teacher:
        decoded = [it + lengths.teacher.extra_tokens for it in (*decoded, lengths.longest)]
    if decoded:
        plan.plan_decoding(data.prompt_format.stop_token_ids, max(decoded))
    if eval_set:
        compile_eval_schema(plan, eval_set, tokenizer)
    if distillation:
        distillation.open_weights()
    reference = ReferenceLogProbs()
    objective = make_objective(settings, reference, subject.source.context_length, subject.pad_token_id)
    if settings.objective.needs_reference:
        score_initial_model(subject, plan, objective, reference, store)
    if environment:
        environment.rewards.load_models()
    source_losses = name_source_losses(settings, data, store)
    engine = load_engine(plan)
    with ranks.watchdog.expecting_progress():
        if environment and eval_set:
            figures, marks = environment.evaluate(engine, store, eval_set, TrainerState(max_steps=1))
        elif distillation:
            with contextlib.closing(distillation.load_teacher(engine, eval_set)) as loaded:
                figures = distillation.held_out_losses(engine, loaded, store, lambda: None, source_losses)
                if eval_set:
                    marks = score_eval_set(engine, eval_set, tokenizer)
                    engine.drop_replica()
                    teacher_marks = score_teacher(distillation, loaded, store, eval_set)
        else:
            with tqdm(
                desc="Evaluating", unit=" micro-batches", leave=False, disable=not shows_progress_bars()
            ) as bar:
                figures = evaluate_loss(engine, objective, store, bar.update, source_losses)
                marks = score_eval_set(engine, eval_set, tokenizer, bar.update) if eval_set else None
        if drift:
            with drift.loaded(engine) as initial:
                figures[RETAIN_KL] = initial.drift(drift.places)
    engine.close()
    if eval_set and marks:
        if marks.cut_off:
            logger.warning(
                f"{marks.cut_off:,} completion(s) were cut off at {eval_set.max_new_tokens:,} tokens"
                f" ({eval_set.limit_flag})."
            )
        if strays := eval_set.non_labels(marks):
            logger.warning(strays)
        if target:
            write_atomically(target, eval_set.predictions_jsonl({"_given": marks}))
    loss = figures.pop("loss")
    return Evaluation(
        eval_loss=loss,
        perplexity=_perplexity(loss) if settings.objective.traits.imitates else math.nan,
        objective=settings.objective.objective,
        eval_metrics=figures | (marks.means if marks else {}),
        scored_rows=len(marks.answers) if marks else 0,
        examples=len(store),
        supervised_tokens=int(store.supervised.sum()),
        held_out=store is data.eval,
        quantization=model_settings.quantization,
        dtype=model_settings.dtype,
        strategy=plan.step.layout.name,
        world_size=ranks.world_size,
        intervals=eval_set.intervals(marks) if eval_set and marks else {},
        classification=eval_set.classification(marks) if eval_set and marks else None,
        teacher_metrics=teacher_marks.means if teacher_marks else {},
    )


def run_drift_evaluation(
    subject: InferenceModel, settings: Settings, ranks: Ranks, predictions: str | None = None
) -> Evaluation:
    """Measures only a model's drift from its start, and its loss on the same rows. All ranks call this."""
    subject.refuse_reward_model("--retain_dataset")
    if predictions or settings.evaluation.metrics:
        raise InputError(
            f"--{'predictions' if predictions else 'eval_metric'} is of the answers to --dataset, and there is none.",
            "Add --dataset.",
        )
    asked = settings.model
    planner = ModelPlanner.for_inference(subject, ranks, asked.quantization, asked.dtype, asked.fast_path)
    meta_model = planner.build()
    drift = DriftPlan.of(subject, settings, planner, meta_model)
    retention = drift.retention
    plan = plan_inference(settings, planner, meta_model, retention.lengths(None, on_cpu=ranks.device.is_cpu))
    if retention.longest_decoded:
        plan.plan_decoding(retention.stop_token_ids, retention.longest_decoded)
    engine = load_engine(plan)
    with ranks.watchdog.expecting_progress(), drift.loaded(engine) as reference:
        divergence = reference.drift(drift.places)
        log_probs = engine.log_probs(reference.groups(drift.places, lambda: None))
    engine.close()
    tokens = sum(map(len, log_probs))
    loss = -sum(it.double().sum().item() for it in log_probs) / tokens
    return Evaluation(
        eval_loss=loss,
        perplexity=_perplexity(loss),
        objective="sft",
        eval_metrics={RETAIN_KL: divergence},
        scored_rows=0,
        examples=len(drift.places),
        supervised_tokens=tokens,
        held_out=drift.is_held_out,
        quantization=planner.source.settings.quantization,
        dtype=planner.source.settings.dtype,
        strategy=plan.step.layout.name,
        world_size=ranks.world_size,
    )


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def _check_head(subject: InferenceModel, settings: Settings) -> None:
    if not settings.model.has_score_head:
        subject.refuse_reward_model(f"--objective {settings.objective.objective}")
    elif not subject.is_reward_model:
        raise InputError(
            f"--objective reward evaluates a reward model, and {subject.name} has no score head.",
            "Give the folder of a `reward` run, or a published reward model.",
        )


def _run_prompt_defaults(subject: InferenceModel) -> PromptDefaults:
    """What shaped the run's prompts beside its flags."""
    if subject.record is None:
        return {}
    run = PromptFormat.from_json(subject.record.prompt_format)
    return run.inherited | run.shared


def _log_prompt_format(subject: InferenceModel, settings: DataSettings, data: PreparedData) -> None:
    own = {name: it for name, it in inherited_flags(subject).items() if getattr(settings, name, None) == it}
    if data.prompt_format.system_prompt is None:
        own.pop("system_prompt", None)
    if framing := describe_prompt_defaults(data.prompt_format.inherited | own):
        logger.info(
            f"Prompts are framed as the model was trained: {framing}."
            " To compare it with its base, frame them alike for both."
        )


def predictions_file(name: str | None, ranks: Ranks) -> Path | None:
    """The new file that --predictions names, on the rank that writes it. All ranks call this."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if ranks.broadcast(path.exists() or not os.access(path.parent, os.W_OK)):
        raise InputError(
            f"--predictions {name} exists already, or its folder is missing or read-only.",
            "Name a new file in a folder of yours.",
        )
    return path if ranks.rank == 0 else None


def _load_examples(
    subject: InferenceModel,
    vocab_size: int,
    asked: Settings,
    rollouts: RolloutOptions | None,
    processor: LazyImageProcessor | None,
    ranks: Ranks,
) -> tuple[PreparedData, TokenizedDataset]:
    """The held-out rows if there are any, unless --dataset names the very split that it means."""
    settings, record = asked.data, subject.record
    today = ranks.broadcast(datetime.date.today())

    def prepare(settings: DataSettings) -> PreparedData:
        return prepare_data(
            settings,
            subject.tokenizer(),
            context_length=subject.source.context_length,
            vocab_size=vocab_size,
            start_date=datetime.date.fromisoformat(record.start_date) if record else today,
            show_progress=shows_progress_bars(),
            objective=asked.objective.objective,
            for_training=False,
            processor=processor,
            inherited=_run_prompt_defaults(subject),
            trained=_trained_sources(subject, settings),
            rollouts=rollouts,
            # Under any --choices, the rows that a run held out are the ones that it never saw.
            stratifies=splits_by_label(record.settings.get("choices")) if record else None,
        )

    with ranks.local_main_first():
        data = _prepare_without_unfit_flags(prepare, settings, inherited_flags(subject))
    if len(set(ranks.gather((data.fingerprint, data.eval_fingerprint)))) > 1:
        raise InputError("The ranks see different content in the data.", "Give every node the same files.")
    _log_prompt_format(subject, settings, data)
    is_asked = settings.eval_dataset is not None or settings.eval_fraction
    names_a_split = any(spec.split for spec in parse_dataset_specs(settings.dataset, "dataset"))
    return data, data.eval if data.eval is not None and (is_asked or not names_a_split) else data.train


def _trained_sources(subject: InferenceModel, settings: DataSettings) -> list[TrainedRowFormat]:
    """How the run read each of its sources, apart from the flags that are given now."""
    if subject.record is None:
        return []
    inherited = inherited_flags(subject)
    given = [
        it
        for it in PER_DATASET_FLAGS
        if getattr(settings, it) != inherited.get(it, getattr(DataSettings, it))
    ]
    return without_source_flags(subject.record.prompt_format["trained"], given)


def _prepare_without_unfit_flags(
    prepare: Callable[[DataSettings], PreparedData], settings: DataSettings, inherited: Mapping[str, object]
) -> PreparedData:
    """The data may have another shape than the run's, so an `inherited` flag that doesn't fit it is left out."""
    while True:
        try:
            return prepare(settings)
        except UnfitFlag as error:
            name = error.flag
            if (
                name not in _TEMPLATE_FLAGS
                or name not in inherited
                or getattr(settings, name) != inherited[name]
            ):
                raise
        logger.warning(f"The run's --{name} doesn't apply to this data, and is left out.")
        dropped = [name, "instruction_template"] if name == "response_template" else [name]
        settings = dataclasses.replace(settings, **{flag: getattr(DataSettings, flag) for flag in dropped})
