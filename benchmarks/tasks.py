"""`evaluate --tasks` beside lm-evaluation-harness's own `hf` back end, in CPU seconds on one core.

python -m benchmarks.tasks gsm8k_test.jsonl banking77/train.csv banking77/test.csv

Each scores one model: SmolLM2-135M-Instruct in NF4 with a random adapter, in float32. The harness gets it from plain
peft, and also dequantised and merged, which is its fastest form on a CPU. It tries each batch size that is given.
"""

import argparse
import contextlib
import csv
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

import qlora_dist
from qlora_dist.engine.core import EngineCore
from qlora_dist.tools import evaluate_tasks
from tests import harness, reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {"banking": "loglikelihood", "arithmetic": "generate_until"}


def intent_questions(path: Path, count: int) -> list[dict]:
    """Queries, each with its intent among three others."""
    with path.open(newline="") as file:
        rows = [(it["text"], it["category"].replace("_", " ")) for it in csv.DictReader(file)]
    rng, intents = random.Random(0), sorted({intent for _, intent in rows})
    questions = []
    for text, intent in rng.sample(rows, count):
        options = sorted([intent, *rng.sample([it for it in intents if it != intent], 3)])
        questions.append({"text": text, "options": options, "gold": options.index(intent)})
    return questions


def write_tasks(folder: Path, arguments: argparse.Namespace) -> None:
    harness.write_task(
        folder,
        "banking",
        intent_questions(arguments.banking_test, arguments.count),
        shots=intent_questions(arguments.banking_train, 100),
        output_type="multiple_choice",
        doc_to_text="Query: {{text}}\nIntent:",
        doc_to_choice="options",
        doc_to_target="gold",
        num_fewshot=2,
        metric_list=harness.metrics("acc", "acc_norm"),
    )
    last_number = {"function": "regex", "regex_pattern": r"-?\d+", "group_select": -1}
    harness.write_task(
        folder,
        "arithmetic",
        list(map(json.loads, arguments.gsm8k.read_text().splitlines()[: arguments.count])),
        doc_to_text="Question: {{question}}\nAnswer:",
        doc_to_target="{{answer.split('#### ')[-1]}}",
        generation_kwargs={"until": ["Question:"], "max_gen_toks": arguments.max_gen_toks},
        filter_list=[{"name": "number", "filter": [last_number, {"function": "take_first"}]}],
        metric_list=harness.metrics("exact_match"),
    )


def save_adapter(folder: Path) -> None:
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(reference.load_base(MODEL, quantization="none"), config)
    for name, tensor in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(tensor, std=0.005)
    model.save_pretrained(folder)


@contextlib.contextmanager
def timing(owner: object, name: str, seconds: Counter) -> Iterator[None]:
    """Adds the CPU time of each call of a function to `seconds[name]`."""
    function = getattr(owner, name)

    def timed(*args: object, **kwargs: object) -> object:
        started = time.process_time()
        result = function(*args, **kwargs)
        seconds[name] += time.process_time() - started
        return result

    with mock.patch.object(owner, name, timed):
        yield


def time_ours(folder: Path) -> dict[str, float]:
    seconds = Counter()
    with (
        timing(qlora_dist, "evaluate", seconds),
        timing(evaluate_tasks, "answer_tasks", seconds),
        timing(EngineCore, "sample", seconds),
    ):
        model = {"quantization": "nf4", "dtype": "float32", "compare_base": False}
        lines = folder / "lines.jsonl"
        qlora_dist.evaluate(
            folder / "adapter", tasks=list(TASKS), include_path=folder, predictions=lines, **model
        )
    return {
        "banking": seconds["answer_tasks"] - seconds["sample"],
        "arithmetic": seconds["sample"],
        "all else": seconds["evaluate"] - seconds["answer_tasks"],
    }


def load_plainly(form: str, adapter: Path) -> torch.nn.Module:
    base = reference.load_base(MODEL) if form == "peft" else reference.load_dequantized(MODEL)
    base.set_attn_implementation("sdpa")
    model = PeftModel.from_pretrained(base, adapter)
    return model if form == "peft" else model.merge_and_unload()


def agreement(lines: list[dict], samples: list[dict]) -> str:
    ours, theirs = (harness.flat([it["resps"] for it in side]) for side in (lines, samples))
    pairs = list(zip(ours, theirs, strict=True))
    exact = [a == b for a, b in pairs if not isinstance(a, float)]
    errors = [abs(a - b) for a, b in pairs if isinstance(a, float)]
    return f"{sum(exact)} of {len(exact)} answers equal" + (f", within {max(errors):.1e}" if errors else "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("gsm8k", "banking_train", "banking_test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=64, help="Documents of each task.")
    parser.add_argument("--max_gen_toks", type=int, default=256)
    parser.add_argument("--banking_batches", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--arithmetic_batches", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--forms", nargs="+", default=["peft", "merged"], choices=["peft", "merged"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder, arguments)
        save_adapter(folder / "adapter")
        ours = time_ours(folder)
        print("qlora-dist:", ", ".join(f"{part} {it:.1f} s" for part, it in ours.items()), flush=True)
        lines = harness.read_predictions(folder / "lines.jsonl")
        for form in arguments.forms:
            started = time.process_time()
            model = load_plainly(form, folder / "adapter")
            print(f"hf, {form}: loading {time.process_time() - started:.1f} s", flush=True)
            for task, method in TASKS.items():
                for size in vars(arguments)[f"{task}_batches"]:
                    with timing(HFLM, method, seconds := Counter()):
                        results = harness.by_hf_back_end(model, tokenizer, folder, [task], batch_size=size)
                    same = agreement([it for it in lines if it["task"] == task], results["samples"][task])
                    print(
                        f"hf, {form}: {task} in batches of {size}: {seconds[method]:.1f} s,"
                        f" of which ours is {ours[task] / seconds[method]:.2f}; {same}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
