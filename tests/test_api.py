"""The Python calls, with rows in memory, callbacks, TRL's and peft's configs, and in a notebook."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import datasets
import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from peft import IA3Config, LoraConfig
from transformers import EarlyStoppingCallback, TrainerCallback
from trl import DPOConfig, GRPOConfig, KTOConfig, SFTConfig

import qlora_dist
from qlora_dist.data.in_memory import save_in_memory_datasets
from qlora_dist.data.read.files import read_rows
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.python_args import ApiCallArguments
from tests import reference as plain
from tests import tiny
from tests.launch.scripts import environment
from tests.ranks import free_port

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = [
    {
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é", "weight": 1}],
        "n": 1,
    },
    {"messages": [{"role": "user", "content": "007"}, {"role": "assistant", "content": "1.50"}], "n": None},
]


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        iter,
        pd.DataFrame,
        datasets.Dataset.from_list,
        lambda it: datasets.Dataset.from_list(it).data.table,
    ],
)
def test_rows_in_memory_are_read_as_they_are(make, tmp_path):
    path = save_in_memory_datasets(make(ROWS), "dataset", str(tmp_path))
    rows = [row.values for row in read_rows(Path(path), ReadOptions(None, "document", lambda _: True))]
    assert json.dumps(rows, sort_keys=True) == json.dumps(ROWS, sort_keys=True)
    assert save_in_memory_datasets(make(ROWS), "dataset", str(tmp_path)) == path


def test_what_a_table_shows_is_what_is_saved(tmp_path):
    def saved(table):
        path = Path(save_in_memory_datasets(table, "dataset", str(tmp_path)))
        return [row.values for row in read_rows(path, ReadOptions(None, "document", lambda _: True))]

    rows = datasets.Dataset.from_list([{"text": letter} for letter in "abc"])
    assert saved(rows.select([2, 0])) == [{"text": "c"}, {"text": "a"}]
    assert saved(rows.with_transform(lambda it: {"text": [x * 2 for x in it["text"]]}))[0] == {"text": "aa"}
    frame = pd.DataFrame(
        {"key": ["k", "l"], "mixed": ["a", 2], "share": np.float32([0.1, np.nan])}
    ).set_index("key")
    assert saved(frame) == [{"key": "k", "mixed": "a", "share": 0.1}, {"key": "l", "mixed": 2, "share": None}]


def test_sources_stay_sources_and_rows_with_a_path_are_rows(tmp_path):
    sources = [{"path": "a.jsonl", "weight": 2, "prompt_column": "q"}, "b.jsonl"]
    assert save_in_memory_datasets(sources, "dataset", str(tmp_path)) == sources
    assert save_in_memory_datasets([{"path": "a.py", "text": "print()"}], "dataset", str(tmp_path)).endswith(
        "rows.jsonl"
    )
    [mixed, _] = save_in_memory_datasets(
        [{"path": pd.DataFrame(ROWS), "weight": 2}, "b.jsonl"], "dataset", str(tmp_path)
    )
    assert mixed["weight"] == 2 and Path(mixed["path"]).is_file()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset": {"text": ["a"]}}, "dict of columns"),
        ({"dataset": [{"text": b"a"}]}, "Row 1 of dataset.*bytes.*text"),
        ({"dataset": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, "is a stream"),
        ({"base_model": object()}, "Give its name on the hub or its folder"),
        ({"peft_config": IA3Config()}, "Give a LoraConfig"),
        ({"peft_config": LoraConfig(init_lora_weights="pissa", bias="all")}, "(?s)bias.*init_lora_weights"),
        (
            {"args": lambda: SFTConfig(use_cpu=True, bf16=False, label_smoothing_factor=0.1)},
            "label_smoothing_factor",
        ),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(base, tmp_path, given, message):
    given = {name: value() if name == "args" else value for name, value in given.items()}
    with pytest.raises(qlora_dist.InputError, match=message):
        qlora_dist.finetune(**base | given, output_dir=tmp_path)


def test_a_keyword_beats_the_config_objects(base):
    args = SFTConfig(use_cpu=True, bf16=False, num_train_epochs=5, eval_strategy="steps", logging_steps=7)
    call = ApiCallArguments.from_keywords(
        {"num_epochs": 2, "lora_r": 3}, base_model=base["base_model"], dataset=base["dataset"]
    )
    flags = call.training_settings(args, LoraConfig(r=9)).settings.to_flat()
    names = (
        "num_epochs",
        "lora_r",
        "lora_alpha",
        "learning_rate",
        "global_batch_size",
        "eval_steps",
        "lora_targets",
    )
    assert [flags[name] for name in names] == [2, 3, 8, args.learning_rate, 8, 7, ["q_proj", "v_proj"]]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        (
            {"eval_metric": "chrf", "metric_for_best_model": "chrf"},
            {"greater_is_better": None, "global_batch_size": 8},
        ),
        ({"per_device_batch_size": 1}, {"per_device_batch_size": 1, "gradient_accumulation_steps": 4}),
        ({"num_epochs": 2}, {"max_steps": -1}),
    ],
)
def test_the_config_object_undoes_no_keyword(base, keywords, expected):
    args = SFTConfig(
        use_cpu=True,
        bf16=False,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
    )
    call = ApiCallArguments.from_keywords(keywords, base_model=base["base_model"], dataset=base["dataset"])
    assert call.training_settings(args, None).settings.to_flat().items() >= expected.items()


def test_a_preference_config_names_the_objective(base):
    call = ApiCallArguments.from_keywords({}, base_model=base["base_model"], dataset=base["dataset"])
    pairs = call.training_settings(
        DPOConfig(use_cpu=True, bf16=False, loss_type="ipo", precompute_ref_log_probs=True), None
    )
    labels = call.training_settings(KTOConfig(use_cpu=True, bf16=False, beta=0.3), None)
    assert (pairs.settings.objective.objective, pairs.settings.objective.losses) == ("dpo", {"ipo": 1})
    assert (labels.settings.objective.objective, labels.settings.objective.beta) == ("kto", 0.3)
    with pytest.raises(qlora_dist.InputError, match="sync_ref_model"):
        call.training_settings(DPOConfig(use_cpu=True, bf16=False, sync_ref_model=True), None)


def grpo_settings(base, keywords, **fields):
    keywords = {"reward_funcs": "exact_match"} | keywords
    call = ApiCallArguments.from_keywords(keywords, base_model=base["base_model"], dataset=base["dataset"])
    return call.training_settings(GRPOConfig(use_cpu=True, bf16=False, **fields), None).settings


@pytest.mark.parametrize(
    ("keywords", "fields", "prompts"),
    [
        ({}, {"use_vllm": True, "log_completions": True, "use_bias_correction_kl": False}, 1),
        ({}, {"gradient_accumulation_steps": 3, "num_generations": 4}, 6),
        ({}, {"gradient_accumulation_steps": 2, "generation_batch_size": 16}, 2),
        ({"num_generations": 2}, {"gradient_accumulation_steps": 3}, 12),
        ({"global_batch_size": 5}, {"steps_per_generation": 4}, 5),
    ],
)
def test_a_grpo_config_counts_completions(base, keywords, fields, prompts):
    settings = grpo_settings(base, keywords, **fields)
    assert settings.batch.update_size(1) == prompts
    assert (settings.objective.objective, settings.optimizer.learning_rate) == ("grpo", 1e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"steps_per_generation": 4},
        {"generation_batch_size": 32},
        {"max_completion_length": None},
        {"top_k": 20},
        {"loss_type": "sapo"},
        {"shuffle_dataset": False},
        {"use_bias_correction_kl": False, "beta": 0.1},
    ],
)
def test_what_a_grpo_config_asks_for_in_vain_is_refused_by_name(base, fields):
    with pytest.raises(qlora_dist.InputError, match=next(iter(fields))):
        grpo_settings(base, {}, **fields)


def test_the_config_of_a_method_that_trl_derives_from_grpo_is_refused(base):
    derived = type("OtherConfig", (GRPOConfig,), {"__module__": "trl.experimental.other"})
    with pytest.raises(qlora_dist.InputError, match="args is a OtherConfig"):
        qlora_dist.finetune(**base, args=derived(use_cpu=True, bf16=False))


@pytest.mark.slow
def test_a_grpo_config_trains_on_a_reward_function(base, tmp_path):
    sizes = []

    def spread(completions, **kwargs):
        sizes.append(len(completions))
        return list(range(len(completions)))

    args = GRPOConfig(
        output_dir=str(tmp_path / "run"),
        use_cpu=True,
        bf16=False,
        num_train_epochs=1,
        num_generations=4,
        max_completion_length=6,
        reward_weights=[2.0],
        beta=0.1,
        logging_steps=1,
    )
    run = qlora_dist.finetune(
        base["base_model"],
        tiny.sums(4),
        args=args,
        peft_config=LoraConfig(r=4),
        reward_funcs=[spread],
        cache_dir=base["cache_dir"],
    )
    assert [(it["reward"], it["grad_norm"] > 0) for it in run.history if "kl" in it] == [(3, True)] * 2
    assert set(sizes) == {4}


def call_each(model, folder):
    folder = Path(folder)
    rows = tiny.sums(8)
    args = SFTConfig(use_cpu=True, bf16=False, max_steps=1)  # It starts a process group.
    flags = {"cache_dir": folder / "cache", "args": args}
    run = qlora_dist.finetune(model, rows, output_dir=folder / "run", **flags)
    qlora_dist.merge(run.output_dir, folder / "merged")
    assert (folder / "merged" / "config.json").exists() and len(run.history) == 1
    # It starts another, and the first rank is there long before the second.
    time.sleep(int(os.environ["RANK"]))
    flags["args"] = SFTConfig(use_cpu=True, bf16=False, max_steps=1)
    with pytest.raises(qlora_dist.InputError, match="seed whatever shuffles"):
        qlora_dist.finetune(model, rows[int(os.environ["RANK"]) :], output_dir=folder / "other", **flags)
    os._exit(0)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_script_on_two_ranks(base, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"from {__name__} import call_each\ncall_each({base['base_model']!r}, {str(tmp_path)!r})"
    )
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        f"--master_port={free_port()}",
    ]
    done = subprocess.run(
        [*launcher, script],
        env=environment(PYTHONPATH=EXAMPLES.parent),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_config_objects_and_a_frame_give_the_plain_run_and_the_other_calls_take_it(base, tmp_path):
    args = SFTConfig(
        output_dir=str(tmp_path / "run"),
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=7,
        logging_steps=1,
        dataloader_num_workers=2,
        **{name: base[name] for name in ("max_steps", "warmup_steps", "learning_rate", "weight_decay")},
    )

    def is_long(answer, row):
        return len(answer) > len(row["prompt"])

    held_out = datasets.Dataset.from_list(tiny.sums(5, seed=1))
    run = qlora_dist.finetune(
        base["base_model"],
        pd.DataFrame(tiny.sums(23)),
        eval_dataset=held_out,
        eval_metric=[is_long, "chrf"],
        max_new_tokens=16,
        cache_dir=base["cache_dir"],
        args=args,
        peft_config=LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    expected = plain.train_plainly(base)
    assert [line["loss"] for line in run.history if "loss" in line] == pytest.approx(
        expected.losses, abs=1e-4
    )
    assert run.output_dir == tmp_path / "run" and run.to_json() == json.loads(
        (run.output_dir / "result.json").read_text()
    )

    measured = qlora_dist.evaluate(
        run.output_dir,
        held_out,
        eval_metric=[is_long, "chrf"],
        max_new_tokens=16,
        cache_dir=base["cache_dir"],
    )
    assert measured.eval_metrics == run.eval_metrics and measured.eval_loss == pytest.approx(
        expected.eval_loss, abs=1e-4
    )
    qlora_dist.merge(run.output_dir, tmp_path / "merged", dtype="float32")
    answers = qlora_dist.generate(
        base_model=tmp_path / "merged", dataset=base["eval_dataset"], max_new_tokens=16
    )
    predictions = [
        json.loads(line) for line in (run.output_dir / "predictions.jsonl").read_text().splitlines()
    ]
    assert [(it.row, it.answer) for it in answers] == list(
        zip(held_out, (it["answer_after"] for it in predictions), strict=True)
    )


@pytest.mark.slow
def test_the_callers_logging_is_left_alone_and_its_callbacks_are_obeyed(base, tmp_path, caplog):
    def state():
        names = ("", "qlora_dist", "transformers", "datasets")
        loggers = [(it.level, it.propagate, list(it.handlers)) for it in map(logging.getLogger, names)]
        return loggers, logging.getLogRecordFactory(), logging.root.manager.disable, warnings.showwarning

    class Talkative(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            logging.getLogger("mine").warning("step\x1b %d", state.global_step)

    before = state()
    flags = {**base, "learning_rate": 0, "eval_steps": 1}
    run = qlora_dist.finetune(**flags, output_dir=tmp_path, callbacks=[Talkative(), EarlyStoppingCallback(2)])
    assert (run.status, run.stop_reason, run.steps, run.best_step) == ("finished", "callback", 3, 1)
    assert state() == before
    assert [it.getMessage() for it in caplog.records if it.name == "mine"] == [
        f"step\x1b {it}" for it in (1, 2, 3)
    ]
    assert "Finished 3 updates" in (tmp_path / "logs" / "rank-0.log").read_text()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_notebook_runs_with_a_bar_and_an_interrupt_saves(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    shutil.copy(EXAMPLES / "tickets.jsonl", tmp_path)
    notebook = nbformat.read(EXAMPLES / "tickets.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source += f"\nbase_model = {llama!r}"
    training = cells[2]
    client = NotebookClient(notebook, timeout=240, resources={"metadata": {"path": str(tmp_path)}})
    folder = tmp_path / "output-notebook"

    def interrupt():
        end = time.monotonic() + 200
        while time.monotonic() < end:
            with contextlib.suppress(OSError):
                if '"loss"' in (folder / "metrics.jsonl").read_text():
                    return os.kill(client.km.provisioner.pid, signal.SIGINT)
            time.sleep(0.005)
        return None

    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            if cell is training:
                threading.Thread(target=interrupt, daemon=True).start()
                client.execute_cell(cell, index)
                stopped = json.loads((folder / "result.json").read_text())
                assert (
                    stopped["stop_reason"] == "SIGINT"
                    and (folder / f"checkpoint-{stopped['steps']}").is_dir()
                )
            client.execute_cell(cell, index)
    shown = "".join(output.get("text", "") for output in training.outputs)
    assert "Resuming from" in shown and "json_match: 0.000 before" in shown
    assert re.search(r"100% (\d+)/\1, ", shown)
    assert (folder / "merged" / "config.json").exists()
