"""Times preparing short examples here and in TRL, back to back, each in a fresh process with an empty cache.

    python benchmarks/data_preparation.py --rows 1000000

The clock runs from the file on disk to a data set with labels, leaving out the main process's imports.
Memory is the peak of what the process and its workers hold privately, summed.
"""

import argparse
import contextlib
import datetime
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

WORDS = [
    "the",
    "a",
    "of",
    "river",
    "stone",
    "market",
    "teacher",
    "sells",
    "buys",
    "apples",
    "seven",
    "twelve",
    "quickly",
    "garden",
    "train",
    "costs",
    "each",
]
MAX_LENGTH = 1024


def write_rows(path: Path, count: int, shape: str) -> Path:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question = f"Question {number}: {' '.join(rng.choices(WORDS, k=rng.randint(5, 20)))}?"
            answer = " ".join(rng.choices(WORDS, k=rng.randint(5, 25))) + "."
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(
                json.dumps({"messages": turns} if shape == "messages" else {"text": f"{question} {answer}"}),
                file=file,
            )
    return path


def ours(tokenizer: Any, data: str, cache: str) -> Callable[[], tuple[int, int]]:
    from qlora_dist.config.data import DataSettings
    from qlora_dist.data.prepare import prepare_data

    def prepare() -> tuple[int, int]:
        settings = DataSettings(dataset=data, cache_dir=cache, max_length=MAX_LENGTH, overlong="truncate")
        today = datetime.date.today()
        train = prepare_data(
            settings,
            tokenizer,
            context_length=None,
            vocab_size=len(tokenizer),
            start_date=today,
            show_progress=False,
        ).train
        return len(train), len(train[len(train) - 1].labels)

    return prepare


def trl(
    tokenizer: Any, data: str, cache: str, shape: str, processes: int | None
) -> Callable[[], tuple[int, int]]:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(
        cache,
        use_cpu=True,
        bf16=False,
        max_length=MAX_LENGTH,
        assistant_only_loss=shape == "messages",
        dataset_num_proc=processes,
    )

    def prepare() -> tuple[int, int]:
        rows = load_dataset("json", data_files=data, split="train", cache_dir=cache)
        train = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
        return len(train), len(train[len(train) - 1]["labels"])

    return prepare


def run_job(job: dict[str, Any]) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job["tokenizer"])
    if job["tool"] == "ours":
        prepare = ours(tokenizer, job["data"], job["cache"])
    else:
        prepare = trl(tokenizer, job["data"], job["cache"], job["shape"], job["processes"])
    started, cpu_before = time.perf_counter(), sum(os.times()[:4])
    examples, last_length = prepare()
    seconds, cpu = time.perf_counter() - started, sum(os.times()[:4]) - cpu_before
    Path(job["report"]).write_text(
        json.dumps({"seconds": seconds, "cpu": cpu, "made": [examples, last_length]})
    )


def private_bytes(root: psutil.Process) -> int:
    """Anonymous memory, with pages shared after a fork counted once. Mapped files are left out."""
    total = 0
    with contextlib.suppress(psutil.Error, OSError):
        for process in (root, *root.children(recursive=True)):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon:"))
    return total


def measure(label: str, folder: Path, **job: Any) -> dict[str, Any]:
    report, log = folder / "report.json", folder / "log.txt"
    command = [sys.executable, __file__, "--job", json.dumps({**job, "report": str(report)})]
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{label} failed:\n{log.read_text()[-3000:]}")
    result = {**json.loads(report.read_text()), "whole": time.perf_counter() - started, "mib": peak / 2**20}
    print(
        f"{label:<28}" + "".join(f"{result[key]:>14.1f}" for key in ("seconds", "cpu", "whole", "mib")),
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trl_on_a_tenth", action="store_true", help="Compare at a tenth of the rows.")
    parser.add_argument("--shape", choices=("messages", "text"), default="messages")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        run_job(args.job)
        return

    cores = len(psutil.Process().cpu_affinity())
    print(f"{args.rows:,} rows of {args.shape}, {args.tokenizer}, {cores} cores")
    print(
        f"{'':<28}" + "".join(f"{it:>14}" for it in ("seconds", "CPU seconds", "with imports", "private MiB"))
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        every_row = write_rows(folder / "all.jsonl", args.rows, args.shape)
        a_tenth = write_rows(folder / "tenth.jsonl", args.rows // 10, args.shape)

        def timed(label: str, tool: str, data: Path, processes: int | None = None) -> dict[str, Any]:
            places = {
                "data": str(data),
                "cache": str(folder / f"{tool}-{processes}"),
                "tokenizer": args.tokenizer,
            }
            return measure(label, folder, tool=tool, shape=args.shape, processes=processes, **places)

        tenth = timed("ours, a tenth of the rows", "ours", a_tenth)
        first = timed("ours", "ours", every_row)
        second = timed("ours, second start", "ours", every_row)
        compared, rows = (tenth, a_tenth) if args.trl_on_a_tenth else (first, every_row)
        default = timed("TRL, defaults", "trl", rows)
        parallel = timed(f"TRL, {cores} processes", "trl", rows, cores) if cores > 1 else default

    if first["made"] != second["made"] or not compared["made"] == default["made"] == parallel["made"]:
        sys.exit(
            f"The results differ in examples or length: {compared['made']} here, {default['made']} in TRL."
        )
    print(f"\nSpeed over TRL's defaults: {default['seconds'] / compared['seconds']:.2f}x")
    print(f"Speed over TRL on every core: {parallel['seconds'] / compared['seconds']:.2f}x")
    print(f"Ten times the rows take {first['seconds'] / tenth['seconds']:.1f}x as long")


if __name__ == "__main__":
    main()
