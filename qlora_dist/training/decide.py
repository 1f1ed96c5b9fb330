"""Decide first, load later: everything about a run that is settled before a weight is read."""

import datetime
import logging
from dataclasses import dataclass
from typing import Any

from qlora_dist.checkpoint.hub import claim_repository
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import RunRecord
from qlora_dist.checkpoint.resume import ResumeState, find_earlier_run
from qlora_dist.config.combinations import refuse_unsupported
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch.schedule import Schedule
from qlora_dist.data.describe import describe
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.errors import InputError
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.source import ModelSource
from qlora_dist.model.weights.reader import WeightReader, model_fingerprint
from qlora_dist.planning.choose import Lengths
from qlora_dist.planning.describe import describe_step
from qlora_dist.planning.step_plan import StepPlan, plan_step
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.runtime.memory import format_bytes
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.training.arguments import TrainerArguments, refuse_missing_packages, trainer_arguments
from qlora_dist.training.cadence import Cadence
from qlora_dist.training.model_design import ModelDesigner
from qlora_dist.training.resolve import open_first_adapter, resolve, start_date
from qlora_dist.training.samples import Sample, choose_samples
from qlora_dist.training.session import Session

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decided:
    """A run whose settings, data and memory have been checked. No weights are loaded."""

    settings: Settings
    earlier: ResumeState
    source: ModelSource
    blueprint: Blueprint
    data: PreparedData
    schedule: Schedule
    cadence: Cadence
    step: StepPlan
    arguments: TrainerArguments
    reader: WeightReader
    record: RunRecord
    samples: list[Sample]

    @property
    def lora_config(self) -> Any:
        return (
            None if self.settings.adapter.trains_every_weight else self.blueprint.model.peft_config["default"]
        )

    @property
    def progress(self) -> Progress:
        return self.earlier.progress or Progress()


def decide_run(settings: Settings, session: Session) -> Decided:
    """Settings, model, examples, updates, micro-batches; and last, what needs the weight files."""
    ranks, folder = session.ranks, session.folder
    strategy = settings.parallel.strategy_on(ranks.world_size)
    refuse_missing_packages(settings, strategy)
    earlier, first_adapter = find_earlier_run(folder, settings.run.resume), open_first_adapter(settings)
    settings, source = resolve(settings, earlier, first_adapter, ranks)
    refuse_unsupported(settings, strategy)
    if settings.run.push_to_hub and ranks.rank == 0:
        claim_repository(settings.run)

    designer = ModelDesigner(settings, source, first_adapter, strategy, ranks)
    blueprint = designer.draw()

    date = start_date(earlier, ranks)
    data = _tokenise(settings, source, date, ranks)
    pack_to = data.max_length if settings.data.packing else None
    batch_size = settings.batch.update_size(ranks.world_size)
    schedule = Schedule(data.train.lengths, batch_size, settings.optimizer.seed, pack_to)
    cadence = Cadence.of(settings.run, settings.optimizer, schedule.steps_per_epoch, data.eval is not None)
    step = plan_step(settings, blueprint, Lengths.of([data.train, data.eval], pack_to), ranks)
    _announce(step, settings, blueprint, ranks)
    arguments = trainer_arguments(settings, cadence, folder.path, ranks.device)
    samples = choose_samples(data.eval, settings.run.report_prompts, step.limit.tokens)
    samples = samples if samples and designer.can_answer(blueprint) else []

    reader = designer.open_weights(blueprint)
    if untrained := designer.find_untrained_tokens(blueprint, reader, data.train):
        blueprint = designer.draw(untrained)
    record = _identify(settings, source, reader, data, date, ranks)
    earlier.refuse_changes(record, folder)
    return Decided(
        settings,
        earlier,
        source,
        blueprint,
        data,
        schedule,
        cadence,
        step,
        arguments,
        reader,
        record,
        samples,
    )


def _tokenise(settings: Settings, source: ModelSource, date: datetime.date, ranks: Ranks) -> PreparedData:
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


def _announce(step: StepPlan, settings: Settings, blueprint: Blueprint, ranks: Ranks) -> None:
    asked, batch_size = settings.parallel.strategy, settings.batch.update_size(ranks.world_size)
    if step.layout.name == "single" and asked != "auto":
        logger.warning(f"--strategy {asked} has only one process to spread over, so this runs as single.")
    if batch_size < ranks.world_size and not settings.data.packing:
        logger.warning(f"An update has {batch_size} examples, so some of {ranks.world_size} ranks idle.")
    logger.info(
        f"{'Fast step' if blueprint.fast else 'Plain path'} in {settings.model.dtype}:"
        f" {describe_step(step.layout.name, step.plan.choices)},"
        f" about {format_bytes(step.plan.estimate.total)} of {format_bytes(step.memory)} for each rank."
    )
    if not step.plan.fits:
        logger.warning(
            "This run probably won't fit in memory. `qlora-dist plan` with the same flags says what would:"
            " a lower --max_length, more ranks, --strategy fsdp, or --offload true."
        )


def _identify(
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
