"""The scores that --eval_metric knows by name. Each takes an answer and the expected one, and gives 0 to 1."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from qlora_dist.scoring.final_number import find_final_number

_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_NO_JSON = object()


def exact_match(answer: str, expected: str) -> float:
    return float(answer == expected)


def final_number(answer: str, expected: str, *, is_cut_off: bool = False) -> float:
    """The last number of an answer that was cut off is not its final one, unless it is marked so."""
    wanted = find_final_number(expected)
    given = find_final_number(answer, only_marked=is_cut_off)
    return float(bool(wanted and given and wanted.matches(given)))


def json_match(answer: str, expected: str) -> float:
    value = _json_value(expected)
    return float(value is not _NO_JSON and _json_value(answer) == value)


def chrf(answer: str, expected: str) -> float:
    return _chrf_scorer().sentence_score(answer, [expected]).score / 100


BUILT_IN: dict[str, Callable[[str, str], float]] = {
    function.__name__: function for function in (exact_match, final_number, json_match, chrf)
}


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
