"""Settings of `qlora-dist evaluate` and `qlora-dist generate`."""

from dataclasses import dataclass
from typing import Any, Literal

from qlora_dist.config.data import FILE_FLAGS, Sources
from qlora_dist.config.fields import flag, require_at_least, require_positive
from qlora_dist.config.model import OwnFourBits
from qlora_dist.errors import InputError

_ADAPTER_HELP = "A run's output_dir, one of its checkpoints, or a folder that peft saved."


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    """Evaluate"""

    adapter: str | None = flag(
        None, f"{_ADAPTER_HELP} It supplies --base_model and the run's template.", is_path=True
    )
    predictions: str | None = flag(
        None, "With eval_metric, write each row with its answer and scores to this new file.", is_path=True
    )
    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True, kw_only=True)
class GenerateModelSettings:
    """Model"""

    adapter: str | None = flag(None, _ADAPTER_HELP, is_path=True)
    base_model: str | None = flag(
        None, "A base or merged model. Default: the one that the adapter names.", is_path=True
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub. Default: the adapter's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")
    quantization: Literal["nf4", "fp4", "int8", "none", OwnFourBits] | None = flag(
        None, "Default: as the adapter was trained; none for a merged model; nf4 for a base alone."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "Compute type. auto is the run's if the device runs it natively, else the fastest."
    )
    strategy: Literal["auto", "ddp", "fsdp", "zero3"] = flag(
        "auto",
        "How several ranks hold the model; each answers its share. auto is the launcher's, or fsdp.",
    )


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    """Prompts"""

    prompt: str | None = flag(None, "One prompt, which is put in the run's template.")
    image: list[str] | str | None = flag(None, "The picture that --prompt is about, or a list of them.")
    messages: list[dict[str, Any]] | None = flag(None, "One conversation, as a JSON list of messages.")
    dataset: Sources | None = flag(None, "Rows to answer, in any form that sft reads. Answers are left out.")
    encoding: str | None = flag(None, "Of text files. Default: UTF-8.")
    txt_format: Literal["text", "jsonl", "csv", "tsv"] | None = flag(None, "What a .txt file holds.")
    tsv_quotes: Literal["csv", "text"] | None = flag(None, "Whether a TSV file's quotes enclose cells.")
    column_names: list[str] | str | None = flag(None, "Names for the columns of a table that has no header.")
    record_path: str | None = flag(None, "In nested data, the keys under which the rows stand.")
    roles: list[str] | str | None = flag(
        None, "The role of each speaker, such as client:user,agent:assistant."
    )
    image_folder: str | None = flag(
        None, "Where the paths of its images start. Default: its own folder.", is_path=True
    )
    prompt_column: list[str] | str | None = flag(
        None, "The prompt's column, or a list of them. Default: the run's, or a known one."
    )
    ignore_columns: list[str] | str | None = flag(None, "Columns and keys to leave out, added to the run's.")
    system_prompt: str | None = flag(None, "Default: the run's. null for none.")
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, "Template variables, added to the run's. null for none."
    )
    max_image_pixels: int | None = flag(None, "Scale larger pictures down to this. Default: the run's.")
    fetch_images: bool = flag(False, "Download the pictures that are named by a web address.")

    def __post_init__(self) -> None:
        given = [name for name in ("prompt", "messages", "dataset") if getattr(self, name) is not None]
        if len(given) != 1:
            cause = f"--{' and --'.join(given)} are given together." if given else "There is no prompt."
            alone = ' For a picture alone, as for a caption, give --prompt "".' * bool(self.image)
            raise InputError(cause, f"Give one of --prompt, --messages and --dataset.{alone}")
        require_at_least(self, 1024, "max_image_pixels")
        if self.image and self.prompt is None:
            raise InputError(
                "--image goes with --prompt.", "In --messages or --dataset, name each picture there."
            )
        for name in (*FILE_FLAGS, "prompt_column"):
            if self.dataset is None and getattr(self, name):
                raise InputError(f"--{name} applies only to --dataset.", "Leave it out.")


@dataclass(frozen=True, kw_only=True)
class DecodingSettings:
    """Answers"""

    max_new_tokens: int = flag(512, "The longest answer. The model's context may cut it shorter.")
    temperature: float = flag(0.0, "0 takes the likeliest token each time; above 0, tokens are sampled.")
    top_p: float = flag(1.0, "Sample from the likeliest tokens that together have this probability.")
    seed: int = flag(42, "For sampling.")
    batch_size: int | None = flag(
        None, "The most prompts that a rank answers together. Default: what memory allows."
    )
    json: bool = flag(False, "Print a JSON line for each answer, as --dataset always does.")

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_new_tokens", "batch_size")
        require_at_least(self, 0, "temperature", "seed")
        require_positive(self, "top_p")
        if self.top_p > 1:
            raise InputError(f"--top_p is {self.top_p}.", "Give a value of at most 1.")
        if self.top_p < 1 and not self.temperature:
            raise InputError("--top_p applies only to sampling.", "Add a --temperature above 0.")


GENERATE_PARTS = (GenerateModelSettings, PromptSettings, DecodingSettings)
