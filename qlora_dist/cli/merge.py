"""`qlora-dist merge`"""

from qlora_dist.config.commands.merge import MergeSettings
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.settings import build_part
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports
from qlora_dist.runtime.stop import unwinding_on_sigterm

DESCRIPTION = "Write a stand-alone model from an adapter, on a CPU and a block at a time, and check it."


def main(argv: list[str]) -> int:
    settings = build_part(MergeSettings, Flags("merge", DESCRIPTION, [MergeSettings]).from_argv(argv))
    if launch.world_size() > 1:
        raise InputError("merge runs in one process.", "Start it without a launcher.")
    with quiet_imports():
        from qlora_dist.export.merge import run_merge

    with unwinding_on_sigterm():
        run_merge(settings)
    return ExitCode.FINISHED
