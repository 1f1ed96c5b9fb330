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
from qlora_dist.model.shrunken import VOCABULARY, random_weights, shrunken_config
from qlora_dist.model.skeleton import build_skeleton
from qlora_dist.model.source import ModelSource
from qlora_dist.model.weights.load import Storage
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.ops.kernels import Kernels
from qlora_dist.parallel.ddp import Replicate
from qlora_dist.parallel.strategy import Layout
from qlora_dist.runtime.device import Device
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.build import ModelBuilder
from qlora_dist.step.scorer import MicroBatch, Scorer

CPU = Ranks.alone().device


def _make_examples() -> list[Example]:
    """All share one prefix, two a longer one, and some of what is shared is supervised."""
    first, second, *tails = (
        np.random.default_rng(size).integers(3, VOCABULARY, size) for size in (9, 8, 7, 3, 10)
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

    def build(
        self, kernels: Kernels | None, device: Device = CPU, dtype: torch.dtype = torch.float32
    ) -> Scorer:
        """With the same weights each time. Without `kernels` it takes the plain path."""
        with torch.random.fork_rng(devices=[]):
            bare = build_skeleton(self._config, dtype, self.source.settings.trust_remote_code)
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
        storage = Storage.of(bare, dtype, self.quantization, blueprint.fast)
        # torchao's quantised training has no twin: both paths run the same code.
        blueprint = dataclasses.replace(
            blueprint, storage=storage, first_values=first_values, quantized_training="none"
        )
        strategy = Replicate(Layout("single"), dataclasses.replace(Ranks.alone(), device=device))
        builder = ModelBuilder(blueprint, WeightReader([], bare, in_memory=self._weights), strategy)
        for unit, role in builder.units:
            builder.load(unit, role)
        return builder.scorer.eval()

    def measure(
        self, kernels: Kernels | None, device: Device = CPU, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The log-probabilities of `EXAMPLES`, and their sum's gradient by tensor, on the host."""
        scorer = self.build(kernels, device, dtype)
        # The plain path takes one example at a time, so nothing can leak between them.
        batches = [[example] for example in EXAMPLES] if kernels is None else [EXAMPLES]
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

    @functools.cached_property
    def _config(self) -> PreTrainedConfig:
        return shrunken_config(self.source.config)

    @functools.cached_property
    def _weights(self) -> dict[str, Tensor]:
        return random_weights(self._config, self.source.settings.trust_remote_code)
