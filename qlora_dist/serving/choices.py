"""One choice of a response: a completion, and what its new tokens add to the text, the calls and the logprobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from qlora_dist.generation.sampling import Request
from qlora_dist.serving.replies import ReplyPart, ReplySplitter
from qlora_dist.serving.text import TextStream, token_bytes

# OpenAI's figure for a token that is out of the question. JSON has no infinity.
_LEAST_LOG_PROB = -9999.0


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
