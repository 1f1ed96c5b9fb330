"""How long the updates may take: their arithmetic, over the rate at which the hardware multiplies matrices."""

from dataclasses import dataclass

from qlora_dist.planning.memory.estimate import Choices
from qlora_dist.planning.memory.sizes import ModelSizes

# Dense 16-bit TFLOP/s in the makers' data sheets, of common cards with up to this many GiB.
_CARD_RATES = (
    (17, (65, 125), "a T4 to a V100"),
    (33, (70, 210), "an RTX 3090 to an RTX 5090"),
    (49, (150, 362), "an A40 to an L40S"),
    (float("inf"), (312, 989), "an A100 to an H100"),
)
# The share of that rate which a whole run reaches. A CPU's is measured, and a card's is assumed.
_CPU_SHARES = (0.3, 0.75)
_CARD_SHARES = (0.2, 0.5)


@dataclass(frozen=True)
class Rate:
    """Operations a second that one rank gets done."""

    lowest: float
    highest: float
    assumption: str

    @classmethod
    def of_card(cls, memory: int, tflops: float | None) -> "Rate":
        (slow, fast), cards = next(
            (rates, cards) for most, rates, cards in _CARD_RATES if memory <= most * 2**30
        )
        source = (
            f"{tflops:g} TFLOP/s"
            if tflops
            else f"{slow} to {fast} TFLOP/s ({cards}; --gpu_tflops narrows it)"
        )
        low, high = _CARD_SHARES
        return cls(
            1e12 * low * (tflops or slow),
            1e12 * high * (tflops or fast),
            f"each card does {source} and the run reaches {low:.0%} to {high:.0%} of that,"
            " which no real GPU has confirmed",
        )

    @classmethod
    def of_cpu(cls, measured: float) -> "Rate":
        low, high = _CPU_SHARES
        return cls(
            low * measured,
            high * measured,
            f"each rank multiplies at the {measured / 1e9:,.0f} GFLOP/s just measured here, and the run reaches"
            f" {low:.0%} to {high:.0%} of that",
        )


@dataclass(frozen=True)
class Work:
    """Of an average update."""

    tokens: float
    """A prefix that its examples share counts once."""
    supervised: float
    length: float
    """Of an example."""
    updates: int | None = None
    assumption: str | None = None
    more_passes: float = 0.0
    """Forward passes with no backward one: the reference's, and that for KTO's baseline."""
    picture_tokens: float = 0.0
    """Those that the tower computes."""


@dataclass(frozen=True)
class Duration:
    """The least and the most seconds."""

    update: tuple[float, float]
    whole: tuple[float, float] | None
    updates: int | None
    assumptions: list[str]


def count_operations(sizes: ModelSizes, work: Work, recomputed_blocks: int = 0) -> float:
    """Of the update's matrix products."""
    blocks = len(sizes.blocks)
    # A forward pass, and one for the input's gradient. A trained weight's gradient takes a third.
    passes = (3 if sizes.trains_every_weight else 2) + work.more_passes
    recomputed = recomputed_blocks / blocks
    forward = 2 * sizes.active_block_weights * work.tokens
    attention = 2 * blocks * sizes.width * work.length * work.tokens
    head = 2 * sizes.vocabulary * sizes.width * work.supervised
    # An adapted tower is recomputed, so it takes three passes.
    tower = sizes.tower.operations_per_token * work.picture_tokens * (3 if sizes.tower.is_adapted else 1)
    return (
        tower
        + (passes + recomputed) * forward
        + (3 + work.more_passes + recomputed) * attention
        + passes * head
    )


def estimate_duration(sizes: ModelSizes, choices: Choices, work: Work, rate: Rate, ranks: int) -> Duration:
    operations = count_operations(sizes, work, choices.recomputed_blocks)
    update = (operations / ranks / rate.highest, operations / ranks / rate.lowest)
    whole = (update[0] * work.updates, update[1] * work.updates) if work.updates else None
    assumptions = [rate.assumption, *filter(None, [work.assumption])]
    assumptions += ["the ranks never wait for the network"] if ranks > 1 else []
    assumptions.append("loading, evaluating, saving and any offloading come on top")
    return Duration(update, whole, work.updates, assumptions)
