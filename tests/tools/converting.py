"""Converts another trainer's config in the working folder."""

from pathlib import Path

import yaml

from qlora_dist.tools.convert.command import convert_config_file, format_converted_config


def convert(config, objective=None):
    """Writes theirs.yaml and ours.yaml, and gives the conversion."""
    Path("theirs.yaml").write_text(yaml.safe_dump(config))
    job = convert_config_file(Path("theirs.yaml"), objective)
    Path("ours.yaml").write_text(format_converted_config(job))
    return job
