"""`qlora-dist sft`"""

import logging

from qlora_dist.config.parser import ParsedSettings, parse_settings
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime.launch import refuse_unconnected_processes
from qlora_dist.runtime.logs import quiet_imports
from qlora_dist.runtime.stop import StopListener

logger = logging.getLogger(__name__)

DESCRIPTION = "Fine-tune a language model. Run it again in the same output_dir, and it goes on where it was."


def main(argv: list[str]) -> int:
    # Listen from the first moment: a signal may come while the libraries are still being imported.
    with StopListener().catching_signals() as listener:
        return train(parse_settings(argv, command="sft", description=DESCRIPTION), listener).exit_code


def train(parsed: ParsedSettings, listener: StopListener) -> RunResult:
    refuse_unconnected_processes()
    for note in parsed.notes:
        logger.info(note)
    with quiet_imports():
        from qlora_dist.training.job import run_training

    return run_training(parsed.settings, listener)
