"""The model card, and --push_to_hub against a stand-in for the hub on loopback."""

import base64
import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from qlora_dist.checkpoint.hub import _redact_for_upload
from qlora_dist.export.merge import merge_adapter
from tests.models.test_source import use_hub
from tests.ranks import train

pytestmark = pytest.mark.slow

TOKEN = "hf_stand_in_token"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, answer = self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def answer(self, body):
        hub, path = self.server, self.path.partition("?")[0]
        if path == "/api/validate-yaml":
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            is_private = asked.get("private") or asked.get("visibility") == "private"
            hub.is_private.setdefault(f"me/{asked['name']}", is_private)
            return 200, {"url": f"{hub.url}/me/{asked['name']}"}
        name, action = "/".join(path.split("/")[3:5]), path.split("/")[5:6]
        if action == ["preupload"]:
            paths = [file["path"] for file in json.loads(body)["files"]]
            return 200, {
                "files": [{"path": it, "uploadMode": "regular", "shouldIgnore": False} for it in paths]
            }
        if action == ["commit"]:
            if hub.is_full:
                return 403, {"error": "Storage limit reached"}
            lines = list(map(json.loads, body.splitlines()))
            files = [line["value"] for line in lines if line["key"] == "file"]
            hub.deleted = [line["value"]["path"] for line in lines if line["key"] == "deletedFile"]
            hub.commits.append((name, {it["path"]: base64.b64decode(it["content"]) for it in files}))
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return 200, {
            "id": name,
            "private": hub.is_private[name],
            "siblings": [{"rfilename": it} for it in hub.there],
        }

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.is_private, server.commits, server.is_full = {}, [], False
        server.there = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def sign_in(url, cache):
    from huggingface_hub import constants

    use_hub(url, cache)
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = False


def push(hub, base, folder, ranks=1, token=TOKEN, **flags):
    before = functools.partial(sign_in, hub.url, folder.parent / "hub")
    env = {"HF_TOKEN": token, "NO_PROXY": "127.0.0.1"}
    return train(folder, ranks, **{**base, "max_steps": 2}, push_to_hub=True, **flags, before=before, env=env)


def test_the_adapter_and_its_card_go_up_once_and_nothing_that_quotes_the_data(hub, base, tmp_path):
    folder = tmp_path / "sums"
    folder.mkdir()
    for name in ("config.json", "tokenizer.model", "generation_config.json"):
        (folder / name).write_text("the user's own")
    push(hub, base, folder, 2).succeeded()
    ((name, files),) = hub.commits
    assert hub.is_private == {name: True} and name == "me/sums"
    assert set(files) == {
        *("adapter_model.safetensors", "adapter_config.json", "README.md", "qlora_dist.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    changed = {name for name, content in files.items() if content != (folder / name).read_bytes()}
    assert changed == {"adapter_config.json", "qlora_dist.json"}
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] is None
    assert base["base_model"] not in (folder / "report.html").read_text()
    (copy := tmp_path / "downloaded").mkdir()
    for name, content in files.items():
        (copy / name).write_bytes(content)
    assert merge_adapter(copy, tmp_path / "merged", base_model=base["base_model"]).quantization == "nf4"
    assert not any(TOKEN.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "stored", "public"),
    [
        (
            "adapter_config.json",
            {"base_model_name_or_path": f"/home/ada/hub/models--org--model/snapshots/{'a' * 40}"},
            {"base_model_name_or_path": "org/model", "revision": "a" * 40},
        ),
        ("adapter_config.json", {"base_model_name_or_path": "org/model"}, None),
        ("tokenizer_config.json", {"vocab_file": "/home/ada/v.model"}, {"vocab_file": "v.model"}),
        ("config.json", {"text": {"_name_or_path": "../ada/base"}}, {"text": {"_name_or_path": "base"}}),
        (
            "qlora_dist.json",
            {"init_adapter": "ada/sft", "notes": {"first_adapter_path": "/ada/sft"}, "system_prompt": "/a/b"},
            {"init_adapter": "sft", "notes": {"first_adapter_path": "sft"}, "system_prompt": "/a/b"},
        ),
    ],
)
def test_a_config_goes_up_without_local_paths(tmp_path, name, stored, public):
    (tmp_path / name).write_text(json.dumps(stored))
    sent = _redact_for_upload(tmp_path / name)
    assert json.loads(sent) == public if public else sent == tmp_path / name


def test_a_bad_token_is_refused_before_the_weights_load(hub, base, tmp_path):
    outcome = push(hub, base, tmp_path / "run", 2, token="hf_wrong")
    assert outcome.codes == [2, 2] and outcome.console.count("hf auth login") == 1
    assert "Running" not in outcome.console and "hf_wrong" not in outcome.console


def test_a_public_repository_takes_asking(hub, base, tmp_path):
    hub.is_private["me/open"] = False
    refused = push(hub, base, tmp_path / "run", hub_model_id="me/open")
    assert refused.codes == [2] and "is public" in refused.console and not hub.commits
    push(hub, base, tmp_path / "run", hub_model_id="me/open", hub_private_repo=False).succeeded()
    assert [name for name, _ in hub.commits] == ["me/open"]


def test_no_other_model_stays_in_the_repository_and_a_strangers_is_not_touched(hub, base, tmp_path):
    hub.there = ["model.safetensors", "config.json", "README.md", "notes.txt"]
    refused = push(hub, base, tmp_path / "run")
    assert refused.codes == [2] and "no run of ours pushed" in refused.console and not hub.commits
    hub.there.append("qlora_dist.json")
    push(hub, base, tmp_path / "run").succeeded()
    assert hub.deleted == ["config.json", "model.safetensors"]


def test_a_failed_push_is_made_up_for_by_the_same_command(hub, base, tmp_path):
    hub.is_full = True
    failed = push(hub, base, tmp_path / "run")
    assert (
        failed.codes == [1] and "The run is whole" in failed.console and failed.result["status"] == "finished"
    )
    hub.is_full = False
    assert "nothing is trained" in push(hub, base, tmp_path / "run").succeeded().console
    assert len(hub.commits) == 1


def test_a_run_that_fails_its_gate_is_not_pushed(hub, base, tmp_path):
    assert push(hub, base, tmp_path / "run", max_eval_loss=0.01).codes == [3] and not hub.commits


def test_the_card_has_the_figures_no_local_path_and_the_users_text_as_text(base, tmp_path):
    text = "```\n# Heading <script>alert(1)</script>\n````"
    outcome = train(tmp_path, **base, system_prompt=text).succeeded()
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert (
        f"| held-out loss | {outcome.result['eval_loss']:.4f} |" in card.text and "train.jsonl" in card.text
    )
    assert str(tmp_path.parent) not in card.content
    page = MarkdownIt().render(card.text)
    assert "&lt;script&gt;" in page and "<script>" not in page and page.count("<h1>") == 1
