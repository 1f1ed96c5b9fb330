"""Which examples make each update."""

import math

import numpy as np

from qlora_dist.data.batch.packing import pack


class Schedule:
    """Depends only on the seed, the data and the global batch size: nothing here knows of ranks."""

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int, pack_to: int | None = None) -> None:
        self._rows = None if pack_to is None else pack(lengths, pack_to, seed)
        self._count = len(lengths if self._rows is None else self._rows)
        self._batch_size, self._seed = batch_size, seed
        self._epoch_order: tuple[int, np.ndarray] = (-1, np.empty(0))
        self.steps_per_epoch = math.ceil(self._count / batch_size)

    def examples(self, step: int) -> list[int]:
        """Of the update that follows `step` finished ones. An epoch's last update may be smaller."""
        epoch, position = divmod(step, self.steps_per_epoch)
        known_epoch, order = self._epoch_order
        if known_epoch != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
            self._epoch_order = (epoch, order)
        chosen = order[position * self._batch_size : (position + 1) * self._batch_size].tolist()
        return chosen if self._rows is None else [example for row in chosen for example in self._rows[row]]
