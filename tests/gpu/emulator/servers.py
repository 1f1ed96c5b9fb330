"""Ranks with emulated GPUs. They need a fork server of their own, since the emulator is loaded before torch."""

import contextlib
import functools
import multiprocessing
import os
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch

from tests.gpu import emulator
from tests.gpu.emulator import native

_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(["tests.gpu.emulator.preload"])
_INTERPRETING_SERVER = forkserver.ForkServer()
_INTERPRETING_SERVER.set_forkserver_preload(["tests.gpu.emulator.preload_interpreting"])


@contextlib.contextmanager
def _forking(server=_SERVER):
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        yield


def _use_a_gpu():
    emulator.plug_in(emulator.H100)
    torch.ones(2, device="cuda", requires_grad=True).sum().backward()


@functools.cache
def _find_breakage():
    try:
        native.build()
    except native.EmulatorBroken as error:
        return str(error)
    process = multiprocessing.get_context("forkserver").Process(target=_use_a_gpu)
    try:
        with _forking():
            process.start()
    except (EOFError, OSError):
        return "its fork server ended while it installed the emulator."
    process.join()
    return process.exitcode and f"a first use of the GPU ended with {process.exitcode}."


def require_emulator():
    """Fail the test if the emulator is broken. If the machine can't have one, skip the test, but never in CI."""
    try:
        breakage = _find_breakage()
    except native.EmulatorUnavailable as reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(reason))
    if breakage:
        pytest.fail(
            f"tests/gpu/emulator/ doesn't work with torch {torch.__version__}: {breakage}", pytrace=False
        )


def forking_with_emulator(*, interpreting=False):
    """A context in which tests/ranks.py starts ranks that have the emulator. Each must still `plug_in`."""
    require_emulator()
    return _forking(_INTERPRETING_SERVER if interpreting else _SERVER)
