"""The micro-batch loop: the same sum over an update's supervised tokens, however the ranks share it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qlora_dist.data.batch.collate import shared_prefix
from qlora_dist.data.batch.schedule import MicroBatchLimit, split_update
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.runtime.stop import StopRequested
from qlora_dist.step.loss_model import Continuations, LossModel, MicroBatch, derive_seed

# An evaluation is cut into parts of this many examples for each rank, so that splitting stays quick.
_EVALUATED_TOGETHER = 256


@dataclass(frozen=True)
class StepEngine:
    root: LossModel
    strategy: Strategy
    ranks: Ranks
    limit: MicroBatchLimit
    seed: int = 0
    noise_alpha: float = 0.0
    may_share_prefix: bool = False
    has_dropout: bool = False

    def accumulate(
        self,
        store: TokenStore,
        examples: Sequence[int],
        step: int,
        loss_scale: float,
        before_micro_batch: Callable[[], None],
    ) -> Tensor:
        """Leave the update's gradient with the strategy, and return its mean loss.

        `before_micro_batch` is called on all ranks together, and may raise to give the update up.
        """
        self.root.train()
        # Dropout then depends on nothing that came before, so a checkpoint needs no generator's state.
        torch.manual_seed(derive_seed(self.seed, step, self.ranks.rank))
        supervised = int(store.supervised[examples].sum())
        share = self.may_share_prefix and not self.has_dropout and not self.noise_alpha
        parts = self._own_parts(store, examples, share)
        total = torch.zeros((), dtype=torch.float32, device=self.ranks.device.torch)
        for index, part in enumerate(parts):
            before_micro_batch()
            seeds = [derive_seed(self.seed, step, example, 1) for example in part] if self.noise_alpha else []
            batch = MicroBatch(
                [store[example] for example in part],
                share_prefix=share,
                noise_alpha=self.noise_alpha,
                noise_seeds=seeds,
            )
            self.strategy.begin_micro_batch(is_last=index == len(parts) - 1)
            loss = self.strategy.forward(batch)
            # The engines average over ranks.
            self.strategy.backward(loss * (self.ranks.world_size / supervised), loss_scale)
            total += loss.detach()
        # Ranks that hold the same weights must round them alike, if the optimizer rounds at random.
        torch.manual_seed(derive_seed(self.seed, step))
        return self.ranks.sum(total) / supervised

    @torch.no_grad()
    def evaluate(self, store: TokenStore, before_micro_batch: Callable[[], None] = lambda: None) -> float:
        """The mean loss over every supervised token of `store`."""
        self.root.eval()
        losses = []
        together = _EVALUATED_TOGETHER * self.ranks.world_size
        for start in range(0, len(store), together):
            examples = range(start, min(start + together, len(store)))
            for part in self._own_parts(store, examples, self.may_share_prefix):
                before_micro_batch()
                batch = MicroBatch([store[example] for example in part], share_prefix=self.may_share_prefix)
                losses.append(self.strategy.forward(batch))
        self.strategy.release()
        # Summed on the host, since not every device has float64.
        return self.ranks.sum(torch.stack(losses).cpu().double().sum()).item() / int(store.supervised.sum())

    @torch.no_grad()
    def answer(
        self,
        prompts: Sequence[list[int]],
        stops: Collection[int],
        most_tokens: int,
        before_token: Callable[[], object],
    ) -> list[list[int]]:
        """Greedy answers, each with its stop token if it reached one. Every rank takes part in all of them."""
        self.root.eval()
        batch, answers = Continuations(prompts), [list[int]() for _ in prompts]
        try:
            for _ in range(most_tokens):
                before_token()
                # Rank 0's choice, since the ranks must end together and a near tie may fall either way.
                tokens = self.ranks.broadcast(self.strategy.forward(batch).argmax(dim=-1).tolist())
                for row, answer, token in zip(batch.rows, answers, tokens, strict=True):
                    row.append(token)
                    if not answer or answer[-1] not in stops:
                        answer.append(token)
                if all(answer[-1] in stops for answer in answers):
                    break
        except StopRequested:
            self.strategy.release()
            raise
        self.strategy.release()
        return answers

    def _own_parts(self, store: TokenStore, examples: Sequence[int], share_prefix: bool) -> list[list[int]]:
        prefix = shared_prefix([store[example] for example in examples]) if share_prefix else 0
        lengths = store.lengths[list(examples)].tolist()
        parts = split_update(lengths, self.ranks.world_size, self.limit, prefix)[self.ranks.rank]
        return [[examples[position] for position in part] for part in parts]
