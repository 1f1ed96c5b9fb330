"""Settings of the base model, its adapter, and the strategy that spreads them over the ranks."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from qlora_dist.config.flags import (
    REQUIRED,
    flag,
    require_at_least,
    require_fraction,
    require_positive,
    split_comma_list,
)
from qlora_dist.errors import InputError

TRAINED_TOKENS_CONFIG_KEY = "qlora_dist_tokens_in_text"
"""In a tokenizer's config: the special tokens of --train_tokens, which are tokens also where a row spells them."""
PrequantizedFormat = Literal["mxfp4", "nvfp4", "int4"]
PREQUANTIZED_FORMATS: tuple[str, ...] = get_args(PrequantizedFormat)
"""The values of --quantization that round nothing: the checkpoint's own codes are held."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Base model"""

    base_model: str = flag(
        REQUIRED, "Hub name or folder.", aliases=("model_name_or_path",), may_change=True, is_path=True
    )
    revision: str | None = flag(
        None, "Branch, tag or commit on the hub.", aliases=("model_revision",), may_change=True
    )
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.", may_change=True)
    quantization: Literal["nf4", "fp4", "int8", "none", PrequantizedFormat] = flag(
        "nf4",
        "How the frozen weights are stored; nf4 and fp4 are double-quantised. With lora_r 0: none."
        " A base that ships in mxfp4, nvfp4 or int4 keeps that in place of nf4.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "Compute dtype. auto is the fastest that the device runs natively."
    )
    base_matmul: Literal["auto", "int8", "exact"] = flag(
        "auto",
        "The arithmetic of training's matmuls with the quantised base. auto is int8 where that is faster on this"
        " device and close to the exact gradient on your model and data."
        " With --dtype float32, and outside sft, it is exact.",
    )
    fast_path: bool = flag(
        True, "false runs the reference implementation, which the fused kernels must equal.", may_change=True
    )
    compile: bool = flag(
        False,
        "Compile what lies between each block's fused kernels. That is little: on a CPU it is slower, even after"
        " compiling, and no GPU has been measured.",
        aliases=("torch_compile",),
        may_change=True,
    )
    train_tokens: list[str] | str = flag(
        "auto",
        "Tokens whose embeddings are trained; any that the tokenizer lacks are added. auto finds the data's"
        " special tokens that the base never learned, and none leaves them.",
    )
    freeze_embeddings: bool = flag(
        False, "With lora_r 0, leave the embedding, and an LM head tied to it, as it is."
    )
    quantized_training: Literal["none", "int8_weights", "int8_mixed", "bitnet"] = flag(
        "none", "With lora_r 0, train the blocks' linear layers quantised, by torchao."
    )
    has_score_head: bool | None = None
    """No flag: whether the objective needs a reward model or a language model. None takes it as it is published."""

    @property
    def named_tokens(self) -> list[str]:
        return [] if self.train_tokens in ("auto", "none") else split_comma_list(self.train_tokens)


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """LoRA"""

    lora_r: int = flag(16, "Rank. 0 trains every weight instead.")
    lora_alpha: float | None = flag(None, "The adapter is scaled by alpha / r. Default: 2 x r.")
    lora_dropout: float = flag(0.0, "Dropout on the adapter's input.")
    lora_targets: list[str] | str = flag(
        "all-linear",
        "all-linear, attention, experts, module names such as q_proj,v_proj, or a regular expression for whole names.",
        aliases=("lora_target_modules",),
    )
    use_rslora: bool = flag(False, "Scale by alpha / sqrt(r) instead.")
    use_dora: bool = flag(False, "DoRA: also train each output's magnitude.")
    lora_modules_to_save: list[str] | str | None = flag(
        None,
        "Modules that are trained whole beside LoRA, such as embed_tokens,lm_head.",
        aliases=("modules_to_save",),
    )
    train_vision: bool = flag(False, "Also adapt the vision encoder and its projector.")
    init_adapter: str | None = flag(
        None,
        "Start a new run from this adapter, with its LoRA settings. A folder or a URL.",
        is_path=True,
        takes_url=True,
    )

    def __post_init__(self) -> None:
        require_at_least(self, 0, "lora_r")
        require_positive(self, "lora_alpha")
        require_fraction(self, "lora_dropout")
        if not self.target_names:
            raise InputError("--lora_targets is empty.", "Give all-linear, attention, or module names.")
        for pattern in filter(is_regex_target, self.target_names):
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(
                    f"--lora_targets {pattern} is no regular expression: {error}.",
                    "Correct it. One with a comma must stand in a list.",
                ) from None
        if self.is_full_finetune:
            for name, default in vars(AdapterSettings()).items():
                if name != "lora_r" and getattr(self, name) != default:
                    raise InputError(
                        f"--{name} has no meaning with --lora_r 0, which trains every weight.",
                        f"Remove --{name}; or give a rank above 0, which trains an adapter instead.",
                    )

    @property
    def is_full_finetune(self) -> bool:
        return self.lora_r == 0

    @property
    def alpha(self) -> float:
        return 2.0 * self.lora_r if self.lora_alpha is None else self.lora_alpha

    @property
    def target_names(self) -> list[str]:
        return sorted(set(split_comma_list(self.lora_targets)))

    @property
    def saved_module_names(self) -> list[str]:
        return sorted(set(split_comma_list(self.lora_modules_to_save)))


def is_regex_target(target: str) -> bool:
    """Whether an entry of --lora_targets is a regular expression. A module's name has none of these signs."""
    return not set(target).isdisjoint("\\[(|*+^$?")


@dataclass(frozen=True)
class StrategyTraits:
    """What the rest of the package may know of a strategy, so that no other file compares their names."""

    engine: Literal["none", "fsdp2", "fsdp1", "deepspeed"]
    shards_weights: bool = False
    zero_stage: int = 0
    has_shard_groups: bool = False
    """Groups of ranks each hold a whole copy between them."""

    @property
    def hides_adapters(self) -> bool:
        """Whether each adapter is a shard unit, gathered only when its own module is called, so none can be fused."""
        return self.engine == "fsdp1"

    @property
    def shards_adapters(self) -> bool:
        """Whether the adapters are always sharded. FSDP2 shards them only when asked."""
        return self.shards_weights and self.engine != "fsdp2"

    @property
    def wraps_whole_model(self) -> bool:
        """Whether sharding waits for the whole model. The root unit has the embeddings; no block stays gathered."""
        return self.engine == "fsdp1"

    @property
    def frees_by_reference(self) -> bool:
        """Whether a gathered weight stays in memory for as long as anything keeps a view of it."""
        return self.zero_stage == 3


STRATEGY_TRAITS = {
    "single": StrategyTraits("none"),
    "ddp": StrategyTraits("none"),
    "fsdp": StrategyTraits("fsdp2", shards_weights=True),
    "hsdp": StrategyTraits("fsdp2", shards_weights=True, has_shard_groups=True),
    "fsdp1": StrategyTraits("fsdp1", shards_weights=True),
    "zero1": StrategyTraits("deepspeed", zero_stage=1),
    "zero2": StrategyTraits("deepspeed", zero_stage=2),
    "zero3": StrategyTraits("deepspeed", shards_weights=True, zero_stage=3),
}


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    """Ranks"""

    strategy: Literal["auto", "ddp", "fsdp", "hsdp", "fsdp1", "zero1", "zero2", "zero3"] = flag(
        "auto",
        "auto is what the launcher's config asks for or, with none, fsdp on several ranks,"
        " or hsdp where the measured links make that faster.",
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
        "Ranks that split each sequence (Ulysses). auto is 1, unless the run wouldn't fit in memory.",
        may_change=True,
    )
    offload_activations: bool | Literal["auto"] = flag(
        "auto",
        "Checkpoint every block, and keep their inputs in host memory. auto is false, unless the run wouldn't fit.",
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

    def resolve_strategy(self, world_size: int) -> str:
        """The strategy that really runs. One process has nothing to shard, so it uses one only to offload."""
        if world_size == 1 and not self.offload:
            return "single"
        return "fsdp" if self.strategy == "auto" else self.strategy

    def shard_degree(self, world_size: int, ranks_per_node: int) -> int:
        """How many ranks hold one copy of the base weights between them."""
        traits = STRATEGY_TRAITS[self.resolve_strategy(world_size)]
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
