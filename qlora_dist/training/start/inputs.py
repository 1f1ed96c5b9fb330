"""The files and folders that a run reads, and so must never move or replace."""

import glob
import os
from pathlib import Path

from qlora_dist.config.data import parse_sources
from qlora_dist.config.settings import Settings


def find_inputs(settings: Settings, config_file: str | None) -> dict[Path, str]:
    """Each path that the settings name, and what lies directly in such a folder, with its flag."""
    data = settings.data
    named = [
        ("base_model", settings.model.base_model),
        ("init_adapter", settings.adapter.init_adapter),
        ("chat_template", data.chat_template),
        ("deepspeed", settings.parallel.deepspeed),
        ("config", config_file),
        *(("eval_metric", spec.rpartition(":")[0]) for spec in settings.evaluation.metrics.values()),
    ]
    for flag, sources in (("dataset", data.dataset), ("eval_dataset", data.eval_dataset)):
        for source in parse_sources(sources, flag) if sources else ():
            pattern = os.path.expanduser(source.path)  # noqa: PTH111
            named += [(flag, it) for it in (source.path, *glob.glob(pattern, recursive=True))]  # noqa: PTH207
    inputs: dict[Path, str] = {}
    for flag, name in named:
        # os.path takes what is no path at all, such as a template's text.
        if name and os.path.exists(expanded := os.path.expanduser(name)):  # noqa: PTH110, PTH111
            path = Path(expanded).absolute()
            inputs |= dict.fromkeys([path, *path.glob("*")], flag)
    return inputs
