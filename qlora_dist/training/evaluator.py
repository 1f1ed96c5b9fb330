"""What a run keeps of its evaluations: the best weights, and the reference's log-probabilities."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from qlora_dist.checkpoint.folder import RunFolder
from qlora_dist.checkpoint.format import RunRecord, TrainingState, list_checkpoints
from qlora_dist.checkpoint.write import BestModelFolder
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.config.settings import EvaluationSettings, RunSettings
from qlora_dist.config.training import BatchSettings, OptimizerSettings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.errors import InputError
from qlora_dist.generation.sampling import Request
from qlora_dist.losses.base import REFERENCE_FILE, Objective, ReferenceLogProbs
from qlora_dist.remote.inputs import locate_adapter_if_any
from qlora_dist.result import replace_non_finite
from qlora_dist.runtime.files import file_digest, write_atomically
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.held_out import log_prob_function
from qlora_dist.training.prepare import RunPlan
from qlora_dist.training.samples import sample_max_new_tokens
from qlora_dist.training.schedule import BestMetricState, Evaluation
from qlora_dist.training.session import Session

logger = logging.getLogger(__name__)

# Examples for each rank. A stop loses at most these, and fewer would leave more micro-batches half empty.
_SCORED_TOGETHER = 128
_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_SAVES = 120
# Any other setting may change the first weights, or what they are shown.
_OF_THE_UPDATES_ALONE = (BatchSettings, EvaluationSettings, ObjectiveSettings, OptimizerSettings, RunSettings)

DatasetIndices = Sequence[tuple[TokenizedDataset, Sequence[int]]]
"""Examples by their data set. Those of a pair are neighbours."""


class Evaluator:
    """Evaluates a run's live model, and keeps best/. All ranks call each method, and see the same state."""

    def __init__(
        self,
        run: RunPlan,
        engine: EngineCore,
        folder: RunFolder,
        write_model: Callable[[BestMetricState, Path | None], None],
    ) -> None:
        self._run = run
        self._engine = engine
        self._write_model = write_model
        self.settings = run.settings.evaluation
        self.best_state = BestMetricState.read(run.resume.checkpoint)
        self.best_weights = BestModelFolder(folder)

    def record(self, evaluation: Evaluation, before_pass: BeforePass) -> None:
        """Notes the live model's evaluation, and saves the best. If `before_pass` raises, nothing has changed."""
        run, step = self._run, evaluation.step
        if step and self.settings.load_best_model_at_end and run.samples:
            evaluation.samples = self.generate_samples(before_pass)  # At the end these weights are gone.
        self.best_state.add(evaluation, self.settings)
        if self.best_state.best is evaluation:
            self._write_best()
        figures = {name: it for name, it in evaluation.figures.items() if "logps" not in name}
        if self.settings.has_rewards:
            del figures["loss"]  # It is the reward, negated.
            figures = {"reward": figures["reward"], **figures}
        shown = ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
        level = logging.INFO if math.isfinite(evaluation.measured.get("loss", 0)) else logging.WARNING
        logger.log(level, f"step {step}: eval {shown}")

    def generate_samples(self, before_pass: BeforePass) -> list[list[int]]:
        """The completions of the report's prompts."""
        samples = self._run.samples
        requests = [Request(it.prompt, sample_max_new_tokens(samples)) for it in samples]
        return [request.token_ids for request in self._engine.sample(requests, before_pass)]

    def resume_from(self, progress: TrainingState, checkpoint: Path | None) -> None:
        """Puts best/ back to where the checkpoint left it. The live model must be that checkpoint's."""
        best_state = self.best_state
        if self._rescore_stored_completions() and self.settings.has_rewards and best_state.last:
            progress.eval_loss = best_state.last.loss
            progress.best_eval_loss = (best_state.best or best_state.last).loss
        if (
            not best_state.last
            and progress.step
            and progress.eval_step == progress.step
            and progress.eval_loss
        ):
            best_state.add(Evaluation(progress.step, {"loss": progress.eval_loss}), self.settings)
        best = best_state.best
        if self._run.data.eval is None:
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

    def prune_best_weights(self) -> None:
        """Removes earlier best weights, but those that a checkpoint of a later step would need on a resume."""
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
        self.best_weights.replace(line, functools.partial(self._write_model, self.best_state))
        self.prune_best_weights()

    def _rescore_stored_completions(self) -> bool:
        """Scores the stored completions by today's metrics and rewards, and says whether those have changed."""
        run, eval_set = self._run, self._run.eval_set
        changed: set[str] = set()
        stored = self.best_state
        for evaluation in filter(None, (stored.first, stored.best, stored.last, stored.teacher)):
            marks = evaluation.marks
            if eval_set and marks and marks.schema != eval_set.schema_text:
                logger.warning(
                    f"The completions of step {evaluation.step} had another --json_schema, so the result"
                    " leaves their scores out. Its lines in metrics.jsonl stay."
                )
                evaluation.marks = None
            elif eval_set and marks and len(marks.answers) == len(eval_set.questions):
                again = eval_set.score_completions(marks.answers, marks.cut_off_rows, self._engine.ranks)
                rescored = dataclasses.replace(marks, scores=again.scores)
                measured, evaluation.marks = run.updates.rescore(rescored, evaluation.step)
                evaluation.measured |= measured
                changed |= {
                    name for name, it in evaluation.marks.means.items() if marks.means.get(name, it) != it
                }
            elif self.settings.best_metric_name in evaluation.measured:
                evaluation.marks = None
        if changed:
            logger.warning(
                f"{', '.join(sorted(changed))} now scores the stored completions otherwise. The result will have"
                " today's figures, but the earlier lines of metrics.jsonl, and the choice of best/ so far,"
                " are by the old ones."
            )
        return bool(changed)


def score_reference(
    engine: EngineCore,
    objective: Objective,
    reference: ReferenceLogProbs,
    wanted: DatasetIndices,
    before_pass: BeforePass = lambda: None,
    after_chunk: Callable[[], object] = lambda: None,
    held_out: TokenizedDataset | None = None,
) -> None:
    """Adds the log-probabilities that `reference` lacks, each in the arithmetic that the policy's will have."""
    total = sum(len(indices) for _, indices in wanted)
    done = 0
    last_line = time.monotonic()
    with tqdm(
        desc="Scoring the reference", total=total, leave=False, disable=not shows_progress_bars()
    ) as bar:
        for store, indices in _in_chunks(wanted, engine.ranks.world_size):
            started = time.monotonic()
            if groups := reference.unscored_groups(objective.referenced(store, indices)):
                reference.add(groups, log_prob_function(engine, before_pass, is_held_out=store is held_out))
                reference.seconds += time.monotonic() - started
                after_chunk()
            done += len(indices)
            bar.update(len(indices))
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                logger.info(f"The reference has scored {done:,} of {total:,} completions.")
                last_line = time.monotonic()


def _in_chunks(
    wanted: DatasetIndices, world_size: int = 1
) -> Iterable[tuple[TokenizedDataset, Sequence[int]]]:
    size = _SCORED_TOGETHER * world_size
    return ((store, it[start : start + size]) for store, it in wanted for start in range(0, len(it), size))


def load_reference(run: RunPlan, session: Session) -> ReferenceLogProbs:
    """Reads the checkpoint's reference log-probabilities, and any that an earlier start has added."""
    if not run.settings.objective.needs_reference:
        return ReferenceLogProbs()
    reference = ReferenceLogProbs()
    if session.ranks.rank == 0:
        # A damaged one is scored again. zipfile and NumPy raise errors of a dozen kinds for it.
        with contextlib.suppress(Exception):
            reference = ReferenceLogProbs.read(
                session.folder.path / REFERENCE_FILE, _reference_key(run.record)
            )
        if run.resume.checkpoint:
            reference.log_probs |= ReferenceLogProbs.read(
                run.resume.checkpoint / REFERENCE_FILE, None
            ).log_probs
    return session.ranks.broadcast(reference)


def complete_reference(
    reference: ReferenceLogProbs, engine: EngineCore, objective: Objective, run: RunPlan, session: Session
) -> bytes:
    """Computes the missing reference log-probabilities, before a checkpoint is restored. Returns their file."""
    name = _reference_key(run.record)
    last_save = time.monotonic()

    def save() -> None:
        nonlocal last_save
        if session.folder.is_writer:
            write_atomically(session.folder.path / REFERENCE_FILE, reference.to_bytes(name))
        last_save = time.monotonic()

    def save_if_due() -> None:
        if time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
            save()

    wanted = _examples_to_score(run) if run.resume.is_extended or not run.resume.checkpoint else []
    try:
        if any(reference.unscored_groups(objective.referenced(*portion)) for portion in _in_chunks(wanted)):
            if not run.loads_initial_weights:
                raise InputError(
                    f"The reference has more to score, but {run.settings.adapter.init_adapter} is gone.",
                    "Give --init_adapter the adapter that the run started from.",
                )
            so_far = f" An earlier start scored {len(reference.log_probs):,}." if reference.log_probs else ""
            count = sum(len(indices) for _, indices in wanted)
            logger.info(
                f"Scoring the reference, which is the model as the run starts, on {count:,} completions.{so_far}"
            )
            score_reference(
                engine, objective, reference, wanted, session.check_for_stop, save_if_due, run.data.eval
            )
        else:
            logger.info("The reference's scores are stored with the run, and aren't computed again.")
    finally:
        save()
    return reference.to_bytes(name)


def _examples_to_score(run: RunPlan) -> DatasetIndices:
    """The held-out examples and the training examples, of which a short run needs only those that it reaches."""
    steps = range(min(run.intervals.total_steps, run.intervals.steps_per_epoch))
    wanted: DatasetIndices = [
        (run.data.train, sorted(index for it in steps for index in run.batches.examples(it)))
    ]
    held_out = run.data.eval
    # Held-out ones first: an example that is in both then has the exact score.
    return wanted if held_out is None else [(held_out, range(len(held_out))), *wanted]


def _reference_key(record: RunRecord) -> str:
    """Names all that the initial weights depend on. An adapter's config scales its tensors."""
    spared = {field.name for part in _OF_THE_UPDATES_ALONE for field in dataclasses.fields(part)}
    settings = {name: value for name, value in record.settings.items() if name not in spared}
    config = Path(locate_adapter_if_any(settings.pop("init_adapter")) or os.devnull, "adapter_config.json")
    notes = record.notes
    first_adapter = [notes.first_adapter_digest, file_digest(config) if config.is_file() else None]
    return json.dumps([record.model_fingerprint, notes.data_rules, first_adapter, settings], sort_keys=True)
