"""Two torchrun nodes that share no disk train, are killed, and resume."""

import contextlib
import shutil

import psutil
import pytest

from tests.launch.network import HOSTS
from tests.launch.scripts import LAUNCH, Script, assert_same_run, logged_steps
from tests.ranks import as_argv

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_killed_nodes_resume_from_the_newest_checkpoint_on_either_disk(network, long_run, unbroken):
    folders = {"output_dir": network.private / "out", "cache_dir": network.private / "cache"}
    command = [LAUNCH / "torchrun.sh", "fsdp", *as_argv(**long_run | folders, save_steps=3, resume="never")]
    env = {"NODES": ",".join(HOSTS), "NPROC_PER_NODE": 1, "TMPDIR": network.private}
    nodes = [Script(*network.on(host), *command, **env) for host in HOSTS]
    first, second = (network.disk(host) / "out" for host in HOSTS)
    nodes[0].wait_until(lambda: logged_steps(first) >= 7)

    ranks = network.ranks().values()
    for rank in ranks:
        rank.suspend()
    assert logged_steps(first) < long_run["max_steps"]
    assert list(first.glob("checkpoint-*")) and list(second.glob("checkpoint-*"))
    # The first node comes back with its checkpoints gone.
    for checkpoint in first.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()

    for node in nodes:
        assert "Restart 1 of 3" in node.exits_with(0).console
    assert "from the disk of rank 1" in nodes[0].console
    assert_same_run(first, unbroken)
    assert (first / "adapter_model.safetensors").read_bytes() == (
        second / "adapter_model.safetensors"
    ).read_bytes()
    assert not list(network.private.iterdir())
