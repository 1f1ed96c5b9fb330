"""What a memory plan consists of: how the model is spread, and what is chosen within that."""

from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.config.model import STRATEGY_TRAITS, StrategyTraits
from qlora_dist.config.training import OptimizerName, OptimizerSettings
from qlora_dist.memory.sizes import TeacherSizes
from qlora_dist.models.quant_formats import DequantCacheLevel

_MIB = 2**20
# Python with the libraries loaded, as measured: 535 MiB after the imports, and the trainer.
_CPU_RUNTIME = 580 * _MIB
# Allowances, not measurements: the context and kernels, and the collectives' buffers.
_DEVICE_RUNTIME, _DEVICE_COLLECTIVES = 600 * _MIB, 400 * _MIB


@dataclass(frozen=True)
class ParallelSetup:
    """How a model and its sequences are spread over the ranks and the host. It is fixed once a model is loaded."""

    strategy: str
    world_size: int
    shard_degree: int
    offload: bool
    on_cpu: bool
    optim: OptimizerName = OptimizerSettings.optim
    device_overhead: int = 0
    """What a run has measured of the context, the collectives' buffers and other processes. 0 if nothing."""
    sequence_parallel: int = 1
    offloads_activations: bool = False
    tile_tokens: int | None = None
    """With this or the one before, every block is checkpointed."""
    has_reference_adapter: bool = False
    """GRPO's initial adapter waits on the host, and so does the policy while the reference has its place."""
    reward_model_bytes: int = 0
    """GRPO's reward models, which each rank holds whole on its device."""
    teacher: TeacherSizes | None = None

    @property
    def runtime_bytes(self) -> int:
        if self.on_cpu:
            return _CPU_RUNTIME
        return self.device_overhead or _DEVICE_RUNTIME + _DEVICE_COLLECTIVES * (self.world_size > 1)

    @property
    def traits(self) -> StrategyTraits:
        return STRATEGY_TRAITS[self.strategy]

    @property
    def is_fsdp2(self) -> bool:
        return self.traits.engine == "fsdp2"

    @property
    def is_zero(self) -> bool:
        return self.traits.engine == "deepspeed"

    @property
    def state_bytes(self) -> int:
        """The bytes of optimizer state for each trainable parameter. SGD is taken to have momentum."""
        sizes = {"adafactor": 0, "4bit": 1, "8bit": 2, "sgd": 4}
        return next((size for ending, size in sizes.items() if self.optim.endswith(ending)), 8)

    @property
    def may_shard_adapters(self) -> bool:
        return self.is_fsdp2 and not OptimizerSettings(optim=self.optim).needs_whole_tensors


class GradientCheckpointing(NamedTuple):
    """How many blocks are checkpointed, whether their inputs wait on the host, and the tiles of their MLPs."""

    blocks: int = 0
    from_host: bool = False
    tile_tokens: int | None = None


@dataclass(frozen=True)
class MemoryOptions:
    """What the planner chooses within a setup: the micro-batch, gradient checkpointing, and what is cached."""

    micro_batch_tokens: int
    """A rank's own, under sequence parallelism."""
    loss_chunk_tokens: int
    checkpointed_blocks: int = 0
    keep_gathered: bool = False
    shard_adapters: bool = False
    lean: bool = False
    """Whether freed host memory goes back to the system, and isn't kept for reuse."""
    kept: DequantCacheLevel = "nothing"
    """What stays dequantised between passes."""
    prefetched_blocks: int = 1
    example_tokens: int | None = None
    """In the longest example. Default: one example fills the micro-batch."""
    max_supervised_tokens: int | None = None
    has_common_prefix: bool = False
    """Then each micro-batch of several examples is a prefix tree."""
    prefix_tokens: int = 0
    """A rank's part of what a typical example shares with others."""

    @property
    def supervised_tokens(self) -> int:
        return min(self.micro_batch_tokens, self.max_supervised_tokens or self.micro_batch_tokens)


def describe_memory_plan(setup: ParallelSetup, choices: MemoryOptions) -> str:
    """Put a plan in one line, for the log and for `plan`."""
    sp_size = setup.sequence_parallel
    return (
        f"{setup.strategy}{' offloaded' if setup.offload else ''},"
        f" micro-batches of up to {choices.micro_batch_tokens * sp_size:,} tokens"
        f"{f' split among {sp_size} ranks (--sequence_parallel)' if sp_size > 1 else ''},"
        f" {choices.checkpointed_blocks} blocks checkpointed"
        f"{' with their inputs on the host (--offload_activations)' if setup.offloads_activations else ''}"
        f"{f', the MLP and the norms in tiles of {setup.tile_tokens:,} tokens' if setup.tile_tokens else ''}"
        f"{', gathered blocks kept beside the shards' if choices.keep_gathered else ''}"
        f"{', the base cached for the matmuls' if choices.kept == 'weights' else ''}"
        f"{f', {choices.prefetched_blocks} blocks fetched ahead' if choices.prefetched_blocks > 1 else ''}"
        f"{', adapters sharded' if choices.shard_adapters else ''}"
    )
