"""One choice of a response while its tokens arrive: its text, reasoning, tool calls and log-probabilities."""

import functools
import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from qlora_dist.data.render.template import CLOSE_CHANNEL, CLOSE_TAG, OPEN_CHANNEL, OPEN_TAG
from qlora_dist.generation.sampling import Request
from qlora_dist.generation.tool_calls import ToolCall, ToolCallParser

# OpenAI's figure for a token that is out of the question. JSON has no infinity.
_LEAST_LOG_PROB = -9999.0

# What opens and closes the reasoning: in most models, in Gemma, in Mistral and in gpt-oss.
_REASONING_BLOCKS = {
    OPEN_TAG: CLOSE_TAG,
    OPEN_CHANNEL.rstrip(): CLOSE_CHANNEL,
    "[THINK]": "[/THINK]",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
}
_ANSWER_HEADER = "<|channel|>final<|message|>"

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(it): it for it in _PRINTABLE_BYTES} | {
    chr(256 + place): it for place, it in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


class TextStream:
    """Decodes one completion token by token, and holds back what a later token may change or end."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.has_stopped = False
        """Whether a stop string has come."""
        self.offsets: list[int] = []
        """For each token whose text has been given out whole, where that starts."""
        self._decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._stop_strings = stop_strings
        # A token is decoded after those before it. Alone, it would lose its leading space under SentencePiece.
        tails = ([it for it in prompt[-_CONTEXT_TOKENS - extra :] if it >= 0] for extra in range(4))
        self._context = next((it for it in tails if not self._decode(it).startswith(_REPLACEMENT)), [])
        self._undecoded: list[int] = []
        self._held = ""
        self._held_spans: deque[tuple[int, int]] = deque()
        self._characters_out = 0

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that is now certain."""
        self._undecoded.append(token)
        return self._advance(is_last=False)

    def finish(self) -> str:
        """Returns the rest, once no token will follow."""
        return "" if self.has_stopped else self._advance(is_last=True)

    def _advance(self, *, is_last: bool) -> str:
        before, whole = self._decode(self._context), self._decode(self._context + self._undecoded)
        if whole.endswith(_REPLACEMENT) and not is_last:
            return ""
        new = whole.removeprefix(before) if whole.startswith(before) else self._decode(self._undecoded)
        start = self._characters_out + len(self._held)
        self._held_spans += [(start, start + len(new))] * len(self._undecoded)
        self._held += new
        self._context, self._undecoded = self._undecoded if new else self._context, []

        found = [place for it in self._stop_strings if (place := self._held.find(it)) >= 0]
        self.has_stopped = bool(found)
        certain = len(self._held) if is_last else _start_of_partial_match(self._held, self._stop_strings)
        end = min(found, default=certain)
        text, self._held = self._held[:end], self._held[end:]
        self._characters_out += end
        while self._held_spans and self._held_spans[0][1] <= self._characters_out:
            self.offsets.append(self._held_spans.popleft()[0])
        return text


def _start_of_partial_match(text: str, markers: Iterable[str]) -> int:
    """Where the longest end of `text` starts that one of the markers begins with. Its length if there is none."""
    starts = (
        start
        for marker in markers
        for start in range(max(0, len(text) - len(marker)), len(text))
        if text[start] == marker[0] and marker.startswith(text[start:])
    )
    return min(starts, default=len(text))


def token_bytes(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """A token's own bytes, which may be part of a character."""
    spelling = tokenizer.convert_ids_to_tokens(token) or ""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    alone = decode([token])
    if _REPLACEMENT not in alone:
        return decode([token, token]).removeprefix(alone).encode()  # The first may lose its space.
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    if set(spelling) <= _BYTE_OF_CHARACTER.keys():
        return bytes(map(_BYTE_OF_CHARACTER.__getitem__, spelling))
    return alone.encode()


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
        unsure = len(self._held) if is_last else _start_of_partial_match(self._held, [marker])
        taken = self._held[: found if found >= 0 else unsure].rstrip()
        self._held = self._held[len(taken) :]
        return taken, found >= 0


class TokenLogProb(NamedTuple):
    """A token's bytes and its log-probability."""

    content: bytes
    log_prob: float


class ScoredToken(NamedTuple):
    """A token of a completion, where its text starts, and the likeliest tokens in its place."""

    own: TokenLogProb
    offset: int
    top: list[TokenLogProb]


@dataclass(frozen=True)
class ChoiceUpdate:
    """What a choice has gained since its last update."""

    index: int
    part: ReplyPart
    scored: list[ScoredToken] | None
    """None unless log-probabilities are asked for."""
    tokens: int
    finish_reason: str | None


class Choice:
    """Follows one request of the scheduler. Without a `splitter`, all its text is content."""

    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: PreTrainedTokenizerBase,
        splitter: ReplySplitter | None,
        stop_strings: Sequence[str] = (),
        *,
        with_log_probs: bool = False,
    ) -> None:
        self.request = request
        self.finish_reason: str | None = None
        self._index = index
        self._tokenizer = tokenizer
        self._splitter = splitter
        self._text = TextStream(tokenizer, request.prompt, stop_strings)
        self._with_log_probs = with_log_probs
        self._tokens_read = 0

    def read_update(self) -> ChoiceUpdate:
        """Reads the request's new tokens, up to any stop string. After one, the caller aborts the request."""
        request, stream = self.request, self._text
        first, first_scored, text = self._tokens_read, len(stream.offsets), ""
        if any(map(math.isnan, request.log_probs[first:])):
            raise FloatingPointError("The model's logits are not finite. Try a wider --dtype.")
        while self._tokens_read < len(request.token_ids) and not stream.has_stopped:
            self._tokens_read += 1
            if request.finish_reason != "stop" or self._tokens_read < len(request.token_ids):
                text += stream.add(request.token_ids[self._tokens_read - 1])
        if request.finish_reason:
            text += stream.finish()
        reason: str | None = "stop" if stream.has_stopped else request.finish_reason
        part = ReplyPart(content=text)
        if self._splitter:
            part = self._splitter.add(text, is_last=bool(reason), is_cut=reason != "stop")
        self.finish_reason = "tool_calls" if part.tool_calls and reason == "stop" else reason
        places = range(first_scored, len(stream.offsets))
        scored = list(map(self._scored_token, places)) if self._with_log_probs else None
        return ChoiceUpdate(self._index, part, scored, self._tokens_read - first, self.finish_reason)

    def _scored_token(self, place: int) -> ScoredToken:
        request = self.request
        top = request.top_log_probs[place].items() if request.top_k_reported else ()
        own, *others = (
            TokenLogProb(token_bytes(self._tokenizer, token), max(log_prob, _LEAST_LOG_PROB))
            for token, log_prob in [(request.token_ids[place], request.log_probs[place]), *top]
        )
        return ScoredToken(own, self._text.offsets[place], others)
