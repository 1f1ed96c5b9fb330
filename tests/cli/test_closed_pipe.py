"""A command whose reader has gone, as `head -1` does, ends without a word."""

import functools
import os

import pytest

from tests.ranks import Job, as_argv, command, train

pytestmark = pytest.mark.slow


def close_pipes(*descriptors):
    reading, writing = os.pipe()
    os.close(reading)
    for descriptor in descriptors:
        os.dup2(writing, descriptor)


CLOSED_OUTPUT = functools.partial(close_pipes, 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_generate_stops_on_every_rank(base, ranks):
    flags = {name: base[name] for name in ("base_model", "dataset")}
    outcome = command("generate", ranks, **flags, max_new_tokens=1, batch_size=1, before=CLOSED_OUTPUT)
    assert outcome.codes == [141, 0][:ranks]
    assert not any(word in outcome.console for word in ("Traceback", "Error", "Exception"))
    assert f"{8 * ranks} completion(s) reached" in outcome.console  # Of 23.


@pytest.mark.parametrize("words", [["--help"], ["sft", "--help"], ["sft", "--print_config"], ["inspect"]])
def test_any_other_command_is_as_quiet(base, words):
    flags = {name: base[name] for name in ("base_model", "dataset", "cache_dir")}
    outcome = Job([*words, *as_argv(**flags)], before=CLOSED_OUTPUT).wait()
    assert outcome.codes[0] in (0, 141) and "pipe" not in outcome.console.lower()


def test_a_run_outlives_the_reader_of_its_log(base, tmp_path):
    outcome = train(tmp_path, **base | {"max_steps": 1}, before=functools.partial(close_pipes, 1, 2))
    assert outcome.succeeded().result["status"] == "finished"
