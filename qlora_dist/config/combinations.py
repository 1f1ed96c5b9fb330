"""What a strategy can't do. docs/strategies.md shows the same as a table."""

from qlora_dist.config.settings import Settings
from qlora_dist.config.strategies import TRAITS
from qlora_dist.errors import InputError


def refuse_unsupported(settings: Settings, strategy: str) -> None:
    optim, adapter = settings.optimizer, settings.adapter
    engine = TRAITS[strategy].engine
    if engine == "deepspeed" and not optim.is_elementwise:
        raise InputError(
            f"ZeRO cuts the optimizer's state into flat pieces, which {optim.optim} can't be saved from.",
            "Use --strategy fsdp, or --optim adamw_torch_fused.",
        )
    if engine == "fsdp1" and (optim.needs_whole_tensors or optim.is_low_bit):
        raise InputError(f"{optim.optim} doesn't work on fsdp1's flat pieces.", "Use --strategy fsdp.")
    if engine == "fsdp2" and adapter.trains_every_weight and optim.needs_whole_tensors:
        raise InputError(
            f"{optim.optim} can't step the sharded weights of a full fine-tune under FSDP2.",
            "Use --optim adamw_torch_8bit or adamw_torch_fused.",
        )
    if settings.model.quantized_training == "int8_weights" and engine != "none":
        raise InputError(
            f"int8_weights keeps no float master that {strategy} could shard.",
            "Use --strategy ddp, or --quantized_training int8_mixed.",
        )
    if engine == "fsdp1":
        extras = {
            "use_dora": adapter.use_dora,
            "lora_modules_to_save": adapter.lora_modules_to_save,
            "freeze_embeddings": settings.model.freeze_embeddings,
            "offload": settings.parallel.offload,
            "compile": settings.model.compile,
        }
        if flag := next((name for name, is_on in extras.items() if is_on), None):
            raise InputError(f"fsdp1 doesn't take --{flag}.", "Use --strategy fsdp, which is FSDP2.")
