"""Answers the requests of lm-evaluation-harness on the engine. All ranks call it with the same, and get the same."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from qlora_dist.data.batch import DUMMY_EXAMPLE
from qlora_dist.data.cache import IGNORE_LABEL
from qlora_dist.engine.choices import choice_log_probs
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.errors import InputError
from qlora_dist.eval.task_requests import GenerationRequest, TaskAnswers, TaskRequests
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.kernels.attention import to_device
from qlora_dist.kernels.greedy_head import LogProbsAndGreedy
from qlora_dist.losses.base import ExampleGroup


def answer_tasks(
    engine: EngineCore, requests: TaskRequests, tokenizer: PreTrainedTokenizerBase, before_pass: BeforePass
) -> TaskAnswers:
    """Scores the continuations, and completes the prompts. A base and its adapter get the same random numbers."""

    def head_function(groups: Sequence[ExampleGroup]) -> LogProbsAndGreedy:
        labels = np.concatenate(
            [DUMMY_EXAMPLE.labels, *(it.labels for group in groups for it in group.examples)]
        )
        return LogProbsAndGreedy(to_device(labels[labels != IGNORE_LABEL], engine.ranks.device.torch))

    scored = [
        [(float(it[:, 0].sum()), bool(it[:, 1].all())) for it in choices]
        for choices in choice_log_probs(engine, requests.scored, before_pass, head_function)
    ]
    seeds = sample_seeds(engine.plan.settings.optimizer.seed, (it.prompt for it in requests.generated))
    completed = engine.sample(
        [_decoding_request(it, seed, tokenizer) for it, seed in zip(requests.generated, seeds, strict=True)]
    )
    log_probs = [
        *(total for choices in scored for total, _ in choices),
        *(sum(it.log_probs) for it in completed),
    ]
    if np.isnan(log_probs).any():
        raise InputError(
            "The model's probabilities are not numbers, so its scores would mean nothing.",
            "Try a wider --dtype, or an earlier checkpoint.",
        )
    cut_off = sum(it.finish_reason == "length" for it in completed)
    return TaskAnswers(scored, [it.token_ids for it in completed], cut_off)


def _decoding_request(asked: GenerationRequest, seed: int, tokenizer: PreTrainedTokenizerBase) -> Request:
    is_plain = asked.repetition_penalty == 1 and not asked.top_k
    return Request(
        asked.prompt,
        asked.max_new_tokens,
        asked.temperature,
        asked.top_p,
        seed,
        logits_processor=None if is_plain else functools.partial(_process_logits, asked),
        is_complete=_ends_in_any(asked.until, tokenizer),
    )


def _ends_in_any(stops: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> Callable[[Sequence[int]], bool]:
    # A token has a byte or more. Two more, since a text's first token may lose its space in decoding.
    window = 2 + max((len(it.encode()) for it in stops), default=0)

    def has_stop_string(token_ids: Sequence[int]) -> bool:
        ending = tokenizer.decode(token_ids[-window:])
        return any(it in ending for it in stops)

    return has_stop_string


def _process_logits(asked: GenerationRequest, logits: Tensor, so_far: Sequence[int]) -> Tensor:
    """The repetition penalty and top_k, as transformers defines them."""
    if asked.repetition_penalty != 1:
        seen = to_device(np.unique([*asked.prompt, *so_far]), logits.device)
        own = logits[seen]
        lowered = torch.where(own < 0, own * asked.repetition_penalty, own / asked.repetition_penalty)
        logits = logits.index_copy(0, seen, lowered)
    if 0 < asked.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(asked.top_k).values[-1], -torch.inf)
    return logits
