"""No file is trusted for being there, and only what a run wrote is ever moved or deleted."""

import dataclasses
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from qlora_dist.checkpoint import folder as written
from qlora_dist.checkpoint import resume
from qlora_dist.checkpoint.adapter import open_adapter
from qlora_dist.checkpoint.folder import lock_run_folder
from qlora_dist.checkpoint.format import read_run_record
from qlora_dist.checkpoint.write import rotate_checkpoints
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.errors import InputError
from qlora_dist.export.merge import merge_adapter, merge_and_push
from qlora_dist.result import RunResult
from qlora_dist.training.session import find_inputs
from tests import tiny
from tests.checkpoint.test_folder import FORMAT_1, cut_short
from tests.export.adapters import peft_adapter
from tests.ranks import command, train
from tests.runtime.outcomes import assert_fails_with, assert_same_run, checkpoints, contents, flip_last_bit

ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def short(base):
    return {**base, "max_steps": 2}


@pytest.fixture(scope="module")
def unbroken(short, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **short, merge=True).succeeded()


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "run")


def settings_for(folder, **flags):
    return Settings.from_flat(
        {"base_model": "unused", "dataset": "unused", "output_dir": str(folder), **flags}
    )


def start(folder, config=None, **flags):
    """All that a start does to its folder."""
    settings = settings_for(folder, **flags)
    with lock_run_folder(str(folder), Ranks.alone(), find_inputs(settings, config)) as claimed:
        earlier = resume.find_resume_state(claimed, settings.run.resume)
        resume.refuse_moving_inputs(claimed, earlier, settings)
        if not earlier.result:
            resume.move_earlier_outputs_aside(claimed, earlier)
        return earlier


@pytest.mark.slow
class TestAFinishedRun:
    def test_gets_its_adapter_back_from_the_checkpoint(self, short, unbroken, finished):
        flip_last_bit(finished / ADAPTER)
        with pytest.raises(InputError, match="no longer what its run wrote"):
            open_adapter(finished)
        again = train(finished, **short, merge=True)
        assert "restored from checkpoint-2" in again.console and "merged model already" in again.console
        assert_same_run(again, unbroken)

    @pytest.mark.parametrize("harm", [flip_last_bit, cut_short, os.remove])
    @pytest.mark.parametrize(
        ("name", "has_list"), [(ADAPTER, True), (ADAPTER, False), ("tokenizer.json", True)], ids=str
    )
    def test_is_not_taken_for_whole(self, finished, harm, name, has_list):
        if not has_list:
            (finished / written.CHECKSUMS_FILE).unlink()
        (finished / "README.md").write_text("The card is the user's to edit.")
        assert start(finished).result
        harm(finished / name)
        assert start(finished).checkpoint == finished / "checkpoint-2"

    def test_without_a_checkpoint_is_an_error(self, finished):
        shutil.rmtree(finished / "checkpoint-2")
        cut_short(finished / ADAPTER)
        with pytest.raises(InputError, match=f"no longer what it wrote: {ADAPTER} fails"):
            start(finished)

    @pytest.mark.parametrize("state", ["empty", "older", "cut short", "a file"])
    def test_is_merged_whatever_merged_holds(self, unbroken, llama, finished, tmp_path, state):
        merged = finished / "merged"
        if state == "cut short":
            cut_short(merged / "model.safetensors")
        else:
            shutil.rmtree(merged)
        if state == "older":
            peft_adapter(tmp_path / "older", llama)
            merge_adapter(tmp_path / "older", merged)
        elif state != "cut short":
            (merged.mkdir if state == "empty" else merged.touch)()
        merge_and_push(
            settings_for(finished, base_model=llama, merge=True), RunResult.from_json(unbroken.result)
        )
        now, right = (load_file(it / "merged/model.safetensors") for it in (finished, unbroken.folder))
        torch.testing.assert_close(now, right, rtol=0, atol=0)
        assert (finished / "replaced-1/merged").exists() == (state != "empty")

    @pytest.mark.parametrize(
        ("flag", "name", "more"),
        [
            ("base_model", "run/merged", {"resume": "never"}),
            ("base_model", "link", {"resume": "never"}),
            ("base_model", "run/merged", {"merge": True}),
            ("init_adapter", "run", {"resume": "never"}),
            ("init_adapter", "run/checkpoint-2", {"resume": "never"}),
            ("dataset", "run/merged/*.json", {"resume": "never"}),
            ("config", "run/run_config.yaml", {"resume": "never"}),
            ("chat_template", "run/chat_template.jinja", {"resume": "run/checkpoint-2"}),
        ],
    )
    def test_never_moves_its_own_input(self, finished, tmp_path, monkeypatch, flag, name, more):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "link").symlink_to(finished / "merged")
        before = contents(finished)
        with pytest.raises(InputError, match=f"--{flag} needs"):
            start(finished, **{flag: name}, **more)
        assert contents(finished) == before

    def test_refuses_its_own_config_from_the_command_line(self, finished):
        outcome = train(finished, config=finished / "run_config.yaml", resume="never")
        assert_fails_with(outcome, 2, "--config needs")

    @pytest.mark.parametrize("has_list", [True, False])
    def test_leaves_the_users_files_when_it_is_moved_aside(self, finished, has_list):
        if not has_list:
            (finished / written.CHECKSUMS_FILE).unlink()
        own = (
            "adapter_model.gguf",
            "config.json",
            "tokenizer.model",
            "logs/slurm.out",
            "runs/notes.txt",
            ".x.partial",
            "rows.jsonl",
        )
        (finished / "runs").mkdir()
        for name in (*own, ".checkpoint-3.partial"):
            (finished / name).write_text("mine")
        start(finished, resume="never", dataset=str(finished / "rows.jsonl"))
        left = {str(path.relative_to(finished)) for path in finished.rglob("*") if path.is_file()}
        assert {name for name in left if not name.startswith("earlier-run-1")} - {".lock"} == set(own)

    def test_lists_only_the_flags_that_were_changed(self, unbroken):
        before = read_run_record(unbroken.folder)
        changes = {"max_length": 99, "lora_r": 8, "lora_alpha": 16.0}
        now = dataclasses.replace(before, settings=before.settings | changes, data_fingerprint="other")
        assert before.differences(now) == [
            "--lora_r was 4, and is now 8",
            "the training data gives other tokens or images",
        ]
        asked = dataclasses.replace(now, notes=dataclasses.replace(now.notes, is_max_length_given=True))
        assert any(line.startswith("--max_length was") for line in before.differences(asked))


def test_pruning_spares_other_trainers_checkpoints_and_the_users_files(tmp_path):
    for step in (2, 3, 4):
        shutil.copytree(FORMAT_1 / "checkpoint-2", tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-1").mkdir()
    for name in ("checkpoint-1/trainer_state.json", "checkpoint-2/scores.txt"):
        (tmp_path / name).write_text("mine")
    rotate_checkpoints(tmp_path, keep=1)
    assert checkpoints(tmp_path) == [1, 2, 4]
    assert {path.name for path in tmp_path.glob("checkpoint-[12]/*")} == {"scores.txt", "trainer_state.json"}


def test_a_template_where_the_run_will_save_its_own_is_refused(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    with pytest.raises(InputError, match="--chat_template needs"):
        start(tmp_path, chat_template=str(tmp_path / "chat_template.jinja"))


@pytest.mark.slow
def test_a_run_that_was_misread_is_not_resumed_but_serves_as_a_first_adapter(tmp_path):
    """The stored run's rows, one with a mark that its release overlooked: the record is the same with it."""
    stored = map(json.loads, (FORMAT_1 / "train.jsonl").read_text().splitlines())
    rows = [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"], "train": index > 0},
            ]
        }
        for index, row in enumerate(stored)
    ]
    checkpoint = shutil.copytree(FORMAT_1 / "checkpoint-2", tmp_path / "run/checkpoint-2")
    flags = {
        "config": FORMAT_1 / "settings.yaml",
        "base_model": FORMAT_1 / "model",
        "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "cache_dir": tmp_path / "cache",
    }
    refused = train(tmp_path / "run", **flags)
    assert_fails_with(refused, 2, "misread this data", f"--init_adapter {checkpoint}")
    assert "--max_length" not in refused.console.partition("Error: ")[2]
    train(tmp_path / "further", **flags, init_adapter=checkpoint, max_steps=1).succeeded()
    merge_adapter(checkpoint, tmp_path / "merged", base_model=str(FORMAT_1 / "model"))
    command("evaluate", adapter=checkpoint, **flags).succeeded()


@pytest.mark.parametrize("change", ["none", "template", "tokens"])
def test_a_merge_has_the_companions_that_are_still_true_and_the_umasks_modes(llama, tmp_path, change):
    model = shutil.copytree(llama, tmp_path / "base")
    true_of = {"LICENSE.txt": 3, "preprocessor_config.json": 3, "tokenizer.model": 2, "chat_template.json": 1}
    for name in (*true_of, "pytorch_model.bin", "README.md", "trainer_state.json"):
        (model / name).write_text("{}")
    peft_adapter(tmp_path / "adapter", str(model))
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.chat_template += "\n" * (change == "template")
    tokenizer.add_tokens(["<calc>"] * (change == "tokens"))
    tokenizer.save_pretrained(tmp_path / "adapter")
    umask = os.umask(0o027)
    try:
        merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    finally:
        os.umask(umask)
    paths = list((tmp_path / "merged").iterdir())
    expected = {
        name for name, count in true_of.items() if count > ["none", "template", "tokens"].index(change)
    }
    assert {path.name for path in paths if path.read_bytes() == b"{}"} == expected
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o640}
