"""Measure the devices and the network that a run has got, and say what they do."""

import logging

import torch

from qlora_dist.config.strategies import StrategyTraits
from qlora_dist.ops.matmul import matmul
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.runtime.start.speeds import Speeds, measure_fabric, measure_matrix_rate

logger = logging.getLogger(__name__)


def measure_speeds(ranks: Ranks, dtype: torch.dtype, strategy: StrategyTraits) -> Speeds:
    """The network only if weights will cross it."""
    matrix = measure_matrix_rate(ranks, matmul, dtype)
    speeds = Speeds(
        matrix, *(measure_fabric(ranks) if strategy.shards_weights and ranks.world_size > 1 else ())
    )
    words = f"Each rank multiplies large matrices at {matrix / 1e9:,.0f} GFLOP/s"
    words += f", and all gather at {speeds.gather / 1e9:,.1f} GB/s" if speeds.gather else ""
    words += f"; within a node, at {speeds.gather_in_node / 1e9:,.1f} GB/s" if speeds.gather_in_node else ""
    logger.info(f"{words}.")
    return speeds
