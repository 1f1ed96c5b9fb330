"""The start-up check's reference: a few blocks and the head in plain transformers and peft, on the host.

The model's own forward pass runs, so positions, masks and whatever follows the head are transformers' own. The other
blocks pass their input on. A large weight is dense only while its layer runs, so any model fits.
"""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from peft import inject_adapter_in_model
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from qlora_dist.config.model import PREQUANTIZED_FORMATS
from qlora_dist.engine.checks.trace import (
    ActivationTrace,
    HiddenStateLayout,
    count_sketch,
    get_hidden_states,
    replace_hidden_states,
    trainable_tensor_name,
)
from qlora_dist.models.load import WeightReader
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.quant_formats import ReadRange
from qlora_dist.models.quantize import quantizable_weight_names
from qlora_dist.models.skeleton import (
    ADAPTER_NAME,
    find_decoder_blocks,
    find_head,
    has_score_head,
    is_adapter_tensor,
    strip_peft_name,
)

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

_CHUNK_ELEMENTS = 2**20
_HEAD_ELEMENTS = 2**22
_MAX_LOADED_EMBEDDING_SIZE = 2**24


@dataclass(frozen=True)
class TrainableTensors:
    """The run's trainable tensors that the checkpoint's files don't have, as they are now."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Adapters and trained copies of modules, by their names in the run's model."""
    rows: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict)
    """For the embedding's or the head's weight, the trained tokens' rows."""


class HostReferenceModel:
    """Runs some blocks and the LM head of the real model in plain transformers and peft, on the CPU."""

    def __init__(
        self,
        meta_model: MetaModel,
        reader: WeightReader,
        chosen: Collection[int],
        trained: TrainableTensors,
        *,
        training: bool = True,
    ) -> None:
        """`chosen` are the numbers of the blocks that run. Some compute otherwise in `training`."""
        self._storage, self._reader, self._chosen, self._trained = meta_model.storage, reader, chosen, trained
        self._copies = {
            strip_peft_name(name): it for name, it in trained.tensors.items() if not is_adapter_tensor(name)
        }
        self._trains_every_weight = meta_model.lora_config is None
        self._model = model = copy.deepcopy(meta_model.bare).float().eval()
        self._blocks = find_decoder_blocks(model)
        self._large = quantizable_weight_names(model)
        is_prequantized = any(map(reader.is_packed, self._storage.quantized))
        self._is_rounded = not (is_prequantized or self._storage.quantization in PREQUANTIZED_FORMATS)
        self._dtype = torch.float32
        self._readers: dict[str, ReadRange] = {}
        self._aliases = self._set_nan_weights()
        idle = tuple(
            f"{path}."
            for path, module in model.named_modules()
            if module in self._blocks and self._blocks.index(module) not in chosen
        )
        if meta_model.lora_config and any(
            ".lora_" in it and not it.startswith(idle) for it in trained.tensors
        ):
            config = dataclasses.replace(
                meta_model.lora_config,
                modules_to_save=None,
                trainable_token_indices=None,
                ensure_weight_tying=False,
            )
            with self._without_idle_blocks(), warnings.catch_warnings(action="ignore"):
                inject_adapter_in_model(config, model, ADAPTER_NAME, low_cpu_mem_usage=True)
            model.eval()
        self._paths = {module: name for name, module in model.named_modules()}
        for config in (model.config, model.config.get_text_config()):
            config._experts_implementation = "eager"
        with self._without_idle_blocks():
            self._load_weights_lazily(model)
        for block in self._blocks:
            block.train(training)

    def run(
        self,
        ids: Tensor,
        layout: HiddenStateLayout,
        real: ActivationTrace,
        choose_gradient: Callable[[int, Tensor], Tensor],
        dtype: torch.dtype = torch.float32,
    ) -> ActivationTrace:
        """Give each block the input that it had in the `real` pass, and the head the last block's real output.

        `choose_gradient` gets a block's number and output, and gives that output's gradient. With a 16-bit `dtype`,
        the activations and the layers' weights are rounded to it.
        """
        self._dtype = dtype
        trace = ActivationTrace()
        last = real.last_output.clone().requires_grad_()

        def run_block(number: int, *args: object, **kwargs: object) -> object:
            hidden = get_hidden_states(args, kwargs)
            if number == 0:
                trace.inputs[0] = layout.from_examples(hidden).detach().float()
            output: object = hidden if real.extra_outputs is None else (hidden, *[None] * real.extra_outputs)
            if number in self._chosen:
                given = real.inputs[number].clone().requires_grad_()
                args, kwargs = replace_hidden_states(args, kwargs, layout.to_examples(given).to(hidden.dtype))
                block = self._blocks[number]
                output = type(block).forward(block, *args, **kwargs)
                found = layout.from_examples(get_hidden_states(output)).float()
                trace.outputs[number] = found.detach()
                self._backward_block(number, given, found, choose_gradient(number, found.detach()), trace)
            hidden = layout.to_examples(last).to(hidden.dtype) if number == len(self._blocks) - 1 else hidden
            return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden

        for number, block in enumerate(self._blocks):
            block.forward = functools.partial(run_block, number)
        with torch.enable_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            run = self._scores if has_score_head(self._model) else self._log_probs
            log_probs, trace.logit_spread = run(ids)
            (trace.head_gradient,) = torch.autograd.grad(-log_probs.sum(), last)
        trace.log_probs = log_probs.detach()
        return trace

    def _log_probs(self, ids: Tensor) -> tuple[Tensor, float]:
        logits = self._model(input_ids=ids, use_cache=False).logits[:, :-1].float()
        log_probs = -F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        return log_probs, logits.detach().std(dim=-1).mean().item()

    def _scores(self, ids: Tensor) -> tuple[Tensor, float]:
        """A reward model's scores of all tokens, before its class picks each row's last, and their typical size."""
        outputs: list[Tensor] = []
        self._model.config.get_text_config().pad_token_id = 0  # With none, it refuses a batch.
        with find_head(self._model).register_forward_hook(lambda *call: outputs.append(call[-1])):
            self._model(input_ids=ids, use_cache=False)
        scores = outputs[0][:, :-1].flatten().float()
        return scores, scores.detach().square().mean().sqrt().item()

    def _backward_block(
        self, number: int, given: Tensor, output: Tensor, gradient: Tensor, trace: ActivationTrace
    ) -> None:
        block = self._blocks[number]
        trained = {name: it for name, it in block.named_parameters(self._paths[block]) if it.requires_grad}
        with torch.autocast("cpu", enabled=False):
            trace.input_gradients[number], *others = torch.autograd.grad(
                output, [given, *trained.values()], gradient, materialize_grads=True
            )
        trace.weight_gradients[number] = {
            trainable_tensor_name(name): count_sketch(it) for name, it in zip(trained, others, strict=True)
        }
        self._readers.clear()

    def _set_nan_weights(self) -> dict[str, list[str]]:
        """Make every weight NaN, so that a use of one that isn't filled shows. Returns each one's tied names."""
        names: dict[Tensor, list[str]] = {}
        for name, tensor in self._model.named_parameters(remove_duplicate=False):
            names.setdefault(tensor, []).append(name)
        for tensor, tied in names.items():
            for name in tied:
                owner, _, attribute = name.rpartition(".")
                unfilled = nn.Parameter(_nan_placeholder(tensor.shape), requires_grad=False)
                setattr(self._model.get_submodule(owner), attribute, unfilled)
        return {name: tied for tied in names.values() for name in tied}

    @contextlib.contextmanager
    def _without_idle_blocks(self) -> Iterator[None]:
        blocks = next(it for it in self._model.modules() if self._blocks[0] in it.children())
        for number in set(range(len(blocks))) - set(self._chosen):
            blocks[number] = nn.Module()
        yield
        for number, block in enumerate(self._blocks):
            blocks[number] = block

    def _load_weights_lazily(self, model: nn.Module) -> None:
        """Read the small tensors, and have each large one read when its layer runs."""
        wrappers = {it.base_layer: it for it in model.modules() if hasattr(it, "base_layer")}
        embedding, head = self._model.get_input_embeddings(), find_head(self._model)
        for path, module in list(model.named_modules()):
            own = {it: f"{path}.{it}" for it, _ in module.named_parameters(recurse=False)}
            chain = [module]
            while chain[-1] in wrappers:
                chain.append(wrappers[chain[-1]])
            large = {
                it: strip_peft_name(name) for it, name in own.items() if strip_peft_name(name) in self._large
            }
            large = {it: name for it, name in large.items() if name not in self._copies}
            if isinstance(module, nn.Embedding) and (
                module is embedding or module.weight.numel() > _MAX_LOADED_EMBEDDING_SIZE
            ):
                chain[0].forward = functools.partial(self._run_embedding, module, own.pop("weight"))
            elif module is head and isinstance(module, nn.Linear):
                chain[0].forward = functools.partial(self._run_lm_head, module, own.pop("weight"))
            elif large and hasattr(module, "has_gate"):
                chain[-1].forward = functools.partial(self._run_experts, module, chain[1:], large)
            elif large:
                run = functools.partial(self._run_layer, module, chain[-1].forward, large)
                chain[-1].forward = functools.partial(checkpoint, run, use_reentrant=False)
            for attribute in own.keys() - large.keys():
                setattr(
                    module,
                    attribute,
                    self._load_small_weight(own[attribute], getattr(module, attribute).shape),
                )
            for attribute, buffer in list(module.named_buffers(recurse=False)):
                name = strip_peft_name(f"{path}.{attribute}")
                if name in self._reader and attribute not in module._non_persistent_buffers_set:
                    setattr(module, attribute, self._reader.read_tensor(name).to(buffer.dtype, copy=True))

    def _load_small_weight(self, name: str, shape: torch.Size) -> nn.Parameter:
        if is_adapter_tensor(name):
            value = self._trained.tensors.get(name)
            return nn.Parameter(torch.zeros(shape) if value is None else value, value is not None)
        name = strip_peft_name(name)
        value = self._weight_reader(name, shape)(0, shape.numel()).view(shape).to(torch.float32, copy=True)
        return nn.Parameter(value, self._trains_every_weight or name in self._copies)

    def _weight_reader(self, name: str, shape: torch.Size, *, transposed: bool = False) -> ReadRange:
        """Return a reader of the tensor that the run computes with. With `transposed`, it is quantised so."""
        if name in self._readers:
            return self._readers[name]
        if name in self._copies:
            return _tensor_range_reader(self._copies[name])
        stored = next(it for it in self._aliases[name] if it in self._reader)
        read: ReadRange = functools.partial(self._reader.read, stored)
        if transposed and not self._reader.is_packed(stored):
            read = _tensor_range_reader(self._reader.read_tensor(stored).T)
        kind = self._storage.quantization
        if packed := self._reader.read_bnb_4bit(stored):
            read = _prequantized_reader(*packed)
        elif self._storage.is_quantized(name, self._trains_every_weight) and self._is_rounded:
            read = _fake_quantized_reader(read, shape, kind, self._storage.compute)
        self._readers[name] = read
        return read

    def _read_weight_rows(
        self, name: str, shape: torch.Size, first: int, last: int, *, transposed: bool = False
    ) -> Tensor:
        each = shape[1:].numel()
        rows = self._weight_reader(name, shape, transposed=transposed)(first * each, last * each)
        rows = rows.view(-1, *shape[1:]).float()
        trained = {
            row - first: it for row, it in self._trained.rows.get(name, {}).items() if first <= row < last
        }
        return (
            rows.index_copy(0, torch.tensor([*trained]), torch.stack([*trained.values()]))
            if trained
            else rows
        )

    def _run_embedding(self, table: nn.Embedding, name: str, ids: Tensor) -> Tensor:
        """Embed by the class's own code, which may scale the rows, on a matrix of just those in use."""
        used, renumbered = ids.unique(return_inverse=True)
        # Copies, since each row that is read maps its whole file.
        rows = torch.cat(
            [self._read_weight_rows(name, table.weight.shape, row, row + 1).clone() for row in used.tolist()]
        )
        few = copy.copy(table)
        vars(few).update(weight=rows.to(self._dtype), padding_idx=None)
        return type(table).forward(few, renumbered)

    def _run_lm_head(self, head: nn.Linear, name: str, hidden: Tensor) -> Tensor:
        def logits(first: int, last: int, hidden: Tensor) -> Tensor:
            with torch.autocast("cpu", enabled=False):
                return F.linear(hidden.float(), self._read_weight_rows(name, head.weight.shape, first, last))

        count, step = head.out_features, max(1, _HEAD_ELEMENTS // head.in_features)
        parts = [
            checkpoint(logits, first, min(first + step, count), hidden, use_reentrant=False)
            for first in range(0, count, step)
        ]
        return (torch.cat(parts, dim=-1) + (0 if head.bias is None else head.bias)).to(self._dtype)

    def _run_layer(
        self,
        owner: nn.Module,
        forward: Callable[..., Tensor],
        large: dict[str, str],
        hidden: Tensor,
        *rest: object,
    ) -> Tensor:
        placeholders = {attribute: owner.get_parameter(attribute) for attribute in large}
        is_conv = isinstance(owner, Conv1D)
        try:
            for attribute, tensor in placeholders.items():
                shape = torch.Size(tensor.shape[::-1]) if is_conv else tensor.shape
                dense = self._read_weight_rows(large[attribute], shape, 0, shape[0], transposed=is_conv)
                dense = dense.to(self._dtype).float()
                # A new parameter, since autograd may keep this very object for the backward pass.
                setattr(owner, attribute, nn.Parameter(dense.T if is_conv else dense, requires_grad=False))
            # Most CPUs are slow in 16 bits, and a product is summed in float32 anyway.
            with torch.autocast("cpu", enabled=False):
                output = forward(hidden.to(self._dtype).float(), *rest)
            if self._dtype != torch.float32:
                # Dither, so that each pass rounds in another way.
                output = output * (1 + (torch.rand_like(output) - 0.5) * torch.finfo(self._dtype).eps / 2)
            return output.to(self._dtype)
        finally:
            for attribute, tensor in placeholders.items():
                setattr(owner, attribute, tensor)

    def _run_experts(
        self,
        owner: nn.Module,
        wrappers: list[ParamWrapper],
        large: dict[str, str],
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        """Run fused experts by the class's own code, one expert at a time."""
        own = dict(owner.named_parameters(recurse=False))
        count = len(own[next(iter(large))])

        def run(expert: int, hidden: Tensor, weights: Tensor) -> Tensor:
            dense = {
                it: self._read_weight_rows(name, own[it].shape, expert, expert + 1)[0]
                for it, name in large.items()
            }
            single = copy.copy(owner)
            with torch.autocast("cpu", enabled=False):
                for wrapper in wrappers:
                    left, right, scale = wrapper.get_delta_factors(ADAPTER_NAME)
                    name = wrapper.parameter_name
                    weight = dense[name] if name in dense else own[name][expert]
                    dense[name] = weight + scale * left[expert] @ right[expert]
                # The expert keeps its number, by which the class looks up these and its other tensors.
                vars(single).update({name: [matrix] * count for name, matrix in dense.items()})
                choices = torch.full((len(hidden), 1), expert)
                return type(owner).forward(single, hidden.float(), choices, weights.float()[:, None])

        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index[top_k_index < count].unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            inputs = hidden_states[tokens], top_k_weights[tokens, slots]
            total = total.index_add(0, tokens, checkpoint(run, expert, *inputs, use_reentrant=False))
        return total.to(self._dtype)


def _nan_placeholder(shape: torch.Size) -> Tensor:
    return torch.full((), torch.nan).expand(shape)


def _tensor_range_reader(tensor: Tensor) -> ReadRange:
    flat = tensor.reshape(-1)
    return lambda start, stop: flat[start:stop]


def _fake_quantized_reader(read: ReadRange, shape: torch.Size, kind: str, dtype: torch.dtype) -> ReadRange:
    """Return a reader of a weight quantised and dequantised, in float32. It holds no more than the 4-bit codes."""
    if kind == "int8":
        return functools.partial(_fake_quantize_int8, read, shape[-1])
    from bitsandbytes import functional as bnb

    # One call would take about 20 bytes of scratch for each element. An expert is read whole for any part of it.
    run = -(-shape[1:].numel() // _CHUNK_ELEMENTS) * _CHUNK_ELEMENTS
    runs = (read(start, min(start + run, shape.numel())) for start in range(0, shape.numel(), run))
    chunks = (chunk.to(dtype) for values in runs for chunk in values.split(_CHUNK_ELEMENTS))
    parts = [bnb.quantize_4bit(chunk, blocksize=64, quant_type=kind) for chunk in chunks]
    state = parts[0][1]
    scales = torch.cat([it.absmax for _, it in parts])
    state.offset = scales.mean()
    state.absmax, state.state2 = bnb.quantize_blockwise(scales - state.offset, blocksize=256)
    state.nested = True
    return _four_bit_reader(torch.cat([codes for codes, _ in parts]), state)


def _prequantized_reader(codes: Tensor, parts: dict[str, Tensor]) -> ReadRange:
    """Return a reader, in float32, of a weight that the checkpoint holds in bitsandbytes' 4 bits."""
    from bitsandbytes import functional as bnb

    return _four_bit_reader(codes, bnb.QuantState.from_dict(parts, torch.device("cpu")))


def _four_bit_reader(codes: Tensor, state: "QuantState") -> ReadRange:
    from bitsandbytes import functional as bnb

    octets = codes.reshape(-1).view(torch.uint8)
    scales = (
        bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    size = state.blocksize

    def read(start: int, stop: int) -> Tensor:
        first, last = start // size, -(-stop // size)
        own = octets[first * size // 2 : last * size // 2, None]
        # As one row: with AVX-512, bitsandbytes takes the wrong scale for a block that lies across two.
        shape = torch.Size([1, 2 * len(own)])
        part = bnb.QuantState(
            scales[first:last].float(), shape, state.code, size, state.quant_type, torch.float32
        )
        return bnb.dequantize_4bit(own, part).view(-1)[start - first * size : stop - first * size]

    return read


def _fake_quantize_int8(read: ReadRange, width: int, start: int, stop: int) -> Tensor:
    """Read whole rows, quantised to int8 and dequantised."""
    rows = read(start, stop).view(-1, width).half().float()
    largest = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
    return rows.mul_(127 / largest).nan_to_num_().round_().mul_(largest / 127).view(-1)
