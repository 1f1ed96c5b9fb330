"""Runs with a --remote_dir, and what their tests wait for and assert."""

import time

import pytest

from tests.ranks import Job, as_argv
from tests.runtime import faults

QUICK = faults.together(
    faults.assign("qlora_dist.remote.lease", "LEASE_SECONDS", 1.5),
    faults.assign("qlora_dist.remote.uploader", "FIRST_RETRY_SECONDS", 0.1),
    faults.assign("s3fs.core", "S3_RETRYABLE_ERRORS", ()),
)
"""Shortens the waits, and leaves all retrying to the run."""


def start(s3, folder, ranks=1, *, command="sft", before=None, env=None, nodes=None, **flags):
    return Job(
        [command, *as_argv(output_dir=folder, **flags)],
        ranks,
        env=s3.env | (env or {}),
        before=faults.together(QUICK, *filter(None, [before])),
        folder=folder,
        nodes=nodes,
    )


def run(s3, folder, ranks=1, **options):
    return start(s3, folder, ranks, **options).wait()


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never came"
        time.sleep(0.02)


@faults.deferred
def pause_until(path):
    """Says that it has come here by PATH.reached, and goes on once PATH exists."""
    path.with_suffix(".reached").touch()
    wait_for(path.exists)


def reached(path):
    wait_for(path.with_suffix(".reached").exists)


def assert_same_losses(outcome, unbroken):
    outcome.succeeded()
    assert [it["step"] for it in outcome.metrics] == [it["step"] for it in unbroken.metrics]
    for name in ("loss", "eval_loss"):
        assert outcome.column(name) == pytest.approx(unbroken.column(name), rel=0, abs=1e-5), name
