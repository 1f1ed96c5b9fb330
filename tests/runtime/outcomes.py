"""What tests of interrupted runs assert again and again."""

import torch

_TIMINGS = ("tokens_per_s", "matrix_rate_share", "waiting_share", "peak_memory_bytes")
_RESULT = ("status", "steps", "skipped_updates", "train_loss", "eval_loss", "best_eval_loss", "tokens")


def assert_same_run(outcome, unbroken):
    """Bit for bit, and with each step once in the metrics."""
    outcome.succeeded()
    assert _figures(outcome) == _figures(unbroken)
    assert unbroken.weights
    torch.testing.assert_close(outcome.weights, unbroken.weights, rtol=0, atol=0)


def _figures(outcome):
    lines = [
        {name: value for name, value in line.items() if name not in _TIMINGS} for line in outcome.metrics
    ]
    return lines, {name: outcome.result[name] for name in _RESULT}


def assert_stopped(outcome, reason, steps):
    assert set(outcome.codes) == {75}, outcome.console
    result = outcome.result
    assert (result["status"], result["stop_reason"], result["steps"]) == ("stopped", reason, steps)
    assert (outcome.folder / f"checkpoint-{steps}").is_dir() == (steps > 0)
    assert not outcome.weights


def assert_fails_with(outcome, code, *words, traceback=False):
    """One message on the console, and that exit code from every rank that wasn't killed."""
    assert {own for own in outcome.codes if own >= 0} == {code}, outcome.console
    assert sum(line.startswith("Error: ") for line in outcome.console.splitlines()) == 1, outcome.console
    assert outcome.console.count("Traceback") == traceback, outcome.console
    for word in words:
        assert word in outcome.console


def contents(folder):
    """Every file of a run but its logs."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log")
    return {path.relative_to(folder): path.read_bytes() for path in paths if not path.name.startswith(".")}


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
