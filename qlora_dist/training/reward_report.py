"""The held-out pairs that a reward run's report shows, each with its two rewards."""

import os
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from qlora_dist.data.cache import IGNORE_LABEL, TokenizedDataset
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.losses.reward import as_scored_example
from qlora_dist.runtime.logs import escape_control_chars

_CANDIDATE_PAIRS = 64


@dataclass(frozen=True)
class RewardedPair:
    """A held-out pair as the report shows it: its prompt, then the chosen and the rejected answer with its reward."""

    prompt: str
    answers: list[tuple[str, float]]


def reward_report_pairs(
    engine: EngineCore,
    held_out: TokenizedDataset,
    count: int,
    tokenizer: PreTrainedTokenizerBase,
    before_pass: BeforePass,
) -> list[RewardedPair]:
    """Scores the shortest of the first pairs with the live model. All ranks call this."""
    firsts = range(0, min(len(held_out), 2 * max(count, _CANDIDATE_PAIRS)), 2)
    shortest = sorted(firsts, key=lambda first: held_out.lengths[first : first + 2].sum())[:count]
    pairs = [(held_out[first], held_out[first + 1]) for first in shortest]
    groups = [
        ExampleGroup((), tuple(as_scored_example(it.input_ids, tokenizer.pad_token_id) for it in pair))
        for pair in pairs
    ]
    with engine.model.base_matmul.exact():
        rewards = engine.log_probs(groups, before_pass)
    shown = []
    for pair, own in zip(pairs, rewards, strict=True):
        texts = [tokenizer.decode(it.input_ids.tolist()) for it in pair]
        start = int((pair[0].labels != IGNORE_LABEL).argmax())
        prompt = os.path.commonprefix([tokenizer.decode(pair[0].input_ids[:start].tolist()), *texts])  # noqa: RUF071
        answers = (escape_control_chars(it[len(prompt) :]) for it in texts)
        shown.append(
            RewardedPair(escape_control_chars(prompt), list(zip(answers, own.tolist(), strict=True)))
        )
    return shown
