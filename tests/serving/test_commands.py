"""`serve` and `chat` as processes."""

import functools
import json
import os
import signal
import socket
import sys

import openai
import psutil
import pytest

from benchmarks.serve_load import MODEL_NAME, run_clients
from qlora_dist.runtime.logs import escape_control_chars
from tests import ranks
from tests.serving.server import user, wait_until

pytestmark = pytest.mark.slow

KEY = "a-key-for-this-test"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive)]
)
def test_32_clients_of_which_a_third_hang_up_and_then_a_signal(llama, number):
    port = ranks.free_port()
    flags = ranks.as_argv(base_model=llama, dtype="float32", port=port, served_model_name=MODEL_NAME)
    job, url = ranks.Job(["serve", *flags], env={"QLORA_DIST_API_KEY": KEY}), f"http://127.0.0.1:{port}/v1"
    try:
        wait_until(lambda: is_listening(port))
        process, resident = psutil.Process(job.processes[0].pid), []
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=direct) as client:
            client.models.list()
            for start in (0, 48):
                counts = run_clients(url, KEY, range(start, start + 48), 32)
                assert counts == {"answered": 32, "hung up": 16, "the same alone": 8}
                resident.append(process.memory_info().rss)
            assert resident[1] - resident[0] < 30 << 20
            stream = client.chat.completions.create(
                model=MODEL_NAME, messages=user("Hi"), n=64, logit_bias={"2": -100}, stream=True
            )
            process.send_signal(number)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        console = job.wait().succeeded().console
    finally:
        job.kill()
    assert KEY not in console and "Traceback" not in console


def test_what_cant_be_served_is_refused_before_the_model_is_looked_for(tmp_path):
    def refusal(world_size=1, **flags):
        outcome = ranks.command("serve", world_size, base_model=tmp_path / "missing", **flags)
        assert set(outcome.codes) == {2}
        return outcome.console

    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "Can't listen on port" in refusal(port=busy.getsockname()[1])
    assert "there is no key" in refusal(host="0.0.0.0", port=0)
    assert "is empty" in refusal(env={"QLORA_DIST_API_KEY": ""}, port=0)
    assert "without a launcher" in refusal(2, port=0)


def type_lines(lines, *, on_terminal=False, reply=None, interrupt_at=None):
    """Runs in the command's process. `reply` is what the model then says, and Ctrl-C comes amid its first."""
    from qlora_dist.generation.sampling import Request, force_token
    from qlora_dist.serving import chat
    from tests.tiny import tiny_tokenizer

    writer, reader = os.openpty() if on_terminal else reversed(os.pipe())
    os.write(writer, "".join(f"{it}\n" for it in lines).encode())
    if not on_terminal:
        os.close(writer)
    sys.stdin = os.fdopen(reader)
    ids, interrupts = [*tiny_tokenizer().encode(reply or ""), 2], [interrupt_at]

    def say(logits, done):
        if len(done) in interrupts:
            interrupts.clear()
            signal.raise_signal(signal.SIGINT)
        return force_token(logits, ids[len(done)])

    if reply:
        chat.Request = functools.partial(Request, logits_processor=say)


@pytest.mark.exhaustive
def test_chat_from_a_pipe_switches_between_the_adapter_and_the_base(served_run, llama):
    flags = {"dtype": "float32", "max_new_tokens": 8}

    def answer(**own):
        return json.loads(ranks.command("generate", json=True, **flags, **own).succeeded().stdout)["answer"]

    first = answer(adapter=served_run, prompt="Hi")
    history = [*user("Hi"), {"role": "assistant", "content": first}, *user("More")]
    second = answer(base_model=llama, system_prompt="Count.", messages=history)
    assert second != answer(adapter=served_run, messages=history)
    lines = ["Hi", "/base", "More", "/adapter", "/clear", "", "Hi", "/exit", "Unread"]
    outcome = ranks.command("chat", adapter=served_run, before=functools.partial(type_lines, lines), **flags)
    assert outcome.succeeded().stdout == escape_control_chars(f"{first}\n{second}\n{first}\n")


def test_chat_on_a_terminal_goes_on_after_ctrl_c_and_after_too_long_a_conversation(llama):
    lines = ["Hi", "a" * 60, "/base", "/clear", "a" * 60, "/exit"]
    typing = functools.partial(type_lines, lines, on_terminal=True, reply="ab\x1b[2Jc", interrupt_at=1)
    outcome = ranks.command(
        "chat", base_model=llama, dtype="float32", max_length=100, before=typing
    ).succeeded()
    assert outcome.stdout == "ab\nab\\x1b[2Jc\n"
    assert "outgrows the context" in outcome.console and "no adapter" in outcome.console
