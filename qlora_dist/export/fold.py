"""Folds an adapter into its base one block at a time, and verifies the merged model's outputs."""

import collections
import functools
import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from qlora_dist.config.model import PREQUANTIZED_FORMATS, ModelSettings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.models.load import WeightReader, dequantized_weight
from qlora_dist.models.lora import replace_meta_parameters
from qlora_dist.models.quantize import quantizable_weight_names
from qlora_dist.models.save import WeightWriter
from qlora_dist.models.skeleton import (
    build_empty_model,
    find_decoder_blocks,
    find_head,
    has_score_head,
    is_adapter_tensor,
    strip_peft_name,
    unwrap_peft,
)
from qlora_dist.models.source import open_model
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.runtime.logs import shows_progress_bars

_READ_ELEMENTS = 2**24

EMBEDDING, HEAD, REST = "the embedding", "the head", "the other weights"

# Before rounding, merged and unmerged differ only in the order of float32 sums.
_FLOAT32_MERGE_TOLERANCE, _SHARE_OF_EFFECT = 1e-4, 0.01
# Rounding moves a block's output by about half the dtype's epsilon, and sharp attention by several times that.
_EPSILONS_ALLOWED = 16


class DequantizedWeights:
    """Reads a model's weights one at a time: as stored, or dequantised as a quantised run computed with them."""

    def __init__(
        self,
        reader: WeightReader,
        bare: PreTrainedModel,
        quantization: str = "none",
        compute: torch.dtype = torch.float32,
    ) -> None:
        self.reader = reader
        self._bare, self._quantization, self._compute = bare, quantization, compute
        self._tensors = bare.state_dict(keep_vars=True)
        stored = {id(tensor): name for name, tensor in reversed(self._tensors.items()) if name in self.reader}
        # The files hold a tied tensor under any one of its names.
        self._stored_as = {name: stored[id(it)] for name, it in self._tensors.items() if id(it) in stored}
        groups = collections.defaultdict(list)
        for name, tensor in bare.named_parameters(remove_duplicate=False):
            groups[tensor].append(name)
        self.tied_to = {name: group[0] for group in groups.values() if len(group) > 1 for name in group}
        """For each name of a weight that has several, the first."""
        names = set() if quantization in ("none", *PREQUANTIZED_FORMATS) else quantizable_weight_names(bare)
        self.quantized = {name for name in names if self.reader.is_packed(name)} or names

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    def require_weight(self, name: str) -> None:
        if name not in self:
            raise InputError(
                f"The weight files lack {name}.",
                "Give a whole checkpoint of a causal language model, with the config that belongs to it.",
            )

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.reader.dtype(self._stored_as[name])

    def read_stored(self, name: str, dtype: torch.dtype) -> Tensor:
        """Read a copy in `dtype`, in pieces so that the file's pages never add up to a second one."""
        whole = torch.empty(self._tensors[name].shape, dtype=dtype)
        step = max(_READ_ELEMENTS, whole.shape[1:].numel())
        for start in range(0, whole.numel(), step):
            stop = min(start + step, whole.numel())
            whole.view(-1)[start:stop] = self.reader.read(self._stored_as[name], start, stop)
        return whole

    def read_original(self, name: str) -> Tensor:
        """Read a weight as published, upcast to float32."""
        dtype = self.stored_dtype(name)
        return self.read_stored(name, torch.float32 if dtype.is_floating_point else dtype)

    def read_as_trained(self, name: str) -> Tensor:
        """Read a weight in float32, quantised and dequantised if the run's was."""
        if name not in self.quantized:
            return self.read_original(name)
        module = self._bare.get_submodule(name.rpartition(".")[0])
        dense = dequantized_weight(self.reader, name, module, self._quantization, self._compute)
        return dense.float().contiguous()


@dataclass(frozen=True)
class ModelPart:
    """A decoder block, the embedding, the LM head, or all the rest of a model."""

    label: str
    module: nn.Module
    names: list[str]
    """Of its tensors, in the whole model."""

    @property
    def is_embedding_layer(self) -> bool:
        return self.label in (EMBEDDING, HEAD)


PartVisitor = Callable[[ModelPart, Callable[[], Tensor]], Tensor]
"""Gets a part and a function that runs it on its input, and gives the output with which the pass goes on."""


class BlockwiseLoadedModel:
    """A model that runs its own forward pass while only one of its parts holds weights."""

    def __init__(self, model: PeftModel | PreTrainedModel) -> None:
        replace_meta_parameters(model)
        self.model, core = model, unwrap_peft(model)
        self._empty = model.state_dict(keep_vars=True)
        paths = {module: path for path, module in model.named_modules()}
        blocks = {f"block {index}": block for index, block in enumerate(find_decoder_blocks(core))}
        modules = {EMBEDDING: core.get_input_embeddings(), **blocks, HEAD: find_head(core)}
        self.parts = [
            ModelPart(label, module, [name for name in self._empty if name.startswith(f"{paths[module]}.")])
            for label, module in modules.items()
        ]
        taken = {name for part in self.parts for name in part.names}
        self.rest = ModelPart(REST, model, [name for name in self._empty if name not in taken])

    def get_tensor(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(path), attribute).data

    def set_tensor(self, name: str, tensor: Tensor) -> None:
        """Give `tensor` to this name alone, even if another is tied to it."""
        path, _, attribute = name.rpartition(".")
        is_parameter = isinstance(self._empty[name], nn.Parameter)
        value = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        setattr(self.model.get_submodule(path), attribute, value)

    def free_tensors(self, *names: str) -> None:
        for name in names:
            self.set_tensor(name, self._empty[name].data)

    @torch.no_grad()
    def forward_by_parts(self, input_ids: Tensor, visit: PartVisitor) -> None:
        """Run one forward pass, in which `visit` runs each part. `rest` must be loaded.

        The model makes each block's arguments itself, so this fits any family.
        """
        for part in self.parts:
            part.module.forward = functools.partial(_forward_with_visitor, visit, part, part.module.forward)
        try:
            self.model(input_ids=input_ids, use_cache=False)
        finally:
            for part in self.parts:
                del part.module.forward


def _forward_with_visitor(
    visit: PartVisitor, part: ModelPart, forward: Callable[..., object], *args: object, **kwargs: object
) -> Any:
    outputs: Any = None

    def run() -> Tensor:
        nonlocal outputs
        outputs = forward(*args, **kwargs)
        return outputs if isinstance(outputs, Tensor) else outputs[0]

    hidden = visit(part, run).clone()
    return hidden if isinstance(outputs, Tensor) else (hidden, *outputs[1:])


class MergeCheckError(ExplainedError):
    """The merged model differs from the base with the unmerged adapter."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The merge failed its check, so nothing was written: {cause}",
            "Use the adapter unmerged, with peft or `qlora-dist generate`. If a second try fails too, report it"
            " with adapter_config.json.",
        )


@dataclass(frozen=True)
class UnmergedOutput:
    """One part's output on the check's tokens, from the base with the unmerged adapter."""

    output: Tensor
    effect: Tensor
    """For each token, how far the adapter moves that output."""


@dataclass
class MergeCheckData:
    """What merging leaves for the check of the files."""

    input_ids: Tensor
    outputs: list[UnmergedOutput] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    largest_weight: float = 0.0


@dataclass(frozen=True)
class MergeDifference:
    """The merge's error and the adapter's effect in one part, relative to its output for the median token."""

    error: float
    effect: float


class AdapterMerger:
    """Folds an adapter into its base. `tensors` are the adapter's, under the names of the peft `model`."""

    def __init__(
        self,
        model: PeftModel,
        tensors: dict[str, Tensor],
        base: DequantizedWeights,
        dtypes: dict[str, torch.dtype],
        *,
        into_original: bool,
    ) -> None:
        self._model, self._tensors, self._base = BlockwiseLoadedModel(model), tensors, base
        self._dtypes, self._into_original = dtypes, into_original
        self._sketches: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self.is_untied = False
        self.errors_from_trained: list[float] = []
        """With the original base: how far each quantised part then is from the one that was trained."""

    def merge_and_write(self, writer: WeightWriter, input_ids: Tensor) -> MergeCheckData:
        """Run one forward pass in which each part is loaded, merged, checked, written and freed."""
        self._writer, self._check_data = writer, MergeCheckData(input_ids)
        model = self._model
        with tqdm(
            total=len(model.parts),
            desc="Merging",
            unit="part",
            leave=False,
            disable=not shows_progress_bars(),
        ) as self._bar:
            self._load_part(model.rest, original=self._into_original)
            model.forward_by_parts(input_ids, self._merge_and_check_part)
        # Text doesn't reach every block of every model.
        for part in model.parts:
            if part.label not in self._written:
                self._load_part(part, original=self._into_original)
                self._merge_part(part)
                self._write_part(part)
        self._merge_part(model.rest)
        self._write_part(model.rest)
        writer.close()
        return self._check_data

    def _merge_and_check_part(self, part: ModelPart, run: Callable[[], Tensor]) -> Tensor:
        self._load_part(part, original=False)
        output = run()
        if self._into_original and any(strip_peft_name(name) in self._base.quantized for name in part.names):
            self._load_part(part, original=True)
            trained, output = output, run()
            self.errors_from_trained.append(relative_token_errors(output, trained).median().item())
        if not output.isfinite().all():
            raise InputError(
                f"With the adapter, {part.label} gives values that aren't finite.",
                "Merge an earlier checkpoint, from before the run diverged.",
            )
        # A score head replaces the base's, so there is no effect by which to judge its rounding.
        is_new = part.label == HEAD and has_score_head(unwrap_peft(self._model.model))
        is_adapted = not is_new and any(name in self._tensors for name in part.names)
        effect = relative_token_errors(self._run_without_adapter(part, run) if is_adapted else output, output)
        expected = UnmergedOutput(output, effect)
        self._check_data.outputs.append(expected)
        if is_adapted:
            self._merge_part(part)
            check_merged_output(part, run(), expected)
        if part.label not in self._written:
            self._write_part(part)
        self._model.free_tensors(*part.names)
        self._bar.update()
        return output

    def _load_part(self, part: ModelPart, *, original: bool) -> None:
        self._model.free_tensors(*part.names)
        for layer in self._adapter_layers(part):
            layer.merged_adapters = []
        for name in part.names:
            plain = strip_peft_name(name)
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
                tensor = self._base.read_original(plain) if original else self._base.read_as_trained(plain)
            self._model.set_tensor(name, tensor)

    def _adapter_layers(self, part: ModelPart) -> list[BaseTunerLayer]:
        """Return the part's peft layers. Every module lies under `rest`, so they are found by its tensors' names."""
        paths = {name[:end] for name in part.names for end, letter in enumerate(name) if letter == "."}
        modules = map(self._model.model.get_submodule, sorted(paths))
        return [module for module in modules if isinstance(module, BaseTunerLayer)]

    def _run_without_adapter(self, part: ModelPart, run: Callable[[], Tensor]) -> Tensor:
        switches = [
            it for it in part.module.modules() if isinstance(it, BaseTunerLayer | AuxiliaryTrainingWrapper)
        ]
        for module in switches:
            module.enable_adapters(False)
        output = run()
        for module in switches:
            module.enable_adapters(True)
        self._model.free_tensors(*(name for name in part.names if ".original_module." in name))
        return output

    @torch.no_grad()
    def _merge_part(self, part: ModelPart) -> None:
        for layer in self._adapter_layers(part):
            with warnings.catch_warnings(action="ignore"):
                layer.merge()

    def _write_part(self, part: ModelPart) -> None:
        tensors = {}
        for name in part.names:
            plain = strip_peft_name(name)
            if is_adapter_tensor(name) or ".original_module." in name or self._is_still_tied(name):
                continue
            dtype = self._dtypes[plain]
            if part.is_embedding_layer and not any(it in self._tensors for it in part.names):
                # Read again, so that the largest tensor is never held in two dtypes at once.
                self._model.free_tensors(name)
                tensors[plain] = self._base.read_stored(plain, dtype)
            else:
                tensors[plain] = self._model.get_tensor(name).to(dtype)
                self._model.free_tensors(name)
            maxima = [
                float(it.float().abs().max()) for it in tensors[plain].reshape(-1).split(2**22) if len(it)
            ]
            self._check_data.largest_weight = max([self._check_data.largest_weight, *maxima])
            if not all(map(math.isfinite, maxima)):
                raise InputError(
                    f"Merged, {plain} has values that aren't finite in {dtype}.",
                    "Use --dtype bfloat16 or float32. If that fails too, the adapter is broken.",
                )
            self._check_data.checksums[plain] = tensor_crc32(tensors[plain])
        self._model.free_tensors(*part.names)
        self._writer.add(tensors)
        self._written.add(part.label)

    def _is_still_tied(self, name: str) -> bool:
        """Whether an equal tensor is written already. An adapter may change a tied head alone."""
        plain = strip_peft_name(name)
        if plain not in self._base.tied_to:
            return False
        tensor = self._model.get_tensor(name)
        # A product with a fixed vector stands for the tensor, which is too large to keep.
        sketch = tensor @ torch.randn(tensor.shape[-1], generator=torch.Generator().manual_seed(0))
        first = self._sketches.setdefault(self._base.tied_to[plain], sketch)
        if first is sketch:
            return False
        is_equal = bool((sketch - first).abs().max() <= 1e-6 * first.abs().max())
        self.is_untied |= not is_equal
        return is_equal


def relative_token_errors(output: Tensor, reference: Tensor) -> Tensor:
    """Return each token's distance from `reference`, over the reference's norm."""
    return ((output - reference).norm(dim=-1) / reference.norm(dim=-1).clamp_min(1e-30)).flatten()


def tensor_crc32(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def check_merged_output(part: ModelPart, merged: Tensor, expected: UnmergedOutput) -> None:
    """Compare a merged part with the unmerged one, before rounding hides a small adapter's error."""
    errors = relative_token_errors(merged, expected.output)
    wrong = ~(errors <= _FLOAT32_MERGE_TOLERANCE + _SHARE_OF_EFFECT * expected.effect)
    # A near tie in a router may send one token to another expert.
    if wrong.sum() > (0 if part.is_embedding_layer else 1):
        raise MergeCheckError(f"before rounding, {part.label} is off by {errors.max():.2%} of its output.")


def check_merged_files(
    folder: Path,
    check_data: MergeCheckData,
    base: WeightReader,
    dtype: torch.dtype,
    trust_remote_code: bool,
    *,
    with_towers: bool,
) -> list[MergeDifference]:
    """Run the model that the folder alone describes, each part on the input that it had with the adapter."""
    source = open_model(ModelSettings(base_model=str(folder), trust_remote_code=trust_remote_code))
    skeleton = build_empty_model(
        source.config, torch.float32, trust_remote_code, with_towers=with_towers
    ).eval()
    files = WeightFiles(source.weight_files(), source.config)
    _check_copied_tensors(files, base)
    weights = DequantizedWeights(WeightReader(files, skeleton), skeleton)
    model = BlockwiseLoadedModel(skeleton)
    allowed = max(_EPSILONS_ALLOWED * torch.finfo(dtype).eps, 10 * _FLOAT32_MERGE_TOLERANCE)
    unread, outputs, differences = dict(check_data.checksums), iter(check_data.outputs), []

    def check_stored_bytes(name: str) -> None:
        if name not in weights:
            raise MergeCheckError(f"the files lack {name}.")
        if name in unread and unread.pop(name) != tensor_crc32(
            weights.read_stored(name, weights.stored_dtype(name))
        ):
            raise MergeCheckError(f"{name} reads back with other values than were merged.")

    def load_part(part: ModelPart) -> None:
        for name in part.names:
            check_stored_bytes(name)
            model.set_tensor(name, weights.read_original(name))

    def compare_part(part: ModelPart, run: Callable[[], Tensor]) -> Tensor:
        expected = next(outputs)
        load_part(part)
        error = relative_token_errors(run(), expected.output).median().item()
        model.free_tensors(*part.names)
        if not error <= allowed:
            raise MergeCheckError(f"as written, {part.label} is off by {error:.2%} of its output.")
        differences.append(MergeDifference(error, expected.effect.median().item()))
        return expected.output

    load_part(model.rest)
    model.forward_by_parts(check_data.input_ids, compare_part)
    for name in list(unread):
        check_stored_bytes(name)
    return differences


def _check_copied_tensors(files: WeightFiles, base: WeightReader) -> None:
    """Compare the copied tensors, such as a vision encoder's, with the base's bytes: no text reaches them."""
    for key in base.unused_keys():
        if files.shapes.get(key) != base.files.shapes[key]:
            raise MergeCheckError(f"the files lack the base's {key}.")
        if tensor_crc32(files.read(key)) != tensor_crc32(base.files.copy(key)):
            raise MergeCheckError(f"{key} is not bit for bit the base's.")


def rounding_share(differences: list[MergeDifference]) -> float:
    """The error in the adapted parts, over the adapter's effect. At 1, as much is lost as was learnt."""
    adapted = [it for it in differences if it.effect > 0]
    effect = math.hypot(*(it.effect for it in adapted))
    return math.hypot(*(it.error for it in adapted)) / effect if adapted else 0.0
