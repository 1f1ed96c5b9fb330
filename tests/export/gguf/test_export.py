"""The real llama.cpp writes and serves the file."""

import dataclasses
import functools
import json
import os
import signal

import gguf
import psutil
import pytest
from transformers import AutoTokenizer

from qlora_dist.export import gguf as job
from qlora_dist.export.llama_cpp import (
    ExportFailed,
    GgufCheckResult,
    LlamaCppTools,
    LlamaServerClient,
    report_gguf_check,
    start_llama_server,
)
from tests.export.gguf.conftest import ANSWERS, save_model
from tests.ranks import command
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", sweep(["plain", "rslora", "added_tokens", "no_chat"], usual=["plain"]))
def test_a_chat_client_gets_the_trained_answers_and_they_stop(llama_cpp, trained, tmp_path, name):
    target = tmp_path / "gguf"
    outcome = command("export", adapter=trained(name), output_dir=target).succeeded()
    assert "Warning" not in outcome.console
    assert sorted(it.name for it in target.iterdir()) == ["Modelfile", "export.json", "model-q8_0.gguf"]
    found = json.loads((target / "export.json").read_text())
    assert found["prompts"] == found["same_answers"] == found["stopped"] == len(ANSWERS)
    assert found["moved_by_export"] < 0.02 < 0.5 < found["moved_by_fine_tune"]
    with start_llama_server(llama_cpp.server, target / "model-q8_0.gguf", 512) as server:
        for prompt, answer in ANSWERS.items():
            asked = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 20}
            [choice] = server.request_json("/v1/chat/completions", asked)["choices"]
            assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (answer, "stop")


def damage_the_first_type():
    """In the rank: as if q8_0 were too coarse."""
    check, moves = job.check_gguf_file, iter([0.9])
    job.check_gguf_file = lambda *it: dataclasses.replace(check(*it), moved_by_export=next(moves, 0))


@pytest.mark.exhaustive
def test_by_default_a_type_that_loses_the_fine_tune_gives_way_to_a_finer(llama_cpp, trained, tmp_path):
    target = tmp_path / "gguf"
    command("export", adapter=trained("rslora"), output_dir=target, before=damage_the_first_type).succeeded()
    assert sorted(it.name for it in target.iterdir()) == ["Modelfile", "export.json", "model-f16.gguf"]
    assert "model-f16.gguf" in (target / "Modelfile").read_text()


def damage_the_file(fault):
    """In the rank: as a faulty converter would."""
    write = LlamaCppTools.convert_to_gguf

    def damaging(self, model, target, kind):
        write(self, model, target, kind)
        fields = gguf.GGUFReader(target, "r+").fields
        if fault == "template":
            text = fields["tokenizer.chat_template"].parts[-1]
            text[:] = list(text.tobytes().replace(b"'<|im_start|>assistant", b"'<|im_start|>Assistant"))
        elif fault == "tokenizer":
            fields["tokenizer.ggml.pre"].parts[-1][:] = list(b"falcon")
        else:
            fields["tokenizer.ggml.eos_token_id"].parts[-1][0] = 5

    LlamaCppTools.convert_to_gguf = damaging


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("rslora", "template", "chat template gives another prompt"),
        ("own_stop", "stop", "doesn't stop at <empty_output>"),
        pytest.param("rslora", "tokenizer", "tokenizer gives other tokens", marks=pytest.mark.exhaustive),
    ],
)
def test_a_damaged_file_fails_the_check_and_nothing_is_left(llama_cpp, trained, tmp_path, name, fault, cause):
    before = functools.partial(damage_the_file, fault)
    outcome = command("export", adapter=trained(name), output_dir=tmp_path / "gguf", before=before)
    assert outcome.codes == [1] and cause in outcome.console, outcome.console
    assert not list(tmp_path.iterdir())


def terminate_during_the_check(noted):
    """In the rank: as a scheduler would."""

    def terminate(*_, **__):
        noted.write_text(str(*(it.pid for it in psutil.Process().children() if "llama" in it.name())))
        os.kill(os.getpid(), signal.SIGTERM)

    LlamaServerClient.tokenize = terminate


@pytest.mark.exhaustive
def test_a_terminated_export_leaves_no_file_and_no_server(llama_cpp, trained, tmp_path):
    before = functools.partial(terminate_during_the_check, tmp_path / "server")
    flags = {"adapter": trained("rslora"), "output_dir": tmp_path / "gguf", "gguf_type": "F16"}
    assert command("export", **flags, before=before).codes == [75]
    assert list(tmp_path.iterdir()) == [tmp_path / "server"] and not psutil.pid_exists(
        int((tmp_path / "server").read_text())
    )


def test_a_completion_that_is_not_utf8_is_named_and_part_of_a_character_is_passed_over(
    llama_cpp, tmp_path, monkeypatch
):
    model = save_model(tmp_path / "model", "instruct")
    *_, last_byte = AutoTokenizer.from_pretrained(model).encode("鑫")
    llama_cpp.convert_to_gguf(model, tmp_path / "model.gguf", "f16")
    ask, forced = LlamaServerClient.request_json, {"logit_bias": [[last_byte, 1e4]]}
    monkeypatch.setattr(
        LlamaServerClient,
        "request_json",
        lambda self, path, body=None: ask(self, path, body and body | forced),
    )
    with start_llama_server(llama_cpp.server, tmp_path / "model.gguf", 512) as server:
        assert server.next_token_probs([5, 600]) == {}
        assert not server.stops_at([5, 600], last_byte)
        with pytest.raises(ExportFailed, match="bytes that are not UTF-8"):
            server.generate([5, 600], 4)


def test_without_llama_cpp_it_says_how_to_install_it_before_any_work(tmp_path):
    outcome = command("export", adapter="nowhere", output_dir=tmp_path / "gguf", env={"PATH": os.devnull})
    assert outcome.codes == [2] and "conda-forge llama.cpp" in outcome.console
    assert not list(tmp_path.iterdir())


def findings(lost, learned):
    counts = dict.fromkeys(("prompts", "same_answers", "stopped", "stopped_when_trained"), 3)
    return GgufCheckResult(**counts, moved_by_export=lost, moved_by_fine_tune=learned)


def test_a_loss_is_weighed_against_what_the_fine_tune_did(caplog):
    report_gguf_check(findings(0.05, 0.6), "q4_k_m")
    assert "is lost" not in caplog.text
    report_gguf_check(findings(0.05, 0.1), "q4_k_m")
    assert "much of the fine-tune is lost" in caplog.text and "--gguf_type q6_k" in caplog.text
    with pytest.raises(ExportFailed, match="even as f16"):
        report_gguf_check(findings(0.4, 0.6), "f16")
