"""A frozen head on a CPU, a slice of the vocabulary at a time, with a running softmax.

Each slice of the weight is widened once for both of its products, and its logits are used while they are in the
cache. The logits of the whole vocabulary never exist.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.ops.matmul import matmul

SLICE_ROWS = 1024
STREAMED_TOKENS = 1024
"""The most to give in one call."""
# MKL's exp takes four times as long as torch's own exp2.
_LOG2_E = math.log2(math.e)


def stream_losses(
    inputs: Tensor, targets: Tensor, weight: Tensor, scale: float, *, with_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """In float32: each token's loss, and its gradient for `inputs` [tokens, width], which has the compute type.

    The sums leave out the target, so that neither result cancels away when the model is nearly sure of it.
    """
    tokens = len(targets)
    target_logits = torch.empty(tokens, 1)
    top = torch.full((tokens, 1), torch.finfo(torch.float32).min)
    mass = torch.zeros(tokens, 1)
    expected_row = torch.zeros(inputs.shape) if with_grad else None
    slices = weight.split(SLICE_ROWS)
    counts = torch.bincount(targets // SLICE_ROWS, minlength=len(slices)).tolist()
    columns = targets % SLICE_ROWS
    for rows, owners in zip(slices, targets.argsort().split(counts), strict=True):
        rows = rows.to(inputs.dtype)
        logits = matmul(inputs, rows.T).float()
        if scale != 1:
            logits.mul_(scale)
        if len(owners):
            target_logits[owners, 0] = logits[owners, columns[owners]]
            logits[owners, columns[owners]] = -torch.inf
        new_top = torch.maximum(top, logits.amax(dim=1, keepdim=True))
        fading = (top - new_top).exp_()
        top = new_top
        shares = logits.sub_(top).mul_(_LOG2_E).exp2_()
        mass = torch.addcmul(shares.sum(dim=1, keepdim=True), mass, fading)
        if expected_row is not None:
            expected_row = matmul(shares.to(inputs.dtype), rows).float().addcmul_(expected_row, fading)
    odds_against = mass.log() + (top - target_logits)
    losses = F.softplus(odds_against)[:, 0]
    if expected_row is None:
        return losses, None
    target_rows = weight.index_select(0, targets).to(inputs.dtype)
    return losses, expected_row.div_(mass).sub_(target_rows).mul_(odds_against.sigmoid() * scale)
