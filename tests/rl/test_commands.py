"""The rest of the product with grpo: data shapes, inspect, evaluate, sweep, best/, the report and the examples."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import qlora_dist
from qlora_dist import InputError
from qlora_dist.config.parser import settings_from_keywords
from tests import tiny
from tests.ranks import command
from tests.rl.conftest import completions, grpo, named
from tests.runtime import faults
from tests.training.browser import chromium
from tests.training.test_report import HOSTILE, texts

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ASKED = [{"role": "user", "content": "Why?"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "So."}]


def finetune(folder, flags, **own):
    given = {
        name: it
        for name, it in (flags | {"eval_dataset": None, "max_steps": 1} | own).items()
        if it is not None
    }
    return qlora_dist.finetune(objective="grpo", output_dir=folder, **given)


@pytest.fixture
def read(flags, tmp_path):
    """The text of a row's prompt, and its record."""
    from qlora_dist.tools.inspect import tokenize_without_weights

    def prompt_and_record(rows, **own):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        given = {name: flags[name] for name in ("base_model", "cache_dir")} | {
            "dataset": path,
            "objective": "grpo",
        }
        source, data = tokenize_without_weights(settings_from_keywords(given | own).settings)
        return source.tokenizer.decode(data.train[0].input_ids), next(data.train.prompt_records([0]))

    return prompt_and_record


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Why?"}, None),
        ({"Question": "Why?", "tests": "assert it is so, whatever else may be the case"}, None),
        ({"prompt": ASKED, "solution": "So."}, "So."),
        ({"prompt": "Why?", "answer": 4}, "4"),
        ({"problem": "Why?", "solution": "At length.", "answer": "So."}, "So."),
        ({"problem": "Why?", "solution": "So.", "messages": ANSWERED}, "So."),
        ({"instruction": "Why?", "input": "", "output": "So."}, "So."),
        ({"messages": ASKED}, None),
        ({"messages": ASKED, "solution": "So."}, "So."),
        ({"messages": ANSWERED}, "So."),
        ({"chosen": ANSWERED, "rejected": [*ASKED, {"role": "assistant", "content": "No."}]}, "So."),
        ({"prompt": "Why?", "completion": "No.", "label": False}, None),
        ({"prompt": "Why?", "answer": None}, None),
        ({"problem": "Why?", "answer": "2", "solution": "At length.", "messages": ANSWERED}, "2"),
        ({"messages": ANSWERED, "Answer": 2}, "2"),
        ({"input": "Why?", "target": "So."}, "So."),
        ({"prompt": "Why?", "completion": "At length.", "ground_truth": "2"}, "2"),
        ({"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "2"}}, "2"),
    ],
)
def test_any_shape_gives_its_prompt_and_its_answer(read, row, expected):
    prompt, record = read([row])
    assert prompt == "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    assert (record.expected, record.columns) == (expected, row)


def test_the_flag_names_the_answer_beside_a_conversation_too(read):
    row = {"problem": "Why?", "answer": "2", "gold": "3", "messages": ANSWERED}
    prompt, record = read([row], completion_column="gold")
    assert "So." not in prompt and record.expected == "3"
    assert read([row], ignore_columns="answer")[1].expected == "So."


def test_a_table_plain_text_and_token_ids_are_prompts_too(read, tmp_path):
    (tmp_path / "rows.csv").write_bytes("\ufeffproblem,level\r\nWhy?,3\r\n".encode())
    prompt, record = read(tmp_path / "rows.csv")
    assert "user\nWhy?<" in prompt and record.columns == {"problem": "Why?", "level": "3"}
    assert (
        read([{"text": "Once upon"}])[0]
        == read([{"prompt": "Once upon"}], prompt_template="raw")[0]
        == "Once upon"
    )
    assert len(read([{"input_ids": [40, 41, 42]}])[0]) == 3


@pytest.mark.parametrize(
    ("row", "own", "words"),
    [
        ({"prompt": ANSWERED}, {}, "line 1: The prompt ends in the assistant's message"),
        ({"prompt": " "}, {}, "The prompt is empty"),
        ({"prompt": "Why?", "image": "a.png"}, {}, "image"),
        ({"prompt": "Why?" * 10}, {"max_length": 32}, "leave no room for a completion"),
        ({"prompt": "Why?"}, {"overlong": "truncate"}, "would cut a prompt"),
        ({"prompt": "Why?"}, {"num_generations": 1}, "at least 2"),
        ({"prompt": "Why?"}, {"temperature": 0}, "must differ"),
        ({"prompt": "Why?"}, {"reward_funcs": "chrf", "reward_weights": [1, 2]}, "1 reward"),
        ({"prompt": "Why?"}, {"reward_funcs": "no-such-reward"}, "names no function"),
        ({"prompt": "Why?"}, {"loss_type": "cispo"}, "is in TRL, but not here"),
        ({"prompt": "Why?"}, {"lora_r": 0, "beta": 0.1}, "has no adapter"),
        ({"prompt": "Why?"}, {"objective": "sft", "temperature": 0.5}, "--temperature is for grpo"),
    ],
)
def test_what_would_mislead_is_refused(read, row, own, words):
    with pytest.raises(InputError, match=words):
        read([row], **own)


def test_a_metric_with_no_answers_and_a_run_with_no_reward_are_refused(flags, tmp_path):
    with pytest.raises(
        InputError, match=r"exact_match compares with a row's own answer, and 1 row\(s\) have none"
    ):
        finetune(
            tmp_path,
            flags,
            dataset=[{"prompt": "a", "answer": "b"}, {"prompt": "c"}],
            reward_funcs="exact_match",
        )
    with pytest.raises(InputError, match="--reward_funcs is missing"):
        finetune(tmp_path, flags, reward_funcs=None)


def test_a_resume_refuses_another_column_for_the_rewards(flags, tmp_path):
    finetune(tmp_path, flags, dataset=[{"prompt": "a", "tests": "b"}])
    with pytest.raises(InputError, match="the training data gives other"):
        finetune(tmp_path, flags, dataset=[{"prompt": "a", "tests": "c"}])


def test_batch_sizes_count_as_in_trl_and_a_users_file_is_kept(flags, tmp_path):
    (tmp_path / "completions.jsonl").write_text("mine")
    finetune(tmp_path, flags, global_batch_size=None, per_device_batch_size=3, gradient_accumulation_steps=3)
    assert len(completions(tmp_path)) == 3 * 4
    assert [it.read_text() for it in tmp_path.glob("earlier-run*/completions.jsonl")] == ["mine"]


def test_inspect_shows_samples_with_each_reward_and_says_when_they_teach_nothing(flags):
    shown = command(
        "inspect", **flags | {"reward_funcs": [*named("letters"), "chrf"]}, objective="grpo", limit=2
    )
    assert shown.succeeded().stdout.count(", chrf ") == 8 and "Prompt 2" in shown.stdout
    assert "No signal" not in shown.console and shown.stdout.count("Its answer: ") == 2
    idle = command(
        "inspect", **flags | {"reward_funcs": "exact_match"}, objective="grpo", json=True
    ).succeeded()
    assert [it["reward"] for it in json.loads(idle.stdout)["examples"][2]["completions"]] == [0] * 4
    assert "exact_match gave 0 to every completion" in idle.console
    assert "further ones are tried" in idle.console and "No signal: 3 prompts" not in idle.console
    checked = command("inspect", **flags | {"reward_funcs": named("look")}, objective="grpo", check=True)
    assert checked.codes == [2] and "the reward look raised TypeError" in checked.console


@pytest.mark.exhaustive
def test_the_best_weights_evaluate_and_the_report_of_a_stopped_and_resumed_run(flags, tmp_path):
    rows = [{"prompt": f"{HOSTILE} {number}"} for number in range(6)]
    flags = flags | {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "learning_rate": 2e-2}
    flags |= {"eval_steps": 1, "load_best_model_at_end": True, "eval_metric": "chrf", "report_prompts": 1}
    folder = tmp_path / "run"
    assert grpo(folder, **flags, before=faults.stop_in_update(3)).codes == [75]
    run = grpo(folder, **flags).succeeded()
    before, *rewards = run.column("eval_reward")
    assert run.result["best_step"] == 1 + rewards.index(max(rewards)) and max(rewards) > before
    assert (run.result["base_metrics"]["reward"], run.result["eval_metrics"]["reward"]) == (
        before,
        max(rewards),
    )
    again = qlora_dist.evaluate(folder, flags["eval_dataset"], cache_dir=flags["cache_dir"])
    assert again.eval_metrics["reward"] == pytest.approx(max(rewards))
    assert str(ROOT) not in (folder / "README.md").read_text()

    with chromium(tmp_path / "profile") as browser:
        browser.get((folder / "report.html").as_uri())
        assert {"Reward", "Completion length, tokens", "Entropy of a token, nats"} <= {
            *texts(browser, ".charts h3")
        }
        assert all(HOSTILE in it for it in texts(browser, ".asked pre")) and browser.title != "1"
        last = [it["reward"] for it in completions(folder) if it["step"] == 4]
        for kind, reward in (("best", max(last)), ("worst", min(last))):
            assert f"reward {reward:.4g}" in texts(browser, f".{kind}-completion > h3")[0]


@pytest.mark.exhaustive
def test_a_sweep_ranks_trials_of_other_losses_by_their_reward(flags, tmp_path):
    grid = {"loss_type": ["grpo", "dr_grpo"], "temperature": [1.5]}
    given = flags | {"learning_rate": 2e-2, "output_dir": tmp_path}
    command("sweep", **given, objective="grpo", grid=grid).succeeded()
    results = {it.parent.name: json.loads(it.read_text()) for it in tmp_path.glob("*/result.json")}
    worse, better = sorted(results, key=lambda name: results[name]["eval_metrics"]["reward"])
    assert results[worse]["eval_loss"] > results[better]["eval_loss"]
    assert json.loads((tmp_path / "sweep.json").read_text())["best"] == better


def test_the_recipe_runs(flags, tmp_path):
    rows = [{"question": f"Calculate {number} + 1.", "answer": str(number + 1)} for number in range(12)]
    own = {name: flags[name] for name in ("base_model", "cache_dir")}
    recipe = ROOT / "recipes" / "grpo_arithmetic.yaml"
    result = qlora_dist.finetune(dataset=rows, config=recipe, output_dir=tmp_path, max_steps=2, **own)
    assert result.status == "finished" and "rewards/final_number/mean" in result.eval_metrics
    assert len((tmp_path / "completions.jsonl").read_text().splitlines()) == 2 * 4 * 8


@pytest.mark.exhaustive
def test_the_example_on_the_engine_learns(llama, tmp_path, monkeypatch, capsys):
    script = ROOT / "examples" / "engine_grpo.py"
    assert len(script.read_text().splitlines()) < 100
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "Say 7.", "answer": 7}])
    sizes = (
        "--batches 12 --num_generations 128 --max_completion_length 4 --num_iterations 2 --learning_rate 2e-2"
    )
    monkeypatch.setattr(sys, "argv", [script.name, llama, rows, str(tmp_path / "adapter"), *sizes.split()])
    runpy.run_path(str(script))["engine"].close()
    rewards = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    assert (
        rewards[-1] > 3 * max(rewards[:2]) and (tmp_path / "adapter" / "adapter_model.safetensors").exists()
    )
