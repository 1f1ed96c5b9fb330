"""The one loop that answers prompts, a token at a time. Each rank takes its share of them, under any strategy."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import TopPLogitsWarper

from qlora_dist.data.batch.prefix_tree import common_prefix
from qlora_dist.data.pictures.keys import keys_in
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.planning.answers import AnswerLimit
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.step.continuations import Continuations, PaddedContinuations, TreeContinuations

Method = Literal["tree", "padded", "uncached"]
ChooseTokens = Callable[[Tensor, Sequence[int]], list[int]]
"""From logits [rows, vocabulary] and the number of each row's prompt, to tokens."""


@dataclass(frozen=True)
class Decoding:
    """How a model answers. But for near ties, only `stops` and `context` change an answer."""

    method: Method
    limit: AnswerLimit
    stops: Collection[int]
    context: int | None = None

    def by(self, method: Method) -> "Decoding":
        """The same by another method. Without a KV cache, prompts go one at a time."""
        return replace(
            self, method=method, limit=replace(self.limit, rows=1) if method == "uncached" else self.limit
        )

    def begin(self, prompts: Sequence[Sequence[int]], room: int, device: torch.device) -> Continuations:
        if self.method == "tree":
            return TreeContinuations(prompts, room, self.limit.pass_tokens, device)
        return PaddedContinuations(prompts, use_cache=self.method == "padded")


def likeliest(logits: Tensor, numbers: Sequence[int]) -> list[int]:
    return logits.argmax(dim=-1).tolist()


class Sampler:
    """Each prompt draws from a generator of its own, on the host, so no batch, rank or device changes its answer."""

    def __init__(self, temperature: float, top_p: float, seeds: Sequence[int]) -> None:
        self._temperature = temperature
        self._top_p = top_p
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __call__(self, logits: Tensor, numbers: Sequence[int]) -> list[int]:
        logits = logits.cpu() / self._temperature
        kept = TopPLogitsWarper(self._top_p)(None, logits) if self._top_p < 1 else logits
        return [
            int(torch.multinomial(row, 1, generator=self._generators[number]))
            for row, number in zip(kept.softmax(dim=-1), numbers, strict=True)
        ]


@torch.no_grad()
def decode(
    strategy: Strategy,
    prompts: Sequence[Sequence[int]],
    decoding: Decoding,
    most_tokens: int,
    choose: ChooseTokens = likeliest,
    pause: Callable[[], object] = lambda: None,
    expect: Callable[[Iterable[int]], object] = lambda _: None,
) -> list[list[int]]:
    """All ranks call this, and get all answers, each with its stop token if it reached one.

    `expect` is told which pictures this rank will need.
    """
    ranks = strategy.ranks

    def any_rank_works(this_one: bool) -> bool:
        pause()
        return bool(ranks.max(this_one)[0])

    def forward(batch: Continuations) -> Tensor:
        any_rank_works(True)
        return strategy.forward(batch)

    def likeness(number: int) -> list[int]:
        return list(prompts[number]) if decoding.method == "tree" else [len(prompts[number])]

    own = sorted(range(len(prompts)), key=likeness)[ranks.rank :: ranks.world_size]
    expect(key for number in own for key in keys_in(prompts[number]))
    answers: dict[int, list[int]] = {}
    with tqdm(desc="Answering", total=len(own), leave=False, delay=2, disable=not shows_bars()) as bar:
        for numbers, room in _batches(prompts, own, decoding, most_tokens):
            batch = decoding.begin([prompts[number] for number in numbers], room, ranks.device.torch)
            answers |= _answer_batch(batch, numbers, room, decoding.stops, choose, forward)
            del batch  # Or two caches would be alive at once.
            bar.update(len(numbers))
    # A sharded model needs every rank in every pass.
    while any_rank_works(False):
        strategy.forward(decoding.begin([[0, 0]], 1, ranks.device.torch))
    answers = {number: answer for theirs in ranks.gather(answers) for number, answer in theirs.items()}
    return [answers[number] for number in range(len(prompts))]


def _answer_batch(
    batch: Continuations,
    numbers: list[int],
    room: int,
    stops: Collection[int],
    choose: ChooseTokens,
    forward: Callable[[Continuations], Tensor],
) -> dict[int, list[int]]:
    answers: dict[int, list[int]] = {number: [] for number in numbers}
    logits = torch.cat([forward(batch) for _ in range(batch.first_passes)])
    for length in range(1, room + 1):
        for row, number, token in zip(batch.rows, numbers, choose(logits, numbers), strict=True):
            row.append(token)
            if length == 1 or answers[number][-1] not in stops:
                answers[number].append(token)
        unfinished = [row for row, number in enumerate(numbers) if answers[number][-1] not in stops]
        if not unfinished or length == room:
            break
        if batch.try_to_keep(unfinished):
            numbers = [numbers[row] for row in unfinished]
        logits = forward(batch)
    return answers


def _batches(
    prompts: Sequence[Sequence[int]], numbers: list[int], decoding: Decoding, most_tokens: int
) -> Iterator[tuple[list[int], int]]:
    """Each with the most tokens to add. A prompt near the context's end has less room, and cuts no other short."""
    limit = decoding.limit
    by_room: dict[int, list[int]] = {}
    for number in numbers:
        left = decoding.context - len(prompts[number]) if decoding.context else most_tokens
        by_room.setdefault(min(most_tokens, left), []).append(number)

    def fits(batch: list[int], room: int) -> bool:
        longest = max(len(prompts[number]) for number in batch)
        common = 0
        if decoding.method == "tree":
            # They are sorted, so all share what the first and the last do.
            common = common_prefix([np.array(prompts[number]) for number in (batch[0], batch[-1])])
        elif len(batch) * longest > limit.pass_tokens:
            return False
        cached = common + len(batch) * (longest - common + room + limit.state_tokens)
        return len(batch) <= limit.rows and cached <= limit.cached_tokens

    for room, waiting in by_room.items():
        batch: list[int] = []
        for number in waiting:
            if batch and not fits([*batch, number], room):
                yield batch, room
                batch = []
            batch.append(number)
        yield batch, room
