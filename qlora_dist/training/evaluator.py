"""Evaluates the live model during training, and keeps best/ true through kills and resumes."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.format import RunRecord, TrainingState, file_digest, list_checkpoints
from qlora_dist.checkpoint.write import BestModelFolder
from qlora_dist.config.settings import EvaluationSettings, RunSettings
from qlora_dist.config.training import BatchSettings, ObjectiveSettings, OptimizerSettings
from qlora_dist.engine.loading import Wanted, in_portions, score_eval_set, score_reference
from qlora_dist.engine.step import Pause, StepEngine
from qlora_dist.errors import InputError
from qlora_dist.losses.base import REFERENCE_FILE, ReferenceLogProbs
from qlora_dist.result import replace_non_finite
from qlora_dist.runtime.files import write_atomically
from qlora_dist.training.intervals import BestMetricState, Evaluation
from qlora_dist.training.prepare import DataPlan, RunPlan, sample_max_new_tokens
from qlora_dist.training.session import Session

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 120
# Any other setting may change the first weights, or what they are shown.
_OF_THE_UPDATES_ALONE = (BatchSettings, EvaluationSettings, ObjectiveSettings, OptimizerSettings, RunSettings)


@dataclass(kw_only=True)
class Evaluator:
    """All ranks call each method, and see the same standing."""

    settings: EvaluationSettings
    engine: StepEngine
    data: DataPlan
    tokenizer: PreTrainedTokenizerBase
    best_state: BestMetricState
    best_weights: BestModelFolder
    write_model: Callable[[BestMetricState, Path | None], None]

    def evaluate(self, step: int, pause: Pause) -> Evaluation:
        """If `pause` raises, the standing is as it was."""
        data = self.data
        assert data.examples.eval is not None
        evaluation = Evaluation(step, self.engine.evaluate(data.examples.eval, pause))
        if data.eval_set and data.decoding:
            evaluation.marks = score_eval_set(
                data.eval_set, self.engine, data.decoding, self.tokenizer, pause
            )
        if step and self.settings.load_best_model_at_end and data.samples:
            evaluation.samples = self.answer_samples(pause)  # At the end these weights are gone.
        self.best_state.add(evaluation, self.settings)
        if self.best_state.best is evaluation:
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
        return self.engine.answer(
            [it.prompt for it in samples], decoding, sample_max_new_tokens(samples), pause
        )

    def take_over(self, progress: TrainingState, checkpoint: Path | None) -> None:
        """Put best/ back to where the checkpoint left it. The live model must be that checkpoint's."""
        best_state = self.best_state
        self._score_again()
        if (
            not best_state.last
            and progress.step
            and progress.eval_step == progress.step
            and progress.eval_loss
        ):
            best_state.add(Evaluation(progress.step, {"loss": progress.eval_loss}), self.settings)
        best = best_state.best
        if self.data.examples.eval is None:
            return
        if self.best_weights.restore_step(best.step if best else None, checkpoint and checkpoint.parent):
            return
        if best and best.step == progress.step:
            self._write_best()
        elif best or progress.best_eval_loss is not None:
            logger.warning(
                "The weights of the best evaluation so far are not beside this checkpoint,"
                " so best/ will be the best of those still to come."
            )
            best_state.best = None
            best_state.since_best = 0

    def forget_unneeded_weights(self) -> None:
        """A checkpoint can write best/ again by itself only if its own step is the best."""
        needed = set()
        folder = self.best_weights.folder
        for step, checkpoint in list_checkpoints(folder.path).items() if folder.is_writer else ():
            # A damaged checkpoint is never resumed from.
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                if (best := BestMetricState.read(checkpoint).best) and best.step != step:
                    needed.add(best.step)
        self.best_weights.prune_hidden_copies(needed)

    def _write_best(self) -> None:
        best = self.best_state.best
        assert best
        line = replace_non_finite({"step": best.step, **best.logged})
        self.best_weights.replace(line, functools.partial(self.write_model, self.best_state))
        self.forget_unneeded_weights()

    def _score_again(self) -> None:
        """The scores may have changed since, and the stored answers must be judged by today's."""
        eval_set = self.data.eval_set
        changed: set[str] = set()
        for evaluation in filter(None, (self.best_state.first, self.best_state.best, self.best_state.last)):
            marks = evaluation.marks
            if eval_set and marks and len(marks.answers) == len(eval_set.questions):
                again = eval_set.score_completions(
                    marks.answers, marks.cut_off_rows, self.engine.strategy.ranks
                )
                evaluation.marks = dataclasses.replace(marks, scores=again.scores)
                changed |= {
                    name for name, it in evaluation.marks.means.items() if marks.means.get(name, it) != it
                }
            elif self.settings.best_metric_name in evaluation.measured:
                evaluation.marks = None
        if changed:
            logger.warning(
                f"{', '.join(sorted(changed))} now scores the stored answers otherwise. The result will have today's"
                " figures, but the earlier lines of metrics.jsonl, and the choice of best/ so far, are by the old ones."
            )


def recall_reference(run: RunPlan, session: Session) -> ReferenceLogProbs:
    """The checkpoint's scores, and any that an earlier start has added. All ranks get the same."""
    if not run.settings.objective.needs_reference:
        return ReferenceLogProbs()
    reference = ReferenceLogProbs()
    if session.ranks.rank == 0:
        # A damaged one is scored again. zipfile and NumPy raise errors of a dozen kinds for it.
        with contextlib.suppress(Exception):
            reference = ReferenceLogProbs.read(session.folder.path / REFERENCE_FILE, _name_model(run.record))
        if run.resume.checkpoint:
            reference.log_probs |= ReferenceLogProbs.read(
                run.resume.checkpoint / REFERENCE_FILE, None
            ).log_probs
    return session.ranks.broadcast(reference)


def complete_reference(
    reference: ReferenceLogProbs, engine: StepEngine, data: DataPlan, run: RunPlan, session: Session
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
        if any(
            reference.unscored_groups(engine.objective.referenced(*portion))
            for portion in in_portions(wanted)
        ):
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
    steps = range(min(run.intervals.total_steps, run.intervals.steps_per_epoch))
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
