"""A small random copy of a run's model, built as the real one will be, for the start-up check."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import DDPStrategy, ParallelLayout
from qlora_dist.engine.build import ModelBuilder
from qlora_dist.engine.forward import LogProbModel, MicroBatch
from qlora_dist.kernels.registry import Kernel, Kernels
from qlora_dist.models.attention import find_eager_attention_layers
from qlora_dist.models.load import WeightReader, WeightStoragePolicy
from qlora_dist.models.meta_model import build_meta_model
from qlora_dist.models.patching import frozen_embedding_and_head
from qlora_dist.models.skeleton import (
    build_empty_model,
    find_decoder,
    find_decoder_blocks,
    find_fused_experts,
    get_towers,
    layer_configs,
    unwrap_peft,
)
from qlora_dist.models.source import ModelSource
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.runtime.device import Device

_MAX_TINY_MODEL_PARAMS = 100_000_000

TINY_VOCAB_SIZE = 128
TINY_SPECIAL_TOKENS = 32
"""The last ids are kept for tokens that a model treats apart, such as those that stand for an image."""
# Upper bounds. Windows, caps and thresholds are small enough to bite on a short example with random weights.
_TINY_CONFIG_LIMITS = {
    **dict.fromkeys(("ffn_hidden_size", "n_inner", "ffn_dim", "dff", "d_inner", "decoder_ffn_dim"), 64),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 32),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size", "attention_window_size"), 6),
    **dict.fromkeys(("index_topk", "indexer_budget", "keep_window_size", "floor_scale"), 6),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 2.0),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"), 16),
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size"), 16),
    "linear_num_key_heads": 2,
    **dict.fromkeys(("linear_num_value_heads", "linear_num_heads"), 4),
    "index_num_heads": 2,
    "linear_head_dim": 16,
    **dict.fromkeys(("index_kpool", "indexer_compress_ratio"), 2),
    "first_k_dense_replace": 1,
}
_MLP_WIDTH = re.compile(r"intermediate_size|ffn_hidden_size")
# Every token uses every expert, so that rounding can't send it to other ones.
_TINY_CONFIG_VALUES = {
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(
        ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"), 4
    ),
    **dict.fromkeys(("n_group", "topk_group", "num_expert_group"), 1),
}
_LAYER_TYPE_FIELDS = ("layer_types", "layers_block_type", "mlp_layer_types", "no_rope_layers")
_LAYER_INDEX_FIELDS = (
    "index_layers",
    "attn_layer_indices",
    "cross_attention_layers",
    "moe_layers",
    "full_attn_idxs",
)
_KV_HEAD_FIELDS = ("num_key_value_heads", "num_kv_heads", "num_global_key_value_heads", "num_query_groups")
_NO_LIMIT = (0.0, float("inf"))
_TINY_NUM_HEADS = 4
_TINY_HEAD_DIM = 16
# More than any of `PROBE_EXAMPLES` needs, and fewer than they have together.
_TINY_POSITIONS = 32

CPU = Ranks.alone().device
_LEAK_TOLERANCE = 1e-3


def _make_probe_examples() -> list[Example]:
    """Make three examples: all share one prefix, two a longer one, and some of what is shared is supervised."""
    first, second, *tails = (
        np.random.default_rng(size).integers(3, TINY_VOCAB_SIZE - TINY_SPECIAL_TOKENS, size)
        for size in (9, 8, 7, 3, 10)
    )
    rows = [
        np.concatenate(parts)
        for parts in ((first, second, tails[0]), (first, second, tails[1]), (first, tails[2]))
    ]
    return [Example(ids, np.where(np.arange(len(ids)) < 5, IGNORE_LABEL, ids)) for ids in rows]


PROBE_EXAMPLES = _make_probe_examples()


@dataclass(frozen=True)
class TinyModelCopy:
    """A model of the run's architecture and settings, with a few narrow layers and random weights."""

    source: ModelSource
    make_lora_config: Callable[[PreTrainedModel], LoraConfig | None]
    """Gives None for a full fine-tune."""
    quantization: str
    least_blocks: int = 0
    narrow_heads: bool = True
    shards_vocabulary: bool = False

    def build(
        self, kernels: Kernels, device: Device = CPU, dtype: torch.dtype = torch.float32
    ) -> LogProbModel:
        """Build the copy with `kernels`, and the same weights each time."""
        bare = self._skeleton(dtype)
        weights = self._weights
        adapters = self.make_lora_config(bare)
        if adapters and (rows := adapters.trainable_token_indices):
            used = sorted(set(PROBE_EXAMPLES[0].input_ids[6:9].tolist()))
            adapters.trainable_token_indices = dict.fromkeys(rows, used) if isinstance(rows, dict) else used
        meta_model = build_meta_model(self.source, bare, adapters, kernels=kernels)
        # Adapters start at zero, where an error in them would not show.
        generator = torch.Generator().manual_seed(0)
        first_values = {
            tensor: torch.randn(tensor.shape, generator=generator) * 0.1 * tensor.shape[-1] ** -0.5
            for name, tensor in meta_model.model.named_parameters()
            if ".lora_" in name and tensor.ndim > 1
        }
        storage = WeightStoragePolicy.for_model(bare, dtype, self.quantization, Kernel.HEAD in kernels)
        # torchao's quantised training has no reference implementation: both paths run the same code.
        meta_model = dataclasses.replace(
            meta_model, storage=storage, first_values=first_values, quantized_training="none"
        )
        is_sharded = self.shards_vocabulary and bool(frozen_embedding_and_head(unwrap_peft(meta_model.model)))
        strategy = DDPStrategy(
            ParallelLayout("single", shards_vocabulary=is_sharded),
            dataclasses.replace(Ranks.alone(), device=device),
        )
        builder = ModelBuilder(
            meta_model, WeightReader(WeightFiles([], bare.config), bare, in_memory=weights), strategy
        )
        for unit, role in builder.units:
            builder.load(unit, role)
        return builder.model.eval()

    def measure(
        self, kernels: Kernels, device: Device = CPU, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the log-probabilities of `PROBE_EXAMPLES`, and their sum's gradient by tensor, on the host."""
        scorer = self.build(kernels, device, dtype)
        # The reference implementation takes one example at a time, so nothing can leak between them.
        batches = [[example] for example in PROBE_EXAMPLES] if not kernels else [PROBE_EXAMPLES]
        as_micro_batch = functools.partial(
            MicroBatch,
            loss_chunk_tokens=16,
            share_prefixes=scorer.can_share_prefixes,
            has_uniform_token_weights=True,
        )
        log_probs = torch.cat([scorer(as_micro_batch(batch)) for batch in batches])
        trainable = {name: tensor for name, tensor in scorer.named_parameters() if tensor.requires_grad}
        grads = torch.autograd.grad(log_probs.sum(), list(trainable.values()), materialize_grads=True)
        return log_probs.detach().cpu(), {name: it.cpu() for name, it in zip(trainable, grads, strict=True)}

    def needs_more_than_text(self) -> bool:
        """Whether the decoder runs, so that it must be the wrapper around it that fails."""
        try:
            model = unwrap_peft(self.build(frozenset()).model)
            find_decoder(model)(
                input_ids=torch.from_numpy(PROBE_EXAMPLES[0].input_ids)[None], use_cache=False
            )
        except Exception:
            return False
        return bool(get_towers(model).paths)

    def with_runnable_heads(self) -> "TinyModelCopy":
        """Return this copy or, if the model can't take narrow heads, one with heads of the real size."""
        try:
            self.run_reference_path()
        except Exception:
            return dataclasses.replace(self, narrow_heads=False)
        return self

    def run_reference_path(self) -> None:
        """Run the reference implementation, and raise what it raises."""
        _ = self.expected

    @functools.cached_property
    def expected(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The reference implementation's log-probabilities and gradients, in float32 on the CPU."""
        return self.measure(frozenset())

    def has_eager_attention(self) -> bool:
        return bool(find_eager_attention_layers(self._skeleton(torch.float32)))

    def attends_to_future_tokens(self) -> bool:
        """Whether the model is an encoder, which would learn to copy its targets."""
        example = PROBE_EXAMPLES[0]
        other_end = np.concatenate([example.input_ids[:-4], example.input_ids[:4]])
        return self._log_probs_differ(
            frozenset(), CPU, torch.float32, [example], [Example(other_end, example.labels)], slice(-4)
        )

    def leaks_between_examples(self, kernels: Kernels, device: Device, dtype: torch.dtype) -> bool:
        """Whether one packed example changes the next. A small leak would hide in another comparison's rounding."""
        first, second = (Example(example.input_ids, example.input_ids) for example in PROBE_EXAMPLES[:2])
        backwards = Example(first.input_ids[::-1].copy(), first.labels)
        return self._log_probs_differ(
            kernels, device, dtype, [first, second], [backwards, second], slice(len(first.labels) - 1, None)
        )

    @torch.no_grad()
    def _log_probs_differ(
        self,
        kernels: Kernels,
        device: Device,
        dtype: torch.dtype,
        one: list[Example],
        other: list[Example],
        part: slice,
    ) -> bool:
        scorer = self.build(kernels, device, dtype)
        first, second = (scorer(MicroBatch(it, loss_chunk_tokens=16))[part] for it in (one, other))
        return bool((first - second).abs().max() > _LEAK_TOLERANCE)

    @functools.cached_property
    def _config(self) -> PreTrainedConfig:
        config = make_tiny_config(
            self.source.config, narrow_heads=self.narrow_heads, least_blocks=self.least_blocks
        )
        text = config.get_text_config()
        if not getattr(text, "rope_parameters", None):
            # A packed sequence may be longer than a table of positions, which not every model takes.
            for name in vars(text).keys() & {"max_position_embeddings", "n_positions"}:
                vars(text)[name] = _TINY_POSITIONS
        return config

    @functools.cached_property
    def _weights(self) -> dict[str, Tensor]:
        return random_weights(self._skeleton(torch.float32))

    @functools.cached_property
    def _skeletons(self) -> dict[torch.dtype, PreTrainedModel]:
        return {}

    def _skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        if dtype not in self._skeletons:
            with torch.random.fork_rng(devices=[]):
                self._skeletons[dtype] = build_empty_model(
                    self._config, dtype, self.source.settings.trust_remote_code
                )
            _tighten_time_step_limits(self._skeletons[dtype])
        return self._skeletons[dtype]


def _tighten_time_step_limits(skeleton: PreTrainedModel) -> None:
    """Make any limit on a Mamba layer's time step bite, since transformers' cached decoding may ignore it."""
    for module in skeleton.modules():
        if tuple(vars(module).get("time_step_limit") or _NO_LIMIT) != _NO_LIMIT:
            vars(module)["time_step_limit"] = (0.5, 1.0)


@torch.no_grad()
def random_weights(skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """Draw the same weights each time, exact in bfloat16, so that every compute dtype holds the same model."""
    if (size := skeleton.num_parameters()) > _MAX_TINY_MODEL_PARAMS:
        raise ValueError(f"its config doesn't shrink below {size:,} weights")
    generator = torch.Generator().manual_seed(0)
    experts = find_fused_experts(skeleton)
    drawn = {}
    for name, tensor in skeleton.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            values = 0.1 * noise - 3  # A recurrent state then lasts, and a leak of it shows.
        elif tensor.ndim < 2 or name.endswith("bias"):
            values = 0.1 * noise + (not name.endswith("bias"))
        else:
            values = noise * tensor.shape[-1] ** -0.5
        if name in experts:
            # Nearly alike, for the routers that choose among them whatever the config says.
            values[1:] = values[0] + 0.1 * values[1:]
        drawn[tensor] = values.bfloat16().to(torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return {name: drawn.get(tensor, tensor) for name, tensor in skeleton.state_dict(keep_vars=True).items()}


def make_tiny_config(
    config: PreTrainedConfig, vocabulary: int = TINY_VOCAB_SIZE, *, narrow_heads: bool, least_blocks: int = 0
) -> PreTrainedConfig:
    """Copy `config` with few and narrow decoder layers, and every feature that the original has.

    `narrow_heads` makes it smaller still, but some rotary encodings fit only their own head size.
    """
    config = copy.deepcopy(config)
    text = config.get_text_config()
    layers = layer_configs(config)
    differing = getattr(text, "per_layer_attributes", None)
    if differing:
        text.per_layer_config = None
    kept = _representative_layers(text, least_blocks)
    _shrink_widths(text, narrow_heads)
    _prune_config_layers(text, kept)
    for part in (config, text):
        _shrink_vocabulary(part, vocabulary)
    if differing:
        text.per_layer_config = {
            position: _tiny_per_layer_overrides(layers[index], layers[0], text, differing)
            for position, index in enumerate(kept)
        }
    return config


def min_representative_blocks(skeleton: PreTrainedModel) -> int:
    """Count how many of the first blocks it takes to have each kind of module that the model has."""
    first_seen: dict[type, int] = {}
    for count, block in enumerate(find_decoder_blocks(skeleton), start=1):
        for module in block.modules():
            first_seen.setdefault(type(module), count)
    return max(first_seen.values())


def _shrink_vocabulary(config: PreTrainedConfig, size: int) -> None:
    """Cut the vocabulary to `size`. Special tokens past its end get the last ids."""
    spare = itertools.count(size - 1, -1)
    for name, value in list(vars(config).items()):
        if "vocab_size" in name and isinstance(value, int):
            vars(config)[name] = min(value, size)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= size:
            vars(config)[name] = next(spare)


def _shrink_widths(config: PreTrainedConfig, narrow_heads: bool) -> None:
    values = vars(config)
    for name, value in list(values.items()):
        if isinstance(value, PreTrainedConfig):
            continue
        bound = _TINY_CONFIG_LIMITS.get(name, 64 if _MLP_WIDTH.search(name) else None)
        if bound and isinstance(value, int | float):
            values[name] = min(value, bound)
        elif bound and isinstance(value, list):
            values[name] = [it and min(it, bound) for it in value]
        elif name in _TINY_CONFIG_VALUES and value:
            values[name] = (
                [_TINY_CONFIG_VALUES[name]] * len(value)
                if isinstance(value, list)
                else _TINY_CONFIG_VALUES[name]
            )
    before = config.hidden_size
    _shrink_heads(config, narrow_heads)
    _shrink_mamba_sizes(config, before)


def _shrink_heads(config: PreTrainedConfig, narrow: bool) -> None:
    """Leave four attention heads, grouped if they were."""
    values = vars(config)
    heads = getattr(config, "num_attention_heads", None) or 8  # A purely recurrent model has none.
    before = values.get("head_dim") or config.hidden_size // heads
    aliases = {
        config.attribute_map.get("num_attention_heads"),
        "num_attention_heads",
        "decoder_attention_heads",
    }
    for name, value in values.items():
        if name in aliases:
            values[name] = _TINY_NUM_HEADS
        elif name in _KV_HEAD_FIELDS and isinstance(value, int):
            values[name] = _TINY_NUM_HEADS if value == heads else min(value, _TINY_NUM_HEADS // 2)
    if "qk_rope_head_dim" in values:
        # Latent attention has several sizes for a head, and none of them follows from the width.
        config.hidden_size = _TINY_NUM_HEADS * _TINY_HEAD_DIM
        return
    rope = getattr(config, "rope_parameters", None) or {}
    size = (
        min(before, _TINY_HEAD_DIM)
        if narrow and not rope.keys() & {"short_factor", "mrope_section"}
        else before
    )
    config.hidden_size = _TINY_NUM_HEADS * size
    for name in ("head_dim", "v_head_dim", "rotary_dim", "kv_channels"):
        if values.get(name):
            values[name] = values[name] * size // before
    if "llama_4_scaling_beta" in rope:
        rope["original_max_position_embeddings"] = 6


def _shrink_mamba_sizes(config: PreTrainedConfig, width_before: int) -> None:
    """Fit Mamba's heads to the new width, of which together they must be a multiple."""
    values = vars(config)
    for count, size in (
        ("mamba_n_heads", "mamba_d_head"),
        ("n_mamba_heads", "mamba_headdim"),
        ("num_heads", "head_dim"),
    ):
        if (
            (expand := values.get("mamba_expand") or values.get("expand"))
            and values.get(count)
            and size in values
        ):
            inner = expand * config.hidden_size
            if values.get("mamba_d_ssm"):
                values["mamba_d_ssm"] = inner
            values[count] = math.gcd(values[count], inner // 2)
            values[size] = inner // values[count]
    for name in ("lru_width", "embedding_size", "word_embed_proj_dim", "attention_hidden_size"):
        if values.get(name) and values[name] % width_before == 0:
            values[name] = values[name] // width_before * config.hidden_size


def _representative_layers(config: PreTrainedConfig, least: int) -> list[int]:
    """Choose the first layers, up to one of each kind. Where the last reuse earlier keys, each kind comes again."""
    count = config.num_hidden_layers
    lists = (getattr(config, name, None) or () for name in _LAYER_TYPE_FIELDS)
    kinds = list(zip(*(it for it in lists if len(it) == count), strict=True))
    first = {kind: kinds.index(kind) for kind in kinds}
    kept = list(range(min(count, max(2, least, 1 + max(first.values(), default=0)))))
    if vars(config).get("num_kv_shared_layers"):
        config.num_kv_shared_layers = len(first)
        kept += sorted(first.values())
    return kept


def _prune_config_layers(config: PreTrainedConfig, kept: list[int]) -> None:
    values = vars(config)
    count = config.num_hidden_layers
    for name, value in values.items():
        if (
            isinstance(value, list | tuple)
            and len(value) == count
            and name not in ("architectures", "eos_token_id")
        ):
            values[name] = [value[index] for index in kept]
    for name in _LAYER_INDEX_FIELDS:
        if isinstance(values.get(name), list):
            values[name] = [index for index in values[name] if index < len(kept)]
    with contextlib.suppress(AttributeError, NotImplementedError):  # Some count their list of layers instead.
        config.num_hidden_layers = len(kept)
    if "decoder_layers" in values:
        config.decoder_layers = len(kept)


def _tiny_per_layer_overrides(
    layer: PreTrainedConfig, first: PreTrainedConfig, small: PreTrainedConfig, names: set[str]
) -> dict[str, object]:
    """Shrink a block's own settings, so that its sizes keep their ratio to the first block's."""
    own = {name: getattr(layer, name) for name in names}
    sizes = (name for name in own if name == "head_dim" or _MLP_WIDTH.search(name))
    own |= {name: min(own[name], _TINY_NUM_HEADS // 2) for name in own.keys() & _KV_HEAD_FIELDS}
    own |= dict.fromkeys(own.keys() & {"num_attention_heads"}, _TINY_NUM_HEADS)
    return own | {name: own[name] * getattr(small, name) // getattr(first, name) for name in sizes}
