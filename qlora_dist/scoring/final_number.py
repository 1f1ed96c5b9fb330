"""The final number of an answer: where it stands, and its value.

math-verify's LaTeX parser reads it. math-verify's own search and comparison aren't used, since they pass a model's
text to `eval` and need a signal to end. Here the parser gets only short arithmetic, which is computed at a fixed
precision, so the same answer always gets the same score, and soon.
"""

import decimal
import functools
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any, NamedTuple

_LONGEST = 120
_DEEPEST = 4
_COMPUTED = decimal.Context(prec=150, Emin=-9999, Emax=9999)
_COMPARED = decimal.Context(prec=130)

_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:(?:,\\!|,|\{,\}|\\,|[\u2009\u202f])\d{3})+(?!\d)")
_NUMERAL = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_GROUP = r"(?:\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,40}\}){0,40}\}){0,40}\})"
_SYMBOL = (
    rf"(?:\\[dt]?frac ?(?:{_GROUP}|\d) ?(?:{_GROUP}|\d)|\\sqrt(?:\[\d\])? ?(?:{_GROUP}|\d)|\\pi(?![a-z]))"
)
_POWER = rf"(?:\^(?:{_GROUP}|-?\d+))*"
_TERM = rf"(?:\d+ \d+/\d+|(?:{_NUMERAL} ?)?{_SYMBOL}+|{_NUMERAL}|\(-?[\d./+-]{{1,40}}\)(?=[/^])){_POWER}"
_OPERATOR = r"(?: ?(?:[/*+]|\\times|\\cdot|\\div) ?-?|[-:]| - (?=\d*\\)|(?<=\}) - )"
# A minus after a digit, a letter or a bracket is a subtraction or a hyphen.
_QUANTITY = re.compile(
    rf"(?P<exponent>\^\{{?-?)?(?:(?<![\w)])-(?:\\?[$€£])?)?{_TERM}(?:{_OPERATOR}{_TERM})*(?: ?(?:\\?%|percent))?"
)
_RANGE_TIME_OR_DATE = re.compile(r"\d+(?:[-:]\d+)+|\d+(?:/\d+){2,}")
_ARITHMETIC = re.compile(r"(?:[\d.+\-*/^(){} ]|\\(?:frac|sqrt(?:\[\d\])?|pi|times|cdot|div))+")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_SPELLINGS = str.maketrans(
    {"\u2212": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi", "\u2044": "/"}
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


class Number(NamedTuple):
    value: Decimal | str
    """What has no value, such as `x+1` or `3:45`, is compared as it is spelled."""
    is_percentage: bool = False

    def matches(self, other: "Number") -> bool:
        """50% is both 50 and 0.5."""
        shares = [
            it.value.scaleb(-2, _COMPARED) if it.is_percentage and isinstance(it.value, Decimal) else it.value
            for it in (self, other)
        ]
        return self.value == other.value or shares[0] == shares[1]


def find_final_number(text: str, *, only_marked: bool = False) -> Number | None:
    r"""The first number after GSM8K's `####`, else what the last `\boxed` holds, else the last number."""
    text = _in_latex(text)
    _, mark, rest = text.rpartition("####")
    boxed = _last_box(text)
    # Markdown's headings have the same mark.
    if mark and not _BOX.search(rest) and (found := _quantities(rest)):
        return _read(found[0])
    if boxed is not None:
        return _read(boxed.rpartition("=")[2] if re.fullmatch(r"[^=,<>]+=[^=,<>]+", boxed) else boxed)
    found = [] if only_marked else _quantities(text)
    return _read(found[-1]) if found else None


def _in_latex(text: str) -> str:
    text = _THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub(r"(?<=\d)[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(?:√|(?<!\\)sqrt)(?:\(([\d./]+)\)|([\d.]*\d))", r"\\sqrt{\1\2}", text)
    return re.sub(r"(?<=\d)\*\*(?=-?\d)", "^", re.sub(" +", " ", text.translate(_SPELLINGS)))


def _quantities(text: str) -> list[str]:
    """The 2 of `m^2` is none."""
    return [found[0] for found in _QUANTITY.finditer(text) if not found["exponent"]]


def _last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    content = text[boxes[-1].end() :]
    depth = 1
    for position, letter in enumerate(content):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return content[:position]
    return None


def _read(text: str) -> Number:
    text, percent_signs = re.subn(r"\\?%|percent", "", re.sub(r"\\?[$€£]", "", text))
    text = text.strip()
    if len(text) <= _LONGEST and not _RANGE_TIME_OR_DATE.fullmatch(text):
        try:
            if re.fullmatch(f"-?{_NUMERAL}", text):
                return Number(_COMPARED.plus(Decimal(text)), bool(percent_signs))
            text = _normalized(text)
            if _ARITHMETIC.fullmatch(text) and _depth(text) <= _DEEPEST:
                return Number(_COMPARED.plus(_value_of(text)), bool(percent_signs))
        except (ArithmeticError, ValueError):
            pass
    return Number("".join(text.split()))


def _depth(text: str) -> int:
    """Of brackets and powers. The parser's time grows steeply with it."""
    depth = deepest = 0
    for letter in text:
        depth += (letter in "({") - (letter in ")}")
        deepest = max(deepest, depth)
    return max(deepest, text.count("^"))


def _normalized(text: str) -> str:
    """Without units and spacing, and with one spelling for each command."""
    from latex2sympy2_extended import NormalizationConfig, normalize_latex

    config = NormalizationConfig(basic_latex=True, units=True, malformed_operators=True, boxed="none")
    text = re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", re.sub(r"\^\{?\\circ\}?|°", "", text))
    return re.sub(r"\\text\{([\d.-]+)\}", r"\1", normalize_latex(text, config))


@functools.lru_cache(maxsize=4096)
def _value_of(arithmetic: str) -> Decimal:
    from latex2sympy2_extended import latex2sympy

    try:
        tree = latex2sympy(arithmetic, normalization_config=None)
    except Exception as error:  # It raises a bare one for a fault of syntax.
        raise ValueError(arithmetic) from error
    with decimal.localcontext(_COMPUTED):
        if not (value := _compute(tree)).is_finite():
            raise ValueError(arithmetic)
        return value


def _compute(node: Any) -> Decimal:
    """sympy itself would compute 9^{9^9} exactly, for hours."""
    if node.is_Rational:
        return Decimal(node.p) / Decimal(node.q)
    if node.is_Float or node.is_NumberSymbol:
        return Decimal(str(node if node.is_Float else node.evalf(_COMPUTED.prec)))
    parts = list(map(_compute, node.args))
    if node.is_Add:
        return sum(parts, Decimal(0))
    if node.is_Mul:
        return math.prod(parts, start=Decimal(1))
    if node.is_Pow:
        return parts[0] ** parts[1]
    raise ValueError(node.func)
