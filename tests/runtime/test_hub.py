"""An outage of the hub exits with 1, and the user's own mistake with 2. The hub is a stand-in on loopback."""

import functools
import logging
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from qlora_dist.checkpoint.hub import prepare_hub_repo
from qlora_dist.config.data import DatasetSpec
from qlora_dist.config.settings import RunSettings
from qlora_dist.data.read.sources import resolve_source
from qlora_dist.errors import ExplainedError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import describe_failure, log_to_file, logging_to_console
from tests.models.test_source import Handler, hub, sharded, source, use_hub  # noqa: F401
from tests.ranks import Job, as_argv, free_port
from tests.sweeps import sweep

TASKS = {
    "model": lambda: source("org/model").config,
    "data set": lambda: resolve_source(DatasetSpec("org/rows")),
    "push": lambda: prepare_hub_repo(RunSettings(push_to_hub=True, hub_model_id="org/new")),
}


@pytest.fixture
def server(hub, monkeypatch):  # noqa: F811
    """The hub's client retries at once."""
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
    monkeypatch.setattr(Handler, "do_POST", Handler.do_GET, raising=False)
    return hub


def failure_of(task):
    with pytest.raises(ExplainedError) as raised:
        task()
    return describe_failure(raised.value, "rank 0 on here")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("status", "code"), [(429, 1), (500, 1), (503, 1), (0, 1), (401, 2), (403, 2)])
def test_only_the_users_own_mistake_exits_with_2(server, task, status, code):
    server.outage[""] = status
    failure = failure_of(TASKS[task])
    assert failure.code == code and ("the hub is busy or out of reach" in failure.message) == (code == 1)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("offline", "code"), [(False, 1), (True, 2)])
def test_a_refused_connection_is_an_outage_and_offline_mode_is_none(
    server, monkeypatch, tmp_path, task, offline, code
):
    use_hub(f"http://127.0.0.1:{free_port()}", tmp_path / "hub", offline, monkeypatch.setattr)
    assert failure_of(TASKS[task]).code == code


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "model-00002"])
def test_a_file_that_an_outage_withholds_is_not_taken_to_be_absent(server, name):
    server.outage[name] = 503
    model = source("org/model")
    failure = failure_of(lambda: (model.tokenizer, model.weight_files()))
    assert failure.code == 1 and name in failure.message


def test_a_model_in_the_cache_outlasts_an_outage(server, caplog):
    first = source("org/model")
    template = first.tokenizer.chat_template
    files = first.weight_files()
    server.outage[""] = 0
    again = source("org/model")
    assert (again.tokenizer.chat_template, again.weight_files()) == (template, files)
    assert again.file("never_asked_for.json") is None and "is taken to have no such file" in caplog.text


def test_a_password_in_the_endpoint_is_in_no_line_of_a_retried_download(
    server, monkeypatch, tmp_path, capsys
):
    use_hub(server.url.replace("://", "://me:s3cret@"), tmp_path / "hub", set_value=monkeypatch.setattr)
    server.outage[""] = 503
    # As the library's own, which prints past ours.
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    with logging_to_console():
        log_to_file(tmp_path / "rank-0.log")
        message = failure_of(TASKS["model"]).message
    for text in (capsys.readouterr().err, (tmp_path / "rank-0.log").read_text()):
        assert "://***@127.0.0.1" in text and "s3cret" not in text + message


def use_own_cache(url, folder):
    use_hub(url, folder / f"hub-{launch.rank()}")


@pytest.mark.slow
@pytest.mark.parametrize("command", sweep(["sft", "evaluate"], usual=["sft"]))
def test_a_job_asks_for_the_revision_once_and_every_node_keeps_the_answer(
    server, base, tmp_path, monkeypatch, command
):
    own = {"base_model": "org/model", "max_steps": 1, "merge": True}
    flags = as_argv(**base | own, output_dir=tmp_path / "out")
    before = functools.partial(use_own_cache, server.url, tmp_path)
    Job([command, *flags], 2, nodes=[[], []], before=before).wait().succeeded()
    asked = [request for request in server.requests if "/resolve/main/" in request[1]]
    assert asked == [(method, "/org/model/resolve/main/config.json") for method in ("HEAD", "GET")]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for rank in range(2):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"hub-{rank}"))
        assert source("org/model").weight_files()
