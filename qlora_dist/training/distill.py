"""The updates of distillation: answer a batch of prompts, and learn the teacher's distribution at each token."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from transformers import TrainerState

from qlora_dist.checkpoint.format import Notes
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses.base import Objective
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.distillation import Answer, Distillation
from qlora_dist.training.completions import CompletionsFile
from qlora_dist.training.held_out import score_eval_set, score_teacher
from qlora_dist.training.session import Session
from qlora_dist.training.updates import RunOutline, Update, UpdatePlan, UpdateSource


class DistillPlan(UpdatePlan):
    """Plans how the teacher is held, and tokenises the prompts for it."""

    def __init__(self, run: RunOutline, meta_model: MetaModel) -> None:
        assert run.teacher
        self.distillation = Distillation.prepare(run.settings, run.teacher, run.data, run.planner, meta_model)
        super().__init__(run, meta_model)
        self.settings = run.settings.replace(teacher_quantization=self.distillation.quantization)
        stores = [run.data.train, run.data.eval]
        self.lengths = self.distillation.lengths(stores, on_cpu=run.planner.ranks.device.is_cpu)

    def open_weights(self, engine: EnginePlan, notes: Notes) -> Notes:
        return dataclasses.replace(
            notes,
            teacher_fingerprint=self.distillation.open_weights(),
            teacher_path=engine.planner.ranks.broadcast(self.distillation.teacher_path),
        )

    def start(self, engine: EngineCore, objective: Objective, session: Session) -> UpdateSource:
        return DistillUpdates(self, engine, session)


class DistillUpdates(UpdateSource):
    """Loads the teacher beside the engine. It has no state, so a checkpoint needs nothing of it."""

    def __init__(self, plan: DistillPlan, engine: EngineCore, session: Session) -> None:
        self._run, self._eval_set, self._distillation = plan.run, plan.eval_set, plan.distillation
        self._engine = engine
        self._teacher = plan.distillation.load_teacher(engine, plan.eval_set, session.check_for_stop)
        self._objective = plan.distillation.objective(self._teacher)
        self._file = CompletionsFile(session.folder, plan.run.resume)
        self._step = 0
        self._sampled: list[Answer] = []

    def next_update(self, state: TrainerState, before_pass: BeforePass) -> Update:
        run, step = self._run, state.global_step
        indices = run.batches.examples(step)
        answers = self._distillation.answer(self._engine, run.data.train, indices, (0, step), before_pass)
        self._step, self._sampled = step + 1, [it for it in answers if it.is_sampled]
        tokens = sum(len(it.prompt) + len(it.token_ids) for it in answers)
        sampled = [it.example for it in self._sampled]
        groups = [it.example for it in answers]
        return Update(
            self._objective,
            groups,
            tokens,
            forward_passes=[sampled],
            teacher_examples=[it.teachers for it in groups],
        )

    def finish_update(self, update: Update) -> dict[str, float]:
        if not self._sampled:
            return {}
        self._file.append(self._lines(self._sampled))
        return {
            "completions/mean_length": float(np.mean([len(it.token_ids) for it in self._sampled])),
            "completions/clipped_ratio": float(np.mean([not it.stopped for it in self._sampled])),
        }

    def evaluate(
        self, state: TrainerState, before_pass: BeforePass
    ) -> tuple[dict[str, float], ScoredCompletions | None]:
        run, engine = self._run, self._engine
        assert run.data.eval is not None
        losses = self._distillation.held_out_losses(
            engine, self._teacher, run.data.eval, before_pass, run.source_losses
        )
        marks = score_eval_set(engine, self._eval_set, run.tokenizer, before_pass) if self._eval_set else None
        return losses, marks

    def score_teacher(self, before_pass: BeforePass) -> ScoredCompletions | None:
        run = self._run
        if run.data.eval is None or not self._eval_set:
            return None
        return score_teacher(self._distillation, self._teacher, run.data.eval, self._eval_set, before_pass)

    def checkpoint_files(self) -> dict[str, bytes]:
        self._file.sync()
        return {}

    def close(self) -> None:
        self._teacher.close()

    def _lines(self, answers: Sequence[Answer]) -> Iterator[dict[str, object]]:
        tokenizer = self._run.tokenizer
        for it in answers:
            yield {
                "step": self._step,
                "prompt": tokenizer.decode(it.prompt),
                "completion": tokenizer.decode(it.token_ids[: -1 if it.stopped else None]),
                "stopped": it.stopped,
            }
