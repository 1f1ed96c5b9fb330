"""One forward pass in which each part is loaded, run with its adapter, merged, written and freed."""

import math
import warnings
from collections.abc import Callable

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor
from tqdm import tqdm

from qlora_dist.errors import InputError
from qlora_dist.export import verify
from qlora_dist.export.base import DenseWeights
from qlora_dist.export.streamed import Part, StreamedModel
from qlora_dist.model.skeleton import base_name, is_adapter_tensor
from qlora_dist.model.weights.save import WeightWriter
from qlora_dist.runtime.logs import shows_bars


class Merger:
    """Folds an adapter into its base. `tensors` are the adapter's, under the names of the peft `model`."""

    def __init__(
        self,
        model: PeftModel,
        tensors: dict[str, Tensor],
        base: DenseWeights,
        dtypes: dict[str, torch.dtype],
        ties: dict[str, str],
        *,
        into_original: bool,
    ) -> None:
        self._model, self._tensors, self._base = StreamedModel(model), tensors, base
        self._dtypes, self._ties, self._into_original = dtypes, ties, into_original
        self._sketches: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self.is_untied = False
        self.from_trained: list[float] = []
        """With the original base: how far each quantised part then is from the one that was trained."""

    def fold(self, writer: WeightWriter, input_ids: Tensor) -> verify.Evidence:
        self._writer, self._evidence = writer, verify.Evidence(input_ids)
        model = self._model
        with tqdm(
            total=len(model.parts), desc="Merging", unit="part", leave=False, disable=not shows_bars()
        ) as self._bar:
            self._load(model.rest, original=self._into_original)
            model.walk(input_ids, self._visit)
        # Text doesn't reach every block of every model.
        for part in model.parts:
            if part.label not in self._written:
                self._load(part, original=self._into_original)
                self._merge(part)
                self._write(part)
        self._merge(model.rest)
        self._write(model.rest)
        writer.close()
        return self._evidence

    def _visit(self, part: Part, run: Callable[[], Tensor]) -> Tensor:
        self._load(part, original=False)
        output = run()
        if self._into_original and any(base_name(name) in self._base.quantized for name in part.names):
            self._load(part, original=True)
            trained, output = output, run()
            self.from_trained.append(verify.distances(output, trained).median().item())
        if not output.isfinite().all():
            raise InputError(
                f"With the adapter, {part.label} gives values that aren't finite.",
                "Merge an earlier checkpoint, from before the run diverged.",
            )
        is_adapted = any(name in self._tensors for name in part.names)
        effect = verify.distances(self._without_adapter(part, run) if is_adapted else output, output)
        expected = verify.Expected(part.label, output, effect)
        self._evidence.outputs.append(expected)
        if is_adapted:
            self._merge(part)
            verify.check_arithmetic(part, run(), expected)
        if part.label not in self._written:
            self._write(part)
        self._model.release(*part.names)
        self._bar.update()
        return output

    def _load(self, part: Part, *, original: bool) -> None:
        self._model.release(*part.names)
        for layer in self._layers(part):
            layer.merged_adapters = []
        for name in part.names:
            plain = base_name(name)
            if (tensor := self._tensors.get(name)) is not None:
                # Merging changes a base layer in place, and a tied one stands for two.
                tensor = (
                    tensor.to(torch.float32, copy=".base_layer." in name)
                    if tensor.is_floating_point()
                    else tensor
                )
            elif plain not in self._base:
                continue
            else:
                tensor = self._base.original(plain) if original else self._base.trained_against(plain)
            self._model.put(name, tensor)

    def _layers(self, part: Part) -> list[BaseTunerLayer]:
        """Those with an adapter to merge. Every module lies under `rest`, so go by the part's own names."""
        paths = {name[:end] for name in part.names for end, letter in enumerate(name) if letter == "."}
        modules = map(self._model.model.get_submodule, sorted(paths))
        return [module for module in modules if isinstance(module, BaseTunerLayer)]

    def _without_adapter(self, part: Part, run: Callable[[], Tensor]) -> Tensor:
        switches = [
            it for it in part.module.modules() if isinstance(it, BaseTunerLayer | AuxiliaryTrainingWrapper)
        ]
        for module in switches:
            module.enable_adapters(False)
        output = run()
        for module in switches:
            module.enable_adapters(True)
        self._model.release(*(name for name in part.names if ".original_module." in name))
        return output

    @torch.no_grad()
    def _merge(self, part: Part) -> None:
        for layer in self._layers(part):
            with warnings.catch_warnings(action="ignore"):
                layer.merge()

    def _write(self, part: Part) -> None:
        tensors = {}
        for name in part.names:
            plain = base_name(name)
            if is_adapter_tensor(name) or ".original_module." in name or self._is_still_tied(name):
                continue
            dtype = self._dtypes[plain]
            if part.is_embedding_layer and not any(it in self._tensors for it in part.names):
                # Read again, so that the largest tensor is never held in two types at once.
                self._model.release(name)
                tensors[plain] = self._base.stored(plain, dtype)
            else:
                tensors[plain] = self._model.get(name).to(dtype)
                self._model.release(name)
            maxima = [
                float(it.float().abs().max()) for it in tensors[plain].reshape(-1).split(2**22) if len(it)
            ]
            self._evidence.largest_weight = max([self._evidence.largest_weight, *maxima])
            if not all(map(math.isfinite, maxima)):
                raise InputError(
                    f"Merged, {plain} has values that aren't finite in {dtype}.",
                    "Use --dtype bfloat16 or float32. If that fails too, the adapter is broken.",
                )
            self._evidence.checksums[plain] = verify.checksum(tensors[plain])
        self._model.release(*part.names)
        self._writer.add(tensors)
        self._written.add(part.label)

    def _is_still_tied(self, name: str) -> bool:
        """Whether an equal tensor is written already. An adapter may change a tied head alone."""
        plain = base_name(name)
        if plain not in self._ties:
            return False
        tensor = self._model.get(name)
        # A product with a fixed vector stands for the tensor, which is too large to keep.
        sketch = tensor @ torch.randn(tensor.shape[-1], generator=torch.Generator().manual_seed(0))
        first = self._sketches.setdefault(self._ties[plain], sketch)
        if first is sketch:
            return False
        is_equal = bool((sketch - first).abs().max() <= 1e-6 * first.abs().max())
        self.is_untied |= not is_equal
        return is_equal
