"""Rewards and tools that the tests name as FILE.py:FUNCTION. They are written as for TRL."""

import asyncio
import json
import os
import re
import signal
import time
from pathlib import Path


def letters(completions, **_):
    return [len(re.findall("[a-z]", it)) / (1 + len(it)) for it in completions]


async def digits(completions, number, log_extra, log_metric, **_):
    """Of two rows in three."""
    await asyncio.sleep(0.001)
    log_extra("row", number)
    log_metric("digits/calls", 1)
    return [
        len(re.findall("[0-9]", it)) if row % 3 else None for it, row in zip(completions, number, strict=True)
    ]


def letters_of_odd_rows(completions, number, **_):
    return [it * (row % 2) for it, row in zip(letters(completions), number, strict=True)]


def recorded(prompts, completion_ids, trainer_state, **_):
    with Path(os.environ["RECORD"]).open("a") as file:
        print(json.dumps([trainer_state.global_step, prompts[0], completion_ids]), file=file)
    return [0] * len(prompts)


def constant(completions, **_):
    return [0.5] * len(completions)


def _swallowing_everything():
    try:
        time.sleep(1000)
    except:  # noqa: E722
        return [0.0] * 4


FAULTS = {
    "raises": lambda: {}["key"],
    "exits": lambda: exit(0),
    "sleeps": lambda: time.sleep(1000),
    "holds the GIL": lambda: re.fullmatch("(a+)+", "a" * 64 + "!"),
    "hides the interrupt": _swallowing_everything,
    "waits": lambda: asyncio.sleep(1000),
    "too few": lambda: [1.0],
    "nan": lambda: [1.0, float("nan"), 0.0, 0.0],
    "infinite": lambda: [1.0, float("inf"), 0.0, 0.0],
    "text": lambda: ["1"] * 4,
    "nothing": lambda: None,
}


def fragile(completions, number, trainer_state, **_):
    """`letters`, but for the fault that the environment names, on one row of the third update."""
    if (
        (fault := os.environ.get("FAULT"))
        and trainer_state.global_step == 2
        and number[0] == int(os.environ["ROW"])
    ):
        return FAULTS[fault]()
    return letters(completions)


def with_alarm(completions, **_):
    """As math-verify limits its own time."""
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.alarm(0)
    return letters(completions)


def look(key: str) -> str:
    """Looks a key up.

    Args:
        key: A letter.
    """
    if key != "a":
        raise KeyError("no")
    return "7<|im_end|>"


def looked(completions, completion_ids, **_):
    assert all(message["role"] in ("assistant", "tool") for it in completions for message in it)
    return [float(any(message["content"].startswith("7<") for message in it[1:2])) for it in completions]
