"""The loaded tower: from a picture's key to what the decoder gets for it."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qlora_dist.data.pictures.files import reopen
from qlora_dist.data.pictures.gallery import Picture
from qlora_dist.model.adapters.lora import give_placeholders
from qlora_dist.model.fast.fused_layers import Arithmetic, fuse_frozen_layers
from qlora_dist.model.lean.recompute import recompute_blocks
from qlora_dist.model.skeleton import is_adapter_tensor
from qlora_dist.model.vision.processor import PictureProcessor
from qlora_dist.model.vision.tower import TowerPlan
from qlora_dist.model.weights.files import WeightFiles
from qlora_dist.model.weights.load import Loader, Storage
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.ops.segments import to_device
from qlora_dist.parallel.ddp import Replicate
from qlora_dist.parallel.strategy import Layout
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.pictures.ahead import Ahead
from qlora_dist.step.pictures.kept import KeptOutputs


@dataclass(frozen=True)
class Pictures:
    """Those that a model will be shown."""

    gallery: Mapping[int, Picture]
    processor: PictureProcessor
    kept: KeptOutputs | None = None


class Tower:
    """Each picture goes through alone, so its output depends on no batch."""

    def __init__(
        self, plan: TowerPlan, pictures: Pictures, files: WeightFiles, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        self.plan = plan
        self.gallery = pictures.gallery
        self.tokens_computed = 0
        self._processor = pictures.processor
        self._kept = None if plan.is_adapted else pictures.kept
        self._dtype = dtype
        self._device = ranks.device.torch
        self._tick = ranks.watchdog.tick
        self._ahead = Ahead(self._prepare, is_on_cpu=ranks.device.is_cpu)
        self._describe = plan.model.base_model.get_image_features
        self._adapters = self._unhook_adapters()
        self._load(files, dataclasses.replace(Ranks.alone(), device=ranks.device))

    def expect(self, keys: Iterable[int]) -> None:
        self._ahead.expect(keys)

    def adapt(self, flat: Tensor, *, training: bool) -> None:
        """Use these adapters, which are the model's, until the next call."""
        parts = flat.split([shape.numel() for _, shape in self._adapters])
        for (module, shape), part in zip(self._adapters, parts, strict=True):
            module.weight = part.view(shape)
        for module in self.plan.model.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout.train(training)

    def output(self, key: int) -> Tensor:
        """[depths, tokens, width]: the picture's embeddings, then what Qwen3-VL adds after its first blocks."""
        self._tick()
        prepared = self._ahead.take(key)
        if isinstance(prepared, Tensor):
            return to_device(prepared, self._device)
        with torch.set_grad_enabled(self.plan.is_adapted and torch.is_grad_enabled()):
            described = self._describe(**{name: to_device(it, self._device) for name, it in prepared.items()})
        depths = (described.pooler_output, *(described.get("deepstack_features") or ()))
        output = torch.stack(
            [(it if isinstance(it, Tensor) else torch.cat(it)).flatten(0, -2) for it in depths]
        )
        if output.shape[1] != self.gallery[key].tokens:
            raise RuntimeError(
                f"The tower gives {output.shape[1]} tokens for {self.gallery[key].path}, and the processor"
                f" {self.gallery[key].tokens}. The processor's files don't fit config.json."
            )
        self.tokens_computed += output.shape[1]
        output = output.to(self._dtype)
        if self._kept:
            self._kept.write(key, output)
        return output

    def _prepare(self, key: int) -> Tensor | dict[str, Tensor]:
        """Its kept output, or else the tower's inputs."""
        if self._kept and (output := self._kept.read(key)) is not None:
            return output
        inputs = self._processor.inputs(reopen(self.gallery[key].path, key))
        return {name: inputs[name] for name in inspect.signature(self._describe).parameters if name in inputs}

    def _unhook_adapters(self) -> list[tuple[nn.Module, torch.Size]]:
        """In the order of the model's flat tensor."""
        found = []
        for path in self.plan.paths:
            for name, tensor in list(self.plan.model.get_submodule(path).named_parameters(prefix=path)):
                if is_adapter_tensor(name):
                    module = self.plan.model.get_submodule(name.removesuffix(".weight"))
                    del module.weight
                    found.append((module, tensor.shape))
        return found

    def _load(self, files: WeightFiles, alone: Ranks) -> None:
        model, bare = self.plan.model, self.plan.bare
        give_placeholders(model)
        model.requires_grad_(False).eval()
        reader = WeightReader(files, bare)
        # Only what the checkpoint itself holds in 4 bits stays so.
        packed = frozenset(name for name, _ in bare.named_parameters() if reader.is_packed(name))
        storage = dataclasses.replace(Storage.of(bare, self._dtype, "none", widens=False), quantized=packed)
        whole = Replicate(Layout("single"), alone)
        loader = Loader(model, reader, storage, self._device, whole, alone)
        for unit in map(model.get_submodule, self.plan.paths):
            loader.fill(unit)
            fuse_frozen_layers(unit, Arithmetic(self._dtype, frozenset()), every_one=True)
            whole.shard(unit, set(), "root")
        if self.plan.is_adapted:
            recompute_blocks(self.plan.blocks)
