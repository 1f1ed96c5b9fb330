"""The words and the exit code for an error of the system."""

import errno
import os

import pytest
import torch
from safetensors.torch import save_file

from qlora_dist.errors import InputError
from qlora_dist.runtime.logs import describe_failure


def failure_of(action):
    try:
        action()
    except Exception as error:
        return describe_failure(error, "rank 0 on here")
    raise AssertionError("It worked.")


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (errno.ENOSPC, 1),
        (errno.EDQUOT, 1),
        (errno.EIO, 1),
        (errno.ESTALE, 1),
        (errno.EACCES, 2),
        (errno.EROFS, 2),
    ],
)
def test_a_fault_that_may_pass_is_no_bad_input(number, code):
    def write():
        try:
            raise OSError(number, os.strerror(number))
        except OSError as error:
            raise InputError(f"The cache cannot be written: {error}", "Give another folder.") from None

    failure = failure_of(write)
    assert failure.code == code and os.strerror(number) in failure.message and "\nFix: " in failure.message


def test_a_write_that_fails_gets_a_message_and_no_traceback(tmp_path):
    (tmp_path / "file").touch()
    by_python = failure_of(lambda: (tmp_path / "file/result.json").write_text("{}"))
    by_safetensors = failure_of(lambda: save_file({"a": torch.zeros(1)}, tmp_path / "file/a.safetensors"))
    assert "file/result.json" in by_python.message
    for failure in (by_python, by_safetensors):
        assert failure.code == 1 and "Not a directory" in failure.message and "\nFix: " in failure.message
        assert "Traceback" not in failure.message
