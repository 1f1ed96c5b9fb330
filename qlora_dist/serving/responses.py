"""Writes a job's updates in OpenAI's shapes: as chunks of a stream, or as one response."""

import secrets
import string
import time
from collections.abc import Iterator, Sequence

from qlora_dist.data.parse.values import json_text
from qlora_dist.generation.tool_calls import ToolCall
from qlora_dist.serving.choices import ChoiceUpdate, ReplyPart, ScoredToken, TokenLogProb
from qlora_dist.serving.jobs import Job
from qlora_dist.serving.protocol import ChatRequest, JsonObject


class ResponseWriter:
    """Writes the response to one request."""

    def __init__(self, job: Job, model_name: str) -> None:
        self._job = job
        self._is_chat = isinstance(job.asked, ChatRequest)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._completion_tokens = 0

    def opening_chunks(self) -> Iterator[JsonObject]:
        for index in range(len(self._job.choices)) if self._is_chat else ():
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def chunks(self, update: ChoiceUpdate) -> Iterator[JsonObject]:
        """An update's chunk, unless it has nothing to say."""
        self._completion_tokens += update.tokens
        if update.part != ReplyPart() or update.scored or update.finish_reason:
            yield self._chunk([self._choice(update)])

    def closing_chunks(self) -> Iterator[JsonObject]:
        if self._job.asked.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def whole(self, updates: Sequence[ChoiceUpdate]) -> JsonObject:
        """The response of a request that isn't streamed, from all its updates."""
        self._completion_tokens = sum(it.tokens for it in updates)
        by_choice: list[list[ChoiceUpdate]] = [[] for _ in self._job.choices]
        for update in updates:
            by_choice[update.index].append(update)
        return self._head | {
            "object": "chat.completion" if self._is_chat else "text_completion",
            "choices": [self._choice(_join_updates(it)) for it in by_choice],
            "usage": self._usage(),
        }

    def _chunk(self, choices: list[JsonObject]) -> JsonObject:
        usage = {"usage": None} if self._job.asked.stream_options.include_usage else {}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | usage

    def _usage(self) -> JsonObject:
        prompt, completion = self._job.prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _choice(self, update: ChoiceUpdate) -> JsonObject:
        part, scored = update.part, update.scored
        choice: JsonObject = {"index": update.index, "finish_reason": update.finish_reason, "logprobs": None}
        if scored is not None:
            choice["logprobs"] = _chat_log_probs(scored) if self._is_chat else _completion_log_probs(scored)
        if not self._is_chat:
            return choice | {"text": part.content}
        calls = list(map(_tool_call, part.tool_calls))
        if self._job.asked.stream:
            calls = [{"index": index, **it} for index, it in enumerate(calls)]
        fields = {"content": part.content, "reasoning_content": part.reasoning, "tool_calls": calls}
        said = {name: it for name, it in fields.items() if it}
        if self._job.asked.stream:
            return choice | {"delta": said}
        return choice | {
            "message": {"role": "assistant", "content": None if calls else "", "refusal": None} | said
        }


def _join_updates(updates: Sequence[ChoiceUpdate]) -> ChoiceUpdate:
    last = updates[-1]
    part = ReplyPart(
        "".join(it.part.reasoning for it in updates),
        "".join(it.part.content for it in updates),
        last.part.tool_calls,
    )
    scored = None if last.scored is None else [token for it in updates for token in it.scored or ()]
    return ChoiceUpdate(last.index, part, scored, sum(it.tokens for it in updates), last.finish_reason)


def _tool_call(call: ToolCall) -> JsonObject:
    # Mistral's templates take back only an id of nine letters and digits.
    identity = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": json_text(call.arguments)}
    return {"id": identity, "type": "function", "function": function}


def _token_text(token: TokenLogProb) -> str:
    return token.content.decode(errors="backslashreplace")


def _chat_log_probs(scored: Sequence[ScoredToken]) -> JsonObject:
    def entry(token: TokenLogProb) -> JsonObject:
        return {"token": _token_text(token), "logprob": token.log_prob, "bytes": list(token.content)}

    content = [entry(it.own) | {"top_logprobs": list(map(entry, it.top))} for it in scored]
    return {"content": content, "refusal": None}


def _completion_log_probs(scored: Sequence[ScoredToken]) -> JsonObject:
    return {
        "tokens": [_token_text(it.own) for it in scored],
        "token_logprobs": [it.own.log_prob for it in scored],
        "top_logprobs": [{_token_text(top): top.log_prob for top in (*it.top, it.own)} for it in scored],
        "text_offset": [it.offset for it in scored],
    }
