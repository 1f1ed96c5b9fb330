"""The reference for evaluating a preference loss: the model that the subject's run started from."""

import dataclasses
import gc
import logging
from pathlib import Path

from qlora_dist.checkpoint.written import adapter_digest
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.errors import InputError
from qlora_dist.model.source import open_model
from qlora_dist.objectives.base import Objective
from qlora_dist.objectives.reference import Reference
from qlora_dist.planning.choose import Lengths
from qlora_dist.planning.step_plan import plan_step
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.design import ModelDesigner
from qlora_dist.step.loading import load_engine
from qlora_dist.step.pictures.tower import Pictures
from qlora_dist.step.referee import score_reference
from qlora_dist.step.subject import Subject, open_subject

logger = logging.getLogger(__name__)


def score_first_model(
    subject: Subject,
    settings: Settings,
    dtype: str,
    objective: Objective,
    reference: Reference,
    store: TokenStore,
    pictures: Pictures | None,
    ranks: Ranks,
) -> None:
    """Load it, fill `reference`, and let it go again, so that only one model is ever held."""
    with ranks.node_leader_first():
        first = dataclasses.replace(_first_model(subject, settings), is_trained=False)
    quantization = settings.model.quantization
    if subject.record and not subject.adapter:
        quantization = subject.record.settings["quantization"]
    own = first.model_settings(quantization, dtype, settings.model.fast_path, ranks.device)
    designer = ModelDesigner(open_model(own), ranks, first.adapter)
    blueprint = designer.draw(gallery=store.gallery)
    if max(int(store[index].input_ids.max()) for index in range(len(store))) >= blueprint.vocab_size:
        raise InputError(
            "The data has tokens that the run added, which the model that it started from can't score.",
            "The run's result.json has its held-out figures. Here only --loss_type simpo and orpo work.",
        )
    logger.info("Scoring the reference first.")
    engine = load_engine(
        designer, blueprint, plan_step(settings, blueprint, Lengths.of([store]), ranks), objective, pictures
    )
    with ranks.watchdog.expecting_progress():
        score_reference(engine, reference, [(store, range(len(store)))], lambda: None, lambda: None)
    engine.strategy.close()
    del engine, blueprint, designer
    gc.collect()


def _first_model(subject: Subject, settings: Settings) -> Subject:
    """--init_adapter names it, if the run's own has moved."""
    record, located = subject.record, subject.source.settings
    first = settings.adapter.init_adapter
    is_merged = record and not subject.adapter
    is_own_run = not subject.adapter or subject.adapter.record
    if (
        record
        and is_own_run
        and (stored := record.notes.first_adapter_path or record.settings.get("init_adapter"))
    ):
        found = adapter_digest(Path(first or stored))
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
    if record and is_merged:
        return open_subject(
            first, record.base_model, record.settings.get("revision"), located.trust_remote_code
        )
    return open_subject(first, located.base_model, located.revision, located.trust_remote_code)
