"""The tutorial's commands, as a reader would paste them, with the real model and llama.cpp's server."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import free_port

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.slow


def follow_tutorial(folder):
    """Gives the run's result, and the server's answer."""
    script = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S))
    script = script.replace("8080", str(free_port()))
    (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "console").open("w") as console:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=console,
            stderr=console,
            start_new_session=True,
        )
        try:
            code = shell.wait(900)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "console").read_text()
    assert code == 0 and "⟦billing<|im_end|>⟧" in printed, printed
    [choice] = json.loads(printed.splitlines()[-1])["choices"]
    assert choice["finish_reason"] == "stop"
    return json.loads((folder / "output-tickets" / "result.json").read_text()), choice["message"]["content"]


@pytest.mark.exhaustive
def test_the_real_model_names_the_right_team(llama_cpp, tmp_path):
    result, answer = follow_tutorial(tmp_path)
    assert result["eval_metrics"]["exact_match"] > 0.7 and answer == "billing"
