"""Finds the assistant's turns in a rendered conversation, with no help from the template.

A turn starts where the prompt for it ends, and runs to its end-of-turn marker. Nothing is found by
searching for an answer's text, which the prompt may hold as well.
"""

from functools import cached_property

from qlora_dist.data.render.chat.picture_parts import text_bounds
from qlora_dist.data.render.chat.reasoning import OPEN_CHANNEL
from qlora_dist.data.render.chat.template import ChatTemplate, Tools
from qlora_dist.data.render.chat.turn_markers import TurnMarkers
from qlora_dist.data.rows.messages import Message
from qlora_dist.data.rows.values import BadRow

Span = tuple[int, int]

# Noncharacters, put around messages to see where they land.
_OPEN = "\ufdd3"
_CLOSE = "\ufdd4"
# Rendering a prompt for each turn is quadratic. Past this message, a turn is first tried with an earlier cue.
_FRESH_PROMPTS = 16
_MOST_PROMPTS = 200  # for the turns that no earlier cue fits


class Rendering:
    """One conversation's text, and where its turns are."""

    def __init__(
        self,
        template: ChatTemplate,
        markers: TurnMarkers,
        messages: list[Message],
        tools: Tools,
        *,
        as_prompt: bool = False,
        prompts: dict[int, str] | None = None,
    ) -> None:
        self._template = template
        self._markers = markers
        self.messages = messages
        self.tools = tools
        self._as_prompt = as_prompt
        self.other_context: set[int] = set()  # the turns that were seen not to follow their prompt
        self._starts: dict[int, int] = {}
        self._spans: dict[int, Span] = {}
        self._cues: dict[str, str] = {}  # by the role of the message before the turn
        self._gaps: dict[str, str] = {}  # between two answers in a row, by the marker that ends the first
        self._prompts = {} if prompts is None else prompts  # shared by a conversation's renderings
        self._prompts_rendered = 0
        self._as_rendered = self.text = template.render(messages, tools, as_prompt=as_prompt)
        ending = markers.call if "tool_calls" in messages[-1] else markers.text
        self._last_marker = ending.last or ending.earlier or markers.eos
        if as_prompt:
            self.text += markers.missing_header
        elif messages[-1]["role"] == "assistant" and not ending.last:
            self.text = self.text.rstrip() + self._last_marker  # or the model would never learn to stop

    def of(self, messages: list[Message], *, as_prompt: bool = False) -> "Rendering":
        """Renders the first of these messages, of which the last may be changed if it is an answer."""
        return Rendering(
            self._template, self._markers, messages, self.tools, as_prompt=as_prompt, prompts=self._prompts
        )

    def up_to(self, index: int) -> "Rendering":
        """The conversation as it stood after the message at `index`."""
        return self if index + 1 == len(self.messages) else self.of(self.messages[: index + 1])

    def turns(self) -> dict[int, Span]:
        """The spans of all the assistant's turns, by the index of their message."""
        return {
            index: self.span(index) for index, it in enumerate(self.messages) if it["role"] == "assistant"
        }

    def span(self, index: int) -> Span:
        """From the first character that the model writes to the end of the turn's end-of-turn marker."""
        if index in self._spans:
            return self._spans[index]
        start = self._start(index)
        if index + 1 == len(self.messages):
            marker = self._last_marker
            limit = len(self.text)
        else:
            marker = self._earlier_marker(index)
            is_answer = self.messages[index + 1]["role"] == "assistant"
            limit = self._start(index + 1) if is_answer else self._bounds[index + 1][0]
        end = self.text.rfind(marker, start, limit) if marker else -1
        if end < 0:
            raise unprovable(index, "the template puts no end-of-turn token after it")
        self._spans[index] = (start, end + len(marker))
        return self._spans[index]

    def prompt(self, index: int) -> str:
        """The generation prompt that asks for the answer at `index`."""
        if index in self._prompts:
            return self._prompts[index]
        prompt = self._render_prompt(self.messages[:index])
        if index <= _FRESH_PROMPTS or index + 1 == len(self.messages):
            self._prompts[index] = prompt
        return prompt

    def follows_prompt(self, index: int) -> bool:
        """Whether the text before the answer at `index` is its generation prompt."""
        prompt = self.prompt(index)
        if self._start(index) == len(prompt) and self.text.startswith(prompt):
            return True
        self.other_context.add(index)
        return False

    def _earlier_marker(self, index: int) -> str:
        return (self._markers.call if "tool_calls" in self.messages[index] else self._markers.text).earlier

    def _start(self, index: int) -> int:
        if index in self._starts:
            return self._starts[index]
        if index == 0:
            raise BadRow("The conversation opens with an answer.", "Put a system or user message before it.")
        previous = self.messages[index - 1]["role"]
        has_cue = index > _FRESH_PROMPTS and previous in self._cues
        start = self._after_cue(index, self._cues[previous]) if has_cue else None
        if start is None:
            start = self._after_answer(index) if previous == "assistant" else self._after_prompt(index)
        # Some templates open a new turn after a tool's result, though their prompt does not.
        if previous == "tool" and self.text.startswith(self._markers.role_header, start):
            start += len(self._markers.role_header)
        self._starts[index] = start
        return start

    def _after_answer(self, index: int) -> int:
        """Where an answer starts that directly follows another."""
        marker = self._earlier_marker(index - 1)
        before = self._starts.get(index - 1)
        gap = self._gaps.get(marker)
        if before is not None and gap and marker not in str(self.messages[index - 1]):
            end = self.text.find(marker, before)
            if end >= 0 and self.text.startswith(gap, end):
                return end + len(gap)
        prompt = self.prompt(index)
        if not self.text.startswith(prompt):
            raise BadRow(
                f"Messages {index} and {index + 1} are answers in a row, which the template cannot ask for.",
                "Join them in one message, which may have both text and tool calls.",
            )
        if index > _FRESH_PROMPTS and marker and marker in prompt:
            self._gaps[marker] = prompt[prompt.rindex(marker) :]
        return len(prompt)

    def _after_prompt(self, index: int) -> int:
        if index <= _FRESH_PROMPTS:
            if self.text.startswith(prompt := self.prompt(index)):
                return len(prompt)
            self.other_context.add(index)
        # The template may rewrite earlier turns, so compare only the cue: what follows the previous message.
        cue = self._render_prompt(self._bracketed[:index]).rpartition(_CLOSE)[2]
        if index > _FRESH_PROMPTS:
            self._cues[self.messages[index - 1]["role"]] = cue
        if (start := self._after_cue(index, cue)) is None:
            raise unprovable(index, "the template opens it differently when it asks for an answer")
        return start

    def _after_cue(self, index: int, cue: str) -> int | None:
        header = cue.removesuffix(self._markers.prefill).removesuffix(OPEN_CHANNEL)
        anchor = self._bounds[index - 1][1]
        # A template that drops a turn's reasoning may close the block in the header instead of opening it.
        closes = cue == f"{header}<think>" and self._markers.closes_thinking_in_header
        skipped_thinking = [f"{header}</think>"] if closes else []
        openings = (it for it in (cue, *skipped_thinking, header) if self.text.startswith(it, anchor))
        return next((anchor + len(opening) for opening in openings), None)

    def _render_prompt(self, messages: list[Message]) -> str:
        self._prompts_rendered += 1
        if self._prompts_rendered > _MOST_PROMPTS:
            raise BadRow(
                f"The chat template opens more than {_MOST_PROMPTS} answers each in a way of its own.",
                "Split the conversation into several rows.",
            )
        return self._template.render(messages, self.tools, as_prompt=True) + self._markers.missing_header

    @cached_property
    def _bracketed(self) -> list[Message]:
        def bracket(message: Message) -> Message:
            # Inside the outer whitespace, which templates often trim.
            content = message["content"]
            start, end = text_bounds(content)
            return {
                **message,
                "content": f"{content[:start]}{_OPEN}{content[start:end]}{_CLOSE}{content[end:]}",
            }

        roles = ["", *(message["role"] for message in self.messages), ""]
        return [
            bracket(message)
            if "assistant" in (roles[index], roles[index + 2]) and message["role"] != "assistant"
            else message
            for index, message in enumerate(self.messages)
        ]

    @cached_property
    def _bounds(self) -> dict[int, Span]:
        """Where the messages next to an answer stand. Without its brackets the text must be the real one."""
        indices = [index for index, it in enumerate(self._bracketed) if it is not self.messages[index]]
        text = self._template.render(self._bracketed, self.tools, as_prompt=self._as_prompt)
        pieces = text.replace(_CLOSE, _OPEN).split(_OPEN)
        if len(pieces) != 2 * len(indices) + 1 or "".join(pieces) != self._as_rendered:
            raise BadRow(
                "The answers cannot be located for certain: the chat template repeats or rewrites a message.",
                "Give a simpler template with --chat_template, or split the conversation into single turns.",
            )
        bounds = {}
        position = 0
        for index, before, body in zip(indices, pieces[::2], pieces[1::2], strict=False):
            bounds[index] = (position + len(before), position := position + len(before) + len(body))
        return bounds


def unprovable(index: int, reason: str) -> BadRow:
    """The refusal of a conversation whose answer at `index` cannot be marked."""
    return BadRow(
        f"The answer in message {index + 1} cannot be located for certain: {reason}.",
        "Give a template with --chat_template that prints each answer as written, then {{ eos_token }}.",
    )
