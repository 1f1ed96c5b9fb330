"""The census as the manual's page of families."""

import textwrap
from collections import Counter, defaultdict

import peft
import transformers

from benchmarks.census.trial import Finding

_HEAD = """# Model families

`make census` writes this page. It shrinks the default config of each causal and image-text architecture in
transformers, saves a random checkpoint, and trains it on text for two updates: on a CPU, in float32, on a 4-bit
base. Plain peft on the checkpoint's own class, and the merged model, must then give the run's held-out loss
within 1e-4. No released weights are involved, and a released config may turn on more: [each run checks its
own](kernels.md#the-start-up-check). [models.md](models.md) says what to know about multimodal and quantised
checkpoints, recurrent layers and experts."""
_WIDTH = 120


def as_markdown(findings: list[Finding]) -> str:
    counts = Counter(finding.verdict for finding in findings)
    ran = len(findings) - counts["not run"]
    rows = defaultdict(list)
    for finding in sorted(findings, key=lambda it: it.model_type):
        without = " and ".join(finding.switched_off) or ("any part" if finding.verdict == "plain" else "")
        rows[finding.verdict, without].append(f"`{finding.model_type}`")
    order = ["fast", "plain", "refused", "crash", "wrong", "not run"]
    summary = (
        f"With transformers {transformers.__version__} and peft {peft.__version__} there are {len(findings)}."
        f" Plain transformers runs {ran} of them at that size. The others are listed as not run: they need an image"
        " or another package, or their default config doesn't build or shrink."
        f" Of the {ran}, {counts['fast']} take the fast path ({counts['fast'] / ran:.0%}), {counts['plain']} train"
        f" without packed sequences or the chunked loss, and {counts['refused']} are refused, each with its cause."
        f" {counts['crash']} crash, and {counts['wrong']} give another loss."
    )
    table = [
        f"| {verdict} | {without} | {', '.join(rows[verdict, without])} |"
        for verdict, without in sorted(rows, key=lambda row: (order.index(row[0]), row[1]))
    ]
    header = ["| path | without | `model_type` |", "| --- | --- | --- |"]
    return "\n\n".join([_HEAD, textwrap.fill(summary, _WIDTH), "\n".join(header + table)]) + "\n"
