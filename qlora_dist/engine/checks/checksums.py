"""Checksums of every weight, taken as it is loaded and compared with what the forward and backward passes get."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import Strategy, VocabShardedWeight, dequantize_torchao
from qlora_dist.errors import ExplainedError
from qlora_dist.models.quant_formats import dequant_cache_comparisons, quant_scale_tensors
from qlora_dist.models.skeleton import find_decoder_blocks, find_head

_INT_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 2**17, 2**22
_MODULUS = 2**64
_FORWARD_WEIGHTS, _BACKWARD_WEIGHTS = "the weights of the forward pass", "the weights of the backward pass"


@dataclass(frozen=True)
class ModelFault:
    """Where the real model went wrong, and how."""

    place: str
    """A block, the embedding or the head."""
    stage: str
    detail: str
    is_arithmetic: bool = False
    """Other kernels may get it right. Otherwise data changed on its way, which no kernel of ours fixes."""

    def __str__(self) -> str:
        return f"{self.place}, in {self.stage}: {self.detail}"


class ModelCheckError(ExplainedError):
    """The loaded model failed its check. It is raised on all ranks together."""

    def __init__(self, fault: ModelFault, where: str) -> None:
        self.fault = fault
        self.summary = f"on {where}, at {fault}"
        super().__init__(
            f"The model fails its check {self.summary}. No checkpoint is written from this state.",
            "Run the same command on other devices, or with other releases of torch and the driver;"
            " `qlora-dist doctor` tests a node and its links."
            + (" If 16 bits overflow or round too much, try another --dtype." if fault.is_arithmetic else "")
            + " If it fails alike everywhere, report it with that rank's log, from `logs/` in the run's folder.",
        )


def raise_fault_on_all_ranks(fault: ModelFault | None, ranks: Ranks) -> None:
    """Raise the first rank's fault on every rank, if any found one. All ranks call this."""
    for rank, (host, found) in enumerate(ranks.gather((ranks.host, fault))):
        if found:
            raise ModelCheckError(found, f"rank {rank} ({host})")


def tensor_checksum(tensor: Tensor, start: int = 0) -> Tensor:
    """Sum the elements' bits, each times an odd number that grows with its index, modulo 2**64.

    Any change of one element shows. The shards' checksums add up to the whole's, given each one's `start`.
    """
    words = tensor.detach().reshape(-1).view(_INT_DTYPE_BY_SIZE[tensor.itemsize])
    step = _CHUNK_ON_CPU if words.is_cpu else _CHUNK_ON_DEVICE
    sums = []
    for index, part in enumerate(words.split(step)):
        first = 2 * (start + index * step) + 1
        sums.append(torch.arange(first, first + 2 * len(part), 2, device=part.device).mul_(part).sum())
    return functools.reduce(torch.add, sums)


@dataclass(eq=False)
class TrackedWeight:
    """One tensor of the model, under the name that it had before any strategy wrapped it."""

    name: str
    place: str
    module: nn.Module
    attribute: str | None
    """None for the quantisation scales that the module keeps outside its parameters."""
    shape: torch.Size
    is_trainable: bool = False
    parameter: nn.Parameter = field(init=False)
    """Of a trainable one: what the strategy gathers and steps."""
    expected: dict[torch.dtype, int] = field(default_factory=dict)
    """Its checksum in each type in which a pass may receive it."""

    def current_tensor(self) -> Tensor:
        """Return what the module has now. `getattr` would make ZeRO-3 gather it."""
        if self.attribute is None:
            return _quant_scale_bytes(self.module)
        own = dict(self.module.named_parameters(recurse=False, remove_duplicate=False))
        return own[self.attribute] if self.attribute in own else vars(self.module)[self.attribute]

    def gathered_tensor(self) -> Tensor | None:
        """Return the whole tensor, or None while the module holds only a shard."""
        tensor = self.current_tensor()
        return None if isinstance(tensor, DTensor) or tensor.shape != self.shape else tensor


class WeightChecksums:
    """Checksums of the weights as loaded. It is also the loader's `QuantizationGroup`, to see that traffic."""

    def __init__(self, model: PreTrainedModel, strategy: Strategy) -> None:
        self.rank, self.world_size = strategy.ranks.rank, strategy.ranks.world_size
        self.weights: list[TrackedWeight] = []
        self._strategy = strategy
        self._model = model
        self.blocks = find_decoder_blocks(model)
        self._ends = {
            model.get_input_embeddings(): "the embedding",
            find_head(model): "the head",
        }
        self._paths = {module: name for name, module in model.named_modules()}
        self._recorded: set[nn.Module] = set()
        self._watched: dict[nn.Module, list[TrackedWeight]] = {}
        """The modules at whose call weights are whole."""
        self._tables: dict[VocabShardedWeight, TrackedWeight] = {}
        self._at_loading: dict[TrackedWeight, tuple[torch.dtype, Tensor, bool]] = {}
        """Each one's type and checksum, and whether that covers only this rank's shard."""
        self._exchanges: list[tuple[Tensor, Tensor]] = []
        self._exchanged_in: list[str] = []

    def concatenate(self, tensor: Tensor) -> Tensor:
        """All-gather the ranks' parts of a weight for the loader, and note the checksums of what was exchanged."""
        whole = self._strategy.ranks.concatenate(tensor)
        if self.world_size > 1:
            own = tensor.view(torch.int32)
            self._exchanges.append(
                (tensor_checksum(own, self.rank * len(own)), tensor_checksum(whole.view(torch.int32)))
            )
        return whole

    def record(self, unit: nn.Module, adapters: set[nn.Parameter]) -> None:
        """Take the checksums of `unit`, loaded and not yet sharded. Any unit outside the model stands for its rest."""
        unit = unit if unit in self._paths else self._model
        place = f"block {self.blocks.index(unit)}" if unit in self.blocks else None
        self._exchanged_in += [place or "the model"] * (len(self._exchanges) - len(self._exchanged_in))
        ends = {module: end for end in self._ends for module in end.modules()}
        for path, module in unit.named_modules(prefix=self._paths[unit]):
            if module in self._recorded:
                continue
            self._recorded.add(module)
            outer = unit if place else ends.get(module, module)
            for weight in self._record_module(module, path, place or self._ends.get(outer, path), adapters):
                self._watched.setdefault(outer, []).append(weight)
                if outer is not module and (not place or self._strategy.layout.traits.hides_adapters):
                    self._watched.setdefault(module, []).append(weight)

    def _record_module(
        self, module: nn.Module, path: str, place: str, adapters: set[nn.Parameter]
    ) -> Iterator[TrackedWeight]:
        layout = self._strategy.layout
        for attribute, tensor in module.named_parameters(recurse=False):
            weight = TrackedWeight(
                f"{path}.{attribute}", place, module, attribute, tensor.shape, tensor.requires_grad
            )
            is_whole = tensor in adapters and not (layout.shard_adapters or layout.traits.shards_adapters)
            is_split = layout.traits.shards_weights and not (layout.traits.wraps_whole_model or is_whole)
            first, last = self._strategy.local_range(tensor.shape) if is_split else (0, tensor.numel())
            own = dequantize_torchao(tensor.data).reshape(-1)[first:last]
            self._at_loading[weight] = own.dtype, tensor_checksum(own, first), is_split
            self.weights.append(weight)
            yield weight
        if quant_scale_tensors(module):
            scales = _quant_scale_bytes(module)
            weight = TrackedWeight(f"the scales of {path}", place, module, None, scales.shape)
            self._at_loading[weight] = scales.dtype, tensor_checksum(scales), False
            yield weight
        if isinstance(table := vars(module).get("table"), VocabShardedWeight) and table not in self._tables:
            weight = self._tables[table] = TrackedWeight(
                f"{path}.weight", place, module, "weight", table.own.shape
            )
            start = table.own_rows.start * table.own.shape[1]
            self._at_loading[weight] = table.own.dtype, tensor_checksum(table.own, start), True

    def finish_loading(self) -> None:
        """Add up the shards' checksums, and check the loader's exchanges. Call it once the strategy has started."""
        ranks, size = self._strategy.ranks, self._strategy.layout.shard_degree
        own = [int(it) for _, it, _ in self._at_loading.values()]
        everyones = ranks.gather((own, [int(sent) for sent, _ in self._exchanges]))
        group = everyones[self.rank // size * size :][:size]
        for index, (weight, (dtype, _, is_split)) in enumerate(self._at_loading.items()):
            total = sum(theirs[index] for theirs, _ in group) if is_split else own[index]
            weight.expected = {dtype: total % _MODULUS}
            if weight.is_trainable:
                weight.parameter = weight.current_tensor()  # type: ignore[assignment]
        faults = (
            ModelFault(place, "quantising", "the ranks' parts of a weight changed as they were exchanged")
            for index, (place, (_, whole)) in enumerate(zip(self._exchanged_in, self._exchanges, strict=True))
            if (sum(sent[index] for _, sent in everyones) - int(whole)) % _MODULUS
        )
        raise_fault_on_all_ranks(next(faults, None), ranks)
        self._at_loading, self._exchanges = {}, []

    @property
    def trainable(self) -> list[TrackedWeight]:
        return [weight for weight in self.weights if weight.is_trainable]

    def gather_trainable(self, *, unchanged: bool) -> None:
        """Gather each trainable tensor as a save does, and from now on expect that in the passes.

        With `unchanged`, it must have the bits that are expected already.
        """
        fault = None
        for weight in self.trainable:
            self._strategy.ranks.watchdog.tick()
            whole = self._strategy.gather(weight.parameter)
            if unchanged and not _checksum_matches(weight, whole.dtype, tensor_checksum(whole)):
                fault = fault or _changed_weight_fault(weight, "the gather for a save")
            self.expect(weight, whole)
        raise_fault_on_all_ranks(fault, self._strategy.ranks)

    def expect(self, weight: TrackedWeight, value: Tensor) -> None:
        """Expect the bits of `value` in `weight` from now on."""
        dtypes = {value.dtype, self._strategy.layout.working_dtype or value.dtype}
        weight.expected = {dtype: int(tensor_checksum(value.to(dtype))) % _MODULUS for dtype in dtypes}

    @contextlib.contextmanager
    def watching(
        self, on_trainable: Callable[[TrackedWeight, Tensor], object] | None = None
    ) -> Iterator["PassChecksums"]:
        """Take the checksums of what the passes inside receive. `on_trainable` gets each such tensor once."""
        passes = PassChecksums(self._strategy, self._tables, on_trainable)
        with contextlib.ExitStack() as hooks:
            for module, weights in self._watched.items():
                hook = functools.partial(passes.after_forward, weights, module in self.blocks)
                # Before the engine's own hook, which frees the weights.
                hooks.enter_context(module.register_forward_hook(hook, prepend=True))
            yield passes


class PassChecksums:
    """The checksums that one forward pass and its backward pass met, left on the device until they are compared."""

    def __init__(
        self,
        strategy: Strategy,
        tables: dict[VocabShardedWeight, TrackedWeight],
        on_trainable: Callable[[TrackedWeight, Tensor], object] | None,
    ) -> None:
        self._ranks = strategy.ranks
        self._tables = tables
        self._on_trainable = on_trainable
        self._seen: set[tuple[TrackedWeight, str]] = set()
        self._found: list[tuple[TrackedWeight, str, torch.dtype, Tensor]] = []
        self._caches: list[tuple[TrackedWeight, Tensor]] = []

    def after_forward(
        self,
        weights: list[TrackedWeight],
        is_block: bool,
        _module: nn.Module,
        _inputs: object,
        output: object,
    ) -> None:
        self._record_checksums(weights, _FORWARD_WEIGHTS)
        hidden = output[0] if isinstance(output, tuple | list) else output
        if is_block and isinstance(hidden, Tensor) and hidden.grad_fn:
            # The engines gather again in hooks that run before this one.
            hidden.grad_fn.register_prehook(lambda _: self._record_checksums(weights, _BACKWARD_WEIGHTS))

    def _record_checksums(self, weights: list[TrackedWeight], stage: str) -> None:
        for weight in weights:
            if (weight, stage) in self._seen or (tensor := weight.gathered_tensor()) is None:
                continue
            self._seen.add((weight, stage))
            values = dequantize_torchao(tensor.detach())
            self._found.append((weight, stage, values.dtype, tensor_checksum(values)))
            if stage == _FORWARD_WEIGHTS and weight.is_trainable and self._on_trainable:
                self._on_trainable(weight, tensor)
            # A pass with gradients comes only at the start, when it has just filled the cache.
            if weight.attribute is None and not torch.is_grad_enabled() and stage == _FORWARD_WEIGHTS:
                pairs = dequant_cache_comparisons(weight.module)
                self._caches += [
                    (weight, tensor_checksum(kept) - tensor_checksum(fresh)) for kept, fresh in pairs
                ]

    def verify(self) -> None:
        """Raise ModelCheckError for the first tensor with other bits. All ranks call this, after a pass."""
        for table, weight in self._tables.items():
            parts = [tensor_checksum(rows, ids.start * rows.shape[1]) for ids, rows in table.slices()]
            self._found.append((weight, _FORWARD_WEIGHTS, table.own.dtype, torch.stack(parts).sum()))
        faults = [
            *(
                _changed_weight_fault(it, stage)
                for it, stage, dtype, found in self._found
                if not _checksum_matches(it, dtype, found)
            ),
            *(
                ModelFault(
                    it.place,
                    _FORWARD_WEIGHTS,
                    f"the dequantised copy no longer follows from {it.name} and its codes",
                )
                for it, difference in self._caches
                if difference
            ),
        ]
        self._found, self._caches = [], []
        raise_fault_on_all_ranks(next(iter(faults), None), self._ranks)


def _quant_scale_bytes(module: nn.Module) -> Tensor:
    return torch.cat([it.reshape(-1).view(torch.uint8) for it in quant_scale_tensors(module)])


def _checksum_matches(weight: TrackedWeight, dtype: torch.dtype, found: Tensor) -> bool:
    return weight.expected.get(dtype) == int(found) % _MODULUS


def _changed_weight_fault(weight: TrackedWeight, stage: str) -> ModelFault:
    origin = (
        "the optimizer holds"
        if weight.is_trainable and stage in (_FORWARD_WEIGHTS, _BACKWARD_WEIGHTS)
        else "were loaded"
    )
    return ModelFault(weight.place, stage, f"the bits of {weight.name} are not those that {origin}")
