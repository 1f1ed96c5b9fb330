"""Run the scripts in launch/, with the real product or with a stand-in for its ranks."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from tests.ranks import Outcome

ROOT = Path(__file__).resolve().parents[2]
LAUNCH = ROOT / "launch"
AWKWARD = [
    "--system_prompt",
    'it\'s "$(touch x)" `a`  *;\n\\n',
    "--prompt_template=in $$x$$, $local_rank or ${local_rank}: {q}",
    "--run_name",
    "",
    "--response_template=### a b",
]
REQUIRED = ["--base_model", "model", "--dataset", "data"]


def environment(**extra):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))
    }
    own = {"PYTHON": sys.executable, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}
    return {**inherited, **{name: str(value) for name, value in {**own, **extra}.items()}}


def wait_until(condition, explain, pause=0.02, timeout=400):
    end = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < end, explain()
        time.sleep(pause)


def logged_steps(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_text().count('"grad_norm"') if metrics.exists() else 0


class Script:
    def __init__(self, *command, **env):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            # A shell can't trap a SIGINT that was ignored when it started, as it is in a background job.
            ["env", "--default-signal=INT", *map(str, command)],
            env=environment(**env),
            stdout=self._output,
            stderr=self._output,
        )

    @property
    def console(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, lambda: self.console)
        assert condition(), self.console

    def exits_with(self, code):
        try:
            self.wait_until(lambda: self.process.poll() is not None)
        finally:
            if self.process.poll() is None:
                for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
        assert self.process.returncode == code, self.console
        return self


class StandIn:
    """Each start of the ranks plays the next of `acts`; see stand_in.py."""

    def __init__(self, folder, *acts):
        self.folder = folder
        program = folder / "stand-in"
        program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('stand_in.py').read_text()}")
        program.chmod(0o755)
        (folder / "acts.json").write_text(json.dumps(acts))
        # torchrun starts its ranks with PYTHON_EXEC, so the scripts and the launchers are the real ones.
        self.env = {"PYTHON_EXEC": program, "NPROC_PER_NODE": 1}

    def starts(self, rank=0):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob(f"start-{rank}-*.json"))]


def ended(folder):
    return Outcome([0], "", "", folder)


def assert_same_run(folder, unbroken):
    outcome = ended(folder)
    assert (outcome.result["status"], outcome.result["strategy"]) == ("finished", "fsdp")
    assert [rank["host"] for rank in outcome.result["ranks"]] == ["node1", "node2"]
    for column in ("step", "loss", "grad_norm", "eval_loss"):
        assert outcome.column(column) == unbroken.column(column)
    assert unbroken.weights
    torch.testing.assert_close(outcome.weights, unbroken.weights, rtol=0, atol=0)
