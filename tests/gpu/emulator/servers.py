"""Ranks with emulated cards. They need a fork server of their own, since the emulator is loaded before torch."""

import contextlib
from multiprocessing import forkserver
from unittest import mock

_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(["tests.gpu.emulator.preload"])


@contextlib.contextmanager
def forking_with_emulator():
    """The ranks that tests/ranks.py starts in here have the emulator installed. Each must still `plug_in`."""
    with mock.patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process):
        yield
