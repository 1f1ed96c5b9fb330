"""What a start makes of the folder it finds, starting from a checkpoint that format 1 wrote."""

import json
import shutil
from pathlib import Path

import pytest

from qlora_dist.checkpoint import format, resume, write
from qlora_dist.checkpoint.folder import lock_run_folder
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks, init_distributed_ranks
from qlora_dist.errors import InputError
from qlora_dist.runtime.launch import StopListener
from qlora_dist.training.session import open_session
from tests.ranks import train
from tests.runtime.outcomes import checkpoints, contents, flip_last_bit

# Never write this folder again: every release must go on from it.
FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def folder(tmp_path):
    with init_distributed_ranks(hang_minutes=15) as ranks, lock_run_folder(str(tmp_path), ranks) as folder:
        yield folder


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FORMAT_1 / "checkpoint-2", tmp_path / "checkpoint-2")


@pytest.mark.slow
@pytest.mark.parametrize("fast_path", [True, False])
def test_format_1_resumes_as_it_did_when_it_was_written(checkpoint, tmp_path, fast_path):
    files = {
        "base_model": FORMAT_1 / "model",
        "dataset": FORMAT_1 / "train.jsonl",
        "cache_dir": tmp_path / "cache",
    }
    outcome = train(tmp_path, config=FORMAT_1 / "settings.yaml", **files, fast_path=fast_path).succeeded()
    assert "checkpoint-2, saved by fsdp on 2 rank(s)" in outcome.console
    for name, expected in json.loads((FORMAT_1 / "unbroken.json").read_text()).items():
        assert outcome.column(name) == pytest.approx(expected, abs=1e-4)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("harm", [flip_last_bit, cut_short, Path.unlink])
def test_harm_to_any_file_is_found(checkpoint, harm):
    for path in list(checkpoint.iterdir()):
        content = path.read_bytes()
        assert format.find_checkpoint_damage(checkpoint) is None
        harm(path)
        assert path.name in format.find_checkpoint_damage(checkpoint)
        path.write_bytes(content)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_with_no_whole_checkpoint_the_start_is_refused_and_nothing_moves(folder, checkpoint):
    edit(checkpoint / "checkpoint.json", '"step": 2', '"step": 3')
    for choice, words in [
        ("auto", "No checkpoint in .* is whole"),
        (str(checkpoint), "is not a whole checkpoint"),
    ]:
        with pytest.raises(InputError, match=words):
            resume.find_resume_state(folder, choice)
    assert checkpoints(folder.path) == [2]


def test_a_newer_format_is_refused_and_not_taken_for_damage(folder, checkpoint):
    edit(checkpoint / "checkpoint.json", '"format_version": 1', '"format_version": 999')
    with pytest.raises(InputError, match="Upgrade qlora-dist"):
        resume.find_resume_state(folder, "auto")


def test_a_run_with_no_checkpoint_binds_the_settings_once_it_has_logged_an_update(folder):
    shutil.copy(FORMAT_1 / "checkpoint-2" / "qlora_dist.json", folder.path)
    (folder.path / "metrics.jsonl").touch()
    assert resume.find_resume_state(folder, "auto").record is None
    shutil.copy(FORMAT_1 / "checkpoint-2" / "metrics.jsonl", folder.path)
    assert resume.find_resume_state(folder, "auto").record.settings["dtype"] == "float32"


def test_a_model_from_elsewhere_is_not_trained_over(folder):
    (folder.path / "adapter_model.safetensors").touch()
    with pytest.raises(InputError, match="no run of ours"):
        resume.find_resume_state(folder, "auto")


@pytest.mark.parametrize(
    ("name", "words"), [("model", "base model's own"), ("checkpoint-2", "is a checkpoint")]
)
def test_an_input_is_refused_as_the_output(tmp_path, name, words):
    copy = shutil.copytree(FORMAT_1, tmp_path / "copy")
    flags = {"base_model": str(copy / "model"), "dataset": "unused.jsonl", "output_dir": str(copy / name)}
    with (
        pytest.raises(InputError, match=words),
        open_session(Settings.from_flat(flags), Ranks.alone(), StopListener()),
    ):
        pass


def test_the_users_own_files_are_moved_only_when_they_would_be_overwritten(folder):
    for name in ("result.json", "config.json", "tokenizer.json"):
        (folder.path / name).write_text("mine")
    resume.move_earlier_outputs_aside(folder, resume.find_resume_state(folder, "never"))
    write.publish_final_model(folder, lambda target: (target / "tokenizer.json").write_text("new"))
    assert {str(path): content for path, content in contents(folder.path).items()} == {
        "config.json": b"mine",
        "earlier-run-1/result.json": b"mine",
        "replaced-1/tokenizer.json": b"mine",
        "tokenizer.json": b"new",
    }
