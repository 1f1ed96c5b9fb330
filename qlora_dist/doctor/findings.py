"""What a check found, and how a list of findings is shown."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    hosts_by_finding: dict[Finding, list[str]]

    @classmethod
    def of(cls, findings: Iterable[tuple[str, Finding]]) -> "Diagnosis":
        """From pairs of host and finding. What many ranks found stands once."""
        merged: dict[Finding, dict[str, None]] = {}
        for host, finding in findings:
            merged.setdefault(finding, {})[host] = None
        checks = [finding.check for finding in merged]
        ordered = sorted(merged, key=lambda finding: checks.index(finding.check))
        return cls({finding: list(merged[finding]) for finding in ordered})

    @property
    def is_ok(self) -> bool:
        return all(finding.level != "error" for finding in self.hosts_by_finding)

    def to_json(self) -> str:
        listed = [{**dataclasses.asdict(it), "hosts": hosts} for it, hosts in self.hosts_by_finding.items()]
        return json.dumps({"ok": self.is_ok, "findings": listed})

    def to_text(self) -> str:
        everyone = {host for hosts in self.hosts_by_finding.values() for host in hosts}
        lines = []
        for finding, hosts in self.hosts_by_finding.items():
            where = "" if set(hosts) == everyone else f"{', '.join(hosts)}: "
            lines.append(f"{finding.level:<9}{finding.check:<15}{where}{finding.message}")
            if finding.fix:
                lines.append(f"{'':<24}Fix: {finding.fix}")
        return "\n".join([*lines, "", "Ready to train." if self.is_ok else "Fix the errors before training."])
