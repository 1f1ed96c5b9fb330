"""Models by folder and by name. The hub is a stand-in on loopback, with its real status codes."""

import functools
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.utils import hub as transformers_hub

from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import InputError
from qlora_dist.models.source import open_model
from tests.ranks import train


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {"a" * 40: folder}
        self.main = "a" * 40
        self.requests = []
        self.outage = {}
        """For each part of a path, the status that it gets; 0 drops the connection."""
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        failing = [status for part, status in self.server.outage.items() if part in self.path]
        if failing == [0]:
            return
        status, headers, body = (failing[0], {}, b"") if failing else self.answer()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path.startswith("/api/models/org/model"):
            if "/tree/" in path:
                return 200, {}, b"[]"
            return 200, {}, json.dumps({"id": "org/model", "sha": hub.main, "siblings": []}).encode()
        repository, _, rest = path[1:].partition("/resolve/")
        if repository == "org/gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if repository != "org/model":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision, _, name = rest.partition("/")
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not (file := hub.commits[commit] / name).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        body = file.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body

    def log_message(self, *_):
        pass


def use_hub(url, cache, offline=False, set_value=setattr):
    """What HF_ENDPOINT, HF_HUB_CACHE and HF_HUB_OFFLINE do. The library read them when it was imported."""
    set_value(constants, "ENDPOINT", url)
    set_value(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    set_value(constants, "HF_HUB_CACHE", str(cache))
    set_value(constants, "HF_HUB_OFFLINE", offline)
    set_value(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    set_value(hf_api.api, "endpoint", url)
    set_value(transformers_hub, "_hf_api", None)


@pytest.fixture(scope="module")
def sharded(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    shutil.copytree(llama, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(folder, max_shard_size="100KB")
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    with Hub(sharded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        use_hub(server.url, tmp_path / "hub", set_value=monkeypatch.setattr)
        yield server
        server.shutdown()


def source(name, **settings):
    return open_model(ModelSettings(base_model=str(name), **settings))


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("org/gated", None, r"(?s)is gated.*huggingface.co/org/gated.*hf auth login"),
        ("org/missing", None, r"(?s)neither a folder nor a model.*spelling.*HF_TOKEN"),
        ("./no/such/folder", None, "neither a folder nor a model"),
        ("org/model", "v2", r"(?s)no revision v2.*--revision"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_its_fix(hub, name, revision, message):
    with pytest.raises(InputError, match=message):
        _ = source(name, revision=revision).config


def test_config_and_tokenizer_come_without_the_weights(hub):
    model = source("org/model")
    assert model.config.hidden_size == 64
    assert model.tokenizer.eos_token == "<|im_end|>"
    assert not [path for _, path in hub.requests if "safetensors" in path]


def test_a_push_to_the_hub_does_not_mix_two_models(hub, llama, sharded):
    model = source("org/model")
    assert model.config.hidden_size == 64
    hub.main, hub.commits["b" * 40] = "b" * 40, Path(llama)
    assert [path.name for path in model.weight_files()] == sorted(
        p.name for p in sharded.glob("*.safetensors")
    )
    assert [path.name for path in source("org/model").weight_files()] == ["model.safetensors"]


def test_cached_weights_need_no_question_to_the_hub(hub):
    files = source("org/model").weight_files()
    hub.requests.clear()
    assert source("org/model").weight_files() == files
    assert [path for _, path in hub.requests if "/resolve/" in path] == [
        "/org/model/resolve/main/config.json"
    ]


def test_offline_with_the_weights_missing_says_to_download(hub, monkeypatch):
    assert source("org/model").config.hidden_size == 64
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"(?s)isn't in the cache.*hf download org/model"):
        source("org/model").weight_files()


@pytest.mark.slow
def test_two_ranks_download_once_and_then_train_offline(hub, base, sharded, tmp_path):
    def run(folder, ranks, offline):
        before = functools.partial(use_hub, hub.url, tmp_path / "hub", offline)
        flags = {**base, "base_model": "org/model", "max_steps": 2}
        return train(tmp_path / folder, ranks, before=before, **flags).succeeded()

    online = run("online", 2, offline=False)
    fetched = [Path(path).name for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    assert len(fetched) == len(set(fetched))
    assert {path.name for path in sharded.glob("*.safetensors")} <= set(fetched)
    hub.requests.clear()
    assert run("offline", 1, offline=True).column("loss") == pytest.approx(online.column("loss"), abs=1e-5)
    assert hub.requests == []


@pytest.fixture
def copy(sharded, tmp_path):
    return Path(shutil.copytree(sharded, tmp_path / "copy"))


@pytest.mark.parametrize("on_hub", [False, True])
def test_pickled_weights_are_refused(hub, llama, copy, on_hub):
    for path in copy.glob("*.safetensors*"):
        path.unlink()
    torch.save(load_file(Path(llama, "model.safetensors")), copy / "pytorch_model.bin")
    hub.commits[hub.main] = copy
    with pytest.raises(InputError, match="Pickled ones can run code"):
        source("org/model" if on_hub else copy).weight_files()
    assert not [path for _, path in hub.requests if path.endswith(".bin")]


@pytest.mark.parametrize("on_hub", [False, True])
def test_an_adapter_is_not_taken_for_a_model(hub, copy, on_hub):
    (copy / "config.json").rename(copy / "adapter_config.json")
    hub.commits[hub.main] = copy
    with pytest.raises(InputError, match="is an adapter, not a model"):
        _ = source("org/model" if on_hub else copy).config


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"a": ', "not an index"),
        ('{"weight_map": {"a": 3}}', "not an index"),
        ('{"weight_map": {"a": "../other.safetensors"}}', "outside the model's folder"),
        ('{"weight_map": {"a": "lost.safetensors"}}', "has no lost.safetensors"),
    ],
)
def test_a_bad_index_is_explained(copy, index, message):
    (copy / "model.safetensors.index.json").write_text(index)
    with pytest.raises(InputError, match=message):
        source(copy).weight_files()


def test_a_folder_may_start_with_a_tilde(copy, monkeypatch):
    monkeypatch.setenv("HOME", str(copy.parent))
    assert source("~/copy").tokenizer.eos_token == "<|im_end|>"
