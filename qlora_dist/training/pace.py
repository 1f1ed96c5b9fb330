"""How fast the updates since the last logged line ran, and where the time went."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qlora_dist.data.batch.prefix_tree import distinct_tokens
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.planning.duration import Work, count_operations
from qlora_dist.planning.memory.sizes import ModelSizes
from qlora_dist.runtime.ranks import Ranks


@dataclass
class Pace:
    ranks: Ranks
    sizes: ModelSizes
    matrix_rate: float
    _tokens: int = 0
    _operations: float = 0.0
    _seconds: float = 0.0
    _waited: float = 0.0

    def count(
        self,
        store: TokenStore,
        indices: Sequence[int],
        seconds: float,
        waited: float,
        *,
        shares: bool,
        picture_tokens: int = 0,
    ) -> None:
        """Only what the result needs is counted: no padding or recomputing and, if it `shares`, each prefix once.

        `picture_tokens` are those that this rank's tower computed.
        """
        tokens = int(store.lengths[indices].sum())
        computed = distinct_tokens([store[index].input_ids for index in indices]) if shares else tokens
        work = Work(
            computed,
            int(store.supervised[indices].sum()),
            tokens / len(indices),
            picture_tokens=picture_tokens * self.ranks.world_size,
        )
        self._tokens += tokens
        self._operations += count_operations(self.sizes, work)
        self._seconds += seconds
        self._waited += waited

    def take_figures(self) -> tuple[float, dict[str, float]]:
        """Tokens a second, and two shares. All ranks call it."""
        count = self.ranks.world_size
        tokens_per_s = self._tokens / self._seconds
        shares = {
            "matrix_rate_share": self._operations / self._seconds / (self.matrix_rate * count),
            "waiting_share": self.ranks.sum(torch.tensor([self._waited / self._seconds])).item() / count,
        }
        self._tokens = 0
        self._operations = self._seconds = self._waited = 0.0
        return tokens_per_s, shares
