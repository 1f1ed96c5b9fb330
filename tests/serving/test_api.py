"""OpenAI's own client against a server in this process."""

import base64
import contextlib
import http.client
import io
import json
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from PIL import Image

import qlora_dist
from qlora_dist.data.render.template import trl_templates
from qlora_dist.generation.sampling import force_token
from qlora_dist.serving import jobs
from tests import ranks, tiny
from tests.serving.server import loaded, serving, user, wait_until
from tests.vision.models import save_seeing_model

pytestmark = pytest.mark.slow

NO_STOP = {"2": -100}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("rain", "rain_now")
]


@pytest.fixture(scope="module")
def server(served_run):
    with loaded(adapter=served_run) as model, serving(model, max_request_mib=0.1) as running:
        yield running


@pytest.fixture(scope="module")
def tool_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    tiny.save_tiny_model(folder, max_position_embeddings=2048)
    shutil.copy(trl_templates()["qwen2_5"], folder / "chat_template.jinja")
    with loaded(base_model=folder) as model, serving(model) as running:
        yield running


@pytest.fixture
def built(monkeypatch):
    """The scheduler's requests that the server makes."""
    requests, make = [], jobs.Request
    monkeypatch.setattr(jobs, "Request", lambda *a, **k: requests.append(it := make(*a, **k)) or it)
    return requests


def script_reply(monkeypatch, server, text):
    ids = [*server.model.tokenizer.encode(text), 2]
    monkeypatch.setattr(jobs, "chain_processors", lambda *_: lambda it, done: force_token(it, ids[len(done)]))


def post(server, body, headers=None, path="/v1/chat/completions"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        body = (
            body if isinstance(body, bytes) else json.dumps({"messages": user("Hi"), "max_tokens": 1} | body)
        )
        connection.request("POST", path, body, {"Content-Type": "application/json"} | (headers or {}))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def generated(**flags):
    outcome = ranks.command("generate", dtype="float32", max_new_tokens=12, json=True, **flags)
    return [json.loads(line) for line in outcome.succeeded().stdout.splitlines()]


def test_greedy_and_seeded_replies_are_those_of_generate(server, served_run, built):
    own_system = [{"role": "system", "content": "Be brief."}, *user("Say <|im_end|> now.")]
    for flags, options in [
        ({"prompt": "Add 1, 2."}, {}),
        ({"messages": own_system, "temperature": 0.8, "seed": 5}, {"temperature": 0.8, "seed": 5}),
    ]:
        [expected] = generated(adapter=served_run, **flags)
        reply = server.chat(flags.get("prompt") or own_system, **options)
        assert server.model.tokenizer.decode(built[-1].prompt) == expected["prompt"]
        assert reply.choices[0].message.content == expected["answer"] != ""
        assert reply.usage.prompt_tokens == len(built[-1].prompt)
    assert "Count." in server.model.tokenizer.decode(built[0].prompt)
    assert built[-1].prompt.count(2) == 2  # The one that the client spelled out is text.


@pytest.mark.exhaustive
def test_a_run_in_alpacas_form_is_served_in_it(base, tmp_path, built):
    flags = base | {"max_steps": 1, "prompt_template": "alpaca"}
    run = ranks.train(tmp_path / "run", **flags).succeeded().folder
    [expected] = generated(adapter=run, prompt="Add 1, 2.")
    with loaded(adapter=run) as model, serving(model) as server:
        assert server.chat().choices[0].message.content == expected["answer"]
        assert "### Response:" in model.tokenizer.decode(built[0].prompt)
        with pytest.raises(openai.BadRequestError, match="takes no conversation"):
            server.chat([*user("a"), {"role": "assistant", "content": "b"}, *user("c")])


@pytest.mark.exhaustive
def test_a_merged_folder_gives_the_runs_replies(served_run, tmp_path):
    ranks.command("merge", adapter=served_run, output_dir=tmp_path / "merged", dtype="float32").succeeded()
    [expected] = generated(adapter=served_run, prompt="Add 1, 2.")
    with loaded(base_model=tmp_path / "merged") as model, serving(model) as server:
        assert server.chat().choices[0].message.content == expected["answer"]


def test_a_stream_adds_up_to_the_whole_response(server):
    options = {
        "n": 3,
        "temperature": 1,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": NO_STOP,
    }
    whole = server.chat(**options)
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage and whole.usage.completion_tokens == 36
    assert len({it.message.content for it in whole.choices}) == 3
    for choice in whole.choices:
        own = [it.choices[0] for it in chunks if it.choices[0].index == choice.index]
        assert "".join(it.delta.content or "" for it in own) == choice.message.content
        assert own[-1].finish_reason == choice.finish_reason == "length"
        tokens = choice.logprobs.content
        assert [it.bytes for it in tokens] == [
            it.bytes for o in own if o.logprobs for it in o.logprobs.content
        ]
        assert b"".join(bytes(it.bytes) for it in tokens).decode(errors="replace") == choice.message.content
        assert all(len(it.top_logprobs) == 2 and it.logprob <= it.top_logprobs[0].logprob for it in tokens)
    assert len({server.chat(temperature=1, logit_bias=NO_STOP).choices[0].message.content for _ in "ab"}) == 2


def test_completions_have_the_engines_log_probabilities(llama):
    with qlora_dist.Engine(llama, dtype="float32") as engine:
        ids = engine.tokenizer.encode("1+2=")
        [samples] = engine.sample([ids], num_samples=2, max_new_tokens=5, top_p=0.9, seed=3)
    with loaded(base_model=llama) as model, serving(model) as server:
        assert [it.id for it in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
        for prompt in ("1+2=", ids):
            reply = server.client.completions.create(
                model="tiny", prompt=prompt, n=2, max_tokens=5, top_p=0.9, seed=3, logprobs=1
            )
            for choice, sample in zip(reply.choices, samples, strict=True):
                assert choice.text == sample.text
                assert choice.logprobs.token_logprobs == pytest.approx(sample.log_probs, abs=1e-4)


def test_a_stop_string_ends_the_decoding(server, monkeypatch, built):
    script_reply(monkeypatch, server, "<think>Hm</think>ab STOP cd")
    reply = server.chat(stop="STOP", max_tokens=50)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
        "Hm",
        "ab ",
        "stop",
    )
    assert reply.usage.completion_tokens == len(built[0].token_ids) == 24


def test_bias_and_penalties_change_the_tokens(server):
    a, b = server.model.tokenizer.encode("ab")
    options = {"logit_bias": {a: 100, b: 80}, "max_tokens": 16}
    assert server.chat(**options).choices[0].message.content == "a" * 16
    assert set(server.chat(**options, frequency_penalty=2).choices[0].message.content) == {"a", "b"}


def test_a_response_format_is_enforced(server, tmp_path):
    def ask(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
        return server.chat(response_format=wanted, n=4, temperature=1, seed=0, max_tokens=250)

    for choice in ask(CITY).choices:
        jsonschema.validate(json.loads(choice.message.content), CITY)
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.lstrip()[0] == "{"
    (tmp_path / "city.json").write_text(json.dumps(CITY))
    for reference in ((tmp_path / "city.json").as_uri(), f"http://127.0.0.1:{server.port}/v1/models"):
        with pytest.raises(openai.BadRequestError, match="schema"):
            ask({"$ref": reference})


def test_a_call_is_parsed_and_its_result_goes_back(tool_server, monkeypatch, built):
    call = '<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n</tool_call>'
    script_reply(monkeypatch, tool_server, f"One moment.\n{call}\n{call}")
    options = {"model": "tiny", "tools": TOOLS, "max_tokens": 200}
    with tool_server.client.chat.completions.stream(messages=user("Rain?"), **options) as stream:
        [choice] = stream.get_final_completion().choices
    message = choice.message
    assert (message.content, choice.finish_reason) == ("One moment.", "tool_calls")
    assert [(it.function.name, it.function.arguments) for it in message.tool_calls] == [
        ("rain", '{"city": "Oslo"}')
    ] * 2
    results = [{"role": "tool", "tool_call_id": it.id, "content": "Yes"} for it in message.tool_calls]
    reply = tool_server.chat([*user("Rain?"), message, *results], parallel_tool_calls=False, **options)
    assert len(reply.choices[0].message.tool_calls) == 1
    prompt = tool_server.model.tokenizer.decode(built[-1].prompt)
    assert f"One moment.\n{call}\n{call}" in prompt and json.dumps(TOOLS[1]) in prompt
    assert tool_server.chat(tool_choice="none", **options).choices[0].message.tool_calls is None
    assert "rain_now" not in tool_server.model.tokenizer.decode(built[-1].prompt)


@pytest.mark.parametrize("name", [None, "rain_now"])
def test_a_required_call_is_made_and_fits_its_schema(tool_server, name):
    wanted = {"type": "function", "function": {"name": name}} if name else "required"
    reply = tool_server.chat(tools=TOOLS, tool_choice=wanted, n=3, temperature=1, seed=0, max_tokens=300)
    for choice in reply.choices:
        [call] = choice.message.tool_calls
        assert choice.message.content is None and call.function.name in (
            [name] if name else ["rain", "rain_now"]
        )
        jsonschema.validate(json.loads(call.function.arguments), CITY)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with pytest.raises(openai.BadRequestError, match="strict"):
        tool_server.chat(tools=strict)


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff", 400, "UTF-8"),
        (b"[]", 400, "object"),
        (b"[" * 50_000, 400, "nested"),
        (b" " * 110_000, 413, "--max_request_mib"),
        ({"model": "other"}, 404, "tiny"),
        ({"top_k": 5}, 400, "top_k is not supported"),
        ({"store": True}, 400, "store is not supported"),
        ({"n": 129}, 400, "128"),
        ({"n": True}, 400, "integer"),
        ({"temperature": float("inf")}, 400, "temperature"),
        ({"stop": [""]}, 400, "stop"),
        ({"stop": "\n", "response_format": {"type": "json_object"}}, 400, "cut the JSON"),
        ({"logit_bias": {"272": 1}}, 400, "vocabulary"),
        ({"top_logprobs": 1}, 400, "logprobs"),
        ({"max_tokens": 500}, 400, "context_length_exceeded"),
        ({"messages": user("a" * 600)}, 400, "context_length_exceeded"),
        ({"messages": user("a" * 60_000)}, 400, "characters"),
        ({"messages": []}, 400, "messages"),
        ({"messages": user(None)}, 400, "content"),
        ({"messages": user("\ud800")}, 400, "U+D800"),
        ({"messages": user("\ufdd5-1\ufdd6")}, 400, "U+FDD5"),
        ({"messages": [*user("a"), {"role": "assistant", "content": "b"}]}, 400, "last message"),
        (
            {"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]},
            400,
            "images is not supported",
        ),
        ({"messages": user([image_part("a.png")])}, 400, "data URL"),
        ({"messages": user([image_part("data:image/png;base64,AAAA")])}, 400, "takes no images"),
        ({"tools": TOOLS}, 400, "would drop the tools"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, body, status, words):
    found, response = post(server, body)
    assert found == status and words in json.dumps(response)
    assert response["error"].keys() == {"message", "type", "param", "code"}


def test_other_routes_and_token_ids_are_checked(server):
    assert post(server, {}, path="/v1/embeddings")[0] == 404
    for prompt in ([5, -1], [272], [], ""):
        assert post(server, json.dumps({"prompt": prompt}).encode(), path="/v1/completions")[0] == 400


def test_without_a_key_a_browsers_request_is_refused(server):
    assert post(server, {}, {"Host": f"localhost:{server.port}"})[0] == 200
    assert post(server, {}, {"Host": "localhost.test"})[0] == 403
    assert post(server, {}, {"Content-Type": "text/plain"})[0] == 415


def test_a_key_is_required_under_any_name(llama):
    with loaded(base_model=llama) as model, serving(model, api_key="sesame") as server:
        for given, status in [("", 401), ("Bearer sesam", 401), ("Bearer \xe9", 401), ("Bearer sesame", 200)]:
            assert post(server, {}, {"Authorization": given, "Host": "box.test"})[0] == status


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_and_its_row(llama, monkeypatch, built, stream):
    has_left = threading.Event()
    monkeypatch.setattr(
        jobs, "chain_processors", lambda *_: lambda it, _: has_left.wait(120) and force_token(it, 70)
    )
    with loaded(base_model=llama) as model, serving(model, max_requests=1) as server:
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                body = json.dumps({"messages": user("Hi"), "stream": stream})
                connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
                wait_until(lambda: built)
                assert post(server, {})[0] == 429
            wait_until(lambda: post(server, {"n": 0})[0] == 400)
        finally:
            has_left.set()
        assert post(server, {})[0] == 200
    assert built[0].finish_reason == "abort" and len(built[0].token_ids) <= 1


def test_a_request_that_fails_in_a_batch_fails_alone(server, monkeypatch, built):
    options = {"logit_bias": NO_STOP, "max_tokens": 40}
    expected = server.chat(**options).choices[0].message.content
    chain, is_running = jobs.chain_processors, threading.Event()

    def fail_in_company(logits, done):
        is_running.set()
        wait_until(lambda: len(built) == 3)
        if built[2].token_ids:
            raise RuntimeError("broken")
        return force_token(logits, 70)

    monkeypatch.setattr(jobs, "chain_processors", lambda *given: chain(*given) or fail_in_company)
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(lambda: list(server.chat(max_tokens=400, stream=True)))
        assert is_running.wait(120)
        assert server.chat(**options).choices[0].message.content == expected
        with pytest.raises(openai.APIError, match="failed while it was decoded"):
            failing.result()


@pytest.mark.exhaustive
def test_images_are_seen_as_by_generate_and_then_forgotten(tmp_path, monkeypatch, built):
    folder, scratch = tmp_path / "model", tmp_path / "scratch"
    save_seeing_model(folder, "qwen2_5_vl")
    urls = []
    for colour in ("red", "blue"):
        Image.new("RGB", (60, 40), colour).save(content := io.BytesIO(), "PNG")
        (tmp_path / f"{colour}.png").write_bytes(content.getvalue())
        urls.append(f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}")
    rows = [{"messages": user([image_part(it), {"type": "text", "text": "What?"}])} for it in urls]
    with monkeypatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path / "cache"))
        expected = generated(base_model=folder, dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert expected[0]["answer"] != expected[1]["answer"]
    scratch.mkdir()
    with loaded(base_model=folder) as model, serving(model) as server, ThreadPoolExecutor(4) as pool:
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        short = pool.submit(server.chat, rows[0]["messages"], max_tokens=2)
        replies = pool.map(lambda row: server.chat(row["messages"]).choices[0].message.content, rows * 2)
        assert list(replies) == [it["answer"] for it in expected] * 2 and short.result()

        named = {"type": "text", "text": f"<img>{tmp_path / 'blue.png'}</img><image>"}
        server.chat(user([image_part(urls[0]), named]), max_tokens=1)
        assert len({it for it in built[-1].prompt if it < 0}) == 1
        for url in (str(tmp_path / "red.png"), f"http://127.0.0.1:{server.port}/a.png", urls[0][:60]):
            with pytest.raises(openai.BadRequestError):
                server.chat(user([image_part(url)]))
        wait_until(lambda: not model.image_store and not any(scratch.iterdir()))
