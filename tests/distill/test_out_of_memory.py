"""A retry after the teacher's pass has run out of memory gives the same run."""

import re

import pytest
import torch

from qlora_dist.engine import teacher
from tests.distill.conftest import assert_same_run, distill
from tests.runtime import faults

pytestmark = pytest.mark.slow


@faults.deferred
def teacher_holds_at_most(tokens):
    """From the second pass on, a larger one fails at the LM head, while any adapter of the teacher's is in place."""
    from_hidden, passes = teacher._HeadRecorder.from_hidden, []

    def limited(recorder, hidden, *others):
        passes.append(len(hidden))
        if len(passes) > 1 and len(hidden) > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return from_hidden(recorder, hidden, *others)

    teacher._HeadRecorder.from_hidden = limited


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["adapter", pytest.param("larger", marks=pytest.mark.exhaustive)])
def test_when_one_ranks_teacher_runs_out_all_go_on_leaner_with_the_same_run(flags, teachers, tmp_path, name):
    flags = flags | {
        "teacher_model": teachers[name],
        "lmbda": 0.6,
        "per_device_batch_size": None,
        "max_steps": 3,
    }
    before = faults.on_rank(1, teacher_holds_at_most(32))
    outcome = distill(tmp_path / "short", 2, **flags, strategy="ddp", before=before)
    assert_same_run(outcome, distill(tmp_path / "ample", **flags).succeeded())
    assert re.search(r"all ranks retry with less: ddp", outcome.console)
