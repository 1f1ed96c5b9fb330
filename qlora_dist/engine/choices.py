"""The probabilities of a few given answers to a prompt, from one pass over the prompt and a trie of the answers."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.data.render.choices import ChoicePrompt
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.kernels.head import HeadFunction
from qlora_dist.kernels.registry import Kernel
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.skeleton import find_batching_obstacle

logger = logging.getLogger(__name__)

# Each choice holds a copy of its prompt on the host, so only this many tokens are laid out at a time.
_TOKENS_AT_A_TIME = 2**23
_FEWEST_TOKENS_IN_A_TRIE = 1024


class _ChoiceGroup(ExampleGroup):
    """A prompt with each of some choices."""

    is_trie = True


def choice_probabilities(
    engine: EngineCore, prompts: Sequence[ChoicePrompt], before_pass: BeforePass = lambda: None
) -> list[np.ndarray]:
    """For each prompt, the probability of each choice's tokens, normalised over its choices. All ranks call this."""
    return [
        torch.from_numpy(np.array([it.sum() for it in choices])).softmax(0).numpy()
        for choices in choice_log_probs(engine, prompts, before_pass)
    ]


def choice_log_probs(
    engine: EngineCore,
    prompts: Sequence[ChoicePrompt],
    before_pass: BeforePass,
    head_function: Callable[[Sequence[ExampleGroup]], HeadFunction | None] = lambda _: None,
) -> Iterator[list[np.ndarray]]:
    """Yields for each prompt its choices' tokens' log-probabilities, or what `head_function` gives."""
    shares = bool(prompts) and _shares_prompt(engine.plan, prompts)
    for portion in _portions(prompts, engine.ranks.world_size):
        # With no gradient a token takes far less memory. The limit holds the longest example, so a prompt
        # is at most half of any pass.
        most = max(2 * engine.plan.step.limit.tokens, _FEWEST_TOKENS_IN_A_TRIE) if shares else 0
        orders = [[place for _, place in sorted(zip(it.choices, itertools.count()))] for it in portion]
        groups = [
            group
            for prompt, order in zip(portion, orders, strict=True)
            for group in _tries(prompt.ids, [prompt.choices[place] for place in order], most)
        ]
        with engine.model.base_matmul.exact():
            by_group = engine.log_probs(groups, before_pass, head_function=head_function)
        log_probs, start = torch.cat(by_group).double().numpy(), 0
        for prompt, order in zip(portion, orders, strict=True):
            found = {}
            for place in order:
                found[place] = log_probs[start : (start := start + len(prompt.choices[place]))]
            yield [found[place] for place in range(len(order))]


def lengths_for_choices(
    lengths: DataLengths, prompts: Sequence[ChoicePrompt], *, trains: bool = False
) -> DataLengths:
    """Plans for each prompt with its longest choice. Unless the engine `trains`, a row counts with all of them."""
    longest = max([lengths.longest, *(it.longest for it in prompts)])
    row = max([lengths.row, *(it.longest if trains else it.tokens for it in prompts)])
    return dataclasses.replace(lengths, longest=longest, row=row)


def warn_if_prompts_are_repeated(plan: EnginePlan, prompts: Sequence[ChoicePrompt]) -> None:
    if prompts and not _shares_prompt(plan, prompts):
        logger.warning(
            "Here the choices can't share their prompt, so it is computed once for each of up to"
            f" {max(len(it.choices) for it in prompts):,}. The probabilities are the same, and take longer."
        )


def _shares_prompt(plan: EnginePlan, prompts: Sequence[ChoicePrompt]) -> bool:
    longest = max(it.longest for it in prompts)
    meta_model = plan.meta_model
    return Kernel.PREFIX_TREE in meta_model.kernels and not find_batching_obstacle(
        meta_model.bare.config, longest
    )


def _portions(prompts: Sequence[ChoicePrompt], world_size: int) -> Iterator[list[ChoicePrompt]]:
    portion: list[ChoicePrompt] = []
    tokens = 0
    for prompt in prompts:
        portion.append(prompt)
        tokens += prompt.longest * len(prompt.choices)
        if tokens >= _TOKENS_AT_A_TIME and len(portion) % world_size == 0:
            yield portion
            portion, tokens = [], 0
    if portion:
        yield portion


def _tries(prompt: Sequence[int], choices: Sequence[Sequence[int]], most: int) -> Iterator[ExampleGroup]:
    """Groups the sorted choices into tries that have up to `most` tokens with the prompt, or else one choice."""
    ids = np.array(prompt, np.int64)
    unsupervised = np.full(len(ids), IGNORE_LABEL, np.int64)
    examples: list[Example] = []
    tokens = len(ids)
    for before, choice in itertools.pairwise([(), *choices]):
        shared = next((at for at, (a, b) in enumerate(zip(before, choice, strict=False)) if a != b), 0)
        own = max(1, len(choice) - 1 - shared)
        if examples and tokens + own > most:
            yield _ChoiceGroup((), tuple(examples))
            examples, tokens, own = [], len(ids), len(choice) - 1
        whole = np.array(choice, np.int64)
        # The end of the turn is only predicted, and needn't be computed.
        examples.append(Example(np.concatenate([ids, whole[:-1]]), np.concatenate([unsupervised, whole])))
        tokens += own
    yield _ChoiceGroup((), tuple(examples))
