"""The evaluation set, its scores, and their comparison before and after training."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.config.settings import EvaluationSettings, read_json_schema
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.file_plan import FilePlan, image_base_folder
from qlora_dist.data.images import ImageIndex
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.images import without_embedded_files
from qlora_dist.data.parse.values import BadRow, json_text
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.read.files import row_location
from qlora_dist.data.render.examples import RowTokenizer
from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.data.render.tokens import RenderedText, read_pretokenized_row
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import (
    EvalPrompt,
    Metric,
    MetricFunction,
    load_metrics,
    strip_reasoning_blocks,
    validate_metrics,
)
from qlora_dist.eval.user_code import FunctionLoader, UserFunctionError
from qlora_dist.runtime.logs import escape_control_chars

logger = logging.getLogger(__name__)

_Z_SCORE_95 = statistics.NormalDist().inv_cdf(0.975)
# Below this, neither of the intervals covers what it says.
_MIN_ROWS_FOR_INTERVAL = 10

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
    cut_off_rows: list[int] = field(default_factory=list)
    """The rows that did. Earlier releases stored only the count."""
    schema: str | None = None
    """The JSON schema that they were held to, as text."""
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    """In a run with rewards, what those get of each completion."""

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

    @classmethod
    def from_dataset(
        cls,
        settings: EvaluationSettings,
        data: PreparedData,
        store: TokenizedDataset,
        tokenizer: PreTrainedTokenizerBase,
        functions: Mapping[str, MetricFunction],
        rules: int = DATA_RULES_VERSION,
    ) -> "EvalSet":
        """Read the prompts of `store`, and refuse metrics that can't work on them."""
        metrics = load_metrics(settings.metrics, FunctionLoader(functions), rules)
        questions = read_eval_prompts(data, store, tokenizer)
        validate_metrics(metrics, questions)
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
        return cls(questions, metrics, limit, read_json_schema(settings.json_schema))

    @property
    def schema_text(self) -> str | None:
        return None if self.json_schema is None else json_text(self.json_schema)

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
                for row, (answer, question) in enumerate(zip(answers, self.questions, strict=True)):
                    ranks.watchdog.tick()
                    scores[metric.name].append(metric.score(answer, question, is_cut_off=row in cut_off))
        except UserFunctionError as error:
            fault = error
        scores, error_args = ranks.broadcast((scores, fault and fault.args))
        if error_args:
            raise fault or UserFunctionError(*error_args)
        return ScoredCompletions(answers, len(cut_off), scores, sorted(cut_off), self.schema_text)

    def predictions_jsonl(self, scored: Mapping[str, ScoredCompletions | None]) -> bytes:
        """A JSON line for each prompt. The keys of `scored` are the endings of their fields' names."""
        lines = []
        for number, question in enumerate(self.questions):
            ours: dict[str, object] = {"expected": question.expected}
            for ending, it in scored.items():
                ours[f"answer{ending}"] = it and it.answers[number]
                ours[f"scores{ending}"] = it and {name: rows[number] for name, rows in it.scores.items()}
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
        if len(changes) >= _MIN_ROWS_FOR_INTERVAL:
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
    def significance(self) -> str:
        if self.interval and self.interval[0] > 0:
            return "It rose."
        if self.interval and self.interval[1] < 0:
            return "It fell."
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
    margin = _Z_SCORE_95 * math.sqrt((up + down - (up - down) ** 2) / (rows + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)


def _student_t_interval(changes: Sequence[float]) -> tuple[float, float]:
    freedom = len(changes) - 1
    # Fisher's series for the t quantile. From 9 degrees of freedom on it is within 0.2%.
    z = _Z_SCORE_95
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
        )

    def console_lines(self) -> list[str]:
        """The notes, then a line for each metric."""
        alone = [f"{name}: {mean:.3f} after training." for name, mean in self.means.items()]
        return [" ".join(self.notes), *(list(map(str, self.comparisons)) or alone)]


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


def read_eval_prompts(
    data: PreparedData, store: TokenizedDataset, tokenizer: PreTrainedTokenizerBase
) -> list[EvalPrompt]:
    """Returns a prompt for each row of `store`: for a conversation's last answer, or a pair's chosen one."""
    questions = []
    answerless = overlong = 0
    for path, number, row, source in _source_rows(data, store):
        converter, plan = source.converter, source.files[path]
        ignored = converter.formatter.format.hints.ignored
        image_index = converter.new_image_index(plan)
        own = (
            image_index.mark_row_images(
                row, plan.text_columns, ignored, image_base_folder(path, source.settings)
            )
            if image_index
            else row
        )
        values = ColumnUsage(plan.preferences.split_sides(own)[0].row if plan.preferences else own, ignored)
        prompt, answer = _prompt_and_completion_ids(values, converter, plan, image_index)
        if not (prompt and answer):
            answerless += 1
        elif len(prompt) >= (converter.length_limit or np.inf):
            overlong += 1
        else:
            stops = [index for index, it in enumerate(answer) if it in data.prompt_format.stop_token_ids]
            expected = decode_completion(tokenizer, prompt, answer[: min(stops, default=len(answer))])
            closing = converter.formatter.completion_suffix(values, plan.shape, plan.style)
            expected = expected.rstrip().removesuffix(closing).rstrip() if closing else expected
            questions.append(
                EvalPrompt(
                    row_location(path, number),
                    without_embedded_files(row),
                    prompt,
                    expected,
                    len(answer),
                    closing,
                )
            )
    if overlong and not questions:
        raise InputError(
            f"No row can be scored: all {overlong:,} prompts fill the length limit.", "Raise --max_length."
        )
    if not questions:
        raise InputError(
            "--eval_metric scores answers, but no row has a prompt and an answer to it.",
            "Give prompts and answers, or conversations. In plain text, use --response_template; in token ids, labels.",
        )
    if answerless or overlong:
        logger.warning(
            f"Only {len(questions):,} rows are scored: {answerless:,} have no prompt and answer, and"
            f" {overlong:,} have a prompt that fills the length limit."
        )
    return questions


def merge_output_columns(row: Mapping[str, object], ours: Mapping[str, object]) -> dict[str, object]:
    """Appends our columns to a row's. One of its own with the same name gets `row_` in front."""
    line = {}
    for column, value in row.items():
        name = column
        while name in ours or (name != column and name in row):
            name = f"row_{name}"
        line[name] = value
    return line | dict(ours)


def _source_rows(
    data: PreparedData, store: TokenizedDataset
) -> Iterator[tuple[Path, int | str, dict[str, object], SourcePlan]]:
    for number, source in enumerate(data.sources):
        wanted = set(store.origins["row"][(store.origins["source"] == number) & ~store.is_bad].tolist())
        rows = islice(source.source.rows(source.options), max(wanted) + 1) if wanted else ()
        for position, (path, row) in enumerate(rows):
            if position in wanted:
                assert not isinstance(row.values, BadRow)
                yield path, row.number, row.values, source


def _prompt_and_completion_ids(
    values: ColumnUsage, converter: RowTokenizer, plan: FilePlan, image_index: ImageIndex | None
) -> tuple[list[int], list[int]]:
    """Tokenises a row's prompt and its last answer. Both are empty if the row has none."""
    formatter = converter.formatter
    if plan.shape.kind == "token ids":
        ids, mask = read_pretokenized_row(values, converter.vocab_size, None)
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        start, stop = edges[-2:] if len(edges) else (0, 0)
        return ids[:start].tolist(), ids[start:stop].tolist()
    if not (parts := formatter.split_last_answer(values, plan.shape, plan.style)):
        return [], []
    prompt, answer = parts
    # Together, since an answer that is tokenised alone may gain a space.
    whole = RenderedText(
        prompt.text + answer, [(len(prompt.text), len(prompt.text + answer))], [len(prompt.text)]
    )
    tokens = formatter.vocabulary.encode([whole], image_index)
    return formatter.vocabulary.encode([prompt], image_index).ids.tolist(), tokens.ids[tokens.mask].tolist()
