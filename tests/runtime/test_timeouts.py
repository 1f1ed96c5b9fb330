"""Only the watchdog ends a wait: no process group has a timeout that could come first."""

import functools
import json
import os

import pytest
import torch
from torch.distributed import distributed_c10d
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.gpu.checks import needs_deepspeed
from tests.ranks import train

pytestmark = pytest.mark.slow


def note_timeouts(note):
    def write(*_):
        backends = [group._get_backend(torch.device("cpu")) for group in distributed_c10d._world.pg_map]
        days = [backend.options._timeout.days for backend in backends]
        note.write_text(json.dumps([days, os.environ.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC")]))

    if os.environ["RANK"] == "0":
        register_optimizer_step_post_hook(write)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [
        {"strategy": "hsdp", "sequence_parallel": 2},
        pytest.param({"strategy": "zero2"}, marks=needs_deepspeed),
        pytest.param({"strategy": "zero3"}, marks=[needs_deepspeed, pytest.mark.exhaustive]),
    ],
    ids=str,
)
def test_every_group_outlasts_the_watchdog(base, tmp_path, flags):
    before = functools.partial(note_timeouts, tmp_path / "note")
    train(
        tmp_path / "run", 2, before=before, **base | flags | {"max_steps": 1, "hang_minutes": 60}
    ).succeeded()
    days, heartbeat = json.loads((tmp_path / "note").read_text())
    assert len(days) > 1 and set(days) == {14}
    assert int(heartbeat) > 60 * 60
