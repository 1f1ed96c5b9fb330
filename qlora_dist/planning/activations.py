"""What one token leaves in one block for the backward pass, counted from the block's shapes."""

import copy
from dataclasses import dataclass
from typing import Any

from peft.tuners import lora
from torch import nn

from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast.fused_layers import fuse_mlps, fuse_norms
from qlora_dist.model.quantization.quantize import find_fused_experts
from qlora_dist.model.skeleton import ADAPTER_NAME, causal_lm, find_blocks
from qlora_dist.ops.cpu.blockwise_attention import kept_weights


@dataclass(frozen=True)
class TokenSizes:
    """Bytes for each token of a micro-batch."""

    kept: int
    """By a block that isn't recomputed, attention aside."""
    saved_by_fusing: int
    """What FSDP1 adds to that, by running the MLP's layers one by one."""
    working: int
    """Alive only while one block's backward pass runs."""
    attention: int
    """Queries, keys, values and output, as an accelerator's kernels keep them."""
    attention_on_cpu: int
    score_bytes: int
    """For each pair of a token and one in its example: the plain path's mask, or its unfused scores."""
    weight_bytes: int
    """For each attention weight that the fast step keeps on a CPU, in all heads."""

    def attention_bytes(self, example_tokens: int, *, on_cpu: bool) -> int:
        kept = self.weight_bytes * kept_weights(example_tokens) // example_tokens
        return (
            self.attention_on_cpu + kept if on_cpu else self.attention
        ) + self.score_bytes * example_tokens


def count_token(blueprint: Blueprint) -> TokenSizes:
    core, config = causal_lm(blueprint.model), blueprint.bare.config.get_text_config()
    trains_every_weight, item = core is blueprint.model, blueprint.storage.compute.itemsize
    # The last block, because mixtures of experts may start with a few dense ones.
    block: Any = copy.deepcopy(find_blocks(core)[-1])
    if blueprint.fast:
        fuse_norms(block)
        fuse_mlps([block], blueprint.storage.compute)
    hidden, heads = config.hidden_size, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or hidden // heads
    query = heads * head_width
    key = (getattr(config, "num_key_value_heads", None) or heads) * head_width

    norms = 0
    for name, module in block.named_modules():
        if "Norm" in type(module).__name__:
            width = query if name.endswith("q_norm") else key if name.endswith("k_norm") else hidden
            norms += width * (4 + item if trains_every_weight else item if _is_fused(module) else 4)
    adapted = [module for module in block.modules() if isinstance(module, lora.Linear)]
    has_dropout = any(isinstance(layer.lora_dropout[ADAPTER_NAME], nn.Dropout) for layer in adapted)
    inputs = (2 * hidden * (not has_dropout) + sum(layer.r[ADAPTER_NAME] for layer in adapted)) * item
    for layer in adapted:
        inputs += layer.out_features * item * layer.use_dora[ADAPTER_NAME]
        if has_dropout:
            # The mask and the dropped input. The MLP's last layer keeps the latter in place of its input.
            inputs += (2 if layer.in_features in (hidden, query) else 1) * layer.in_features * item
        elif not blueprint.fast and item < 4:
            inputs += layer.in_features * item  # Autocast makes each adapter a copy of its own.

    has_fused_mlp = _is_fused(getattr(block, "mlp", None))
    inner = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * hidden
    if find_fused_experts(find_blocks(blueprint.bare)[-1]):
        inner = getattr(config, "moe_intermediate_size", None) or inner
        experts = config.num_experts_per_tok * (4 * inner + 3 * hidden)
        shared = 4 * (getattr(config, "shared_expert_intermediate_size", None) or 0)
        # Quantised or adapted experts are always recomputed.
        mlp, working = (shared + experts, experts // 2) if trains_every_weight else (shared, 3 * experts // 2)
    else:
        wide = [name for name, _ in block.named_modules() if name.endswith(("gate_proj", "gate_up_proj"))]
        mlp, working = (4 if wide and not has_fused_mlp else 2) * inner, 2 * inner

    # Most kernels need keys and values repeated for each query head. The fast step on a CPU doesn't.
    repeated, grouped = 4 * query * item, 2 * (query + key) * item
    is_eager = blueprint.bare.config._attn_implementation == "eager"
    return TokenSizes(
        kept=norms + inputs + mlp * item,
        saved_by_fusing=2 * inner * item * has_fused_mlp,
        working=(working + 2 * hidden) * item,
        attention=repeated,
        attention_on_cpu=grouped if blueprint.fast else repeated,
        score_bytes=0 if blueprint.fast else heads * (4 + 2 * item) if is_eager else item,
        weight_bytes=heads * item * blueprint.fast,
    )


def _is_fused(module: nn.Module | None) -> bool:
    return module is not None and "forward" in vars(module)
