"""Train, reload and merge a shrunken model of every causal and image-text architecture in transformers.

python -m benchmarks.census [MODEL_TYPE ...] [--write docs/families.md | --check | --decoding]
"""

import argparse
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.census.checkpoints import CLASSES
from benchmarks.census.page import as_markdown
from benchmarks.census.process import in_own_process
from benchmarks.census.trial import Finding, try_architecture, try_check, try_decoding
from tests.ranks import CONTEXT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="Default: all.")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="How many run at once.")
    aims = parser.add_mutually_exclusive_group()
    aims.add_argument("--write", type=Path, help="Write the manual's page here.")
    aims.add_argument(
        "--check", action="store_true", help="Only try the start-up check, in each compute type."
    )
    aims.add_argument(
        "--decoding", action="store_true", help="Only compare greedy completions with plain peft's."
    )
    arguments = parser.parse_args()
    trial = try_check if arguments.check else try_decoding if arguments.decoding else try_architecture
    CONTEXT.set_forkserver_preload(["benchmarks.census.process", "qlora_dist.export.merge", "tests.preload"])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    findings: list[Finding] = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        run = functools.partial(in_own_process, trial=trial)
        for finding in pool.map(run, arguments.model_types or sorted(CLASSES)):
            off = f" without {', '.join(finding.switched_off)}" if finding.switched_off else ""
            print(f"{finding.model_type}: {finding.verdict}{off}. {finding.detail}", flush=True)
            findings.append(finding)
    if arguments.write:
        arguments.write.write_text(as_markdown(findings))
    return any(finding.verdict in ("crash", "wrong") for finding in findings)


if __name__ == "__main__":
    sys.exit(main())
