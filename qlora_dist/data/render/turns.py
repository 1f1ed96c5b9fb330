"""Finds the assistant's turns in a rendered conversation, with no help from the template.

A turn starts where the prompt for it ends, and runs to its end-of-turn marker. Nothing is found by
searching for an answer's text, which the prompt may hold as well.
"""

from functools import cached_property

from qlora_dist.data.render.chat_template import ChatTemplate, Tools
from qlora_dist.data.render.turn_markers import TurnMarkers
from qlora_dist.data.rows.messages import Message
from qlora_dist.data.rows.values import BadRow

_OPEN, _CLOSE = "\ufdd3", "\ufdd4"  # noncharacters, put around messages to see where they land
# Rendering a prompt for each turn is quadratic. Past this message, a turn is first tried with an earlier cue.
_FRESH_PROMPTS = 16


class Rendering:
    """One conversation's text, and where its turns are."""

    def __init__(
        self,
        template: ChatTemplate,
        markers: TurnMarkers,
        messages: list[Message],
        tools: Tools,
        eos: str,
        *,
        as_prompt: bool = False,
    ) -> None:
        self._template, self._markers, self._messages, self._tools = template, markers, messages, tools
        self._as_prompt = as_prompt
        self._cues: dict[str, str] = {}  # by the role of the message before the turn
        self._as_rendered = self.text = template.render(messages, tools, as_prompt=as_prompt)
        ending = markers.call if "tool_calls" in messages[-1] else markers.text
        self._last_marker = ending.last or ending.earlier or eos
        if as_prompt:
            self.text += markers.missing_header
        elif messages[-1]["role"] == "assistant" and not ending.last:
            self.text = self.text.rstrip() + self._last_marker  # or the model would never learn to stop

    def span(self, index: int) -> tuple[int, int]:
        start = self._start(index)
        if index + 1 == len(self._messages):
            marker, limit = self._last_marker, len(self.text)
        else:
            marker = (
                self._markers.call if "tool_calls" in self._messages[index] else self._markers.text
            ).earlier
            is_answer = self._messages[index + 1]["role"] == "assistant"
            limit = self._start(index + 1) if is_answer else self._bounds[index + 1][0]
        end = self.text.rfind(marker, start, limit) if marker else -1
        if end < 0:
            raise unprovable(index, "the template puts no end-of-turn token after it")
        return start, end + len(marker)

    def _start(self, index: int) -> int:
        if index == 0:
            raise BadRow("The conversation opens with an answer.", "Put a system or user message before it.")
        markers, previous = self._markers, self._messages[index - 1]["role"]
        start = self._after_cue(index, self._cues[previous]) if previous in self._cues else None
        if start is None:
            start = self._after_prompt(index)
        # Some templates open a new turn after a tool's result, though their prompt does not.
        if previous == "tool" and self.text.startswith(markers.role_header, start):
            start += len(markers.role_header)
        # The line breaks of an empty reasoning block are one token, which belongs to the prompt.
        if self.text.endswith("<think>\n", 0, start) and self.text.startswith("\n</think>", start):
            start += 1
        return start

    def _after_prompt(self, index: int) -> int:
        previous = self._messages[index - 1]["role"]
        if index <= _FRESH_PROMPTS or previous == "assistant":
            prompt = self._prompt(self._messages[:index])
            if self.text.startswith(prompt):
                return len(prompt)
        # The template may rewrite earlier turns, so compare only the cue: what follows the previous message.
        if previous != "assistant":
            cue = self._prompt(self._bracketed[:index]).rpartition(_CLOSE)[2]
            if index > _FRESH_PROMPTS:
                self._cues[previous] = cue
            if (start := self._after_cue(index, cue)) is not None:
                return start
        raise unprovable(index, "the template opens it differently when it asks for an answer")

    def _after_cue(self, index: int, cue: str) -> int | None:
        header = cue.removesuffix(self._markers.prefill)
        anchor = self._bounds[index - 1][1]
        # A template that drops a turn's reasoning may close the block in the header instead of opening it.
        closes = cue == f"{header}<think>" and self._markers.closes_thinking_in_header
        skipped_thinking = [f"{header}</think>"] if closes else []
        openings = (it for it in (cue, *skipped_thinking, header) if self.text.startswith(it, anchor))
        return next((anchor + len(opening) for opening in openings), None)

    def _prompt(self, messages: list[Message]) -> str:
        return self._template.render(messages, self._tools, as_prompt=True) + self._markers.missing_header

    @cached_property
    def _bracketed(self) -> list[Message]:
        def bracket(message: Message) -> Message:
            # Inside the outer whitespace, which templates often trim.
            content = message["content"]
            body = content.strip()
            lead = len(content) - len(content.lstrip()) if body else 0
            return {
                **message,
                "content": f"{content[:lead]}{_OPEN}{body}{_CLOSE}{content[lead + len(body) :]}",
            }

        roles = ["", *(message["role"] for message in self._messages), ""]
        return [
            bracket(message)
            if "assistant" in (roles[index], roles[index + 2]) and message["role"] != "assistant"
            else message
            for index, message in enumerate(self._messages)
        ]

    @cached_property
    def _bounds(self) -> dict[int, tuple[int, int]]:
        """Where the messages next to an answer stand. Without its brackets the text must be the real one."""
        indices = [index for index, it in enumerate(self._bracketed) if it is not self._messages[index]]
        text = self._template.render(self._bracketed, self._tools, as_prompt=self._as_prompt)
        pieces = text.replace(_CLOSE, _OPEN).split(_OPEN)
        if len(pieces) != 2 * len(indices) + 1 or "".join(pieces) != self._as_rendered:
            raise BadRow(
                "The answers cannot be located for certain: the chat template repeats or rewrites a message.",
                "Give a simpler template with --chat_template, or split the conversation into single turns.",
            )
        bounds, position = {}, 0
        for index, before, body in zip(indices, pieces[::2], pieces[1::2], strict=False):
            bounds[index] = (position + len(before), position := position + len(before) + len(body))
        return bounds


def unprovable(index: int, reason: str) -> BadRow:
    return BadRow(
        f"The answer in message {index + 1} cannot be located for certain: {reason}.",
        "Give a template with --chat_template that prints each answer as written, then {{ eos_token }}.",
    )
