"""The objective of a user's own loop: their loss function, or their tokens' weights, over examples in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.errors import InputError
from qlora_dist.kernels.attention import to_device
from qlora_dist.losses.base import ExampleGroup, Objective

UserExample = Mapping[str, Any]
"""`input_ids` and `weights`, one for each token, and whatever else the caller's loss needs."""
UserItem = UserExample | Sequence[UserExample]
"""One example, or several that the loss must see together, such as a pair."""
LossFunction = Callable[[Any, Any], Tensor]
"""From an item's log-probabilities and the item itself to its loss."""

NON_FINITE_FIX = "Check the loss function and the weights. If the model diverged, lower the learning rate."


@dataclass(frozen=True)
class WeightedGroup(ExampleGroup):
    """The examples of one item of a call, with their tokens' weights."""

    position: int
    """Of the item in the call."""
    weights: tuple[np.ndarray, ...]
    item: UserItem

    def per_token(self, log_probs: Tensor) -> Tensor | list[Tensor]:
        """Spreads the supervised tokens' log-probabilities over all tokens, in the shape that the item has."""
        masks = [torch.from_numpy(weights != 0) for weights in self.weights]
        parts = log_probs.split([int(mask.sum()) for mask in masks])
        spread = [
            part.new_zeros(len(mask)).masked_scatter(mask, part)
            for part, mask in zip(parts, masks, strict=True)
        ]
        return spread[0] if isinstance(self.item, Mapping) else spread


class CustomLossObjective(Objective):
    """The sum of the caller's loss over the items or, with none, of -weights * log_probs. Nothing is averaged.

    A fault in the caller's function is kept and not raised, so that this rank stays in step with the others.
    """

    def __init__(self, groups: Sequence[WeightedGroup], loss_fn: LossFunction | None) -> None:
        self._loss_fn = loss_fn
        weights = np.concatenate([[0], *(weights for group in groups for weights in group.weights)])
        self.has_uniform_token_weights = not loss_fn and len(np.unique(weights)) <= 2
        self.log_probs: dict[int, Tensor] = {}
        """Of the items that this rank has run, by position."""
        self.faults: dict[int, InputError] = {}

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        raise TypeError("A caller's examples come from no data set.")

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return {"loss": 1}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        own = cast(Sequence[WeightedGroup], groups)
        # On the host, so that a loss function works with its own tensors wherever the model runs.
        seen = log_probs.cpu() if self._loss_fn else log_probs
        parts = seen.split([group.supervised for group in own])
        self.log_probs |= {group.position: part.detach() for group, part in zip(own, parts, strict=True)}
        if not self._loss_fn:
            weights = np.concatenate([weights[weights != 0] for group in own for weights in group.weights])
            return {"loss": -(to_device(weights, log_probs.device) * log_probs).sum()}
        losses = [self._loss_of(group, part) for group, part in zip(own, parts, strict=True)]
        return {"loss": torch.stack(losses).sum().to(log_probs.device)}

    def _loss_of(self, group: WeightedGroup, log_probs: Tensor) -> Tensor:
        """Runs the function and its backward pass apart from the model's, where a fault would leave peers waiting."""
        name = f"examples[{group.position}]"
        given = log_probs.detach().requires_grad_()
        try:
            assert self._loss_fn
            loss = _check_loss(self._loss_fn(group.per_token(given), group.item), name)
            if any(leaf is not given for leaf in _graph_leaves(loss)):
                raise InputError(
                    f"The loss of {name} depends on a tensor of yours that requires a gradient.",
                    "Detach it: each rank would give it only a part. Train it apart, from the returned log_probs.",
                )
            loss.backward()
            gradient = torch.zeros_like(given) if given.grad is None else given.grad
            if not gradient.isfinite().all():
                raise InputError(f"The gradient of the loss of {name} isn't finite.", NON_FINITE_FIX)
        except Exception as error:
            self.faults[group.position] = _as_input_error(error, name)
            return log_probs[:0].sum()
        # Its value is the loss, and its gradient the loss's.
        return loss.detach() + (gradient * (log_probs - given.detach())).sum()


def _graph_leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from `loss` would give a gradient."""
    if loss.grad_fn is None:
        yield loss
    waiting, seen = [loss.grad_fn], {None}
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _check_loss(loss: object, name: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise InputError(
            f"loss_fn gave {what} for {name}.", "Return a tensor of one value, such as a sum over the tokens."
        )
    if not loss.isfinite():
        raise InputError(f"The loss of {name} is {loss.item()}.", NON_FINITE_FIX)
    if not loss.requires_grad:
        raise InputError(
            f"The loss of {name} has no gradient.",
            "Compute it from the log_probs that loss_fn is given, with no detach() or item(). For none, return"
            " 0 * log_probs.sum().",
        )
    return loss.reshape(()).float().cpu()


def _as_input_error(error: Exception, name: str) -> InputError:
    if isinstance(error, InputError):
        return error
    fault = InputError(f"loss_fn failed on {name}: {type(error).__name__}: {error}", "Correct the function.")
    fault.__cause__ = error
    return fault
