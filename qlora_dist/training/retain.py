"""The updates of sft with a retained set: each also gets a KL term, and each evaluation the drift."""

import dataclasses
import logging
import math
from collections.abc import Mapping

from transformers import TrainerState

from qlora_dist.checkpoint.adapter import SavedAdapter
from qlora_dist.checkpoint.format import Notes
from qlora_dist.checkpoint.resume import ResumeState, initial_adapter_digest
from qlora_dist.config.retain import RETAIN_KL, RetainSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import GlobalBatchSampler
from qlora_dist.engine.core import BeforePass, EngineCore, derive_seed
from qlora_dist.engine.plan import EnginePlan, require_same_on_all_ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import open_init_adapter
from qlora_dist.engine.tokenizer import read_retained_set
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses.base import Objective
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.retention import Retention, initial_model, refuse_unknown_tokens
from qlora_dist.training.session import Session
from qlora_dist.training.updates import CachedUpdates, RunOutline, Update, UpdatePlan, UpdateSource

logger = logging.getLogger(__name__)

# An update's few prompts would decode slowly alone, so those of the next ones join them.
_ANSWERED_TOGETHER = 256
# Each retained token also goes through the reference, so this costs an update about a third more.
_SHARE_OF_TOKENS = 0.25
_FEWEST_ROWS = 2


class RetainedPlan(UpdatePlan):
    """Reads the retained set, and plans its reference and the rows that each update gets."""

    def __init__(self, run: RunOutline, meta_model: MetaModel) -> None:
        super().__init__(run, meta_model)
        settings, data, planner = run.settings, run.data, run.planner
        source, ranks = planner.source, planner.ranks
        with ranks.local_main_first():
            rows = read_retained_set(settings, source, data.prompt_format)
            reference = initial_model(source, _initial_adapter(settings, planner, run.resume))
        require_same_on_all_ranks(ranks, "retained data", rows.fingerprint)
        stops = data.prompt_format.stop_token_ids
        self.retention = Retention.prepare(rows, reference, planner, meta_model, source.tokenizer, stops)
        is_trained = bool(settings.retain.retain_weight)
        self.lengths = self.retention.lengths(self.lengths, on_cpu=ranks.device.is_cpu, is_trained=is_trained)
        self.longest_decoded = self.retention.longest_decoded

        own_tokens = float(data.train.lengths.sum()) / run.batches.steps_per_epoch
        row_tokens = rows.mean_row_tokens
        size = retained_batch_size(settings.retain, own_tokens, row_tokens, rows.count_rows(rows.trained))
        seed, trained = derive_seed(settings.optimizer.seed, 2), rows.trained
        self.batches = GlobalBatchSampler(
            rows.lengths[trained], size, seed, continues=rows.store.continues[trained]
        )
        first = settings.adapter.init_adapter
        use = f"The reference is {'the initial adapter' if first else 'the base'}. " + (
            f"Each update adds {settings.retain.retain_weight:g} x the KL from it on {size:,} retained rows"
            f" (--retain_batch_size): about {size * row_tokens:,.0f} tokens,"
            f" beside its own {own_tokens:,.0f}"
            if is_trained
            else "With --retain_weight 0, the drift from it is only measured"
        )
        self.data_lines, self.data_warnings = [*rows.describe(), use], rows.warnings
        logger.info("\n".join(self.data_lines))

    def open_weights(self, engine: EnginePlan, notes: Notes) -> Notes:
        refuse_unknown_tokens(self.retention.rows, engine.untrained_tokens, self.run.tokenizer)
        self.retention.open_weights()
        return dataclasses.replace(notes, retain_fingerprint=self.retention.rows.fingerprint)

    def start(self, engine: EngineCore, objective: Objective, session: Session) -> UpdateSource:
        return RetainingUpdates(self, engine, objective, session)

    def describe_result(self, eval_metrics: Mapping[str, float]) -> list[str]:
        if RETAIN_KL not in eval_metrics:
            return []
        rows = self.retention.rows
        return [
            f"Drift: eval_{RETAIN_KL} is {eval_metrics[RETAIN_KL]:.4f} nats for each token, from the model that the"
            f" run started as, on {rows.count_rows(rows.held_out):,} held-out row(s) of --retain_dataset."
        ]

    def places(self, step: int) -> list[int]:
        """The retained examples of the update that follows `step` finished ones."""
        return self.retention.rows.trained[self.batches.examples(step)].tolist()


def retained_batch_size(
    settings: RetainSettings, own_tokens: float, row_tokens: float, rows: int | None
) -> int:
    """How many of the retained `rows` an update gets that has `own_tokens`."""
    size = settings.retain_batch_size or max(
        _FEWEST_ROWS, math.ceil(_SHARE_OF_TOKENS * own_tokens / row_tokens)
    )
    return min(size, rows or size)


def _initial_adapter(settings: Settings, planner: ModelPlanner, resume: ResumeState) -> SavedAdapter | None:
    """That of --init_adapter, where the `planner` of a resumed run has the run's own."""
    first = settings.adapter.init_adapter
    if not (first and resume.record) or resume.result:
        return planner.saved
    found = initial_adapter_digest(first)
    if found is None or resume.record.notes.first_adapter_digest not in (None, found):
        raise InputError(
            f"The reference of --retain_dataset is the adapter that the run started from, and {first}"
            f" {'is another' if found else 'is gone'}.",
            "Give that adapter as --init_adapter; it may have moved.",
        )
    return open_init_adapter(settings)


class RetainingUpdates(CachedUpdates):
    """Loads the reference beside the engine. A checkpoint keeps the answers that it has written."""

    def __init__(
        self, plan: RetainedPlan, engine: EngineCore, objective: Objective, session: Session
    ) -> None:
        super().__init__(plan, engine, objective)
        self._plan = plan
        self._reference = plan.retention.load(engine, plan.run.resume.checkpoint, session.check_for_stop)

    def next_update(self, state: TrainerState, before_pass: BeforePass) -> Update:
        update, reference = super().next_update(state, before_pass), self._reference
        if not (weight := self.run.settings.retain.retain_weight):
            return update
        places = self._plan.places(state.global_step)
        if reference.unanswered(places):
            reference.write_answers(self._next_unanswered(state.global_step), before_pass)
        groups = reference.groups(places, before_pass)
        examples = [group.examples[0] for group in groups]
        retained = Update(reference.objective(weight), groups, tokens=0, teacher_examples=examples)
        return dataclasses.replace(update, retained=retained)

    def evaluate(
        self, state: TrainerState, before_pass: BeforePass
    ) -> tuple[dict[str, float], ScoredCompletions | None]:
        measured, marks = ({}, None) if self.run.data.eval is None else super().evaluate(state, before_pass)
        drift = self._reference.drift(self._reference.rows.held_out.tolist(), before_pass)
        return measured | {RETAIN_KL: drift}, marks

    def checkpoint_files(self) -> dict[str, bytes]:
        return self._reference.checkpoint_files()

    def close(self) -> None:
        self._reference.close()

    def _next_unanswered(self, first: int) -> list[int]:
        """Those of whole updates from `first` on, and of none that the run won't reach."""
        found: list[int] = []
        for step in range(first, min(self.run.intervals.total_steps, self._plan.batches.steps_per_epoch)):
            found += self._reference.unanswered(self._plan.places(step))
            if len(found) >= _ANSWERED_TOGETHER:
                break
        return found
