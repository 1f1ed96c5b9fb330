"""Settings of `qlora-dist merge` and `qlora-dist rename`."""

from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.fields import REQUIRED, flag


@dataclass(frozen=True, kw_only=True)
class MergeSettings:
    """Merge"""

    adapter: str = flag(
        REQUIRED, "A run's output_dir, one of its checkpoints, or a folder that peft saved.", is_path=True
    )
    output_dir: str = flag(
        REQUIRED, "A new or empty folder. The model appears there once it has been checked.", is_path=True
    )
    merge_base: Literal["dequantized", "original"] = flag(
        "dequantized", "Merge into the base as it was trained against, or as it was before quantising."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto",
        "Type of the written weights. auto is the base's, or the narrowest wider one that keeps the fine-tune.",
    )
    quantization: Literal["nf4", "fp4", "int8", "none"] | None = flag(
        None, "For an adapter from plain peft: how its base was quantised in training. Default: not at all."
    )
    base_model: str | None = flag(
        None, "Hub name or folder. Default: the one that the adapter names.", is_path=True
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub. Default: the adapter's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")


@dataclass(frozen=True, kw_only=True)
class RenameSettings:
    """Rename"""

    adapter: str = flag(
        REQUIRED, "A run's output_dir, one of its checkpoints, or a folder that peft saved.", is_path=True
    )
    output_dir: str = flag(REQUIRED, "A new or empty folder, for the copy.", is_path=True)
    base_model: str | None = flag(
        None, "Hub name or folder. Default: the one that the adapter names.", is_path=True
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub. Default: the adapter's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")
