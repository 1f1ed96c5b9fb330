"""Which examples make each update."""

import math

import numpy as np

from qlora_dist.data.batch.packing import pack


class Schedule:
    """Depends only on the seed, the data and the global batch size: nothing here knows of ranks."""

    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        seed: int,
        pack_to: int | None = None,
        *,
        continues: np.ndarray | None = None,
    ) -> None:
        """A group is an example and those after it for which `continues` is true. It counts as one example."""
        firsts = np.arange(len(lengths)) if continues is None else np.flatnonzero(~continues)
        self._group_bounds = np.append(firsts, len(lengths))
        # A group's examples open alike, so the longest stands for them all in a packed row.
        self._rows = None if pack_to is None else pack(np.maximum.reduceat(lengths, firsts), pack_to, seed)
        self._count = len(firsts if self._rows is None else self._rows)
        self._batch_size = batch_size
        self._seed = seed
        self._epoch_order: tuple[int, np.ndarray] = (-1, np.empty(0))
        self.steps_per_epoch = math.ceil(self._count / batch_size)

    def examples(self, step: int) -> list[int]:
        """Those of the update that follows `step` finished ones. An epoch's last update may be smaller."""
        epoch, position = divmod(step, self.steps_per_epoch)
        known_epoch, order = self._epoch_order
        if known_epoch != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
            self._epoch_order = (epoch, order)
        chosen = order[position * self._batch_size : (position + 1) * self._batch_size].tolist()
        groups = chosen if self._rows is None else [group for row in chosen for group in self._rows[row]]
        return [example for group in groups for example in range(*self._group_bounds[group : group + 2])]
