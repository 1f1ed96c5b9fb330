"""Families whose export needs more than Llama's, judged by the real server against plain peft."""

import pytest

from benchmarks.census.gguf import GGUF_FAMILIES, try_gguf
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


# Qwen2 needs its own tokenizer from the hub.
@pytest.mark.parametrize("family", sweep([it for it in GGUF_FAMILIES if it != "qwen2"], usual=["phi3"]))
def test_the_served_file_gives_the_probabilities_of_plain_peft(llama_cpp, family):
    finding = try_gguf(family)
    assert finding.verdict == "passes", finding.detail
