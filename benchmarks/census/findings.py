"""What the census finds of an architecture, and the file of results by which it goes on where it stopped."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Verdict = Literal["fast", "plain", "passes", "refused", "not run", "crash", "wrong"]


@dataclass(frozen=True)
class Outcome:
    """How one further use of a model went: it `passes`, is `refused`, `not run` or `wrong`, or ends in a `crash`."""

    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Finding:
    model_type: str
    verdict: Verdict
    """`not run`: plain transformers can't build it this small, or can't run it on text on a CPU.

    `passes`: only the start-up check, decoding or the export was tried.
    """
    detail: str = ""
    switched_off: tuple[str, ...] = ()
    uses: dict[str, Outcome] = field(default_factory=dict)
    """Sampling, GRPO and a reward head, for a model that trains."""
    cpu_seconds: float = 0.0

    @property
    def is_fault(self) -> bool:
        return any(it.verdict in ("crash", "wrong") for it in (self, *self.uses.values()))


def append_finding(path: Path, finding: Finding) -> None:
    with path.open("a") as file:
        file.write(json.dumps(dataclasses.asdict(finding)) + "\n")


def read_findings(path: Path) -> dict[str, Finding]:
    """Each type's latest."""
    findings = {}
    for fields in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        fields["switched_off"] = tuple(fields["switched_off"])
        fields["uses"] = {name: Outcome(**it) for name, it in fields["uses"].items()}
        findings[fields["model_type"]] = Finding(**fields)
    return findings
