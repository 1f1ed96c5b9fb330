"""How many of another trainer's own LoRA examples convert with no edit, and what stops the others.

python -m benchmarks.conversions axolotl/examples LLaMA-Factory/examples
"""

import argparse
from collections import Counter
from pathlib import Path

import yaml

from qlora_dist.tools.convert import convert_config_file


def is_lora_example(path: Path) -> bool:
    """Of supervised fine-tuning or of DPO."""
    given = yaml.safe_load(path.read_bytes())
    if not isinstance(given, dict):
        return False
    if given.get("adapter") in ("lora", "qlora"):
        return given.get("rl") in (None, "dpo")
    return (
        given.get("finetuning_type") == "lora"
        and given.get("stage") in ("sft", "dpo")
        and "do_train" in given
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversions", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        jobs = [convert_config_file(it) for it in sorted(folder.rglob("*.y*ml")) if is_lora_example(it)]
        whole = [job for job in jobs if not job.unsupported]
        cautioned = sum(bool(job.cautions) for job in whole)
        print(f"{folder}: {len(whole)} of {len(jobs)} convert, {cautioned} of them with something to check.")
        for what, count in Counter(it for job in jobs for it in job.unsupported).most_common():
            print(f"  {count} x {what}")


if __name__ == "__main__":
    main()
