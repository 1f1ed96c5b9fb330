"""A reward model's score head: its first weights, and a forward pass that gives every token's score."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from qlora_dist.models.skeleton import find_head


def initial_score_weight(config: PreTrainedConfig, seed: int) -> Tensor:
    """Draws a new head on the host, so that every rank and device starts from the same one.

    It is small: one of transformers' size starts with loud random rewards, which training must first unlearn.
    """
    text = config.get_text_config()
    width = getattr(text, "word_embed_proj_dim", None) or text.hidden_size
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) / width


def patch_score_head(model: PreTrainedModel) -> None:
    """Makes the head compute in float32. In 16 bits, the rewards of similar answers would tie."""
    layers: list = [it for it in find_head(model).modules() if isinstance(it, nn.Linear)]
    for layer in layers:
        layer.forward = functools.partial(_score_in_float32, layer)


def _score_in_float32(layer: nn.Linear, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear(hidden.float(), layer.weight.float())


def score_tokens(model: PreTrainedModel, places: Tensor, **inputs: object) -> Tensor:
    """Returns the scores at `places`, counted through all rows. The class's own pass gives one for each row."""
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    return find_head(model)(hidden.flatten(0, 1).index_select(0, places))[:, 0]
