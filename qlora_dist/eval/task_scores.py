"""The result of `evaluate --tasks`, as programs, the console and the report get it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """One metric of a task or a group, beside the base's if there is one."""

    task: str
    metric: str
    filter: str
    """The task's way of taking an answer out of a completion; `none` in most."""
    is_group: bool = False
    num_fewshot: int | None
    """None in a group whose tasks differ."""
    documents: int
    higher_is_better: bool | None
    score: float
    base_score: float | None = None
    difference: float | None = None
    interval: list[float] | None = None
    """The paired 95% interval of the difference, if one can be given."""

    @property
    def verdict(self) -> str:
        """`better` or `worse` if the interval leaves out 0, and else nothing."""
        if not self.interval or self.interval[0] <= 0 <= self.interval[1]:
            return ""
        has_risen = self.interval[0] > 0
        if self.higher_is_better is None:
            return "higher" if has_risen else "lower"
        return "better" if has_risen == self.higher_is_better else "worse"


@dataclass(frozen=True, kw_only=True)
class TaskEvaluation:
    """The scores of a model on tasks of lm-evaluation-harness, with all that they depend on."""

    scores: list[TaskScore]
    base_model: str | None
    """That which `base_score` is of. None if no base was scored."""
    base_quantization: str | None
    quantization: str
    dtype: str
    apply_chat_template: bool
    fewshot_as_multiturn: bool
    system_instruction: str | None
    limit: float | None
    max_length: int
    harness_version: str
    strategy: str
    world_size: int
    warnings: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity and no NaN, so those are null."""

        def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in pairs}

        return dataclasses.asdict(self, dict_factory=finite)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "TaskEvaluation":
        return cls(**{**stored, "scores": [TaskScore(**it) for it in stored["scores"]]})

    @property
    def conditions(self) -> str:
        """How the models were loaded and their prompts framed, in words."""
        if not self.apply_chat_template:
            framing = "plain text, with no chat template (--apply_chat_template)"
        else:
            turns = "as turns of their own" if self.fewshot_as_multiturn else "in the question's turn"
            framing = f"in the chat template, with any solved examples {turns}"
        if self.system_instruction is not None:
            framing += f", after the system instruction {self.system_instruction!r}"
        base = f" The base is {self.base_model}, {_form(self.base_quantization)}, with the same prompts."
        limit = (
            f" Only each task's first documents are scored (--limit {self.limit:g})." if self.limit else ""
        )
        return (
            f"lm-evaluation-harness {self.harness_version}, on the model {_form(self.quantization)} in {self.dtype},"
            f" with a context of {self.max_length:,} tokens. Prompts are {framing}."
            f"{base if self.base_model else ''}{limit}"
        )

    @property
    def cells(self) -> list[list[str]]:
        """The table, with its header."""
        compared = ["base", "fine-tuned", "difference", "95% interval", ""] if self.base_model else ["score"]
        rows = [["task", "metric", "shots", "documents", *compared]]
        for it in self.scores:
            interval = f"{it.interval[0]:+.4f} to {it.interval[1]:+.4f}" if it.interval else "none"
            figures = [
                _figure(it.base_score),
                _figure(it.score),
                _figure(it.difference, "+"),
                interval,
                it.verdict,
            ]
            rows.append(
                [
                    it.task + " (group)" * it.is_group,
                    it.metric if it.filter == "none" else f"{it.metric}, {it.filter}",
                    "" if it.num_fewshot is None else str(it.num_fewshot),
                    f"{it.documents:,}",
                    *(figures if self.base_model else [_figure(it.score)]),
                ]
            )
        return rows

    def to_text(self) -> str:
        rows = self.cells
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", self.conditions])


def _form(quantization: str | None) -> str:
    return "unquantised" if quantization == "none" else f"as {quantization}"


def _figure(value: float | None, sign: str = "") -> str:
    return f"{value:{sign}.4f}" if value is not None and math.isfinite(value) else "none"
