"""A Python call's keywords, with whatever is no plain value turned into one."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qlora_dist.config.evaluation import IN_PYTHON
from qlora_dist.config.parsing.parser import ParsedSettings, parts_from_keywords, settings_from_keywords
from qlora_dist.errors import InputError
from qlora_dist.interop.configs import lora_flags, trainer_flags
from qlora_dist.interop.tables import as_pictures, as_sources

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import TrainingArguments

    from qlora_dist.scoring.metrics import UserFunction

_DATA_FLAGS = ("dataset", "dataset_dir", "eval_dataset")


@dataclass(frozen=True)
class Call:
    keywords: dict[str, object]
    functions: dict[str, "UserFunction"]
    """The scores that were given as functions, by name."""

    @classmethod
    def of(cls, flags: Mapping[str, object], **named: object) -> "Call":
        """Of `named`, None means not given."""
        keywords = {name: value for name, value in named.items() if value is not None} | dict(flags)
        for name in ("base_model", "adapter"):
            if not isinstance(given := keywords.get(name), str | os.PathLike | None):
                raise InputError(
                    f"{name} is a {type(given).__name__}, but each rank loads its own part from files.",
                    "Give its name on the hub or its folder. A finished run has that as `run.output_dir`.",
                )
        functions = {}
        if (metrics := keywords.get("eval_metric")) is not None:
            specs = []
            for metric in metrics if isinstance(metrics, list | tuple) else [metrics]:
                if callable(metric):
                    name = re.sub(r"\W", "", getattr(metric, "__name__", type(metric).__name__))
                    functions[name] = metric
                specs.append(f"{IN_PYTHON}:{name}" if callable(metric) else metric)
            keywords["eval_metric"] = specs if functions else metrics
        return cls(keywords, functions)

    def settings(
        self, command: str, extra: type | None = None, defaults: Mapping[str, object] | None = None
    ) -> ParsedSettings:
        def parse(keywords: Mapping[str, object]) -> ParsedSettings:
            return settings_from_keywords(keywords, command=command, extra=extra, defaults=defaults)

        # The other flags come first: they say where a table is saved.
        without_data = self.keywords | {
            name: "-" for name in _DATA_FLAGS if self.keywords.get(name) is not None
        }
        return parse(self._with_tables_saved(parse(without_data).settings.data.cache_dir))

    def training_settings(
        self, args: "TrainingArguments | None", peft_config: "LoraConfig | None"
    ) -> ParsedSettings:
        theirs: dict[str, object] = {}
        notes = []
        if args is not None:
            theirs |= trainer_flags(args, self.keywords)
            notes.append(f"From {type(args).__name__}: {_listed(theirs)}.")
        if peft_config is not None:
            model = dataclasses.replace(self, keywords=theirs | self.keywords).settings("sft").settings.model
            lora = lora_flags(peft_config, self.keywords, model)
            theirs |= lora
            notes.append(f"From {type(peft_config).__name__}: {_listed(lora)}.")
        parsed = dataclasses.replace(self, keywords=theirs | self.keywords).settings("sft")
        return dataclasses.replace(parsed, notes=notes + parsed.notes)

    def parts(self, command: str, parts: Sequence[type]) -> list[Any]:
        keywords = self._with_tables_saved(None)
        pictures = {"image": as_pictures(keywords["image"])} if "image" in keywords else {}
        return parts_from_keywords(keywords | pictures, command, parts)

    def _with_tables_saved(self, cache_dir: str | None) -> dict[str, object]:
        return {
            name: as_sources(value, name, cache_dir) if name in _DATA_FLAGS else value
            for name, value in self.keywords.items()
        }


def _listed(flags: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in flags.items())
