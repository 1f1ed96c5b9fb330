"""Which of the network's options a run takes, and what it tells the user would be faster still."""

import dataclasses
import logging
import math
from dataclasses import dataclass

from qlora_dist.config.settings import Settings
from qlora_dist.planning.choose import Lengths, MemoryPlan, workload
from qlora_dist.planning.memory.estimate import Setup
from qlora_dist.planning.network import NetworkPlanner, Option, Share, fastest

logger = logging.getLogger(__name__)

_MUCH_FASTER = 1.5
_LARGER_BATCHES = (2, 4, 8, 16)


@dataclass(frozen=True)
class Pacer:
    planner: NetworkPlanner
    settings: Settings
    lengths: Lengths
    asked: Setup
    on_node: int

    def settle(self, earlier: tuple[str, int] | None) -> tuple[Setup, MemoryPlan]:
        options = self._options(self.settings, may_group=self.settings.parallel.strategy == "auto")
        same = (it for it in options if (it.setup.strategy, it.plan.choices.micro_batch_tokens) == earlier)
        chosen = next(same, fastest(options))
        if chosen.setup != self.asked:
            logger.info(
                f"The network between the nodes is slow, so each node holds a copy: {chosen.setup.strategy}."
            )
        elif chosen is not options[0]:
            logger.info(
                "Gathering the weights would take longer than computing, so the micro-batches are longer."
            )
        if chosen.plan.fits:
            self._advise(chosen)
        return chosen.setup, self.planner.with_prefetching(chosen).plan

    def _options(self, settings: Settings, *, may_group: bool) -> list[Option]:
        share = self._share(settings)
        options = self.planner.options(self.asked, share)
        if may_group and self.asked.strategy == "fsdp" and self.planner.speeds.gather_in_node:
            grouped = dataclasses.replace(self.asked, strategy="hsdp", ranks_per_copy=self.on_node)
            options += [it for it in self.planner.options(grouped, share) if it.plan.fits]
        return options

    def _share(self, settings: Settings) -> Share:
        world_size, lengths = self.asked.world_size, self.lengths
        rows = math.ceil(settings.batch.update_size(world_size) / world_size)
        length = lengths.mean or lengths.row
        shared = lengths.prefix if self.planner.sizes.shares_prefixes else 0
        return Share(
            tokens=max(length, shared + rows * (length - shared)),
            length=min(length, lengths.longest),
            least_micro_batches=math.ceil(rows / (settings.batch.per_device_batch_size or rows)),
            work=workload(self.planner.sizes, settings, lengths, world_size),
        )

    def _advise(self, chosen: Option) -> None:
        if chosen.computing * _MUCH_FASTER > 1:
            return
        cause = "for the network" if chosen.gathering == 1 else "for its host to launch kernels"
        waiting = f"Each device will mostly wait {cause}."
        best = fastest(self._options(self.settings, may_group=True))
        if best.setup != chosen.setup and (gain := chosen.seconds / best.seconds) >= _MUCH_FASTER:
            logger.warning(f"{waiting} --strategy hsdp is the same run, and may be {gain:.1f} times as fast.")
            return
        size = self.settings.batch.update_size(self.asked.world_size)
        for factor in (1, *_LARGER_BATCHES):
            larger = self.settings.replace(
                global_batch_size=factor * size, per_device_batch_size=None, gradient_accumulation_steps=None
            )
            faster = fastest(self._options(larger, may_group=self.settings.parallel.strategy == "auto"))
            if (gain := factor * chosen.seconds / faster.seconds) >= _MUCH_FASTER:
                limit = " and no --per_device_batch_size" * bool(self.settings.batch.per_device_batch_size)
                effect = "the same run" if factor == 1 else "another run, with fewer and larger updates"
                logger.info(
                    f"{waiting} With --global_batch_size {factor * size}{limit}, an epoch may be {gain:.1f} times"
                    f" as fast. That is {effect}."
                )
                return
