"""Settings of how the model is spread over the ranks."""

from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.fields import flag, require_at_least, require_positive
from qlora_dist.config.strategies import TRAITS
from qlora_dist.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    """Ranks"""

    strategy: Literal["auto", "ddp", "fsdp", "hsdp", "fsdp1", "zero1", "zero2", "zero3"] = flag(
        "auto",
        "auto is what the launcher's config asks for or, with none, fsdp on several ranks.",
        may_change=True,
    )
    offload: bool = flag(False, "Keep the shards in host memory.", may_change=True)
    shard_group_size: int | None = flag(
        None,
        "With hsdp, the ranks that share one copy. Default: a node's ranks; half of them on a single node.",
        may_change=True,
    )
    sequence_parallel: int | Literal["auto"] = flag(
        "auto",
        "Ranks that share each row. auto is 1, unless the run wouldn't fit in memory.",
        may_change=True,
    )
    offload_activations: bool | Literal["auto"] = flag(
        "auto",
        "Recompute every block, and keep their inputs in host memory. auto is false, unless the run wouldn't fit.",
        may_change=True,
    )
    deepspeed: str | None = flag(
        None, "A DeepSpeed JSON file; its stage picks the strategy.", may_change=True, is_path=True
    )
    hang_minutes: float = flag(
        15.0, "End the job and name the hung rank after this long without progress.", may_change=True
    )

    def __post_init__(self) -> None:
        require_at_least(self, 1, "shard_group_size")
        require_positive(self, "hang_minutes")
        if self.sequence_parallel != "auto":
            require_at_least(self, 1, "sequence_parallel")
        if self.offload and self.strategy == "ddp":
            raise InputError(
                "ddp keeps no shards, so --offload has nothing to move.",
                "Use --strategy fsdp or zero3, or remove --offload.",
            )
        if self.shard_group_size is not None and self.strategy != "hsdp":
            raise InputError(
                f"--shard_group_size is for hsdp, and the strategy is {self.strategy}.",
                "Add --strategy hsdp, or remove --shard_group_size.",
            )

    def strategy_on(self, world_size: int) -> str:
        """What really runs. One process has nothing to share, so it takes an engine only to offload."""
        if world_size == 1 and not self.offload:
            return "single"
        return "fsdp" if self.strategy == "auto" else self.strategy

    def ranks_per_copy(self, world_size: int, ranks_per_node: int) -> int:
        """How many ranks hold one copy of the base weights between them."""
        traits = TRAITS[self.strategy_on(world_size)]
        if not traits.has_shard_groups:
            return world_size if traits.shards_weights else 1
        halves = ranks_per_node == world_size and world_size >= 4 and world_size % 2 == 0
        size = self.shard_group_size or (world_size // 2 if halves else ranks_per_node)
        if world_size % size:
            raise InputError(
                f"hsdp can't split {world_size} ranks into groups of {size}.",
                "Give a --shard_group_size that divides the number of ranks.",
            )
        return size
