"""The tools that the model may call in a rollout: their schemas, their calls, and their results as tokens."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from qlora_dist.config.settings import Settings
from qlora_dist.data.parse.conversation import Conversation
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.prompt_format import PromptRenderer
from qlora_dist.data.render.prompts import RolloutOptions
from qlora_dist.data.render.template import probe_text
from qlora_dist.data.render.tokens import RenderedText
from qlora_dist.errors import InputError
from qlora_dist.eval.user_code import FunctionLoader, UserFunction
from qlora_dist.generation.tool_calls import ToolCall, ToolCallParser, probe_tool_call_syntax

if TYPE_CHECKING:
    from qlora_dist.rl.calls import UserCall

_ARGUMENT, _RESULT = probe_text("argument"), probe_text("result")
# These noncharacters mark images and escapes in a rendered text.
_NOT_TEXT = dict.fromkeys([*range(0xD800, 0xE000), *range(0xFDD0, 0xFDF0)], "\ufffd")


class ToolResult(NamedTuple):
    """What the model is shown of a call."""

    text: str
    has_failed: bool = False


def load_tools(settings: Settings, loader: FunctionLoader) -> dict[str, UserFunction]:
    return {spec.name: loader.load(spec, "tools") for spec in settings.grpo.tool_specs}


def rollout_options(settings: Settings, loader: FunctionLoader) -> RolloutOptions | None:
    """What the data pipeline must know of a run that samples. None for any other."""
    if not settings.objective.samples:
        return None
    schemas = [_describe_tool(name, it) for name, it in load_tools(settings, loader).items()]
    return RolloutOptions(settings.grpo.max_completion_length, schemas or None, settings.distill.lmbda < 1)


def _describe_tool(name: str, function: UserFunction) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"The tool {name} can't be described to the model: {error}",
            "Give each parameter a type hint, and the function a docstring that has each one under `Args:`.",
        ) from None
    schema["function"]["name"] = name
    return schema


class Toolbox:
    """Reads a turn's calls in the chat template's own syntax, and writes their results in it."""

    def __init__(self, functions: Mapping[str, UserFunction], renderer: PromptRenderer) -> None:
        """Refuses a template that can't do both."""
        self._functions = functions
        self._schemas = [_describe_tool(name, it) for name, it in functions.items()]
        self._vocabulary = renderer.vocabulary
        self._masker = renderer.chat.masker_for_row(has_tools=True)
        self._endings = renderer.text.endings
        syntax = probe_tool_call_syntax(self._masker.template, self._endings)
        parameters = {it["function"]["name"]: it["function"]["parameters"] for it in self._schemas}
        self._parser = ToolCallParser(syntax, parameters, only_one=syntax.next_call is None)
        try:
            after = self._text_after_calls([ToolCall(next(iter(functions)), {})], [ToolResult(_RESULT)])
        except BadRow as bad:
            raise InputError(f"For a tool's result: {bad.cause}", bad.fix) from None
        if _RESULT not in after:
            raise InputError(
                "The chat template doesn't show a tool's result after a stop token, so no turn could end for it.",
                "Give another --chat_template.",
            )

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        """Splits a finished turn into its text and its calls. One inside the reasoning is only a thought."""
        reasoning, closing, answer = text.rpartition("</think>")
        rest, calls = self._parser.parse(answer)
        return reasoning + closing + rest, calls

    def call(self, call: ToolCall, place: str) -> "UserCall[ToolResult]":
        """The model's arguments are passed as data. As in TRL, it is told of an exception, and may try again."""
        from qlora_dist.rl.calls import UserCall

        return UserCall(
            f"For {place} and the arguments {call.arguments!r:.200}, the tool {call.name}",
            functools.partial(self._functions[call.name], **call.arguments),
            lambda value: ToolResult(str(value).translate(_NOT_TEXT)),
            lambda error: ToolResult(str({"error": str(error)}), has_failed=True),
        )

    def encode_results(self, calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> list[int]:
        """The tokens from the stop token of the calls' turn, which is left out, to where the next turn begins."""
        # With that token before it, SentencePiece puts no space at the start.
        text = self._text_after_calls(calls, results)
        return self._vocabulary.encode([RenderedText(text, [], [])]).ids[1:].tolist()

    def _text_after_calls(self, calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> str:
        stand_ins = [ToolCall(call.name, {"key": _ARGUMENT}) for call in calls]
        messages = [
            {"role": "user", "content": "?"},
            call_message("", stand_ins),
            *result_messages(calls, results),
        ]
        text = self._masker.render_prompt(
            Conversation(messages, [False] * len(messages), [], self._schemas)
        ).text
        rest = text.split(_ARGUMENT, len(calls))[-1]
        return rest[min((rest.index(it) for it in self._endings if it in rest), default=len(rest)) :]


def call_message(text: str, calls: Sequence[ToolCall]) -> Message:
    listed = [
        {"id": _call_id(number), "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def result_messages(calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> list[Message]:
    return [
        {"role": "tool", "name": call.name, "tool_call_id": _call_id(number), "content": result.text}
        for number, (call, result) in enumerate(zip(calls, results, strict=True))
    ]


def _call_id(number: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"call{number + 1:05}"
