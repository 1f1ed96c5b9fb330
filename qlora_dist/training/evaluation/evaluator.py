"""Evaluates the live model, and keeps best/ true to the run's standing through kills and resumes."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.outputs.best import BestWeights
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.stored import list_checkpoints
from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.reporting.metrics import finite
from qlora_dist.step.engine import Pause, StepEngine
from qlora_dist.step.examine import sit_exam
from qlora_dist.training.evaluation.standing import Evaluation, Standing
from qlora_dist.training.prepare import DataPlan
from qlora_dist.training.results.samples import room_to_answer

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Evaluator:
    """All ranks call each method, and see the same standing."""

    settings: EvaluationSettings
    engine: StepEngine
    data: DataPlan
    tokenizer: PreTrainedTokenizerBase
    standing: Standing
    best_weights: BestWeights
    write_model: Callable[[Standing, Path | None], None]

    def evaluate(self, step: int, pause: Pause) -> Evaluation:
        """If `pause` raises, the standing is as it was."""
        data = self.data
        assert data.examples.eval is not None
        evaluation = Evaluation(step, self.engine.evaluate(data.examples.eval, pause))
        if data.exam and data.decoding:
            evaluation.marks = sit_exam(data.exam, self.engine, data.decoding, self.tokenizer, pause)
        if step and self.settings.load_best_model_at_end and data.samples:
            evaluation.samples = self.answer_samples(pause)  # At the end these weights are gone.
        self.standing.add(evaluation, self.settings)
        if self.standing.best is evaluation:
            self._write_best()
        shown = ", ".join(
            f"{name} {value:.4f}" for name, value in evaluation.figures.items() if "logps" not in name
        )
        level = logging.INFO if math.isfinite(evaluation.measured["loss"]) else logging.WARNING
        logger.log(level, f"step {step}: eval {shown}")
        return evaluation

    def answer_samples(self, pause: Pause) -> list[list[int]]:
        samples, decoding = self.data.samples, self.data.decoding
        assert decoding
        return self.engine.answer([it.prompt for it in samples], decoding, room_to_answer(samples), pause)

    def take_over(self, progress: Progress, checkpoint: Path | None) -> None:
        """Put best/ back to where the checkpoint left it. The live model must be that checkpoint's."""
        standing = self.standing
        self._score_again()
        if not standing.last and progress.step and progress.eval_step == progress.step and progress.eval_loss:
            standing.add(Evaluation(progress.step, {"loss": progress.eval_loss}), self.settings)
        best = standing.best
        if self.data.examples.eval is None:
            return
        if self.best_weights.bring_back(best.step if best else None, checkpoint and checkpoint.parent):
            return
        if best and best.step == progress.step:
            self._write_best()
        elif best or progress.best_eval_loss is not None:
            logger.warning(
                "The weights of the best evaluation so far are not beside this checkpoint,"
                " so best/ will be the best of those still to come."
            )
            standing.best = None
            standing.since_best = 0

    def forget_unneeded_weights(self) -> None:
        """A checkpoint can write best/ again by itself only if its own step is the best."""
        needed = set()
        folder = self.best_weights.folder
        for step, checkpoint in list_checkpoints(folder.path).items() if folder.is_writer else ():
            # A damaged checkpoint is never resumed from.
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                if (best := Standing.read(checkpoint).best) and best.step != step:
                    needed.add(best.step)
        self.best_weights.forget_all_but(needed)

    def _write_best(self) -> None:
        best = self.standing.best
        assert best
        line = finite({"step": best.step, **best.logged})
        self.best_weights.replace(line, functools.partial(self.write_model, self.standing))
        self.forget_unneeded_weights()

    def _score_again(self) -> None:
        """The scores may have changed since, and the stored answers must be judged by today's."""
        exam = self.data.exam
        changed: set[str] = set()
        for evaluation in filter(None, (self.standing.first, self.standing.best, self.standing.last)):
            marks = evaluation.marks
            if exam and marks and len(marks.answers) == len(exam.questions):
                again = exam.mark(marks.answers, marks.cut_off_rows, self.engine.strategy.ranks)
                evaluation.marks = dataclasses.replace(marks, scores=again.scores)
                changed |= {
                    name for name, it in evaluation.marks.means.items() if marks.means.get(name, it) != it
                }
            elif self.settings.deciding_figure in evaluation.measured:
                evaluation.marks = None
        if changed:
            logger.warning(
                f"{', '.join(sorted(changed))} now scores the stored answers otherwise. The result will have today's"
                " figures, but the earlier lines of metrics.jsonl, and the choice of best/ so far, are by the old ones."
            )
