"""The scores that --eval_metric knows by name. Each takes an answer and the expected one, and gives 0 to 1."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus after a digit, a letter or a bracket is a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_NO_JSON = object()


def final_text(answer: str) -> str:
    """Without a model's reasoning, and the space around it."""
    return answer.rpartition("</think>")[2].rpartition("<|channel|>final<|message|>")[2].strip()


def exact_match(answer: str, expected: str) -> float:
    return float(answer == expected)


def final_number(answer: str, expected: str) -> float:
    number = _final_number(expected)
    return float(number is not None and _final_number(answer) == number)


def json_match(answer: str, expected: str) -> float:
    value = _json_value(expected)
    return float(value is not _NO_JSON and _json_value(answer) == value)


def chrf(answer: str, expected: str) -> float:
    return _chrf_scorer().sentence_score(answer, [expected]).score / 100


BUILT_IN: dict[str, Callable[[str, str], float]] = {
    function.__name__: function for function in (exact_match, final_number, json_match, chrf)
}


def _final_number(text: str) -> Decimal | None:
    """The first one after GSM8K's mark, or else the last one."""
    _, mark, rest = text.rpartition("####")
    marked = list(_NUMBER.finditer(rest))[:1] if mark else []
    found = marked or list(_NUMBER.finditer(text))[-1:]
    return Decimal("-" * bool(found[0]["minus"]) + found[0]["digits"].replace(",", "")) if found else None


def _json_value(text: str) -> object:
    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # In a tuple, 1 equals 1.0 and differs from true.

    if (calls := _TOOL_CALL.findall(text)) and text.endswith("</tool_call>"):
        text = f"[{','.join(calls)}]"
    fenced = _CODE_FENCE.fullmatch(text)
    with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
        return json.loads(fenced[1] if fenced else text, parse_int=number, parse_float=number)
    return _NO_JSON


@functools.cache
def _chrf_scorer() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
