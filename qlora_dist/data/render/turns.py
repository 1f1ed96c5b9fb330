"""Finds the assistant's turns in a rendered conversation, with no help from the template.

A turn starts where the prompt for it ends, and runs to its end-of-turn marker. Nothing is found by
searching for an answer's text, which the prompt may hold as well.

A template often renders a finished answer in another way than the model writes it: without the reasoning,
or without what the generation prompt prefills. The text is then put together from the prompt and the turn.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from qlora_dist.data.parse.messages import Message
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.template import (
    CLOSE_CHANNEL,
    CLOSE_TAG,
    OPEN_CHANNEL,
    OPEN_TAG,
    ChatTemplate,
    Tools,
    message_text_bounds,
    opens_reasoning,
    probe_call,
    probe_text,
    probe_tools,
    shows_reasoning,
    with_inline_reasoning,
    without_reasoning,
    write_reasoning,
)
from qlora_dist.data.render.tokens import SpanTokenizer
from qlora_dist.errors import InputError

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_THINKING_TAG = re.compile("</?think>")

Span = tuple[int, int]

# Noncharacters, put around messages to see where they land.
_OPEN = "\ufdd3"
_CLOSE = "\ufdd4"
# Rendering a prompt for each turn is quadratic. Past this message, a turn is first tried with an earlier cue.
_FRESH_PROMPTS = 16
_MOST_PROMPTS = 200  # for the turns that no earlier cue fits


@dataclass(frozen=True)
class EndOfTurnMarkers:
    """The end-of-turn marker of the last turn, and of an earlier one. Empty where there is none."""

    last: str
    earlier: str


class TurnMarkers:
    """The header and the end-of-turn tokens that a chat template writes around an answer."""

    def __init__(self, template: ChatTemplate, vocabulary: SpanTokenizer) -> None:
        self._template = template
        self.eos = vocabulary.eos
        question, answer, follow_up, reply = (probe_text(label) for label in ("q1", "a1", "q2", "a2"))
        chat = [
            {"role": role, "content": text}
            for role, text in zip(
                ("user", "assistant") * 2, (question, answer, follow_up, reply), strict=True
            )
        ]
        try:
            prompt = template.render(chat[:1], as_prompt=True)
            ignores_flag = prompt == template.render(chat[:1])
            one_turn, two_turns = template.render(chat[:2]), template.render(chat)
            template.check_nothing_dropped(chat[:2], None)
        except BadRow as bad:
            raise InputError(f"For a plain question and answer: {bad.cause}", bad.fix) from None

        added = sorted(
            (it for it in vocabulary.added_ids if it.strip() and it in one_turn + two_turns), key=len
        )
        self._tag = re.compile("|".join([*map(re.escape, reversed(added)), _TAG]))
        self._unit = re.compile(rf"{self._tag.pattern}|\w+|.", re.S)

        cue = prompt.partition(question)[2]
        headers = [_text_between(text, question, answer) for text in (one_turn, two_turns)]
        # A template that ignores add_generation_prompt still has a header, and that is no part of the answer.
        rest = headers[0].removeprefix(cue) if ignores_flag and headers[0].startswith(cue) else ""
        self.missing_header = rest.rstrip(" ")
        shared = min(self.common_prefix_length(cue, header) for header in headers)
        if thinking := _THINKING_TAG.search(cue):
            shared = min(shared, thinking.start())
        self.header = cue[:shared] + self.missing_header
        # What a prompt puts in the model's mouth, such as "<think>", and finished turns may lack.
        self.prefill = cue[shared:]
        self.role_header = self._tag.split(self.header, maxsplit=1)[-1].lstrip()  # without the user's ending
        self.opening = prompt.partition(question)[0].removeprefix(
            vocabulary.bos if vocabulary.adds_bos else ""
        )

        closing = one_turn.partition(answer)[2]
        if (
            ignores_flag
            and (user_end := self.find_tags(cue)[:1])
            and closing.endswith(cue)
            and cue != user_end[0]
        ):
            # The template always goes on to the next header.
            closing = closing.removesuffix(cue.partition(user_end[0])[2])
        self.text = self._text_ending(closing, _text_between(two_turns, answer, follow_up), vocabulary)
        self.call = self._call_ending(chat[0]) or self.text

        self._plain_text = two_turns
        self._turn_delimiters = self.header + closing + _text_between(two_turns, answer, follow_up)

    @cached_property
    def control_tokens(self) -> list[str]:
        """The tags that mark turns. Default system prompts mention such tags as <functions>, but none with bars."""
        system = [{"role": role, "content": "-"} for role in ("system", "user")]
        text = self._plain_text
        with suppress(BadRow):
            text += self._template.render(system)
        barred = [tag for tag in self.find_tags(text) if "|" in tag or "\uff5c" in tag]
        delimiters = self.find_tags(
            _THINKING_TAG.sub("", f"{self._turn_delimiters} {self.call.last} {self.call.earlier}")
        )
        return list(
            dict.fromkeys(it for it in self.find_tags(text) + delimiters if it in barred + delimiters)
        )

    @cached_property
    def closes_thinking_in_header(self) -> bool:
        """Whether the lone </think> of a turn without reasoning is printed with the question before it."""
        roles = ("user", "assistant", "assistant", "user")
        chat = [{"role": role, "content": probe_text(n)} for n, role in enumerate(roles)]
        try:
            return "</think>" not in _text_between(self._template.render(chat), probe_text(1), probe_text(2))
        except BadRow:
            return True

    def without_final_closing(self, text: str) -> str:
        """Drops the token that closes a whole conversation, where that follows the turn's own ending."""
        shorter = text.removesuffix(self.text.last).rstrip()
        is_closed_twice = self.text.earlier not in ("", self.text.last) and shorter.endswith(
            self.text.earlier
        )
        return shorter if is_closed_twice else text

    def find_tags(self, text: str) -> list[str]:
        """The added tokens in `text`, and whatever else is spelled like one."""
        return self._tag.findall(text)

    def common_prefix_length(self, cue: str, text: str) -> int:
        """How much of `cue` opens `text`, without ending inside a tag or a word."""
        return next(
            (it.start() for it in self._unit.finditer(cue) if not text.startswith(it[0], it.start())),
            len(cue),
        )

    def _text_ending(self, closing: str, onward: str, vocabulary: SpanTokenizer) -> EndOfTurnMarkers:
        shared = closing[: self.common_prefix_length(closing, onward)]
        last = (self.find_tags(closing) or [closing.strip()])[-1]
        if shared.strip():
            return EndOfTurnMarkers(last, (self.find_tags(shared) or [shared.strip()])[-1])
        first = self._tag.match(onward.lstrip())
        # With no closing at all, the next role's token ends the turn, if the tokenizer has it.
        return EndOfTurnMarkers(
            last, first[0] if first and (last or first[0] in vocabulary.added_ids) else ""
        )

    def _call_ending(self, question: Message) -> EndOfTurnMarkers | None:
        call, value = probe_call(""), probe_text("value")
        result = {
            "role": "tool",
            "content": probe_text("r"),
            "tool_call_id": call["id"],
            "name": probe_text("name"),
        }
        chat = [question, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        try:
            closing = self._template.render(chat[:2], probe_tools()).rpartition(value)[2]
            self._template.check_nothing_dropped(chat[:2], None)
            onward = _text_between(self._template.render(chat, probe_tools()), value, probe_text("r"))
        except BadRow:
            return None  # rows with tool calls will be refused with this cause
        shared = self.common_prefix_length(closing, onward)
        if not self.text.last:
            return EndOfTurnMarkers("", (self.find_tags(onward[shared:]) or [""])[0])
        last = self.text.last if self.text.last in closing else (self.find_tags(closing) or [""])[-1]
        if self.text.earlier and self.text.earlier in onward:
            return EndOfTurnMarkers(last, self.text.earlier)
        return EndOfTurnMarkers(last, last)


def _text_between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]


class RenderedConversation:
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
        self.as_rendered = self.text = template.render(messages, tools, as_prompt=as_prompt)
        ending = markers.call if "tool_calls" in messages[-1] else markers.text
        self._last_marker = ending.last or ending.earlier or markers.eos
        if as_prompt:
            self.text += markers.missing_header
        elif messages[-1]["role"] == "assistant" and not ending.last:
            self.text = self.text.rstrip() + self._last_marker  # or the model would never learn to stop

    def render_variant(self, messages: list[Message], *, as_prompt: bool = False) -> "RenderedConversation":
        """Renders a prefix of this conversation, whose last message may be changed if it is an answer."""
        return RenderedConversation(
            self._template, self._markers, messages, self.tools, as_prompt=as_prompt, prompts=self._prompts
        )

    def truncated_after(self, index: int) -> "RenderedConversation":
        """Renders the conversation as it stood after the message at `index`."""
        return self if index + 1 == len(self.messages) else self.render_variant(self.messages[: index + 1])

    def turns(self) -> dict[int, Span]:
        """The spans of all the assistant's turns, by the index of their message."""
        return {
            index: self.turn_span(index)
            for index, it in enumerate(self.messages)
            if it["role"] == "assistant"
        }

    def turn_span(self, index: int) -> Span:
        """Returns a turn's span, from the first character that the model writes to the end of its end marker."""
        if index in self._spans:
            return self._spans[index]
        start = self._turn_start(index)
        if index + 1 == len(self.messages):
            marker = self._last_marker
            limit = len(self.text)
        else:
            marker = self._earlier_marker(index)
            is_answer = self.messages[index + 1]["role"] == "assistant"
            limit = self._turn_start(index + 1) if is_answer else self._message_bounds[index + 1][0]
        end = self.text.rfind(marker, start, limit) if marker else -1
        if end < 0:
            raise answer_not_located_error(index, "the template puts no end-of-turn token after it")
        self._spans[index] = (start, end + len(marker))
        return self._spans[index]

    def generation_prompt(self, index: int) -> str:
        """The generation prompt that asks for the answer at `index`."""
        if index in self._prompts:
            return self._prompts[index]
        prompt = self._render_prompt(self.messages[:index])
        if index <= _FRESH_PROMPTS or index + 1 == len(self.messages):
            self._prompts[index] = prompt
        return prompt

    def follows_prompt(self, index: int) -> bool:
        """Whether the text before the answer at `index` is its generation prompt."""
        prompt = self.generation_prompt(index)
        if self._turn_start(index) == len(prompt) and self.text.startswith(prompt):
            return True
        self.other_context.add(index)
        return False

    def _earlier_marker(self, index: int) -> str:
        return (self._markers.call if "tool_calls" in self.messages[index] else self._markers.text).earlier

    def _turn_start(self, index: int) -> int:
        if index in self._starts:
            return self._starts[index]
        if index == 0:
            raise BadRow("The conversation opens with an answer.", "Put a system or user message before it.")
        previous = self.messages[index - 1]["role"]
        has_cue = index > _FRESH_PROMPTS and previous in self._cues
        start = self._start_after_cue(index, self._cues[previous]) if has_cue else None
        if start is None:
            start = (
                self._start_after_answer(index)
                if previous == "assistant"
                else self._start_after_prompt(index)
            )
        # Some templates open a new turn after a tool's result, though their prompt does not.
        if previous == "tool" and self.text.startswith(self._markers.role_header, start):
            start += len(self._markers.role_header)
        self._starts[index] = start
        return start

    def _start_after_answer(self, index: int) -> int:
        """Where an answer starts that directly follows another."""
        marker = self._earlier_marker(index - 1)
        before = self._starts.get(index - 1)
        gap = self._gaps.get(marker)
        if before is not None and gap and marker not in str(self.messages[index - 1]):
            end = self.text.find(marker, before)
            if end >= 0 and self.text.startswith(gap, end):
                return end + len(gap)
        prompt = self.generation_prompt(index)
        if not self.text.startswith(prompt):
            raise BadRow(
                f"Messages {index} and {index + 1} are answers in a row, which the template cannot ask for.",
                "Join them in one message, which may have both text and tool calls.",
            )
        if index > _FRESH_PROMPTS and marker and marker in prompt:
            self._gaps[marker] = prompt[prompt.rindex(marker) :]
        return len(prompt)

    def _start_after_prompt(self, index: int) -> int:
        if index <= _FRESH_PROMPTS:
            if self.text.startswith(prompt := self.generation_prompt(index)):
                return len(prompt)
            self.other_context.add(index)
        # The template may rewrite earlier turns, so compare only the cue: what follows the previous message.
        cue = self._render_prompt(self._bracketed_messages[:index]).rpartition(_CLOSE)[2]
        if index > _FRESH_PROMPTS:
            self._cues[self.messages[index - 1]["role"]] = cue
        if (start := self._start_after_cue(index, cue)) is None:
            raise answer_not_located_error(
                index, "the template opens it differently when it asks for an answer"
            )
        return start

    def _start_after_cue(self, index: int, cue: str) -> int | None:
        header = cue.removesuffix(self._markers.prefill).removesuffix(OPEN_CHANNEL)
        anchor = self._message_bounds[index - 1][1]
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
    def _bracketed_messages(self) -> list[Message]:
        def bracket(message: Message) -> Message:
            # Inside the outer whitespace, which templates often trim.
            content = message["content"]
            start, end = message_text_bounds(content)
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
    def _message_bounds(self) -> dict[int, Span]:
        """Where the messages next to an answer stand. Without its brackets the text must be the real one."""
        indices = [
            index for index, it in enumerate(self._bracketed_messages) if it is not self.messages[index]
        ]
        text = self._template.render(self._bracketed_messages, self.tools, as_prompt=self._as_prompt)
        pieces = text.replace(_CLOSE, _OPEN).split(_OPEN)
        if len(pieces) != 2 * len(indices) + 1 or "".join(pieces) != self.as_rendered:
            raise BadRow(
                "The answers cannot be located for certain: the chat template repeats or rewrites a message.",
                "Give a simpler template with --chat_template, or split the conversation into single turns.",
            )
        bounds = {}
        position = 0
        for index, before, body in zip(indices, pieces[::2], pieces[1::2], strict=False):
            bounds[index] = (position + len(before), position := position + len(before) + len(body))
        return bounds


def answer_not_located_error(index: int, reason: str) -> BadRow:
    """Builds the refusal of a conversation whose answer at `index` cannot be located."""
    return BadRow(
        f"The answer in message {index + 1} cannot be located for certain: {reason}.",
        "Give a template with --chat_template that prints each answer as written, then {{ eos_token }}.",
    )


@dataclass
class Transcript:
    """A text, and where the assistant's turns are in it."""

    text: str
    history: RenderedConversation
    """It opens `text`, and holds all the turns but perhaps the last."""
    last_turn: dict[int, Span]

    @cached_property
    def turns(self) -> dict[int, Span]:
        """The spans of the assistant's turns, by the index of their message."""
        return {**self.history.turns(), **self.last_turn}


def matches_inference(rendering: RenderedConversation, index: int) -> bool:
    """Whether the answer at `index` follows its generation prompt, has its reasoning, and closes that."""
    start, end = rendering.turn_span(index)
    turn = rendering.text[start:end]
    if not rendering.follows_prompt(index) or not shows_reasoning(turn, rendering.messages[index]):
        return False
    only_closes = CLOSE_TAG in turn and not turn.lstrip().startswith(OPEN_TAG)
    return only_closes or not opens_reasoning(rendering.generation_prompt(index))


def transcript_as_generated(rendering: RenderedConversation) -> Transcript:
    """Renders a conversation that ends in an answer as the model would generate that answer."""
    *history, answer = rendering.messages
    index = len(history)
    if matches_inference(rendering, index):
        return Transcript(rendering.text, rendering, {index: rendering.turn_span(index)})

    prompt = rendering.generation_prompt(index)
    inline = with_inline_reasoning(answer, prompt)
    for message in (answer, inline):
        attempt = rendering if message is answer else rendering.render_variant([*history, message])
        start, end = attempt.turn_span(index)
        if not shows_reasoning(attempt.text[start:end], answer):
            continue
        if matches_inference(attempt, index):
            return Transcript(attempt.text, attempt, {index: (start, end)})
        if prompt.endswith(OPEN_CHANNEL):
            return _prompt_plus_turn(attempt, lambda turn: CLOSE_CHANNEL + turn)
        if not opens_reasoning(prompt):
            return _prompt_plus_turn(attempt, lambda turn: turn)
    bare = rendering.render_variant([*history, without_reasoning(answer)])
    return _prompt_plus_turn(bare, lambda turn: write_reasoning(prompt, answer, turn))


def _prompt_plus_turn(rendering: RenderedConversation, rewrite: Callable[[str], str]) -> Transcript:
    """Joins the generation prompt for the last turn and that turn."""
    index = len(rendering.messages) - 1
    start, end = rendering.turn_span(index)
    prompt = rendering.render_variant(rendering.messages[:index], as_prompt=True)
    answered = prompt.text + rewrite(rendering.text[start:end])
    return Transcript(answered + rendering.text[end:], prompt, {index: (len(prompt.text), len(answered))})
