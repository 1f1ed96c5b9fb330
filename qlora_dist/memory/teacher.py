"""What a plan must know of a teacher."""

import dataclasses
from dataclasses import dataclass

from qlora_dist.memory.sizes import ModelSizes, UpdateTokens, count_forward_flops


@dataclass(frozen=True)
class TeacherSizes:
    """A teacher, as far as a plan depends on it."""

    model: ModelSizes
    shares_base: bool
    """Whether it is the student's base, with any adapter of its own."""
    extra_tokens: int = 0
    """The most by which its template makes an example longer than the student's."""
    takes_batches: bool = True
    """False if examples would change each other's logits, so that each must be a micro-batch."""
    has_mixture: bool = False
    """Whether the divergence is the JSD, which mixes both distributions."""

    def in_own_template(self, work: UpdateTokens) -> UpdateTokens:
        """The student's `work`, as the teacher gets it."""
        length = work.length + self.extra_tokens
        return dataclasses.replace(work, tokens=work.tokens * length / work.length, length=length)

    def count_flops(self, work: UpdateTokens) -> float:
        """Of its pass over what is `work` to the student."""
        return count_forward_flops(self.model, self.in_own_template(work))
