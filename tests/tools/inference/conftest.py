import json

import pytest

from qlora_dist.cli import run
from tests import ranks, tiny


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    """A run with a system prompt of its own, on answers so short that it learns to end them; merged too."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [{**row, "completion": row["completion"].partition("=")[2]} for row in tiny.sums(23)]
    dataset = tiny.write_jsonl(tmp_path_factory.mktemp("short") / "train.jsonl", rows)
    flags = {
        **base,
        "dataset": dataset,
        "max_steps": 12,
        "learning_rate": 2e-2,
        "per_device_batch_size": 7,
        "system_prompt": "Sum.",
    }
    outcome = ranks.train(folder, **flags, save_steps=12, eval_steps=12).succeeded()
    assert run(["merge", *ranks.as_argv(adapter=folder, output_dir=folder / "merged", dtype="float32")]) == 0
    return outcome


@pytest.fixture
def call(capsys):
    """Runs a command in this process. Gives its JSON lines, or with an expected failure its messages."""

    def call(name, code=0, **flags):
        capsys.readouterr()
        found = run([name, *ranks.as_argv(**flags, json=True)])
        out, call.console = capsys.readouterr()
        assert found == code, call.console
        return call.console if code else [json.loads(line) for line in out.splitlines()]

    return call
