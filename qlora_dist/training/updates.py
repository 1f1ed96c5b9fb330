"""Where a run's updates come from: an `UpdatePlan` before the weights load, and then its `UpdateSource`.

By default that is the cache of examples. GRPO, distillation and a retained set each subclass both.
"""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase, TrainerState

from qlora_dist.checkpoint.folder import RunFolder
from qlora_dist.checkpoint.format import Notes
from qlora_dist.checkpoint.resume import (
    ResumeState,
)
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import GlobalBatchSampler
from qlora_dist.data.cache import Example, TokenizedDataset
from qlora_dist.data.prepare import PreparedData
from qlora_dist.engine.choices import lengths_for_choices
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.eval.eval_set import EvalSet, ScoredCompletions
from qlora_dist.eval.metrics import MetricFunction
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.losses.base import ExampleGroup, Objective
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.environment import prompt_eval_set
from qlora_dist.training.held_out import evaluate_loss, score_eval_set
from qlora_dist.training.schedule import Intervals
from qlora_dist.training.session import Session
from qlora_dist.vision.processor import LazyImageProcessor


@dataclass(frozen=True)
class Update:
    """The examples of one optimizer step, and their loss."""

    objective: Objective
    groups: Sequence[ExampleGroup]
    tokens: int
    """What the run counts it as."""
    upcoming: Sequence[ExampleGroup] = ()
    """Those whose images are read ahead."""
    forward_passes: Sequence[Sequence[ExampleGroup]] = ()
    """What was sampled or scored for it, with no gradient."""
    retained: "Update | None" = None
    """A second term, on retained rows, whose gradient is added."""
    teacher_examples: Sequence[Example] = ()
    """What a teacher reads for it."""


@dataclass(frozen=True)
class NoSignal:
    """Why the latest updates had nothing to learn from."""

    explanation: str
    ends_run: bool
    is_untrained: bool
    """Whether that holds of every update so far."""


class UpdateSource(abc.ABC):
    """Supplies a run's updates and its evaluations. All ranks call each method together."""

    @abc.abstractmethod
    def next_update(self, state: TrainerState, before_pass: BeforePass) -> Update:
        """The update that follows `state.global_step` finished ones. It may still be given up."""

    @abc.abstractmethod
    def evaluate(
        self, state: TrainerState, before_pass: BeforePass
    ) -> tuple[dict[str, float], ScoredCompletions | None]:
        """The held-out loss with the objective's metrics, and any scored completions."""

    def finish_update(self, update: Update) -> dict[str, float]:
        """Called once the optimizer has stepped. Returns further metrics of the update."""
        return {}

    def score_teacher(self, before_pass: BeforePass) -> ScoredCompletions | None:
        """Any teacher's scored completions of the held-out prompts."""
        return None

    def close(self) -> None:  # noqa: B027
        """Lets go of any model that it has loaded."""

    def checkpoint_files(self) -> dict[str, bytes]:
        """What a resume needs, as of the last finished update."""
        return {}

    @property
    def no_signal(self) -> NoSignal | None:
        return None


@dataclass(frozen=True, kw_only=True)
class RunOutline:
    """What is known of a run once its data is tokenised, and before its memory is planned."""

    settings: Settings
    resume: ResumeState
    data: PreparedData
    batches: GlobalBatchSampler
    intervals: Intervals
    source_losses: dict[int, str]
    planner: ModelPlanner
    processor: LazyImageProcessor | None
    teacher: InferenceModel | None
    loader: FunctionLoader
    functions: Mapping[str, MetricFunction]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.planner.source.tokenizer


class UpdatePlan:
    """What a run's kind of updates adds to its plan. All ranks call each method, in the order in which they stand."""

    longest_decoded = 0
    """The longest sequence that the engine decodes for it, beyond what `lengths` and `eval_set` tell."""
    data_lines: Sequence[str] = ()
    """What the report adds to its account of the data."""
    data_warnings: Sequence[str] = ()

    def __init__(self, run: RunOutline, meta_model: MetaModel) -> None:
        """Refuses all that needs no weights."""
        self.run, self.settings, data = run, run.settings, run.data
        self.eval_set = None if data.eval is None else self._make_eval_set(data.eval)
        lengths = DataLengths.of(
            [data.train, data.eval], data.max_length if run.settings.data.packing else None
        )
        if self.eval_set:
            lengths = lengths_for_choices(lengths, self.eval_set.choice_prompts, trains=True)
        self.lengths = lengths
        """What memory is planned for."""

    def open_weights(self, engine: EnginePlan, notes: Notes) -> Notes:
        """Downloads any second model, and adds to the run's notes what a resume must find unchanged."""
        return notes

    def check_finished_run(self, folder: RunFolder) -> None:
        """Refuses a run that has ended, if something has changed that no setting or note shows."""

    def load_models(self) -> None:
        """Loads what must be in memory before the engine is."""

    def start(self, engine: EngineCore, objective: Objective, session: Session) -> UpdateSource:
        """Gets the engine before a checkpoint's weights are restored."""
        return CachedUpdates(self, engine, objective)

    def rescore(self, marks: ScoredCompletions, step: int) -> tuple[dict[str, float], ScoredCompletions]:
        """Gives a stored evaluation's completions its own figures and scores anew, on a resume."""
        return {}, marks

    def describe_result(self, eval_metrics: Mapping[str, float]) -> list[str]:
        """Its lines for the console, once the run has ended."""
        return []

    def _make_eval_set(self, store: TokenizedDataset) -> EvalSet | None:
        """The held-out prompts, if their completions are scored."""
        run, evaluation = self.run, self.settings.evaluation
        if not evaluation.scores_completions:
            return None
        if self.settings.objective.samples:
            return prompt_eval_set(self.settings, run.data, store, run.loader)
        rules, context = self.settings.data.rules, run.planner.source.context_length
        return EvalSet.from_dataset(evaluation, run.data, store, run.tokenizer, run.functions, rules, context)


class CachedUpdates(UpdateSource):
    """The updates of an objective whose examples are all in the data."""

    def __init__(self, plan: UpdatePlan, engine: EngineCore, objective: Objective) -> None:
        self.run, self.eval_set, self.engine, self.objective = plan.run, plan.eval_set, engine, objective

    def next_update(self, state: TrainerState, before_pass: BeforePass) -> Update:
        run, objective, step = self.run, self.objective, state.global_step
        dataset, indices = run.data.train, run.batches.examples(step)
        log_probs = functools.partial(self.engine.log_probs, before_pass=before_pass)
        groups = objective.prepare(objective.groups(dataset, indices), log_probs, step)
        reads_ahead = dataset.image_store and step + 1 < run.intervals.total_steps
        upcoming = objective.groups(dataset, run.batches.examples(step + 1)) if reads_ahead else []
        return Update(objective, groups, int(dataset.lengths[indices].sum()), upcoming)

    def finish_update(self, update: Update) -> dict[str, float]:
        if not (names := self.objective.extremes):
            return {}
        ends = [it for theirs in self.engine.ranks.gather(self.objective.pop_range()) for it in theirs]
        return dict(zip(names, (min(ends), max(ends)), strict=True))

    def evaluate(
        self, state: TrainerState, before_pass: BeforePass
    ) -> tuple[dict[str, float], ScoredCompletions | None]:
        run, engine = self.run, self.engine
        assert run.data.eval is not None
        measured = evaluate_loss(engine, self.objective, run.data.eval, before_pass, run.source_losses)
        marks = score_eval_set(engine, self.eval_set, run.tokenizer, before_pass) if self.eval_set else None
        return measured, marks
