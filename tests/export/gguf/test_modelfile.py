"""The Modelfile of the models for which Ollama takes no template."""

import pytest

from qlora_dist.export.gguf import build_ollama_modelfile

GEMMA = "<|turn>user\n{}<turn|>\n<|turn>model\n"
NEMOTRON = "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n"
LAGUNA = "<system>\n\nSort.\n</system>\n<user>\n{}\n</user>\n<assistant>\n</think>"
ALPACA = "### Instruction:\n{}\n\n### Response:\n"


def written(model_type, prompt, system=None):
    content = build_ollama_modelfile(model_type, lambda it: prompt.format(it[-1]["content"]), system, [], 0)
    return content and content.decode()


@pytest.mark.parametrize(
    ("model_type", "prompt", "system", "renderer", "thinks"),
    [
        ("gemma4_text", GEMMA, None, "gemma4-small", False),
        ("gemma4_text", f"<bos>{GEMMA}<|channel>thought\n<channel|>", None, "gemma4-large", False),
        ("gemma4_text", f"<|turn>system\n<|think|>\nSort.<turn|>\n{GEMMA}", "Sort.", "gemma4-small", True),
        ("nemotron_h", NEMOTRON, None, "nemotron-3-nano", True),
        ("laguna", LAGUNA, "Sort.", "laguna", False),
    ],
)
def test_a_run_in_the_stock_format_names_its_renderer(caplog, model_type, prompt, system, renderer, thinks):
    content = written(model_type, prompt, system)
    assert f"RENDERER {renderer}\n" in content and "TEMPLATE" not in content
    assert ('SYSTEM """Sort."""' in content) == bool(system)
    assert ("--think=false" in caplog.text) != thinks


@pytest.mark.parametrize(
    ("model_type", "prompt", "system"),
    [
        ("gemma4_text", ALPACA, None),
        ("laguna", ALPACA, None),
        ("nemotron_h", "<SPECIAL_11>User\n{}\n<SPECIAL_11>Assistant\n", None),
        ("gemma4_text", f'<|turn>system\nSay "a"<turn|>\n{GEMMA}', 'Say "a"'),
    ],
)
def test_a_run_that_ollama_would_prompt_otherwise_gets_none(caplog, model_type, prompt, system):
    assert written(model_type, prompt, system) is None
    assert "There will be no Modelfile" in caplog.text
    assert "TEMPLATE" in written("llama", prompt, system)
