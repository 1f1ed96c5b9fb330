"""Libraries that looked for a GPU when they were imported, before one was plugged in."""

import sys


def look_again():
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        for check in vars(checks).values():
            if hasattr(check, "cache_clear") and any(
                word in check.__name__ for word in ("cuda", "bf16", "tf32")
            ):
                check.cache_clear()
    if "deepspeed" in sys.modules:
        from deepspeed.accelerator import set_accelerator
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        set_accelerator(CUDA_Accelerator())
