"""colab.ipynb's cells, in two sessions that share only a folder in place of Google Drive."""

import os
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.launch.scripts import LAUNCH, ROOT, ended
from tests.ranks import train

# Its files are there only while it is mounted.
DRIVE = """
import os

def mount(path):
    if not os.path.islink(path):
        os.symlink(os.environ["DRIVE"], path)

def flush_and_unmount():
    os.unlink("drive")
"""
INTERRUPT = """
import signal, transformers

class Interrupt(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            signal.raise_signal(signal.SIGINT)

flags["callbacks"] = [Interrupt()]
"""


def read():
    return nbformat.read(LAUNCH / "colab.ipynb", as_version=4)


def test_the_notebook_passes_its_schema_and_holds_no_output():
    nbformat.validate(notebook := read())
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_new_session_goes_on_from_drive(base, tmp_path, monkeypatch):
    (tmp_path / "google" / "colab").mkdir(parents=True)
    (tmp_path / "google" / "colab" / "drive.py").write_text(DRIVE)
    (tmp_path / "drive" / "MyDrive").mkdir(parents=True)
    monkeypatch.setenv("DRIVE", str(tmp_path / "drive"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    # pip reads the source and installs nothing. It takes "0" for --no-build-isolation.
    for name, value in {"DRY_RUN": "1", "NO_DEPS": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0"}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    flags = {name: str(it) if isinstance(it, os.PathLike) else it for name, it in base.items()}

    def run_session(disk, source, more=""):
        disk.mkdir()
        notebook = read()
        [settings] = (cell for cell in notebook.cells if cell.id == "settings")
        settings.source += f"\n{source=}\ndrive_root={str(disk / 'drive')!r}\nflags |= {flags!r}\n{more}"
        NotebookClient(notebook, timeout=240, resources={"metadata": {"path": str(disk)}}).execute()
        return notebook

    with pytest.raises(CellExecutionError, match="status is stopped"):
        run_session(tmp_path / "first", str(ROOT), INTERRUPT)
    assert ended(tmp_path / "first" / "my-run").result["steps"] == 3
    notebook = run_session(tmp_path / "second", ROOT.as_uri())
    assert notebook.cells[-1].outputs[-1].output_type == "execute_result"
    resumed, unbroken = (
        ended(tmp_path / "second" / "my-run"),
        train(tmp_path / "unbroken", 1, **base).succeeded(),
    )
    assert "Resuming" in (resumed.folder / "logs" / "rank-0.log").read_text()
    assert resumed.column("loss") == unbroken.column("loss")
