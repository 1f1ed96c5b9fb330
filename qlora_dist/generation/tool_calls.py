"""Learns how a chat template writes tool calls, by rendering some, and parses a reply's calls in that syntax."""

import ast
import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.template import CLOSE_TAG, ChatTemplate, opens_reasoning, probe_text, probe_tools
from qlora_dist.errors import InputError

Schema = Mapping[str, object]
Arguments = dict[str, object]

_NAME, _OTHER_NAME, _KEY, _OTHER_KEY, _TEXT = map(probe_text, ("name", "other", "key", "yek", "text"))
_NUMBER = 8675309
_CALL_ID = "call00001"
_QUESTION = {"role": "user", "content": "?"}
_KEY_PATTERN = r"([\w.$@-]+)"
# A template's syntax counts as known only if these come back from it as they went in.
_TRIAL_ARGUMENTS: list[Arguments] = [{"text": "a, b", "count": 7, "items": ["c", 1.5, {"d": 2}]}, {}]


class ToolCall(NamedTuple):
    """A call of a tool, as the model wrote it."""

    name: str
    arguments: Arguments


@dataclass(frozen=True)
class _PairSyntax:
    """Arguments as keys and values between fixed words, as in XML or Python."""

    before_string: str
    after_string: str
    before_other: str
    between: str
    end: str
    """What follows the last value, whether or not another call comes."""

    def parse(self, text: str, start: int, schema: Schema) -> tuple[Arguments, int]:
        """Reads the pairs, and returns them with where they end. Raises ValueError."""
        openings = sorted({self.before_string, self.before_other}, key=len, reverse=True)
        key_pattern = re.compile(f"{_KEY_PATTERN}({'|'.join(map(re.escape, openings))})")
        arguments: Arguments = {}
        while key := key_pattern.match(text, start):
            is_string = key[2] == self.before_string
            after = re.escape(self.after_string * is_string)
            ends = re.compile(
                f"{after}(?=({re.escape(self.between)}){key_pattern.pattern}|{re.escape(self.end)})"
            )
            for end in ends.finditer(text, key.end()):  # A list's own comma may look like its end.
                with contextlib.suppress(ValueError):
                    arguments[key[1]] = self._read_value(
                        text[key.end() : end.start()], is_string, schema, key[1]
                    )
                    break
            else:
                break
            if end[1] is None:
                return arguments, end.end() + len(self.end)
            start = end.end() + len(self.between)
        raise ValueError("no arguments")

    def _read_value(self, text: str, is_string: bool, schema: Schema, key: str) -> object:
        quote = self.after_string
        if self.before_string == self.before_other:  # Only the tool's schema tells 7 from "7".
            types = _declared_types(schema, key)
            with contextlib.suppress(ValueError):
                value = _read_literal(text)
                if "string" not in types or (value is None and "null" in types):
                    return value
            return text
        if is_string and quote in ("'", '"'):
            with contextlib.suppress(ValueError):
                return _read_literal(quote + text.replace("\n", r"\n") + quote)
            if text.endswith("\\"):
                raise ValueError("the quote is escaped")
        if is_string:
            return text
        if len(quote) > 1:  # Gemma's has a token for the quote, and bare keys.
            text = "".join(
                json.dumps(piece) if place % 2 else re.sub(f"{_KEY_PATTERN}:", r'"\1":', piece)
                for place, piece in enumerate(text.split(quote))
            )
        return _read_literal(text)


@dataclass(frozen=True)
class ToolCallSyntax:
    """The words that a template puts around a call's name and arguments."""

    lead: str
    """From the generation prompt to the first call's name, with any empty reasoning block."""
    opening: str
    """From the answer's text to the first call's name."""
    before_arguments: str
    pairs: _PairSyntax | None
    """None if the arguments are a JSON object."""
    no_arguments: str
    """From the name to the end, in a call without arguments."""
    next_call: str | None
    """From one call's arguments to the next one's name. None if a reply has only one call."""
    closing: str

    def forced_start(self, name: str) -> str:
        """What a reply begins with if it calls this tool: up to the arguments, as far as every call has that."""
        after = _shared_start(self.before_arguments, self.no_arguments)
        return (self.lead + _NAME + after).replace(_NAME, name).rstrip(" ")


class ToolCallParser:
    """Parses calls of the tools of one request, each given by its name and its parameters' schema."""

    def __init__(
        self, syntax: ToolCallSyntax, tools: Mapping[str, Schema], *, only_one: bool = False
    ) -> None:
        self.trigger = syntax.opening.split()[0]
        """What every first call begins with."""
        self._syntax = syntax
        self._tools = tools
        self._only_one = only_one
        self._names = f"({'|'.join(map(re.escape, sorted(tools, key=len, reverse=True)))})"

    def parse(self, text: str, is_cut: bool = False) -> tuple[str, list[ToolCall]]:
        """Returns the text that is no whole call of a known tool, and the calls."""
        syntax = self._syntax
        calls: list[ToolCall] = []
        rest, position = "", 0
        while found := re.compile(_loosely(syntax.opening) + self._names).search(text, position):
            own, end = self._read_calls(text, found, is_cut)
            rest += text[position : found.start() if own else end]
            calls, position = calls + own, end
        rest += text[position:]
        return rest.rstrip() if calls else rest, calls[:1] if self._only_one else calls

    def _read_calls(self, text: str, name: re.Match[str], is_cut: bool) -> tuple[list[ToolCall], int]:
        """Reads the calls that follow each other from this name on, and returns where they end."""
        syntax = self._syntax
        calls: list[ToolCall] = []
        position = name.end()
        with contextlib.suppress(ValueError, RecursionError):
            while True:
                arguments, end = self._read_arguments(text, name)
                following = syntax.next_call is not None and (
                    re.compile(_loosely(syntax.next_call) + self._names).match(text, end)
                )
                # A forced call stops right after its JSON, and any call may stop inside its closing.
                closing = re.compile(_loosely(syntax.closing)).match(text, end)
                is_at_end = "".join(syntax.closing.split()).startswith("".join(text[end:].split()))
                if not (following or closing or (is_at_end and not is_cut)):
                    break
                calls.append(ToolCall(name[1], arguments))
                position = closing.end() if closing else end if following else len(text)
                if not following:
                    break
                name = following
        return calls, position

    def _read_arguments(self, text: str, name: re.Match[str]) -> tuple[Arguments, int]:
        syntax = self._syntax

        def after_name(words: str) -> re.Match[str] | None:
            return re.compile(_loosely(words.replace(_NAME, name[1]))).match(text, name.end())

        start = after_name(syntax.before_arguments)
        if syntax.pairs is None:
            if not (start and text.startswith("{", start.end())):
                raise ValueError("no JSON object")
            arguments, end = json.JSONDecoder(strict=False).raw_decode(text, start.end())
            json.dumps(arguments, allow_nan=False)
            return arguments, end
        with contextlib.suppress(ValueError):
            if start:
                return syntax.pairs.parse(text, start.end(), self._tools[name[1]])
        if not (empty := after_name(syntax.no_arguments.removesuffix(syntax.closing))):
            raise ValueError("no arguments")
        return {}, empty.end()


@functools.lru_cache(8)
def probe_tool_call_syntax(template: ChatTemplate, endings: tuple[str, ...]) -> ToolCallSyntax:
    """Learns a template's syntax of calls, and checks it. `endings` are the tokens that end a completion."""
    with contextlib.suppress(BadRow, ValueError, IndexError):
        probe = _TemplateProbe(template, endings)
        syntax = probe.learn_syntax()
        parser = ToolCallParser(syntax, {_NAME: {"properties": {"text": {"type": "string"}}}})
        trials = [[ToolCall(_NAME, it)] for it in _TRIAL_ARGUMENTS]
        if all(parser.parse(probe.render_calls(*it)) == ("", it) for it in trials):
            return syntax
    raise InputError(
        "The model's chat template writes tool calls in a form that can't be parsed back, or doesn't write them.",
        "Leave the tools out, or train with another --chat_template.",
    )


class _TemplateProbe:
    """Renders calls made of probe text, and finds the words between their parts."""

    def __init__(self, template: ChatTemplate, endings: tuple[str, ...]) -> None:
        self._template = template
        self._endings = endings
        answer = template.render([_QUESTION, {"role": "assistant", "content": _TEXT}], probe_tools())
        self._whole = self._render_conversation(ToolCall(_NAME, {}))
        start = len(_shared_start(answer, self._whole))
        before, closed, _ = self._whole[start:].rpartition(CLOSE_TAG)
        self._start = start + len(before + closed)

    def render_calls(self, *calls: ToolCall) -> str:
        """The calls as a model would write them after its reasoning, without its stop token."""
        text = self._render_conversation(*calls)[self._start :]
        return min((text.partition(it)[0] for it in self._endings), key=len, default=text).rstrip()

    def learn_syntax(self) -> ToolCallSyntax:
        """Raises ValueError if the template's calls have another outline than those that are known."""
        strings, numbers = (ToolCall(_NAME, dict.fromkeys((_KEY, _OTHER_KEY), it)) for it in (_TEXT, _NUMBER))
        opening, rest = self.render_calls(strings).split(_NAME, 1)
        _, no_arguments = self.render_calls(ToolCall(_NAME, {})).split(_NAME, 1)
        closing = self.render_calls(numbers).rpartition(str(_NUMBER))[2]
        next_call = None
        with contextlib.suppress(BadRow, ValueError):
            both = self.render_calls(numbers, ToolCall(_OTHER_NAME, numbers.arguments)).split(_OTHER_NAME, 1)
            next_call, closing = (it.rpartition(str(_NUMBER))[2] for it in both)
        if as_json := re.search(r"\s*".join(map(re.escape, json.dumps(strings.arguments).split())), rest):
            before_arguments = no_arguments = rest[: as_json.start()]
            pairs, end = None, "}"
        else:
            parts = re.compile(f"{_KEY}|{_OTHER_KEY}|{_TEXT}|{_NUMBER}")
            before_arguments, before_string, after_string, _, _ = parts.split(rest)
            _, before_other, between, _, _ = parts.split(self.render_calls(numbers))
            end = closing if next_call is None else _shared_start(closing, next_call)
            pairs = _PairSyntax(before_string, after_string.removesuffix(between), before_other, between, end)
        return ToolCallSyntax(
            self._lead(opening),
            opening,
            before_arguments,
            pairs,
            no_arguments,
            next_call and next_call.removeprefix(end),
            closing.removeprefix(end),
        )

    def _lead(self, opening: str) -> str:
        prompt = self._template.render([_QUESTION], probe_tools(), as_prompt=True)
        if self._whole.startswith(prompt):
            return self._whole.removeprefix(prompt).partition(_NAME)[0]
        return f"{CLOSE_TAG}\n\n{opening}" if opens_reasoning(prompt) else opening

    def _render_conversation(self, *calls: ToolCall) -> str:
        listed = [
            {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
        answer = {"role": "assistant", "content": "", "tool_calls": listed}
        return self._template.render([_QUESTION, answer], probe_tools())


def _shared_start(one: str, other: str) -> str:
    """What two texts begin with, short of a tag that they spell differently."""
    return re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([one, other]))  # noqa: RUF071


def _loosely(words: str) -> str:
    """A pattern for a template's words, with any whitespace between them and any id of a call."""
    return r"\s*".join(["", *map(re.escape, words.split()), ""]).replace(_CALL_ID, r"[\w.:-]+")


def _read_literal(text: str) -> object:
    """Reads a value in JSON's or Python's spelling. Raises ValueError."""
    with contextlib.suppress(ValueError):
        json.dumps(value := json.loads(text), allow_nan=False)
        return value
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _JsonConstants().visit(ast.parse(text.strip(), mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree), allow_nan=False))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(error) from None


class _JsonConstants(ast.NodeTransformer):
    """Some templates write true, false and null amid Python's quotes."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _declared_types(schema: Schema, key: str) -> list[object]:
    properties = schema.get("properties")
    own = properties.get(key) if isinstance(properties, dict) else None
    choices = own.get("anyOf") if isinstance(own, dict) else None
    types = [
        it.get("type") for it in (choices if isinstance(choices, list) else [own]) if isinstance(it, dict)
    ]
    return [name for it in types for name in (it if isinstance(it, list) else [it])]
