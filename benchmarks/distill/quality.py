"""How much of a fine-tuned teacher's gain a student gets from prompts alone, on SmolLM2-135M-Instruct.

python -m benchmarks.distill.quality FOLDER

The task is to write a date in ISO form. The student's prompts are other dates than the teacher was trained on.
"""

import argparse
import datetime
import random
from pathlib import Path
from typing import Any

import qlora_dist

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METRIC = "exact_match"
RECIPE: dict[str, Any] = {
    "dtype": "float32",
    "learning_rate": 5e-4,
    "max_steps": 30,
    "eval_metric": METRIC,
    "max_new_tokens": 12,
    "eval_strategy": "no",
    "report_prompts": 0,
}
_FORMS = ("{0:%B} {0.day}, {0.year}", "{0.day} {0:%b} {0.year}", "{0.day}.{0.month}.{0.year}")
_HELD_OUT, _TRAINED = 100, 1000


def date_rows(seed: int) -> tuple[list[dict[str, str]], ...]:
    """Rows to hold out, which no seed changes; rows to train on; and as many again. No date stands twice."""

    def row(day: int) -> dict[str, str]:
        date = datetime.date(1900, 1, 1) + datetime.timedelta(day)
        return {"prompt": f"Date: {random.Random(day).choice(_FORMS).format(date)}", "completion": str(date)}

    days = random.Random(0).sample(range(45000), 45000)
    others = random.Random(seed).sample(days[_HELD_OUT:], 2 * _TRAINED)
    return tuple(list(map(row, it)) for it in (days[:_HELD_OUT], others[:_TRAINED], others[_TRAINED:]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill.quality", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--max_steps", type=int, default=RECIPE["max_steps"], help="of the student")
    flags = parser.parse_args()
    print("| seed | base | teacher | student | share of the gain |", "| --- " * 5 + "|", sep="\n")
    for seed in flags.seeds:
        held_out, answered, others = date_rows(seed)
        shared = RECIPE | {"eval_dataset": held_out, "seed": seed}
        teacher = qlora_dist.finetune(MODEL, answered, output_dir=flags.folder / f"teacher-{seed}", **shared)
        student = qlora_dist.finetune(
            MODEL,
            [{"prompt": it["prompt"]} for it in others],
            objective="distill",
            teacher_model=teacher.output_dir,
            max_completion_length=RECIPE["max_new_tokens"],
            output_dir=flags.folder / f"student-{seed}",
            **shared | {"max_steps": flags.max_steps, "eval_on_start": False},
        )
        base, taught, learned = (
            it[METRIC] for it in (teacher.base_metrics, student.teacher_metrics, student.eval_metrics)
        )
        share = (learned - base) / (taught - base)
        print(f"| {seed} | {base:.2f} | {taught:.2f} | {learned:.2f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
