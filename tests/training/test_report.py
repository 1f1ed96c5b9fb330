"""report.html: what a browser shows of it, and that its answers are the model's own."""

import html
import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from qlora_dist.runtime.logs import escape_control_chars
from qlora_dist.training.report import draw_charts
from tests import reference as plain
from tests import tiny
from tests.ranks import train
from tests.runtime import faults
from tests.training.browser import chromium

pytestmark = pytest.mark.slow

HOSTILE = '</script></pre><img src=x onerror="document.title=1"><!-- {{ 7*7 }} &amp;'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(it => it.textContent)", selector
    )


def answers(folder, when):
    found = re.findall(rf"<h3>{when}</h3>\s*<pre>\n(.*?)</pre>", (folder / "report.html").read_text(), re.S)
    return [html.unescape(text) for text in found]


def test_a_resumed_run_in_a_browser_with_no_network(base, browser, tmp_path):
    rows = [{"prompt": HOSTILE, "completion": "</script><b>bold</b>"}, *tiny.sums(1)]
    flags = {
        **base,
        "eval_dataset": tiny.write_jsonl(tmp_path / "<i>held.jsonl", rows),
        "system_prompt": "</script>",
        "report_prompts": 2,
        "eval_steps": 2,
    }
    folder = tmp_path / "run"
    assert train(folder, **flags, before=faults.stop_in_update(4)).codes == [75]
    browser.get((folder / "report.html").as_uri())
    assert texts(browser, ".status") == ["stopped"] and texts(browser, ".after pre") == []
    first_answers = texts(browser, ".before pre")

    outcome = train(folder, 2, **flags).succeeded()
    browser.get((folder / "report.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.title.endswith(": finished") and texts(browser, "main img, main i, pre *") == []
    assert f"user\n{HOSTILE}<|im_end|>" in texts(browser, ".prompt pre")[1]
    assert texts(browser, ".expected pre") == [rows[1]["completion"], rows[0]["completion"]]
    assert texts(browser, ".before pre") == first_answers != texts(browser, ".after pre")
    assert len(first_answers) == len(texts(browser, ".after pre")) == 2
    assert "<i>held.jsonl: 2 rows" in texts(browser, "#data")[0]
    assert "Resumed after update 3" in texts(browser, "#layout")[0]

    drawn = browser.execute_script("return [...document.querySelectorAll('.chart')].map(it => it.data)")
    columns = [["loss", "eval_loss"], ["learning_rate"], ["grad_norm"], ["tokens_per_s"]]
    assert [[trace["y"] for trace in chart] for chart in drawn[:4]] == [
        [outcome.column(name) for name in names] for names in columns
    ]
    assert drawn[4][0]["y"] == [rank["peak_memory_bytes"] / 2**30 for rank in outcome.result["ranks"]]
    assert (
        len(texts(browser, ".chart .scatterlayer .js-line")) == 5 and len(texts(browser, ".bars .point")) == 4
    )
    assert texts(browser, ".shape-label-text") == ["resumed"] * 4


def test_a_run_with_no_update_and_nothing_held_out_still_has_a_page(base, browser, tmp_path):
    train(tmp_path, **{**base, "eval_dataset": None}, time_limit="0.001s")
    browser.get((tmp_path / "report.html").as_uri())
    assert browser.get_log("browser") == []
    assert "Nothing is held out" in texts(browser, "#data")[0] and "0 of 6updates" in texts(
        browser, ".figure"
    )


def greedy_answers(model, flags):
    """By transformers' own generate, one prompt at a time."""
    tokenizer = AutoTokenizer.from_pretrained(flags["base_model"])
    examples = sorted(plain.encode(flags["base_model"], flags["eval_dataset"]), key=lambda it: it[1])[:3]
    room = 8 + 2 * max(len(ids) - start for ids, start in examples)
    rows = [
        model.eval().generate(ids[None, :start], max_new_tokens=room, do_sample=False)[0, start:]
        for ids, start in examples
    ]
    return [escape_control_chars(tokenizer.decode(row).removesuffix("<|im_end|>")) for row in rows]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "ranks", "extra"),
    [
        ("auto", 1, {"fast_path": False}),
        ("fsdp", 2, {"gradient_checkpointing": True}),
        pytest.param("fsdp1", 2, {}, marks=pytest.mark.exhaustive),
        pytest.param("zero2", 2, {}, marks=pytest.mark.exhaustive),
        ("zero3", 2, {}),
    ],
    ids=str,
)
def test_the_answers_are_plain_transformers_and_leave_the_run_alone(base, tmp_path, strategy, ranks, extra):
    flags = {**base, "max_steps": 3, "report_prompts": 3, "learning_rate": 1e-2}
    outcome = train(tmp_path, ranks, **flags, **extra, strategy=strategy).succeeded()
    plain.train_plainly(flags).check(outcome)
    with torch.no_grad():
        model = plain.load_base(base["base_model"])
        before = greedy_answers(model, flags)
        after = greedy_answers(PeftModel.from_pretrained(model, tmp_path), flags)
    assert answers(tmp_path, "Before") == before != after == answers(tmp_path, "After")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("when", "status", "steps"), [("before", "stopped", 0), ("after", "finished", 6)])
def test_a_stop_while_answering_loses_only_the_answers(base, tmp_path, when, status, steps):
    fault = faults.on_rank(1, faults.in_answering(when, faults.send("SIGTERM")))
    outcome = train(tmp_path, 2, **{**base, "report_prompts": 1}, before=fault)
    assert (outcome.result["status"], outcome.result["steps"]) == (status, steps), outcome.console
    assert (len(answers(tmp_path, "Before")), answers(tmp_path, "After")) == (when == "after", [])
    assert bool(outcome.weights) == (when == "after")


def test_a_distillation_that_samples_keeps_its_held_out_loss_in_the_first_chart():
    lines = [{"step": 1, "loss": 2.0, "completions/mean_length": 5.0}, {"step": 1, "eval_loss": 1.0}]
    (title, chart), *_ = draw_charts(lines, [], [], [], []).items()
    assert (title, [it["y"] for it in chart["data"]]) == ("Loss", [[2.0], [1.0]])
