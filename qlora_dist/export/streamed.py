"""A model that runs its own forward pass while only one of its parts holds weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.model.adapters.lora import give_placeholders
from qlora_dist.model.skeleton import causal_lm, find_blocks

EMBEDDING, HEAD, REST = "the embedding", "the head", "the other weights"


@dataclass(frozen=True)
class Part:
    label: str
    module: nn.Module
    names: list[str]
    """Of its tensors, in the whole model."""

    @property
    def is_embedding_layer(self) -> bool:
        return self.label in (EMBEDDING, HEAD)


Visit = Callable[[Part, Callable[[], Tensor]], Tensor]
"""Gets a part and a function that runs it on its input, and gives the output with which the pass goes on."""


class StreamedModel:
    def __init__(self, model: PeftModel | PreTrainedModel) -> None:
        give_placeholders(model)
        self.model, core = model, causal_lm(model)
        self._empty = model.state_dict(keep_vars=True)
        paths = {module: path for path, module in model.named_modules()}
        blocks = {f"block {index}": block for index, block in enumerate(find_blocks(core))}
        modules = {EMBEDDING: core.get_input_embeddings(), **blocks, HEAD: core.get_output_embeddings()}
        self.parts = [
            Part(label, module, [name for name in self._empty if name.startswith(f"{paths[module]}.")])
            for label, module in modules.items()
        ]
        taken = {name for part in self.parts for name in part.names}
        self.rest = Part(REST, model, [name for name in self._empty if name not in taken])

    def get(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(path), attribute).data

    def put(self, name: str, tensor: Tensor) -> None:
        """Only this name gets the tensor, even if another is tied to it."""
        path, _, attribute = name.rpartition(".")
        is_parameter = isinstance(self._empty[name], nn.Parameter)
        value = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        setattr(self.model.get_submodule(path), attribute, value)

    def release(self, *names: str) -> None:
        for name in names:
            self.put(name, self._empty[name].data)

    @torch.no_grad()
    def walk(self, input_ids: Tensor, visit: Visit) -> None:
        """The model makes each block's arguments itself, so this fits any family. `rest` must be loaded."""
        for part in self.parts:
            part.module.forward = functools.partial(_visited, visit, part, part.module.forward)
        try:
            self.model(input_ids=input_ids, use_cache=False)
        finally:
            for part in self.parts:
                del part.module.forward


def _visited(
    visit: Visit, part: Part, forward: Callable[..., object], *args: object, **kwargs: object
) -> Any:
    outputs: Any = None

    def run() -> Tensor:
        nonlocal outputs
        outputs = forward(*args, **kwargs)
        return outputs if isinstance(outputs, Tensor) else outputs[0]

    hidden = visit(part, run).clone()
    return hidden if isinstance(outputs, Tensor) else (hidden, *outputs[1:])
