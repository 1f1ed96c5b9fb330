"""A few held-out prompts, answered before and after training for the report."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qlora_dist.data.cache.store import IGNORE_LABEL, Example, TokenStore

ANSWERS_FILE = "first_answers.json"
_CANDIDATES = 64
_MOST_NEW_TOKENS = 128
_OPENING_TOKENS = 32


@dataclass
class Sample:
    prompt: list[int]
    expected: list[int]
    before: list[int] | None = None
    after: list[int] | None = None


def choose_samples(held_out: TokenStore | None, count: int, most_tokens: int) -> list[Sample]:
    """The shortest of the first prompts. Side by side they take no more tokens than a micro-batch."""
    if held_out is None:
        return []
    firsts = np.flatnonzero(~held_out.is_bad)[: max(count, _CANDIDATES)].tolist()
    candidates = (_first_turn(held_out[index]) for index in firsts)
    distinct = {tuple(sample.prompt): sample for sample in candidates}
    shortest = sorted(distinct.values(), key=lambda sample: len(sample.prompt))[:count]
    return [
        sample for rows, sample in enumerate(shortest, start=1) if rows * len(sample.prompt) <= most_tokens
    ]


def _first_turn(example: Example) -> Sample:
    ids, is_supervised = example.input_ids.tolist(), example.labels != IGNORE_LABEL
    start = int(is_supervised.argmax())
    if start <= 1:  # Nothing marks a prompt, so the text's opening serves as one.
        start = max(1, min(_OPENING_TOKENS, len(ids) // 2))
        while start < len(ids) - 1 and not is_supervised[start] and min(ids) < 0:
            start += 1  # To the picture's end.
    length = int(np.append(is_supervised[start:], False).argmin())
    return Sample(ids[:start], ids[start : start + length])


def room_to_answer(samples: list[Sample]) -> int:
    return min(_MOST_NEW_TOKENS, 8 + 2 * max(len(sample.expected) for sample in samples))


def first_answers_bytes(samples: list[Sample]) -> bytes:
    """For the checkpoints: after a resume the untrained model is gone."""
    return json.dumps([{"prompt": it.prompt, "answer": it.before} for it in samples if it.before]).encode()


def recall_first_answers(samples: list[Sample], checkpoint: Path) -> None:
    if (path := checkpoint / ANSWERS_FILE).exists():
        known = {tuple(it["prompt"]): it["answer"] for it in json.loads(path.read_bytes())}
        for sample in samples:
            sample.before = known.get(tuple(sample.prompt))
