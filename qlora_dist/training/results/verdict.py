"""Whether it worked: what is said of the scores, the accuracy and the best weights when a run ends."""

import functools
import math
from pathlib import Path

from qlora_dist.checkpoint.folder import BEST_FOLDER
from qlora_dist.config.model import OWN_FOUR_BITS
from qlora_dist.config.settings import Settings
from qlora_dist.data.pictures.keys import readable
from qlora_dist.reporting.result import RunResult, Status
from qlora_dist.reporting.scores import Scores
from qlora_dist.training.evaluation.standing import Evaluation, Standing, marks_of
from qlora_dist.training.prepare import DataPlan, ModelPlan


def evaluation_after(status: Status, standing: Standing, settings: Settings) -> Evaluation | None:
    """That of the model that the run leaves or, if it leaves none, its last."""
    return standing.delivered(settings.evaluation) if status in ("finished", "failed_gate") else standing.last


def warn_of_a_worse_end(result: RunResult, standing: Standing, settings: Settings) -> list[str]:
    """If the run leaves other weights than its best."""
    best, last = standing.best, evaluation_after(result.status, standing, settings)
    if not (best and last and result.status in ("finished", "failed_gate")):
        return []
    name = settings.evaluation.deciding_figure
    theirs = last.figures.get(name, math.nan)
    if theirs == best.figures[name]:
        return []
    kind = "model" if settings.adapter.trains_every_weight else "adapter"
    merged = ", and is the one that is merged" if settings.run.merge else ""
    return [
        f"The last {kind} is worse than that of update {best.step}{merged}:"
        f" eval_{name} is {theirs:.4f}, against {best.figures[name]:.4f}."
        f"\nFix: Use {Path(settings.run.output_dir, BEST_FOLDER)}, which `merge`, `evaluate` and `generate` take too."
        " --load_best_model_at_end true makes a run deliver its best."
    ]


def show_scores(
    result: RunResult, standing: Standing, data: DataPlan, model: ModelPlan, settings: Settings
) -> Scores | None:
    """What the report and the console say of the answers."""
    after = evaluation_after(result.status, standing, settings)
    if not (data.exam and after and after.marks):
        return None
    before = marks_of(standing.first)
    notes = [_what_came_before(settings) if before else "Nothing was scored before training."]
    if after.step != result.steps:
        notes.append(f"After is update {after.step:,}.")
    if settings.evaluation.load_best_model_at_end:
        notes.append("The best weights were chosen on these same rows, which flatters them a little.")
    for when, marks in (("Before", before), ("After", after.marks)):
        if marks and marks.cut_off:
            notes.append(
                f"{when}, {marks.cut_off:,} of {len(marks.answers):,} answers were cut off,"
                f" at {data.exam.max_new_tokens:,} tokens (--max_new_tokens)."
            )
    return Scores.of(
        data.exam,
        before,
        after.marks,
        notes,
        settings.evaluation,
        functools.partial(readable, model.source.tokenizer),
        data.examples.gallery.thumbnails,
    )


def describe_preference(result: RunResult) -> list[str]:
    """The held-out accuracy and margin of a preference run."""
    figures = result.eval_metrics
    if "rewards/accuracies" not in figures:
        return []
    what = (
        "pairs the chosen answer has the higher reward"
        if result.objective == "dpo"
        else "answers the reward is on its label's side of the baseline"
    )
    margin = f" The mean margin is {figures['rewards/margins']:.3g}." if "rewards/margins" in figures else ""
    return [f"Accuracy: in {figures['rewards/accuracies']:.1%} of the held-out {what}.{margin}"]


def recall_scores(result: RunResult, settings: Settings) -> list[str]:
    """For a run that had ended before this start."""
    lines = []
    for name in settings.evaluation.metrics:
        if name not in result.eval_metrics:
            lines.append(f"It was not scored by {name}. `qlora-dist evaluate --adapter` does that.")
            continue
        before = f"{result.base_metrics[name]:.3f} before, " if name in result.base_metrics else ""
        interval = result.change_intervals.get(name)
        change = (
            f" (95% interval of the change: {interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""
        )
        lines.append(f"{name}: {before}{result.eval_metrics[name]:.3f} after{change}.")
    return lines


def _what_came_before(settings: Settings) -> str:
    kind = settings.model.quantization
    if kind in OWN_FOUR_BITS and not settings.adapter.init_adapter:
        return "Before is the base as it ships."
    base = "the unquantised base" if kind == "none" else f"the base quantised to {kind}"
    if settings.adapter.init_adapter:
        return f"Before is the first adapter, on {base}."
    return f"Before is {base}." + " Unquantised, it may score otherwise." * (kind != "none")
