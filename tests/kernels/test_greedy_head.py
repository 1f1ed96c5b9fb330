"""The head that marks greedy tokens, in tiles, against whole logits."""

import pytest
import torch

from qlora_dist.kernels.greedy_head import LogProbsAndGreedy
from qlora_dist.kernels.head import SLICE_ROWS, LMHeadOptions, LMHeadWeights


class ReversedShards:
    def __init__(self, weight):
        self.weight = weight

    def slices(self):
        for start in reversed(range(0, len(self.weight), 700)):
            yield slice(start, min(start + 700, len(self.weight))), self.weight[start : start + 700]


@pytest.mark.parametrize("tiling", ["chunks", "streamed", "sharded"])
def test_it_gives_what_whole_logits_do(tiling):
    torch.manual_seed(0)
    vocabulary = 2 * SLICE_ROWS + 77
    # Small whole numbers, so that the likeliest often tie.
    hidden, weight, rows = (torch.randint(-1, 2, (count, 16)).float() for count in (90, vocabulary, 3))
    rows, row_ids, bias = (
        3 * rows,
        torch.tensor([5, 1500, vocabulary - 1]),
        torch.randint(2, (vocabulary,)).float(),
    )
    logits = 9 * torch.tanh(0.5 * (hidden @ weight.index_copy(0, row_ids, rows).T + bias) / 9)
    first, last = logits.argmax(1), vocabulary - 1 - logits.flip(1).argmax(1)
    targets = torch.cat([first[:30], last[30:60], torch.randint(vocabulary, (30,))])
    assert (first != last)[30:60].any() and torch.isin(first, row_ids).any()

    head = LMHeadWeights(weight, bias, rows, row_ids, ReversedShards(weight) if tiling == "sharded" else None)
    options = LMHeadOptions(torch.float32, 32, 0.5, 9.0, may_stream=tiling == "streamed")
    expected = torch.stack([logits.log_softmax(1)[range(90), targets], (targets == first).float()], dim=1)
    torch.testing.assert_close(LogProbsAndGreedy(targets).from_hidden(hidden, head, options), expected)
    torch.testing.assert_close(LogProbsAndGreedy(targets).from_logits(logits), expected)
