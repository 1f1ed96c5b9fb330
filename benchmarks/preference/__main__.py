"""DPO beside TRL on one core: `speed` for the time and the memory, `quality` for the held-out accuracy.

The time includes the reference's log-probabilities. TRL takes one pair at a time, which is its fastest on a
core.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.preference.pairs import swap_for_unlike, write_pairs
from benchmarks.preference.train import MODEL, load_base

_ONE_PAIR = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
CONTENDERS: dict[str, dict[str, object]] = {
    "ours": {},
    "trl": _ONE_PAIR,
    "trl_eager": _ONE_PAIR | {"attention": "eager"},
    "trl_precomputed": _ONE_PAIR | {"precompute_ref_log_probs": True},
    "trl_two_pairs": _ONE_PAIR | {"per_device_train_batch_size": 2},
    "trl_recomputed": _ONE_PAIR | {"gradient_checkpointing": True},
}


def train(name: str, pairs: Path, flags: argparse.Namespace, learning_rate: float) -> dict[str, Any]:
    folder = flags.folder / name
    job = {"pairs": str(pairs), "folder": str(folder), "settings": CONTENDERS[name], "dtype": flags.dtype}
    job |= {"update_size": 8, "learning_rate": learning_rate}
    subprocess.run(
        [
            "taskset",
            "-c",
            str(flags.core),
            sys.executable,
            "-m",
            "benchmarks.preference.train",
            json.dumps(job),
        ],
        env=os.environ
        | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"},
        stdout=sys.stderr,
        check=True,
    )
    return json.loads((folder / "measured.json").read_text())


def compare_speed(flags: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    path = flags.folder / "speed.jsonl"
    write_pairs(flags.train, path, flags.pairs or 16, prompt_ratio=3, longest=300)
    swap_for_unlike(path)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pairs = [json.loads(line) for line in path.read_text().splitlines()]
    lengths = {name: statistics.fmean(len(tokenizer.encode(it[name])) for it in pairs) for name in pairs[0]}
    print(f"{len(pairs)} pairs in {flags.dtype}. Mean tokens: {lengths}", flush=True)
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in flags.contenders}
    for _ in range(flags.repeats):
        for name, own in runs.items():
            own.append(train(name, path, flags, 2e-5))
    print(
        "| | seconds | each run | peak MiB | ours is faster by | our share of its memory |\n"
        + "| --- " * 6
        + "|"
    )
    medians = {
        name: [statistics.median(it[key] for it in own) for key in ("seconds", "peak_mib")]
        for name, own in runs.items()
    }
    ours = medians.get("ours", [math.nan] * 2)
    for name, (seconds, peak) in medians.items():
        each = ", ".join(f"{it['seconds']:.0f}" for it in runs[name])
        print(
            f"| {name} | {seconds:.1f} | {each} | {peak:,.0f} | {seconds / ours[0]:.2f} | {ours[1] / peak:.2f} |"
        )


def compare_quality(flags: argparse.Namespace) -> None:
    training, held_out = flags.folder / "train.jsonl", flags.folder / "held_out.jsonl"
    write_pairs(flags.train, training, flags.pairs or 192, longest=200)
    write_pairs(flags.test, held_out, 120, longest=200)
    pairs = [json.loads(line) for line in held_out.read_text().splitlines()]
    reference = leads(pairs, None)
    print(
        f"Untrained, the chosen answer is the likelier in {statistics.fmean(it > 0 for it in reference):.3f}.",
        flush=True,
    )
    for name in flags.contenders:
        seconds = train(name, training, flags, 2e-4)["seconds"]
        own = leads(pairs, flags.folder / name)
        margins = [0.1 * (lead - before) for lead, before in zip(own, reference, strict=True)]
        accuracy = statistics.fmean(margin > 0 for margin in margins)
        error = math.sqrt(accuracy * (1 - accuracy) / len(pairs))
        print(
            f"{name}: accuracy {accuracy:.3f} (standard error {error:.3f}), margin {statistics.fmean(margins):.3f},"
            f" chosen likelier {statistics.fmean(it > 0 for it in own):.3f}, {seconds:.0f} s",
            flush=True,
        )


def leads(pairs: list[dict[str, str]], adapter: Path | None) -> list[float]:
    """Each chosen answer's log-probability less the rejected one's, by plain transformers and peft."""
    import torch
    from peft import PeftModel
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = load_base("float32").dequantize()
    model = (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()

    @torch.no_grad()
    def log_prob(prompt: str, answer: str) -> float:
        own = torch.tensor(tokenizer.encode(answer + tokenizer.eos_token))
        ids = torch.cat([torch.tensor(tokenizer.encode(prompt)), own])
        logits = model(ids[None], logits_to_keep=len(own) + 1).logits[0, :-1]
        return -torch.nn.functional.cross_entropy(logits, own, reduction="sum").item()

    return [log_prob(it["prompt"], it["chosen"]) - log_prob(it["prompt"], it["rejected"]) for it in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preference", description=__doc__)
    parser.add_argument("what", choices=["speed", "quality"])
    parser.add_argument("train", type=Path, help="GSM8K's training rows, as JSONL")
    parser.add_argument("test", type=Path, nargs="?", help="its test rows, for quality")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours", "trl"])
    parser.add_argument("--pairs", type=int, help="default: 16 for speed, 192 for quality")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("output-preference"))
    flags = parser.parse_args()
    if flags.what == "quality" and not flags.test:
        parser.error("quality needs the test rows")
    flags.folder.mkdir(exist_ok=True)
    (compare_speed if flags.what == "speed" else compare_quality)(flags)


if __name__ == "__main__":
    main()
