"""Learns how a chat template opens and ends the assistant's turns, by rendering small probe conversations."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from qlora_dist.data.render.chat.template import ChatTemplate, probe_call, probe_text, probe_tools
from qlora_dist.data.render.vocabulary import Vocabulary
from qlora_dist.data.rows.messages import Message
from qlora_dist.data.rows.values import BadRow
from qlora_dist.errors import InputError

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_THINKING_TAG = re.compile("</?think>")


@dataclass(frozen=True)
class Ending:
    """The end-of-turn marker of the last turn, and of an earlier one. Empty where there is none."""

    last: str
    earlier: str


class TurnMarkers:
    """What one template writes around an answer."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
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
        headers = [_between(text, question, answer) for text in (one_turn, two_turns)]
        # A template that ignores add_generation_prompt still has a header, and that is no part of the answer.
        rest = headers[0].removeprefix(cue) if ignores_flag and headers[0].startswith(cue) else ""
        self.missing_header = rest.rstrip(" ")
        shared = min(self.shared_length(cue, header) for header in headers)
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
        if ignores_flag and (user_end := self.tags(cue)[:1]) and closing.endswith(cue) and cue != user_end[0]:
            # The template always goes on to the next header.
            closing = closing.removesuffix(cue.partition(user_end[0])[2])
        self.text = self._text_ending(closing, _between(two_turns, answer, follow_up), vocabulary)
        self.call = self._call_ending(chat[0]) or self.text

        self._plain_text = two_turns
        self._framing = self.header + closing + _between(two_turns, answer, follow_up)

    @cached_property
    def control_tokens(self) -> list[str]:
        """The tags that mark turns. Default system prompts mention such tags as <functions>, but none with bars."""
        system = [{"role": role, "content": "-"} for role in ("system", "user")]
        text = self._plain_text
        with suppress(BadRow):
            text += self._template.render(system)
        barred = [tag for tag in self.tags(text) if "|" in tag or "\uff5c" in tag]
        framing = self.tags(_THINKING_TAG.sub("", f"{self._framing} {self.call.last} {self.call.earlier}"))
        return list(dict.fromkeys(it for it in self.tags(text) + framing if it in barred + framing))

    @cached_property
    def closes_thinking_in_header(self) -> bool:
        """Whether the lone </think> of a turn without reasoning is printed with the question before it."""
        roles = ("user", "assistant", "assistant", "user")
        chat = [{"role": role, "content": probe_text(n)} for n, role in enumerate(roles)]
        try:
            return "</think>" not in _between(self._template.render(chat), probe_text(1), probe_text(2))
        except BadRow:
            return True

    def without_final_closing(self, text: str) -> str:
        """Drops the token that closes a whole conversation, where that follows the turn's own ending."""
        shorter = text.removesuffix(self.text.last).rstrip()
        is_closed_twice = self.text.earlier not in ("", self.text.last) and shorter.endswith(
            self.text.earlier
        )
        return shorter if is_closed_twice else text

    def tags(self, text: str) -> list[str]:
        """The added tokens in `text`, and whatever else is spelled like one."""
        return self._tag.findall(text)

    def shared_length(self, cue: str, text: str) -> int:
        """How much of `cue` opens `text`, without ending inside a tag or a word."""
        return next(
            (it.start() for it in self._unit.finditer(cue) if not text.startswith(it[0], it.start())),
            len(cue),
        )

    def _text_ending(self, closing: str, onward: str, vocabulary: Vocabulary) -> Ending:
        shared = closing[: self.shared_length(closing, onward)]
        last = (self.tags(closing) or [closing.strip()])[-1]
        if shared.strip():
            return Ending(last, (self.tags(shared) or [shared.strip()])[-1])
        first = self._tag.match(onward.lstrip())
        # With no closing at all, the next role's token ends the turn, if the tokenizer has it.
        return Ending(last, first[0] if first and (last or first[0] in vocabulary.added_ids) else "")

    def _call_ending(self, question: Message) -> Ending | None:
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
            onward = _between(self._template.render(chat, probe_tools()), value, probe_text("r"))
        except BadRow:
            return None  # rows with tool calls will be refused with this cause
        shared = self.shared_length(closing, onward)
        if not self.text.last:
            return Ending("", (self.tags(onward[shared:]) or [""])[0])
        last = self.text.last if self.text.last in closing else (self.tags(closing) or [""])[-1]
        if self.text.earlier and self.text.earlier in onward:
            return Ending(last, self.text.earlier)
        return Ending(last, last)


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
