"""A small random copy of a run's model, built the way the real one will be, for the start-up check."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from qlora_dist.data.cache.store import IGNORE_LABEL, Example
from qlora_dist.model.blueprint import draw_blueprint
from qlora_dist.model.lean.vocabulary import frozen_ends
from qlora_dist.model.random_weights import random_weights
from qlora_dist.model.shrunken import SPECIAL_TOKENS, VOCABULARY, shrunken_config
from qlora_dist.model.skeleton import build_skeleton, causal_lm
from qlora_dist.model.source import ModelSource
from qlora_dist.model.towers import find_decoder, towers_of
from qlora_dist.model.weights.files import WeightFiles
from qlora_dist.model.weights.load import Storage
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.ops.kernels import Kernel, Kernels
from qlora_dist.parallel.ddp import Replicate
from qlora_dist.parallel.strategy import Layout
from qlora_dist.runtime.device import Device
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.build import ModelBuilder
from qlora_dist.step.scorer import MicroBatch, Scorer

CPU = Ranks.alone().device
_UNCHANGED = 1e-3


def _make_examples() -> list[Example]:
    """All share one prefix, two a longer one, and some of what is shared is supervised."""
    first, second, *tails = (
        np.random.default_rng(size).integers(3, VOCABULARY - SPECIAL_TOKENS, size)
        for size in (9, 8, 7, 3, 10)
    )
    rows = [
        np.concatenate(parts)
        for parts in ((first, second, tails[0]), (first, second, tails[1]), (first, tails[2]))
    ]
    return [Example(ids, np.where(np.arange(len(ids)) < 5, IGNORE_LABEL, ids)) for ids in rows]


EXAMPLES = _make_examples()


@dataclass(frozen=True)
class SmallCopy:
    source: ModelSource
    make_lora_config: Callable[[PreTrainedModel], LoraConfig | None]
    """Gives None for a full fine-tune."""
    quantization: str
    least_blocks: int = 0
    narrow_heads: bool = True
    divides_vocabulary: bool = False

    def build(self, kernels: Kernels, device: Device = CPU, dtype: torch.dtype = torch.float32) -> Scorer:
        """With the same weights each time."""
        bare = self._skeleton(dtype)
        weights = self._weights
        adapters = self.make_lora_config(bare)
        if adapters and (rows := adapters.trainable_token_indices):
            used = sorted(set(EXAMPLES[0].input_ids[6:9].tolist()))
            adapters.trainable_token_indices = dict.fromkeys(rows, used) if isinstance(rows, dict) else used
        blueprint = draw_blueprint(self.source, bare, adapters, kernels=kernels)
        # Adapters start at zero, where an error in them would not show.
        generator = torch.Generator().manual_seed(0)
        first_values = {
            tensor: torch.randn(tensor.shape, generator=generator) * 0.1 * tensor.shape[-1] ** -0.5
            for name, tensor in blueprint.model.named_parameters()
            if ".lora_" in name and tensor.ndim > 1
        }
        storage = Storage.of(bare, dtype, self.quantization, Kernel.HEAD in kernels)
        # torchao's quantised training has no twin: both paths run the same code.
        blueprint = dataclasses.replace(
            blueprint, storage=storage, first_values=first_values, quantized_training="none"
        )
        is_divided = self.divides_vocabulary and bool(frozen_ends(causal_lm(blueprint.model)))
        strategy = Replicate(
            Layout("single", slices_vocabulary=is_divided), dataclasses.replace(Ranks.alone(), device=device)
        )
        builder = ModelBuilder(
            blueprint, WeightReader(WeightFiles([], bare.config), bare, in_memory=weights), strategy
        )
        for unit, role in builder.units:
            builder.load(unit, role)
        return builder.scorer.eval()

    def measure(
        self, kernels: Kernels, device: Device = CPU, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The log-probabilities of `EXAMPLES`, and their sum's gradient by tensor, on the host."""
        scorer = self.build(kernels, device, dtype)
        # The plain path takes one example at a time, so nothing can leak between them.
        batches = [[example] for example in EXAMPLES] if not kernels else [EXAMPLES]
        as_micro_batch = functools.partial(
            MicroBatch,
            head_chunk_tokens=16,
            share_prefixes=scorer.can_share_prefixes,
            weighs_tokens_alike=True,
        )
        log_probs = torch.cat([scorer(as_micro_batch(batch)) for batch in batches])
        trainable = {name: tensor for name, tensor in scorer.named_parameters() if tensor.requires_grad}
        grads = torch.autograd.grad(log_probs.sum(), list(trainable.values()), materialize_grads=True)
        return log_probs.detach().cpu(), {name: it.cpu() for name, it in zip(trainable, grads, strict=True)}

    def needs_more_than_text(self) -> bool:
        """Whether the decoder runs, so that it must be the wrapper around it that fails."""
        try:
            model = causal_lm(self.build(frozenset()).model)
            find_decoder(model)(input_ids=torch.from_numpy(EXAMPLES[0].input_ids)[None], use_cache=False)
        except Exception:
            return False
        return bool(towers_of(model).paths)

    def that_runs(self) -> "SmallCopy":
        """This one or, if the model can't take narrow heads, one with heads of the real size."""
        try:
            self.run_plainly()
        except Exception:
            return dataclasses.replace(self, narrow_heads=False)
        return self

    def run_plainly(self) -> None:
        """Raise what the plain path raises."""
        _ = self.expected

    @functools.cached_property
    def expected(self) -> tuple[Tensor, dict[str, Tensor]]:
        """What the plain path measures, in float32 on the CPU."""
        return self.measure(frozenset())

    def sees_later_tokens(self) -> bool:
        """Whether the model is an encoder, which would learn to copy its targets."""
        example = EXAMPLES[0]
        other_end = np.concatenate([example.input_ids[:-4], example.input_ids[:4]])
        return self._differ(
            frozenset(), CPU, torch.float32, [example], [Example(other_end, example.labels)], slice(-4)
        )

    def leaks_between_examples(self, kernels: Kernels, device: Device, dtype: torch.dtype) -> bool:
        """A small leak would hide in the rounding of a comparison with the plain path."""
        first, second = (Example(example.input_ids, example.input_ids) for example in EXAMPLES[:2])
        backwards = Example(first.input_ids[::-1].copy(), first.labels)
        return self._differ(
            kernels, device, dtype, [first, second], [backwards, second], slice(len(first.labels) - 1, None)
        )

    @torch.no_grad()
    def _differ(
        self,
        kernels: Kernels,
        device: Device,
        dtype: torch.dtype,
        one: list[Example],
        other: list[Example],
        part: slice,
    ) -> bool:
        scorer = self.build(kernels, device, dtype)
        first, second = (scorer(MicroBatch(it, head_chunk_tokens=16))[part] for it in (one, other))
        return bool((first - second).abs().max() > _UNCHANGED)

    @functools.cached_property
    def _config(self) -> PreTrainedConfig:
        return shrunken_config(
            self.source.config, narrow_heads=self.narrow_heads, least_blocks=self.least_blocks
        )

    @functools.cached_property
    def _weights(self) -> dict[str, Tensor]:
        return random_weights(self._skeleton(torch.float32))

    @functools.cached_property
    def _skeletons(self) -> dict[torch.dtype, PreTrainedModel]:
        return {}

    def _skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        if dtype not in self._skeletons:
            with torch.random.fork_rng(devices=[]):
                self._skeletons[dtype] = build_skeleton(
                    self._config, dtype, self.source.settings.trust_remote_code
                )
        return self._skeletons[dtype]
