"""Distillation on two GPUs under FSDP: the CPU's run, in which no pass of the teacher waits for the host."""

import pytest

from tests.distill.conftest import completions, teachers  # noqa: F401
from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# No gathered block is kept, and the embeddings and the LM heads are sharded by rows.
SHARDED = {"strategy": "fsdp", "gradient_checkpointing": True}


@pytest.fixture(scope="module")
def variants(base, teachers):  # noqa: F811
    """Updates of 10, 10 and 3 examples, and an evaluation in which both models generate."""
    common = base | {
        "command": "distill",
        "global_batch_size": 10,
        "max_steps": 3,
        "eval_steps": 3,
        "warmup_steps": 0,
        "max_completion_length": 6,
        "eval_metric": "chrf",
        "temperature": 0.8,
    }
    return {
        "larger": common | {"teacher_model": teachers["larger"], "beta": 0.5},
        "adapter": common | {"teacher_model": teachers["adapter"]},
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("teacher", ["larger", "adapter"])
def test_bfloat16_gives_the_run_of_the_cpu_with_no_sync_for_a_micro_batch(gpus, variants, teacher):
    """On the data's answers, since in 16 bits two devices may sample other tokens."""
    flags = variants[teacher] | {"dtype": "bfloat16", "lmbda": 0}
    outcome = gpus.train(2, **flags, **SHARDED).succeeded()
    assert_whole_fast_step(outcome)
    assert_same_run(outcome, gpus.train_on_cpu(**flags))
    assert_few_syncs(outcome)
    assert ("shares the base" in outcome.console) == (teacher == "adapter")
    assert "chrf" in outcome.result["teacher_metrics"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("teacher", ["larger", "adapter"])
def test_float32_samples_and_learns_as_the_cpu_does(gpus, variants, teacher):
    flags = variants[teacher] | {"dtype": "float32", "lmbda": 0.6}
    outcome, on_cpu = gpus.train(2, **flags, strategy="fsdp").succeeded(), gpus.train_on_cpu(**flags)
    assert completions(outcome.folder) == completions(on_cpu.folder) != []
    for name in ("loss", "grad_norm", "eval_loss"):
        assert outcome.column(name) == pytest.approx(on_cpu.column(name), rel=2e-3, abs=1e-5), name
    assert outcome.result["teacher_metrics"] == on_cpu.result["teacher_metrics"]
