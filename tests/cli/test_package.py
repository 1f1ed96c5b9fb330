"""What a user gets without a clone: the wheel, `init`, `--version` and the flag reference."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from docs.write_flag_reference import flag_reference
from qlora_dist.cli import run

ROOT = Path(__file__).parents[2]
FOLDERS = ("launch", "accelerate_configs", "deepspeed_configs", "recipes")


def shipped(root):
    paths = (path for folder in FOLDERS for path in (root / folder).iterdir() if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def test_init_overwrites_nothing_and_names_what_differs(tmp_path, capsys):
    edited, link = (
        tmp_path / "recipes" / "qwen_lora_rocm.yaml",
        tmp_path / "recipes" / "falcon_sagemaker.yaml",
    )
    edited.parent.mkdir()
    edited.write_text("mine")
    link.symlink_to(tmp_path / "elsewhere")
    assert run(["init", str(tmp_path)]) == 0
    assert edited.read_text() == "mine" and not (tmp_path / "elsewhere").exists()
    assert shipped(tmp_path).keys() == shipped(ROOT).keys() - {"recipes/falcon_sagemaker.yaml"}
    assert capsys.readouterr().out.count("Kept") == 2
    assert run(["init", str(tmp_path)]) == 0 and "Wrote 0 files" in capsys.readouterr().out


def test_init_into_a_file_is_refused(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert run(["init", str(tmp_path / "file")]) == 2 and "Can't write" in capsys.readouterr().err


def test_the_version_is_the_projects(capsys):
    assert run(["--version"]) == 0
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"qlora-dist {version}\n"


def test_the_flag_reference_is_up_to_date():
    assert (ROOT / "docs" / "flags.md").read_text() == flag_reference(), "Run `make docs`."


def test_the_errors_page_quotes_messages_that_exist():
    quoted = re.findall(r"^\| (`.*?`)(?: \(a warning\))? \|", (ROOT / "docs" / "errors.md").read_text(), re.M)
    phrases = [phrase for cell in quoted for phrase in re.findall("`(.*?)`", cell)]
    source = "".join(path.read_text() for path in (ROOT / "qlora_dist").rglob("*.py"))
    source = source.replace("{encoding or 'UTF-8'}", "UTF-8")
    assert len(phrases) > 20 and [phrase for phrase in phrases if phrase not in source] == []


@pytest.mark.slow
def test_the_wheel_holds_all_that_runs_outside_a_clone(tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    for name in ("qlora_dist", *FOLDERS):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-w",
        tmp_path,
    ]
    subprocess.run([sys.executable, *build, source], check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)
    for path in (source / "qlora_dist").rglob("*.*"):
        assert (site / path.relative_to(source)).exists(), path
    assert list(site.glob("*.dist-info/licenses/LICENSE"))

    # Python looks in the current folder first, and the mark shows that it found the wheel's files there.
    (site / "qlora_dist" / "templates" / "recipes" / "mark").touch()
    subprocess.run([sys.executable, "-m", "qlora_dist", "init", project], cwd=site, check=True)
    (project / "recipes" / "mark").unlink()
    assert shipped(project) == shipped(ROOT)
    assert os.access(project / "launch" / "accelerate.sh", os.X_OK)
