"""Splits an assistant's reply, while it arrives, into its reasoning, its answer and its tool calls."""

from dataclasses import dataclass, field

from qlora_dist.data.render.template import CLOSE_CHANNEL, CLOSE_TAG, OPEN_CHANNEL, OPEN_TAG
from qlora_dist.generation.tool_calls import ToolCall, ToolCallParser
from qlora_dist.serving.text import start_of_partial_match

# What opens and closes the reasoning: in most models, in Gemma, in Mistral and in gpt-oss.
_REASONING_BLOCKS = {
    OPEN_TAG: CLOSE_TAG,
    OPEN_CHANNEL.rstrip(): CLOSE_CHANNEL,
    "[THINK]": "[/THINK]",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
}
_ANSWER_HEADER = "<|channel|>final<|message|>"


@dataclass
class ReplyPart:
    """What some more of a reply's text adds to it."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplySplitter:
    """Splits one reply. However its text is cut into pieces, the parts add up to the same."""

    def __init__(self, prompt: str, calls: ToolCallParser | None = None) -> None:
        self._calls = calls
        self._held = ""
        # What ends the reasoning block that the reply is in.
        self._closing = next(
            (end for start, end in _REASONING_BLOCKS.items() if prompt.rstrip().endswith(start)), None
        )
        self._has_answer_begun = False
        self._drops_spaces = bool(self._closing)

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> ReplyPart:
        """Takes the next piece. `is_cut` says that the reply ends here though the model would have gone on."""
        self._held += text
        part = ReplyPart()
        while not self._has_answer_begun:
            if self._drops_spaces:
                self._held = self._held.lstrip()
                self._drops_spaces = not self._held
            if self._closing:
                reasoning, is_closed = self._take_until(self._closing, is_last)
                part.reasoning += reasoning
                if not is_closed:
                    return part
                self._held = self._held.lstrip().removeprefix(self._closing)
                self._closing, self._drops_spaces = None, True
            elif not self._read_opening(is_last):
                return part
        if self._calls is None:
            part.content, self._held = self._held, ""
            return part
        # From where a call may begin, the text waits for its end. What is no call then is content.
        part.content, may_be_call = self._take_until(self._calls.trigger, is_last)
        if is_last:
            rest, part.tool_calls = self._calls.parse(self._held, is_cut) if may_be_call else (self._held, [])
            part.content += rest
        return part

    def _read_opening(self, is_last: bool) -> bool:
        """Finds whether reasoning or the answer begins. False if that takes more text."""
        text, openings = self._held.lstrip(), (*_REASONING_BLOCKS, _ANSWER_HEADER)
        if opening := next(filter(text.startswith, openings), None):
            self._held = text.removeprefix(opening)
            self._closing = _REASONING_BLOCKS.get(opening)
            self._drops_spaces = bool(self._closing)
        elif not is_last and any(it.startswith(text) for it in openings):
            return False
        self._has_answer_begun = not self._closing
        return True

    def _take_until(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """Takes the text that is certain to come before `marker` and its whitespace, and says if that has come."""
        found = self._held.find(marker)
        unsure = len(self._held) if is_last else start_of_partial_match(self._held, [marker])
        taken = self._held[: found if found >= 0 else unsure].rstrip()
        self._held = self._held[len(taken) :]
        return taken, found >= 0
