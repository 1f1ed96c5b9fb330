"""Rollouts: completions of a prompt, sampled from the engine turn by turn while the model calls tools."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.grpo import GRPOSettings
from qlora_dist.data.cache import IGNORE_LABEL, Example, PromptRecord, TokenizedDataset
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.read.files import row_location
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.eval.metrics import EvalPrompt
from qlora_dist.generation.decode import completion_text
from qlora_dist.generation.sampling import Request
from qlora_dist.generation.tool_calls import ToolCall
from qlora_dist.rl.calls import CallRunner
from qlora_dist.rl.tools import Toolbox, call_message, result_messages


@dataclass(frozen=True)
class PromptRow:
    """A row's tokenised prompt, with what its rewards get."""

    ids: list[int]
    record: PromptRecord
    place: str
    """Its file and line."""

    def as_eval_prompt(self) -> EvalPrompt:
        record = self.record
        return EvalPrompt(
            self.place, dict(record.columns), self.ids, record.expected or "", 0, record.closing
        )


def read_prompt_rows(
    data: PreparedData, store: TokenizedDataset, indices: Iterable[int]
) -> Iterator[PromptRow]:
    """Reads these examples of one of the data's stores."""
    indices = list(indices)
    for index, record in zip(indices, store.prompt_records(indices), strict=True):
        path = data.sources[store.origins["source"][index]].source.files[record.file]
        yield PromptRow(store[index].input_ids.tolist(), record, row_location(path, record.number))


@dataclass
class Rollout:
    """A completion, by the very ids that were sampled, with those of its tools' results between them."""

    token_ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Of the sampled tokens, at the temperature."""
    entropy: float = 0.0
    """Summed over the sampled tokens."""
    messages: list[Message] = field(default_factory=list)
    """The assistant's and the tools', without special tokens."""
    answer: str = ""
    """The last turn, with any special tokens but its stop token."""
    stopped: bool = False
    """Whether the model ended it, and no limit did."""
    tool_calls: int = 0
    tool_failures: int = 0

    def for_rewards(self) -> dict[str, Any]:
        """The fields that a reward depends on, for a JSON file."""
        return {name: vars(self)[name] for name in ("token_ids", "messages", "answer", "stopped")}

    def as_example(self, prompt: list[int]) -> Example:
        ids = np.array(prompt + self.token_ids)
        return Example(ids, np.where([False] * len(prompt) + self.is_sampled, ids, IGNORE_LABEL))


@dataclass
class _Episode:
    """A rollout that is still being written."""

    row: PromptRow
    rollout: Rollout
    seed: int
    limit: int
    """The most tokens that its completion may have."""


@dataclass(frozen=True)
class RolloutSampler:
    """Completes prompts with the live weights. All ranks call it together, and get the same rollouts."""

    settings: GRPOSettings
    tokenizer: PreTrainedTokenizerBase
    max_length: int
    """Of a prompt with its completion."""
    runner: CallRunner
    toolbox: Toolbox | None = None
    image_token_id: int | None = None
    """If there are images, their placeholder. It is never sampled, since no image would fill it."""

    def sample(
        self, engine: EngineCore, rows: Sequence[PromptRow], seed: Sequence[int], before_pass: BeforePass
    ) -> list[list[Rollout]]:
        """A group for each prompt. A rollout's randomness comes from `seed` and its place in the batch alone."""
        count = self.settings.num_generations
        repeated = [row for row in rows for _ in range(count)]
        seeds = [xxhash.xxh3_64_intdigest(repr((*seed, place)).encode()) for place in range(len(repeated))]
        rollouts = self._complete(engine, repeated, seeds, self.settings.max_completion_length, before_pass)
        return [rollouts[start : start + count] for start in range(0, len(rollouts), count)]

    def greedy(
        self, engine: EngineCore, rows: Sequence[PromptRow], max_new_tokens: int, before_pass: BeforePass
    ) -> list[Rollout]:
        return self._complete(engine, rows, None, max_new_tokens, before_pass)

    def text(self, rollout: Rollout) -> str:
        """A completion as it is shown: one turn as its rewards get it, and several with the tokens between them."""
        if len(rollout.messages) == 1 and not self.toolbox:
            return rollout.messages[0]["content"]
        return self.tokenizer.decode(rollout.token_ids[: -1 if rollout.stopped else None])

    def _complete(
        self,
        engine: EngineCore,
        rows: Sequence[PromptRow],
        seeds: Sequence[int] | None,
        max_new_tokens: int,
        before_pass: BeforePass,
    ) -> list[Rollout]:
        episodes = unfinished = [
            _Episode(row, Rollout(), seed, min(max_new_tokens, self.max_length - len(row.ids)))
            for row, seed in zip(rows, seeds or [0] * len(rows), strict=True)
        ]
        turn = 0
        # One round for all turns, so that each finds the one before in the KV cache.
        with engine.sampling(len(episodes), before_pass) as complete:
            while unfinished:
                requests = [self._next_request(it, turn, is_greedy=seeds is None) for it in unfinished]
                complete(requests)
                calls = [
                    self._add_turn(it.rollout, own) for it, own in zip(unfinished, requests, strict=True)
                ]
                calling = [(it, own) for it, own in zip(unfinished, calls, strict=True) if own]
                is_last = turn == self.settings.max_tool_calling_iterations
                unfinished = self._answer_calls(calling) if calling and not is_last else []
                turn += 1
        return [it.rollout for it in episodes]

    def _next_request(self, episode: _Episode, turn: int, *, is_greedy: bool) -> Request:
        so_far, settings = episode.rollout.token_ids, self.settings
        request = Request(episode.row.ids + so_far, episode.limit - len(so_far))
        if not is_greedy:
            request.temperature, request.top_p, request.is_policy = settings.temperature, settings.top_p, True
            request.seed = xxhash.xxh3_64_intdigest(b"%d" % turn, seed=episode.seed)
        if self.image_token_id is not None:
            request.logits_processor = functools.partial(_forbid_token, self.image_token_id)
        return request

    def _add_turn(self, rollout: Rollout, request: Request) -> list[ToolCall]:
        """Appends a sampled turn, and returns its calls."""
        rollout.token_ids += request.token_ids
        rollout.is_sampled += [True] * len(request.token_ids)
        rollout.log_probs += request.log_probs
        rollout.entropy += sum(request.entropies)
        rollout.stopped = request.finish_reason == "stop"
        rollout.answer = completion_text(self.tokenizer, request)
        text, calls = self.toolbox.parse(rollout.answer) if self.toolbox and rollout.stopped else ("", [])
        if calls:
            # Numbers among its arguments are no answer.
            rollout.answer = ""
            rollout.messages.append(call_message(text, calls))
        else:
            ids = request.token_ids[: -1 if rollout.stopped else None]
            content = self.tokenizer.decode(ids, skip_special_tokens=True)
            rollout.messages.append({"role": "assistant", "content": content})
        return calls

    def _answer_calls(self, calling: Sequence[tuple[_Episode, list[ToolCall]]]) -> list[_Episode]:
        """Runs the tools, and returns the episodes that have room to go on after their results."""
        assert self.toolbox
        everyone = [self.toolbox.call(call, it.row.place) for it, calls in calling for call in calls]
        returned = iter(self.runner.run(everyone))
        going_on = []
        for episode, calls in calling:
            rollout, results = episode.rollout, [next(returned) for _ in calls]
            rollout.tool_calls += len(calls)
            rollout.tool_failures += sum(it.has_failed for it in results)
            ids = self.toolbox.encode_results(calls, results)
            if len(rollout.token_ids) + len(ids) >= episode.limit:
                rollout.stopped = False
                continue
            rollout.token_ids += ids
            rollout.is_sampled += [False] * len(ids)
            rollout.messages += result_messages(calls, results)
            going_on.append(episode)
        return going_on


def _forbid_token(token: int, logits: Tensor, _completion: Sequence[int]) -> Tensor:
    return logits.masked_fill(torch.arange(len(logits), device=logits.device) == token, -torch.inf)
