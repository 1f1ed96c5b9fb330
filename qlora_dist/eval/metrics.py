"""The metrics that --eval_metric names: each scores one completion against the expected answer.

`final_number` uses math-verify's LaTeX parser, but not its search and comparison, which pass a model's text to
`eval` and need a signal to end. Here the parser gets only short arithmetic, which is computed at a fixed precision,
so the same completion always gets the same score, and soon.
"""

import contextlib
import copy
import decimal
import functools
import json
import logging
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.config.functions import FunctionSpec
from qlora_dist.data.render.choices import ChoicePrompt
from qlora_dist.errors import InputError
from qlora_dist.eval.user_code import FunctionLoader, UserFunctionError, describe_exception

logger = logging.getLogger(__name__)

# What opens and what closes reasoning, in each family's form.
_REASONING_DELIMITERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|end|>"),
)
_FINAL_CHANNEL = "<|channel|>final<|message|>"

_MAX_EXPRESSION_LENGTH = 120
_MAX_EXPRESSION_DEPTH = 4
_COMPUTE_PRECISION = decimal.Context(prec=150, Emin=-9999, Emax=9999)
_COMPARE_PRECISION = decimal.Context(prec=130)

_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:(?:,\\!|,|\{,\}|\\,|[\u2009\u202f])\d{3})+(?!\d)")
_NUMERAL = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_BRACES = r"(?:\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,40}\}){0,40}\}){0,40}\})"
_LATEX = (
    rf"(?:\\[dt]?frac ?(?:{_BRACES}|\d) ?(?:{_BRACES}|\d)|\\sqrt(?:\[\d\])? ?(?:{_BRACES}|\d)|\\pi(?![a-z]))"
)
_POWER = rf"(?:\^(?:{_BRACES}|-?\d+))*"
_TERM = rf"(?:\d+ \d+/\d+|(?:{_NUMERAL} ?)?{_LATEX}+|{_NUMERAL}|\(-?[\d./+-]{{1,40}}\)(?=[/^])){_POWER}"
_OPERATOR = r"(?: ?(?:[/*+]|\\times|\\cdot|\\div) ?-?|[-:]| - (?=\d*\\)|(?<=\}) - )"
# A minus after a digit, a letter or a bracket is a subtraction or a hyphen.
_QUANTITY = re.compile(
    rf"(?P<exponent>\^\{{?-?)?(?:(?<![\w)])-(?:\\?[$€£])?)?{_TERM}(?:{_OPERATOR}{_TERM})*(?: ?(?:\\?%|percent))?"
)
_RANGE_TIME_OR_DATE = re.compile(r"\d+(?:[-:]\d+)+|\d+(?:/\d+){2,}")
_ARITHMETIC = re.compile(r"(?:[\d.+\-*/^(){} ]|\\(?:frac|sqrt(?:\[\d\])?|pi|times|cdot|div))+")
# Both are without brackets and spaces.
_FRACTION = re.compile(r"-?(?:\d+/-?\d+|\d*\\frac-?\d+-?\d*)")
_SCIENTIFIC = re.compile(r"[-+]?(?:[\d.]+|(?:[\d.]+(?:\\times|\\cdot|\*))?10\^-?\d+)")
_BOXED_PATTERN = re.compile(r"\\(?:boxed|fbox) ?\{")
_UNICODE_TO_LATEX = str.maketrans(
    {"\u2212": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi", "\u2044": "/"}
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")

_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_NO_JSON = object()

_LEGACY_NUMBER_PATTERN = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)

MetricFunction = Callable[[str, dict[str, object]], object]
_METRIC_SIGNATURE_FIX = (
    "It must take a completion and its row, a dict, and return a finite number or a bool for any completion."
)
_METRIC_CHECK_ROWS = 3


@dataclass(frozen=True)
class EvalPrompt:
    """A row's tokenised prompt, and the answer that a completion is scored against."""

    place: str
    """Its file and line."""
    row: dict[str, object]
    prompt: list[int]
    expected: str
    expected_tokens: int
    closing: str = ""
    """What a format string puts after each completion. It is learned, but is no part of `expected`."""
    choices: ChoicePrompt | None = None

    def without_closing(self, completion: str) -> str:
        return completion.rstrip().removesuffix(self.closing).rstrip() if self.closing else completion


@dataclass(frozen=True)
class Metric:
    """One entry of --eval_metric: a built-in metric, or a user's function."""

    name: str
    function: MetricFunction | None = None
    """None for a built-in score."""
    rules: int = DATA_RULES_VERSION

    def score(self, completion: str, prompt: EvalPrompt, *, is_cut_off: bool = False) -> float:
        is_legacy = self.rules < 3
        has_no_answer = not is_legacy and ends_in_reasoning(completion, prompt.expected)
        if self.function:
            # Not 0, which is the best score where less is better.
            return self._call_user_function("" if has_no_answer else completion, prompt)
        if is_legacy:
            return legacy_metric_score(self.name, completion, prompt.expected)
        if has_no_answer:
            return 0.0
        texts = strip_reasoning_blocks(completion), strip_reasoning_blocks(prompt.expected)
        if self.name == "final_number":
            return final_number(*texts, is_cut_off=is_cut_off)
        return METRIC_FUNCTIONS[self.name](*texts)

    def _call_user_function(self, completion: str, prompt: EvalPrompt) -> float:
        assert self.function
        start = f"For {prompt.place} and the completion {completion[:200]!r}, the score {self.name}"
        try:
            value = self.function(completion, copy.deepcopy(prompt.row))
        except Exception as error:
            raise UserFunctionError(
                f"{start} raised {describe_exception(error)}", _METRIC_SIGNATURE_FIX
            ) from error
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise UserFunctionError(f"{start} returned {value!r:.200}.", _METRIC_SIGNATURE_FIX)
        return float(value)


def load_metrics(
    specs: Mapping[str, str], loader: FunctionLoader, rules: int = DATA_RULES_VERSION
) -> list[Metric]:
    """Load the metrics that `specs` name."""
    found = {name: FunctionSpec.parse(spec) for name, spec in specs.items()}
    return [Metric(name, spec and loader.load(spec, "eval_metric"), rules) for name, spec in found.items()]


def validate_metrics(metrics: Sequence[Metric], prompts: Sequence[EvalPrompt]) -> None:
    """Score the expected answers themselves, to learn of a function that fails or a score that can't be reached."""
    for metric in metrics:
        if metric.function:
            for prompt in prompts[:_METRIC_CHECK_ROWS]:
                metric.score(prompt.expected, prompt)
            continue
        if metric.name not in ("final_number", "json_match"):
            continue
        if not (unfit := [it for it in prompts if not metric.score(it.expected, it)]):
            continue
        cause = (
            f"{metric.name} can't be reached on {len(unfit):,} of {len(prompts):,} rows: their own answers"
            f" {'hold no number' if metric.name == 'final_number' else 'are no JSON'}, as in {unfit[0].place}."
        )
        if len(unfit) == len(prompts):
            raise InputError(cause, "Choose another --eval_metric, such as exact_match or chrf.")
        logger.warning(f"{cause} They score 0.")


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt's template has begun the model's reasoning for it."""
    return prompt.rstrip().endswith(tuple(opening for opening, _ in _REASONING_DELIMITERS))


def strip_reasoning_blocks(completion: str) -> str:
    """Remove a model's reasoning from a completion, and the space around what remains."""
    for opening, closing in _REASONING_DELIMITERS:
        # Many templates end a turn with <|end|>, which closes reasoning only where some was opened.
        if closing != "<|end|>" or opening in completion:
            completion = completion.rpartition(closing)[2]
    return completion.rpartition(_FINAL_CHANNEL)[2].removeprefix("<|start|>assistant").strip()


def ends_in_reasoning(completion: str, expected: str) -> bool:
    """Whether the completion never left its reasoning. The prompt opened a block if `expected` only closes it."""
    for opening, closing in _REASONING_DELIMITERS:
        is_opened = closing in expected and opening not in expected and closing != "<|end|>"
        is_mere_text = expected.rfind(opening) > expected.rfind(closing)
        text = opening * is_opened + completion
        if text.rfind(opening) > text.rfind(closing) and not is_mere_text:
            return True
    return False


def exact_match(completion: str, expected: str) -> float:
    return float(completion == expected)


def final_number(completion: str, expected: str, *, is_cut_off: bool = False) -> float:
    """Whether the final numbers match. In a completion that was cut off, only a marked number is final."""
    wanted = find_final_number(expected)
    given = find_final_number(completion, only_marked=is_cut_off)
    if not (wanted and given) or (given.is_expression and not wanted.is_expression):
        return 0.0  # Else a model would learn to repeat the question, and leave the sum to us.
    return float(wanted.matches(given))


def json_match(completion: str, expected: str) -> float:
    value = _parse_json_completion(expected)
    return float(value is not _NO_JSON and _parse_json_completion(completion) == value)


def chrf(completion: str, expected: str) -> float:
    return _chrf_scorer().sentence_score(completion, [expected]).score / 100


METRIC_FUNCTIONS: dict[str, Callable[[str, str], float]] = {
    function.__name__: function for function in (exact_match, final_number, json_match, chrf)
} | {"accuracy": exact_match}


def _parse_json_completion(text: str) -> object:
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


class ParsedNumber(NamedTuple):
    """The final number of a completion or an answer."""

    value: Decimal | str
    """What has no value, such as `x+1` or `3:45`, is compared as it is spelled."""
    is_percentage: bool = False
    is_expression: bool = False
    """Whether it leaves arithmetic to do, as `5 + 4` and `10/2` do."""

    def matches(self, other: "ParsedNumber") -> bool:
        """Whether two numbers are equal. 50% is both 50 and 0.5."""
        shares = [
            it.value.scaleb(-2, _COMPARE_PRECISION)
            if it.is_percentage and isinstance(it.value, Decimal)
            else it.value
            for it in (self, other)
        ]
        return self.value == other.value or shares[0] == shares[1]


def find_final_number(text: str, *, only_marked: bool = False) -> ParsedNumber | None:
    r"""The first number after GSM8K's `####`, else what the last `\boxed` holds, else the last number."""
    text = _unicode_math_to_latex(text)
    _, mark, rest = text.rpartition("####")
    boxed = _last_boxed_content(text)
    # Markdown's headings have the same mark.
    if mark and not _BOXED_PATTERN.search(rest) and (found := _find_numeric_expressions(rest)):
        return _parse_math_number(found[0])
    if boxed is not None:
        return _parse_math_number(
            boxed.rpartition("=")[2] if re.fullmatch(r"[^=,<>]+=[^=,<>]+", boxed) else boxed
        )
    found = [] if only_marked else _find_numeric_expressions(text)
    return _parse_math_number(found[-1]) if found else None


def _unicode_math_to_latex(text: str) -> str:
    text = _THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub(r"(?<=\d)[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(?:√|(?<!\\)sqrt)(?:\(([\d./]+)\)|([\d.]*\d))", r"\\sqrt{\1\2}", text)
    return re.sub(r"(?<=\d)\*\*(?=-?\d)", "^", re.sub(" +", " ", text.translate(_UNICODE_TO_LATEX)))


def _find_numeric_expressions(text: str) -> list[str]:
    """Find the numbers and short arithmetic in a text. The 2 of `m^2` is none."""
    return [found[0] for found in _QUANTITY.finditer(text) if not found["exponent"]]


def _last_boxed_content(text: str) -> str | None:
    if not (boxes := list(_BOXED_PATTERN.finditer(text))):
        return None
    content = text[boxes[-1].end() :]
    depth = 1
    for position, letter in enumerate(content):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return content[:position]
    return None


def _parse_math_number(text: str) -> ParsedNumber:
    text, percent_signs = re.subn(r"\\?%|percent", "", re.sub(r"\\?[$€£]", "", text))
    text = text.strip()
    if len(text) <= _MAX_EXPRESSION_LENGTH and not _RANGE_TIME_OR_DATE.fullmatch(text):
        try:
            if re.fullmatch(f"-?{_NUMERAL}", text):
                return ParsedNumber(_COMPARE_PRECISION.plus(Decimal(text)), bool(percent_signs))
            text = _clean_latex(text)
            if _ARITHMETIC.fullmatch(text) and _nesting_depth(text) <= _MAX_EXPRESSION_DEPTH:
                value, bare = _COMPARE_PRECISION.plus(_evaluate_latex(text)), re.sub("[ (){}]", "", text)
                is_fraction = _FRACTION.fullmatch(bare) and value != value.to_integral_value()
                return ParsedNumber(
                    value, bool(percent_signs), not (is_fraction or _SCIENTIFIC.fullmatch(bare))
                )
        except (ArithmeticError, ValueError):
            pass
    return ParsedNumber("".join(text.split()))


def _nesting_depth(text: str) -> int:
    """The depth of brackets and powers. The parser's time grows steeply with it."""
    depth = deepest = 0
    for letter in text:
        depth += (letter in "({") - (letter in ")}")
        deepest = max(deepest, depth)
    return max(deepest, text.count("^"))


def _clean_latex(text: str) -> str:
    """Remove units and spacing, and give each LaTeX command one spelling."""
    from latex2sympy2_extended import NormalizationConfig, normalize_latex

    config = NormalizationConfig(basic_latex=True, units=True, malformed_operators=True, boxed="none")
    text = re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", re.sub(r"\^\{?\\circ\}?|°", "", text))
    return re.sub(r"\\text\{([\d.-]+)\}", r"\1", normalize_latex(text, config))


@functools.lru_cache(maxsize=4096)
def _evaluate_latex(arithmetic: str) -> Decimal:
    from latex2sympy2_extended import latex2sympy

    try:
        tree = latex2sympy(arithmetic, normalization_config=None)
    except Exception as error:  # It raises a bare one for a fault of syntax.
        raise ValueError(arithmetic) from error
    with decimal.localcontext(_COMPUTE_PRECISION):
        if not (value := _evaluate_sympy_tree(tree)).is_finite():
            raise ValueError(arithmetic)
        return value


def _evaluate_sympy_tree(node: Any) -> Decimal:
    """Compute an expression at a fixed precision. sympy itself would compute 9^{9^9} exactly, for hours."""
    if node.is_Rational:
        return Decimal(node.p) / Decimal(node.q)
    if node.is_Float or node.is_NumberSymbol:
        return Decimal(str(node if node.is_Float else node.evalf(_COMPUTE_PRECISION.prec)))
    parts = list(map(_evaluate_sympy_tree, node.args))
    if node.is_Add:
        return sum(parts, Decimal(0))
    if node.is_Mul:
        return math.prod(parts, start=Decimal(1))
    if node.is_Pow:
        return parts[0] ** parts[1]
    raise ValueError(node.func)


def legacy_metric_score(name: str, completion: str, expected: str) -> float:
    """Score as earlier releases did, for the runs that they began: best/ must be chosen on one scale."""
    completion, expected = (
        text.rpartition("</think>")[2].rpartition("<|channel|>final<|message|>")[2].strip()
        for text in (completion, expected)
    )
    if name != "final_number":
        return METRIC_FUNCTIONS[name](completion, expected)
    number = _legacy_final_number(expected)
    return float(number is not None and _legacy_final_number(completion) == number)


def _legacy_final_number(text: str) -> Decimal | None:
    _, mark, rest = text.rpartition("####")
    marked = list(_LEGACY_NUMBER_PATTERN.finditer(rest))[:1] if mark else []
    found = marked or list(_LEGACY_NUMBER_PATTERN.finditer(text))[-1:]
    return Decimal("-" * bool(found[0]["minus"]) + found[0]["digits"].replace(",", "")) if found else None
