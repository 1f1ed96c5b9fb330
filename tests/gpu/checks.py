"""What every run on a GPU must show."""

import importlib.util

import pytest

needs_deepspeed = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed isn't installed"
)

# How far two devices' rounding may take a run apart: in its losses, and as a share of the gradient's norm.
TOLERANCES = {"bfloat16": (1e-2, 2e-2), "float16": (3e-3, 1e-2)}
# The host waits for the gradient's norm, and for the loss that it logs.
SYNCS_IN_AN_UPDATE = 2
# These two updates of a bundle have 10 examples and 3, and so different numbers of micro-batches.
WATCHED_UPDATES = (2, 3)


def assert_same_run(outcome, on_cpu):
    loss, norm = TOLERANCES[on_cpu.result["dtype"]]
    assert on_cpu.result["device"] == "cpu"
    assert outcome.column("loss") == pytest.approx(on_cpu.column("loss"), abs=loss, rel=0), "other losses"
    assert outcome.column("grad_norm") == pytest.approx(on_cpu.column("grad_norm"), rel=norm), "other norms"
    assert outcome.result["eval_loss"] == pytest.approx(on_cpu.result["eval_loss"], abs=loss, rel=0)
    for field in ("dtype", "steps", "tokens", "skipped_updates"):
        assert outcome.result[field] == on_cpu.result[field]


def assert_whole_fast_step(outcome):
    assert (outcome.result["device"], outcome.result["fast_path"]) == ("cuda", True), outcome.console
    assert "Switched off" not in outcome.console, "a kernel was switched off"


def assert_few_syncs(outcome, *, expected=SYNCS_IN_AN_UPDATE, excused=()):
    """`excused` names the libraries whose own syncs aren't counted."""
    for update in WATCHED_UPDATES:
        syncs = {
            place: count
            for place, count in outcome.events.syncs(update).items()
            if not any(f"/{library}/" in place for library in excused)
        }
        assert sum(syncs.values()) == expected, f"host syncs in update {update}: {syncs}"
