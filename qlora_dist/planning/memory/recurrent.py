"""What a recurrent layer keeps for its backward pass. Their arithmetic differs too much to be counted by a rule."""

import copy
import inspect
import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

logger = logging.getLogger(__name__)

# A whole number of every scan's chunks.
_TOKENS = 256
# If the layer doesn't run without values: float32 tensors as wide as its widest projection.
_ASSUMED_TENSORS = 16


class RecurrentSizes(NamedTuple):
    """Bytes for each token."""

    kept: int
    largest: int
    """Of the tensors among those."""


def measure_recurrent(layer: nn.Module, width: int, dtype: torch.dtype) -> RecurrentSizes:
    """Run transformers' own code on tensors that have only shapes. A GPU kernel for the layer keeps less."""
    layer = copy.deepcopy(layer).to("meta").requires_grad_(False)
    weights = {tensor.untyped_storage() for tensor in layer.parameters()}
    kept = set()

    def note(tensor: Tensor) -> Tensor:
        kept.add(tensor.untyped_storage())
        return tensor

    hidden = torch.empty(1, _TOKENS, width, dtype=dtype, device="meta", requires_grad=True)
    _, *others = inspect.signature(layer.forward).parameters.values()
    absent = {
        it.name: None for it in others if it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD
    }
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # It would warn that no kernel runs on this device.
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(hidden, **absent)
    except Exception:
        logger.debug(f"{type(layer).__name__} doesn't run without values:", exc_info=True)
        widest = 4 * max(max(tensor.shape, default=1) for tensor in layer.parameters())
        return RecurrentSizes(_ASSUMED_TENSORS * widest, widest)
    finally:
        transformers_logging.set_verbosity(verbosity)
    sizes = [storage.nbytes() // _TOKENS for storage in kept - weights]
    return RecurrentSizes(sum(sizes), max(sizes, default=0))
