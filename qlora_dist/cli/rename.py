"""`qlora-dist rename`"""

from qlora_dist.config.commands.merge import RenameSettings
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.settings import build_part
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports

DESCRIPTION = "Copy an adapter, with its tensors named as its base's own class names them."


def main(argv: list[str]) -> int:
    settings = build_part(RenameSettings, Flags("rename", DESCRIPTION, [RenameSettings]).from_argv(argv))
    if launch.world_size() > 1:
        raise InputError("rename runs in one process.", "Start it without a launcher.")
    with quiet_imports():
        from qlora_dist.export.rename import run_rename

    run_rename(settings)
    return ExitCode.FINISHED
