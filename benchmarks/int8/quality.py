"""Trains SmolLM2 with int8 and with exact matmuls, on several seeds. Plain peft scores each adapter on held-out rows.

Finished runs and scores stay in --folder, so the same command goes on where it stopped.

A seed sets the adapter's first values and the rows' order. Training is in float32.
"""

import argparse
import csv
import json
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoTokenizer

import qlora_dist
from benchmarks.preference.pairs import write_pairs
from benchmarks.preference.train import MODEL, load_base

_BETA = 0.1
_JUDGED_TOGETHER = 8
Rows = list[dict[str, str]]


class Task(NamedTuple):
    """A short fine-tune. Its seeds change the adapter's first values and the rows' order."""

    read: Callable[[Path, int], Rows]
    source: str
    """The flag that names its two files."""
    updates: int
    batch_size: int
    learning_rate: float
    held_out: int
    seeds: tuple[int, ...] = (1, 2, 3)


def _read_gsm8k(path: Path, count: int) -> Rows:
    rows = map(json.loads, path.read_text().splitlines()[:count])
    return [{"prompt": f"Question: {it['question']}\nAnswer:\n", "completion": it["answer"]} for it in rows]


def read_banking77(path: Path, count: int) -> Rows:
    with path.open(newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), count)
    return [{"prompt": f"{it['text'].strip()}\nIntent:\n", "completion": it["category"]} for it in rows]


def _read_pairs(path: Path, count: int) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(path, target := Path(folder, "pairs.jsonl"), count, longest=200)
        return list(map(json.loads, target.read_text().splitlines()))


TASKS = {
    "gsm8k": Task(_read_gsm8k, "gsm8k", 16, 4, 5e-4, 40),
    "labels": Task(read_banking77, "banking77", 40, 12, 1e-3, 1200),
    "dpo": Task(_read_pairs, "gsm8k", 12, 4, 2e-4, 48),
    "long": Task(read_banking77, "banking77", 1000, 2, 3e-4, 600, seeds=(1,)),
}


class Judge:
    """Plain transformers and peft in float32, on the NF4 base."""

    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._base = load_base("float32").dequantize().eval()
        self._reference: list[float] = []

    def score(self, adapter: Path, rows: Rows) -> dict[str, float]:
        if "chosen" in rows[0]:
            self._reference = self._reference or self._leads(self._base, rows)
        model = PeftModel.from_pretrained(self._base, adapter).eval()
        try:
            if "chosen" in rows[0]:
                margins = _BETA * (torch.tensor(self._leads(model, rows)) - torch.tensor(self._reference))
                return {
                    "loss": F.softplus(-margins).mean().item(),
                    "accuracy": (margins > 0).float().mean().item(),
                }
            sums, counts, right = zip(*self._answers(model, rows, "completion"), strict=True)
            return {"loss": -sum(sums) / sum(counts), "accuracy": statistics.fmean(right)}
        finally:
            model.unload()

    def _leads(self, model: Any, rows: Rows) -> list[float]:
        pairs = zip(self._answers(model, rows, "chosen"), self._answers(model, rows, "rejected"), strict=True)
        return [chosen[0] - rejected[0] for chosen, rejected in pairs]

    @torch.no_grad()
    def _answers(self, model: Any, rows: Rows, column: str) -> list[tuple[float, int, bool]]:
        """Each answer's log-probability, its tokens, and whether greedy decoding would give just it."""
        encode, stop = self._tokenizer.encode, self._tokenizer.eos_token
        texts = [(encode(row["prompt"]), encode(row[column] + stop)) for row in rows]
        order = sorted(range(len(rows)), key=lambda it: sum(map(len, texts[it])))
        found = {}
        for start in range(0, len(order), _JUDGED_TOGETHER):
            part = order[start : start + _JUDGED_TOGETHER]
            # Padding comes last, where no token sees it.
            ids = torch.nn.utils.rnn.pad_sequence(
                [torch.tensor([*texts[it][0], *texts[it][1]]) for it in part], True
            )
            for index, logits in zip(part, model(ids).logits, strict=True):
                prompt, answer = texts[index]
                own, target = logits[len(prompt) - 1 :][: len(answer)], torch.tensor(answer)
                log_prob = -F.cross_entropy(own, target, reduction="sum").item()
                found[index] = log_prob, len(answer), torch.equal(own.argmax(1), target)
        return [found[index] for index in range(len(rows))]


def train(task: Task, rows: Rows, arithmetic: str, seed: int, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    dataset = folder.parent / "train.jsonl"
    dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = qlora_dist.finetune(
        objective="dpo" if "chosen" in rows[0] else "sft",
        base_model=MODEL,
        dataset=str(dataset),
        output_dir=str(folder),
        prompt_template="raw",
        dtype="float32",
        base_matmul=arithmetic,
        seed=seed,
        max_steps=task.updates,
        global_batch_size=task.batch_size,
        learning_rate=task.learning_rate,
        report_prompts=0,
    )
    assert (result.status, result.base_matmul) == ("finished", arithmetic), result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8.quality", description=__doc__)
    parser.add_argument("--gsm8k", type=Path, nargs=2, required=True, metavar=("TRAIN", "TEST"), help="JSONL")
    parser.add_argument(
        "--banking77", type=Path, nargs=2, required=True, metavar=("TRAIN", "TEST"), help="CSV"
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--folder", type=Path, default=Path("output-int8"))
    flags = parser.parse_args()
    judge = Judge()
    lines = ["| task | matmuls | held-out loss, by seed | accuracy |", "| --- " * 4 + "|"]
    for name in flags.tasks:
        task = TASKS[name]
        training, test = getattr(flags, task.source)
        rows, held_out = task.read(training, task.updates * task.batch_size), task.read(test, task.held_out)
        for arithmetic in ("int8", "exact"):
            scores = []
            for seed in task.seeds:
                folder = flags.folder / name / f"{arithmetic}-{seed}"
                if not (path := folder.with_suffix(".json")).exists():
                    train(task, rows, arithmetic, seed, folder)
                    path.write_text(json.dumps(judge.score(folder, held_out)))
                scores.append(json.loads(path.read_text()))
            cells = (", ".join(f"{it[key]:.4f}" for it in scores) for key in ("loss", "accuracy"))
            lines.append(f"| {name} | {arithmetic} | {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
