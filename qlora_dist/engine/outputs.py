"""What a backward pass and an optimizer step return."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from qlora_dist.engine.forward import ROUTER_AUX_LOSS
from qlora_dist.losses.base import Objective


@dataclass(frozen=True)
class LossMetrics:
    """The loss and an objective's metrics, left on the device until they are read."""

    objective: Objective
    denominators: Mapping[str, float]
    values: Tensor
    """The loss, the objective's logged sums over their denominators, and the routers' loss if there is one."""

    def to_dict(self) -> dict[str, float]:
        """Reads them from the device. A metric for which there was no example is left out."""
        loss, *means = self.values.tolist()
        router_loss = {ROUTER_AUX_LOSS: means.pop()} if ROUTER_AUX_LOSS in self.denominators else {}
        own = zip(self.objective.measured, means, strict=True)
        counted = {name: value for name, value in own if self.denominators[name]}
        return {"loss": loss} | self.objective.conclude(counted) | router_loss


@dataclass(frozen=True)
class OptimStepOutput:
    """The result of an optimizer step."""

    grad_norm: float
    """Before clipping."""

    @property
    def skipped(self) -> bool:
        """Whether the gradient wasn't finite, so that the weights stayed as they were."""
        return not math.isfinite(self.grad_norm)
