"""Runs the product's commands on GPUs: the machine's own if it has any, else emulated ones."""

import contextlib
import functools
import os
import traceback
from dataclasses import dataclass

import torch

from tests.gpu import emulator
from tests.gpu.emulator.servers import forking_with_emulator
from tests.gpu.watch import Events, Watch
from tests.ranks import CONTEXT, Job, Outcome, as_argv

ARE_REAL = torch.cuda.is_available()


@dataclass
class GPUOutcome(Outcome):
    events: Events
    gpu_count: int
    capability: tuple[int, int]


def _prepare_rank(gpu, count, events_folder, output_dir, fault):
    if gpu is not None:
        emulator.plug_in(gpu, count)
    Watch(events_folder, output_dir).start()
    if fault is not None:
        fault()


def _call(function, gpu, count, report):
    try:
        if gpu is not None:
            emulator.plug_in(gpu, count)
        function()
    except BaseException:
        report.write_text(traceback.format_exc())


def _real_gpus(most):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else [str(n) for n in range(torch.cuda.device_count())])[:most]


class GPUs:
    def __init__(self, tmp_path_factory, *, interpreting=False):
        """With `interpreting`, emulated GPUs have Triton."""
        self._forking = (
            contextlib.nullcontext
            if ARE_REAL
            else functools.partial(forking_with_emulator, interpreting=interpreting)
        )
        self._new_folder = tmp_path_factory.mktemp

    def run(self, command, ranks=1, *, gpu=emulator.H100, count=None, fault=None, **flags):
        """Run a command with a GPU for each rank, or `count` GPUs. Ranks share real GPUs if too few.

        `gpu` is the kind to emulate. `fault` is a module-level function that runs in each rank first.
        """
        count = count or ranks
        env = {}
        if ARE_REAL:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(_real_gpus(count))
            count = len(_real_gpus(count))
        events = self._new_folder("events")
        folder = flags.get("output_dir")
        before = functools.partial(_prepare_rank, None if ARE_REAL else gpu, count, events, folder, fault)
        with self._forking():
            job = Job([command, *as_argv(**flags)], ranks, env=env, before=before, folder=folder)
        capability = torch.cuda.get_device_capability() if ARE_REAL else gpu.capability
        return GPUOutcome(**vars(job.wait()), events=Events(events), gpu_count=count, capability=capability)

    def call(self, function, *, gpu=emulator.H100, count=1):
        """Run a module-level function in a process with GPUs. Return how it failed, or None."""
        report = self._new_folder("call") / "failure"
        process = CONTEXT.Process(target=_call, args=(function, None if ARE_REAL else gpu, count, report))
        with self._forking():
            process.start()
        process.join(240)
        code = process.exitcode
        process.kill()
        if report.exists():
            return report.read_text()
        return None if code == 0 else f"the process ended with {code}"

    def train(self, ranks=1, command="sft", **options):
        return self.run(command, ranks, output_dir=self._new_folder("run"), **options)

    def train_on_cpu(self, command="sft", **flags):
        return self.run_on_cpu(command, output_dir=self._new_folder("cpu"), **flags)

    def run_on_cpu(self, command, **flags):
        """With nothing emulated, whichever the GPUs are."""
        argv = [command, *as_argv(**flags)]
        return Job(argv, env={"CUDA_VISIBLE_DEVICES": ""}, folder=flags.get("output_dir")).wait().succeeded()
