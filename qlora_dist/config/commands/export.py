"""Settings of `qlora-dist export`."""

from dataclasses import dataclass
from typing import Literal, get_args

from qlora_dist.config.data import Sources
from qlora_dist.config.fields import REQUIRED, flag

GgufType = Literal[
    "q2_k", "q3_k_m", "q4_0", "q4_k_s", "q4_k_m", "q5_0", "q5_k_m", "q6_k", "q8_0", "bf16", "f16", "f32"
]
GGUF_TYPES: tuple[str, ...] = get_args(GgufType)
"""From the coarsest on."""


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Export"""

    adapter: str = flag(
        REQUIRED, "A run's output_dir, one of its checkpoints, or a folder that peft saved.", is_path=True
    )
    output_dir: str = flag(
        REQUIRED, "A new or empty folder. The files appear there once they have been checked.", is_path=True
    )
    format: Literal["gguf"] = flag("gguf", "For llama.cpp and Ollama.")
    gguf_type: Literal["auto", GgufType] = flag(
        "auto", "How the file stores its weights. auto is q8_0, or finer if that loses the fine-tune."
    )
    llama_cpp: str | None = flag(
        None, "The folder of llama.cpp's programs, or a built clone. Default: on PATH.", is_path=True
    )
    dataset: Sources | None = flag(
        None, "Rows whose prompts the check uses. Default: the run's, if they are still there."
    )
    base_model: str | None = flag(
        None, "Hub name or folder. Default: the one that the adapter names.", is_path=True
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub. Default: the adapter's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")
