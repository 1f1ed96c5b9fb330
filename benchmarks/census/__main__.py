"""Train, reload, merge and sample a shrunken model of every causal and image-text architecture in transformers.

python -m benchmarks.census [MODEL_TYPE ...] [--results FILE] [--write docs/families.md | --check | --decoding | --gguf]
"""

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.census.checkpoints import CLASSES
from benchmarks.census.findings import Finding, append_finding, read_findings
from benchmarks.census.gguf import GGUF_FAMILIES, try_gguf
from benchmarks.census.page import as_markdown
from benchmarks.census.process import in_own_process
from benchmarks.census.trial import try_architecture, try_check, try_decoding
from tests.ranks import CONTEXT

_OTHER_TRIALS = {
    "--check": (try_check, "Only try the start-up check, in each compute type."),
    "--decoding": (try_decoding, "Only compare 200 greedy completions with plain peft's."),
    "--gguf": (try_gguf, "Only export the most used families, and check them in llama-server."),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="Default: all that the results lack.")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="How many run at once.")
    parser.add_argument("--results", type=Path, help="Append each finding to this file, and go on from it.")
    aims = parser.add_mutually_exclusive_group()
    aims.add_argument("--write", type=Path, help="Write the manual's page here, from all the results.")
    for flag, (trial, help_text) in _OTHER_TRIALS.items():
        aims.add_argument(flag, dest="trial", action="store_const", const=trial, help=help_text)
    arguments = parser.parse_args(argv)
    if arguments.results and arguments.trial:
        parser.error("--results is for the whole trial, from which the page is written")
    if unknown := set(arguments.model_types) - set(CLASSES):
        parser.error(f"transformers has no such type as {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        results = arguments.results or Path(scratch, "results.jsonl")
        every = GGUF_FAMILIES if arguments.trial is try_gguf else sorted(CLASSES)
        done = read_findings(results)
        model_types = arguments.model_types or [it for it in every if it not in done]
        _run(arguments.trial or try_architecture, model_types, arguments.jobs, results)
        findings = read_findings(results)
    if arguments.write:
        arguments.write.write_text(as_markdown(list(findings.values())))
    if faults := [name for name, finding in findings.items() if finding.is_fault]:
        print(f"Wrong or crashed: {' '.join(faults)}")
    return int(bool(faults))


def _run(trial: Callable[[str], Finding], model_types: list[str], jobs: int, results: Path) -> None:
    CONTEXT.set_forkserver_preload(["benchmarks.census.process", "qlora_dist.export.merge", "tests.preload"])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ThreadPoolExecutor(jobs) as pool:
        for finding in pool.map(functools.partial(in_own_process, trial=trial), model_types):
            append_finding(results, finding)
            off = f" without {', '.join(finding.switched_off)}" if finding.switched_off else ""
            head = f"{finding.model_type} ({finding.cpu_seconds:.1f} CPU s): {finding.verdict}{off}. {finding.detail}"
            uses = (f"  {name}: {it.verdict}. {it.detail}" for name, it in finding.uses.items())
            print(head, *uses, sep="\n", flush=True)


if __name__ == "__main__":
    sys.exit(main())
