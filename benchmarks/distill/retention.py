"""How far a narrow fine-tune drifts on other chat, with a retained set and without, on SmolLM2-135M-Instruct.

python -m benchmarks.distill.retention FOLDER ALPACA.json

The task and its recipe are those of quality.py. The retained rows are Alpaca's with short answers, and the drift
is that on the ones that the run holds out.
"""

import argparse
import json
import time
from pathlib import Path

import qlora_dist
from benchmarks.distill.quality import METRIC, MODEL, RECIPE, date_rows

_MOST_CHARACTERS = 400


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill.retention", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("chat", type=Path, help="a JSON list of rows with instruction, input and output")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    flags = parser.parse_args()
    chat = [
        it for it in json.loads(flags.chat.read_bytes()) if sum(map(len, it.values())) <= _MOST_CHARACTERS
    ]
    columns = [
        f"{name}, {run}" for name in ("drift", METRIC, "CPU seconds") for run in ("weight 0", "default")
    ]
    print(f"| seed | {' | '.join(columns)} | share of the drift |", "| --- " * 8 + "|", sep="\n")
    for seed in flags.seeds:
        held_out, answered, _ = date_rows(seed)
        shared = RECIPE | {
            "eval_dataset": held_out,
            "retain_dataset": chat,
            "seed": seed,
            "eval_on_start": False,
        }
        drifts, scores, seconds = [], [], []
        for name, own in (("free", {"retain_weight": 0}), ("retained", {})):
            started = time.process_time()
            run = qlora_dist.finetune(
                MODEL, answered, output_dir=flags.folder / f"{name}-{seed}", **shared | own
            )
            drifts.append(run.eval_metrics["retain_kl"])
            scores.append(run.eval_metrics[METRIC])
            seconds.append(time.process_time() - started)
        cells = [*map("{:.4f}".format, drifts), *map("{:.2f}".format, scores), *map("{:.0f}".format, seconds)]
        print(f"| {seed} | {' | '.join(cells)} | {drifts[1] / drifts[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
