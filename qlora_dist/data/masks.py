"""Finds the assistant's turns in a rendered conversation, with no help from the template.

A turn starts where the prompt for it ends, and runs to its end-of-turn marker. Nothing is found by
searching for an answer's text, which the prompt may hold as well.
"""

from collections import Counter
from functools import cached_property
from typing import Any

from qlora_dist.data.chat_template import ChatTemplate, Tools, map_leaves
from qlora_dist.data.messages import REASONING_KEYS, Conversation, Message
from qlora_dist.data.turn_markers import TurnMarkers
from qlora_dist.data.values import BadRow
from qlora_dist.data.vocabulary import MarkedText, Vocabulary

_OPEN, _CLOSE = "\ufdd3", "\ufdd4"  # noncharacters, put around messages to see where they land


class ChatMasker:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self.markers = TurnMarkers(template, vocabulary)
        self._endings = tuple(
            filter(None, (vocabulary.eos, self.markers.text.last, self.markers.text.earlier))
        )

    def mark(self, conversation: Conversation, *, answers_only: bool, notes: Counter[str]) -> MarkedText:
        messages, tools = self._disguised(conversation)
        self._template.check_nothing_dropped(messages, tools)
        rendering = _Rendering(self._template, self.markers, messages, tools, self._vocabulary.eos)
        turns = {
            index: rendering.span(index) for index, it in enumerate(messages) if it["role"] == "assistant"
        }
        text = rendering.text
        for index, (start, end) in turns.items():
            if conversation.learn[index] and not _check_turn(messages[index], text[start:end], index):
                notes["reasoning_dropped"] += 1

        if answers_only:
            spans = [span for index, span in turns.items() if conversation.learn[index]]
        else:
            edges = [edge for index in conversation.context_only for edge in turns[index]]
            spans = list(zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True))
        return MarkedText(text, spans, self._cuts(text, list(turns.values())))

    def prompt(self, conversation: Conversation) -> MarkedText:
        messages, tools = self._disguised(conversation)
        self._template.check_nothing_dropped(messages, tools, as_prompt=True)
        rendering = _Rendering(
            self._template, self.markers, messages, tools, self._vocabulary.eos, as_prompt=True
        )
        turns = [rendering.span(index) for index, it in enumerate(messages) if it["role"] == "assistant"]
        return MarkedText(rendering.text, [], self._cuts(rendering.text, turns))

    def _cuts(self, text: str, turns: list[tuple[int, int]]) -> list[int]:
        # An added token ends a piece by itself, and may swallow the whitespace after it.
        loose_ends = [
            end for _, end in turns if end < len(text) and not text.endswith(self._whole_endings, 0, end)
        ]
        return sorted({start for start, _ in turns}.union(loose_ends))

    @cached_property
    def _whole_endings(self) -> tuple[str, ...]:
        endings = (*self._endings, self.markers.call.last, self.markers.call.earlier)
        return tuple(it for it in endings if it in self._vocabulary.added_ids)

    def _disguised(self, conversation: Conversation) -> tuple[list[Message], Tools]:
        messages = []
        for message in conversation.messages:
            content = message["content"]
            # The template adds the end of the turn, and one is enough.
            while message["role"] == "assistant" and content.rstrip().endswith(self._whole_endings):
                content = content.rstrip()
                content = content.removesuffix(next(filter(content.endswith, self._whole_endings)))
            if len(message) > 2:
                message = map_leaves(message, self._disguise_leaf)
            messages.append({**message, "content": self._vocabulary.disguise(content)})
        return messages, conversation.tools and map_leaves(conversation.tools, self._disguise_leaf)

    def _disguise_leaf(self, leaf: Any) -> Any:
        return self._vocabulary.disguise(leaf) if isinstance(leaf, str) else leaf


class _Rendering:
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
            raise _unprovable(index, "the template puts no end-of-turn token after it")
        return start, end + len(marker)

    def _start(self, index: int) -> int:
        if index == 0:
            raise BadRow("The conversation opens with an answer.", "Put a system or user message before it.")
        prompt = self._template.render(self._messages[:index], self._tools, as_prompt=True)
        if self.text.startswith(prompt := prompt + self._markers.missing_header):
            return len(prompt)
        # The template rewrites earlier turns, so compare only what follows the previous message.
        if self._messages[index - 1]["role"] != "assistant":
            prompt = self._template.render(self._bracketed[:index], self._tools, as_prompt=True)
            cue = prompt.rpartition(_CLOSE)[2] + self._markers.missing_header
            anchor = self._bounds[index - 1][1]
            shared = self._markers.shared_length(cue, self.text[anchor : anchor + len(cue)])
            if self._markers.prefill.endswith(cue[shared:]):
                return anchor + shared
        raise _unprovable(index, "the template opens it differently when it asks for an answer")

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


def _check_turn(message: Message, turn: str, index: int) -> bool:
    """Refuses a turn that lacks its answer. Returns whether its reasoning, if it has any, is there too."""
    thought, _, answer = message["content"].rpartition("</think>")
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if not all(_holds(turn, part) for part in (answer, *names)):
        raise _unprovable(index, "the template changes its text")
    thoughts = [thought, *(str(message[key]) for key in REASONING_KEYS if key in message)]
    return all(_holds(turn, part) for part in thoughts)


def _holds(turn: str, part: str) -> bool:
    return part in turn or "".join(part.strip().removeprefix("<think>").split()) in "".join(turn.split())


def _unprovable(index: int, reason: str) -> BadRow:
    return BadRow(
        f"The answer in message {index + 1} cannot be located for certain: {reason}.",
        "Give a template with --chat_template that prints each answer as written, then {{ eos_token }}.",
    )
