"""What the rest of the package may know of each strategy, so that no other file compares their names."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class StrategyTraits:
    engine: Literal["none", "fsdp2", "fsdp1", "deepspeed"]
    shards_weights: bool = False
    zero_stage: int = 0
    has_shard_groups: bool = False
    """Groups of ranks each hold a whole copy between them."""

    @property
    def hides_adapters(self) -> bool:
        """Each adapter is a unit of its own, gathered only when its own module is called, so none can be fused."""
        return self.engine == "fsdp1"

    @property
    def shards_adapters(self) -> bool:
        """Whatever the memory. FSDP2 does so only when asked."""
        return self.shards_weights and self.engine != "fsdp2"

    @property
    def wraps_whole_model(self) -> bool:
        """Nothing is sharded until all is loaded, the embeddings are in the root unit, and no block stays gathered."""
        return self.engine == "fsdp1"

    @property
    def frees_by_reference(self) -> bool:
        """A gathered weight stays in memory for as long as anything keeps a view of it."""
        return self.zero_stage == 3


TRAITS = {
    "single": StrategyTraits("none"),
    "ddp": StrategyTraits("none"),
    "fsdp": StrategyTraits("fsdp2", shards_weights=True),
    "hsdp": StrategyTraits("fsdp2", shards_weights=True, has_shard_groups=True),
    "fsdp1": StrategyTraits("fsdp1", shards_weights=True),
    "zero1": StrategyTraits("deepspeed", zero_stage=1),
    "zero2": StrategyTraits("deepspeed", zero_stage=2),
    "zero3": StrategyTraits("deepspeed", shards_weights=True, zero_stage=3),
}
