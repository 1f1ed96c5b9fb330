"""`qlora-dist convert`"""

import argparse
import logging
from pathlib import Path

from qlora_dist.errors import ExitCode, InputError
from qlora_dist.interop.convert.job import convert_file
from qlora_dist.runtime.logs import printable

logger = logging.getLogger(__name__)

DESCRIPTION = (
    "Print a config of Axolotl, LLaMA-Factory or TRL as ours. Exits 2 if it asks for what we don't do."
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="qlora-dist convert", description=DESCRIPTION)
    parser.add_argument("file", metavar="FILE.yaml", type=Path)
    parser.add_argument(
        "--objective", choices=["sft", "dpo", "kto"], help="TRL's command, which its file omits."
    )
    flags = parser.parse_args(argv)
    job = convert_file(flags.file.expanduser(), flags.objective)
    print(printable(job.to_yaml()), end="")
    for caution in job.cautions:
        logger.warning(caution)
    if job.unsupported:
        listed = "".join(f"\n  {it}" for it in job.unsupported)
        raise InputError(
            f"The printed config would not train what {flags.file} does. Unsupported:{listed}",
            "Change those keys, or use the printed config if you can do without them.",
        )
    return ExitCode.FINISHED
