"""`qlora-dist export`"""

from itertools import pairwise

from qlora_dist.config.commands.export import ExportSettings
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.settings import build_part
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.export.gguf.tools import find_llama_cpp
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports
from qlora_dist.runtime.stop import unwinding_on_sigterm

DESCRIPTION = (
    "Write a GGUF file and an Ollama Modelfile, and check the file in llama.cpp against the trained model."
)


def main(argv: list[str]) -> int:
    # llama.cpp spells its types in capitals.
    argv = [word.lower() if before == "--gguf_type" else word for before, word in pairwise(["", *argv])]
    settings = build_part(ExportSettings, Flags("export", DESCRIPTION, [ExportSettings]).from_argv(argv))
    if launch.world_size() > 1:
        raise InputError("export runs in one process.", "Start it without a launcher.")
    tools = find_llama_cpp(settings.llama_cpp)
    with quiet_imports():
        from qlora_dist.export.gguf.job import run_export

    with unwinding_on_sigterm():
        run_export(settings, tools)
    return ExitCode.FINISHED
