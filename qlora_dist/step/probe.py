"""Before any weights load: does the fast step equal the plain path on a shrunken model of this very kind?"""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qlora_dist.data.cache.store import IGNORE_LABEL, Example
from qlora_dist.model.fast.experts import densify_on_use
from qlora_dist.model.fast.speedups import use_fast_step
from qlora_dist.model.shrunken import VOCABULARY, shrunken_model
from qlora_dist.model.source import ModelSource
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.loss_model import Continuations, LossModel, MicroBatch

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4

MakeLoraConfig = Callable[[Any], Any]
"""Takes a model, and gives None for a full fine-tune."""


def takes_fast_step(source: ModelSource, make_lora_config: MakeLoraConfig, ranks: Ranks) -> bool:
    """Rank 0's verdict, for all ranks."""
    if not source.settings.fast_path:
        return False
    trust = source.settings.trust_remote_code
    obstacle = fast_step_obstacle(source.config, make_lora_config, trust) if ranks.rank == 0 else None
    if obstacle := ranks.broadcast(obstacle):
        logger.warning(
            f"Taking the plain path, which is slower. The fast step doesn't fit this model: {obstacle}."
        )
    return obstacle is None


def can_generate(source: ModelSource, make_lora_config: MakeLoraConfig, fast: bool, ranks: Ranks) -> bool:
    """Likewise, whether the step can answer prompts."""
    trust = source.settings.trust_remote_code
    obstacle = generation_obstacle(source.config, make_lora_config, trust, fast) if ranks.rank == 0 else None
    if obstacle := ranks.broadcast(obstacle):
        logger.warning(
            f"The report will have no answers. The step can't generate with this model: {obstacle}."
        )
    return obstacle is None


def fast_step_obstacle(config: Any, make_lora_config: MakeLoraConfig, trust_remote_code: bool) -> str | None:
    """None if the two agree, else why not."""
    return _obstacle(_training_errors, config, make_lora_config, trust_remote_code)


def generation_obstacle(
    config: Any, make_lora_config: MakeLoraConfig, trust_remote_code: bool, fast: bool
) -> str | None:
    return _obstacle(functools.partial(_generation_errors, fast), config, make_lora_config, trust_remote_code)


def _obstacle(
    measure: Callable[[Any], dict[str, float]], config: Any, make_lora_config: MakeLoraConfig, trust: bool
) -> str | None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            used = sorted(set(_examples()[0].input_ids[6:9].tolist()))
            errors = measure(shrunken_model(config, make_lora_config, trust, used))
        except Exception as error:
            logger.debug("The comparison with the plain path failed:", exc_info=True)
            return f"a small copy of the model can't run it ({type(error).__name__}: {error})".splitlines()[0]
    logger.debug(f"Against the plain path, relative errors: {errors}")
    for name, size in errors.items():
        if not size <= _TOLERANCE:
            return f"on a small copy of the model its {name} differs by {size:.1e}"
    return None


def _on_the_fast_step(plain: Any) -> Any:
    fast = copy.deepcopy(plain)
    densify_on_use(fast, frozenset(), adapted_too=True)
    use_fast_step(fast, torch.float32, head_chunk_tokens=16, varlen=False)
    return fast


@torch.no_grad()
def _generation_errors(fast: bool, plain: Any) -> dict[str, float]:
    """Padded prompts and a cache, against each whole text on its own."""
    root = LossModel(
        _on_the_fast_step(plain) if fast else plain, torch.float32, torch.device("cpu"), fast=fast
    )
    batch = Continuations([example.input_ids.tolist() for example in _examples()])
    for token in (5, 7):
        root(batch)
        for row in batch.rows:
            row.append(token)
    expected = torch.cat([plain(input_ids=torch.tensor([row])).logits[:, -1] for row in batch.rows])
    return {"prediction": ((root(batch) - expected).norm() / expected.norm()).item()}


def _training_errors(plain: Any) -> dict[str, float]:
    fast = _on_the_fast_step(plain)
    examples = _examples()
    # The plain path takes one example at a time, so nothing can leak between them.
    expected_loss, expected = _loss_and_gradients(
        plain, [MicroBatch([example]) for example in examples], fast=False
    )
    loss, gradients = _loss_and_gradients(fast, [MicroBatch(examples, share_prefix=True)], fast=True)
    return {
        "loss": abs(loss - expected_loss) / expected_loss,
        "gradient": ((gradients - expected).norm() / expected.norm()).item(),
    }


def _loss_and_gradients(model: Any, batches: list[MicroBatch], *, fast: bool) -> tuple[float, torch.Tensor]:
    root = LossModel(model, torch.float32, torch.device("cpu"), fast=fast)
    loss = torch.stack([root(batch) for batch in batches]).sum()
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    gradients = torch.autograd.grad(loss, trainable, materialize_grads=True)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def _examples() -> list[Example]:
    rng = np.random.default_rng(0)
    prefix = rng.integers(3, VOCABULARY, 9)
    rows = [np.concatenate([prefix, rng.integers(3, VOCABULARY, length)]) for length in (14, 3, 8)]
    return [Example(ids, np.where(np.arange(len(ids)) < 5, IGNORE_LABEL, ids)) for ids in rows]
