"""Completions that fit a JSON schema: llguidance says at each place which tokens may come next."""

import functools
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from qlora_dist.errors import InputError
from qlora_dist.generation.sampling import LogitsProcessor, force_token
from qlora_dist.kernels.attention import to_device

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger(__name__)

# Compact and indented JSON both fit, but no endless run of whitespace. These replace a schema's own
# "x-guidance", by which llguidance could be told to skip what it can't enforce.
_COMPILER_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
_THINK_START, _THINK_END = "<think>", "</think>"
_PROMPT_TAIL_TOKENS = 16
# llguidance reads a schema's numbers as float64.
_LARGEST_EXACT_INTEGER = 2**53 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# Its dates have a 29 February in every year.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"


class JsonSchemaConstraint:
    """A compiled schema. A completion under it can reach a stop token only after JSON that fits."""

    def __init__(
        self,
        schema: Mapping[str, object],
        tokenizer: PreTrainedTokenizerBase,
        stop_token_ids: Collection[int],
        vocab_size: int,
    ) -> None:
        if not isinstance(schema, Mapping):
            raise InputError("The JSON schema is not an object.", 'Give one such as {"type": "object"}.')
        if not stop_token_ids:
            raise InputError(
                "The model has no stop token, so nothing could end its JSON.", "Leave the JSON schema out."
            )
        try:
            plain = json.loads(json.dumps({**schema}, allow_nan=False))
            exact = cast(dict[str, object], _made_exact(plain))
            self._schema = json.dumps(exact | {"x-guidance": _COMPILER_OPTIONS})
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The JSON schema is not JSON: {error}.", "Correct it.") from None
        # Text that the schema forces would be tokenised to the special token that it spells.
        text = json.dumps(plain, ensure_ascii=False)
        self._forces_tokens = not any(it in text for it in tokenizer.get_added_vocab() if it.strip())
        self._tokenizer = tokenizer
        self._stops = sorted(stop_token_ids)
        self._vocabulary = _convert_tokenizer(tokenizer, tuple(self._stops), vocab_size)
        self._at_once = self._compile("")
        trial = self._at_once.deep_copy()
        trial.try_consume_tokens(self._vocabulary.tokenize_str("\n\n"))
        if not any(trial.compute_bitmask()) or trial.is_error():
            raise _unenforceable("no JSON fits it.")

    def new_logits_processor(self, prompt: Sequence[int] = ()) -> LogitsProcessor:
        """The processor of one request. If `prompt` opens a <think> block, the JSON comes after that closes."""
        tail = self._tokenizer.decode([it for it in prompt[-_PROMPT_TAIL_TOKENS:] if it >= 0])  # no images
        start = self._after_reasoning if tail.rstrip().endswith(_THINK_START) else self._at_once
        return _SchemaProcessor(start, self._stops, self._vocabulary.tokenize_str(" ")[-1])

    @functools.cached_property
    def _after_reasoning(self) -> "LLMatcher":
        end = self._tokenizer.get_added_vocab().get(_THINK_END)
        if end is not None and self._vocabulary.is_special_token(end):
            return self._compile(
                f"THOUGHT <[{end}]>", f'THOUGHT: /(?s:.*)/ & ~(/(?s:.*)/ "{_THINK_END}" /(?s:.*)/)'
            )
        return self._compile("thought", f'thought[lazy]: /(?s:.*)/ "{_THINK_END}"')

    def _compile(self, before: str, rules: str = "") -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        grammar = f"start: {before} /[ \\n]{{1,2}}/? answer\n{rules}\nanswer: %json {self._schema}"
        if not self._forces_tokens:
            grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
        matcher = LLMatcher(
            self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            # Without llguidance's advice on its own options, and its listing of our grammar.
            raise _unenforceable(re.split(r" Enable '|\n *\d+ \| ", problem.split("JSON schema: ", 1)[-1])[0])
        return matcher


def _unenforceable(problem: str) -> InputError:
    return InputError(
        f"The JSON schema is invalid, or can't be enforced exactly: {' '.join(problem.split())[:300]}",
        "Correct that part of the schema, or take it out."
        + " anyOf can often stand for oneOf." * ("oneOf" in problem),
    )


def _made_exact(schema: object) -> object:
    """Narrows a schema wherever llguidance would let invalid JSON through, or refuses it."""
    if isinstance(schema, list):
        return list(map(_made_exact, schema))
    if not isinstance(schema, dict):
        return schema
    exact: dict[str, Any] = {}
    for key, value in schema.items():
        if (
            key in _BOUNDS
            and isinstance(value, int | float)
            and value * _BOUNDS[key] > _LARGEST_EXACT_INTEGER
        ):
            exact[key] = _BOUNDS[key] * _LARGEST_EXACT_INTEGER
        elif key in ("const", "enum", *_BOUNDS):
            exact[key] = json.loads(json.dumps(value), parse_int=_exact_integer)
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            exact[key] = {name: _made_exact(it) for name, it in value.items()}
        elif key not in ("default", "examples"):
            exact[key] = _made_exact(value)
    # A key that comes twice would count as two.
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise _unenforceable(f"minProperties is {least}.")
    if schema.get("format") in ("date", "date-time"):
        exact["allOf"] = [*exact.get("allOf", ()), {"pattern": _REAL_DAY}]
    return exact


def _exact_integer(text: str) -> int:
    if abs(int(text)) > _LARGEST_EXACT_INTEGER:
        raise _unenforceable(f"{text} is beyond 2^53, and would be rounded. A string can hold it.")
    return int(text)


class _SchemaProcessor:
    """Follows one completion through the grammar, and masks the tokens that would leave it."""

    def __init__(self, start: "LLMatcher", stops: list[int], filler: int) -> None:
        self._start = start
        self._stops = stops
        self._filler = filler
        self._consumed = 0

    @functools.cached_property
    def _matcher(self) -> "LLMatcher":
        """Made at the first token, since most of a job's requests wait, or are another rank's."""
        return self._start.deep_copy()

    def __call__(self, logits: Tensor, completion: Sequence[int]) -> Tensor:
        matcher = self._matcher
        if not matcher.is_error():
            matcher.consume_tokens(list(completion[self._consumed :]))
            self._consumed = len(completion)
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if not matcher.is_error():
                allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
                allowed[self._stops] = matcher.is_accepting()
                return torch.where(to_device(allowed, logits.device), logits, -torch.inf)
            logger.warning(
                "The JSON schema can't be followed further in one completion, which will count as cut:"
                f" {matcher.get_error().splitlines()[0][:200]}"
            )
        # A stop token would pass broken JSON as whole, and an exception would end the other requests too.
        return force_token(logits, self._filler)


@functools.lru_cache(maxsize=2)
def _convert_tokenizer(
    tokenizer: PreTrainedTokenizerBase, stops: tuple[int, ...], vocab_size: int
) -> "LLTokenizer":
    import llguidance.hf

    try:
        size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
        return llguidance.hf.from_tokenizer(tokenizer, size, list(stops))
    except ValueError as error:
        raise InputError(
            f"llguidance can't read this model's tokenizer: {error}", "Leave the JSON schema out."
        ) from None
