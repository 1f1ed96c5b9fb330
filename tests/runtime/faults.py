"""Faults for the `before=` hook of tests/ranks.py. Each strikes at a fixed point of a run."""

import functools
import itertools
import re
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.forward import LogProbModel
from qlora_dist.runtime import launch
from qlora_dist.training.session import Session
from qlora_dist.training.trainer import Trainer


def deferred(function):
    """Calling `function` gives a picklable action that makes the call later, in a rank."""

    @functools.wraps(function)
    def defer(*args, **kwargs):
        return functools.partial(_call, defer, args, kwargs)

    return defer


def _call(defer, args, kwargs):
    defer.__wrapped__(*args, **kwargs)


@deferred
def together(*actions):
    for action in actions:
        action()


@deferred
def on_rank(rank, action):
    if launch.rank() == rank:
        action()


@deferred
def in_update(number, action, *, micro_batch=0, evaluating=False):
    """Before a micro-batch of update `number`, counted from 1, or of the evaluation after it."""
    pause, count = Trainer.before_pass, itertools.count()

    def pause_after_action(trainer):
        is_training = trainer.engine.model.training
        is_there = is_training != evaluating and trainer.progress.step + is_training == number
        if is_there and next(count) == micro_batch:
            action()
        pause(trainer)

    Trainer.before_pass = pause_after_action


@deferred
def in_loading(action):
    agree, count = Session.check_for_stop, itertools.count()

    def agree_after_action(session, *args):
        if next(count) == 1:
            action()
        return agree(session, *args)

    Session.check_for_stop = agree_after_action


@deferred
def in_answering(when, action):
    """Once the report's completions have begun, `before` or `after` training."""
    answer, calls = EngineCore.sample, iter(("before", "after"))

    def answer_with_action(engine, requests, before_token):
        is_there, count = next(calls) == when, itertools.count()

        def after_action():
            if is_there and next(count) == 1:
                action()
            before_token()

        return answer(engine, requests, after_action)

    EngineCore.sample = answer_with_action


@deferred
def at_file_operation(pattern, action, *, skip=0):
    """Before an operation such as `os.rename SOURCE TARGET` or `open PATH` that matches `pattern`."""
    count = itertools.count()

    def hook(event, args):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            words = " ".join([event, *(str(arg) for arg in args[:2] if isinstance(arg, str | Path))])
            if re.search(pattern, words) and next(count) == skip:
                action()

    sys.addaudithook(hook)


@deferred
def send(name):
    signal.raise_signal(signal.Signals[name])


@deferred
def touch(path):
    Path(path).touch()


@deferred
def throw(error):
    raise error


@deferred
def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


@deferred
def shorten_deadline():
    """Inside `in_update`, so that a busy machine can't trip it earlier."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    trainer = next(it for frame in frames if isinstance(it := frame.f_locals.get("trainer"), Trainer))
    trainer.session.ranks.watchdog._deadline = 1


@deferred
def hang():
    while True:
        time.sleep(60)


@deferred
def assign(module, name, value):
    setattr(sys.modules[module], name, value)


@deferred
def spoil_next_loss():
    forward = LogProbModel.forward

    def forward_once(model, batch):
        LogProbModel.forward = forward
        return forward(model, batch) * torch.nan

    LogProbModel.forward = forward_once


def stop_in_update(number, **where):
    return on_rank(0, in_update(number, send("SIGTERM"), **where))


def kill_in_update(number):
    return in_update(number, send("SIGKILL"))
