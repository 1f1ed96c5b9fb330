"""transformers' classes that compute exactly what the fused forms do. The start-up check confirms it for each run."""

from torch import nn

from qlora_dist.ops.gates import Activation
from qlora_dist.ops.kernels import Kernel, Kernels

_LIKE_LLAMA = (
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
    "Phi3",
    "SmolLM3",
    "Granite",
)
_LIKE_GEMMA = ("Gemma", "Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
_ATTENDING_LIKE_LLAMA = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")

NORMS = {f"{family}RMSNorm" for family in _LIKE_LLAMA}
OFFSET_NORMS = {f"{family}RMSNorm" for family in _LIKE_GEMMA}
ATTENTIONS = {f"{family}Attention" for family in _ATTENDING_LIKE_LLAMA}
BLOCKS = {f"{family}DecoderLayer" for family in _ATTENDING_LIKE_LLAMA}
_MLPS = {f"{family}MLP" for family in (*_LIKE_LLAMA, *_LIKE_GEMMA, "Gemma4Text")}


def mlp_activation(module: nn.Module | None) -> Activation | None:
    """None unless it is a gated MLP that can be fused."""
    if type(module).__name__ not in _MLPS or not hasattr(module, "gate_proj"):
        return None
    name = type(getattr(module, "act_fn", None)).__name__
    return "silu" if "SiLU" in name else "gelu_tanh" if "GELUTanh" in name else None


def usable_liger_kernels(model: nn.Module) -> Kernels:
    """Those that some layer of the model would call."""
    names = {type(module).__name__ for module in model.modules()}
    is_used = {
        Kernel.LIGER_GATE: any(map(mlp_activation, model.modules())),
        Kernel.LIGER_NORM: bool(names & (OFFSET_NORMS | BLOCKS)),
        Kernel.LIGER_ROTARY: bool(names & ATTENTIONS),
        Kernel.LIGER_SOFTMAX: True,
    }
    return frozenset(filter(is_used.__getitem__, is_used))
