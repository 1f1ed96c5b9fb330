"""Resolves which model an engine loads, and how: from the flags, the device, the checkpoint and a saved adapter."""

import dataclasses
import importlib.util
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.adapter import MERGE_FILE, SavedAdapter, open_adapter
from qlora_dist.checkpoint.format import RUN_RECORD_FILE, RunRecord, read_run_record
from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.model import PREQUANTIZED_FORMATS, STRATEGY_TRAITS, AdapterSettings, ModelSettings
from qlora_dist.config.settings import Settings, check_strategy_support
from qlora_dist.data.render.choices import Choices
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.errors import InputError
from qlora_dist.models.quantize import PADDED_MODES, stored_bnb_quant_type
from qlora_dist.models.reward_config import is_sequence_classifier
from qlora_dist.models.score_head import initial_score_weight
from qlora_dist.models.skeleton import SCORE_HEAD
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import checkpoint_quant_method, native_4bit_format, resolve_quantization
from qlora_dist.remote.inputs import locate_adapter
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InferenceModel:
    """The model that a command runs: a base, a base with an adapter, or a model that a run made."""

    source: ModelSource
    adapter: SavedAdapter | None
    record: RunRecord | None
    """Of the run that made the adapter or, failing that, the model."""
    quantization: str
    """The form in which the weights are the model that was trained. For a base alone, a run's default."""
    is_trained: bool

    @property
    def is_reward_model(self) -> bool:
        return bool(self.source.settings.has_score_head)

    @property
    def name(self) -> str:
        return str(self.adapter.folder) if self.adapter else self.source.settings.base_model

    @property
    def pad_token_id(self) -> int | None:
        """That which a reward model skips at a text's end. An adapter has no config, so its tokenizer says."""
        if self.adapter and self.is_reward_model:
            return self.tokenizer().pad_token_id
        return getattr(self.source.config.get_text_config(), "pad_token_id", None)

    def refuse_reward_model(self, command: str) -> None:
        if self.is_reward_model:
            raise InputError(
                f"{self.name} is a reward model, which writes no text, and {command} needs a language model.",
                "To score answers with it, use `generate --dataset`; to train by it, `grpo --reward_funcs`.",
            )

    def model_settings(self, quantization: str, dtype: str, fast_path: bool, ranks: Ranks) -> ModelSettings:
        """The settings with which to load it. `auto` is float32 for a run in float32, and else the fastest dtype."""
        if dtype == "auto":
            is_float32 = self.record and self.record.settings["dtype"] == "float32"
            dtype = "float32" if is_float32 else ranks.broadcast(ranks.device.fastest_dtype)
        asked: dict[str, Any] = {"quantization": quantization, "dtype": dtype, "fast_path": fast_path}
        settings = ModelSettings(**vars(self.source.settings) | asked)
        asked["quantization"] = stored_bnb_quant_type(self.source.config, settings) or quantization
        if self.is_trained and asked["quantization"] != self.quantization:
            logger.warning(
                f"With --quantization {quantization} this is not the model that was trained,"
                f" which is the one with --quantization {self.quantization}."
            )
        return ModelSettings(**vars(self.source.settings) | asked)

    @property
    def known_choices(self) -> Choices | None:
        """The run's choices or, if it had no --choices, its answers if those were plainly labels."""
        stored = self.record and self.record.notes.choices
        return Choices(**stored) if stored else None

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's tokenizer, with the chat template that it was trained with."""
        tokenizer = self.adapter.tokenizer(self.source) if self.adapter else self.source.tokenizer
        if self.record:
            tokenizer.chat_template = self.record.prompt_format["chat_template"]
        return tokenizer


def open_inference_model(
    adapter_folder: str | None, base_model: str | None, revision: str | None, trust_remote_code: bool
) -> InferenceModel:
    """Finds the model that --adapter and --base_model name, and the run that made it."""
    if not (adapter_folder or base_model):
        raise InputError("There is no model.", "Give --adapter DIR, or a base or merged one as --base_model.")
    folder = locate_adapter(adapter_folder) if adapter_folder else None
    if not folder and Path(str(base_model), "adapter_config.json").expanduser().is_file():
        raise InputError(f"{base_model} is an adapter, not a model.", "Give it as --adapter.")
    if folder and not (folder / "adapter_config.json").exists():
        if (folder / "config.json").is_file():
            raise InputError(
                f"{adapter_folder} is a whole model, not an adapter.", "Give it as --base_model."
            )
        if (folder / "sweep.json").is_file():
            raise InputError(
                f"{adapter_folder} holds a sweep.", "Give the trial that its sweep.json names as best."
            )
    adapter = open_adapter(folder) if folder else None
    located: dict[str, Any] = {"base_model": base_model, "revision": revision}
    located |= adapter.base_settings(base_model, revision) if adapter else {}
    source = open_model(ModelSettings(**located, trust_remote_code=trust_remote_code))
    if is_sequence_classifier(source.config) and not source.settings.has_score_head:
        source = open_model(dataclasses.replace(source.settings, has_score_head=True))
    stored = stored_bnb_quant_type(source.config, source.settings)
    if adapter and adapter.record:
        return InferenceModel(source, adapter, adapter.record, adapter.record.settings["quantization"], True)
    path = source.file(RUN_RECORD_FILE)
    record = read_run_record(path.parent) if path else None
    if adapter:
        return InferenceModel(source, adapter, record, stored or "none", False)
    is_trained = bool(record or source.file(MERGE_FILE) or source.settings.has_score_head)
    return InferenceModel(
        source,
        None,
        record,
        stored or ("none" if is_trained else native_4bit_format(source.config) or "nf4"),
        is_trained,
    )


def open_init_adapter(settings: Settings, own: Path | None = None) -> SavedAdapter | None:
    """Opens the adapter of --init_adapter or, once the run has saved its `own`, that one."""
    if not (path := settings.adapter.init_adapter):
        return None
    adapter = open_adapter(own or locate_adapter(path))
    if adapter.is_reward_model and not settings.model.has_score_head:
        raise InputError(
            f"--init_adapter {path} is a reward model, which writes no text.",
            "Give a language model's adapter. `reward` trains a reward model further, and grpo takes one as"
            " --reward_funcs.",
        )
    if settings.model.has_score_head and not adapter.is_reward_model:
        logger.info(f"{path} is a language model's adapter, so the score head starts anew.")
        return adapter.with_score_head(
            initial_score_weight(open_model(settings.model).config, settings.optimizer.seed)
        )
    return adapter


def with_image_size_of(settings: Settings, init_adapter: SavedAdapter | None) -> Settings:
    """Takes --max_image_pixels from the initial adapter, so that it gets images at the size that it learned."""
    record = init_adapter.record if init_adapter else None
    if settings.data.max_image_pixels or not (pixels := record and record.settings.get("max_image_pixels")):
        return settings
    logger.info(f"--max_image_pixels is {pixels}, as for --init_adapter.")
    return settings.replace(max_image_pixels=pixels)


def resolve_training_settings(
    settings: Settings, init_adapter: SavedAdapter | None, ranks: Ranks, resumed: RunRecord | None = None
) -> tuple[Settings, ModelSource]:
    """Gives the model's open settings their values, and refuses those that these ranks can't train with.

    What depends on the hardware keeps the value that a `resumed` run began with.
    """
    stored = resumed.settings if resumed else {}
    dtype = str(settings.model.dtype)
    if dtype == "auto":
        dtype = stored.get("dtype") or ranks.broadcast(ranks.device.fastest_dtype)
    if dtype == "bfloat16" and not ranks.device.has_native_bfloat16:
        _warn_of_emulated_bfloat16(ranks.device)
    changes: dict[str, Any] = {"dtype": dtype}
    if settings.model.base_matmul == "auto":
        # Whoever asks for float32 asks for exact sums. A CPU that only lacks bfloat16 may still take int8.
        asks_for_exact = settings.model.dtype == "float32"
        changes["base_matmul"] = stored.get("base_matmul") or ("exact" if asks_for_exact else "auto")
    if init_adapter:
        theirs = _lora_settings_of(init_adapter, settings.adapter)
        # peft may have saved the run's own adapter with other names for the same layers.
        is_own = resumed and init_adapter.record == resumed
        changes |= {name: stored[name] for name in theirs} if is_own else theirs
    elif not settings.adapter.is_full_finetune:
        changes |= {"lora_alpha": settings.adapter.alpha, "lora_targets": settings.adapter.target_names}
    with ranks.local_main_first():
        changes["quantization"] = _quantization_of_base(open_model(settings.model), settings)
    settings = with_image_size_of(settings.replace(**changes), init_adapter)
    _check_device_support(settings, ranks)
    check_strategy_support(settings, settings.parallel.resolve_strategy(ranks.world_size))
    return settings, open_model(settings.model)


def check_installed_packages(settings: Settings, world_size: int) -> None:
    """Refuses settings that need an optional package which isn't installed."""
    strategy = settings.parallel.resolve_strategy(world_size)
    if STRATEGY_TRAITS[strategy].engine == "deepspeed" and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f"{strategy} needs DeepSpeed, which isn't installed.", "Run `pip install deepspeed`."
        )
    needs_torchao = settings.optimizer.is_from_torchao or settings.model.quantized_training != "none"
    if needs_torchao and importlib.util.find_spec("torchao") is None:
        raise InputError("This optimizer or quantised training needs torchao.", "Run `pip install torchao`.")


def _quantization_of_base(source: ModelSource, settings: Settings) -> str:
    """The flag's value, unless the checkpoint ships in a 4-bit format that is used as it is."""
    asked = settings.model.quantization
    stored = stored_bnb_quant_type(source.config, settings.model)
    held = stored or resolve_quantization(source.config, settings)
    if stored or held in PREQUANTIZED_FORMATS:
        logger.info(f"The checkpoint is {held} already, and is used as it is.")
        return held
    if shipped := checkpoint_quant_method(source.config, settings.model.base_model):
        again = (
            "" if asked == "none" else f" and rounded again, to {asked}. --quantization none keeps its values"
        )
        logger.info(f"The checkpoint is stored as {shipped}. It is made dense while it loads{again}.")
    return asked


def _check_device_support(settings: Settings, ranks: Ranks) -> None:
    if settings.model.quantization == "fp4" and not ranks.device.has_fp4:
        raise InputError(
            f"bitsandbytes has no fp4 on {ranks.device.type}.",
            "Use --quantization nf4, which rounds the base differently.",
        )
    if settings.model.compile and not ranks.device.has_inductor:
        raise InputError(
            f"torch's compiler makes no code for {ranks.device.type}.",
            "Remove --compile: it changes only the speed.",
        )
    if settings.model.quantized_training in PADDED_MODES and any(ranks.gather(ranks.device.is_before_ampere)):
        raise InputError(
            f"--quantized_training {settings.model.quantized_training} needs Ampere GPUs or later:"
            " Triton compiles no int8 matrix product for older ones, such as a T4.",
            "Remove --quantized_training, or use newer GPUs.",
        )


def _warn_of_emulated_bfloat16(device: Device) -> None:
    message = f"This device has no native bfloat16: {device.fastest_dtype} is many times faster."
    if device.is_before_ampere:
        message += (
            " No fused attention kernel takes bfloat16 here, so attention's memory grows with the square of"
            " an example's length. The memory plan doesn't count that, and long examples may not fit."
        )
    logger.warning(message)


def _lora_settings_of(adapter: SavedAdapter, given: AdapterSettings) -> dict[str, Any]:
    config = adapter.config
    targets = [
        *split_comma_list(
            sorted(config.target_modules) if isinstance(config.target_modules, set) else config.target_modules
        ),
        *(config.target_parameters or []),
    ]
    theirs = {
        "lora_r": config.r,
        "lora_alpha": float(config.lora_alpha),
        "lora_dropout": config.lora_dropout,
        "lora_targets": sorted(targets),
        "use_rslora": config.use_rslora,
        "use_dora": config.use_dora,
        # peft adds both names of a classifier's head by itself.
        "lora_modules_to_save": sorted({*(config.modules_to_save or ())} - {SCORE_HEAD, "classifier"}),
    }
    ours = vars(given) | {
        "lora_targets": given.target_names,
        "lora_modules_to_save": given.saved_module_names,
    }
    for name, value in theirs.items():
        if getattr(given, name) != getattr(AdapterSettings, name) and ours[name] != value:
            raise InputError(
                f"--{name} is {getattr(given, name)}, and {adapter.folder} has {value}.",
                f"Remove --{name}: the run takes its LoRA settings from --init_adapter.",
            )
    logger.info(
        f"Starting from {adapter.folder}, with its settings: r {config.r}, alpha {config.lora_alpha}."
    )
    return theirs
