"""The LM head for scoring given tokens: each one's log-probability, and whether it is the likeliest."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qlora_dist.kernels.head import LMHeadOptions, LMHeadWeights, exp_in_place, head_logits, streamed_logits


class LogProbsAndGreedy:
    """A `HeadFunction` that gives [tokens, 2]: a target's log-probability, and 1 if greedy decoding would pick it."""

    def __init__(self, targets: Tensor) -> None:
        self._targets = targets

    def for_tokens(self, places: Tensor) -> "LogProbsAndGreedy":
        return LogProbsAndGreedy(self._targets[places])

    def from_logits(self, logits: Tensor) -> Tensor:
        log_probs = logits.log_softmax(dim=1).gather(1, self._targets[:, None])[:, 0]
        return torch.stack([log_probs, (logits.argmax(dim=1) == self._targets).float()], dim=1)

    @torch.no_grad()
    def from_hidden(self, hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
        targets = self._targets
        picked = hidden.new_zeros(len(targets), dtype=torch.float32)
        maxima, totals = torch.full_like(picked, -torch.inf), torch.full_like(picked, -torch.inf)
        likeliest = torch.zeros_like(targets)
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk, first_id, logits in _logit_tiles(hidden, head, options):
                offsets = targets[chunk] - first_id
                columns = offsets.clamp(0, logits.shape[1] - 1)
                own = logits.gather(1, columns[:, None])[:, 0]
                picked[chunk] = torch.where(columns == offsets, own, picked[chunk])
                best, ids = logits.max(dim=1)
                ids += first_id
                # Of equal logits, which 16 bits often give, the lowest id wins, as in argmax.
                wins = (best > maxima[chunk]) | ((best == maxima[chunk]) & (ids < likeliest[chunk]))
                likeliest[chunk] = torch.where(wins, ids, likeliest[chunk])
                maxima[chunk] = torch.maximum(maxima[chunk], best)
                sums = exp_in_place(logits.sub_(best[:, None])).sum(dim=1)
                totals[chunk] = torch.logaddexp(totals[chunk], sums.log_().add_(best))
        return torch.stack([picked - totals, (likeliest == targets).float()], dim=1)


def _logit_tiles(
    hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions
) -> Iterator[tuple[slice, int, Tensor]]:
    if head.shards or options.may_stream:
        yield from streamed_logits(hidden, head, options)
        return
    for start in range(0, len(hidden), options.chunk_tokens):
        chunk = slice(start, start + options.chunk_tokens)
        yield chunk, 0, head_logits(hidden[chunk], head, options)
