"""Which adapter a layer of peft applies now. The fused layers ask in each pass, so `disable_adapter()` works."""

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn


def active_adapter(layer: nn.Module) -> str | None:
    """Its name, or None if the layer has none, or has it switched off or merged."""
    if not isinstance(layer, BaseTunerLayer) or layer.disable_adapters or layer.merged:
        return None
    (name,) = layer.active_adapters
    return name
