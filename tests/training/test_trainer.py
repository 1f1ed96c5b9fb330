"""The loop: what callbacks see and may ask for, what it does when memory runs out, and that it calls no one."""

import functools
import json
import os
import re
import sys

import pytest
import torch
from transformers import TrainerCallback

from qlora_dist import cli
from qlora_dist.engine.core import EngineCore
from tests import reference as plain
from tests.ranks import train
from tests.runtime import faults

pytestmark = pytest.mark.slow


class Listener(TrainerCallback):
    """On rank 0 alone, it asks for a checkpoint after the first update and for the end after the fifth."""

    def __getattribute__(self, name):
        def note(args, state, control, model, optimizer, lr_scheduler, logs=None, **_):
            if state.is_world_process_zero:
                assert (args.world_size, args.learning_rate, state.max_steps) == (2, 3e-3, 6)
                assert json.loads(args.to_json_string())["seed"] == 42 and lr_scheduler.optimizer is optimizer
                print(json.dumps([name, state.global_step, sorted(logs or ())]), flush=True)
                control.should_save |= name == "on_step_end" and state.global_step == 1
                control.should_training_stop |= state.global_step == 5

        return note if name.startswith("on_") else super().__getattribute__(name)


def with_a_listener_and_no_network():
    def refuse(event, arguments):
        calls_out = event in ("socket.connect", "socket.getaddrinfo") and "127.0.0.1" not in str(
            arguments[:2]
        )
        if calls_out or (event == "import" and arguments[0] == "trl"):
            os.write(2, f"forbidden: {event} {arguments[:2]}\n".encode())
            raise OSError("This run needs no network.")

    assert "trl" not in sys.modules
    sys.addaudithook(refuse)
    cli.train = functools.partial(cli.train, callbacks=[Listener()])


def test_callbacks_get_every_event_and_all_ranks_obey_them(base, tmp_path):
    outcome = train(
        tmp_path, 2, **base, save_total_limit=0, before=with_a_listener_and_no_network
    ).succeeded()
    assert re.findall("forbidden.*", outcome.console) == []
    events = [json.loads(line) for line in outcome.stdout.splitlines()]
    names = [name.removeprefix("on_") for name, _, _ in events]
    update = ["step_begin", "pre_optimizer_step", "optimizer_step", "step_end", "log"]
    assert names == [
        *("init_end", "train_begin", "epoch_begin", *update, "save", *update * 3),
        *(
            "log",
            "evaluate",
            "save",
            "epoch_end",
            "epoch_begin",
            *update,
            "log",
            "evaluate",
            "save",
            "log",
            "train_end",
        ),
    ]
    assert {"loss", "grad_norm", "learning_rate", "epoch"} <= set(events[names.index("log")][2])
    assert outcome.column("learning_rate") == pytest.approx([0, 3e-3, 2.4e-3, 1.8e-3, 1.2e-3])
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [
        "checkpoint-1",
        "checkpoint-4",
        "checkpoint-5",
    ]
    assert (outcome.result["status"], outcome.result["stop_reason"]) == ("finished", "callback")


@faults.deferred
def hold_at_most(examples, *, after=1):
    """Like a GPU that is too small: after so many micro-batches, a larger one fails, its gradient half added."""
    add_gradient, sizes = EngineCore._backward, []

    def limited(engine, objective, groups, *others):
        sizes.append(len(groups))
        if len(sizes) > after and len(groups) > examples:
            if engine.strategy.can_retry_update:
                add_gradient(engine, objective, groups, *others)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return add_gradient(engine, objective, groups, *others)

    EngineCore._backward = limited


def test_when_one_rank_runs_out_of_memory_all_go_on_leaner_with_the_same_run(base, tmp_path):
    flags = {**base, "per_device_batch_size": None}
    outcome = train(
        tmp_path, 2, **flags, strategy="ddp", before=faults.on_rank(1, hold_at_most(2))
    ).succeeded()
    assert re.search(r"all ranks retry with less: ddp, .* 2 blocks checkpointed", outcome.console)
    plain.train_plainly(base).check(outcome)


@pytest.mark.exhaustive
def test_a_sharded_job_ends_with_flags_that_fit_and_keep_the_run(base, tmp_path):
    flags = {
        **base,
        "per_device_batch_size": None,
        "strategy": "fsdp",
        "before": faults.on_rank(1, hold_at_most(2)),
    }
    failed = train(tmp_path, 2, **flags)
    assert failed.codes == [1, 1] and "rank 1 on" in failed.console and "Traceback" not in failed.console
    advice = re.findall(r"--(\w+) (\w+)", re.search(r"Fix: Add (.*?), and leave", failed.console)[1])
    plain.train_plainly(base).check(train(tmp_path, 2, **flags | dict(advice)).succeeded())


def test_a_run_that_cannot_be_leaner_says_so(base, tmp_path):
    outcome = train(tmp_path, **base, before=hold_at_most(0))
    assert (
        outcome.codes == [1]
        and "can't take less memory" in outcome.console
        and "Traceback" not in outcome.console
    )


@faults.deferred
def compile_wrongly():
    """Right outputs and wrong gradients, as a compiler once gave for the rotary step."""

    def compiled(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        return 1.5 * output - 0.5 * output.detach()

    torch.compile = lambda forward, **_: functools.partial(compiled, forward)


@pytest.mark.exhaustive
def test_a_compiled_block_that_is_wrong_on_one_rank_is_switched_off_on_all(base, tmp_path):
    before = faults.together(faults.on_rank(1, compile_wrongly()), traced_only)
    outcome = train(tmp_path, 2, **base, compile=True, gradient_checkpointing=True, before=before).succeeded()
    assert re.search(r"Switched off --compile: on rank 1 .* gradient differs", outcome.console)
    plain.train_plainly(base).check(outcome)


def traced_only():
    torch.compiler.set_stance(force_backend="eager")


@pytest.mark.parametrize(("epochs", "is_short"), [(1, True), (5, False)])
def test_a_run_whose_epochs_give_few_updates_says_how_to_get_more(base, tmp_path, epochs, is_short):
    outcome = train(tmp_path, **base | {"max_steps": None, "num_epochs": epochs}).succeeded()
    assert ("lower --global_batch_size or raise --num_epochs" in outcome.console) == is_short
