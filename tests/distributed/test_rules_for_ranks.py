"""What keeps one run the same on any layout, watched from inside real ranks."""

import functools
import gc
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import reference as plain
from tests import tiny
from tests.families import save_family
from tests.ranks import start_training, train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def append(folder, value):
    with Path(folder, f"rank-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        file.write(json.dumps(value) + "\n")


def read(folder, rank):
    return [json.loads(line) for line in (folder / f"rank-{rank}.jsonl").read_text().splitlines()]


def record_collectives(folder):
    from qlora_dist.training.trainer import Trainer

    def recorded(method):
        def run(self):
            with torch.profiler.profile(record_shapes=True) as profile:
                figures = method(self)
            trace = folder / f"trace-{os.getpid()}.json"
            profile.export_chrome_trace(str(trace))
            calls = [
                it for it in json.loads(trace.read_text())["traceEvents"] if it["name"].startswith("c10d::")
            ]
            for call in sorted(calls, key=lambda it: it["ts"]):
                append(folder, [call["name"], call["args"]["Input Dims"], call["args"]["Input type"]])
            return figures

        return run

    Trainer.train_step = recorded(Trainer.train_step)


@pytest.mark.parametrize(
    ("strategy", "lora_r"),
    sweep([("fsdp", 4), ("fsdp", 0), ("zero3", 4), ("zero2", 4)], usual=[("fsdp", 4), ("zero3", 4)]),
)
def test_a_rank_with_only_fillers_issues_the_same_collectives(base, tmp_path, strategy, lora_r):
    flags = {**base, "global_batch_size": 1, "max_steps": 2, "dtype": "bfloat16", "lora_r": lora_r}
    # Or a frozen base would stay gathered from the start-up check on.
    flags |= {"gradient_checkpointing": True} if (strategy, lora_r) == ("fsdp", 4) else {}
    outcome = train(
        tmp_path / "run",
        2,
        **flags,
        strategy=strategy,
        before=functools.partial(record_collectives, tmp_path),
    )
    assert "ranks idle" in outcome.succeeded().console
    calls = read(tmp_path, 0)
    assert calls == read(tmp_path, 1)
    assert any("allgather" in name for name, *_ in calls) and any("reduce" in name for name, *_ in calls)


def record_reductions(folder):
    reduce = dist.ProcessGroup.allreduce

    def recorded(group, tensors, *args, **kwargs):
        append(folder, [str(tensors[0].dtype), tensors[0].numel()])
        return reduce(group, tensors, *args, **kwargs)

    dist.ProcessGroup.allreduce = recorded


@pytest.mark.parametrize("strategy", sweep(["ddp", "fsdp", "zero2"], usual=["fsdp"]))
def test_gradients_are_reduced_in_float32(base, tmp_path, strategy):
    flags = {**base, "dtype": "bfloat16", "max_steps": 2, "save_strategy": "no", "strategy": strategy}
    outcome = train(
        tmp_path / "run", 2, **flags, before=functools.partial(record_reductions, tmp_path)
    ).succeeded()
    _test_of_the_fabric, *large = [call for call in read(tmp_path, 0) if call[1] > 100]
    assert {dtype for dtype, _ in large} == {"torch.float32"}
    if strategy != "zero2":
        # Once an update and in one buffer, though each rank has two micro-batches. The start-up check takes two.
        assert large == [["torch.float32", sum(tensor.numel() for tensor in outcome.weights.values())]] * 4


def with_little_memory():
    from qlora_dist.runtime.device import Device

    Device.memory = 1


@pytest.mark.exhaustive
def test_with_too_little_memory_the_run_warns_and_takes_the_smallest_plan(base, tmp_path):
    outcome = train(tmp_path, 3, **base, before=with_little_memory).succeeded()
    assert outcome.console.index("won't fit") < outcome.console.index("Running fsdp")
    assert "2 blocks checkpointed" in outcome.console and "adapters sharded" in outcome.console
    plain.train_plainly(base).check(outcome)


def record_gathered_bytes(folder):
    """After each forward pass: the bytes of gathered 4-bit weights that are still alive, wherever they are held."""
    import weakref

    from qlora_dist.distributed.zero import ZeroStrategy
    from qlora_dist.memory import step_plan
    from qlora_dist.models import quant_formats

    seen, dequantize, backward, layout = (
        [],
        quant_formats.dequantize,
        ZeroStrategy.backward,
        step_plan.ParallelLayout,
    )

    def watched(packed, state):
        seen.append(weakref.ref(packed.untyped_storage()))
        return dequantize(packed, state)

    def measured(self, *args):
        gc.collect()
        append(folder, sum(storage.nbytes() for storage in {ref() for ref in seen} - {None}))
        backward(self, *args)

    quant_formats.dequantize, ZeroStrategy.backward = watched, measured
    step_plan.ParallelLayout = lambda **choices: layout(**{**choices, "keep_gathered": False})


@pytest.mark.exhaustive
def test_zero3_frees_each_block_without_checkpointing_it(base, tmp_path):
    peaks = []
    for blocks in (4, 16):
        folder = tmp_path / str(blocks)
        flags = {
            **base,
            "base_model": tiny.save_tiny_model(folder / "model", num_hidden_layers=blocks),
            "max_steps": 2,
        }
        watch = functools.partial(record_gathered_bytes, folder)
        train(
            folder / "run", 2, **flags, strategy="zero3", gradient_checkpointing=False, before=watch
        ).succeeded()
        peaks.append(max(read(folder, 0)))
    assert peaks[1] <= peaks[0] <= 2 * 36_864 // 2


def test_neftune_does_not_depend_on_the_micro_batch_or_the_path(base, tmp_path):
    flags = {**base, "neftune_noise_alpha": 15, "max_steps": 3}
    runs = [
        train(tmp_path / "one", **{**flags, "per_device_batch_size": 1}),
        train(tmp_path / "eight", 2, **{**flags, "per_device_batch_size": 8}),
        train(tmp_path / "plain", **flags, fast_path=False),
    ]
    first, *others = (run.succeeded().column("loss") for run in runs)
    assert others == [pytest.approx(first, abs=1e-5)] * 2
    assert first != pytest.approx(plain.train_plainly(flags).losses, abs=1e-3)


def test_rotary_scaling_by_length_is_decided_for_each_example(base, tmp_path):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "rope_theta": 10000.0,
    }
    # The examples have 40 to 74 tokens.
    model = save_family(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=60)
    flags = {**base, "base_model": model, "max_steps": 3}
    runs = [
        train(tmp_path / str(size), **{**flags, "per_device_batch_size": size}).succeeded() for size in (1, 8)
    ]
    assert runs[0].result["fast_path"] and "each example is a micro-batch" in runs[1].console
    assert runs[1].column("loss") == pytest.approx(runs[0].column("loss"), abs=1e-5)


def test_packed_equals_unpacked(base, tmp_path):
    # Either way, one update holds every example.
    flags = {**base, "max_steps": 3, "global_batch_size": 23}
    outcome = train(tmp_path, 2, **flags, packing=True, max_length=200).succeeded()
    plain.train_plainly(flags).check(outcome)


def count_compilations(folder):
    from qlora_dist.training.trainer import Trainer

    update = Trainer.train_step

    def counted(self):
        figures = update(self)
        append(folder, torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return figures

    Trainer.train_step = counted


@pytest.mark.exhaustive
def test_compiling_happens_once_and_changes_no_number_and_no_name(base, tmp_path):
    flags = {**base, "compile": True, "before": functools.partial(count_compilations, tmp_path)}
    # With nothing in its cache, the compiler takes minutes on a slow machine.
    outcome = start_training(tmp_path / "run", **flags).wait(timeout=900).succeeded()
    expected = plain.train_plainly(base)
    expected.check(outcome)
    assert set(outcome.weights) == {
        name.replace(".default", "") for name, p in expected.model.named_parameters() if p.requires_grad
    }
    graphs = read(tmp_path, 0)
    assert 0 < graphs[0] == graphs[3] and "Switched off" not in outcome.console


def traced_only():
    torch.compiler.set_stance(force_backend="eager")


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_traced_blocks_stay_inside_the_sharding_hooks(base, tmp_path, strategy):
    flags = {**base, "max_steps": 2, "warmup_steps": 0, "compile": True, "eval_strategy": "no"}
    outcome = train(tmp_path, 2, **flags, strategy=strategy, before=traced_only).succeeded()
    expected = plain.train_plainly(flags)
    assert "Switched off" not in outcome.console
    assert outcome.column("loss") == pytest.approx(expected.losses, abs=1e-4)
    assert outcome.column("grad_norm") == pytest.approx(expected.grad_norms, abs=1e-4)
