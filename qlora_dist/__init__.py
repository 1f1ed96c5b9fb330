"""QLoRA fine-tuning that gives the same run on one CPU or many GPU nodes."""

from typing import TYPE_CHECKING

from qlora_dist.api import evaluate, finetune, generate, merge
from qlora_dist.errors import InputError
from qlora_dist.result import RankResult, RunResult
from qlora_dist.runtime.logs import quiet_imports

if TYPE_CHECKING:
    from qlora_dist.engine.api import Engine

__all__ = ["Engine", "InputError", "RankResult", "RunResult", "evaluate", "finetune", "generate", "merge"]


def __getattr__(name: str) -> object:
    """Imports the engine, and with it torch, only once it is asked for."""
    if name != "Engine":
        raise AttributeError(f"module 'qlora_dist' has no attribute {name!r}")
    with quiet_imports():
        from qlora_dist.engine.api import Engine

    return Engine
