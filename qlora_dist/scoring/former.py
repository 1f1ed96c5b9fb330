"""The built-in scores of earlier releases, for the runs that they began: best/ must be chosen on one scale."""

import re
from decimal import Decimal

from qlora_dist.scoring.built_in import BUILT_IN

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def former_score(name: str, answer: str, expected: str) -> float:
    answer, expected = (
        text.rpartition("</think>")[2].rpartition("<|channel|>final<|message|>")[2].strip()
        for text in (answer, expected)
    )
    if name != "final_number":
        return BUILT_IN[name](answer, expected)
    number = _last_numeral(expected)
    return float(number is not None and _last_numeral(answer) == number)


def _last_numeral(text: str) -> Decimal | None:
    _, mark, rest = text.rpartition("####")
    marked = list(_NUMBER.finditer(rest))[:1] if mark else []
    found = marked or list(_NUMBER.finditer(text))[-1:]
    return Decimal("-" * bool(found[0]["minus"]) + found[0]["digits"].replace(",", "")) if found else None
