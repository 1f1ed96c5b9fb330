"""A conversation as text, with the answers marked."""

from collections import Counter
from functools import cached_property
from typing import Any

from qlora_dist.data.render.chat_template import ChatTemplate, Tools, map_leaves
from qlora_dist.data.render.turn_markers import TurnMarkers
from qlora_dist.data.render.turns import Rendering, unprovable
from qlora_dist.data.render.vocabulary import MarkedText, Vocabulary
from qlora_dist.data.rows.messages import REASONING_KEYS, Conversation, Message


class ChatMasker:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self.template = template
        self._vocabulary = vocabulary
        self.markers = TurnMarkers(template, vocabulary)
        self._endings = tuple(
            filter(None, (vocabulary.eos, self.markers.text.last, self.markers.text.earlier))
        )

    def mark(self, conversation: Conversation, *, answers_only: bool, notes: Counter[str]) -> MarkedText:
        messages, tools = self._disguised(conversation)
        self.template.check_nothing_dropped(messages, tools)
        rendering = Rendering(self.template, self.markers, messages, tools, self._vocabulary.eos)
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
        self.template.check_nothing_dropped(messages, tools, as_prompt=True)
        rendering = Rendering(
            self.template, self.markers, messages, tools, self._vocabulary.eos, as_prompt=True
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


def _check_turn(message: Message, turn: str, index: int) -> bool:
    """Refuses a turn that lacks its answer. Returns whether its reasoning, if it has any, is there too."""
    thought, _, answer = message["content"].rpartition("</think>")
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if not all(_holds(turn, part) for part in (answer, *names)):
        raise unprovable(index, "the template changes its text")
    thoughts = [thought, *(str(message[key]) for key in REASONING_KEYS if key in message)]
    return all(_holds(turn, part) for part in thoughts)


def _holds(turn: str, part: str) -> bool:
    return part in turn or "".join(part.strip().removeprefix("<think>").split()) in "".join(turn.split())
