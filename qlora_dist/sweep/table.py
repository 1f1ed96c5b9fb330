"""A sweep's results side by side: for the console, in sweep.json and in sweep.html."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qlora_dist.checkpoint.folder import RESULT_FILE, RunFolder
from qlora_dist.errors import ExitCode
from qlora_dist.reporting.charts import draw_trials
from qlora_dist.reporting.report import render_page
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime.files import json_bytes, write_atomically
from qlora_dist.sweep.trials import spell

PAGE_FILE = "sweep.html"
JSON_FILE = "sweep.json"


@dataclass
class Entry:
    """A trial of this grid, or of an earlier one in the same folder."""

    name: str
    values: dict[str, object]
    tests: dict[str, str]
    """For each figure, a digest of what it measures. Only figures of one test can be compared."""
    result: RunResult | None = None

    @property
    def figures(self) -> dict[str, float]:
        if self.result is None:
            return {}
        loss = self.result.eval_loss
        return ({} if loss is None else {"loss": loss}) | self.result.eval_metrics


def stored_result(trial: Path) -> RunResult | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return RunResult.from_json(json.loads((trial / RESULT_FILE).read_bytes())).found_in(trial)
    return None


def read_entries(folder: RunFolder) -> list[Entry]:
    """The trials that sweep.json lists and that have a result. A user's files of our names are moved aside."""
    try:
        listed = json.loads((folder.path / JSON_FILE).read_bytes())["trials"]
        entries = [Entry(it["folder"], dict(it["values"]), dict(it.get("tests", {}))) for it in listed]
    except (OSError, ValueError, KeyError, TypeError):
        folder.move_aside(folder.find([JSON_FILE, PAGE_FILE]), "replaced")
        return []
    for entry in entries:
        entry.result = stored_result(folder.path / Path(entry.name).name)
    return [entry for entry in entries if entry.result]


@dataclass
class SweepTable:
    folder: Path
    entries: Sequence[Entry]
    figure: str
    wants_greater: bool
    tests: set[str]
    """Those of this grid's trials, for `figure`. Only a sweep that an earlier release began may have several."""
    stop_reason: str | None = None

    @property
    def best(self) -> Entry | None:
        """The finished trial that delivers the best model. Of equals, that with the lower loss."""
        sign = -1 if self.wants_greater else 1
        ranked = [
            it
            for it in self.entries
            if it.result and it.result.status == "finished" and self.figure in it.figures and self._counts(it)
        ]
        return min(
            ranked, key=lambda it: (sign * it.figures[self.figure], it.figures.get("loss", 0)), default=None
        )

    def _counts(self, entry: Entry) -> bool:
        return entry.tests.get(self.figure) in self.tests

    @property
    def exit_code(self) -> int:
        if self.stop_reason:
            return ExitCode.STOPPED
        if self.best:
            return ExitCode.FINISHED
        has_failed_gate = any(it.result and it.result.status == "failed_gate" for it in self.entries)
        return ExitCode.FAILED_GATE if has_failed_gate else ExitCode.DIVERGED

    def cells(self) -> list[list[str]]:
        """The heading, then a row for each trial."""
        flags = [*dict.fromkeys(flag for it in self.entries for flag in it.values)]
        names = [*dict.fromkeys(name for it in self.entries for name in it.figures if "logps" not in name)]
        rows = [["trial", *flags, "status", "updates", *(f"eval_{it}" for it in names), "best_step"]]
        for number, entry in enumerate(self.entries, start=1):
            outcome = ["not begun", *[""] * (len(names) + 2)]
            if result := entry.result:
                status = result.status + ("" if self._counts(entry) else ", on another test")
                shown = [f"{entry.figures[name]:.4f}" if name in entry.figures else "" for name in names]
                outcome = [status, str(result.steps), *shown, str(result.best_step or "")]
            values = [spell(entry.values[flag]) if flag in entry.values else "" for flag in flags]
            rows.append([str(number), *values, *outcome])
        return rows

    def verdict(self) -> list[str]:
        lines = []
        if self.stop_reason:
            lines.append(f"The sweep was stopped ({self.stop_reason}). The same command goes on with it.")
        if (best := self.best) is None:
            return [*lines, "No trial has finished with a result."]
        if len(self.tests) > 1:
            lines.append(
                f"The trials' eval_{self.figure} is of different tokens, rows or objectives, so its best need not be"
                " the best model."
            )
        so_far = " so far" if self.stop_reason or not all(it.result for it in self.entries) else ""
        return [
            *lines,
            f"The best{so_far} is trial {self.entries.index(best) + 1},"
            f" with eval_{self.figure} {best.figures[self.figure]:.4f}: {self.folder / best.name}",
        ]

    def as_text(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*rows, "", *self.verdict()])

    def write(self) -> None:
        key, best = f"eval_{self.figure}", self.best
        trials = [
            {
                "folder": it.name,
                "values": it.values,
                "result": it.result and it.result.to_json(),
                "tests": it.tests,
            }
            for it in self.entries
        ]
        summary = {"metric": key, "best": best and best.name, "trials": trials}
        write_atomically(self.folder / JSON_FILE, json_bytes(summary))
        curves = {
            number: [(line["step"], line[key]) for line in entry.result.history if key in line]
            for number, entry in enumerate(self.entries, start=1)
            if entry.result
        }
        page = {
            "cells": self.cells(),
            "verdict": self.verdict(),
            "best": best and self.entries.index(best),
            "trials": self.entries,
        }
        write_atomically(
            self.folder / PAGE_FILE, render_page("sweep.html.jinja", page, {key: draw_trials(curves)})
        )
