"""What a teacher adds to a rank's memory."""

from dataclasses import dataclass

from qlora_dist.memory.sizes import ModelSizes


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
