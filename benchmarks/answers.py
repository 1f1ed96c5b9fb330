"""How fast held-out rows are scored, and whether the answers are those of plain transformers, one row at a time.

The task is derived from GSM8K: name the first arithmetic operation of a problem's solution.
"""

import argparse
import dataclasses
import json
import re
import time
from pathlib import Path
from unittest import mock

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import qlora_dist
from qlora_dist.engine.core import EngineCore
from qlora_dist.eval.eval_set import EvalSet, ScoredCompletions
from qlora_dist.tools import evaluate
from qlora_dist.training.evaluator import score_eval_set

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 8
_OPERATIONS = {"+": "addition", "-": "subtraction", "*": "multiplication", "/": "division"}


def write_task(source: Path, target: Path, count: int) -> None:
    rows = []
    for row in map(json.loads, source.read_text().splitlines()):
        if first := re.search(r"<<[\d.]+([-+*/])", row["answer"]):
            rows.append({"prompt": row["question"], "completion": _OPERATIONS[first[1]]})
    target.write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))


def answer_plainly(rows: list[dict[str, str]], adapter: Path | None) -> tuple[list[str], float]:
    """With the seconds that it took."""
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, quantization_config=four_bit)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel computes in bfloat16.
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    answers = []
    started = time.perf_counter()
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
        answers.append(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return answers, time.perf_counter() - started


def compare_speed(held_out: Path, adapter: Path | None) -> None:
    """On the first 64 rows, without loading."""
    seconds: dict[str, float] = {}

    def timed(engine: EngineCore, eval_set: EvalSet, *rest: object) -> ScoredCompletions:
        decoding = engine.plan.decoding
        alone = dataclasses.replace(decoding, limit=dataclasses.replace(decoding.limit, rows=1))
        for name, way in (("qlora-dist, one row at a time", alone), ("qlora-dist", decoding)):
            started = time.perf_counter()
            engine.plan.decoding = way
            marks = score_eval_set(engine, eval_set, *rest)
            seconds[name] = time.perf_counter() - started
        return marks

    flags = {
        "base_model": MODEL,
        "dtype": "float32",
        "eval_metric": "exact_match",
        "max_new_tokens": MOST_TOKENS,
    }
    with mock.patch.object(evaluate, "score_eval_set", timed):
        qlora_dist.evaluate(adapter, {"path": str(held_out), "limit": 64}, **flags)
    rows = [json.loads(line) for line in held_out.read_text().splitlines()]
    _, seconds["transformers, one row at a time"] = answer_plainly(rows[:64], adapter)
    for name, taken in seconds.items():
        print(
            f"| {'after' if adapter else 'before'} | {name} | {taken:.1f} s | {taken / seconds['qlora-dist']:.1f} |"
        )


def compare_answers(run: Path) -> None:
    lines = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    for when, adapter in (("before", None), ("after", run)):
        answers, _ = answer_plainly(lines, adapter)
        pairs = list(zip(answers, lines, strict=True))
        same = sum(answer == line[f"answer_{when}"] for answer, line in pairs)
        theirs = sum(answer.strip() == line["completion"] for answer, line in pairs)
        ours = sum(line[f"scores_{when}"]["exact_match"] for line in lines)
        print(
            f"{when}: {same} of {len(lines)} answers are equal; right: {ours:.0f} here, {theirs} in transformers"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.answers", description=__doc__)
    parser.add_argument("train", type=Path, help="GSM8K's training rows, as JSONL")
    parser.add_argument("test", type=Path, help="its test rows")
    parser.add_argument("--folder", type=Path, default=Path("output-answers"))
    parser.add_argument("--parts", nargs="+", choices=["answers", "speed"], default=["answers", "speed"])
    flags = parser.parse_args()
    flags.folder.mkdir(exist_ok=True)
    training, held_out, run = (flags.folder / name for name in ("train.jsonl", "held_out.jsonl", "run"))
    write_task(flags.train, training, 320)
    write_task(flags.test, held_out, 200)
    scoring = {"eval_dataset": held_out, "eval_metric": "exact_match", "max_new_tokens": MOST_TOKENS}
    qlora_dist.finetune(
        MODEL, training, output_dir=run, dtype="float32", num_epochs=1, learning_rate=1e-3, **scoring
    )
    if "answers" in flags.parts:
        compare_answers(run)
    for adapter in (None, run) if "speed" in flags.parts else ():
        compare_speed(held_out, adapter)


if __name__ == "__main__":
    main()
