"""Fine-tune on GSM8K with qlora-dist and with stock TRL, on the same two cores, and judge both alike.

TRL gets the fastest of its settings in a short trial. Ours is stopped halfway, and resumes under another strategy.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.proof import recipe
from benchmarks.proof.judge import judge
from benchmarks.speed.job import Job
from benchmarks.speed.launch import peer_figures
from benchmarks.speed.workloads import read_pairs
from qlora_dist.runtime.device import claim_device
from tests.ranks import as_argv

_CORES = 2
# Ranks, and the micro-batch. Recomputing can only slow a run that fits.
_TRL_CANDIDATES = [(2, 1), (2, 2), (1, 1)]


def start(module: list[str], ranks: int, log: Path) -> subprocess.Popen[bytes]:
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        f"--nproc_per_node={ranks}",
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(_CORES // ranks)}
    with log.open("a") as output:
        command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", *module]
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output)


def train_with_trl(
    model: str, rows: Path, dtype: str, ranks: int, micro_batch: int, folder: Path
) -> dict[str, Any]:
    folder.mkdir()
    job = Job(
        model=model,
        rows=str(rows),
        longest=0,
        update_size=recipe.UPDATE_SIZE,
        dtype=dtype,
        device="cpu",
        ranks=ranks,
        settings={"per_device_train_batch_size": micro_batch, "gradient_checkpointing": False},
        folder=str(folder),
    )
    job.write(folder / "job.json")
    started = time.monotonic()
    if start(["benchmarks.proof.with_trl", str(folder / "job.json")], ranks, folder / "log").wait():
        sys.exit(f"TRL failed: see {folder / 'log'}")
    return peer_figures(job) | {"wall": time.monotonic() - started, "ranks": ranks}


def train_with_ours(model: str, rows: Path, dtype: str, updates: int, folder: Path) -> dict[str, Any]:
    flags = as_argv(
        base_model=model,
        dataset=rows,
        output_dir=folder,
        dtype=dtype,
        num_epochs=1,
        global_batch_size=recipe.UPDATE_SIZE,
        learning_rate=recipe.LEARNING_RATE,
        warmup_steps=recipe.WARMUP_SHARE,
        lora_r=recipe.LORA_R,
        lora_alpha=recipe.LORA_ALPHA,
        seed=recipe.SEED,
    )
    log, metrics, started = folder.with_suffix(".log"), folder / "metrics.jsonl", time.monotonic()
    first = start(["qlora_dist.sft", *flags, "--strategy=fsdp"], _CORES, log)
    while first.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= updates // 2):
        time.sleep(0.2)
    (folder / "STOP").touch()
    first.wait()
    stopped = json.loads((folder / "result.json").read_text())
    start(["qlora_dist.sft", *flags, "--strategy=zero2"], _CORES, log).wait()
    ended = json.loads((folder / "result.json").read_text())
    if [(it["status"], it["strategy"]) for it in (stopped, ended)] != [
        ("stopped", "fsdp"),
        ("finished", "zero2"),
    ]:
        sys.exit(f"The run didn't stop and resume as planned: see {log}")
    return {
        "seconds": ended["train_seconds"],
        "wall": time.monotonic() - started,
        "ranks": _CORES,
        "peak_bytes": max(rank["peak_memory_bytes"] for it in (stopped, ended) for rank in it["ranks"]),
        "tokens": ended["tokens"],
        "stopped_at": stopped["steps"],
    }


def write_pairs(path: Path, pairs: list[tuple[str, str]]) -> Path:
    path.write_text(
        "".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in pairs)
    )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proof", description=__doc__)
    parser.add_argument("train", type=Path, help="JSONL with a question and an answer a line")
    parser.add_argument("test", type=Path, help="the same, held out")
    parser.add_argument(
        "--output", type=Path, default=Path("output-proof"), help="a new folder for both runs"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--loss_rows", type=int, default=200)
    parser.add_argument("--answered_rows", type=int, default=50)
    flags = parser.parse_args()
    try:
        pairs, held_out = read_pairs(flags.train, flags.rows), read_pairs(flags.test, flags.loss_rows)
        flags.output.mkdir(parents=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    torch.set_num_threads(_CORES)
    model, output, dtype = flags.model, flags.output, claim_device(0, 1).fastest_dtype

    trial, seconds = write_pairs(output / "trial.jsonl", pairs[: 2 * recipe.UPDATE_SIZE]), {}
    for ranks, micro_batch in _TRL_CANDIDATES:
        folder = output / f"trial-{ranks}-{micro_batch}"
        seconds[ranks, micro_batch] = took = train_with_trl(model, trial, dtype, ranks, micro_batch, folder)[
            "seconds"
        ]
        print(f"TRL's trial on {ranks} rank(s) with micro-batch {micro_batch}: {took:.1f} s", flush=True)

    rows = write_pairs(output / "train.jsonl", pairs)
    runs = {
        "ours": train_with_ours(model, rows, dtype, -(-len(pairs) // recipe.UPDATE_SIZE), output / "ours"),
        "trl": train_with_trl(model, rows, dtype, *min(seconds, key=seconds.__getitem__), output / "trl"),
    }
    (output / "training.json").write_text(json.dumps(runs))
    if runs["ours"]["tokens"] != runs["trl"]["tokens"]:
        sys.exit(f"The two trained on different tokens: see {output / 'training.json'}")

    print(
        f"\n{dtype}, {runs['ours']['tokens']:,} tokens; ours stopped after {runs['ours']['stopped_at']} updates.\n"
    )
    print(
        "| | held-out loss | end in form and stop | right | training, s | with start-up, s | peak MiB x ranks |"
    )
    print("| --- " * 7 + "|")
    to_answer = held_out[: flags.answered_rows]
    for name in ("base", "ours", "trl"):
        run = runs.get(name)
        verdict = judge(model, run and output / name, dtype, held_out, to_answer)
        cells = [
            name,
            f"{verdict['loss']:.4f}",
            f"{verdict['in_form']} of {len(to_answer)}",
            str(verdict["right"]),
        ]
        if run:
            cells += [
                f"{run['seconds']:.0f}",
                f"{run['wall']:.0f}",
                f"{run['peak_bytes'] / 2**20:,.0f} x {run['ranks']}",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
