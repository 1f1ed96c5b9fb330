"""`sft` as a Python call."""

import os
from typing import Any

from qlora_dist.reporting.result import RunResult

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
    from qlora_dist.cli.sft import deliver, train
    from qlora_dist.config.parsing.parser import settings_from_keywords
    from qlora_dist.runtime.logs import logging_to_console
    from qlora_dist.runtime.stop import StopListener

    named = {"base_model": base_model, "dataset": dataset, "output_dir": output_dir, "config": config}
    parsed = settings_from_keywords(
        {name: value for name, value in named.items() if value is not None} | flags
    )
    with logging_to_console():
        with StopListener().catching_signals() as listener:
            result = train(parsed, listener)
        deliver(parsed, result)
    return result
