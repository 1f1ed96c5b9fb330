"""The census, for popular architectures that no other test trains. `make census` has all."""

from unittest import mock

import pytest

from benchmarks.census import __main__ as census
from benchmarks.census.findings import Finding, Outcome
from benchmarks.census.page import as_markdown
from benchmarks.census.process import in_own_process
from benchmarks.census.trial import try_check, try_decoding
from tests.sweeps import sweep

POPULAR = ["deepseek_v32", "glm4_moe", "jamba", "laguna", "llama4_text", "nemotron_h", "qwen2_5_vl"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sweep(POPULAR, usual=["glm4_moe"]))
def test_a_popular_architecture_takes_the_fast_step(model_type):
    finding = in_own_process(model_type)
    assert (finding.verdict, finding.switched_off) == ("fast", ()), finding.detail
    assert finding.uses["sampling"].verdict == finding.uses["GRPO"].verdict == "passes", finding.uses
    assert not finding.is_fault, finding.uses


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*POPULAR, "mpt", "gemma3n_text", "longcat_flash"])
def test_the_check_on_the_real_model_raises_no_false_alarm_in_any_type(model_type):
    finding = in_own_process(model_type, try_check)
    assert finding.verdict == "passes" and "can't be compared" not in finding.detail, finding.detail
    assert "block 0" in finding.detail


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*POPULAR, "mpt", "llama", "gemma3_text", "gpt2"])
def test_greedy_completions_are_plain_pefts(model_type):
    finding = in_own_process(model_type, try_decoding)
    assert finding.verdict == "passes", finding.detail


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sweep(["roberta", "bart", "bloom"], usual=["roberta"]))
def test_one_with_its_own_positions_or_attention_is_packed_and_sampled_right(model_type):
    finding = in_own_process(model_type)
    assert (finding.verdict, finding.switched_off) == ("fast", ()), finding.detail
    assert finding.uses["sampling"].verdict == finding.uses["GRPO"].verdict == "passes", finding.uses
    assert "uncached" not in finding.uses["sampling"].detail


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sweep(["recurrent_gemma", "zamba2"], usual=["recurrent_gemma"]))
def test_one_whose_cache_or_padding_changes_its_output_samples_without_them(model_type):
    finding = in_own_process(model_type)
    assert not finding.is_fault, finding.uses
    assert finding.uses["sampling"].verdict == finding.uses["GRPO"].verdict == "passes"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_one_that_cannot_be_packed_keeps_the_chunked_loss():
    finding = in_own_process("roformer")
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


def test_the_page_lists_only_the_uses_that_do_not_pass_and_counts_a_common_refusal():
    def finding(name, sampling):
        refusal = Outcome(
            "refused", f"transformers has no class for {name}, so nothing could load /a/{name}."
        )
        return Finding(name, "fast", uses={"sampling": Outcome(sampling), "reward head": refusal})

    page = as_markdown([finding("a", "wrong"), *(finding(f"b{it}", "passes") for it in range(20))])
    assert "20 pass sampling, 0 pass reward head" in " ".join(page.split())
    assert page.splitlines()[-2:] == [
        "| reward head | refused | transformers has no class for it | 21 types |",
        "| sampling | wrong |  | `a` |",
    ]


def test_the_page_names_the_types_that_sample_with_no_cache():
    findings = [
        Finding(name, "fast", uses={"sampling": Outcome("passes", f"{method}, in place")})
        for name, method in (("a", "uncached"), ("b", "padded"))
    ]
    assert as_markdown(findings).endswith("with no KV cache | `a` |\n")


def test_a_census_goes_on_from_its_results_and_an_earlier_fault_still_fails_it(tmp_path, monkeypatch):
    tried = []

    def try_it(model_type, trial):
        tried.append(model_type)
        return Finding(model_type, "fast", uses={"GRPO": Outcome("crash" if len(tried) == 1 else "passes")})

    monkeypatch.setattr(census, "in_own_process", try_it)
    monkeypatch.setattr(census, "CLASSES", dict.fromkeys("abc"))
    monkeypatch.setattr(census, "CONTEXT", mock.Mock())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    argv = ["--jobs", "1", "--results", str(tmp_path / "results"), "--write", str(tmp_path / "page")]
    assert census.main([*argv, "b"]) == census.main(argv) == 1
    assert tried == ["b", "a", "c"] and "| GRPO | crash |  | `b` |" in (tmp_path / "page").read_text()
    assert census.main([*argv, "b"]) == 0 and "`a`, `b`, `c`" in (tmp_path / "page").read_text()
