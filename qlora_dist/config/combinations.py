"""What a strategy can't do. docs/strategies.md shows the same as a table."""

from collections.abc import Iterator

from qlora_dist.config.parsing.faults import Faults
from qlora_dist.config.settings import Settings
from qlora_dist.config.strategies import TRAITS
from qlora_dist.errors import InputError


def refuse_unsupported(settings: Settings, strategy: str) -> None:
    """Raise all that `strategy` can't do of these settings."""
    faults = Faults()
    for fault in _find_unsupported(settings, strategy):
        faults.add(fault)
    faults.raise_any()


def _find_unsupported(settings: Settings, strategy: str) -> Iterator[InputError]:
    optim, adapter = settings.optimizer, settings.adapter
    engine = TRAITS[strategy].engine
    if engine == "deepspeed" and not optim.is_elementwise:
        yield InputError(
            f"ZeRO cuts the optimizer's state into flat pieces, which {optim.optim} can't be saved from.",
            "Use --strategy fsdp; or --optim adamw_torch_fused, another optimizer, which changes the result.",
        )
    if engine == "fsdp1" and (optim.needs_whole_tensors or optim.is_low_bit):
        yield InputError(f"{optim.optim} doesn't work on fsdp1's flat pieces.", "Use --strategy fsdp.")
    if engine == "fsdp2" and adapter.trains_every_weight and optim.needs_whole_tensors:
        yield InputError(
            f"{optim.optim} can't step the sharded weights of a full fine-tune under FSDP2.",
            "Use --strategy ddp; or --optim adamw_torch_8bit or adamw_torch_fused, which changes the result.",
        )
    if settings.model.quantized_training == "int8_weights" and engine != "none":
        yield InputError(
            f"int8_weights keeps no float master that {strategy} could shard.",
            "Use --strategy ddp; or --quantized_training int8_mixed, which changes the result.",
        )
    if engine == "fsdp1":
        extras = {
            "use_dora": adapter.use_dora,
            "train_vision": adapter.train_vision,
            "lora_modules_to_save": adapter.lora_modules_to_save,
            "freeze_embeddings": settings.model.freeze_embeddings,
            "offload": settings.parallel.offload,
            "compile": settings.model.compile,
        }
        for flag in (name for name, is_on in extras.items() if is_on):
            yield InputError(f"fsdp1 doesn't take --{flag}.", "Use --strategy fsdp, which is FSDP2.")
