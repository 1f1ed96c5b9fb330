"""Load a random model of Llama-3-8B's shape on four FSDP ranks, take one step, save, and merge.

    python -m benchmarks.big_model

It needs about 31 GiB of disk in --scratch, which it empties again, and prints one JSON object.
"""

import argparse
import json
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.processes import run_command, write_examples
from benchmarks.random_model import SHAPES, write_random_model
from tests.ranks import as_argv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--blocks", type=int)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--model", help="A model that is written already, instead of a new one.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        model, run, merged = (Path(scratch, name) for name in ("model", "run", "merged"))
        flags = as_argv(
            base_model=arguments.model or write_random_model(model, arguments.shape, arguments.blocks),
            dataset=write_examples(Path(scratch, "examples.jsonl"), arguments.ranks, 16),
            cache_dir=Path(scratch, "cache"),
            output_dir=run,
            strategy="fsdp",
            dtype="float32",
            gradient_checkpointing=True,
            global_batch_size=arguments.ranks,
            max_steps=1,
            warmup_steps=0,
            hang_minutes=60,
        )
        log = run / "logs" / "rank-0.log"
        training = run_command(
            ["sft", *flags], arguments.ranks, lambda: log.exists() and "Running fsdp" in log.read_text()
        )
        result = json.loads((run / "result.json").read_text())
        adapter = load_file(run / "adapter_model.safetensors")
        report = {
            "status": result["status"],
            "train_loss": result["train_loss"],
            "adapter_has_moved": all(tensor.any() for name, tensor in adapter.items() if "lora_B" in name),
            "ranks": [{key: rank[key] for key in rank if key != "host"} for rank in result["ranks"]],
            "training_private_bytes": vars(training),
        }
        try:
            merging = run_command(["merge", *as_argv(adapter=run, output_dir=merged)])
            report["merge_private_bytes"] = merging.largest_rank
            report["merged_bytes"] = sum(path.stat().st_size for path in merged.glob("*.safetensors"))
        finally:
            print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
