"""The held-out rows that the report shows: prompts with their completions, or pairs with their rewards."""

import functools
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.data.cache import IGNORE_LABEL, Example, ImageStore, TokenizedDataset
from qlora_dist.data.images import decode_with_images
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.eval.eval_set import EvalSet
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.losses.reward import as_scored_example
from qlora_dist.memory.step_plan import plan_generation
from qlora_dist.rl.rollout import read_prompt_rows
from qlora_dist.runtime.logs import escape_control_chars

BASE_COMPLETIONS_FILE = "first_answers.json"
_CANDIDATES = 64
_SAMPLE_MAX_NEW_TOKENS = 128
_OPENING_TOKENS = 32


@dataclass
class ReportSample:
    """A held-out prompt that the report shows, with its completions before and after training."""

    prompt: list[int]
    expected: list[int]
    before: list[int] | None = None
    after: list[int] | None = None
    max_new_tokens: int | None = None
    """If not given, it follows from the expected answers."""


def choose_report_samples(
    engine: EnginePlan, data: PreparedData, eval_set: EvalSet | None
) -> list[ReportSample]:
    """Chooses the shortest of the first prompts. Side by side they take no more tokens than a micro-batch."""
    settings, held_out, count = engine.settings, data.eval, engine.settings.run.report_prompts
    if held_out is None or settings.model.has_score_head:
        return []
    most_tokens = min(
        engine.step.limit.tokens, plan_generation(engine.step, engine.meta_model, 0).cached_tokens
    )
    firsts = np.flatnonzero(~held_out.is_bad)[: max(count, _CANDIDATES)].tolist()
    if settings.objective.samples:
        limit = eval_set.max_new_tokens if eval_set else settings.grpo.max_completion_length
        encode = functools.partial(engine.source.tokenizer, add_special_tokens=False)
        candidates = [
            ReportSample(row.ids, encode(row.record.expected or "").input_ids, max_new_tokens=limit)
            for row in read_prompt_rows(data, held_out, firsts)
        ]
    else:
        candidates = [_sample_from_first_turn(held_out[index]) for index in firsts]
    distinct = {tuple(sample.prompt): sample for sample in candidates}
    shortest = sorted(distinct.values(), key=lambda sample: len(sample.prompt))[:count]
    return [
        sample for rows, sample in enumerate(shortest, start=1) if rows * len(sample.prompt) <= most_tokens
    ]


def _sample_from_first_turn(example: Example) -> ReportSample:
    ids, is_supervised = example.input_ids.tolist(), example.labels != IGNORE_LABEL
    start = int(is_supervised.argmax())
    if start <= 1:  # Nothing marks a prompt, so the text's opening serves as one.
        start = max(1, min(_OPENING_TOKENS, len(ids) // 2))
        while start < len(ids) - 1 and not is_supervised[start] and min(ids) < 0:
            start += 1  # To the image's end.
    length = int(np.append(is_supervised[start:], False).argmin())
    return ReportSample(ids[:start], ids[start : start + length])


def sample_max_new_tokens(samples: list[ReportSample]) -> int:
    return min(_SAMPLE_MAX_NEW_TOKENS, max(it.max_new_tokens or 8 + 2 * len(it.expected) for it in samples))


def serialize_base_completions(samples: list[ReportSample]) -> bytes:
    """The completions before training, for the checkpoints: after a resume the untrained model is gone."""
    return json.dumps([{"prompt": it.prompt, "answer": it.before} for it in samples if it.before]).encode()


def load_base_completions(samples: list[ReportSample], checkpoint: Path) -> None:
    if (path := checkpoint / BASE_COMPLETIONS_FILE).exists():
        known = {tuple(it["prompt"]): it["answer"] for it in json.loads(path.read_bytes())}
        for sample in samples:
            sample.before = known.get(tuple(sample.prompt))


@dataclass(frozen=True)
class DisplayedCompletion:
    """A completion as the report shows it."""

    text: str
    is_cut_off: bool = False


@dataclass(frozen=True)
class SampleComparison:
    """A held-out prompt with its expected answer, and the completions before and after training."""

    prompt: str
    expected: DisplayedCompletion
    before: DisplayedCompletion | None
    after: DisplayedCompletion | None
    thumbnails: Sequence[str] = ()


def decode_report_sample(
    sample: ReportSample, tokenizer: PreTrainedTokenizerBase, stops: Collection[int], image_store: ImageStore
) -> SampleComparison:
    def in_words(tokens: list[int]) -> DisplayedCompletion:
        has_stopped = bool(tokens) and tokens[-1] in stops
        text = decode_completion(tokenizer, sample.prompt, tokens[:-1] if has_stopped else tokens)
        return DisplayedCompletion(escape_control_chars(text), is_cut_off=not has_stopped)

    return SampleComparison(
        prompt=escape_control_chars(decode_with_images(tokenizer, sample.prompt)),
        thumbnails=image_store.thumbnail_urls(sample.prompt),
        expected=DisplayedCompletion(in_words(sample.expected).text),
        before=in_words(sample.before) if sample.before else None,
        after=in_words(sample.after) if sample.after else None,
    )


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
    firsts = range(0, min(len(held_out), 2 * max(count, _CANDIDATES)), 2)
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
