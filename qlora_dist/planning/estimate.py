"""A rank's peak memory, part by part."""

from dataclasses import dataclass

from qlora_dist.planning.sizes import ModelSizes

_MIB = 2**20


@dataclass(frozen=True)
class Setup:
    """What the user fixed."""

    strategy: str
    world_size: int
    ranks_per_copy: int
    offload: bool
    on_cpu: bool


@dataclass(frozen=True)
class Choices:
    """What is left to choose."""

    micro_batch_tokens: int
    head_chunk_tokens: int
    recomputed_blocks: int = 0
    keep_gathered: bool = False
    shard_adapters: bool = False
    lean: bool = False


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, int]
    host_bytes: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def estimate(sizes: ModelSizes, setup: Setup, choices: Choices) -> Estimate:
    trainable = 4 * sum(unit.trainable for unit in sizes.units)
    base = sum(unit.base_bytes for unit in sizes.units)
    per_token = (
        sizes.compute_bytes
        * (2 * sizes.hidden + 3 * sizes.query_width + 2 * sizes.key_width + 4 * sizes.inner_width)
        + 8 * sizes.hidden
    )
    kept = len(sizes.blocks) - choices.recomputed_blocks
    parts = {
        "base_weights": base // setup.ranks_per_copy,
        "adapters": 4 * trainable,
        "gathered_blocks": base if choices.keep_gathered else 0,
        "activations": choices.micro_batch_tokens * per_token * (kept + 2),
    }
    return Estimate(parts, 0)
