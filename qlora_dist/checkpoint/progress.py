"""How far a run has come. With the tensors, this is all that a resume needs."""

import math
from dataclasses import dataclass, field


@dataclass
class Progress:
    step: int = 0
    """Finished updates. With the seed it fixes the data, the learning rate and all random state."""
    tokens: int = 0
    train_seconds: float = 0.0
    loss_sum: float = 0.0
    loss_count: int = 0
    unlogged_losses: list[float] = field(default_factory=list)
    skipped_updates: int = 0
    failures_in_a_row: int = 0
    loss_scale: float | None = None
    loss_scale_good_updates: int = 0
    eval_step: int | None = None
    eval_loss: float | None = None
    best_eval_loss: float | None = None
    world_size: int = 1
    strategy: str = "single"
    micro_batch: list[int | None] = field(default_factory=list)
    """Its most tokens and examples, which with the ranks fix dropout's masks."""
    resumed_at: list[int] = field(default_factory=list)

    def count_update(self, loss: float, tokens: int) -> None:
        self.step += 1
        self.tokens += tokens
        if math.isfinite(loss):
            self.loss_sum += loss
            self.loss_count += 1
            self.unlogged_losses.append(loss)

    def count_evaluation(self, loss: float) -> None:
        self.eval_step, self.eval_loss = self.step, loss if math.isfinite(loss) else None
        if self.eval_loss is not None:
            self.best_eval_loss = min(loss, math.inf if self.best_eval_loss is None else self.best_eval_loss)

    @property
    def mean_loss(self) -> float | None:
        return self.loss_sum / self.loss_count if self.loss_count else None
