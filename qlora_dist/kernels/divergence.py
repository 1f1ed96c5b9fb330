"""The exact divergence between a student's and a teacher's next-token distributions, fused with both LM heads.

Each model's logits exist for one chunk of tokens at a time. `Divergence.of` is the reference implementation.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qlora_dist.kernels.head import (
    LMHeadOptions,
    LMHeadWeights,
    VocabShards,
    chunked_head_losses,
    exp_in_place,
    head_logits,
    with_whole_weight,
)


@dataclass(frozen=True)
class Divergence:
    """KL(teacher || student) if `beta` is 0, KL(student || teacher) if it is 1, and between the generalised JSD."""

    beta: float

    def of(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Each token's divergence, from float32 logits [tokens, vocabulary], for autograd to differentiate.

        Where the vocabularies are padded to other sizes, both distributions are over the smaller.
        """
        size = min(student.shape[1], teacher.shape[1])
        own, theirs = student[:, :size].log_softmax(dim=1), teacher[:, :size].log_softmax(dim=1)
        if self.beta == 0:
            return _kl(theirs, own)
        if self.beta == 1:
            return _kl(own, theirs)
        mixture = self._log_mixture(own, theirs)
        return self.beta * _kl(theirs, mixture) + (1 - self.beta) * _kl(own, mixture)

    def in_place(self, student: Tensor, teacher: Tensor) -> Tensor:
        """As `of`, and overwrites the student's logits with the gradient."""
        size = min(student.shape[1], teacher.shape[1])
        student[:, size:] = 0
        gradient = student[:, :size]
        own, theirs = gradient.log_softmax(dim=1), teacher[:, :size].log_softmax(dim=1)
        if self.beta == 0:
            torch.sub(theirs, own, out=gradient)
            losses = gradient.mul_(exp_in_place(theirs)).sum(dim=1)
            torch.sub(exp_in_place(own), theirs, out=gradient)
            return losses
        other = theirs if self.beta == 1 else self._log_mixture(own, theirs)
        torch.sub(own, other, out=gradient)
        own_kl = gradient.mul_(exp_in_place(own)).sum(dim=1, keepdim=True)
        gradient.addcmul_(own, own_kl, value=-1)
        if self.beta == 1:
            return own_kl[:, 0]
        # What the student adds to the mixture has no gradient: that of the two terms cancels.
        gradient.mul_(1 - self.beta)
        their_kl = -other.sub_(theirs).mul_(exp_in_place(theirs)).sum(dim=1)
        return self.beta * their_kl + (1 - self.beta) * own_kl[:, 0]

    def _log_mixture(self, own: Tensor, theirs: Tensor) -> Tensor:
        return torch.logaddexp(own + math.log1p(-self.beta), theirs + math.log(self.beta))


def _kl(log_probs: Tensor, other: Tensor) -> Tensor:
    return (log_probs.exp() * (log_probs - other)).sum(dim=1)


@dataclass(frozen=True)
class TeacherLogits:
    """A teacher's logits at a micro-batch's supervised tokens, computed for a slice of them when it is asked for."""

    states: Tensor
    """[tokens, width]: the input of its LM head. With no `head`, the logits themselves."""
    head: tuple[LMHeadWeights, LMHeadOptions] | None
    end_tokens: tuple[int, int] | None = None
    """The student's and the teacher's token that ends an answer, if they differ. The first gets the larger logit."""
    gathered_from: VocabShards | None = None
    """The shards of which the weight of `head` is the whole."""

    def __getitem__(self, tokens: slice) -> Tensor:
        states = self.states[tokens]
        logits = head_logits(states, *self.head) if self.head else states.clone()
        if self.end_tokens:
            students, teachers = (logits[:, token] for token in self.end_tokens)
            larger, smaller = torch.maximum(students, teachers), torch.minimum(students, teachers)
            students.copy_(larger)
            teachers.copy_(smaller)
        return logits


@dataclass(frozen=True)
class SoftTargets:
    """The `HeadFunction` that gives each token's divergence from a teacher, negated like a log-probability."""

    teacher: TeacherLogits
    divergence: Divergence

    def for_tokens(self, places: Tensor) -> "SoftTargets":
        states = self.teacher.states.index_select(0, places)
        return SoftTargets(dataclasses.replace(self.teacher, states=states), self.divergence)

    def from_hidden(self, hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
        options = dataclasses.replace(options, softmax=None, loss=self.divergence.in_place)
        if head.shards is not None and head.shards is self.teacher.gathered_from and self.teacher.head:
            # They share a base, so the teacher has gathered it already.
            head = head._replace(weight=self.teacher.head[0].weight, shards=None)
        return -chunked_head_losses(hidden, self.teacher, with_whole_weight(head), options)

    def from_logits(self, logits: Tensor) -> Tensor:
        return -self.divergence.of(logits, self.teacher[:])
