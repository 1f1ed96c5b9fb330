"""The real llama.cpp writes and serves the file."""

import json

import pytest

from qlora_dist.export.gguf.server import serving
from tests.export.gguf.conftest import ANSWERS, RUNS
from tests.ranks import Job, as_argv

pytestmark = pytest.mark.slow


def export(before=None, env=None, **flags):
    return Job(["export", *as_argv(**flags)], before=before, env=env).wait()


@pytest.mark.parametrize("name", RUNS)
def test_a_chat_client_gets_the_trained_answers_and_they_stop(llama_cpp, trained, tmp_path, name):
    target = tmp_path / "gguf"
    outcome = export(adapter=trained(name), output_dir=target).succeeded()
    print(outcome.console, (target / "Modelfile").read_text())
    assert "Warning" not in outcome.console
    assert sorted(it.name for it in target.iterdir()) == ["Modelfile", "export.json", "model-q8_0.gguf"]
    found = json.loads((target / "export.json").read_text())
    assert found["prompts"] == found["same_answers"] == found["stopped"] == len(ANSWERS)
    assert found["moved_by_export"] < 0.02 < 0.5 < found["moved_by_fine_tune"]
    with serving(llama_cpp.server, target / "model-q8_0.gguf", 512) as server:
        for prompt, answer in ANSWERS.items():
            asked = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 20}
            [choice] = server.ask("/v1/chat/completions", asked)["choices"]
            assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (answer, "stop")
