"""QLoRA fine-tuning that gives the same run on one CPU or many GPU nodes."""

from qlora_dist.api import evaluate, finetune, generate, merge
from qlora_dist.errors import InputError
from qlora_dist.result import RankResult, RunResult

__all__ = ["InputError", "RankResult", "RunResult", "evaluate", "finetune", "generate", "merge"]
