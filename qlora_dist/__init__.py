"""QLoRA fine-tuning that gives the same run on one CPU or many GPU nodes."""

from qlora_dist.api import finetune
from qlora_dist.errors import InputError
from qlora_dist.reporting.result import RankResult, RunResult

__all__ = ["InputError", "RankResult", "RunResult", "finetune"]
