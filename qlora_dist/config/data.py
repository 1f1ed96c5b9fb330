"""Settings of the data: where it is, how it becomes tokens, and which of them are supervised."""

from dataclasses import dataclass
from typing import Any, Literal

from qlora_dist.config.fields import REQUIRED, flag, require_at_least, require_fraction

Sources = list[str | dict[str, Any]] | dict[str, Any] | str


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    dataset: Sources = flag(
        REQUIRED,
        "File, folder, glob, save_to_disk folder or hub name; or a list of {path, name, split, weight, limit}.",
        aliases=("dataset_dir",),
        may_change=True,
    )
    eval_dataset: Sources | None = flag(
        None, "Held-out data. Default: the source's test or validation split, if any.", may_change=True
    )
    eval_fraction: float | None = flag(None, "Hold out this share of the rows, the same under every seed.")
    cache_dir: str | None = flag(
        None, "Where tokens are cached. Default: beside Hugging Face's cache.", may_change=True
    )
    prompt_column: str | None = flag(None, "The prompt's column, when the shape isn't a known one.")
    completion_column: str | None = flag(None, "The answer's column, when the shape isn't a known one.")
    prompt_template: str = flag(
        "auto", "How a prompt and an answer are joined: auto, chat, alpaca, raw, or a format string."
    )
    system_prompt: str | None = flag(None, "The system prompt. Default: the data's or the template's own.")
    chat_template: str | None = flag(
        None, "A Jinja chat template, or its file. Default: the model's.", may_change=True
    )
    chat_template_kwargs: dict[str, Any] | None = flag(None, "Variables for the chat template.")
    completion_only: bool | None = flag(
        None,
        "Supervise answers only. Default: true where examples have answers, false for plain text.",
        aliases=("completion_only_loss", "assistant_only_loss"),
    )
    response_template: str | None = flag(None, "In plain text, the marker after which an answer starts.")
    instruction_template: str | None = flag(None, "In plain text, the marker that starts the next prompt.")
    max_length: int | None = flag(
        None, "Tokens in an example or packed row. Default: the longest example, within the model's context."
    )
    overlong: Literal["truncate", "drop", "split"] | None = flag(
        None, "What becomes of a longer example. Default: split for plain text, else truncate."
    )
    encoding: str | None = flag(
        None, "Of text files. Default: UTF-8, with or without a byte-order mark.", may_change=True
    )
    bad_rows: Literal["error", "drop"] = flag("error", "Refuse a bad row, or drop and list it.")
    packing: bool = flag(False, "Count the batch size in rows of max_length tokens instead of examples.")

    def __post_init__(self) -> None:
        require_at_least(self, 2, "max_length")
        require_fraction(self, "eval_fraction")
