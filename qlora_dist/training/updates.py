"""Where a trainer's updates come from. By default that is the cache of examples; GRPO and distillation sample them."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import TrainerState

from qlora_dist.data.cache import Example
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses.base import ExampleGroup, Objective
from qlora_dist.training.evaluator import evaluate_loss, score_eval_set
from qlora_dist.training.prepare import RunPlan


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


@dataclass
class CachedUpdates(UpdateSource):
    """The updates of an objective whose examples are all in the data."""

    run: RunPlan
    engine: EngineCore
    objective: Objective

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
        tokenizer = run.engine.source.tokenizer
        return measured, score_eval_set(
            engine, run.eval_set, tokenizer, before_pass
        ) if run.eval_set else None
