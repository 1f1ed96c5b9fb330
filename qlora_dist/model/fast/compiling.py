"""`--compile`: compiled blocks, which must first agree with their uncompiled selves.

A small copy of the model would compile to another program. So the real blocks are compared, in their first pass,
and training then uses the very program that was checked.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from qlora_dist.runtime.ranks import Ranks

logger = logging.getLogger(__name__)

# For the median token, and for all trained weights together. In 16 bits, rounding sends a few tokens to other
# experts, which leaves the median alone.
_FLOAT32_BOUNDS = (1e-4, 1e-3)
_HALF_BOUNDS = (0.05, 0.25)

Forward = Callable[..., Tensor | tuple[Tensor, ...]]


class CompiledBlocks:
    """One program for all blocks and lengths. Only `forward` is replaced, so no tensor changes its name."""

    def __init__(self, blocks: Sequence[nn.Module], dtype: torch.dtype, *, has_dropout: bool) -> None:
        self._bounds = _FLOAT32_BOUNDS if dtype == torch.float32 else _HALF_BOUNDS
        self._has_dropout = has_dropout
        # The first block's input needs no gradient and the last one skips positions, so their programs differ.
        self._unchecked = {*blocks[:2], blocks[-1]}
        self._fault: str | None = None
        self._has_agreed = False
        self._is_paused = False
        for block in blocks:
            block.forward = functools.partial(self._run, block, block.forward, _compile(block.forward))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The blocks run uncompiled inside."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def agree(self, ranks: Ranks) -> None:
        """After the first update's passes: if the check failed on any rank, all go on uncompiled."""
        if not self._has_agreed:
            self._has_agreed = True
            own = self._fault and f"on rank {ranks.rank} on {ranks.host}, {self._fault}"
            self._fault = next(filter(None, ranks.gather(own)), None)
            if self._fault:
                logger.warning(f"Switched off --compile: {self._fault}. The run goes on uncompiled.")

    def _run(
        self, block: nn.Module, eager: Forward, compiled: Forward, *args: Tensor, **kwargs: object
    ) -> object:
        if self._is_paused or not torch.is_grad_enabled():
            return eager(*args, **kwargs)
        if block in self._unchecked and not self._fault:
            forwards = [functools.partial(forward, **kwargs) for forward in (eager, compiled)]
            self._fault = self._find_fault(block, forwards, args)
            self._unchecked.remove(block)
        return (eager if self._fault else compiled)(*args, **kwargs)

    def _find_fault(
        self, block: nn.Module, forwards: Sequence[Forward], args: Sequence[Tensor]
    ) -> str | None:
        # The compiler draws other dropout masks.
        was_training = block.training
        block.train(was_training and not self._has_dropout)
        try:
            # These hooks hide the passes from those of a recomputed block.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                expected, found = (_output_and_gradients(block, forward, args) for forward in forwards)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.debug("Compiling failed:", exc_info=True)
            return f"a block doesn't compile ({type(error).__name__}: {error}".strip().splitlines()[0] + ")"
        finally:
            block.train(was_training)
        for name, rows in expected.items():
            error_size = (
                ((found[name] - rows).norm(dim=1) / rows.norm(dim=1).clamp(min=1e-30)).median().item()
            )
            if not error_size <= self._bounds[name == "weight gradient"]:
                return f"a compiled block's {name} differs by {error_size:.1e}"
        return None


def _compile(forward: Forward) -> Forward:
    # By default the compiler takes two sizes for one when they first happen to be equal, and starts again later.
    def with_open_length(*args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    compiled = torch.compile(forward, dynamic=True)
    return with_open_length


def _output_and_gradients(block: nn.Module, forward: Forward, args: Sequence[Tensor]) -> dict[str, Tensor]:
    """Each as float32 rows. Nothing reaches the run's own graph or gradients."""
    hidden = args[0].detach().requires_grad_(args[0].requires_grad)
    output = forward(hidden, *args[1:])
    output = output[0] if isinstance(output, tuple) else output
    results = {"output": output.detach().flatten(0, -2)}
    weights = [tensor for tensor in block.parameters() if tensor.requires_grad]
    if output.requires_grad:
        upstream = torch.arange(output.shape[-1], device=output.device).sin().to(output.dtype) / 64
        inputs = [*weights, hidden] if hidden.requires_grad else weights
        with torch.autocast(output.device.type, enabled=False):
            grads = torch.autograd.grad((output * upstream).sum(), inputs, materialize_grads=True)
        if hidden.requires_grad:
            results["input gradient"] = grads[-1].flatten(0, -2)
        if weights:
            results["weight gradient"] = torch.cat([grad.flatten() for grad in grads[: len(weights)]])[None]
    return {name: rows.float() for name, rows in results.items()}
