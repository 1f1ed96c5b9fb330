"""`qlora-dist doctor`"""

from dataclasses import dataclass
from pathlib import Path

from qlora_dist.config.fields import flag, require_positive
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.settings import build_part
from qlora_dist.doctor.findings import Diagnosis
from qlora_dist.runtime.logs import printable, quiet_imports

DESCRIPTION = (
    "Check this machine or, under a launcher, every node of a job. Exits with 2 if it finds an error."
)


@dataclass(frozen=True, kw_only=True)
class DoctorFlags:
    """Doctor"""

    output_dir: str = flag("output", "Where the run will go.", is_path=True)
    cache_dir: str | None = flag(
        None, "Where tokens will be cached. Default: beside Hugging Face's cache.", is_path=True
    )
    timeout: float = flag(120.0, "Seconds to wait for the other ranks.")
    json: bool = flag(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        require_positive(self, "timeout")


def main(argv: list[str]) -> int:
    flags = build_part(DoctorFlags, Flags("doctor", DESCRIPTION, [DoctorFlags]).from_argv(argv))
    with quiet_imports():
        from qlora_dist.doctor.examine import examine

    def show(report: Diagnosis) -> None:
        print(report.to_json() if flags.json else printable(report.to_text()), flush=True)

    return examine(Path(flags.output_dir), flags.cache_dir, flags.timeout, show)
