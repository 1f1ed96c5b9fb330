"""From what --eval_metric names to functions that score one answer, tried before any weights load."""

import copy
import logging
import math
import numbers
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qlora_dist.config.data import DATA_RULES
from qlora_dist.config.evaluation import IN_PYTHON
from qlora_dist.data.questions import Question
from qlora_dist.errors import InputError
from qlora_dist.scoring.built_in import BUILT_IN, final_number
from qlora_dist.scoring.former import former_score
from qlora_dist.scoring.reasoning import ends_in_reasoning, final_text

logger = logging.getLogger(__name__)

UserFunction = Callable[[str, dict[str, object]], object]
_SIGNATURE = (
    "It must take an answer and its row, a dict, and return a finite number or a bool for any answer."
)
_ROWS_TRIED = 3


class ScoreFailed(InputError):
    """A user's function gave no number for an answer."""


@dataclass(frozen=True)
class Metric:
    name: str
    function: UserFunction | None = None
    """None for a built-in score."""
    rules: int = DATA_RULES

    def score(self, answer: str, question: Question, *, is_cut_off: bool = False) -> float:
        has_no_answer = self.rules >= 3 and ends_in_reasoning(answer, question.expected)
        if self.function:
            # Not 0, which is the best score where less is better.
            return self._call("" if has_no_answer else answer, question)
        if self.rules < 3:
            return former_score(self.name, answer, question.expected)
        if has_no_answer:
            return 0.0
        texts = final_text(answer), final_text(question.expected)
        if self.name == "final_number":
            return final_number(*texts, is_cut_off=is_cut_off)
        return BUILT_IN[self.name](*texts)

    def _call(self, answer: str, question: Question) -> float:
        assert self.function
        start = f"For {question.place} and the answer {answer[:200]!r}, the score {self.name}"
        try:
            value = self.function(answer, copy.deepcopy(question.row))
        except Exception as error:
            raise ScoreFailed(f"{start} raised {_describe(error)}", _SIGNATURE) from error
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise ScoreFailed(f"{start} returned {value!r:.200}.", _SIGNATURE)
        return float(value)


def load_metrics(
    specs: Mapping[str, str], functions: Mapping[str, UserFunction], rules: int = DATA_RULES
) -> list[Metric]:
    """`specs` are by name, and `functions` are those that a Python call was given."""
    metrics = []
    for name, spec in specs.items():
        file = spec.rpartition(":")[0]
        if file == IN_PYTHON and name not in functions:
            raise InputError(
                f"The score {name} was a function given to a Python call.",
                f"Give it there again, or save it in a file and give --eval_metric FILE.py:{name}.",
            )
        own = functions[name] if file == IN_PYTHON else _function_in(file, name) if file else None
        metrics.append(Metric(name, own, rules))
    return metrics


def try_metrics(metrics: Sequence[Metric], questions: Sequence[Question]) -> None:
    """Score the expected answers themselves, to learn of a function that fails or a score that can't be reached."""
    for metric in metrics:
        if metric.function:
            for question in questions[:_ROWS_TRIED]:
                metric.score(question.expected, question)
            continue
        if metric.name not in ("final_number", "json_match"):
            continue
        if not (unfit := [it for it in questions if not metric.score(it.expected, it)]):
            continue
        cause = (
            f"{metric.name} can't be reached on {len(unfit):,} of {len(questions):,} rows: their own answers"
            f" {'hold no number' if metric.name == 'final_number' else 'are no JSON'}, as in {unfit[0].place}."
        )
        if len(unfit) == len(questions):
            raise InputError(cause, "Choose another --eval_metric, such as exact_match or chrf.")
        logger.warning(f"{cause} They score 0.")


def _function_in(file: str, name: str) -> UserFunction:
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(
            f"--eval_metric names {file}, which is no file.", f"Check the path, from {Path.cwd()}."
        )
    # As when it is run, it may import its neighbours.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} can't be imported: {_describe(error)}", "Correct it.") from error
    if not callable(names.get(name)):
        raise InputError(f"{file} has no function {name}.", "Give its name after the colon.")
    return names[name]


def _describe(error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_theirs = last.filename != __file__ and not isinstance(error, SyntaxError)
    where = f" ({Path(last.filename).name}, line {last.lineno})" if is_theirs else ""
    return f"{type(error).__name__}: {error}{where}."
