"""Liger's Triton kernels, called as functions. Only `registry` imports this, once a run has chosen them."""

from dataclasses import dataclass

import torch
import triton
from liger_kernel.ops import cross_entropy, geglu, swiglu
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from torch import Tensor

from qlora_dist.kernels.layers import Activation, GateGradients

_GATES = {
    "silu": (swiglu.swiglu_forward, swiglu.swiglu_backward),
    "gelu_tanh": (geglu.geglu_forward, geglu.geglu_backward),
}


@dataclass(frozen=True)
class LigerGatedActivation:
    """SwiGLU or GeGLU by Liger's kernels."""

    activation: Activation

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return _GATES[self.activation][0](gate, value)[2]

    def backward(
        self, gate: Tensor, value: Tensor, *, with_output: bool
    ) -> tuple[Tensor | None, GateGradients]:
        def gradients(grad: Tensor) -> tuple[Tensor, Tensor]:
            return _GATES[self.activation][1](gate, value, grad)

        return self.forward(gate, value) if with_output else None, gradients


def apply_rotary_qk(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate query and key as `layers.apply_rotary_qk` does. It overwrites them, and later their gradients."""
    return LigerRopeFunction.apply(query.transpose(1, 2), key.transpose(1, 2), cos, sin)


def add_rms_norm(added: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of `residual + added`, and that sum."""
    return LigerFusedAddRMSNormFunction.apply(
        added, residual, weight.to(added.dtype), eps, 0.0, "llama", False
    )


def gemma_rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's RMSNorm: all in float32, and scaled by 1 + weight."""
    # Not in place: the output's gradient may be the residual's too.
    return LigerRMSNormFunction.apply(inputs, weight, eps, 1.0, "gemma", False)


def cross_entropy_in_place(logits: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    """Return each token's loss, and overwrite `logits` with its gradient.

    Liger's own function around this kernel makes the host wait three times.
    """
    tokens, vocabulary = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    cross_entropy.liger_cross_entropy_kernel[(tokens,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=targets,
        Y_stride=targets.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        n_cols=vocabulary,
        softcap=softcap,
        HAS_SOFTCAPPING=softcap is not None,
        HAS_GRADIENTS=True,
        BLOCK_SIZE=min(cross_entropy.MAX_FUSED_SIZE, triton.next_power_of_2(vocabulary)),
        num_warps=16 if torch.version.hip else 32,
        **_NO_EXTRAS,
    )
    return losses


_NO_EXTRAS = {
    **dict.fromkeys(("weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr")),
    **dict.fromkeys(("token_accuracy_stride", "predicted_tokens_stride"), 0),
    **dict.fromkeys(("n_non_ignore", "sum_non_ignore_weight", "weight_sum"), 1.0),
    **dict.fromkeys(("lse_square_scale", "label_smoothing"), 0.0),
    **dict.fromkeys(
        ("RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS", "HAS_WEIGHT"), False
    ),
    "ignore_index": -100,
    "reduction": "none",
}
