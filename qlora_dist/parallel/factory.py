"""From a layout to its strategy. Each engine is imported only if it is used."""

from qlora_dist.parallel.strategy import Layout, Strategy
from qlora_dist.runtime.ranks import Ranks


def make_strategy(layout: Layout, ranks: Ranks) -> Strategy:
    strategy = _choose(layout, ranks)
    ranks.lift_timeouts()
    return strategy


def _choose(layout: Layout, ranks: Ranks) -> Strategy:
    match layout.traits.engine:
        case "deepspeed":
            from qlora_dist.parallel.zero import Zero, Zero3

            return (Zero3 if layout.traits.shards_weights else Zero)(layout, ranks)
        case "fsdp2":
            from qlora_dist.parallel.fsdp import FullyShard

            return FullyShard(layout, ranks)
        case "fsdp1":
            from qlora_dist.parallel.fsdp1 import FlatShard

            return FlatShard(layout, ranks)
    from qlora_dist.parallel.ddp import Replicate

    return Replicate(layout, ranks)
