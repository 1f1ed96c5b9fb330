"""Autoregressive decoding: batches of prompts with their KV cache, and the loop that generates a token at a time."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TopPLogitsWarper
from transformers.utils import ModelOutput

from qlora_dist.data.batch import (
    MIN_SHARED_PREFIX,
    PrefixTree,
    common_prefix_length,
    flatten_prefix_tree,
    sort_by_prefix,
)
from qlora_dist.data.images import image_keys_in
from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.distributed.strategy import Strategy
from qlora_dist.kernels.attention import to_device
from qlora_dist.kernels.kv_cache import KVCache
from qlora_dist.kernels.registry import Kernels
from qlora_dist.memory.step_plan import GenerationLimits
from qlora_dist.models.attention import ForwardContext
from qlora_dist.models.skeleton import rotary_switch_length
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.vision.encoder import SequencePlacement

logger = logging.getLogger(__name__)

DecodingMethod = Literal["tree", "padded", "uncached"]
TokenSelector = Callable[[Tensor, Sequence[int], int], list[int]]
"""Picks the next tokens from logits [rows, vocabulary], each row's prompt number, and how many it has generated."""


class TreeDecodeBatch:
    """Prompts with our own KV cache: prefill passes read them as a prefix tree, and each later pass adds a token."""

    def __init__(
        self, prompts: Sequence[Sequence[int]], room: int, pass_tokens: int, device: torch.device
    ) -> None:
        self.rows = [list(prompt) for prompt in prompts]
        self._prompts = [np.array(prompt, np.int64) for prompt in prompts]
        self._device = device
        self._cache = KVCache(list(map(len, prompts)), common_prefix_length(self._prompts), room, device)
        self._unread = _split_prefill(self._prompts, pass_tokens)
        self.prefill_passes = len(self._unread)
        self._read: SequencePlacement | None = None

    def next_pass(self, kernels: Kernels) -> tuple[dict[str, Tensor], ForwardContext, Tensor]:
        """The model's inputs, their forward context, and the positions that predict the next tokens."""
        if self._unread:
            part = self._unread.pop(0)
            tree = PrefixTree.of(self._prompts[part])
            segments, positions = flatten_prefix_tree(tree, self._device)
            places = [segments.positions(leaf) for leaf in tree.leaves]
            self._cache.begin_prefill(part.start, places)
            self._read = SequencePlacement(self._prompts[part], places)
            ids = np.concatenate(tree.tokens)
            last = to_device(np.array([it[-1] for it in places]), self._device)
            row = ForwardContext(segments, last, kernels, self._cache)
        else:
            self._cache.begin_decode()
            self._read = None
            ids = np.array([tokens[-1] for tokens in self.rows])
            positions = np.array([len(tokens) - 1 for tokens in self.rows])
            last = to_device(np.arange(len(ids)), self._device)
            row = ForwardContext([len(tokens) for tokens in self.rows], last, kernels, self._cache)
        arrays = {"input_ids": ids, "position_ids": positions}
        return {name: to_device(array[None], self._device) for name, array in arrays.items()}, row, last

    def placement(self) -> SequencePlacement:
        """Where each sequence lies in the pass that `next_pass` gave."""
        return self._read or SequencePlacement(
            list(map(np.array, self.rows)), list(np.arange(len(self.rows))[:, None])
        )

    def try_to_keep_rows(self, rows: Sequence[int]) -> bool:
        """Drops the other rows, if that is worth copying the KV cache."""
        if len(rows) > 0.75 * len(self.rows):
            return False
        self.rows = [self.rows[row] for row in rows]
        self._cache.keep_rows(rows)
        return True


def _split_prefill(prompts: Sequence[np.ndarray], pass_tokens: int) -> list[slice]:
    """Splits sorted prompts into prefill passes, counting what one shares with the one before it only once."""
    starts = [0]
    tokens = len(prompts[0])
    for number in range(1, len(prompts)):
        _, (_, overlap) = sort_by_prefix(prompts[number - 1 : number + 1])
        tokens += len(prompts[number]) - max(0, overlap - MIN_SHARED_PREFIX)
        if tokens > pass_tokens:
            starts.append(number)
            tokens = len(prompts[number])
    return list(map(slice, starts, [*starts[1:], len(prompts)]))


class PaddedDecodeBatch:
    """Left-padded prompts with transformers' KV cache. It serves any model, and shares no prefix."""

    prefill_passes = 1

    def __init__(self, prompts: Sequence[Sequence[int]], *, use_cache: bool = True) -> None:
        self.rows = [list(prompt) for prompt in prompts]
        self._use_cache = use_cache
        self._cache: dict[str, object] = {}

    def uncached_inputs(
        self, model: PreTrainedModel, device: torch.device, *, with_mask: bool
    ) -> dict[str, Any]:
        """The model's inputs for the tokens that the cache lacks."""
        width = max(map(len, self.rows))
        if width - 1 == rotary_switch_length(model.config):
            self._cache = {}  # Every earlier key now has another encoding.
        ids = torch.tensor([[0] * (width - len(row)) + row for row in self.rows])
        positions = torch.stack([torch.arange(len(row) - width, len(row)) for row in self.rows])
        new = slice(-1 if self._cache else 0, None)
        tensors = {"input_ids": ids[:, new].contiguous()}
        if "position_ids" in inspect.signature(model.forward).parameters:
            tensors["position_ids"] = positions[:, new].clamp(min=0)
        # A purely recurrent model's state holds no padding, so it takes the mask only once.
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
        has_attention = set(layer_types) != {"linear_attention"}
        if with_mask and (has_attention or not self._cache):
            tensors["attention_mask"] = (positions >= 0).long()
        inputs = {name: to_device(tensor, device) for name, tensor in tensors.items()}
        return {**inputs, **self._cache, "use_cache": self._use_cache}

    def placement(self, columns: int) -> SequencePlacement:
        """Where each sequence lies in a pass over the rows' last `columns`."""
        ends = range(columns, columns * len(self.rows) + 1, columns)
        places = [
            np.arange(end - min(columns, len(row)), end) for row, end in zip(self.rows, ends, strict=True)
        ]
        return SequencePlacement(list(map(np.array, self.rows)), places)

    def update_cache(self, output: ModelOutput) -> None:
        """Keeps the cache that a forward pass returned, under the name that this model and release give it."""
        names = ("cache", "past_key_values", "cache_params") if self._use_cache else ()
        self._cache = {name: value for name, value in output.items() if name in names}

    def try_to_keep_rows(self, rows: Sequence[int]) -> bool:
        """Drops no row, since not every one of transformers' caches can."""
        return False


DecodeBatch = TreeDecodeBatch | PaddedDecodeBatch


@dataclass(frozen=True)
class DecodingPlan:
    """How a model generates. But for near ties, only `stops` and `context` change a completion."""

    method: DecodingMethod
    limit: GenerationLimits
    stops: Collection[int]
    context: int | None = None

    def with_method(self, method: DecodingMethod) -> "DecodingPlan":
        """The same plan with another method. Without a KV cache, prompts go one at a time."""
        return replace(
            self, method=method, limit=replace(self.limit, rows=1) if method == "uncached" else self.limit
        )

    def new_batch(self, prompts: Sequence[Sequence[int]], room: int, device: torch.device) -> DecodeBatch:
        if self.method == "tree":
            return TreeDecodeBatch(prompts, room, self.limit.pass_tokens, device)
        return PaddedDecodeBatch(prompts, use_cache=self.method == "padded")


def greedy(logits: Tensor, numbers: Sequence[int], generated: int) -> list[int]:
    """The `TokenSelector` of greedy decoding."""
    return logits.argmax(dim=-1).tolist()


class Sampler:
    """Temperature and top-p sampling, where a temperature of 0 is greedy.

    Each prompt draws from a generator of its own, on the host, so no batch, rank or device changes its completion.
    """

    def __init__(self, temperature: float, top_p: float, seeds: Sequence[int]) -> None:
        self._temperature = temperature
        self._top_p = top_p
        self._seeds = seeds
        self._generators: dict[int, torch.Generator] = {}

    def __call__(self, logits: Tensor, numbers: Sequence[int], generated: int) -> list[int]:
        if not self._temperature:
            return greedy(logits, numbers, generated)
        if not generated:  # A batch that ran out of memory starts again.
            self._generators = {
                number: torch.Generator().manual_seed(self._seeds[number]) for number in numbers
            }
        logits = logits.cpu() / self._temperature
        kept = TopPLogitsWarper(self._top_p)(None, logits) if self._top_p < 1 else logits
        return [
            int(torch.multinomial(row, 1, generator=self._generators[number]))
            for row, number in zip(kept.softmax(dim=-1), numbers, strict=True)
        ]


class RecordingSampler(Sampler):
    """A sampler that keeps the model's log-probability of each token that it picks."""

    def __init__(self, temperature: float, top_p: float, seeds: Sequence[int]) -> None:
        super().__init__(temperature, top_p, seeds)
        self.log_probs: dict[int, list[float]] = {}
        """By prompt. They may go on past its stop token."""

    def __call__(self, logits: Tensor, numbers: Sequence[int], generated: int) -> list[int]:
        logits = logits.cpu()
        tokens = super().__call__(logits, numbers, generated)
        picked = logits.float().log_softmax(dim=-1)[range(len(tokens)), tokens].tolist()
        for number, log_prob in zip(numbers, picked, strict=True):
            self.log_probs.setdefault(number, [])[generated:] = [log_prob]
        return tokens


@torch.no_grad()
def generate_tokens(
    strategy: Strategy,
    prompts: Sequence[Sequence[int]],
    decoding: DecodingPlan,
    max_new_tokens: int,
    select: TokenSelector = greedy,
    before_pass: Callable[[], object] = lambda: None,
    prefetch_images: Callable[[Iterable[int]], object] = lambda _: None,
) -> list[list[int]]:
    """Generates each prompt's completion, with its stop token if it reached one. All ranks call it, and get all."""
    ranks = strategy.ranks

    def any_rank_works(this_one: bool) -> bool:
        before_pass()
        return bool(ranks.max(this_one)[0])

    def forward(batch: DecodeBatch) -> Tensor:
        any_rank_works(True)
        return strategy.forward(batch)

    def batching_key(number: int) -> list[int]:
        return list(prompts[number]) if decoding.method == "tree" else [len(prompts[number])]

    def decode(numbers: list[int], room: int) -> dict[int, list[int]]:
        batch = decoding.new_batch([prompts[number] for number in numbers], room, ranks.device.torch)
        return _decode_batch(batch, numbers, room, decoding.stops, select, forward)

    own = sorted(range(len(prompts)), key=batching_key)[ranks.rank :: ranks.world_size]
    prefetch_images(key for number in own for key in image_keys_in(prompts[number]))
    completions: dict[int, list[int]] = {}
    most_rows = decoding.limit.rows
    with tqdm(
        desc="Generating", total=len(own), leave=False, delay=2, disable=not shows_progress_bars()
    ) as bar:
        for waiting, room in _split_prompts(prompts, own, decoding, max_new_tokens):
            while numbers := [number for number in waiting if number not in completions][:most_rows]:
                try:
                    completions |= decode(numbers, room)
                    bar.update(len(numbers))
                except torch.OutOfMemoryError:
                    if len(numbers) == 1 or not strategy.can_retry_update:
                        raise
                    most_rows = len(numbers) // 2
                    logger.warning(
                        f"Generation ran out of memory, and goes on with {most_rows} sequence(s) at once."
                    )
    # A sharded model needs every rank in every pass.
    while any_rank_works(False):
        strategy.forward(decoding.new_batch([[0, 0]], 1, ranks.device.torch))
    completions = {
        number: tokens for theirs in ranks.gather(completions) for number, tokens in theirs.items()
    }
    return [completions[number] for number in range(len(prompts))]


def completion_text(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], completion: list[int], stops: Collection[int]
) -> str:
    """Decodes a completion, without its stop token."""
    has_stopped = bool(completion) and completion[-1] in stops
    return decode_completion(tokenizer, prompt, completion[:-1] if has_stopped else completion)


def _decode_batch(
    batch: DecodeBatch,
    numbers: list[int],
    room: int,
    stops: Collection[int],
    select: TokenSelector,
    forward: Callable[[DecodeBatch], Tensor],
) -> dict[int, list[int]]:
    completions: dict[int, list[int]] = {number: [] for number in numbers}
    logits = torch.cat([forward(batch) for _ in range(batch.prefill_passes)])
    for generated in range(room):
        for row, number, token in zip(batch.rows, numbers, select(logits, numbers, generated), strict=True):
            row.append(token)
            if not generated or completions[number][-1] not in stops:
                completions[number].append(token)
        unfinished = [row for row, number in enumerate(numbers) if completions[number][-1] not in stops]
        if not unfinished or generated + 1 == room:
            break
        if batch.try_to_keep_rows(unfinished):
            numbers = [numbers[row] for row in unfinished]
        logits = forward(batch)
    return completions


def _split_prompts(
    prompts: Sequence[Sequence[int]], numbers: list[int], decoding: DecodingPlan, max_new_tokens: int
) -> Iterator[tuple[list[int], int]]:
    """Splits the prompts into batches, each with the most tokens to add, which is less near the context's end."""
    limit = decoding.limit
    by_room: dict[int, list[int]] = {}
    for number in numbers:
        left = decoding.context - len(prompts[number]) if decoding.context else max_new_tokens
        by_room.setdefault(min(max_new_tokens, left), []).append(number)

    def fits(batch: list[int], room: int) -> bool:
        longest = max(len(prompts[number]) for number in batch)
        common = 0
        if decoding.method == "tree":
            # They are sorted, so all share what the first and the last do.
            common = common_prefix_length([np.array(prompts[number]) for number in (batch[0], batch[-1])])
        elif len(batch) * longest > limit.pass_tokens:
            return False
        cached = common + len(batch) * (longest - common + room + limit.state_tokens)
        return len(batch) <= limit.rows and cached <= limit.cached_tokens

    for room, waiting in by_room.items():
        batch: list[int] = []
        for number in waiting:
            if batch and not fits([*batch, number], room):
                yield batch, room
                batch = []
            batch.append(number)
        yield batch, room
