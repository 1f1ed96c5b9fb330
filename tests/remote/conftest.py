import pytest

from tests.ranks import train
from tests.remote.s3 import s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    """This process is led to it too."""
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    yield server
    server.relay.bytes_per_second = server.relay.on_upload = None


@pytest.fixture(scope="session")
def flags(base):
    return {**base, "save_steps": 1, "eval_steps": 2}


@pytest.fixture(scope="session")
def unbroken(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **flags).succeeded()
