"""Run the product on real ranks, forked from a server that has imported the libraries once."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

# Keeps the fork server from starting CUDA when a library asks whether there is a GPU.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# The server starts in the first test that needs it, which may have left the working folder.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_argv(**flags):
    return [
        part
        for name, value in flags.items()
        if value is not None
        for part in (f"--{name}", str(value) if isinstance(value, str | Path) else json.dumps(value))
    ]


def _rank_main(argv, environ, streams, before):
    import torch

    from qlora_dist.cli import main

    os.environ.clear()
    os.environ.update(environ)
    torch.set_num_threads(1)
    for number, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    # Under PYTHONUNBUFFERED, print writes each argument by itself, and the ranks' lines would mix.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)
    if before is not None:
        before()
    sys.argv = ["qlora-dist", *argv]
    main()


@dataclass
class Outcome:
    codes: list
    stdout: str
    console: str
    folder: Path | None

    def succeeded(self):
        assert set(self.codes) == {0}, f"exit codes {self.codes}\n{self.console}"
        return self

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [line[name] for line in self.metrics if name in line]

    @property
    def weights(self):
        return {
            name: tensor
            for path in self.folder.glob("*.safetensors")
            for name, tensor in load_file(path).items()
        }


class Job:
    """`before` runs in each rank first: a module-level function, or a partial of one.

    `nodes` gives each rank a node of its own, as a list of extra arguments for each.
    """

    def __init__(self, argv, ranks=1, *, env=None, before=None, folder=None, nodes=None):
        self._folder = folder and Path(folder)
        self._scratch = tempfile.TemporaryDirectory()
        self._streams = [Path(self._scratch.name, name) for name in ("stdout", "stderr")]
        for path in self._streams:
            path.touch()
        port = free_port()
        self.processes = []
        for rank in range(ranks):
            launcher = {
                "RANK": rank,
                "WORLD_SIZE": ranks,
                "LOCAL_RANK": 0 if nodes else rank,
                "LOCAL_WORLD_SIZE": 1 if nodes else ranks,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            environ = {**os.environ, **(launcher if ranks > 1 else {}), **(env or {})}
            own_argv = [*map(str, argv), *map(str, nodes[rank] if nodes else [])]
            arguments = (
                own_argv,
                {name: str(value) for name, value in environ.items()},
                self._streams,
                before,
            )
            self.processes.append(CONTEXT.Process(target=_rank_main, args=arguments))
            self.processes[-1].start()

    @property
    def console(self):
        """So far."""
        return self._streams[1].read_text()

    def kill(self):
        for process in self.processes:
            process.kill()

    def wait(self, timeout=240):
        end = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, end - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        outcome = Outcome(codes, *(path.read_text() for path in self._streams), self._folder)
        self._scratch.cleanup()
        assert None not in codes, f"still running after {timeout} s\n{outcome.console}"
        return outcome


def start_training(output_dir, ranks=1, *, env=None, before=None, nodes=None, **flags):
    argv = ["sft", *as_argv(output_dir=output_dir, **flags)]
    return Job(argv, ranks, env=env, before=before, folder=output_dir, nodes=nodes)


def train(output_dir, ranks=1, **options):
    return start_training(output_dir, ranks, **options).wait()


def command(name, ranks=1, *, env=None, before=None, **flags):
    return Job([name, *as_argv(**flags)], ranks, env=env, before=before).wait()
