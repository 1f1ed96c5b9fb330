import pytest

from tests.launch.network import two_hosts
from tests.ranks import train


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("net")) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def long_run(base):
    """Long enough to be caught in the middle. With dropout, only an exact resume ends the same."""
    return {**base, "max_steps": 30, "lora_dropout": 0.1, "eval_steps": 30}


@pytest.fixture(scope="session")
def unbroken(long_run, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), 2, **long_run, strategy="fsdp").succeeded()
