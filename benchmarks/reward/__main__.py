"""One update of a reward model beside TRL's, from the same adapter and head, in CPU seconds of one thread.

The public pairs are the first that TRL's default length keeps. TRL takes one pair at a time, with no gradient
checkpointing and no padding to a multiple.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.preference.pairs import swap_for_unlike, write_pairs
from benchmarks.preference.train import MODEL, RANK

_ONE_PAIR = {"per_device_train_batch_size": 1}
CONTENDERS: dict[str, dict[str, object]] = {
    "ours": {},
    "trl": _ONE_PAIR,
    "trl_dense": _ONE_PAIR | {"dense": True},
    "trl_dense_eager": _ONE_PAIR | {"dense": True, "attention": "eager"},
    "trl_dense_two_pairs": {"dense": True, "per_device_train_batch_size": 2},
}
# TRL's default limit, beyond which it drops a pair.
_MAX_LENGTH = 1024
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}

Pair = dict[str, list[dict[str, str]]]


def read_pairs(source: Path, scratch: Path) -> Iterator[Pair]:
    """LLaMA-Factory's pairs as they are or, from GSM8K, those of `benchmarks.preference`, with long prompts."""
    if source.suffix == ".json":
        for row in json.loads(source.read_text()):
            turns = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
            yield {
                name: [{"role": _ROLES[it["from"]], "content": it["value"]} for it in own]
                for name, own in turns.items()
            }
        return
    write_pairs(source, scratch, 64, prompt_ratio=3, longest=300)
    swap_for_unlike(scratch)
    for row in map(json.loads, scratch.read_text().splitlines()):
        yield {
            name: [{"role": "user" if name == "prompt" else "assistant", "content": row[name]}]
            for name in row
        }


def write_workload(flags: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def count_tokens(pair: Pair) -> list[int]:
        chats = (pair["prompt"] + answer for answer in ([], pair["chosen"], pair["rejected"]))
        return [len(tokenizer.apply_chat_template(it)["input_ids"]) for it in chats]

    every = read_pairs(flags.source, flags.folder / "scratch.jsonl")
    pairs = list(itertools.islice((it for it in every if max(count_tokens(it)) <= _MAX_LENGTH), flags.pairs))
    (flags.folder / "pairs.jsonl").write_text("".join(json.dumps(it) + "\n" for it in pairs))
    counts = list(map(count_tokens, pairs))
    print(
        f"{len(pairs)} pairs. Mean tokens of a prompt: {statistics.fmean(it[0] for it in counts):.0f};"
        f" of a pair with its prompt once: {statistics.fmean(it[1] + it[2] - it[0] for it in counts):.0f};"
        f" of a padded pair: {statistics.fmean(2 * max(it) for it in counts):.0f}.",
        flush=True,
    )
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=torch.float32)
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="SEQ_CLS")
    get_peft_model(model, config).save_pretrained(flags.folder / "start")


def train(name: str, flags: argparse.Namespace) -> dict[str, Any]:
    folder = flags.folder / name
    job = {
        "pairs": str(flags.folder / "pairs.jsonl"),
        "start": str(flags.folder / "start"),
        "folder": str(folder),
    }
    job |= {"settings": CONTENDERS[name], "profile": flags.profile}
    subprocess.run(
        [sys.executable, "-m", "benchmarks.reward.train", json.dumps(job)],
        env=os.environ
        | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"},
        stdout=sys.stderr,
        check=True,
    )
    return json.loads((folder / "measured.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reward", description=__doc__)
    parser.add_argument(
        "source", type=Path, help="LLaMA-Factory's dpo_en_demo.json, or GSM8K's rows as JSONL"
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours", "trl", "trl_dense"])
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--profile", action="store_true", help="also list the operators that take most time")
    parser.add_argument("--folder", type=Path, default=Path("output-reward"))
    flags = parser.parse_args()
    flags.folder.mkdir(exist_ok=True)
    write_workload(flags)
    print(
        "| | CPU seconds | relative to the first | peak MiB | loss | gradient's norm |\n" + "| --- " * 6 + "|"
    )
    first = None
    for name in flags.contenders:
        own = train(name, flags)
        first = first or own["seconds"]
        print(
            f"| {name} | {own['seconds']:.1f} | {own['seconds'] / first:.2f} | {own['peak_mib']:,.0f}"
            f" | {own['loss']:.6f} | {own['grad_norm']:.5f} | {own.get('profile', '')}",
            flush=True,
        )


if __name__ == "__main__":
    main()
