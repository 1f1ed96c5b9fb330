"""Held-out results of `sft` around its defaults, on four public tasks and several sizes of data.

python -m benchmarks.defaults DATA --sizes 100 --seeds 1 2 3 --trials learning_rate=2e-4 learning_rate=1e-3,lora_r=64

DATA holds Banking77's train.csv, CMUdict's cmudict.dict, NL2Bash's all.nl and all.cm, and the instruction-data.json
of "LLMs from scratch". A trial names the flags that it changes. Each run is a line of --results, so the same command
goes on where it stopped, and the table covers all that the file has. A seed draws the training rows, their order and
the adapter's first values; the held-out rows are always the same. The matmuls are int8, for time.
"""

import argparse
import csv
import itertools
import json
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import qlora_dist

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT = 100

Pairs = list[tuple[str, str]]


def _read_intents(folder: Path) -> Pairs:
    with (folder / "train.csv").open(newline="", encoding="utf-8") as file:
        return [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]


def _read_pronunciations(folder: Path) -> Pairs:
    lines = (folder / "cmudict.dict").read_text(encoding="utf-8").splitlines()
    entries = (line.partition(" #")[0].partition(" ") for line in lines)
    return [(word, phonemes) for word, _, phonemes in entries if word.isalpha()]


def _read_commands(folder: Path) -> Pairs:
    sides = ((folder / name).read_text(encoding="utf-8").splitlines() for name in ("all.nl", "all.cm"))
    # A command stands once, so that no held-out one is trained on under another description.
    return [(text, command) for command, text in {it: text for text, it in zip(*sides, strict=True)}.items()]


def _read_instructions(folder: Path) -> Pairs:
    rows = json.loads((folder / "instruction-data.json").read_bytes())
    return [(f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]) for row in rows]


TASKS: dict[str, Callable[[Path], Pairs]] = {
    "intents": _read_intents,
    "pronunciations": _read_pronunciations,
    "commands": _read_commands,
    "instructions": _read_instructions,
}


def run_trial(pairs: Pairs, size: int, trial: str, seed: int) -> dict[str, float]:
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    random.Random(0).shuffle(rows)
    flags = {name: json.loads(value) for name, value in (it.split("=") for it in trial.split(","))}
    with tempfile.TemporaryDirectory() as folder:
        result = qlora_dist.finetune(
            MODEL,
            random.Random(seed).sample(rows[_HELD_OUT:], size),
            eval_dataset=rows[:_HELD_OUT],
            output_dir=Path(folder, "run"),
            cache_dir=Path(folder, "cache"),
            seed=seed,
            base_matmul="int8",
            eval_steps=10**9,
            save_strategy="no",
            report_prompts=0,
            **flags,
        )
    assert result.status == "finished", result
    return {"loss": result.eval_loss, "seconds": result.train_seconds, **result.eval_metrics}


def format_table(records: list[dict]) -> str:
    """Each cell is the mean loss over the seeds and, with several, half their range."""
    losses = defaultdict(list)
    for record in records:
        losses[record["size"], record["trial"], record["task"]].append(record["loss"])

    def cell(found: list[float]) -> str:
        spread = f" ± {(max(found) - min(found)) / 2:.3f}" if len(found) > 1 else ""
        return f"{statistics.fmean(found):.3f}{spread}" if found else ""

    rows = [["rows", "trial", *TASKS], ["---"] * (2 + len(TASKS))]
    for size, trial in sorted(dict.fromkeys(key[:2] for key in losses), key=lambda it: it[0]):
        rows.append([str(size), trial, *(cell(losses[size, trial, task]) for task in TASKS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defaults", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[100, 1000, 5000])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--trials", nargs="*", default=[], help="With none, it only prints the table.")
    parser.add_argument("--results", type=Path, default=Path("output-defaults.jsonl"))
    flags = parser.parse_args()
    flags.results.touch()

    def read_records() -> list[dict]:
        return list(map(json.loads, flags.results.read_text().splitlines()))

    for size, seed, trial, task in itertools.product(flags.sizes, flags.seeds, flags.trials, flags.tasks):
        key = {"task": task, "size": size, "trial": trial, "seed": seed}
        pairs = TASKS[task](flags.data)
        if size + _HELD_OUT <= len(pairs) and not any(key.items() <= it.items() for it in read_records()):
            record = key | run_trial(pairs, size, trial, seed)
            with flags.results.open("a") as file:
                print(json.dumps(record), file=file)
    print(format_table(read_records()))


if __name__ == "__main__":
    main()
