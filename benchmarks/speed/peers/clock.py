"""The one clock and memory gauge of every peer: from the start of its training loop to the end."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from transformers import TrainerCallback

from benchmarks.speed.job import Job


class _LoopClock(TrainerCallback):
    def __init__(self, device: str) -> None:
        self._device = device

    def _now(self) -> tuple[float, float]:
        if self._device == "cuda":
            torch.cuda.synchronize()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return time.monotonic(), time.process_time()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = self._now()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds, self.cpu_seconds = (
            end - start for start, end in zip(self._start, self._now(), strict=True)
        )


def train_and_record(trainer: Any, job: Job) -> None:
    """Each rank writes rank-N.json into the job's folder."""
    _confirm_four_bit(trainer.model, job)
    clock = _LoopClock(job.device)
    # Last in, so that the others' set-up is off the clock.
    trainer.add_callback(clock)
    trainer.train()
    figures = {
        "seconds": clock.seconds,
        "cpu_seconds": clock.cpu_seconds,
        "peak_bytes": _peak_bytes(job.device),
        "tokens": sum(len(row["input_ids"]) for row in trainer.train_dataset),
        "losses": [float(line["loss"]) for line in trainer.state.log_history if "loss" in line],
        "trainable": sum(tensor.numel() for tensor in trainer.model.parameters() if tensor.requires_grad),
    }
    Path(job.folder, f"rank-{trainer.args.process_index}.json").write_text(json.dumps(figures))


def _confirm_four_bit(model: torch.nn.Module, job: Job) -> None:
    """A peer may fall back to other weights or types with only a printed line."""
    found = {
        (layer.weight.quant_state.quant_type, layer.weight.quant_state.nested, layer.compute_dtype)
        for layer in model.modules()
        if isinstance(layer, Linear4bit)
    }
    if found != {("nf4", True, getattr(torch, job.dtype))}:
        raise RuntimeError(
            f"Asked for double-quantised NF4 in {job.dtype}, and got {found or 'no 4-bit layer'}."
        )


def _peak_bytes(device: str) -> int:
    """The same gauges as qlora-dist's result.json."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
