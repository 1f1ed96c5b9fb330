"""The real step on an emulated GPU with fake tensors, at full width with few blocks. `make plan-trace` has all."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from benchmarks.plan_trace.trace import OWN_ADAPTER, Case, fake_trainer, trace
from benchmarks.random_model import SHAPES
from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.distributed.speeds import Link, MeasuredSpeeds
from qlora_dist.engine.forward import MicroBatch
from tests.gpu.emulator import H100, T4
from tests.gpu.emulator.servers import forking_with_emulator
from tests.ranks import CONTEXT
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

PREFIX = {"examples": 64, "shared": 2000, "own": 100}
CASES = {
    "a supervised prefix": Case("llama3-8b", blocks=3, **PREFIX, supervises_shared=True),
    "a T4": Case("llama3-8b", gib=15, gpu=T4, blocks=3, examples=4),
    "LayerNorm": Case("pythia-6.9b", blocks=3, examples=4),
    "FSDP2, short of memory": Case("llama3-70b", 16, gib=8.5, blocks=3, **PREFIX),
    "a slow network": Case(
        "llama3-70b",
        16,
        gib=9,
        blocks=4,
        examples=16,
        speeds=MeasuredSpeeds(650e12, {16: Link(1e9)}),
        flags={"gradient_checkpointing": True},
    ),
    "inputs on the host, and tiles": Case("llama3-8b", gib=8, blocks=3, examples=1, own=32768),
    "shared rows": Case(
        "llama3-70b",
        8,
        blocks=2,
        examples=1,
        own=32768,
        flags={"sequence_parallel": 8, "gradient_checkpointing": True},
    ),
    "offloaded shards": Case(
        "llama3-70b",
        2,
        blocks=4,
        examples=2,
        own=128,
        flags={"offload": True, "gradient_checkpointing": True},
    ),
    "a hybrid": Case("qwen3.5-9b", blocks=4, examples=1, own=1024),
    "experts and sinks": Case("gpt-oss-20b", blocks=2, examples=1, flags={"lora_targets": "attention"}),
    "many adapted experts": Case("qwen3-30b-a3b", blocks=3, examples=2),
    "FSDP1": Case("llama3-70b", 2, blocks=2, examples=2, flags={"strategy": "fsdp1"}),
    "ZeRO-3": Case("llama3-70b", 2, blocks=2, examples=2, flags={"strategy": "zero3"}),
}


def in_a_fresh_process(function, *arguments):
    with forking_with_emulator(), ProcessPoolExecutor(1, CONTEXT) as process:
        return process.submit(function, *arguments).result(timeout=240)


@pytest.mark.parametrize(
    "name", sweep(CASES, usual=["a supervised prefix", "a T4", "FSDP2, short of memory", "ZeRO-3"])
)
def test_the_plan_is_within_a_tenth_of_the_trace(name):
    result = in_a_fresh_process(trace, CASES[name])
    assert result.plan.fits
    assert result.find_fault() is None, result.explain()


ROLLOUTS = {"generations": 4, "shared": 512, "own": 64, "blocks": 3}


@pytest.mark.parametrize(
    ("case", "replica"),
    [
        pytest.param(Case("llama3-70b", 8, gib=12, examples=8, **ROLLOUTS), "stored", id="FSDP2"),
        pytest.param(Case("llama3-8b", gib=24, examples=4, **ROLLOUTS), "dense", id="one GPU"),
        pytest.param(
            Case("mixtral-8x7b", examples=2, **ROLLOUTS | {"own": 16}),
            None,
            id="experts",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_grpo_takes_what_was_planned_and_frees_what_sampled(case, replica):
    result = in_a_fresh_process(trace, case)
    sampling, training = result.phases
    assert result.plan.fits and result.plan.sampling.replica == replica
    assert result.left_by_sampling <= 0
    assert abs(training.error) < 0.1, training.explain()
    # The room for the graphs' pool and for reading prompts doesn't shrink with the blocks, so it is no tenth here.
    room = sum(sampling.estimate.parts[name] for name in ("cuda_graphs", "activations"))
    assert sampling.peak_bytes <= sampling.planned_bytes <= 1.05 * sampling.peak_bytes + room, (
        sampling.explain()
    )


def taught(student, teacher, prompt=512, **flags):
    flags = {"lmbda": 0, "gradient_checkpointing": True} | flags
    return Case(student, 2, teacher=teacher, blocks=2, examples=2, shared=prompt, own=512, flags=flags)


@pytest.mark.parametrize(
    ("case", "moment"),
    [
        pytest.param(taught("llama3-8b", "llama3-70b", beta=0.5), "the loss", id="a larger teacher"),
        pytest.param(
            taught("llama3-1b", "llama3-70b", 16_000, offload=True),
            "the teacher's pass",
            id="long prompts, offloaded",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            taught("llama3-8b", OWN_ADAPTER),
            "the loss",
            id="one base, one LM head",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_distill_takes_what_was_planned(case, moment):
    """Within less than one more copy of an LM head would add."""
    result = in_a_fresh_process(trace, case)
    assert result.plan.estimate.moment == moment
    assert abs(result.error) < 0.05, result.explain()


@pytest.mark.exhaustive
def test_hsdps_second_gradient_shard_is_in_the_plan():
    """The last micro-batch frees gathered blocks, so there are three."""
    flags = {"strategy": "hsdp", "shard_group_size": 2, "lora_r": 0, "per_device_batch_size": 1}
    result = in_a_fresh_process(trace, Case("llama3-8b", 4, blocks=12, examples=12, own=256, flags=flags))
    assert abs(result.error) < 0.02, result.explain()


def kept_for_the_backward_pass(case, changes):
    """By sixteen examples behind one prefix, and by one example of as many tokens."""
    SHAPES[case.shape] = SHAPES[case.shape] | changes

    def example(own):
        return Example(np.r_[np.arange(400), own], np.r_[np.full(400, IGNORE_LABEL), own])

    answers = np.arange(16 * 10).reshape(16, 10)
    kept = []
    with fake_trainer(case) as (trainer, gpu):
        # The first pass also leaves the base dequantised.
        trainer.engine.model(MicroBatch([example(answers[0])], loss_chunk_tokens=64))
        for examples in ([example(own) for own in answers], [example(answers.ravel())]):
            before = gpu.live_bytes
            log_probs = trainer.engine.model(MicroBatch(examples, loss_chunk_tokens=64, share_prefixes=True))
            kept.append(gpu.live_bytes - before)
            del log_probs
    return kept


WINDOW = {"model_type": "mistral", "sliding_window": 128}


@pytest.mark.parametrize(
    ("shape", "gpu", "changes"),
    [
        pytest.param("llama3-8b", H100, {}, id="variable-length"),
        pytest.param("llama3-8b", T4, {}, id="per-segment"),
        pytest.param("llama3-8b", H100, WINDOW, id="variable-length with a window"),
        pytest.param("llama3-8b", T4, WINDOW, id="per-segment with a window"),
        pytest.param("gemma2-9b", H100, {}, id="soft cap"),
    ],
)
def test_a_shared_prefix_is_kept_once(shape, gpu, changes):
    # A thin MLP, whose activations would otherwise hide attention's.
    changes = changes | {"intermediate_size": 256, "vocab_size": 2048}
    case = Case(shape, gpu=gpu, blocks=2, examples=1, own=16)
    shared, alone = in_a_fresh_process(kept_for_the_backward_pass, case, changes)
    print(f"Sixteen examples keep {shared / alone:.3f} times what one keeps.")
    assert 0 < shared <= 1.2 * alone
