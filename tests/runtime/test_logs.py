"""No line holds a secret, or steers the terminal."""

import logging

import pytest

from qlora_dist.cli import run
from qlora_dist.runtime.logs import hide_secrets, log_to_file, logging_to_console


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("GET https://me:p@ss@hub.example/a@b", "GET https://***@hub.example/a@b"),
        ("s3://key@bucket", "s3://***@bucket"),
        ("/f?X-Amz-Signature=0123abcdef&part=1", "/f?X-Amz-Signature=***&part=1"),
        ("{'authorization': 'Bearer abcdefgh1'}", "{'authorization': 'Bearer ***'}"),
        (f"token hf_{'aB3' * 12}.", "token ***."),
        ("rejected from-the-environment", "rejected ***"),
        ("via http://me:a/b c@proxy:80", "via http://***@proxy:80"),
        ("org/model@main, a@b.example, hf_hub_download, https://hub.example/a?token=1", None),
    ],
)
def test_secrets_are_hidden_and_other_text_stays(monkeypatch, text, shown):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    monkeypatch.setenv("ftp_proxy", "http://me:a/b c@proxy:80")
    assert hide_secrets(text) == (shown or text)


def test_a_traceback_in_the_log_is_cleaned_too(tmp_path):
    address = "".join(["https://me:", "s3cret", "@hub.example"])
    with logging_to_console():
        log_to_file(tmp_path / "log")
        try:
            raise ValueError(address)
        except ValueError:
            logging.getLogger("some.library").exception("Failed")
    logged = (tmp_path / "log").read_text()
    assert "ValueError: https://***@hub.example" in logged and "me:s3cret" not in logged


@pytest.mark.parametrize("command", [["sft", "--config"], ["init"]])
def test_escapes_in_a_files_name_do_not_reach_the_terminal(tmp_path, capsys, command):
    run([*command, str(tmp_path / "a\x1b[2J\x9b\r\u202eb")])
    shown = "".join(capsys.readouterr())
    assert r"a\x1b[2J\x9b\r\u202eb" in shown and not set("\x1b\x9b\r\u202e") & set(shown)
