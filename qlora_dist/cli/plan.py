"""`qlora-dist plan`: whether a run fits given hardware, and with which settings."""

import json
import logging
from dataclasses import dataclass

from qlora_dist.config.commands.hardware import NO_DATASET, HardwareSettings
from qlora_dist.config.fields import flag
from qlora_dist.config.parsing.parser import parse_settings
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime.logs import printable, quiet_imports

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PlanFlags(HardwareSettings):
    """Plan"""

    json: bool = flag(False, "Print one JSON object.")


def main(argv: list[str]) -> int:
    description = (
        "Estimate a run's memory, disk and time. Given --max_length, it needs only the model's config."
    )
    parsed = parse_settings(
        argv, command="plan", description=description, extra=PlanFlags, defaults={"dataset": NO_DATASET}
    )
    settings = parsed.settings
    if settings.data.max_length is None and settings.data.dataset == NO_DATASET:
        raise InputError("The plan depends on the examples' length.", "Add --max_length, or --dataset.")

    with quiet_imports():
        from qlora_dist.planning.describe import as_json, as_text
        from qlora_dist.training.forecast import forecast_run

    for note in parsed.notes:
        logger.info(note)
    forecast = forecast_run(settings, parsed.extra)
    print(json.dumps(as_json(forecast)) if parsed.extra.json else printable(as_text(forecast)))
    return ExitCode.FINISHED
