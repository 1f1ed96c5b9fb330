"""The Python calls. The commands call them too, and the heavy libraries are imported only once they are."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import logging_to_console, quiet_imports
from qlora_dist.runtime.stop import StopListener

if TYPE_CHECKING:
    from qlora_dist.config.parsing.parser import ParsedSettings

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def finetune(
    base_model: PathLike | None = None,
    dataset: PathLike | dict[str, Any] | list[str | dict[str, Any]] | None = None,
    *,
    output_dir: PathLike | None = None,
    config: PathLike | None = None,
    **flags: Any,
) -> RunResult:
    """Train as `qlora-dist sft` does. Each flag is a keyword, and beats the YAML file `config`.

    Bad settings or data raise InputError. A run that stops, diverges or fails its gate returns with that status.
    """
    from qlora_dist.config.parsing.parser import settings_from_keywords

    named = {"base_model": base_model, "dataset": dataset, "output_dir": output_dir, "config": config}
    keywords = {name: value for name, value in named.items() if value is not None} | flags
    with logging_to_console():
        return train(lambda: settings_from_keywords(keywords))


def train(parse: Callable[[], "ParsedSettings"]) -> RunResult:
    """Internal: train with the settings that `parse` gives, then merge and push if they ask for it."""
    # Listen from the first moment: a signal may come while the libraries are still being imported.
    with StopListener().catching_signals() as listener:
        parsed = parse()
        launch.refuse_unconnected_processes()
        for note in parsed.notes:
            logger.info(note)
        with quiet_imports():
            from qlora_dist.export.deliver import deliver
            from qlora_dist.training.job import run_training

        result = run_training(parsed.settings, listener, config_file=parsed.config_file)
    deliver(parsed.settings, result)
    return result
