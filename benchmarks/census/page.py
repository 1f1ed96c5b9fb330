"""The census as the manual's page of families."""

import re
import textwrap
from collections import Counter, defaultdict

import peft
import transformers

from benchmarks.census.findings import Finding

_HEAD = """# Model families

`make census` writes this page. It shrinks the default config of each causal and image-text architecture in
transformers, saves a random checkpoint, and trains it on text for two updates: on a CPU, in float32, on a 4-bit
base. Plain peft on the checkpoint's own class, and the merged model, must then give the run's held-out loss
within 1e-4. No released weights are involved, and a released config may turn on more: [each run checks its
own](kernels.md#the-start-up-check). [models.md](models.md) says what to know about multimodal and quantised
checkpoints, recurrent layers and experts."""
_USES = (
    "Each of the {count} that train is also tried in three more ways, which plain peft must confirm: greedy sampling,"
    " two updates of `grpo` with their samples' log-probabilities, and `reward` with its scores."
    " {passes}. The exceptions:"
)
_UNCACHED = "it passes, one prompt at a time with no KV cache"
_WIDTH = 140
# A refusal of more types than this is a rule, and only counted.
_MOST_NAMES = 12


def as_markdown(findings: list[Finding]) -> str:
    counts = Counter(finding.verdict for finding in findings)
    ran = len(findings) - counts["not run"]
    rows = defaultdict(list)
    for finding in sorted(findings, key=lambda it: it.model_type):
        without = ", ".join(finding.switched_off) or ("any part" if finding.verdict == "plain" else "")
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
    parts = [_HEAD, textwrap.fill(summary, _WIDTH), "\n".join(header + table), *_exceptions(findings)]
    return "\n\n".join(parts) + "\n"


def _exceptions(findings: list[Finding]) -> list[str]:
    """A paragraph that counts the further uses that pass, and a table of those that don't or are slow."""
    tried = sorted((it for it in findings if it.uses), key=lambda it: it.model_type)
    if not tried:
        return []
    passes = dict.fromkeys(tried[0].uses, 0)
    rows = defaultdict(list)
    for finding in tried:
        for use, outcome in finding.uses.items():
            passes[use] += outcome.verdict == "passes"
            if outcome.verdict != "passes":
                cause = (
                    _general_cause(finding.model_type, outcome.detail) if outcome.verdict == "refused" else ""
                )
                rows[use, outcome.verdict, cause].append(f"`{finding.model_type}`")
            elif outcome.detail.startswith("uncached"):
                rows[use, "slow", _UNCACHED].append(f"`{finding.model_type}`")
    counts = ", ".join(f"{count} pass {use}" for use, count in passes.items())
    table = ["| use | result | cause | `model_type` |", "| --- | --- | --- | --- |"]
    for (use, verdict, cause), names in sorted(rows.items()):
        is_rule = verdict == "refused" and len(names) > _MOST_NAMES
        table.append(
            f"| {use} | {verdict} | {cause} | {f'{len(names)} types' if is_rule else ', '.join(names)} |"
        )
    return [textwrap.fill(_USES.format(count=len(tried), passes=counts), _WIDTH), "\n".join(table)]


def _general_cause(model_type: str, message: str) -> str:
    """A refusal's first clause, without the names that would keep it from its like."""
    clause = re.split(r", so |\.(?: |$)", message)[0]
    clause = re.sub(r"\w+ForSequenceClassification", "its classifier", clause)
    return re.sub(rf"(?<![\w/])(/\S+|{re.escape(model_type)})(?![\w-])", "it", clause).replace("|", "/")
