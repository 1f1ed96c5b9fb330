"""We delete only what we wrote, and write only where a path says."""

from pathlib import Path

import pytest

from qlora_dist import InputError, finetune
from qlora_dist.checkpoint.folder import RunFolder
from qlora_dist.checkpoint.write import BestModelFolder, read_best_step
from qlora_dist.cli import run
from qlora_dist.distributed.ranks import Ranks


def write_best(best, step):
    def write(folder):
        (folder / "templates").mkdir()
        for name in ("adapter_model.safetensors", "README.md", "templates/tools.jinja"):
            (folder / name).write_text(f"ours, of {step}")

    best.replace({"step": step}, write)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.fixture
def best(tmp_path):
    best = BestModelFolder(RunFolder(tmp_path, Ranks.alone(), [0]))
    write_best(best, 1)
    (best.path / "merged").mkdir()
    for name in ("merged/model.safetensors", "note.txt", "templates/mine.jinja", "README.md"):
        (best.path / name).write_text("the user's")
    return best


@pytest.mark.parametrize("steps", [[2], [2, 3], [1]])
def test_a_users_files_stay_in_best_and_an_edited_card_is_moved_aside(best, tmp_path, steps):
    for step in steps:
        write_best(best, step)
        best.prune_hidden_copies([])
    ours = ("adapter_model.safetensors", "README.md", "templates/tools.jinja")
    theirs = ("best/merged/model.safetensors", "best/note.txt", "best/templates/mine.jinja")
    assert contents(tmp_path) == {
        **{f"best/{name}": f"ours, of {steps[-1]}" for name in ours},
        **dict.fromkeys([*theirs, "replaced-1/best/README.md"], "the user's"),
    }


@pytest.mark.parametrize("step", [1, None])
def test_they_outlast_a_resume_that_takes_best_back(best, tmp_path, step):
    write_best(best, 2)
    best.restore_step(step, None)
    best.prune_hidden_copies([])
    assert read_best_step(best.path) == step
    found = [name for name, text in contents(tmp_path).items() if text == "the user's"]
    assert len(found) == 4 and not any(name.startswith(".") for name in found)


@pytest.mark.parametrize(
    "words",
    [
        *(
            f"sft --base_model m --dataset d --{flag}"
            for flag in (
                "output_dir",
                "cache_dir",
                "deepspeed",
                "chat_template",
                "config",
            )
        ),
        'sweep --grid {"seed":[1]} --output_dir',
        "merge --adapter a --output_dir",
        "rename --adapter a --output_dir",
        "export --adapter a --output_dir",
        "evaluate --adapter a --dataset d --predictions",
        "doctor --output_dir",
        "init",
    ],
)
def test_a_url_is_no_path(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run([*words.split(), "made-up://b/run"]) == 2
    assert "is a URL that starts with made-up://" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_nor_is_it_once_pathlib_has_had_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is a URL"):
        finetune("m", "d", output_dir=Path("made-up://bucket/run"))
