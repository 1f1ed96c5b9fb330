"""A sweep's results side by side: for the console, in sweep.json and in sweep.html."""

from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.errors import ExitCode
from qlora_dist.reporting.charts import draw_trials
from qlora_dist.reporting.report import render_page
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime.files import json_bytes, write_atomically
from qlora_dist.sweep.trials import Trial, spell

PAGE_FILE = "sweep.html"
JSON_FILE = "sweep.json"


@dataclass(frozen=True)
class SweepTable:
    trials: list[Trial]
    settings: EvaluationSettings
    is_one_test: bool
    """Whether the trials' deciding figures are of the same thing."""
    results: list[RunResult] = field(default_factory=list)
    """Of the first trials."""

    @property
    def best(self) -> int | None:
        """The place of the finished trial that delivers the best model. Of equals, that with the lower loss."""
        name = self.settings.deciding_figure
        sign = -1 if self.settings.wants_greater else 1
        ranked = [
            (sign * figures[name], figures.get("loss", 0), place)
            for place, result in enumerate(self.results)
            if result.status == "finished" and name in (figures := _figures(result))
        ]
        return min(ranked)[-1] if ranked else None

    @property
    def stop_reason(self) -> str | None:
        return self.results[-1].stop_reason if self.results[-1].status == "stopped" else None

    @property
    def exit_code(self) -> int:
        if self.stop_reason:
            return ExitCode.STOPPED
        if self.best is not None:
            return ExitCode.FINISHED
        return (
            ExitCode.FAILED_GATE
            if any(it.status == "failed_gate" for it in self.results)
            else ExitCode.DIVERGED
        )

    def cells(self) -> list[list[str]]:
        """The heading, then a row for each trial."""
        names = [*dict.fromkeys(name for it in self.results for name in _figures(it) if "logps" not in name)]
        rows = [
            [
                "trial",
                *self.trials[0].values,
                "status",
                "updates",
                *(f"eval_{it}" for it in names),
                "best_step",
            ]
        ]
        for place, trial in enumerate(self.trials):
            outcome = ["not begun", *[""] * (len(names) + 2)]
            if place < len(self.results):
                result = self.results[place]
                figures = _figures(result)
                shown = [f"{figures[name]:.4f}" if name in figures else "" for name in names]
                outcome = [result.status, str(result.steps), *shown, str(result.best_step or "")]
            rows.append([str(place + 1), *map(spell, trial.values.values()), *outcome])
        return rows

    def verdict(self) -> list[str]:
        name = self.settings.deciding_figure
        lines = []
        if self.stop_reason:
            lines.append(f"The sweep was stopped ({self.stop_reason}). The same command goes on with it.")
        if self.best is None:
            return [*lines, "No trial has finished with a result."]
        if not self.is_one_test:
            lines.append(
                f"The trials' eval_{name} is of different tokens, rows or objectives, so its best need not be the best"
                " model. Hold out the same rows, and choose by a score or an accuracy with --metric_for_best_model."
            )
        so_far = " so far" if len(self.results) < len(self.trials) or self.stop_reason else ""
        value = _figures(self.results[self.best])[name]
        folder = self.trials[self.best].settings.run.output_dir
        return [*lines, f"The best{so_far} is trial {self.best + 1}, with eval_{name} {value:.4f}: {folder}"]

    def as_text(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*rows, "", *self.verdict()])

    def write(self, folder: Path) -> None:
        key = f"eval_{self.settings.deciding_figure}"
        results = [it.to_json() for it in self.results] + [None] * (len(self.trials) - len(self.results))
        trials = [
            {"folder": trial.name, "values": trial.values, "result": result}
            for trial, result in zip(self.trials, results, strict=True)
        ]
        best = None if self.best is None else self.trials[self.best].name
        write_atomically(folder / JSON_FILE, json_bytes({"metric": key, "best": best, "trials": trials}))
        curves = {
            number: [(line["step"], line[key]) for line in result.history if key in line]
            for number, result in enumerate(self.results, start=1)
        }
        page = {"cells": self.cells(), "verdict": self.verdict(), "best": self.best, "trials": self.trials}
        write_atomically(
            folder / PAGE_FILE, render_page("sweep.html.jinja", page, {key: draw_trials(curves)})
        )


def _figures(result: RunResult) -> dict[str, float]:
    return ({} if result.eval_loss is None else {"loss": result.eval_loss}) | result.eval_metrics
