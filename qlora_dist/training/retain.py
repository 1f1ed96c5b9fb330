"""The updates of sft with a retained set: each also gets a KL term, and each evaluation the drift."""

import dataclasses

from transformers import TrainerState

from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses.base import Objective
from qlora_dist.training.prepare import RunPlan
from qlora_dist.training.session import Session
from qlora_dist.training.updates import CachedUpdates, Update

# An update's few prompts would decode slowly alone, so those of the next ones join them.
_ANSWERED_TOGETHER = 256


class RetainingUpdates(CachedUpdates):
    """Loads the reference beside the engine. A checkpoint keeps the answers that it has written."""

    def __init__(self, run: RunPlan, engine: EngineCore, objective: Objective, session: Session) -> None:
        super().__init__(run, engine, objective)
        assert run.retained
        self._plan = run.retained
        self._reference = run.retained.retention.load(engine, run.resume.checkpoint, session.check_for_stop)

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
