"""Each strategy on GPUs gives the CPU's run, and so does a run that moves between them."""

import functools
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step, needs_deepspeed
from tests.gpu.devices import ARE_REAL
from tests.gpu.emulator import GPU, H100, T4
from tests.ranks import Outcome, as_argv, free_port
from tests.sweeps import sweep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Layout:
    gpu: GPU
    bundle: str
    strategy: str = "single"
    ranks: int = 2
    offload: bool = False
    gpus: int | None = None
    """Fewer than the ranks, if they share."""

    @property
    def dtype(self):
        return "bfloat16" if self.gpu == H100 else "float16"

    @property
    def is_zero(self):
        return self.strategy.startswith("zero")

    @property
    def state_is_offloaded(self):
        """Under FSDP the adapters stay whole, and on the GPU."""
        return self.offload and (self.is_zero or self.bundle == "full")

    def __str__(self):
        words = [self.gpu.name.split()[-1], self.bundle, self.strategy, f"{self.ranks}_ranks"]
        return "-".join(words + ["offload"] * self.offload + ["one_card"] * bool(self.gpus))


def case(layout, *others):
    needs = any(getattr(each, "is_zero", False) for each in (layout, *others))
    name = "-to-".join(map(str, (layout, *others)))
    return pytest.param(layout, *others, id=name, marks=[needs_deepspeed] * needs)


ONE_H100 = Layout(H100, "tokens", ranks=1)
FSDP = Layout(H100, "tokens", "fsdp")
ZERO3_ON_ONE_GPU = Layout(H100, "lora", "zero3", gpus=1)
FSDP_ON_T4 = Layout(T4, "tokens", "fsdp", gpus=1)
ZERO2_ON_T4 = Layout(T4, "tokens", "zero2")
LAYOUTS = [
    ONE_H100,
    Layout(H100, "experts", "ddp"),
    FSDP,
    Layout(H100, "full", "fsdp", offload=True),
    Layout(H100, "experts", "fsdp", ranks=1, offload=True),
    Layout(H100, "tokens", "hsdp", ranks=4),
    Layout(H100, "lora", "fsdp1"),
    Layout(H100, "full", "zero1", offload=True),
    Layout(H100, "tokens", "zero3"),
    ZERO3_ON_ONE_GPU,
    FSDP_ON_T4,
    ZERO2_ON_T4,
    Layout(T4, "experts", "zero3", offload=True),
]
CASES = sweep(map(case, LAYOUTS), usual=[case(FSDP), case(ZERO3_ON_ONE_GPU), case(FSDP_ON_T4)])


@pytest.fixture(scope="module")
def run(gpus, bundles):
    @functools.cache
    def once(layout, resume=None):
        # The product picks an emulated GPU's type by itself. A real GPU is given each type in turn.
        flags = {**bundles[layout.bundle], "dtype": layout.dtype if ARE_REAL else "auto"}
        flags |= {"strategy": layout.strategy.replace("single", "auto"), "offload": layout.offload}
        return gpus.train(layout.ranks, gpu=layout.gpu, count=layout.gpus, resume=resume, **flags)

    return lambda *key: once(*key).succeeded()


def trained_elements(outcome):
    return sum(tensor.numel() for tensor in outcome.weights.values())


@pytest.mark.parametrize("layout", CASES)
def test_a_layout_gives_the_run_of_the_cpu(run, on_cpu, layout):
    outcome = run(layout)
    expected = on_cpu(layout.bundle, layout.dtype)
    assert_whole_fast_step(outcome)
    assert_same_run(outcome, expected)
    assert (outcome.result["strategy"], outcome.result["world_size"]) == (layout.strategy, layout.ranks)
    assert bool(outcome.events.varlen_calls(2)) == (outcome.capability >= (8, 0))

    # Wherever a strategy shards, two ranks share a copy.
    is_split = layout.ranks > 1 and layout.strategy != "ddp"
    splits_base = is_split and layout.strategy not in ("zero1", "zero2")
    splits_state = is_split and (layout.bundle == "full" or layout.strategy not in ("fsdp", "hsdp"))
    whole_base = expected.result["ranks"][0]["base_weight_bytes"]
    steps = outcome.events.last_steps
    for rank, step in zip(outcome.result["ranks"], steps, strict=True):
        assert rank["base_weight_bytes"] / whole_base == pytest.approx(0.5 if splits_base else 1, abs=0.05)
        share = step["state_elements"] / trained_elements(expected)
        assert share == pytest.approx(0.5 if splits_state else 1, abs=0.05)

    own_gpus = [rank % outcome.gpu_count for rank in range(layout.ranks)]
    assert [step["gpu"] for step in steps] == own_gpus
    homes = [["cpu" if layout.state_is_offloaded else f"cuda:{index}"] for index in own_gpus]
    assert [step["state_devices"] for step in steps] == homes
    if layout.ranks > 1:
        assert {"nccl" in step["backend"] for step in steps} == {outcome.gpu_count == layout.ranks}


@pytest.mark.parametrize("layout", CASES)
def test_the_host_waits_no_more_often_for_more_micro_batches(run, layout):
    outcome = run(layout)
    excused = ["deepspeed"] * layout.is_zero
    if layout.bundle == "experts":
        waits = sum(
            count for place, count in outcome.events.syncs(2).items() if "kernels/grouped.py" in place
        )
        # Once in each of two blocks, for each micro-batch of two among this rank's part of ten examples.
        assert waits == 2 * math.ceil(10 / layout.ranks / 2)
        excused.append("qlora_dist/kernels")
    if layout.state_is_offloaded:
        # FSDP waits for each gradient that it adds to one on the host, where the norm is then taken.
        assert_few_syncs(outcome, expected=1, excused=[*excused, "torch/distributed/fsdp"])
    else:
        assert_few_syncs(outcome, excused=excused)
    if layout.strategy == "zero2" and outcome.gpu_count == layout.ranks:
        assert outcome.events.syncs(2).total() == outcome.events.syncs(3).total()


def resumed_from(run, first, layout):
    outcome = run(layout, first.folder / "checkpoint-3")
    assert_whole_fast_step(outcome)
    assert outcome.column("loss")[:3] == first.column("loss")[:3]
    assert not outcome.events.syncs(2), "it began afresh"
    return outcome


@pytest.mark.parametrize(
    ("first", "second"),
    sweep(
        [
            case(FSDP, FSDP),
            case(FSDP, Layout(H100, "tokens", "zero3", ranks=1, offload=True)),
            case(ZERO2_ON_T4, Layout(T4, "tokens", ranks=1)),
        ],
        usual=[case(FSDP, FSDP)],
    ),
)
def test_a_run_resumes_on_any_layout(run, on_cpu, first, second):
    outcome = resumed_from(run, run(first), second)
    assert_same_run(outcome, on_cpu(first.bundle, first.dtype))
    # A real GPU's attention sums its gradients in no fixed order.
    if first == second and not ARE_REAL:
        torch.testing.assert_close(outcome.weights, run(first).weights, rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [case(Layout(H100, "lora", "fsdp1"))])
def test_a_run_of_the_cpu_resumes_on_gpus(run, on_cpu, layout):
    first = on_cpu(layout.bundle, layout.dtype)
    assert_same_run(resumed_from(run, first, layout), first)


@pytest.mark.exhaustive
def test_accelerate_launch_starts_it(bundles, on_cpu, tmp_path):
    launcher = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        "--main_process_port",
        str(free_port()),
    ]
    launcher += ["--config_file", ROOT / "accelerate_configs" / "fsdp.yaml"]
    module = ["-m", "qlora_dist.sft"] if ARE_REAL else ["-m", "tests.gpu.emulator", "sft"]
    flags = as_argv(**{**bundles["lora"], "dtype": "bfloat16"}, output_dir=tmp_path)
    done = subprocess.run([*launcher, *module, *flags], cwd=ROOT, capture_output=True, text=True, timeout=600)
    outcome = Outcome([done.returncode], done.stdout, done.stderr, tmp_path).succeeded()
    expected = on_cpu("lora", "bfloat16")
    assert_whole_fast_step(outcome)
    assert_same_run(outcome, expected)
    assert (outcome.result["strategy"], outcome.result["world_size"]) == ("fsdp", 2)
    assert not [noise for noise in ("No backend of type", "Failed to load") if noise in done.stderr]
    whole_base = expected.result["ranks"][0]["base_weight_bytes"]
    assert all(rank["base_weight_bytes"] < 0.55 * whole_base for rank in outcome.result["ranks"])
