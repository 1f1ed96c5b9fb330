"""All settings of a run, and their flat form: one name for each flag."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

import yaml

from qlora_dist.config.data import DataSettings
from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.config.fields import flags_of
from qlora_dist.config.model import AdapterSettings, ModelSettings
from qlora_dist.config.objective import PREFERENCE_LEARNING_RATES, ObjectiveSettings
from qlora_dist.config.parallel import ParallelSettings
from qlora_dist.config.run import RunSettings
from qlora_dist.config.training import BatchSettings, OptimizerSettings
from qlora_dist.errors import InputError


@dataclass(frozen=True)
class Settings:
    model: ModelSettings
    data: DataSettings
    adapter: AdapterSettings
    batch: BatchSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    run: RunSettings
    evaluation: EvaluationSettings
    objective: ObjectiveSettings

    def __post_init__(self) -> None:
        self.objective.refuse_idle_data_flags(self.data, self.optimizer.neftune_noise_alpha)
        if self.adapter.trains_every_weight and self.model.quantization != "none":
            raise InputError(
                f"--lora_r 0 trains every weight, but {self.model.quantization} weights can't be trained.",
                "Use --quantization none; or a rank above 0, which trains an adapter instead.",
            )
        if self.parallel.offload_activations is True and self.batch.gradient_checkpointing is False:
            raise InputError(
                "--offload_activations keeps only the blocks' inputs, and --gradient_checkpointing is false.",
                "Remove one of them. Either way it is the same run.",
            )
        model, is_full = self.model, self.adapter.trains_every_weight
        if not is_full and (model.freeze_embeddings or model.quantized_training != "none"):
            flag = "freeze_embeddings" if model.freeze_embeddings else "quantized_training"
            raise InputError(
                f"--{flag} is for a full fine-tune.",
                f"Remove --{flag}; or add --lora_r 0, which trains every weight instead of an adapter.",
            )
        if is_full and self.run.merge:
            raise InputError(
                "--lora_r 0 saves a whole model, so there is nothing to merge.", "Remove --merge."
            )
        if model.freeze_embeddings and model.named_tokens:
            raise InputError(
                "--freeze_embeddings and --train_tokens contradict each other.", "Remove one of them."
            )
        if self.adapter.use_dora and model.quantization in ("int4", "nvfp4"):
            raise InputError(
                f"DoRA isn't available on a base that is held in {model.quantization}.",
                "Use --quantization none, which keeps its values in more memory; or train plain LoRA.",
            )
        if self.adapter.use_dora and model.quantization == "int8":
            raise InputError(
                "DoRA isn't available on an int8 base.",
                "Use --quantization nf4 or none, which changes the base that is trained on; or train plain LoRA.",
            )

    @classmethod
    def from_flat(cls, values: Mapping[str, object]) -> "Settings":
        if values.get("lora_r") == 0:
            values = {"quantization": "none", **values}
        if values.get("objective", "sft") != "sft":
            values = {"learning_rate": PREFERENCE_LEARNING_RATES[values.get("lora_r") == 0], **values}
        return cls(**{name: build_part(part, values) for name, part in PARTS.items()})

    def to_flat(self) -> dict[str, Any]:
        values = {name: value for part in PARTS for name, value in vars(getattr(self, part)).items()}
        return {name: value for name, value in values.items() if name in FLAGS}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_flat(), sort_keys=False, allow_unicode=True)

    def replace(self, **changes: object) -> "Settings":
        return Settings.from_flat({**self.to_flat(), "rules": self.data.rules, **changes})

    def result_defining(self) -> dict[str, Any]:
        """The settings that a resumed run may not change."""
        return {
            name: value for name, value in self.to_flat().items() if not FLAGS[name].metadata["may_change"]
        }


PARTS: dict[str, Any] = get_type_hints(Settings)
FLAGS = {field.name: field for part in PARTS.values() for field in flags_of(part)}
PATH_FLAGS = {name for name, field in FLAGS.items() if field.metadata.get("is_path")}
OWN_NAMES = {
    name: field.name for field in FLAGS.values() for name in (field.name, *field.metadata["aliases"])
}
"""Each flag, by any of its names."""


def build_part(part: type, values: Mapping[str, object]) -> Any:
    """Make one settings class from those of the flat `values` that are its own."""
    fields = dataclasses.fields(part)
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in values:
            raise InputError(f"--{field.name} is missing.", f"Add --{field.name}: {field.metadata['help']}")
    return part(**{field.name: values[field.name] for field in fields if field.name in values})
