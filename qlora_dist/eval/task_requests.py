"""What tasks ask of a model, as tokens, and what it answers. All ranks get these, and need no harness for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qlora_dist.data.render.choices import ChoicePrompt


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A prompt to complete. A temperature of 0 is greedy."""

    prompt: list[int]
    until: Sequence[str]
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float


@dataclass
class TaskRequests:
    """All that some tasks ask of a model."""

    scored: list[ChoicePrompt] = field(default_factory=list)
    """Contexts, each with its continuations."""
    generated: list[GenerationRequest] = field(default_factory=list)

    @property
    def highest_token(self) -> int:
        scored = (ids for it in self.scored for ids in (it.ids, *it.choices))
        return max(map(max, (*scored, *(it.prompt for it in self.generated))), default=0)


@dataclass
class TaskAnswers:
    """One model's answers, in the order of the requests."""

    scored: list[list[tuple[float, bool]]]
    """Each continuation's log-likelihood, and whether greedy decoding would give it."""
    generated: list[list[int]]
    cut_off: int
    """How many of those reached their most tokens."""
