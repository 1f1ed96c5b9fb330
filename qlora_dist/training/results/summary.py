"""What is said of a run that has ended: its result, a sentence for the console, and its report."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.progress import Progress
from qlora_dist.config.settings import Settings
from qlora_dist.data.describe import summary_lines
from qlora_dist.data.pictures.gallery import Gallery
from qlora_dist.data.pictures.keys import readable
from qlora_dist.data.render.prompt_format import continuation
from qlora_dist.data.summary import warnings
from qlora_dist.reporting.metrics import read_metrics
from qlora_dist.reporting.report import Exchange, Report, ShownAnswer
from qlora_dist.reporting.result import RankResult, RunResult, Status
from qlora_dist.reporting.scores import Scores, compare
from qlora_dist.runtime.logs import printable
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.training.evaluation.standing import Standing, marks_of
from qlora_dist.training.prepare import DataPlan, ModelPlan, RunPlan
from qlora_dist.training.results.samples import Sample
from qlora_dist.training.results.verdict import evaluation_after


def gather_result(
    status: Status,
    reason: str | None,
    progress: Progress,
    standing: Standing,
    *,
    run: RunPlan,
    is_fast: bool,
    ranks: Ranks,
    held: int,
) -> RunResult:
    """All ranks call this, each with the bytes of base weights that it `held`."""
    own = RankResult(host=ranks.host, base_weight_bytes=held, peak_memory_bytes=ranks.device.peak_memory)
    first = standing.first
    after = evaluation_after(status, standing, run.settings)
    comparisons = compare(marks_of(first), marks_of(after))
    return RunResult(
        status=status,
        stop_reason=reason,
        strategy=run.step.layout.name,
        world_size=ranks.world_size,
        device=ranks.device.type,
        device_name=ranks.device.name,
        dtype=run.settings.model.dtype,
        fast_path=is_fast,
        steps=progress.step,
        skipped_updates=progress.skipped_updates,
        train_loss=progress.mean_loss,
        eval_loss=after.loss if after else progress.eval_loss,
        best_eval_loss=progress.best_eval_loss,
        objective=run.settings.objective.objective,
        best_step=standing.best.step if standing.best else None,
        base_eval_loss=first.loss if first else None,
        base_metrics=first.metrics if first else {},
        eval_metrics=after.metrics if after else {},
        change_intervals={it.name: list(it.interval) for it in comparisons if it.interval},
        tokens=progress.tokens,
        train_seconds=progress.train_seconds,
        tokens_per_s=progress.tokens / progress.train_seconds if progress.train_seconds else 0.0,
        ranks=ranks.gather(own),
    )


def summarise(result: RunResult, settings: Settings) -> str:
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
    if result.status == "failed_gate":
        return (
            f"The run failed its gate: the eval loss is {result.eval_loss},"
            f" and --max_eval_loss is {run.max_eval_loss}."
        )
    skipped = f", {result.skipped_updates} of them skipped," if result.skipped_updates else ""
    saved = "model" if settings.adapter.trains_every_weight else "adapter"
    patience = settings.evaluation.early_stopping_patience
    early = {
        "early_stopping": f" It ended early, after {patience} evaluation(s) with no new best.",
        "callback": " A callback ended it early.",
    }.get(result.stop_reason or "", "")
    if settings.evaluation.load_best_model_at_end and result.best_step:
        saved = f"best {saved}, that of update {result.best_step},"
    return (
        f"Finished {result.steps} updates{skipped} in {result.train_seconds:,.0f} s"
        f" at {result.tokens_per_s:,.0f} tokens/s.{early} The {saved} is in {run.output_dir}."
    )


def make_report(
    result: RunResult,
    progress: Progress,
    scores: Scores | None,
    model: ModelPlan,
    data: DataPlan,
    run: RunPlan,
    folder: Path,
) -> Report:
    report = Report(
        base_model=run.settings.model.base_model,
        result=result,
        verdict=summarise(result, run.settings),
        total_steps=run.cadence.total_steps,
        metrics=read_metrics(folder),
        resumed_at=progress.resumed_at,
        data_lines=summary_lines(data.examples.summary),
        data_warnings=list(warnings(data.examples.summary)),
        exchanges=[
            _exchange(sample, model.source.tokenizer, data.decoding.stops, data.examples.gallery)
            for sample in data.samples
            if data.decoding
        ],
        scores=scores,
        run_warnings=[],
        settings=run.settings.to_yaml(),
    )
    base = Path(report.base_model).expanduser()
    if not (run.settings.run.push_to_hub and base.is_dir()):
        return report
    # It doesn't go up, but is the first thing to be passed on with a published model.
    shown = run.settings.replace(base_model=base.resolve().name)
    return dataclasses.replace(report, base_model=shown.model.base_model, settings=shown.to_yaml())


def _exchange(
    sample: Sample, tokenizer: PreTrainedTokenizerBase, stops: Collection[int], gallery: Gallery
) -> Exchange:
    def in_words(tokens: list[int]) -> ShownAnswer:
        has_stopped = bool(tokens) and tokens[-1] in stops
        text = continuation(tokenizer, sample.prompt, tokens[:-1] if has_stopped else tokens)
        return ShownAnswer(printable(text), is_cut_off=not has_stopped)

    return Exchange(
        prompt=printable(readable(tokenizer, sample.prompt)),
        thumbnails=gallery.thumbnails(sample.prompt),
        expected=ShownAnswer(in_words(sample.expected).text),
        before=in_words(sample.before) if sample.before else None,
        after=in_words(sample.after) if sample.after else None,
    )
