"""A preference run's reference: scored once by the first weights, and stored with the run and in each checkpoint."""

import contextlib
import dataclasses
import json
import logging
import os
import time
from pathlib import Path

from qlora_dist.checkpoint.record import RunRecord
from qlora_dist.checkpoint.stored import file_digest
from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.config.run import RunSettings
from qlora_dist.config.training import BatchSettings, OptimizerSettings
from qlora_dist.errors import InputError
from qlora_dist.objectives.reference import REFERENCE_FILE, Reference
from qlora_dist.runtime.files import write_atomically
from qlora_dist.step.engine import StepEngine
from qlora_dist.step.referee import Wanted, in_portions, score_reference
from qlora_dist.training.prepare import DataPlan, RunPlan
from qlora_dist.training.session import Session

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 120
# Any other setting may change the first weights, or what they are shown.
_OF_THE_UPDATES_ALONE = (BatchSettings, EvaluationSettings, ObjectiveSettings, OptimizerSettings, RunSettings)


def recall_reference(run: RunPlan, session: Session) -> Reference:
    """The checkpoint's scores, and any that an earlier start has added. All ranks get the same."""
    if not run.settings.objective.needs_reference:
        return Reference()
    reference = Reference()
    if session.ranks.rank == 0:
        # A damaged one is scored again. zipfile and NumPy raise errors of a dozen kinds for it.
        with contextlib.suppress(Exception):
            reference = Reference.read(session.folder.path / REFERENCE_FILE, _name_model(run.record))
        if run.resume.checkpoint:
            reference.log_probs |= Reference.read(run.resume.checkpoint / REFERENCE_FILE, None).log_probs
    return session.ranks.broadcast(reference)


def complete_reference(
    reference: Reference, engine: StepEngine, data: DataPlan, run: RunPlan, session: Session
) -> bytes:
    """Score what is lacking, before any checkpoint is restored. Returns the file for the checkpoints."""
    name = _name_model(run.record)
    last_save = time.monotonic()

    def save() -> None:
        nonlocal last_save
        if session.folder.is_writer:
            write_atomically(session.folder.path / REFERENCE_FILE, reference.to_bytes(name))
        last_save = time.monotonic()

    def save_if_due() -> None:
        if time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
            save()

    wanted = _wanted(data, run) if run.resume.is_extended or not run.resume.checkpoint else []
    try:
        if any(reference.lacking(engine.objective.referenced(*portion)) for portion in in_portions(wanted)):
            if not run.loads_first_weights:
                raise InputError(
                    f"The reference has more to score, but {run.settings.adapter.init_adapter} is gone.",
                    "Give --init_adapter the adapter that the run started from.",
                )
            so_far = f" An earlier start scored {len(reference.log_probs):,}." if reference.log_probs else ""
            count = sum(len(indices) for _, indices in wanted)
            logger.info(
                f"Scoring the reference, which is the model as the run starts, on {count:,} answers.{so_far}"
            )
            score_reference(engine, reference, wanted, session.agree, save_if_due)
        else:
            logger.info("The reference's scores are stored with the run, and aren't computed again.")
    finally:
        save()
    return reference.to_bytes(name)


def _wanted(data: DataPlan, run: RunPlan) -> Wanted:
    """A run of less than an epoch needs only the examples that it reaches."""
    steps = range(min(run.cadence.total_steps, run.cadence.steps_per_epoch))
    wanted: Wanted = [
        (data.examples.train, sorted(index for it in steps for index in data.schedule.examples(it)))
    ]
    held_out = data.examples.eval
    return wanted if held_out is None else [*wanted, (held_out, range(len(held_out)))]


def _name_model(record: RunRecord) -> str:
    """All that the first weights depend on. An adapter's config scales its tensors."""
    spared = {field.name for part in _OF_THE_UPDATES_ALONE for field in dataclasses.fields(part)}
    settings = {name: value for name, value in record.settings.items() if name not in spared}
    config = Path(settings.pop("init_adapter") or os.devnull, "adapter_config.json").expanduser()
    notes = record.notes
    first_adapter = [notes.first_adapter_digest, file_digest(config) if config.is_file() else None]
    return json.dumps([record.model_fingerprint, notes.data_rules, first_adapter, settings], sort_keys=True)
