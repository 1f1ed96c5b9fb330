"""What a run leaves when it ends: its model, its result, its predictions and its summary."""

import dataclasses
import datetime
import functools
import logging
import math
import shutil
from pathlib import Path

from qlora_dist.checkpoint.folder import (
    BEST_FOLDER,
    COMPLETIONS_FILE,
    RESULT_FILE,
    RunFolder,
    model_files,
    staging_path,
)
from qlora_dist.checkpoint.format import RUN_RECORD_FILE, TrainingState
from qlora_dist.config.model import PREQUANTIZED_FORMATS
from qlora_dist.config.objective import OBJECTIVE_TRAITS
from qlora_dist.config.settings import Settings
from qlora_dist.data.framing import check_saved_tokenizer
from qlora_dist.data.images import decode_with_images
from qlora_dist.data.summary import dataset_warnings, format_data_summary
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.engine.saving import write_model_files
from qlora_dist.eval.eval_set import (
    PREDICTIONS_FILE,
    EvalSet,
    ScoredCompletions,
    ScoreReport,
    compare_before_and_after,
    describe_teacher_score,
)
from qlora_dist.models.skeleton import get_towers, text_only_class
from qlora_dist.result import RankResult, RunResult, RunStatus, read_metrics
from qlora_dist.runtime.files import fsync_path, json_bytes, write_atomically, write_durably
from qlora_dist.runtime.launch import STOP_FILE
from qlora_dist.training.completions import best_and_worst
from qlora_dist.training.prepare import RunPlan
from qlora_dist.training.report import (
    MODEL_CARD_FILE,
    REPORT_FILE,
    HtmlReport,
    MultimodalBaseInfo,
    model_card,
)
from qlora_dist.training.samples import decode_report_sample
from qlora_dist.training.schedule import BestMetricState, Evaluation, generation_scores_of

logger = logging.getLogger(__name__)

# The default batch size and epochs give fewer with up to 96 rows.
_FEW_UPDATES = 20


def final_evaluation(status: RunStatus, best_state: BestMetricState, settings: Settings) -> Evaluation | None:
    """The evaluation of the model that the run leaves or, if it leaves none, its last."""
    return (
        best_state.of_final_model(settings.evaluation)
        if status in ("finished", "failed_gate")
        else best_state.last
    )


def last_worse_than_best_warnings(
    result: RunResult, best_state: BestMetricState, settings: Settings
) -> list[str]:
    """A warning, if the run leaves other weights than its best."""
    best, last = best_state.best, final_evaluation(result.status, best_state, settings)
    if not (best and last and result.status in ("finished", "failed_gate")):
        return []
    name = settings.evaluation.best_metric_name
    theirs = last.figures.get(name, math.nan)
    if theirs == best.figures[name]:
        return []
    kind = "model" if settings.adapter.is_full_finetune else "adapter"
    merged = ", and is the one that is merged" if settings.run.merge else ""
    return [
        f"The last {kind} is worse than that of update {best.step}{merged}:"
        f" eval_{name} is {theirs:.4f}, against {best.figures[name]:.4f}."
        f"\nFix: Use {Path(settings.run.output_dir, BEST_FOLDER)}, which `merge`, `evaluate` and `generate` take too."
        " --load_best_model_at_end true makes a run deliver its best."
    ]


def build_score_report(result: RunResult, best_state: BestMetricState, run: RunPlan) -> ScoreReport | None:
    """What the report and the console say of the scored completions."""
    settings = run.settings
    after = final_evaluation(result.status, best_state, settings)
    if not (run.eval_set and after and after.marks):
        return None
    before = generation_scores_of(best_state.first)
    notes = [_describe_baseline_model(settings) if before else "Nothing was scored before training."]
    if after.step != result.steps:
        notes.append(f"After is update {after.step:,}.")
    if settings.evaluation.load_best_model_at_end:
        notes.append("The best weights were chosen on these same rows, which flatters them a little.")
    for when, marks in (("Before", before), ("After", after.marks)):
        if marks and marks.cut_off:
            notes.append(
                f"{when}, {marks.cut_off:,} of {len(marks.answers):,} completions were cut off,"
                f" at {run.eval_set.max_new_tokens:,} tokens ({run.eval_set.limit_flag})."
            )
    if strays := run.eval_set.non_labels(after.marks):
        notes.append(f"After, {strays}")
    scores = ScoreReport.from_completions(
        run.eval_set,
        before,
        after.marks,
        notes,
        settings.evaluation,
        functools.partial(decode_with_images, run.engine.source.tokenizer),
        run.data.image_store.thumbnail_urls,
    )
    return dataclasses.replace(scores, teacher=result.teacher_metrics)


def format_preference_accuracy(result: RunResult) -> list[str]:
    """The held-out accuracy and margin of a preference run."""
    traits = OBJECTIVE_TRAITS[result.objective]
    if not traits.accuracy_metrics:
        return []
    accuracy, lead = map(result.eval_metrics.get, traits.accuracy_metrics)
    if accuracy is None:
        return []
    what = (
        "pairs the chosen answer has the higher reward"
        if traits.has_pairs
        else "answers the reward is on its label's side of the baseline"
    )
    margin = f" The mean margin is {lead:.3g}." if lead is not None else ""
    return [f"Accuracy: in {accuracy:.1%} of the held-out {what}.{margin}"]


def format_held_out_figures(result: RunResult, run: RunPlan) -> list[str]:
    """The loss of each held-out source, and any figures of the updates' own."""
    figures, before = result.eval_metrics, result.base_metrics
    lines = [
        f"eval_{name}: {f'{before[name]:.4f} before, ' if name in before else ''}{figures[name]:.4f} after."
        for name in run.source_losses.values()
        if name in figures
    ]
    return lines + run.updates.describe_result(figures)


def format_stored_scores(result: RunResult, settings: Settings) -> list[str]:
    """The scores of a run that had ended before this start."""
    lines = []
    for name in (*["reward"] * ("reward" in result.eval_metrics), *settings.evaluation.metrics):
        if name not in result.eval_metrics:
            lines.append(f"It was not scored by {name}. `qlora-dist evaluate --adapter` does that.")
            continue
        before = f"{result.base_metrics[name]:.3f} before, " if name in result.base_metrics else ""
        interval = result.change_intervals.get(name)
        change = (
            f" (95% interval of the change: {interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""
        )
        teacher = describe_teacher_score(name, result.teacher_metrics)
        lines.append(f"{name}: {before}{result.eval_metrics[name]:.3f} after{change}.{teacher}")
    return lines


def _describe_baseline_model(settings: Settings) -> str:
    kind = settings.model.quantization
    if kind in PREQUANTIZED_FORMATS and not settings.adapter.init_adapter:
        return "Before is the base as it ships."
    base = "the unquantised base" if kind == "none" else f"the base quantised to {kind}"
    if settings.adapter.init_adapter:
        return f"Before is the initial adapter, on {base}."
    return f"Before is {base}." + " Unquantised, it may score otherwise." * (kind != "none")


def gather_run_result(
    status: RunStatus,
    reason: str | None,
    progress: TrainingState,
    best_state: BestMetricState,
    run: RunPlan,
    base_weight_bytes: int = 0,
) -> RunResult:
    """Builds the content of result.json. All ranks call this, each with its own `base_weight_bytes`."""
    ranks = run.engine.planner.ranks
    own = RankResult(
        host=ranks.host, base_weight_bytes=base_weight_bytes, peak_memory_bytes=ranks.device.peak_memory
    )
    first = best_state.first
    after = final_evaluation(status, best_state, run.settings)
    comparisons = compare_before_and_after(generation_scores_of(first), generation_scores_of(after))
    return RunResult(
        status=status,
        stop_reason=reason,
        strategy=run.engine.step.layout.name,
        world_size=ranks.world_size,
        device=ranks.device.type,
        device_name=ranks.device.name,
        dtype=run.settings.model.dtype,
        base_matmul=run.engine.settings.model.base_matmul,
        fast_path=run.engine.meta_model.uses_fast_path,
        steps=progress.step,
        skipped_updates=progress.skipped_updates,
        train_loss=progress.mean_loss,
        eval_loss=after.loss if after else progress.eval_loss,
        best_eval_loss=progress.best_eval_loss,
        objective=run.settings.objective.objective,
        best_step=best_state.best.step if best_state.best else None,
        base_eval_loss=first.loss if first else None,
        base_metrics=first.metrics if first else {},
        eval_metrics=after.metrics if after else {},
        change_intervals={it.name: list(it.interval) for it in comparisons if it.interval},
        intervals=run.eval_set.intervals(after.marks) if run.eval_set and after and after.marks else {},
        teacher_metrics=best_state.teacher.metrics if best_state.teacher else {},
        tokens=progress.tokens,
        train_seconds=progress.train_seconds,
        tokens_per_s=progress.tokens / progress.train_seconds if progress.train_seconds else 0.0,
        ranks=ranks.gather(own),
    )


def format_run_summary(result: RunResult, settings: Settings) -> str:
    """How the run ended, in a sentence or two."""
    run = settings.run
    if result.status == "stopped":
        stopped = f"Stopped ({result.stop_reason}) after {result.steps} updates."
        if run.save_only_model and result.steps:
            return f"{stopped} With --save_only_model its checkpoint can't be resumed."
        command = "The same command" if run.resume == "auto" else "With --resume auto, the same command"
        return f"{stopped} {command} continues the run."
    if result.status == "diverged":
        return (
            f"The run diverged: its last updates, up to {result.steps}, had gradients that weren't finite.\n"
            "Fix: lower --learning_rate or use a wider --dtype, and add --resume never."
        )
    if result.status == "no_signal":
        return (
            f"The run ended after {result.steps} updates, none of which had anything to learn from, so it leaves no"
            " model. Once the cause is mended, add --resume never."
        )
    if result.status == "failed_gate":
        return (
            f"The run failed its gate: the eval loss is {result.eval_loss},"
            f" and --max_eval_loss is {run.max_eval_loss}."
        )
    skipped = f", {result.skipped_updates} of them skipped," if result.skipped_updates else ""
    saved = "model" if settings.adapter.is_full_finetune else "adapter"
    patience = settings.evaluation.early_stopping_patience
    remark = {
        "early_stopping": f" It ended early, after {patience} evaluation(s) with no new best.",
        "callback": " A callback ended it early.",
        "no_signal": " It ended early, since the rewards no longer told completions apart.",
    }.get(result.stop_reason or "", "")
    if not remark and settings.optimizer.max_steps <= 0 and result.steps < _FEW_UPDATES:
        remark = (
            " So few updates may teach little: for more, lower --global_batch_size or raise --num_epochs."
        )
    if settings.evaluation.load_best_model_at_end and result.best_step:
        saved = f"best {saved}, that of update {result.best_step},"
    return (
        f"Finished {result.steps} updates{skipped} in {result.train_seconds:,.0f} s"
        f" at {result.tokens_per_s:,.0f} tokens/s.{remark} The {saved} is in {run.output_dir}."
    )


def make_report(
    result: RunResult,
    progress: TrainingState,
    scores: ScoreReport | None,
    run: RunPlan,
    folder: Path,
) -> HtmlReport:
    report = HtmlReport(
        base_model=run.settings.model.base_model,
        traits=run.settings.objective.traits,
        result=result,
        verdict=format_run_summary(result, run.settings),
        total_steps=run.intervals.total_steps,
        metrics=read_metrics(folder),
        resumed_at=progress.resumed_at,
        data_lines=[*format_data_summary(run.data.summary), *run.updates.data_lines],
        data_warnings=[*dataset_warnings(run.data.summary), *run.updates.data_warnings],
        exchanges=[
            decode_report_sample(
                sample, run.engine.source.tokenizer, run.engine.decoding.stops, run.data.image_store
            )
            for sample in run.samples
            if run.engine.decoding
        ],
        scores=scores,
        run_warnings=[],
        rewarded_pairs=run.rewarded_pairs,
        source_losses=list(run.source_losses.values()),
        settings=run.settings.to_yaml(),
        extremes=best_and_worst(folder / COMPLETIONS_FILE, _first_shown_step(result, run))
        if run.settings.objective.has_rewards
        else {},
    )
    base = Path(report.base_model).expanduser()
    if not (run.settings.run.push_to_hub and base.is_dir()):
        return report
    # It doesn't go up, but is the first thing to be passed on with a published model.
    shown = run.settings.replace(base_model=base.resolve().name)
    return dataclasses.replace(report, base_model=shown.model.base_model, settings=shown.to_yaml())


def _first_shown_step(result: RunResult, run: RunPlan) -> int:
    """The report shows completions of the last quarter of the run, or at least of its last batch."""
    return result.steps + 1 - max(result.steps // 4, run.settings.grpo.num_iterations)


def verify_output_tokenizer(run: RunPlan, folder: Path) -> list[str]:
    """Compares the tokenizer that the run saved with the trained ids. Returns the warnings that it logged."""
    mismatch = check_saved_tokenizer(
        folder,
        run.data.specimens,
        run.engine.source.tokenizer,
        datetime.date.fromisoformat(run.data.prompt_format.date),
        trust_remote_code=run.engine.source.settings.trust_remote_code,
    )
    return [mismatch] if mismatch else []


def write_report(report: HtmlReport, folder: Path) -> None:
    path = folder / REPORT_FILE
    try:
        write_atomically(path, report.to_html())
    except OSError as error:
        # It is larger than many a checkpoint, and must not cost the run its result.
        for stale in (path, staging_path(path)):
            stale.unlink(missing_ok=True)
        logger.warning(f"There is no report: can't write {path} ({error.strerror}).")


def write_predictions(
    eval_set: EvalSet, before: ScoredCompletions | None, after: ScoredCompletions, folder: Path
) -> None:
    write_atomically(
        folder / PREDICTIONS_FILE, eval_set.predictions_jsonl({"_before": before, "_after": after})
    )


def write_result(result: RunResult, folder: RunFolder) -> None:
    if folder.is_writer:
        write_atomically(folder.path / RESULT_FILE, json_bytes(result.to_json()))
        # A STOP that came while the run was stopping for preemption is left for the requeued job.
        if result.status != "stopped" or result.stop_reason == "stop_file":
            (folder.path / STOP_FILE).unlink(missing_ok=True)


def copy_model_files(source: Path, target: Path | None) -> None:
    """Copies what `write_best_model` wrote, without the record, which the run's folder has."""
    if target is None:
        return
    for path in model_files(source):
        if path != source / RUN_RECORD_FILE:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            fsync_path(shutil.copyfile(path, copy))


def write_model(
    run: RunPlan, engine: EngineCore, result: RunResult, target: Path | None, *, is_best: bool = False
) -> None:
    """Writes the live model with its model card. All ranks call it; those with no `target` only help to gather."""
    write_model_files(engine, target, run.data.prompt_format)
    if target:
        base = describe_multimodal_base(run.engine)
        saw_images = bool(run.data.image_store)
        card = model_card(
            run.settings, result, len(run.data.train), base, is_best=is_best, saw_images=saw_images
        )
        write_durably(target / MODEL_CARD_FILE, card)


def write_best_model(
    run: RunPlan,
    engine: EngineCore,
    progress: TrainingState,
    best_state: BestMetricState,
    target: Path | None,
) -> None:
    """Writes the live model, whose evaluation is the best in `best_state`, with the run's record."""
    write_model(
        run, engine, gather_run_result("finished", None, progress, best_state, run), target, is_best=True
    )
    if target:
        write_durably(target / RUN_RECORD_FILE, run.record.to_bytes())


def describe_multimodal_base(plan: EnginePlan) -> MultimodalBaseInfo | None:
    """What a user must know to load the adapter of a base that has vision or audio towers."""
    bare, rows = plan.meta_model.bare, plan.meta_model.vocab_size
    if not get_towers(bare).paths or plan.settings.model.has_score_head:
        return None
    is_grown = rows > plan.source.config.get_text_config().vocab_size
    return MultimodalBaseInfo(type(bare).__name__, text_only_class(bare.config), rows if is_grown else None)
