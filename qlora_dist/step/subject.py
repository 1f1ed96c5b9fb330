"""The model that a command is asked about: a base, a base with an adapter, or a model that a run made."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.record import RECORD_FILE, RunRecord, read_record
from qlora_dist.checkpoint.saved_adapter import MERGE_FILE, SavedAdapter, open_adapter
from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import InputError
from qlora_dist.model.quantization.quantize import stored_quantization
from qlora_dist.model.quantization.shipped import own_four_bits
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    source: ModelSource
    adapter: SavedAdapter | None
    record: RunRecord | None
    """Of the run that made the adapter or, failing that, the model."""
    quantization: str
    """The form in which the weights are the model that was trained. For a base alone, a run's default."""
    is_trained: bool

    def model_settings(self, quantization: str, dtype: str, fast_path: bool, device: Device) -> ModelSettings:
        if dtype == "auto":
            is_float32 = self.record and self.record.settings["dtype"] == "float32"
            dtype = "float32" if is_float32 else device.fastest_dtype
        asked: dict[str, Any] = {"quantization": quantization, "dtype": dtype, "fast_path": fast_path}
        settings = ModelSettings(**vars(self.source.settings) | asked)
        asked["quantization"] = stored_quantization(self.source.config, settings) or quantization
        if self.is_trained and asked["quantization"] != self.quantization:
            logger.warning(
                f"With --quantization {quantization} this is not the model that was trained,"
                f" which is the one with --quantization {self.quantization}."
            )
        return ModelSettings(**vars(self.source.settings) | asked)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """With the run's chat template."""
        tokenizer = self.adapter.tokenizer(self.source) if self.adapter else self.source.tokenizer
        if self.record:
            tokenizer.chat_template = self.record.prompt_format["chat_template"]
        return tokenizer


def open_subject(
    adapter_folder: str | None, base_model: str | None, revision: str | None, trust_remote_code: bool
) -> Subject:
    if not (adapter_folder or base_model):
        raise InputError("There is no model.", "Give --adapter DIR, or a base or merged one as --base_model.")
    if not adapter_folder and Path(str(base_model), "adapter_config.json").expanduser().is_file():
        raise InputError(f"{base_model} is an adapter, not a model.", "Give it as --adapter.")
    if adapter_folder and not Path(adapter_folder, "adapter_config.json").expanduser().exists():
        if Path(adapter_folder, "config.json").expanduser().is_file():
            raise InputError(
                f"{adapter_folder} is a whole model, not an adapter.", "Give it as --base_model."
            )
        if Path(adapter_folder, "sweep.json").expanduser().is_file():
            raise InputError(
                f"{adapter_folder} holds a sweep.", "Give the trial that its sweep.json names as best."
            )
    adapter = open_adapter(Path(adapter_folder)) if adapter_folder else None
    located: dict[str, Any] = {"base_model": base_model, "revision": revision}
    located |= adapter.base_settings(base_model, revision) if adapter else {}
    source = open_model(ModelSettings(**located, trust_remote_code=trust_remote_code))
    stored = stored_quantization(source.config, source.settings)
    if adapter and adapter.record:
        return Subject(source, adapter, adapter.record, adapter.record.settings["quantization"], True)
    path = source.file(RECORD_FILE)
    record = read_record(path.parent) if path else None
    if adapter:
        return Subject(source, adapter, record, stored or "none", False)
    is_trained = bool(record or source.file(MERGE_FILE))
    return Subject(
        source,
        None,
        record,
        stored or ("none" if is_trained else own_four_bits(source.config) or "nf4"),
        is_trained,
    )
