"""The updates of distillation: answer a batch of prompts, and learn the teacher's distribution at each token."""

from collections.abc import Iterator, Sequence

import numpy as np
from transformers import TrainerState

from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.rl.distillation import Answer
from qlora_dist.training.completions import CompletionsFile
from qlora_dist.training.evaluator import score_eval_set, score_teacher
from qlora_dist.training.prepare import RunPlan
from qlora_dist.training.session import Session
from qlora_dist.training.updates import Update, UpdateSource


class DistillUpdates(UpdateSource):
    """Loads the teacher beside the engine. It has no state, so a checkpoint needs nothing of it."""

    def __init__(self, run: RunPlan, engine: EngineCore, session: Session) -> None:
        assert run.distillation
        self._run, self._engine, self._distillation = run, engine, run.distillation
        self._teacher = run.distillation.load_teacher(engine, run.eval_set, session.check_for_stop)
        self._objective = run.distillation.objective(self._teacher)
        folder = session.folder.path if session.folder.is_writer else None
        self._file = CompletionsFile(folder, run.resume.checkpoint, run.progress.step)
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
        tokenizer = run.engine.source.tokenizer
        marks = score_eval_set(engine, run.eval_set, tokenizer, before_pass) if run.eval_set else None
        return losses, marks

    def score_teacher(self, before_pass: BeforePass) -> ScoredCompletions | None:
        run = self._run
        if run.data.eval is None or not run.eval_set:
            return None
        return score_teacher(self._distillation, self._teacher, run.data.eval, run.eval_set, before_pass)

    def checkpoint_files(self) -> dict[str, bytes]:
        self._file.sync()
        return {}

    def close(self) -> None:
        self._teacher.close()

    def _lines(self, answers: Sequence[Answer]) -> Iterator[dict[str, object]]:
        tokenizer = self._run.engine.source.tokenizer
        for it in answers:
            yield {
                "step": self._step,
                "prompt": tokenizer.decode(it.prompt),
                "completion": tokenizer.decode(it.token_ids[: -1 if it.stopped else None]),
                "stopped": it.stopped,
            }
