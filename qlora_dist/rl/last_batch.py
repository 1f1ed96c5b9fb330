"""A run's last batch with its rewards, by which a finished run tells whether its reward functions have changed.

A function's code can't tell: its result also depends on what it calls, on globals and on files.
"""

import contextlib
import json
from dataclasses import dataclass

import numpy as np
from transformers import TrainerState

from qlora_dist.checkpoint.folder import LAST_BATCH_FILE, START_AFRESH_HINT, RunFolder
from qlora_dist.errors import InputError
from qlora_dist.rl.environment import Environment
from qlora_dist.rl.rollout import Rollout, read_prompt_rows


@dataclass(frozen=True)
class LastBatch:
    """All that the reward functions were given, and what they returned."""

    step: int
    max_steps: int
    examples: list[int]
    """The prompts' places in the training data."""
    groups: list[list[Rollout]]
    rewards: dict[str, list[list[float]]]

    def write(self, folder: RunFolder) -> None:
        if folder.is_writer:
            groups = [[it.for_rewards() for it in group] for group in self.groups]
            (folder.path / LAST_BATCH_FILE).write_text(json.dumps(vars(self) | {"groups": groups}))

    @classmethod
    def read(cls, folder: RunFolder) -> "LastBatch | None":
        """Rank 0's, on all ranks. None if the file was removed, or torn by a kill."""
        stored = None
        if folder.ranks.rank == 0:
            with contextlib.suppress(FileNotFoundError, ValueError):
                fields = json.loads((folder.path / LAST_BATCH_FILE).read_bytes())
                groups = [[Rollout(**it) for it in group] for group in fields.pop("groups")]
                stored = cls(groups=groups, **fields)
        return folder.ranks.broadcast(stored)


def refuse_changed_rewards(environment: Environment, folder: RunFolder) -> None:
    """Refuses to give a finished run as the result of rewards other than those that it learned from."""
    if not (batch := LastBatch.read(folder)):
        return
    rows = list(read_prompt_rows(environment.data, environment.data.train, batch.examples))

    def score() -> dict[str, np.ndarray]:
        state = TrainerState(global_step=batch.step, max_steps=batch.max_steps)
        return environment.rewards.score(rows, batch.groups, state).by_function

    for name, now in score().items():
        before = np.array(batch.rewards[name])
        differs = ~np.isclose(now, before, equal_nan=True)
        # A function that doesn't repeat itself, such as a model's judgement, proves nothing.
        if differs.any() and np.allclose(now, score()[name], equal_nan=True):
            at = tuple(np.argwhere(differs)[0])
            raise InputError(
                f"The run in {folder.path} has ended, and the reward {name} has changed since: it gave"
                f" {before[at]:g} to a completion of {rows[at[0]].place}, and now gives {now[at]:g}.",
                f"To train with it, {START_AFRESH_HINT}.",
            )
