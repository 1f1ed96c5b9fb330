"""Plans a run's retained set before a weight is read: its rows, its reference and each update's batch."""

import logging
import math
from dataclasses import dataclass

from qlora_dist.checkpoint.adapter import SavedAdapter
from qlora_dist.checkpoint.resume import ResumeState, initial_adapter_digest
from qlora_dist.config.retain import RetainSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import GlobalBatchSampler
from qlora_dist.data.prepare import PreparedData
from qlora_dist.engine.core import derive_seed
from qlora_dist.engine.plan import require_same_on_all_ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import open_init_adapter
from qlora_dist.engine.tokenizer import read_retained_set
from qlora_dist.errors import InputError
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.retention import Retention, initial_model

logger = logging.getLogger(__name__)

# Each retained token also goes through the reference, so this costs an update about a third more.
_SHARE_OF_TOKENS = 0.25
_FEWEST_ROWS = 2


@dataclass(frozen=True)
class RetainedPlan:
    """A run's retained set and its reference, with the rows that each update gets."""

    retention: Retention
    batches: GlobalBatchSampler
    description: list[str]
    """Lines for the log and the report."""

    @classmethod
    def of(
        cls,
        settings: Settings,
        data: PreparedData,
        steps_per_epoch: int,
        planner: ModelPlanner,
        meta_model: MetaModel,
        resume: ResumeState,
    ) -> "RetainedPlan":
        """All ranks call this."""
        source, ranks = planner.source, planner.ranks
        with ranks.local_main_first():
            rows = read_retained_set(settings, source, data.prompt_format)
            reference = initial_model(source, _initial_adapter(settings, planner, resume))
        require_same_on_all_ranks(ranks, "retained data", rows.fingerprint)
        stops = data.prompt_format.stop_token_ids
        retention = Retention.prepare(rows, reference, planner, meta_model, source.tokenizer, stops)

        own_tokens = float(data.train.lengths.sum()) / steps_per_epoch
        row_tokens = rows.mean_row_tokens
        size = retained_batch_size(settings.retain, own_tokens, row_tokens, rows.count_rows(rows.trained))
        seed, trained = derive_seed(settings.optimizer.seed, 2), rows.trained
        batches = GlobalBatchSampler(
            rows.lengths[trained], size, seed, continues=rows.store.continues[trained]
        )
        first = settings.adapter.init_adapter
        use = f"The reference is {'the initial adapter' if first else 'the base'}. " + (
            f"Each update adds {settings.retain.retain_weight:g} x the KL from it on {size:,} retained rows"
            f" (--retain_batch_size): about {size * row_tokens:,.0f} tokens,"
            f" beside its own {own_tokens:,.0f}"
            if settings.retain.retain_weight
            else "With --retain_weight 0, the drift from it is only measured"
        )
        plan = cls(retention, batches, [*rows.describe(), use])
        logger.info("\n".join(plan.description))
        return plan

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
