"""The model that a run started as, with which `evaluate` compares: a preference's reference, and the drift's."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from qlora_dist.checkpoint.resume import initial_adapter_digest
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.template import choose_templates
from qlora_dist.data.retained import RetainedSet
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.inference import trained_prompt_format
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import EnginePlan, plan_inference, require_same_on_all_ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.losses.base import Objective, ReferenceLogProbs
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.retention import RetainedReference, Retention
from qlora_dist.training.evaluator import score_reference

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DriftPlan:
    """The rows of --retain_dataset on which a model's drift is measured, and its reference."""

    retention: Retention
    places: list[int]
    is_held_out: bool
    """Whether the run retained this very set, so that only its held-out rows count."""

    @classmethod
    def of(
        cls, subject: InferenceModel, settings: Settings, planner: ModelPlanner, meta_model: MetaModel
    ) -> "DriftPlan":
        """All ranks call this."""
        if not (subject.adapter or subject.record):
            raise InputError(
                f"--retain_dataset measures the drift from the model that a run started as, and {subject.name}"
                " has no record of a run.",
                "Give --adapter, or as --base_model what a run or `merge` wrote.",
            )
        tokenizer, ranks = subject.tokenizer(), planner.ranks
        run = _prompt_format(subject, settings)
        with ranks.local_main_first():
            first = _open_initial_model(subject, settings)
            rows = RetainedSet.read(
                settings,
                tokenizer,
                run,
                context_length=subject.source.context_length,
                vocab_size=meta_model.vocab_size,
            )
        require_same_on_all_ranks(ranks, "retained data", rows.fingerprint)
        retention = Retention.prepare(rows, first, planner, meta_model, tokenizer, run.stop_token_ids)
        retention.open_weights()
        is_own = bool(subject.record and subject.record.notes.retain_fingerprint == rows.fingerprint)
        places = rows.held_out.tolist() if is_own else list(range(len(rows.store)))
        logger.info(
            f"The run retained this set, so the drift is measured on the {rows.count_rows(rows.held_out):,}"
            " row(s) that it held out."
            if is_own
            else f"The drift is measured on all {rows.count_rows(places):,} rows of --retain_dataset."
        )
        return cls(retention, places, is_own)

    @contextlib.contextmanager
    def loaded(self, engine: EngineCore) -> Iterator[RetainedReference]:
        engine.drop_replica()
        with contextlib.closing(self.retention.load(engine)) as reference:
            yield reference


def _prompt_format(subject: InferenceModel, settings: Settings) -> PromptFormat:
    """The run's, with the framing that is given now."""
    tokenizer, given = subject.tokenizer(), settings.data
    run = trained_prompt_format(subject.record, tokenizer)
    templates = choose_templates(given.chat_template, run.chat_template, has_bos=bool(tokenizer.bos_token))
    run = run.with_overrides(given.system_prompt, given.chat_template_kwargs)
    return dataclasses.replace(run, chat_template=templates)


def score_initial_model(
    subject: InferenceModel,
    plan: EnginePlan,
    objective: Objective,
    reference: ReferenceLogProbs,
    store: TokenizedDataset,
) -> None:
    """Loads the run's initial model, fills `reference` and lets it go, so that only one model is ever held."""
    settings, ranks = plan.settings, plan.planner.ranks
    with ranks.local_main_first():
        first = _open_initial_model(subject, settings)
    planner = ModelPlanner.for_inference(
        first, ranks, first.quantization, plan.source.settings.dtype, settings.model.fast_path
    )
    meta_model = planner.build()
    if max(int(store[index].input_ids.max()) for index in range(len(store))) >= meta_model.vocab_size:
        raise InputError(
            "The data has tokens that the run added, which the model that it started from can't score.",
            "The run's result.json has its held-out figures. Here only --loss_type simpo and orpo work.",
        )
    logger.info("Scoring the reference first.")
    engine = load_engine(plan_inference(settings, planner, meta_model, plan.lengths, plan.images))
    with ranks.watchdog.expecting_progress():
        score_reference(engine, objective, reference, [(store, range(len(store)))])
    engine.close()
    del engine, meta_model, planner
    gc.collect()


def _open_initial_model(subject: InferenceModel, settings: Settings) -> InferenceModel:
    """Finds the model that the run started from. --init_adapter names it, if the run's own has moved."""
    record, located = subject.record, subject.source.settings
    first = settings.adapter.init_adapter
    is_merged = record and not subject.adapter
    is_own_run = not subject.adapter or subject.adapter.record
    if (
        record
        and is_own_run
        and (stored := record.notes.first_adapter_path or record.settings.get("init_adapter"))
    ):
        found = initial_adapter_digest(first or stored)
        is_another = found is None or record.notes.first_adapter_digest not in (None, found)
        if is_another and not first:
            raise InputError(
                f"The run's reference was the adapter in {stored}, which is gone or has changed.",
                "Give it as --init_adapter.",
            )
        if is_another:
            logger.warning(
                f"{first} is not the adapter that the run started from, so this is another reference."
            )
        first = first or stored
    base, revision, quantization = located.base_model, located.revision, settings.model.quantization
    if record and is_merged:
        base, revision = record.base_model, record.settings.get("revision")
        quantization = record.settings["quantization"]
    found_model = open_inference_model(first, base, revision, located.trust_remote_code)
    return dataclasses.replace(found_model, quantization=quantization, is_trained=False)
