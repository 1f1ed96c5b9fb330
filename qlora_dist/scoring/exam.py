"""The held-out questions with their scores' functions, and what a model made of them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.data import DATA_RULES
from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.questions import Question, read_questions, with_own_columns
from qlora_dist.data.rows.values import json_text
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.scoring.metrics import Metric, ScoreFailed, UserFunction, load_metrics, try_metrics

logger = logging.getLogger(__name__)

PREDICTIONS_FILE = "predictions.jsonl"


@dataclass(frozen=True)
class Marks:
    """One model's answers to the questions."""

    answers: list[str]
    cut_off: int
    """How many of them reached the limit before a stop token."""
    scores: dict[str, list[float]]
    cut_off_rows: list[int] = field(default_factory=list)
    """Which did. Earlier releases stored only the count."""

    @property
    def means(self) -> dict[str, float]:
        return {name: math.fsum(rows) / len(rows) for name, rows in self.scores.items()}


@dataclass(frozen=True)
class Exam:
    questions: list[Question]
    metrics: list[Metric]
    max_new_tokens: int

    @classmethod
    def of(
        cls,
        settings: EvaluationSettings,
        data: PreparedData,
        store: TokenStore,
        tokenizer: PreTrainedTokenizerBase,
        functions: Mapping[str, UserFunction],
        rules: int = DATA_RULES,
    ) -> "Exam":
        """Read the rows of `store`, and refuse scores that can't work on them."""
        metrics = load_metrics(settings.metrics, functions, rules)
        questions = read_questions(data, store, tokenizer)
        try_metrics(metrics, questions)
        most = settings.max_new_tokens or 8 + math.ceil(1.25 * max(it.expected_tokens for it in questions))
        # The stop token may be cut, and the text still be whole.
        if longer := sum(it.expected_tokens - 1 > most for it in questions):
            logger.warning(
                f"{longer:,} expected answers are longer than --max_new_tokens, which is {most:,}."
            )
        logger.info(
            f"Scoring {', '.join(settings.metrics)} on {len(questions):,} rows,"
            f" by greedy answers of at most {most:,} tokens."
        )
        return cls(questions, metrics, most)

    @property
    def longest(self) -> int:
        """Tokens in a prompt and its answer."""
        return max(len(it.prompt) for it in self.questions) + self.max_new_tokens

    def mark(self, answers: list[str], cut_off_rows: Sequence[int], ranks: Ranks) -> Marks:
        """All ranks call this. Rank 0 scores, since a user's function may be costly, or not repeat itself."""
        scores: dict[str, list[float]] = {metric.name: [] for metric in self.metrics}
        fault = None
        cut_off = set(cut_off_rows)
        pairs = zip(answers, self.questions, strict=True)
        answers = [
            text.rstrip().removesuffix(it.closing).rstrip() if it.closing else text for text, it in pairs
        ]
        try:
            for metric in self.metrics if ranks.rank == 0 else ():
                for row, (answer, question) in enumerate(zip(answers, self.questions, strict=True)):
                    ranks.watchdog.tick()
                    scores[metric.name].append(metric.score(answer, question, is_cut_off=row in cut_off))
        except ScoreFailed as error:
            fault = error
        scores, told = ranks.broadcast((scores, fault and fault.args))
        if told:
            raise fault or ScoreFailed(*told)
        return Marks(answers, len(cut_off), scores, sorted(cut_off))

    def predictions(self, marks: Mapping[str, Marks | None]) -> bytes:
        """A JSON line for each question. `marks` are by the ending of their fields' names."""
        lines = []
        for number, question in enumerate(self.questions):
            ours: dict[str, object] = {"expected": question.expected}
            for ending, it in marks.items():
                ours[f"answer{ending}"] = it and it.answers[number]
                ours[f"scores{ending}"] = it and {name: rows[number] for name, rows in it.scores.items()}
            lines.append(json_text(with_own_columns(question.row, ours)) + "\n")
        return "".join(lines).encode(errors="backslashreplace")
