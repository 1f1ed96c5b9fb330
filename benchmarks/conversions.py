"""How many of another trainer's example configs convert with no edit, and what stops the others.

python -m benchmarks.conversions axolotl LLaMA-Factory

Each folder is the top of a clone. Every file of its examples/ that names training data counts. One converts if
nothing in it is unsupported, and the printed file passes the parser of its command.
"""

import argparse
import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path

import yaml

from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.errors import InputError
from qlora_dist.tools.convert.command import convert_config_file, format_converted_config

_DATA_KEYS = {"datasets", "pretraining_dataset", "dataset", "train_dataset"}


def is_training_config(path: Path) -> bool:
    """False of the files for launchers, clouds, merging and inference."""
    given = yaml.safe_load(path.read_bytes())
    return isinstance(given, dict) and not _DATA_KEYS.isdisjoint(given)


def try_config(path: Path) -> tuple[str | None, bool]:
    """The first thing that stops a config, if any; and whether its conversion has something to check."""
    try:
        job = convert_config_file(path)
        if job.unsupported:
            return job.unsupported[0].partition(": ")[0], False
        with tempfile.TemporaryDirectory() as folder:
            printed = Path(folder, "ours.yaml")
            printed.write_text(format_converted_config(job))
            settings_from_keywords({"config": printed}, command=job.flags.get("objective", "sft"))
    except InputError as error:
        return error.cause, False
    return None, bool(job.cautions)


def report(clone: Path) -> None:
    stopped: dict[str, list[str]] = defaultdict(list)
    cautioned = 0
    with contextlib.chdir(clone):
        files = sorted(Path("examples").rglob("*.y*ml"))
        configs = list(filter(is_training_config, files))
        for path in configs:
            cause, has_cautions = try_config(path)
            cautioned += has_cautions
            if cause:
                stopped[cause].append(path.name)
    whole = len(configs) - sum(map(len, stopped.values()))
    print(
        f"{clone}: {whole} of {len(configs)} training configs convert, {cautioned} of them with something to check."
        f" {len(files) - len(configs)} other files train nothing."
    )
    for cause, names in sorted(stopped.items(), key=lambda it: -len(it[1])):
        print(f"  {len(names)} x {cause}: {', '.join(names)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversions", description=__doc__)
    parser.add_argument("clones", nargs="+", type=Path)
    for clone in parser.parse_args().clones:
        report(clone)


if __name__ == "__main__":
    main()
