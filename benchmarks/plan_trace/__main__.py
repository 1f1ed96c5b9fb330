"""The traces in docs/memory.md. Exits 1 if the plan is off. It needs g++ and the CPU build of torch.

python -m benchmarks.plan_trace [WORD ...] [--explain]

Each run takes two updates on one rank, and its peak includes loading. The plan chooses its micro-batch and
checkpointed blocks. Reading and quantising the weights, the start-up check and the other ranks are mocked,
and all experts get equally many tokens. bitsandbytes' kernels allocate only their results, and
cuda_kernels.py has what attention and RMSNorm allocate. There is one stream, so a tensor is free as soon as
it is dropped.

In grpo and distill, every completion gets its full length from made-up tokens, without Triton. Sampling and
training are each compared with their own estimate in the second update, and sampling may leave nothing
behind, with the garbage collector off. Its estimate is the higher because it allows for a second CUDA graph,
and for prompts that are read while the KV cache is full.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.gpu import emulator

emulator.install()

from benchmarks.plan_trace.trace import GIB, OWN_ADAPTER, Case, Phase, Trace, trace  # noqa: E402

PREFIX = {"examples": 64, "shared": 2000, "own": 100}
FSDP1 = {"strategy": "fsdp1"}
ZERO3 = {"strategy": "zero3"}
# Where a micro-batch holds one or two examples, more of them would only repeat it.
CASES = [
    Case("llama3-8b"),
    Case("llama3-8b", **PREFIX),
    Case("llama3-8b", gib=24, examples=4),
    Case("llama3-8b", gib=24, **PREFIX),
    Case("llama3-70b", 2, examples=4),
    Case("llama3-70b", 2, **PREFIX),
    Case("llama3-70b", 16),
    Case("llama3-70b", 16, **PREFIX),
    Case("llama3-70b", 2, examples=4, flags=FSDP1),
    Case("llama3-70b", 2, **PREFIX, flags=FSDP1),
    Case("llama3-70b", 16, flags=FSDP1),
    Case("llama3-70b", 16, **PREFIX, flags=FSDP1),
    Case("llama3-8b", gib=15, gpu=emulator.T4, examples=2),
    Case("pythia-6.9b", gib=24, examples=2),
    Case("llama3-70b", 16, flags=ZERO3),
    Case("llama3-8b", gib=15, gpu=emulator.T4, **PREFIX),
    Case("gemma2-9b", gib=40, examples=2, own=6000),
    Case("mixtral-8x7b", gib=48, examples=2),
    Case("qwen3-30b-a3b", gib=48, examples=2),
    Case("qwen3.5-9b", gib=16, examples=1, own=8192),
    Case("gpt-oss-20b", gib=16, examples=1, flags={"lora_targets": "attention"}),
    Case("gemma4-e4b", gib=24, examples=1),
    Case("llama3-8b", 8, flags={"lora_r": 0, "quantization": "none"}, own=8192, examples=24),
    Case("llama3-70b", 2, gib=24, examples=2, flags={"lora_r": 8}),
    Case("llama3-405b", 8, gib=40, examples=8, flags={"lora_r": 8}),
    Case("llama3-8b", gib=24, examples=1, own=65_536),
    Case("llama3-8b", examples=1, own=500_000),
    Case("llama3-70b", 8, examples=2, own=131_072),
]
ROLLOUTS = {"generations": 8, "shared": 512, "own": 512}
GRPO_CASES = [
    Case("llama3-8b", gib=24, **ROLLOUTS),
    Case("llama3-70b", 8, **ROLLOUTS),
    Case("llama3-8b", gib=24, examples=8, **ROLLOUTS | {"own": 2048}, flags={"beta": 0.04, "top_p": 0.95}),
    Case("llama3-8b", examples=4, **ROLLOUTS),
]
ANSWERS = {"examples": 16, "shared": 512, "own": 512}
DISTILL_CASES = [
    Case("llama3-8b", 2, gib=48, teacher="llama3-70b", **ANSWERS, flags={"lmbda": 1}),
    Case("llama3-8b", 2, gib=48, teacher="llama3-70b", **ANSWERS, flags={"lmbda": 0}),
    Case("llama3-8b", gib=24, teacher=OWN_ADAPTER, **ANSWERS, flags={"lmbda": 1}),
]
DISTILL_COLUMNS = (
    "student",
    "teacher",
    "gpus",
    "`--lmbda`",
    "micro-batch",
    "checkpointed",
    "sampling: plan, trace, GiB",
    "training: plan, trace, GiB",
    "error of the peak",
)
GRPO_COLUMNS = (
    "model",
    "gpus",
    "prompt + completion tokens",
    "completions",
    "replica",
    "at once",
    "sampling: plan, trace, GiB",
    "training: plan, trace, GiB",
    "error of the peak",
)
COLUMNS = (
    "model",
    "gpus",
    "strategy",
    "shared + own tokens",
    "examples",
    "micro-batch",
    "checkpointed",
    "plan, GiB",
    "trace, GiB",
    "error",
)


def name_cells(case: Case) -> list[str]:
    model = case.shape + (", every weight" if case.flags.get("lora_r") == 0 else "")
    model += ", attention" if "lora_targets" in case.flags else ""
    model += ", r 8" if case.flags.get("lora_r") == 8 else ""
    gpus = f"{case.gpus} x {case.gib} GiB" + (", T4" if case.gpu is emulator.T4 else "")
    strategy = case.flags.get("strategy", "fsdp" if case.gpus > 1 else "single")
    return [model, gpus, str(strategy), f"{case.shared:,} + {case.own:,}", str(case.examples)]


def grpo_name_cells(case: Case) -> list[str]:
    model, gpus, _, tokens, _ = name_cells(case)
    flags = "".join(f", {name} {value}" for name, value in case.flags.items())
    return [f"{model}, grpo{flags}", gpus, tokens, f"{case.examples} x {case.generations}"]


def grpo_figure_cells(result: Trace) -> list[str]:
    sampling = result.plan.sampling
    assert sampling
    return [
        str(sampling.replica),
        f"{sampling.rows} of {sampling.work.sequences}",
        *map(phase_cell, result.phases),
        f"{result.error:+.1%}",
    ]


def phase_cell(phase: Phase) -> str:
    return f"{phase.planned_bytes / GIB:.1f}, {phase.peak_bytes / GIB:.1f} ({phase.error:+.1%})"


def distill_name_cells(case: Case) -> list[str]:
    model, gpus, *_ = name_cells(case)
    return [f"{model}, distill", str(case.teacher), gpus, str(case.flags["lmbda"])]


def distill_figure_cells(result: Trace) -> list[str]:
    phases = list(map(phase_cell, result.phases)) or ["none", phase_cell(result.whole)]
    return [*figure_cells(result)[:2], *phases, f"{result.error:+.1%}"]


def figure_cells(result: Trace) -> list[str]:
    setup = result.setup
    return [
        f"{result.plan.choices.micro_batch_tokens:,}"
        + f" x {setup.sequence_parallel} ranks" * (setup.sequence_parallel > 1),
        f"{result.plan.choices.checkpointed_blocks}"
        + ", offloaded" * setup.offloads_activations
        + ", tiled" * bool(setup.tile_tokens),
        f"{result.planned_bytes / GIB:.1f}",
        f"{result.peak_bytes / GIB:.1f}",
        f"{result.error:+.1%}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Take only the cases whose row has one of these.")
    parser.add_argument("--explain", action="store_true", help="List the largest tensors at each peak.")
    arguments = parser.parse_args()
    faults = []
    for columns, cases, naming, figures in (
        (COLUMNS, CASES, name_cells, figure_cells),
        (GRPO_COLUMNS, GRPO_CASES, grpo_name_cells, grpo_figure_cells),
        (DISTILL_COLUMNS, DISTILL_CASES, distill_name_cells, distill_figure_cells),
    ):
        named = [(" | ".join(naming(case)), case) for case in cases]
        named = [it for it in named if any(word in it[0] for word in arguments.words or [""])]
        if named:
            print(f"\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|", flush=True)
        for name, case in named:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                result = process.submit(trace, case).result()
            print(f"| {name} | {' | '.join(figures(result))} |", flush=True)
            if arguments.explain:
                print(result.explain(), flush=True)
            if fault := result.find_fault():
                faults.append(f"{name}: {fault}")
    print("\n".join(faults), file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
