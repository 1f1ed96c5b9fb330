"""The micro-batch loop: the same sums over an update's groups, however the ranks share them."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.batch.split import MicroBatchLimit, split_update
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.objectives.base import Group, Objective
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime.stop import StopRequested
from qlora_dist.step.decode import Continuations, decode
from qlora_dist.step.scorer import MicroBatch, Scorer

logger = logging.getLogger(__name__)

# An evaluation is cut into parts of this many examples for each rank, so that splitting stays quick.
_EVALUATED_TOGETHER = 256

Pause = Callable[[], object]
"""Called on all ranks together before each forward pass. It may raise, to give the work up."""


class RetryableOutOfMemory(Exception):
    """Raised on all ranks together, with the update's gradients dropped."""


@dataclass
class StepEngine:
    scorer: Scorer
    strategy: Strategy
    objective: Objective
    limit: MicroBatchLimit
    head_chunk_tokens: int
    seed: int = 0
    noise_alpha: float = 0.0
    has_dropout: bool = False

    def accumulate(
        self, store: TokenStore, indices: Sequence[int], step: int, loss_scale: float, pause: Pause
    ) -> Tensor:
        """Leave the update's gradient with the strategy, and return its loss."""
        ranks = self.strategy.ranks
        groups = self._prepared(store, indices, step, pause)
        denominators = self.objective.denominators(groups)
        self.scorer.train()
        # Dropout then depends on nothing that came before, so a checkpoint needs no generator's state.
        torch.manual_seed(derive_seed(self.seed, step, ranks.rank))
        parts = [[groups[position] for position in part] for part in self._own_parts(groups)]
        total = torch.zeros((), dtype=torch.float32, device=ranks.device.torch)
        out_of_memory = False
        for part in parts:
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
        if self.strategy.can_retry_update and ranks.max(out_of_memory)[0]:
            self.scorer.zero_grad()
            raise RetryableOutOfMemory
        if self.scorer.compiled:
            self.scorer.compiled.agree(ranks)
        # Ranks that hold the same weights must round them alike, if the optimizer rounds at random.
        torch.manual_seed(derive_seed(self.seed, step))
        return ranks.sum(total)

    def _add_gradient(
        self, groups: list[Group], denominators: dict[str, float], step: int, loss_scale: float
    ) -> Tensor:
        indices = [index for group in groups for index in group.indices] if self.noise_alpha else []
        log_probs = self._forward(groups, [derive_seed(self.seed, step, index, 1) for index in indices])
        sums = self.objective.sums(log_probs, groups) if groups else {}
        # A rank with no group still needs a backward pass, to stay in step.
        loss = sum((sums[name] / (denominators[name] or 1) for name in sums), start=log_probs[:0].sum())
        # The strategies average over ranks.
        self.strategy.backward(loss * self.strategy.ranks.world_size, loss_scale)
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, store: TokenStore, pause: Pause = lambda: None) -> float:
        """The objective's loss, with all of `store` as one update."""
        ranks = self.strategy.ranks
        denominators: Counter[str] = Counter()
        sums: list[tuple[str, Tensor]] = []
        together = _EVALUATED_TOGETHER * ranks.world_size
        for start in range(0, len(store), together):
            groups = self._prepared(store, range(start, min(start + together, len(store))), 0, pause)
            denominators.update(self.objective.denominators(groups))
            for part in self._own_parts(groups):
                pause()
                own = [groups[position] for position in part]
                log_probs = self._forward(own)
                sums += self.objective.sums(log_probs, own).items() if own else []
        self.strategy.release()
        # Summed on the host, since not every device has float64.
        own_loss = sum(value.item() / (denominators[name] or 1) for name, value in sums)
        return ranks.sum(torch.tensor(own_loss, dtype=torch.float64)).item()

    @torch.no_grad()
    def score(self, groups: Sequence[Group], pause: Pause = lambda: None) -> list[Tensor]:
        """For each group, its supervised tokens' log-probabilities, on every rank's host."""
        self.scorer.eval()
        own: dict[int, Tensor] = {}
        for part in self._own_parts(groups):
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
        self, prompts: Sequence[list[int]], stops: Collection[int], most_tokens: int, pause: Pause
    ) -> list[list[int]]:
        """Greedy answers, each with its stop token if it reached one."""
        self.scorer.eval()
        try:
            answers = decode(self.strategy, Continuations(prompts), stops, most_tokens, before_token=pause)
        except StopRequested:
            self.strategy.release()
            raise
        self.strategy.release()
        return answers

    def _prepared(self, store: TokenStore, indices: Sequence[int], step: int, pause: Pause) -> list[Group]:
        self.scorer.eval()
        score = functools.partial(self.score, pause=pause)
        return self.objective.prepare(self.objective.groups(store, indices), score, step)

    @property
    def _shares_prefixes(self) -> bool:
        """Dropout and noise are drawn for each example, so in training they leave nothing to share."""
        is_random = self.scorer.training and (self.has_dropout or self.noise_alpha > 0)
        return self.scorer.can_share_prefixes and not is_random

    def _own_parts(self, groups: Sequence[Group]) -> list[list[int]]:
        ranks = self.strategy.ranks
        tokens = [[example.input_ids for example in group.examples] for group in groups]
        return split_update(tokens, ranks.world_size, self.limit, share=self._shares_prefixes)[ranks.rank]

    def _forward(self, groups: Sequence[Group], noise_seeds: Sequence[int] = ()) -> Tensor:
        batch = MicroBatch(
            [example for group in groups for example in group.examples],
            head_chunk_tokens=self.head_chunk_tokens,
            share_prefixes=self._shares_prefixes,
            weighs_tokens_alike=self.objective.weighs_tokens_alike,
            noise_alpha=self.noise_alpha,
            noise_seeds=noise_seeds,
        )
        return self.strategy.forward(batch)


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
