"""A request for one completion, and the sampling of next tokens on the device.

A token's randomness is a hash of its request's seed and its place in the completion, so no batch, rank or
device changes it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from qlora_dist.kernels.attention import to_device

FinishReason = Literal["stop", "length", "abort"]
LogitsProcessor = Callable[[Tensor, Sequence[int]], Tensor]
"""From one sequence's logits [vocabulary] and its completion so far to the logits to sample from.

After running out of memory, it may be asked twice for the same place.
"""

# The vocabulary is sampled in two stages, a bucket and then a token of it, which needs little noise.
_BUCKET_TOKENS = 256
_WORD = 2**32 - 1


@dataclass(eq=False)
class Request:
    """One completion to generate, and what has come of it so far. A temperature of 0 is greedy."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    """Of this very sample, as `sample_seeds` gives it."""
    logits_processor: LogitsProcessor | None = None
    top_k_reported: int = 0
    """How many of the likeliest tokens `top_log_probs` gets at each place."""
    is_policy: bool = False
    """Whether `log_probs` are at the temperature, as a policy gradient needs them, and `entropies` are kept."""
    is_complete: Callable[[Sequence[int]], bool] | None = None
    """Says of the completion so far whether to end it there, as at a stop string. It then counts as aborted."""
    token_ids: list[int] = field(default_factory=list)
    """With the stop token, if one came."""
    log_probs: list[float] = field(default_factory=list)
    """The model's own: before the processor, the temperature and top_p."""
    entropies: list[float] = field(default_factory=list)
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def all_ids(self) -> list[int]:
        return self.prompt + self.token_ids

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def tokens_left(self) -> int:
        return self.max_new_tokens - len(self.token_ids)


def sample_seeds(seed: int, prompts: Iterable[Sequence[int]]) -> list[int]:
    """A seed for each prompt's sample, from `seed`, the prompt, and how often that prompt has come before."""
    seen: Counter[bytes] = Counter()
    seeds = []
    for prompt in prompts:
        key = xxhash.xxh3_128_digest(np.array(prompt, "<i8").tobytes())
        seeds.append(xxhash.xxh3_64_intdigest(key + b"%d %d" % (seed, seen[key])))
        seen[key] += 1
    return seeds


def force_token(logits: Tensor, token: int) -> Tensor:
    """Logits from which only `token` can be picked."""
    return torch.where(torch.arange(len(logits), device=logits.device) == token, 0.0, -torch.inf)


class Sampler:
    """Picks the next `steps` tokens of a batch of requests. The host waits for the device only in `append_tokens`."""

    def __init__(self, requests: Sequence[Request], steps: int, device: torch.device) -> None:
        self._requests = requests
        self._steps = steps
        self._samples = any(it.temperature for it in requests)
        self._least_top_p = min((it.top_p for it in requests if it.temperature), default=1.0)
        self._top_k = max(it.top_k_reported for it in requests)
        self._is_policy = any(it.is_policy for it in requests)
        assert not self._is_policy or all(it.is_policy and it.temperature for it in requests)
        self._picked: list[tuple[Tensor, Tensor]] = []
        self._noise: Tensor | None = None
        if self._samples:
            settings = np.array([(it.temperature, it.top_p) for it in requests], np.float32)
            self._temperature, self._top_p = to_device(settings, device).T[:, :, None]
            keys = np.array([(it.seed & _WORD, it.seed >> 32 & _WORD, len(it.token_ids)) for it in requests])
            self._keys = to_device(keys, device)

    def pick_tokens(self, logits: Tensor) -> Tensor:
        """From float32 logits [requests, vocabulary] to the next step's tokens [requests]."""
        processed = logits
        if any(it.logits_processor and not it.finish_reason for it in self._requests):
            assert self._steps == 1
            processed = torch.stack(
                [
                    it.logits_processor(row, it.token_ids)
                    if it.logits_processor and not it.finish_reason
                    else row
                    for it, row in zip(self._requests, logits, strict=True)
                ]
            )
        best, tokens = processed.max(dim=-1, keepdim=True)
        if self._samples:
            scaled = (processed - best).div_(self._temperature.clamp(min=1e-20))
            drawn = self._draw(self._keep_top_p(scaled) if self._least_top_p < 1 else scaled)
            tokens = torch.where(self._temperature > 0, drawn, tokens)
        reported = tokens
        if self._top_k:
            reported = torch.cat([tokens, logits.topk(min(self._top_k, logits.shape[1])).indices], dim=1)
        log_probs = (logits / self._temperature if self._is_policy else logits).log_softmax(dim=-1)
        scores = log_probs.gather(1, reported)
        if self._is_policy:
            # It travels as one more column, so that the host still waits only once.
            entropies = -log_probs.exp().mul_(log_probs).nansum(dim=-1, keepdim=True)
            reported, scores = torch.cat([reported, tokens], dim=1), torch.cat([scores, entropies], dim=1)
        self._picked.append((reported, scores))
        return tokens[:, 0]

    def append_tokens(self, stops: Collection[int]) -> None:
        """Gives each request the tokens that were picked, up to where it ends."""
        picked, scores = (torch.stack(parts, dim=1) for parts in zip(*self._picked, strict=True))
        # One copy, so that the host waits once.
        both = torch.stack([picked.int(), scores.float().view(torch.int32)]).cpu()
        ids, log_probs = both[0].tolist(), both[1].view(torch.float32).tolist()
        for request, own_ids, own_log_probs in zip(self._requests, ids, log_probs, strict=True):
            for (token, *top), (log_prob, *top_log_probs) in zip(own_ids, own_log_probs, strict=True):
                if request.finish_reason:
                    break
                request.token_ids.append(token)
                request.log_probs.append(log_prob)
                if request.is_policy:
                    request.entropies.append(top_log_probs.pop())
                if request.top_k_reported:
                    request.top_log_probs.append(
                        dict(zip(top[: request.top_k_reported], top_log_probs, strict=False))
                    )
                request.finish_reason = (
                    "stop" if token in stops else None if request.tokens_left else "length"
                )
                if token not in stops and request.is_complete and request.is_complete(request.token_ids):
                    request.finish_reason = "abort"

    def _keep_top_p(self, logits: Tensor) -> Tensor:
        """Keeps each row's likeliest tokens that together have its top_p."""
        probabilities = logits.softmax(dim=-1)
        count = logits.shape[1]
        if (
            logits.is_cpu
        ):  # The tokens below this bound have less than 1 - top_p between them, and need no sorting.
            count = max(1, int((probabilities >= (1 - self._least_top_p) / count).sum(dim=1).max()))
        top = probabilities.topk(count).values
        last_kept = (top.cumsum(dim=-1) < self._top_p).sum(dim=-1, keepdim=True).clamp(max=count - 1)
        return logits.masked_fill((probabilities < top.gather(1, last_kept)) & (self._top_p < 1), -torch.inf)

    def _draw(self, logits: Tensor) -> Tensor:
        """Gumbel-max sampling, whose choice survives the rounding that another batch brings, but for a near tie."""
        vocabulary = logits.shape[1]
        buckets = F.pad(logits, (0, -vocabulary % _BUCKET_TOKENS), value=-torch.inf).unflatten(
            1, (-1, _BUCKET_TOKENS)
        )
        if self._noise is None:
            self._noise = _gumbel_noise(self._keys, self._steps, _BUCKET_TOKENS + buckets.shape[1])
        of_tokens, of_buckets = self._noise[len(self._picked)].tensor_split([_BUCKET_TOKENS], dim=1)
        bucket = (buckets.logsumexp(dim=-1) + of_buckets).argmax(dim=-1, keepdim=True)
        within = buckets.gather(1, bucket[:, :, None].expand(-1, 1, _BUCKET_TOKENS))[:, 0] + of_tokens
        return (bucket * _BUCKET_TOKENS + within.argmax(dim=-1, keepdim=True)).clamp(max=vocabulary - 1)


def _gumbel_noise(keys: Tensor, steps: int, count: int) -> Tensor:
    """[steps, rows, count], from each row's two words of seed and its first place."""
    low, high, first = keys.T[:, None, :, None]
    places = first + torch.arange(steps, device=keys.device)[:, None, None]
    words = _mix_bits(
        _mix_bits(_mix_bits(places ^ low) ^ torch.arange(count, device=keys.device)) + high & _WORD
    )
    uniform = ((words >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _mix_bits(words: Tensor) -> Tensor:
    """A hash from 32 bits to 32. Its factors have 31, so that no product overflows int64."""
    words = (words ^ words >> 16) * 0x21F0AAAD & _WORD
    words = (words ^ words >> 15) * 0x735A2D97 & _WORD
    return words ^ words >> 15
