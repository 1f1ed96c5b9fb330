"""What goes into and out of a few blocks in one forward and backward pass, and the hooks that record it."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from qlora_dist.distributed.sequence_parallel import SequenceParallelGroup
from qlora_dist.models.skeleton import is_adapter_tensor, strip_peft_name

# A prime, so that no matrix's rows line up with it.
SKETCH_SIZE = 31
_SKETCHED_ROWS = 2**17


@dataclass
class ActivationTrace:
    """Some blocks' inputs, outputs and gradients in one pass, by block number, on the host in float32.

    Hidden states are [tokens, ...], in the micro-batch's order.
    """

    inputs: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    input_gradients: dict[int, Tensor] = field(default_factory=dict)
    weight_gradients: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """Their sketches, by `trainable_tensor_name`."""
    last_output: Tensor = field(init=False)
    head_gradient: Tensor | None = None
    """Of the summed loss, by `last_output`."""
    log_probs: Tensor = field(init=False)
    logit_spread: float = 1.0
    """The standard deviation of a token's logits."""
    extra_outputs: int | None = None
    """How many values a block returns after the hidden states. None if it returns no tuple."""


def trainable_tensor_name(name: str) -> str:
    """Return one name for a trainable tensor, whether or not peft keeps it in a copy of its module."""
    return name if is_adapter_tensor(name) else strip_peft_name(name)


@torch.no_grad()
def count_sketch(tensor: Tensor) -> Tensor:
    """Fold a tensor into a few signed sums. That is linear, and keeps distances about as they are."""
    total = torch.zeros(SKETCH_SIZE, device=tensor.device)
    for part in tensor.reshape(-1).split(SKETCH_SIZE * _SKETCHED_ROWS):
        rows = F.pad(part, (0, -len(part) % SKETCH_SIZE)).view(-1, SKETCH_SIZE)
        total = total.roll(1) + (rows * _sketch_signs(tensor.device)[: len(rows)]).sum(0)
    return total


@functools.cache
def _sketch_signs(device: torch.device) -> Tensor:
    bits = torch.randint(2, (_SKETCHED_ROWS, 1), generator=torch.Generator().manual_seed(0))
    return (2.0 * bits - 1).to(device)


def get_hidden_states(values: object, kwargs: Mapping[str, object] | None = None) -> Tensor:
    """The hidden states among a block's arguments, or in its output."""
    if isinstance(values, tuple | list):
        values = values[0] if values else (kwargs or {})["hidden_states"]
    assert isinstance(values, Tensor)
    return values


def replace_hidden_states(
    args: tuple, kwargs: dict[str, Any], hidden: Tensor
) -> tuple[tuple, dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


@dataclass(frozen=True)
class HiddenStateLayout:
    """Maps a micro-batch's hidden states, [tokens, ...], to those of a batch with a row for each example."""

    places: Tensor
    """[examples, length]: where each token stands in the micro-batch. A shared prefix stands there once."""
    axis: int = 0
    """Of the rows in the model's own hidden states. Some models put several streams before it."""

    @property
    def tokens(self) -> int:
        return int(self.places.max()) + 1

    def to_examples(self, hidden: Tensor) -> Tensor:
        return hidden[self.places].movedim((0, 1), (self.axis, self.axis + 1))

    def from_examples(self, hidden: Tensor) -> Tensor:
        places = self.places.flatten()
        sources = torch.zeros(self.tokens, dtype=torch.int64).scatter_reduce(
            0, places, torch.arange(len(places)), "amax"
        )
        return hidden.movedim((self.axis, self.axis + 1), (0, 1)).flatten(0, 1)[sources]


class ActivationRecorder:
    """Hooks on the run's own blocks. They keep some blocks' inputs and outputs, and can set the outputs' gradients."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        kept: Collection[int],
        shape: tuple[int, int],
        sp_group: SequenceParallelGroup | None,
    ) -> None:
        """`shape` is the rows and columns of the whole micro-batch."""
        self._blocks, self._kept, self._sp_group = blocks, kept, sp_group
        self._tokens = shape[0] * shape[1]
        self._own_shape = (1, -(-shape[1] // sp_group.count)) if sp_group else shape
        self._seen: dict[tuple[str, int], Tensor] = {}
        self._gradients: Mapping[int, Tensor] = {}
        self._extra_outputs: int | None = None
        self._exits: dict[int, Node | None] = {}
        self._entries: dict[int, list[Tensor]] = defaultdict(list)
        """Of each block: the node of its output, and the tensors whose gradients are compared."""
        self.calls: Counter[int] = Counter()
        """How often each block has run. Only its last run is kept."""
        self.axis: int | None = None
        """As in `HiddenStateLayout`. None if the hidden states have no such two dimensions."""
        self.passes_tensors = False
        """Whether a block gets more of the earlier ones' results than the hidden states. The head may too."""
        self.shares_state = False
        """Whether one could leave something for a later one, in a container or among its outputs."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            # These nodes' hooks refer back here, in a cycle that Python's collector can't see.
            hooks.callback(self._exits.clear)
            hooks.callback(self._entries.clear)
            for number, block in enumerate(self._blocks):
                before, after = (
                    functools.partial(it, number) for it in (self._before_block, self._after_block)
                )
                # Inside the engine's own hooks.
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(after, prepend=True))
            yield

    def _before_block(
        self, number: int, _block: nn.Module, args: tuple, kwargs: dict
    ) -> tuple[tuple, dict] | None:
        self.calls[number] += 1
        hidden = get_hidden_states(args, kwargs)
        others = [it for it in (*args, *kwargs.values()) if it is not hidden]
        self.passes_tensors |= any(isinstance(it, Tensor) and it.requires_grad for it in tree_leaves(others))
        self.shares_state |= not all(
            isinstance(it, Tensor | tuple | int | float | str | None) for it in others
        )
        if number == 0:
            axes = (
                axis for axis in range(hidden.ndim - 2) if hidden.shape[axis : axis + 2] == self._own_shape
            )
            self.axis = next(axes, None)
        if number not in self._kept:
            return None
        self._record_tensor("input", number, hidden)
        if not hidden.requires_grad:
            return None
        own = hidden.clone()  # Its gradient is this block's alone.
        own.register_hook(functools.partial(self._record_tensor, "input gradient", number))
        self._entries[number].append(own)
        return replace_hidden_states(args, kwargs, own)

    def _after_block(self, number: int, _block: nn.Module, _args: tuple, output: object) -> None:
        hidden = get_hidden_states(output)
        if isinstance(output, tuple | list):
            self._extra_outputs = len(output) - 1
            self.shares_state |= any(isinstance(it, Tensor) for it in tree_leaves(output[1:]))
        if number in self._kept:
            self._record_tensor("output", number, hidden)
            if hidden.requires_grad:
                self._exits[number] = hidden.grad_fn
                hidden.register_hook(functools.partial(self._replace_gradient, number))

    def _record_tensor(self, kind: str, number: int, tensor: Tensor) -> None:
        self._seen[kind, number] = tensor.detach().clone()

    def note_weight(self, number: int, tensor: Tensor) -> None:
        """Track a trainable tensor as block `number` received it."""
        self._entries[number].append(tensor)

    def find_bypassed(self, result: Tensor) -> set[int]:
        """Find the blocks that `result` depends on by more than their output, as by keys that later blocks share."""
        return {
            number
            for number, output in self._exits.items()
            if _reachable_autograd_nodes(result, output)
            & {it if it.is_leaf else it.grad_fn for it in self._entries[number]}
        }

    def reads_only_last_block(self, result: Tensor) -> bool:
        """Whether all that the other blocks do comes to `result` through the last one's output."""
        return not _reachable_autograd_nodes(result, self._exits.get(len(self._blocks) - 1)) & set(
            self._exits.values()
        )

    def set_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        """Make the backward pass give these blocks' outputs these gradients, in place of their own."""
        self._gradients = gradients

    def _replace_gradient(self, number: int, gradient: Tensor) -> Tensor | None:
        self._record_tensor("output gradient", number, gradient)
        if (given := self._gradients.get(number)) is None or self.axis is None:
            return None
        own = self._sp_group.local_shard(given[None])[0] if self._sp_group else given
        shaped = own.unflatten(0, self._own_shape).movedim((0, 1), (self.axis, self.axis + 1))
        return shaped.contiguous().to(gradient)

    def read(self, log_probs: Tensor) -> ActivationTrace:
        """Return what has been recorded so far. All ranks of a sequence-parallel group must call this."""
        trace = ActivationTrace(
            self._recorded_by_block("input"),
            self._recorded_by_block("output"),
            self._recorded_by_block("input gradient"),
        )
        last = len(self._blocks) - 1
        trace.last_output, trace.head_gradient = (
            trace.outputs[last],
            self._recorded_by_block("output gradient").get(last),
        )
        trace.log_probs, trace.extra_outputs = log_probs.detach().cpu(), self._extra_outputs
        return trace

    def _recorded_by_block(self, kind: str) -> dict[int, Tensor]:
        assert self.axis is not None
        found = {}
        for number in sorted(number for own_kind, number in self._seen if own_kind == kind):
            own = self._seen[kind, number].movedim((self.axis, self.axis + 1), (0, 1)).flatten(0, 1).float()
            found[number] = (self._sp_group.concatenate(own) if self._sp_group else own)[: self._tokens].cpu()
        return found


def _reachable_autograd_nodes(result: Tensor, barrier: Node | None) -> set[object]:
    """Return the nodes and leaves of `result`'s autograd graph that can be reached without passing `barrier`."""
    seen: set[Node] = set()
    waiting = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node is not barrier and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {getattr(node, "variable", node) for node in seen}
