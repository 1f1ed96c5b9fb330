"""The evaluation set, its scores, and their comparison before and after training."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.config.functions import LABEL_METRICS
from qlora_dist.config.settings import EvaluationSettings, read_json_schema
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.parse.values import json_text
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.render.choices import ChoicePrompt
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.eval.classification import (
    Z_SCORE_95,
    ClassificationReport,
    describe_non_labels,
    macro_f1_by_row,
    score_interval,
)
from qlora_dist.eval.metrics import (
    EvalPrompt,
    Metric,
    MetricFunction,
    ends_in_reasoning,
    load_metrics,
    strip_reasoning_blocks,
    validate_metrics,
)
from qlora_dist.eval.prompts import read_eval_prompts
from qlora_dist.eval.user_code import FunctionLoader, UserFunctionError
from qlora_dist.runtime.logs import escape_control_chars

logger = logging.getLogger(__name__)

# Below this, neither of the intervals covers what it says.
MIN_ROWS_FOR_INTERVAL = 10

PREDICTIONS_FILE = "predictions.jsonl"

_ROWS_SHOWN = 10
_MAX_CONFUSION_CLASSES = 15
_CHARACTERS_SHOWN = 1500


@dataclass(frozen=True)
class ScoredCompletions:
    """One model's completions of the evaluation set, with their scores."""

    answers: list[str]
    cut_off: int
    """How many of them reached the limit before a stop token."""
    scores: dict[str, list[float]]
    """Each metric's value for each row. Those of macro_f1 mean something only together."""
    cut_off_rows: list[int] = field(default_factory=list)
    """The rows that did. Earlier releases stored only the count."""
    schema: str | None = None
    """The JSON schema that they were held to, as text."""
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    """In a run with rewards, what those get of each completion."""
    probabilities: list[list[float]] = field(default_factory=list)
    """With --choices, that of each of each row's."""

    @property
    def means(self) -> dict[str, float]:
        return {name: math.fsum(rows) / len(rows) for name, rows in self.scores.items()}


@dataclass(frozen=True)
class EvalSet:
    """The held-out prompts, and the metrics that score their completions."""

    questions: list[EvalPrompt]
    metrics: list[Metric]
    max_new_tokens: int
    json_schema: Mapping[str, object] | None = None
    limit_flag: str = "--max_new_tokens"
    labels: Collection[str] = ()
    """The answers that were trained on, if those are a set of labels."""
    commonest: str | None = None

    @classmethod
    def from_dataset(
        cls,
        settings: EvaluationSettings,
        data: PreparedData,
        store: TokenizedDataset,
        tokenizer: PreTrainedTokenizerBase,
        functions: Mapping[str, MetricFunction],
        rules: int = DATA_RULES_VERSION,
        context_length: int | None = None,
    ) -> "EvalSet":
        """Read the prompts of `store`, and refuse metrics that can't work on them."""
        metrics = load_metrics(settings.metrics, FunctionLoader(functions), rules)
        questions = read_eval_prompts(data, store, tokenizer, context_length)
        validate_metrics(metrics, questions)
        labels = [it.strip() for it in data.label_counts]
        commonest = next(iter(labels), None)
        if data.choices:
            logger.info(
                f"Scoring {', '.join(settings.metrics)} on {len(questions):,} rows, by their likeliest choice."
            )
            return cls(questions, metrics, 0, commonest=commonest)
        limit = settings.max_new_tokens or 8 + math.ceil(1.25 * max(it.expected_tokens for it in questions))
        # The stop token may be cut, and the text still be whole.
        if longer := sum(it.expected_tokens - 1 > limit for it in questions):
            logger.warning(
                f"{longer:,} expected answers are longer than --max_new_tokens, which is {limit:,}."
            )
        logger.info(
            f"Scoring {', '.join(settings.metrics)} on {len(questions):,} rows,"
            f" by greedy completions of at most {limit:,} tokens."
        )
        return cls(
            questions,
            metrics,
            limit,
            read_json_schema(settings.json_schema),
            labels=labels,
            commonest=commonest,
        )

    @property
    def schema_text(self) -> str | None:
        return None if self.json_schema is None else json_text(self.json_schema)

    @property
    def choice_prompts(self) -> list[ChoicePrompt]:
        """Empty if the answers are generated."""
        return [it.choices for it in self.questions if it.choices]

    @property
    def label_metrics(self) -> list[str]:
        """Those of our own metrics that score a classification."""
        return [it.name for it in self.metrics if it.name in LABEL_METRICS and not it.function]

    @property
    def max_sequence_length(self) -> int:
        """The most tokens in a prompt and its completion."""
        return max(len(it.prompt) for it in self.questions) + self.max_new_tokens

    def score_completions(
        self, answers: list[str], cut_off_rows: Sequence[int], ranks: Ranks
    ) -> ScoredCompletions:
        """Score a completion of each prompt by every metric.

        All ranks call this. Rank 0 scores, since a user's function may be costly, or not repeat itself.
        """
        scores: dict[str, list[float]] = {metric.name: [] for metric in self.metrics}
        fault = None
        cut_off = set(cut_off_rows)
        answers = [it.without_closing(text) for text, it in zip(answers, self.questions, strict=True)]
        try:
            for metric in self.metrics if ranks.rank == 0 else ():
                if metric.name == "macro_f1" and not metric.function:
                    scores[metric.name] = macro_f1_by_row(*self.expected_and_given_labels(answers))
                    continue
                for row, (answer, question) in enumerate(zip(answers, self.questions, strict=True)):
                    ranks.watchdog.tick()
                    scores[metric.name].append(metric.score(answer, question, is_cut_off=row in cut_off))
        except UserFunctionError as error:
            fault = error
        scores, error_args = ranks.broadcast((scores, fault and fault.args))
        if error_args:
            raise fault or UserFunctionError(*error_args)
        return ScoredCompletions(answers, len(cut_off), scores, sorted(cut_off), self.schema_text)

    def score_choices(self, probabilities: Sequence[np.ndarray], ranks: Ranks) -> ScoredCompletions:
        """Answer each prompt with its likeliest choice, and score that. A model that has diverged gives none."""
        pairs = zip(self.choice_prompts, probabilities, strict=True)
        answers = [prompt.names[int(own.argmax())] if np.isfinite(own).all() else "" for prompt, own in pairs]
        # Each checkpoint has them, so the digits that float32 doesn't know are left out.
        short = [[float(f"{it:.6g}") for it in np.nan_to_num(own).tolist()] for own in probabilities]
        return replace(self.score_completions(answers, [], ranks), probabilities=short)

    def expected_and_given_labels(self, answers: Sequence[str]) -> tuple[list[str], list[str | None]]:
        """Each row's label, and the one that its answer is, if it is any."""
        expected = [strip_reasoning_blocks(it.expected) for it in self.questions]
        given = [
            "" if ends_in_reasoning(answer, it.expected) else strip_reasoning_blocks(answer)
            for answer, it in zip(answers, self.questions, strict=True)
        ]
        known = {*expected, *(given if self.choice_prompts else self.labels)} - {""}
        return expected, [it if it in known else None for it in given]

    def intervals(self, marks: ScoredCompletions) -> dict[str, list[float]]:
        """The 95% intervals of accuracy and macro-F1."""
        return {it: list(score_interval(marks.scores[it])) for it in self.label_metrics if it in marks.scores}

    def classification(self, marks: ScoredCompletions) -> ClassificationReport | None:
        if not (self.label_metrics or marks.probabilities):
            return None
        expected, given = self.expected_and_given_labels(marks.answers)
        return ClassificationReport.of(expected, given, list(map(max, marks.probabilities)), self.commonest)

    def non_labels(self, marks: ScoredCompletions) -> str | None:
        """Says how many generated answers are no label at all, if the expected ones are labels."""
        expected = [strip_reasoning_blocks(it.expected) for it in self.questions]
        are_labels = self.label_metrics or 2 * sum(it in self.labels for it in expected) > len(expected)
        if self.choice_prompts or not are_labels:
            return None
        return describe_non_labels(
            list(map(strip_reasoning_blocks, marks.answers)), {*self.labels, *expected}
        )

    def predictions_jsonl(self, scored: Mapping[str, ScoredCompletions | None]) -> bytes:
        """A JSON line for each prompt. The keys of `scored` are the endings of their fields' names."""
        lines, of_all_rows = [], {"macro_f1"}.intersection(self.label_metrics)
        for number, question in enumerate(self.questions):
            ours: dict[str, object] = {"expected": question.expected}
            for ending, it in scored.items():
                ours[f"answer{ending}"] = it and it.answers[number]
                ours[f"scores{ending}"] = it and {
                    name: rows[number] for name, rows in it.scores.items() if name not in of_all_rows
                }
                if question.choices:
                    ours[f"probabilities{ending}"] = it and dict(
                        zip(question.choices.names, it.probabilities[number], strict=True)
                    )
            lines.append(json_text(merge_output_columns(question.row, ours)) + "\n")
        return "".join(lines).encode(errors="backslashreplace")


@dataclass(frozen=True)
class PairedScoreComparison:
    """A metric before and after training, with a 95% interval for its change. Each row is compared with itself."""

    name: str
    rows: int
    before: float
    after: float
    rose: int
    fell: int
    interval: tuple[float, float] | None

    @classmethod
    def from_scores(
        cls, name: str, before: Sequence[float], after: Sequence[float]
    ) -> "PairedScoreComparison":
        changes = [late - early for early, late in zip(before, after, strict=True)]
        rose = sum(change > 0 for change in changes)
        fell = sum(change < 0 for change in changes)
        interval = None
        if len(changes) >= MIN_ROWS_FOR_INTERVAL:
            is_right_or_wrong = {*before, *after} <= {0, 1}
            interval = (
                _bonett_price_interval(rose, fell, len(changes))
                if is_right_or_wrong
                else _student_t_interval(changes)
            )
        return cls(
            name, len(changes), statistics.fmean(before), statistics.fmean(after), rose, fell, interval
        )

    @property
    def change_with_interval(self) -> str:
        interval = (
            f", 95% interval {self.interval[0]:+.3f} to {self.interval[1]:+.3f}" if self.interval else ""
        )
        return f"{self.after - self.before:+.3f}{interval}"

    @property
    def _passes_sign_test(self) -> bool:
        """Two-sided at 5%. It is exact, and so holds for fewer rows than an interval needs."""
        changed = self.rose + self.fell
        as_uneven = sum(math.comb(changed, count) for count in range(min(self.rose, self.fell) + 1))
        return 2 * as_uneven / (1 << changed) < 0.05

    @property
    def significance(self) -> str:
        if self.interval and self.interval[0] > 0:
            return "It rose."
        if self.interval and self.interval[1] < 0:
            return "It fell."
        if not self.interval and self._passes_sign_test:
            rows, direction = max((self.rose, "rose"), (self.fell, "fell"))
            return f"It {direction} in {rows} of {self.rows} rows."
        unchanged = "" if self.rose or self.fell else "No row's score changed. "
        return (
            f"{unchanged}The held-out set, of {self.rows:,} rows, is too small to tell a change from chance."
        )

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.before:.3f} before, {self.after:.3f} after ({self.change_with_interval})."
            f" {self.significance}"
        )


def _bonett_price_interval(rose: int, fell: int, rows: int) -> tuple[float, float]:
    """The interval for paired proportions (Bonett and Price, 2012): Wald's, with one more row that rose and fell."""
    up = (rose + 1) / (rows + 2)
    down = (fell + 1) / (rows + 2)
    margin = Z_SCORE_95 * math.sqrt((up + down - (up - down) ** 2) / (rows + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)


def _student_t_interval(changes: Sequence[float]) -> tuple[float, float]:
    freedom = len(changes) - 1
    # Fisher's series for the t quantile. From 9 degrees of freedom on it is within 0.2%.
    z = Z_SCORE_95
    quantile = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    margin = quantile * statistics.stdev(changes) / math.sqrt(len(changes))
    mean = statistics.fmean(changes)
    return mean - margin, mean + margin


@dataclass(frozen=True)
class ChangedRow:
    """A held-out row whose score changed in training, as the report shows it."""

    place: str
    prompt: str
    expected: str
    before: str
    after: str
    scores: tuple[float, float]
    thumbnails: Sequence[str] = ()


@dataclass(frozen=True)
class ConfusionMatrix:
    """Expected against predicted classes, for data whose answers are a few classes."""

    classes: list[str]
    counts: list[list[int]]
    """For each expected class, how often each class was predicted, and last how often anything else was."""

    @classmethod
    def from_completions(cls, expected: Sequence[str], answers: Sequence[str]) -> "ConfusionMatrix | None":
        """Count the predictions, or return None unless the expected answers are a few classes."""
        expected, answers = (
            [strip_reasoning_blocks(text) for text in texts] for texts in (expected, answers)
        )
        classes = sorted(set(expected))
        if not 2 <= len(classes) <= min(_MAX_CONFUSION_CLASSES, len(expected) // 2):
            return None
        pairs = Counter(zip(expected, (it if it in classes else None for it in answers), strict=True))
        counts = [[pairs[wanted, given] for given in (*classes, None)] for wanted in classes]
        return cls([_truncate_middle(name, 80) for name in classes], counts)


@dataclass(frozen=True, kw_only=True)
class ScoreReport:
    """What the report and the console show of a run's metrics."""

    means: dict[str, float]
    """Each metric's mean after training."""
    comparisons: list[PairedScoreComparison]
    notes: list[str]
    ranked_by: str
    better: list[ChangedRow]
    worse: list[ChangedRow]
    changed: tuple[int, int]
    """How many rows got better, and worse. Only those that changed most are listed."""
    confusions: dict[str, ConfusionMatrix]
    intervals: dict[str, list[float]]
    classification: ClassificationReport | None
    teacher: Mapping[str, float] = field(default_factory=dict)
    """In distillation, the teacher's mean by each metric."""

    @classmethod
    def from_completions(
        cls,
        eval_set: EvalSet,
        before: ScoredCompletions | None,
        after: ScoredCompletions,
        notes: list[str],
        settings: EvaluationSettings,
        decode: Callable[[list[int]], str],
        thumbnails: Callable[[list[int]], list[str]] = lambda _: [],
    ) -> "ScoreReport":
        name = (
            settings.best_metric_name
            if settings.best_metric_name in after.scores
            else next(iter(after.scores))
        )
        sign = -1 if name == settings.best_metric_name and not settings.maximizes_metric else 1
        scores = list(zip(before.scores[name], after.scores[name], strict=True)) if before else []
        if before and name == "macro_f1" and name in eval_set.label_metrics:
            early, late = (
                [float(a == b) for a, b in zip(*eval_set.expected_and_given_labels(it.answers), strict=True)]
                for it in (before, after)
            )
            name, scores = "accuracy", list(zip(early, late, strict=True))
        gains = [sign * (late - early) for early, late in scores]

        def changed_row(number: int) -> ChangedRow:
            assert before
            question = eval_set.questions[number]
            texts = (
                decode(question.prompt),
                question.expected,
                before.answers[number],
                after.answers[number],
            )
            prompt, expected, early, late = (_truncate_middle(text, _CHARACTERS_SHOWN) for text in texts)
            return ChangedRow(
                escape_control_chars(question.place),
                prompt,
                expected,
                early,
                late,
                scores[number],
                thumbnails(question.prompt),
            )

        changed = sorted(
            (number for number, gain in enumerate(gains) if gain), key=lambda it: -abs(gains[it])
        )
        better = [number for number in changed if gains[number] > 0]
        worse = [number for number in changed if gains[number] < 0]
        expected = [question.expected for question in eval_set.questions]
        tables = {
            when: it and ConfusionMatrix.from_completions(expected, it.answers)
            for when, it in (("Before", before), ("After", after))
        }
        return cls(
            means=after.means,
            comparisons=compare_before_and_after(before, after),
            notes=notes,
            ranked_by=name,
            better=list(map(changed_row, better[:_ROWS_SHOWN])),
            worse=list(map(changed_row, worse[:_ROWS_SHOWN])),
            changed=(len(better), len(worse)),
            confusions={when: table for when, table in tables.items() if table},
            intervals=eval_set.intervals(after),
            classification=eval_set.classification(after),
        )

    def console_lines(self) -> list[str]:
        """The notes, then a line for each metric."""
        alone = [f"{name}: {mean:.3f} after training." for name, mean in self.means.items()]
        by_metric = zip(self.means, list(map(str, self.comparisons)) or alone, strict=True)
        lines = [
            " ".join(self.notes),
            *(it + describe_teacher_score(name, self.teacher) for name, it in by_metric),
        ]
        if self.intervals and self.classification:
            ranges = (f"{name} {low:.3f} to {high:.3f}" for name, (low, high) in self.intervals.items())
            lines.append(f"95% intervals after training: {', '.join(ranges)}. {self.classification.floor}")
        return lines


def describe_teacher_score(name: str, teacher: Mapping[str, float]) -> str:
    """What follows a metric's line, if a teacher was scored by it."""
    return f" The teacher has {teacher[name]:.3f}." if name in teacher else ""


def compare_before_and_after(
    before: ScoredCompletions | None, after: ScoredCompletions | None
) -> list[PairedScoreComparison]:
    if not (before and after):
        return []
    return [
        PairedScoreComparison.from_scores(name, before.scores[name], rows)
        for name, rows in after.scores.items()
    ]


def _truncate_middle(text: str, max_length: int) -> str:
    return escape_control_chars(
        text if len(text) <= max_length else f"{text[: max_length // 3]} [...] {text[-2 * max_length // 3 :]}"
    )


def merge_output_columns(row: Mapping[str, object], ours: Mapping[str, object]) -> dict[str, object]:
    """Appends our columns to a row's. One of its own with the same name gets `row_` in front."""
    line = {}
    for column, value in row.items():
        name = column
        while name in ours or (name != column and name in row):
            name = f"row_{name}"
        line[name] = value
    return line | dict(ours)
