"""What a rank does on its GPU, seen through torch's own hooks, so that it works on a real GPU too."""

import json
import logging
import os
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_SYNC = "called a synchronizing CUDA operation"
_TORCH = f"{Path(torch.__file__).parent}/"
_NOT_A_CALLER = (f"{Path(__file__).parent}/emulator/", logging.__file__, warnings.__file__)
_libraries = []


def wrap_attention_kernel(wrapper):
    wrap_kernel("aten::_flash_attention_forward", wrapper)


def wrap_kernel(operation, wrapper):
    """Have `wrapper(kernel, *args, **options)` run in place of the GPU's kernel for an operation."""
    kernel = torch.library.get_kernel(operation, "CUDA")
    namespace, name = operation.split("::")

    def replacement(keys, *args, **options):
        return wrapper(lambda *given, **named: kernel.call_boxed(keys, *given, **named), *args, **options)

    _libraries.append(torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        _libraries[-1].impl(name, replacement, "CUDA", with_keyset=True, allow_override=True)


class Watch:
    """In a rank: writes a line for each event, with the number of updates that the run has logged."""

    def __init__(self, events_folder, output_dir):
        self._file = Path(events_folder, os.environ.get("RANK", "0"))
        self._metrics = output_dir and Path(output_dir, "metrics.jsonl")

    def start(self):
        self._file.touch()
        register_optimizer_step_post_hook(self._note_step)
        wrap_attention_kernel(self._note_attention)
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("warn")
        warnings.filterwarnings("always", _SYNC)
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").addFilter(self._note_sync)

    def _note(self, kind, **facts):
        logged = self._metrics.read_text() if self._metrics and self._metrics.exists() else ""
        with self._file.open("a") as file:
            print(json.dumps({"kind": kind, "update": logged.count('"grad_norm"') + 1, **facts}), file=file)

    def _note_sync(self, record):
        """A logging filter: any other warning passes."""
        if _SYNC not in record.getMessage():
            return True
        frames = reversed(traceback.extract_stack(sys._getframe(1)))
        callers = [frame for frame in frames if not frame.filename.startswith(_NOT_A_CALLER)]
        # In autograd's thread there may be no caller outside torch.
        caller = next((frame for frame in callers if not frame.filename.startswith(_TORCH)), callers[0])
        self._note("sync", place=f"{caller.filename}:{caller.lineno}")
        return False

    def _note_attention(self, kernel, query, key, value, query_starts, *args, **options):
        if query_starts is not None:
            self._note("varlen")
        return kernel(query, key, value, query_starts, *args, **options)

    def _note_step(self, optimizer, _args, _options):
        moments = [state["exp_avg"] for state in optimizer.state.values() if "exp_avg" in state]
        moments = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in moments]
        self._note(
            "step",
            gpu=torch.cuda.current_device(),
            backend=dist.is_initialized() and dist.get_backend(),
            state_devices=sorted({str(tensor.device) for tensor in moments}),
            state_elements=sum(tensor.numel() for tensor in moments),
        )


class Events:
    """In the test: what the ranks' watches wrote."""

    def __init__(self, folder):
        self._ranks = [
            [json.loads(line) for line in path.read_text().splitlines()] for path in sorted(folder.iterdir())
        ]

    def _of(self, kind, update):
        # Only the first rank, which writes the log, is sure which update it is in.
        return [event for event in self._ranks[0] if (event["kind"], event["update"]) == (kind, update)]

    def syncs(self, update):
        """How often the host waited for the GPU in an update, by the line that asked."""
        return Counter(event["place"] for event in self._of("sync", update))

    @property
    def used_gpu(self):
        """Whether every rank read something back from a GPU."""
        return all(any(event["kind"] == "sync" for event in events) for events in self._ranks)

    @property
    def has_stepped(self):
        return any(event["kind"] == "step" for events in self._ranks for event in events)

    def varlen_calls(self, update):
        return len(self._of("varlen", update))

    @property
    def last_steps(self):
        """For each rank, the facts at its optimizer's last step."""
        return [[event for event in events if event["kind"] == "step"][-1] for events in self._ranks]
