"""Before any weights load: does the fast step equal the plain path on a shrunken model of this very kind?"""

import copy
import logging
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from qlora_dist.data.store import IGNORE_LABEL, Example
from qlora_dist.model.adapters import wrap_with_peft
from qlora_dist.model.experts import densify_on_use
from qlora_dist.model.skeleton import plain_attention
from qlora_dist.model.speedups import use_fast_step
from qlora_dist.step.loss_model import LossModel, MicroBatch

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_VOCABULARY = 128
# Upper bounds. Windows and caps are small enough to bite on a short example with random weights.
_AT_MOST = {
    "vocab_size": _VOCABULARY,
    "intermediate_size": 64,
    "ffn_hidden_size": 64,
    "n_inner": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_local_experts": 16,
    "num_experts": 16,
    "n_routed_experts": 16,
    "sliding_window": 6,
    "attention_chunk_size": 6,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 2.0,
    "first_k_dense_replace": 1,
}
_LARGEST_ELEMENTS = 100_000_000


def fast_step_obstacle(config: Any, make_lora_config: Any, trust_remote_code: bool) -> str | None:
    """None if the two agree, else why not. `make_lora_config` takes a model, and gives None for a full fine-tune."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            return _compare(_shrunken_model(config, make_lora_config, trust_remote_code))
        except Exception as error:
            logger.debug("The comparison of the fast step with the plain path failed:", exc_info=True)
            return f"a small copy of the model can't run it ({type(error).__name__}: {error})".splitlines()[0]


def _compare(plain: Any) -> str | None:
    fast = copy.deepcopy(plain)
    densify_on_use(fast, frozenset(), adapted_too=True)
    use_fast_step(fast, torch.float32, head_chunk_tokens=16, varlen=False)
    examples = _examples()
    # The plain path takes one example at a time, so nothing can leak between them.
    expected_loss, expected = _loss_and_gradients(
        plain, [MicroBatch([example]) for example in examples], fast=False
    )
    loss, gradients = _loss_and_gradients(fast, [MicroBatch(examples, share_prefix=True)], fast=True)
    errors = {
        "loss": abs(loss - expected_loss) / expected_loss,
        "gradient": ((gradients - expected).norm() / expected.norm()).item(),
    }
    logger.debug(f"The fast step against the plain path, relative errors: {errors}")
    for name, error in errors.items():
        if not error <= _TOLERANCE:
            return f"on a small copy of the model its {name} differs by {error:.1e}"
    return None


def _loss_and_gradients(model: Any, batches: list[MicroBatch], *, fast: bool) -> tuple[float, torch.Tensor]:
    root = LossModel(model, torch.float32, torch.device("cpu"), fast=fast)
    loss = torch.stack([root(batch) for batch in batches]).sum()
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    gradients = torch.autograd.grad(loss, trainable, materialize_grads=True)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def _examples() -> list[Example]:
    rng = np.random.default_rng(0)
    prefix = rng.integers(3, _VOCABULARY, 9)
    rows = [np.concatenate([prefix, rng.integers(3, _VOCABULARY, length)]) for length in (14, 3, 8)]
    return [Example(ids, np.where(np.arange(len(ids)) < 5, IGNORE_LABEL, ids)) for ids in rows]


def _shrunken_model(config: Any, make_lora_config: Any, trust_remote_code: bool) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    for part in {
        id(c): c for c in (config.get_text_config(), getattr(config, "vision_config", None)) if c
    }.values():
        _shrink(part)
    options = {"attn_implementation": plain_attention(config), "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).num_parameters()
    if size > _LARGEST_ELEMENTS:
        raise ValueError(f"its config doesn't shrink below {size:,} weights")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    if lora := make_lora_config(model):
        if rows := lora.trainable_token_indices:
            used = sorted(set(_examples()[0].input_ids[6:9].tolist()))
            lora.trainable_token_indices = dict.fromkeys(rows, used) if isinstance(rows, dict) else used
        model = wrap_with_peft(model, lora)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            # Adapters and biases start at zero, where an error in them would not show.
            if tensor.ndim >= 2:
                tensor.normal_(0, (0.1 if "lora_" in name else 1) * tensor.shape[-1] ** -0.5)
            else:
                tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def _shrink(config: Any) -> None:
    values = vars(config)
    heads = config.num_attention_heads
    for name, bound in _AT_MOST.items():
        if isinstance(values.get(name), int | float):
            setattr(config, name, min(values[name], bound))
    # The counts of heads stay, as other fields depend on them; each head gets narrow instead.
    if "qk_rope_head_dim" not in values and "rotary_dim" not in values:
        width = config.hidden_size // heads
        width = width if _has_factor_for_each_frequency(config) else min(width, 16)
        config.hidden_size = heads * width
        if values.get("head_dim") and not _has_factor_for_each_frequency(config):
            config.head_dim = min(values["head_dim"], 16)
    kinds = values.get("layer_types") or values.get("layers_block_type") or [None]
    count = min(config.num_hidden_layers, max(2, 1 + max(kinds.index(kind) for kind in kinds)))
    for name, value in values.items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers and name != "architectures":
            values[name] = value[:count]
    config.num_hidden_layers = count
    if (values.get("pad_token_id") or 0) >= _VOCABULARY:
        config.pad_token_id = 0


def _has_factor_for_each_frequency(config: Any) -> bool:
    return "short_factor" in (getattr(config, "rope_parameters", None) or {})
