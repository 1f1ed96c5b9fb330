"""`evaluate --tasks`, against the harness's own `hf` back end on plain transformers and peft."""

import dataclasses
import importlib.util
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, GenerationConfig

import qlora_dist
from tests import harness, ranks, reference, tiny
from tests.harness import metrics, write_task

pytestmark = pytest.mark.slow

TASKS = ["choices", "next_digit", "write", "prose"]
# Some prompts of each task are longer, and `prose` has several windows.
MAX_LENGTH = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"q": it["prompt"], "a": it["completion"].partition("=")[2]} for it in tiny.sums(18, seed=3)]
    asked, shots = rows[:12], rows[12:]
    write_task(
        folder,
        "sum",
        [
            {**it, "options": [it["a"], f"{it['a']}0", "7", "seven"][:: (-1) ** n], "gold": 3 * (n % 2)}
            for n, it in enumerate(asked)
        ],
        shots=[{**it, "options": [it["a"]], "gold": 0} for it in shots],
        output_type="multiple_choice",
        description="Do sums.\n",
        doc_to_text="{{q}}\nSum:",
        doc_to_choice="options",
        doc_to_target="gold",
        num_fewshot=2,
        fewshot_config={"sampler": "first_n"},
        metric_list=metrics("acc", "acc_norm", "acc_mutual_info"),
    )
    write_task(
        folder,
        "even",
        [{**it, "gold": int(it["a"]) % 2} for it in rows],
        output_type="multiple_choice",
        doc_to_text="{{q}} Odd? ",
        target_delimiter="",
        doc_to_choice=["0", "1"],
        doc_to_target="gold",
        metric_list=metrics("acc", "brier_score"),
    )
    group = {"group": "choices", "task": ["sum", "even"], "aggregate_metric_list": metrics("acc")}
    (folder / "choices.yaml").write_text(yaml.safe_dump(group))
    write_task(
        folder,
        "next_digit",
        [{"q": f"{it['q']}{it['a'][0]}", "a": digit} for it in rows[:3] for digit in "0123456789"],
        output_type="loglikelihood",
        doc_to_text="q",
        doc_to_target="a",
        metric_list=metrics("perplexity", "acc"),
    )
    write_task(
        folder,
        "write",
        asked,
        shots=shots,
        doc_to_text="{{q}}\n",
        doc_to_target="a",
        num_fewshot=2,
        generation_kwargs={"until": ["3", "22", "<|im_start|>"], "max_gen_toks": 12, "do_sample": False},
        filter_list=[
            {"name": "whole", "filter": [{"function": "take_first"}]},
            {
                "name": "digits",
                "filter": [{"function": "regex", "regex_pattern": r"(\d+)"}, {"function": "take_first"}],
            },
        ],
        metric_list=metrics("exact_match"),
    )
    write_task(
        folder,
        "prose",
        [{"text": " ".join(it["q"] for it in rows[n : 2 * n + 1])} for n in range(10)],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="text",
        metric_list=metrics("word_perplexity", "bits_per_byte"),
    )
    return folder


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the run, to store scores in."""
    return Path(
        shutil.copytree(trained.folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*"))
    )


@pytest.fixture(scope="module")
def expected(trained, llama, folder):
    """The reference's results, of the adapter and of its base."""
    tokenizer = AutoTokenizer.from_pretrained(llama)
    base = harness.by_hf_back_end(reference.load_base(llama), tokenizer, folder, TASKS, max_length=MAX_LENGTH)
    model = PeftModel.from_pretrained(reference.load_base(llama), trained.folder)
    return harness.by_hf_back_end(model, tokenizer, folder, TASKS, max_length=MAX_LENGTH), base


def flags(folder, tmp_path, tasks=TASKS):
    lines = tmp_path / "lines.jsonl"
    return {"tasks": ",".join(tasks), "include_path": folder, "max_length": MAX_LENGTH, "predictions": lines}


def assert_as_expected(result, tmp_path, own, base):
    lines = harness.read_predictions(tmp_path / "lines.jsonl")
    harness.assert_same_samples(lines, own)
    harness.assert_same_samples(lines, base, of_base=True)
    harness.assert_same_scores(result["scores"], own)
    harness.assert_same_scores(result["scores"], base, "base_score")
    return lines


def test_an_adapter_and_its_base_get_the_results_of_the_hf_back_end(call, run, folder, expected, tmp_path):
    [result] = call("evaluate", adapter=run, **flags(folder, tmp_path))
    lines = assert_as_expected(result, tmp_path, *expected)
    assert {it["metrics"]["acc"] for it in lines if it["task"] == "next_digit"} == {0, 1}
    assert len({it["resps"][0][0] for it in lines if it["task"] == "write"}) > 1
    assert "Prompts lost their first tokens" in call.console and "it/s" not in call.console
    assert (result["quantization"], result["dtype"], result["apply_chat_template"]) == (
        "nf4",
        "float32",
        False,
    )
    assert result["scores"][0]["task"] == "choices"
    for it in result["scores"]:
        assert it["difference"] == pytest.approx(it["score"] - it["base_score"])
        assert it["interval"][0] <= it["difference"] <= it["interval"][1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        {"strategy": "fsdp"},
        {"strategy": "zero3"},
        pytest.param({"strategy": "ddp", "fast_path": False}, marks=pytest.mark.exhaustive),
        pytest.param({"strategy": "zero3", "fast_path": False}, marks=pytest.mark.exhaustive),
        pytest.param({"strategy": "fsdp", "sequence_parallel": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_two_ranks_get_them_too(layout, run, folder, expected, tmp_path):
    outcome = ranks.command("evaluate", 2, adapter=run, **flags(folder, tmp_path), **layout, json=True)
    result = json.loads(outcome.succeeded().stdout)
    assert (result["strategy"], result["world_size"]) == (layout["strategy"], 2)
    assert_as_expected(result, tmp_path, *expected)


@pytest.mark.exhaustive
def test_a_refusal_on_the_harness_rank_ends_both(run):
    outcome = ranks.command("evaluate", 2, adapter=run, tasks="arc_esay")
    assert outcome.codes == [2, 2] and outcome.console.count("Did you mean arc_easy") == 1


@pytest.mark.exhaustive
def test_a_merged_model_is_compared_with_its_base_as_that_was_quantised(
    call, run, folder, expected, tmp_path
):
    [result] = call("evaluate", base_model=run / "merged", **flags(folder, tmp_path))
    assert (result["quantization"], result["base_quantization"]) == ("none", "nf4")
    assert_as_expected(result, tmp_path, *expected)
    assert not list(run.glob("**/task_scores.json"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_two_ranks_load_a_merged_model_and_then_its_base(strategy, run, folder, expected, tmp_path):
    model = {"base_model": run / "merged", "strategy": strategy}
    outcome = ranks.command("evaluate", 2, **model, **flags(folder, tmp_path), json=True)
    assert_as_expected(json.loads(outcome.succeeded().stdout), tmp_path, *expected)


@pytest.mark.exhaustive
def test_a_full_fine_tune_stores_its_scores_and_needs_its_base_only_to_compare(call, base, folder, tmp_path):
    moved = shutil.copytree(base["base_model"], tmp_path / "base")
    whole = {**base, "base_model": moved, "lora_r": 0, "quantization": "none"}
    run = ranks.train(tmp_path / "run", **whole).succeeded().folder
    [result] = call("evaluate", base_model=run, **flags(folder, tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(moved)
    models = [reference.load_base(it, quantization="none") for it in (run, moved)]
    assert_as_expected(
        result,
        tmp_path,
        *(harness.by_hf_back_end(it, tokenizer, folder, TASKS, max_length=MAX_LENGTH) for it in models),
    )
    assert "word_perplexity" in (run / "report.html").read_text()
    tiny.save_tiny_model(moved, seed=1)
    assert "no longer the model" in call("evaluate", 2, base_model=run, tasks="even", include_path=folder)
    shutil.rmtree(moved)
    assert "--compare_base false" in call("evaluate", 2, base_model=run, tasks="even", include_path=folder)
    [alone] = call("evaluate", base_model=run, tasks="even", include_path=folder, compare_base=False)
    assert alone["base_model"] is None


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "more",
    [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [20, 21]}, {"use_dora": True}],
    ids=str,
)
def test_the_base_has_nothing_of_what_else_an_adapter_trained(more, call, llama, folder, tmp_path):
    tokenizer, tasks = AutoTokenizer.from_pretrained(llama), ["even", "write"]
    model = reference.load_base(llama, quantization="none")
    base = harness.by_hf_back_end(model, tokenizer, folder, tasks, max_length=MAX_LENGTH)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **more))
    for tensor in (it for it in model.parameters() if it.requires_grad):
        tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(tmp_path / "adapter")
    own = harness.by_hf_back_end(model, tokenizer, folder, tasks, max_length=MAX_LENGTH)
    [result] = call(
        "evaluate", adapter=tmp_path / "adapter", dtype="float32", **flags(folder, tmp_path, tasks)
    )
    assert_as_expected(result, tmp_path, own, base)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "framing",
    [
        {"apply_chat_template": True, "system_instruction": "Hi."},
        pytest.param({"num_fewshot": 1}, marks=pytest.mark.exhaustive),
        pytest.param(
            {"apply_chat_template": True, "fewshot_as_multiturn": False}, marks=pytest.mark.exhaustive
        ),
    ],
    ids=str,
)
def test_a_bare_model_with_a_bos_token_and_a_repetition_penalty(framing, call, llama, folder, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<|endoftext|>", "{{ bos_token }}" + tiny.CHAT_TEMPLATE
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save_pretrained(model)
    GenerationConfig(repetition_penalty=1.5, eos_token_id=2).save_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert tokenizer.encode("a")[0] == 0
    options = {**framing, "limit": 4, "max_length": 400}
    own = harness.by_hf_back_end(reference.load_base(model), tokenizer, folder, TASKS, **options)
    [result] = call("evaluate", base_model=model, dtype="float32", **flags(folder, tmp_path) | options)
    harness.assert_same_samples(harness.read_predictions(tmp_path / "lines.jsonl"), own)
    harness.assert_same_scores(result["scores"], own)
    assert result["base_model"] is None and {it["base_score"] for it in result["scores"]} == {None}


def test_samples_differ_among_repeats_and_keep_to_top_k(call, llama, tmp_path):
    sampling = {"until": [], "max_gen_toks": 1, "do_sample": True, "temperature": 5.0, "top_k": 3}
    rows = [{"q": "Add 1, 2.", "a": "3"}]
    write_task(
        tmp_path, "draw", rows, doc_to_text="q", doc_to_target="a", repeats=60, generation_kwargs=sampling
    )
    call("evaluate", base_model=llama, dtype="float32", **flags(tmp_path, tmp_path, ["draw"]))
    [line] = harness.read_predictions(tmp_path / "lines.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    logits = reference.load_base(llama)(torch.tensor([tokenizer.encode("Add 1, 2.")])).logits[0, -1]
    likeliest = {tokenizer.decode(it, skip_special_tokens=True) for it in logits.topk(3).indices.tolist()}
    assert len(line["resps"][0]) == 60 and set(line["resps"][0]) == likeliest and len(likeliest) > 1


@pytest.mark.exhaustive
def test_the_python_call_stores_the_scores_and_the_report_shows_them(run, folder, capsys):
    before, state = (run / "report.html").read_text(), random.getstate()
    shared = {"include_path": folder, "system_instruction": "<script>", "apply_chat_template": True}
    qlora_dist.evaluate(run, tasks=["even", "prose"], **shared)
    result = qlora_dist.evaluate(run, tasks="even", **shared)
    assert random.getstate() == state
    stored = json.loads((run / "task_scores.json").read_text())["evaluations"]
    assert [{score["task"] for score in it["scores"]} for it in stored] == [{"prose"}, {"even"}]
    assert stored[1] == dataclasses.asdict(result)
    start, section = (run / "report.html").read_text().split("<!-- tasks -->")
    section, end = section.split("<!-- /tasks -->\n")
    assert start + end == before and "<script>" not in section and "&lt;script&gt;" in section
    score = result.scores[0]
    figures = [f"{score.base_score:.4f}", f"{score.score:.4f}", f"{score.interval[0]:+.4f} to"]
    assert all(it in section and it in result.to_text() for it in figures) and "bits_per_byte" in section
    assert "in the chat template" in result.to_text()


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("task_scores.json", "is left as it is"),
        pytest.param("report.html", "is not the run's", marks=pytest.mark.exhaustive),
        pytest.param(".task_scores.json.partial/x", "can't write to", marks=pytest.mark.exhaustive),
    ],
)
def test_a_users_file_is_kept_and_a_failed_write_only_warns(fault, warning, call, run, folder):
    (run / fault).parent.mkdir(exist_ok=True)
    (run / fault).write_text("<h2>Mine</h2>")
    [result] = call("evaluate", adapter=run, tasks="even", include_path=folder, limit=2, compare_base=False)
    assert result["scores"] and warning in call.console and (run / fault).read_text() == "<h2>Mine</h2>"


@pytest.mark.parametrize(
    ("config", "given", "message"),
    [
        ({}, {"tasks": "mien"}, "Did you mean mine"),
        ({}, {"tasks": "humaneval"}, "--confirm_run_unsafe_code"),
        ({}, {"tasks": "humaneval", "confirm_run_unsafe_code": True}, "--trust_remote_code"),
        ({}, {"tasks": "mmmu_val"}, "has images"),
        ({}, {"include_path": "nowhere"}, "is not a folder"),
        ({}, {"dataset": "rows.jsonl"}, "once for each"),
        ({}, {"tasks": None, "limit": 3}, "applies only to --tasks"),
        ({"unsafe_code": True}, {}, "--confirm_run_unsafe_code"),
        ({"include": "gone.yaml"}, {}, "can't read it"),
        ({"metric_list": metrics("rouge")}, {}, "--trust_remote_code"),
        ({"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}}, {}, "can't be fetched"),
        ({"doc_to_text": "{{question}}"}, {}, "'question' is undefined"),
        ({"generation_kwargs": {"num_beams": 4}}, {}, "num_beams 4"),
        ({"generation_kwargs": {"max_gen_toks": 600}}, {}, "leaves no room"),
        ({}, {"apply_chat_template": True, "chat_template": "{{ raise_exception('No.') }}"}, "refuses"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_load(config, given, message, call, llama, tmp_path):
    write_task(tmp_path, "mine", [{"q": "a"}], **{"doc_to_text": "q", "doc_to_target": "q", **config})
    asked = {name: it for name, it in {"tasks": "mine", "include_path": tmp_path, **given}.items() if it}
    console = call("evaluate", 2, base_model=llama, **asked)
    assert message in console and "Fix:" in console and "Loading" not in console


def test_a_missing_harness_is_refused(call, llama, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "lm_eval" else find_spec(name)
    )
    assert "qlora-dist[tasks]" in call("evaluate", 2, base_model=llama, tasks="arc_easy")
