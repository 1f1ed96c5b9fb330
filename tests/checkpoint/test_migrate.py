"""Runs that earlier releases stored go on under the defaults that they began with."""

import json
import shutil
from pathlib import Path

import pytest

from qlora_dist.checkpoint import migrate
from qlora_dist.checkpoint.format import read_run_record
from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from tests.data.runs import Preparer
from tests.ranks import command, train
from tests.rl.conftest import completions, grpo
from tests.runtime import faults
from tests.runtime.outcomes import assert_stopped
from tests.tiny import tiny_tokenizer

FORMAT_1 = Path(__file__).with_name("format_1")
# Written by commit 7d8ab44, on the model in format_1. Never write it again: every release must go on from it.
RULES_2 = Path(__file__).with_name("rules_2")
# The first of format 2, on the model and the rows in format_1. Never write it again either.
FORMAT_2 = Path(__file__).with_name("format_2")
# The first of grpo, saved between two iterations on a batch. The same holds for it.
FORMAT_2_GRPO = Path(__file__).with_name("format_2_grpo")

NAMED = {"base_model": "m", "dataset": "d"}


def test_the_rules_are_no_flag_and_survive_a_change_of_the_settings():
    assert Settings.from_flat(NAMED).data.rules == DATA_RULES_VERSION
    settings = migrate.settings_for_resume(Settings.from_flat(NAMED), {}, 1).replace(seed=3)
    assert settings.data.with_source_flags({}).rules == 1
    assert "rules" not in settings.to_yaml()
    for flags in ({"rules": 2}, {"dataset": [{"path": "d", "rules": 2}]}):
        with pytest.raises(InputError, match="rules"):
            settings_from_keywords(NAMED | flags)


@pytest.mark.parametrize(
    ("rules", "stored", "given", "expected"),
    [
        (1, {}, {}, 1),
        (2, {"seed": 2}, {}, 2),
        (2, {"seed": 42}, {}, 42),
        (2, {}, {"seed": 7}, 7),
        (3, {}, {}, 42),
    ],
)
def test_a_flag_left_open_has_the_default_of_the_release_that_began_the_run(
    monkeypatch, rules, stored, given, expected
):
    monkeypatch.setattr(migrate, "FORMER_DEFAULTS", {2: {"seed": 1}, 3: {"seed": 2}})
    assert (
        migrate.settings_for_resume(Settings.from_flat(NAMED | given), stored, rules).optimizer.seed
        == expected
    )


@pytest.mark.parametrize(
    ("flags", "stored", "today", "resumed"),
    [
        ({}, 2e-4, 3e-4, 2e-4),
        ({"lora_r": 0}, 2e-4, 3e-5, 2e-4),
        ({"objective": "dpo"}, 2e-5, 2e-5, 2e-5),
        ({"learning_rate": 3e-4}, 3e-4, 3e-4, 3e-4),
        ({"learning_rate": 1e-3}, 2e-4, 1e-3, 1e-3),
    ],
)
def test_a_run_of_an_earlier_release_keeps_its_learning_rate(flags, stored, today, resumed):
    settings = Settings.from_flat(NAMED | flags)
    assert settings.optimizer.learning_rate == today
    assert (
        migrate.settings_for_resume(settings, {"learning_rate": stored}, 2).optimizer.learning_rate == resumed
    )


@pytest.mark.parametrize(("stored", "rules"), [(FORMAT_1, 1), (RULES_2, 2), (FORMAT_2, 3)])
def test_every_stored_record_reads_as_one_of_todays_format(tmp_path, stored, rules):
    record = read_run_record(stored / "checkpoint-2")
    assert record.notes.data_rules == rules and "notes" not in record.settings
    assert record.prompt_format["rules"] == max(2, rules)
    (tmp_path / "qlora_dist.json").write_bytes(record.to_bytes())
    assert read_run_record(tmp_path) == record


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "rules"), [(FORMAT_1, 1), (RULES_2, 2), (FORMAT_2, 3)])
def test_a_stored_run_resumes_again_and_again_as_its_own_release_ran_it(tmp_path, stored, rules):
    shutil.copytree(stored / "checkpoint-2", tmp_path / "checkpoint-2")
    files = {"dataset": FORMAT_1 / "train.jsonl"}
    if stored == RULES_2:
        sources = [str(RULES_2 / f"{it}.jsonl") for it in ("chats", "passages", "tickets")]
        files = {"dataset": sources, "chat_template": RULES_2 / "template.jinja"}
    files |= {"base_model": FORMAT_1 / "model", "cache_dir": tmp_path / "cache"}
    flags = {"config": stored / "settings.yaml", **files}
    if stored == RULES_2:  # A Slurm job is checked before it is submitted.
        for resume, truncated in (("auto", 2), ("never", 0)):
            checked = command("inspect", **flags, output_dir=tmp_path, check=True, resume=resume, json=True)
            assert json.loads(checked.succeeded().stdout)["summary"]["truncated"] == truncated
    assert_stopped(train(tmp_path, **flags, before=faults.stop_in_update(5)), "SIGTERM", 4)
    ended = train(tmp_path, **flags).succeeded()
    for name, expected in json.loads((stored / "unbroken.json").read_text()).items():
        assert ended.column(name) == pytest.approx(expected, abs=1e-4)
    assert read_run_record(tmp_path).notes.data_rules == rules
    if stored == RULES_2:
        assert "nothing is trained" in train(tmp_path, **flags).succeeded().console
        cut = {"eval_fraction": 0.25, "max_length": 140}
        again = command("evaluate", adapter=tmp_path, **files, **cut, json=True).succeeded()
        assert json.loads(again.stdout)["eval_loss"] == pytest.approx(ended.result["eval_loss"], abs=1e-4)


@pytest.mark.slow
def test_a_stored_run_of_grpo_finishes_its_batch_and_samples_on_as_it_did(tmp_path):
    shutil.copytree(FORMAT_2_GRPO / "checkpoint-3", tmp_path / "checkpoint-3")
    files = {"base_model": FORMAT_1 / "model", "dataset": FORMAT_1 / "train.jsonl"}
    ended = grpo(tmp_path, config=FORMAT_2_GRPO / "settings.yaml", **files).succeeded()
    assert {line["step"] for line in completions(tmp_path)} == {5}
    for name, expected in json.loads((FORMAT_2_GRPO / "unbroken.json").read_text()).items():
        assert ended.column(name) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_todays_defaults_read_the_stored_runs_rows_into_other_tokens(tmp_path):
    prepare = Preparer(tmp_path, tiny_tokenizer())
    flags = {"chat_template": str(RULES_2 / "template.jinja"), "eval_fraction": 0.25}
    then, today = (prepare(RULES_2 / "chats.jsonl", **flags, rules=it) for it in (2, DATA_RULES_VERSION))
    assert then.fingerprint != today.fingerprint
