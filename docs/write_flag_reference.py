"""Writes flags.md from the settings classes: `make docs`."""

import html
from pathlib import Path
from typing import Any

from qlora_dist.config.commands import (
    DecodingSettings,
    DoctorSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateModelSettings,
    InferenceModelSettings,
    InspectSettings,
    MergeSettings,
    OutputSettings,
    PlanSettings,
    PromptSettings,
    RenameSettings,
    SweepSettings,
)
from qlora_dist.config.flags import format_flag_help, get_flag_fields
from qlora_dist.config.parser import ConfigFileSettings
from qlora_dist.config.serving import ChatSettings, ConversationSettings, ServeSettings
from qlora_dist.config.settings import SETTINGS_SECTIONS

_OPENING = """# Flags

<!-- `make docs` writes this page from qlora_dist/config/. -->

Booleans take `true` or `false`. A flag beats `--config`, which beats the launcher's config file.
`qlora-dist init DIR` has no flags.

## `sft`, `dpo`, `kto`, `grpo`, `reward` and `distill`

Each refuses by name those that have no meaning for it.
A resumed run may change all but those marked *fixed*. Where a flag names a model or data, the content is compared."""

_OTHER_COMMANDS = {
    "`sweep`, beside those of `sft`": [SweepSettings],
    "`inspect`, beside those of `sft`": [InspectSettings],
    "`plan`, beside those of `sft`": [PlanSettings],
    "`evaluate`, beside those of `sft`": [EvaluateSettings],
    "`merge`": [MergeSettings],
    "`export`": [ExportSettings],
    "`rename`": [RenameSettings],
    "`generate`": [GenerateModelSettings, PromptSettings, DecodingSettings, OutputSettings],
    "`serve`": [InferenceModelSettings, ConversationSettings, ServeSettings],
    "`chat`": [InferenceModelSettings, ConversationSettings, ChatSettings],
    "`doctor`": [DoctorSettings],
}


def flag_reference() -> str:
    sections = [_OPENING]
    for part in (ConfigFileSettings, *SETTINGS_SECTIONS.values()):
        sections += [f"### {part.__doc__}", _table([part], marks_fixed=part is not ConfigFileSettings)]
    for title, parts in _OTHER_COMMANDS.items():
        sections += [f"## {title}", _table(parts, marks_fixed=False)]
    return "\n\n".join(sections) + "\n"


def _table(parts: list[Any], *, marks_fixed: bool) -> str:
    lines = ["| flag | meaning |", "| --- | --- |"]
    for field in (field for part in parts for field in get_flag_fields(part)):
        mark = " *fixed*" if marks_fixed and not field.metadata["may_change"] else ""
        lines.append(f"| `--{field.name}`{mark} | {html.escape(format_flag_help(field), quote=False)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(flag_reference())
