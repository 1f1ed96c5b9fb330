"""The micro-batch loop: the same sums over an update's examples, however the ranks share them."""

import contextlib
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.batch import MicroBatchLimit, split_into_micro_batches
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.images import image_keys_in
from qlora_dist.distributed.strategy import Strategy
from qlora_dist.engine.forward import BALANCE, LogProbModel, MicroBatch
from qlora_dist.generation import DecodingPlan, TokenSelector, generate_tokens, greedy
from qlora_dist.losses.base import ExampleGroup, Objective
from qlora_dist.models.quant_formats import DequantCacheLevel, set_dequant_cache
from qlora_dist.runtime.launch import StopRequested

logger = logging.getLogger(__name__)

_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 1000

# An evaluation is cut into parts of this many examples for each rank, so that splitting stays quick.
_EVALUATED_TOGETHER = 256
# The objective prepares this many as one update. It is the same on any layout, since a baseline depends on it.
_PREPARED_TOGETHER = 8192

Pause = Callable[[], object]
"""Called on all ranks together before each forward pass. It may raise, to give the work up."""


@dataclass
class LossScale:
    value: float
    good_updates: int = 0
    is_dynamic: bool = False

    @classmethod
    def of(cls, dtype: str, value: float | None, good_updates: int) -> "LossScale":
        """`value` and `good_updates` are a checkpoint's, or None and 0 in a new run."""
        is_dynamic = dtype == "float16"
        return cls(value or (_FIRST_SCALE if is_dynamic else 1.0), good_updates, is_dynamic)

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > 1

    def record(self, *, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self.is_dynamic and self.good_updates >= _GROWTH_INTERVAL:
            self.value, self.good_updates = 2 * self.value, 0


class RetryableOutOfMemory(Exception):
    """Raised on all ranks together, with the update's gradients dropped."""


@dataclass(frozen=True)
class Totals:
    """An update's loss and figures, left on the device until they are read."""

    objective: Objective
    denominators: Mapping[str, float]
    values: Tensor
    """The loss, then the objective's measured sums over their denominators, then any `others`."""
    others: Sequence[str] = ()

    def read(self) -> dict[str, float]:
        """A figure of which the update has nothing is left out."""
        loss, *means = self.values.tolist()
        named = dict(zip((*self.objective.measured, *self.others), means, strict=True))
        others = {name: named.pop(name) for name in self.others}
        own = {name: it for name, it in named.items() if self.denominators[name]}
        return {"loss": loss} | self.objective.conclude(own) | others


@dataclass
class StepEngine:
    scorer: LogProbModel
    strategy: Strategy
    objective: Objective
    limit: MicroBatchLimit
    loss_chunk_tokens: int
    seed: int = 0
    noise_alpha: float = 0.0
    has_dropout: bool = False
    turns_dropout_off: bool = False
    _keeps_stacks: bool = False

    def keep(self, kept: DequantCacheLevel) -> None:
        """From now on, keep this much of the base dequantised. With any, adapters are cast once an update too."""
        set_dequant_cache(self.scorer, kept)
        layout = self.strategy.layout
        self._keeps_stacks = kept != "nothing" and not (
            layout.shard_adapters or layout.traits.shards_adapters
        )

    def accumulate(
        self,
        store: TokenizedDataset,
        indices: Sequence[int],
        step: int,
        loss_scale: float,
        pause: Pause,
        upcoming: Sequence[int] = (),
    ) -> Totals:
        """Leave the update's gradient with the strategy. `upcoming` are the next update's examples."""
        ranks = self.strategy.ranks
        groups = self._prepared(store, indices, step, pause)
        others = [BALANCE] if self.scorer.balance else []
        denominators = self.objective.denominators(groups)
        denominators |= dict.fromkeys(others, sum(len(group.examples) for group in groups))
        self.scorer.train()
        if self.turns_dropout_off:
            self.scorer.model.eval()
        # Dropout then depends on nothing that came before, so a checkpoint needs no generator's state.
        torch.manual_seed(derive_seed(self.seed, step, ranks.rank))
        parts = [[groups[position] for position in part] for part in self._own_parts(groups)]
        if self.scorer.vision:
            later = self.objective.groups(store, upcoming)
            self._expect_images([*itertools.chain(*parts), *self._own_groups(later)])
        total = torch.zeros(
            1 + len(self.objective.measured) + len(others), dtype=torch.float32, device=ranks.device.torch
        )
        out_of_memory = False
        waits = self.strategy.waits
        with self.adapters_unchanged():
            for part in parts:
                with waits.timing():
                    pause()
                if out_of_memory:
                    continue
                self.strategy.begin_micro_batch(is_last=part is parts[-1])
                try:
                    total += self._add_gradient(part, denominators, step, loss_scale)
                except torch.OutOfMemoryError as error:
                    if not self.strategy.can_retry_update:
                        raise
                    logger.debug(f"This rank ran out of memory: {error}")
                    out_of_memory = True
        with waits.timing():
            if self.strategy.can_retry_update and ranks.max(out_of_memory)[0]:
                self.scorer.zero_grad()
                raise RetryableOutOfMemory
            ranks.sum(total).div_(self._sharing)
        if self.scorer.compiled:
            self.scorer.compiled.sync_check_result(ranks)
        # Ranks that hold the same weights must round them alike, if the optimizer rounds at random.
        torch.manual_seed(derive_seed(self.seed, step))
        return Totals(self.objective, denominators, total, others)

    def adapters_unchanged(self) -> contextlib.AbstractContextManager[None]:
        return self.scorer.stacks.caching() if self._keeps_stacks else contextlib.nullcontext()

    def _add_gradient(
        self, groups: list[ExampleGroup], denominators: dict[str, float], step: int, loss_scale: float
    ) -> Tensor:
        indices = [index for group in groups for index in group.indices] if self.noise_alpha else []
        balance = self.scorer.balance
        with balance.watching() if balance else contextlib.nullcontext():
            log_probs = self._forward(groups, [derive_seed(self.seed, step, index, 1) for index in indices])
        sums = self.objective.sums(log_probs, groups) if groups else {}
        shares = {name: value / (denominators[name] or 1) for name, value in sums.items()}
        # A rank with no group still needs a backward pass, to stay in step.
        zero = log_probs[:0].sum()
        figures = [shares.pop(name, zero) for name in self.objective.measured]
        loss = sum(shares.values(), start=zero)
        trained_on = loss
        if balance:
            # A rank with no group ran a filler, which counts for nothing.
            figures.append(balance.take_sum(self.strategy.sp_group) * bool(groups) / denominators[BALANCE])
            trained_on = loss + balance.coefficient * figures[-1]
        # The strategies average over ranks.
        self.strategy.backward(trained_on * self.strategy.ranks.world_size, loss_scale)
        return torch.stack([it.detach() for it in (loss, *figures)])

    @torch.no_grad()
    def evaluate(self, store: TokenizedDataset, pause: Pause = lambda: None) -> dict[str, float]:
        """The objective's loss and figures, with all of `store` as one update."""
        self.scorer.eval()
        denominators: Counter[str] = Counter()
        sums: list[tuple[str, Tensor]] = []
        for indices in _in_parts(store):
            groups = self._prepared(store, indices, 0, pause)
            denominators.update(self.objective.denominators(groups))
            for part in self._own_parts_of_many(groups):
                pause()
                own = [groups[position] for position in part]
                log_probs = self._forward(own)
                sums += self.objective.sums(log_probs, own).items() if own else []
        self.strategy.release()
        # Summed on the host, since not every device has float64.
        measured = self.objective.measured
        totals = torch.zeros(1 + len(measured), dtype=torch.float64)
        for name, value in sums:
            totals[1 + measured.index(name) if name in measured else 0] += value.item() / (
                denominators[name] or 1
            )
        return Totals(self.objective, denominators, self.strategy.ranks.sum(totals) / self._sharing).read()

    @torch.no_grad()
    def score(self, groups: Sequence[ExampleGroup], pause: Pause = lambda: None) -> list[Tensor]:
        """For each group, its supervised tokens' log-probabilities, on every rank's host."""
        self.scorer.eval()
        own: dict[int, Tensor] = {}
        for part in self._own_parts_of_many(groups):
            pause()
            log_probs = self._forward([groups[position] for position in part]).cpu()
            counts = [groups[position].supervised for position in part]
            own |= zip(part, map(torch.clone, log_probs.split(counts) if part else ()), strict=True)
        self.strategy.release()
        scores = {
            position: it for theirs in self.strategy.ranks.gather(own) for position, it in theirs.items()
        }
        return [scores[position] for position in range(len(groups))]

    def answer(
        self,
        prompts: Sequence[list[int]],
        decoding: DecodingPlan,
        most_tokens: int,
        pause: Pause,
        choose: TokenSelector = greedy,
    ) -> list[list[int]]:
        """The answers, each with its stop token if it reached one."""
        self.scorer.eval()
        try:
            with self.adapters_unchanged():
                answers = generate_tokens(
                    self.strategy, prompts, decoding, most_tokens, choose, pause, self._expect
                )
        except StopRequested:
            self.strategy.release()
            raise
        self.strategy.release()
        return answers

    def _prepared(
        self, store: TokenizedDataset, indices: Sequence[int], step: int, pause: Pause
    ) -> list[ExampleGroup]:
        score = functools.partial(self.score, pause=pause)
        return self.objective.prepare(self.objective.groups(store, indices), score, step)

    @property
    def shares_prefixes(self) -> bool:
        """Dropout and noise are drawn for each example, so in training they leave nothing to share."""
        is_random = self.scorer.training and (self.has_dropout or self.noise_alpha > 0)
        return self.scorer.can_share_prefixes and not is_random

    @property
    def image_tokens(self) -> int:
        """How many this rank's tower has computed so far."""
        return self.scorer.vision.tower.tokens_computed if self.scorer.vision else 0

    @property
    def _sharing(self) -> int:
        """So many ranks get the same micro-batch. Each has all its sums, and a part of its gradient."""
        return self.strategy.layout.sequence_parallel

    def _own_parts(self, groups: Sequence[ExampleGroup]) -> list[list[int]]:
        ranks = self.strategy.ranks
        tokens = [[example.input_ids for example in group.examples] for group in groups]
        parts = split_into_micro_batches(
            tokens, ranks.world_size // self._sharing, self.limit, share=self.shares_prefixes
        )
        return parts[ranks.rank // self._sharing]

    def _own_groups(self, groups: Sequence[ExampleGroup]) -> list[ExampleGroup]:
        return [groups[position] for part in self._own_parts(groups) for position in part] if groups else []

    def _expect_images(self, groups: Sequence[ExampleGroup]) -> None:
        self._expect(key for group in groups for it in group.examples for key in image_keys_in(it.input_ids))

    def _expect(self, keys: Iterable[int]) -> None:
        if self.scorer.vision:
            self.scorer.vision.tower.prefetch(keys)

    def _own_parts_of_many(self, groups: Sequence[ExampleGroup]) -> Iterator[list[int]]:
        together = _EVALUATED_TOGETHER * self.strategy.ranks.world_size
        for start in range(0, len(groups), together):
            parts = self._own_parts(groups[start : start + together])
            self._expect_images([groups[start + position] for part in parts for position in part])
            for part in parts:
                yield [start + position for position in part]

    def _forward(self, groups: Sequence[ExampleGroup], noise_seeds: Sequence[int] = ()) -> Tensor:
        batch = MicroBatch(
            [example for group in groups for example in group.examples],
            loss_chunk_tokens=self.loss_chunk_tokens,
            share_prefixes=self.shares_prefixes,
            has_uniform_token_weights=self.objective.has_uniform_token_weights,
            noise_alpha=self.noise_alpha,
            noise_seeds=noise_seeds,
        )
        return self.strategy.forward(batch)


def _in_parts(store: TokenizedDataset) -> Iterator[range]:
    """The whole store, never cut between examples that belong together."""
    bounds = [*np.flatnonzero(~store.continues)[::_PREPARED_TOGETHER].tolist(), len(store)]
    return itertools.starmap(range, itertools.pairwise(bounds))


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
