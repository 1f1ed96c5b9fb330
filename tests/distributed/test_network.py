"""gloo's interface: by NCCL's variable, or by the route, on two hosts whose own names lead to the loopback."""

import sys

import pytest

from qlora_dist.distributed.rendezvous import select_interfaces
from tests.launch.network import HOSTS, two_hosts
from tests.launch.scripts import ROOT, Script

NAMES = ["lo", "docker0", "eth1", "eth10", "ib0"]
# As a plain srun or DeepSpeed's launcher starts it: with no LOCAL_WORLD_SIZE.
RANK = """
import os
from qlora_dist.distributed.ranks import init_distributed_ranks
for wanted in ("", "^=docker0", "absent", "=eth0"):
    os.environ["NCCL_SOCKET_IFNAME"] = wanted
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
    with init_distributed_ranks(hang_minutes=15) as ranks:
        print("joined", os.environ.pop("GLOO_SOCKET_IFNAME"), ranks.on_node, ranks.gather(ranks.host))
"""
AS_ON_DEBIAN = (
    'printf "127.0.1.1 %s\\n10.77.0.1 node1\\n" "$(hostname)" | sort -u -k 2,2 -s >"$0/hosts"'
    ' && mount --bind "$0/hosts" /etc/hosts && exec "$@"'
)


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("eth", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("ib,eth10", ["eth10", "ib0"]),
        ("^lo,docker", ["eth1", "eth10", "ib0"]),
        ("^=lo,docker,eth1", ["docker0", "eth10", "ib0"]),
        ("=eth", []),
    ],
)
def test_interfaces_are_named_as_for_nccl(pattern, chosen):
    assert select_interfaces(pattern, NAMES) == chosen


@pytest.mark.slow
def test_two_hosts_whose_names_lead_to_the_loopback_connect(tmp_path):
    env = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "node1", "MASTER_PORT": 29500, "PYTHONPATH": ROOT}
    with two_hosts(tmp_path) as network:
        command = ["sh", "-c", AS_ON_DEBIAN, network.private, sys.executable, "-c", RANK]
        scripts = [Script(*network.on(host), *command, RANK=rank, **env) for rank, host in enumerate(HOSTS)]
        for script in scripts:
            console = script.exits_with(0).console
            assert console.count("joined eth0 1 ['node1', 'node2']") == 4
            assert console.count("names no interface") == 1
