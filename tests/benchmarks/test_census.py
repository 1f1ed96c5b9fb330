"""The census, for popular architectures that no other test trains. `make census` has all."""

import pytest

from benchmarks.census.page import as_markdown
from benchmarks.census.process import in_own_process
from benchmarks.census.trial import Finding, try_check, try_decoding
from tests.sweeps import sweep

POPULAR = ["deepseek_v32", "glm4_moe", "jamba", "laguna", "llama4_text", "nemotron_h", "qwen2_5_vl"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sweep(POPULAR, usual=["glm4_moe", "nemotron_h"]))
def test_a_popular_architecture_takes_the_fast_step(model_type):
    finding = in_own_process(model_type)
    assert (finding.verdict, finding.switched_off) == ("fast", ()), finding.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", sweep([*POPULAR, "mpt", "gemma3n_text", "longcat_flash"], usual=["glm4_moe"])
)
def test_the_check_on_the_real_model_raises_no_false_alarm_in_any_type(model_type):
    finding = in_own_process(model_type, try_check)
    assert finding.verdict == "passes" and "can't be compared" not in finding.detail, finding.detail
    assert "block 0" in finding.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", sweep([*POPULAR, "mpt", "llama", "gemma3_text", "gpt2"], usual=["llama4_text"])
)
def test_greedy_completions_are_plain_pefts(model_type):
    finding = in_own_process(model_type, try_decoding)
    assert finding.verdict == "passes", finding.detail


@pytest.mark.slow
def test_one_with_its_own_attention_keeps_the_chunked_loss():
    finding = in_own_process("mpt")
    assert (finding.verdict, finding.switched_off) == ("plain", ("packed sequences",)), finding.detail


def test_the_page_counts_only_what_transformers_runs():
    findings = [
        Finding("a", "fast"),
        Finding("b", "plain", "", ("packed sequences",)),
        Finding("c", "not run"),
    ]
    page = " ".join(as_markdown(findings).split())
    assert "runs 2 of them" in page and "1 take the fast path (50%)" in page
    assert "| plain | packed sequences | `b` |" in page
