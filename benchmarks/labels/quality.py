"""A short run with --choices, beside a classification head of plain peft and beside TF-IDF, on the same test rows.

python -m benchmarks.labels.quality train.csv test.csv OUTPUT --steps 100 --every 8

The files have the columns `text` and `category`, as Banking77's do. The head trains for the CPU time that the
run's updates took. Neither learning rate is tuned.

The head has the same LoRA on the unquantised model, and sees the bare text in batches of like length. The
run's time for answering includes its held-out loss.
"""

import argparse
import csv
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

import qlora_dist
from qlora_dist.eval.classification import score_interval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, LEARNING_RATE, WARMUP = 16, 1e-3, 0.1
_BATCHES_SORTED_TOGETHER = 16

Rows = list[dict[str, str]]


class Outcome(NamedTuple):
    rows_seen: int
    training_seconds: float
    answering_seconds: float
    answers: list[str]


class Clock(TrainerCallback):
    """The CPU time of the updates, and of the evaluation that follows the last."""

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.began = time.process_time()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.trained = time.process_time()

    def on_evaluate(self, *_: object, **__: object) -> None:
        self.evaluated = time.process_time()


def ours(train: Path, test: Path, output: Path, steps: int) -> Outcome:
    clock = Clock()
    qlora_dist.finetune(
        MODEL,
        train,
        eval_dataset=test,
        choices="auto",
        output_dir=output,
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        warmup_steps=WARMUP,
        eval_on_start=False,
        eval_strategy="no",
        resume="never",
        callbacks=[clock],
    )
    lines = (output / "predictions.jsonl").read_text().splitlines()
    answers = [json.loads(it)["answer_after"] for it in lines]
    return Outcome(steps * BATCH_SIZE, clock.trained - clock.began, clock.evaluated - clock.trained, answers)


def batches_of_like_length(rows: Rows) -> Iterator[Rows]:
    """Endless, and with little padding, as with transformers' `group_by_length`."""
    rng, size = random.Random(0), BATCH_SIZE * _BATCHES_SORTED_TOGETHER
    while True:
        shuffled = rng.sample(rows, len(rows))
        for start in range(0, len(rows), size):
            part = sorted(shuffled[start : start + size], key=lambda it: len(it["text"]))
            batches = [part[at : at + BATCH_SIZE] for at in range(0, len(part), BATCH_SIZE)]
            yield from rng.sample(batches, len(batches))


def peft_head(train: Rows, test: Rows, seconds: float) -> Outcome:
    """The same adapter on the unquantised model, which sees the bare text. The schedule follows the clock."""
    torch.manual_seed(0)
    labels = sorted({it["category"] for it in train})
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(labels), dtype=torch.float32
    )
    base.config.pad_token_id = tokenizer.pad_token_id
    model = get_peft_model(
        base, LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
    )
    trained = [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0, fused=True)

    def logits(rows: Rows) -> torch.Tensor:
        inputs = tokenizer([it["text"] for it in rows], padding=True, return_tensors="pt")
        return model(**inputs, use_cache=False).logits

    model.train()
    seen, began, batches = 0, time.process_time(), batches_of_like_length(train)
    while (done := (time.process_time() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(done / WARMUP, (1 - done) / (1 - WARMUP))
        rows = next(batches)
        targets = torch.tensor([labels.index(it["category"]) for it in rows])
        torch.nn.functional.cross_entropy(logits(rows), targets).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seen += len(rows)
    model.eval()
    ended, answers = time.process_time(), {}
    by_length = sorted(test, key=lambda it: len(it["text"]))
    with torch.no_grad():
        for start in range(0, len(test), BATCH_SIZE):
            rows = by_length[start : start + BATCH_SIZE]
            answers |= {row["text"]: labels[it] for row, it in zip(rows, logits(rows).argmax(1), strict=True)}
    return Outcome(seen, ended - began, time.process_time() - ended, [answers[it["text"]] for it in test])


def tf_idf(train: Rows, test: Rows) -> Outcome:
    began = time.process_time()
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=10, max_iter=1000))
    model.fit([it["text"] for it in train], [it["category"] for it in train])
    ended = time.process_time()
    answers = model.predict([it["text"] for it in test]).tolist()
    return Outcome(len(train), ended - began, time.process_time() - ended, answers)


def read_rows(path: Path) -> Rows:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("train", "test", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=1, help="Take every such row of the test file.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train, test = read_rows(arguments.train), read_rows(arguments.test)[:: arguments.every]
    arguments.output.mkdir(parents=True, exist_ok=True)
    with (test_file := arguments.output / "test.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(test[0]))
        writer.writeheader()
        writer.writerows(test)
    expected = [it["category"] for it in test]

    def show(name: str, outcome: Outcome) -> None:
        low, high = score_interval([float(a == b) for a, b in zip(expected, outcome.answers, strict=True)])
        print(
            f"| {name} | {outcome.rows_seen:,} | {outcome.training_seconds:.0f} | {outcome.answering_seconds:.2f} |"
            f" {accuracy_score(expected, outcome.answers):.3f} ({low:.3f} to {high:.3f}) |"
            f" {f1_score(expected, outcome.answers, average='macro'):.3f} |",
            flush=True,
        )

    run = ours(arguments.train, test_file, arguments.output / "run", arguments.steps)
    print(f"| on {len(test):,} rows | rows seen | training, s | answering, s | accuracy | macro-F1 |")
    show("qlora-dist", run)
    show("a classification head, with plain peft", peft_head(train, test, run.training_seconds))
    show("TF-IDF and logistic regression", tf_idf(train, test))
    show(
        "the same, on as many rows as our run saw",
        tf_idf(random.Random(0).sample(train, min(run.rows_seen, len(train))), test),
    )


if __name__ == "__main__":
    main()
