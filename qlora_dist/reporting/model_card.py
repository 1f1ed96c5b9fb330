"""README.md beside the adapter. It may be published, so of a local path it gives only the last part."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import ModelCardData

from qlora_dist.config.data import parse_sources
from qlora_dist.config.model import OWN_FOUR_BITS, AdapterSettings
from qlora_dist.config.settings import PATH_FLAGS, Settings
from qlora_dist.reporting.result import RunResult

CARD_FILE = "README.md"


@dataclass(frozen=True)
class Wrapper:
    """A base that has towers beside its decoder."""

    own_class: str
    text_only_class: str | None
    """On it the names differ, so the adapter's config names the right class and excludes this one."""
    grown_vocabulary: int | None

    @property
    def advice(self) -> str:
        resize = f" call `resize_token_embeddings({self.grown_vocabulary})` on it," * bool(
            self.grown_vocabulary
        )
        text = f"With peft, load the base as `{self.own_class}`,{resize} and give it to `PeftModel.from_pretrained`."
        if self.text_only_class:
            text += (
                " `AutoPeftModelForCausalLM` does that by itself."
                f" `AutoModelForCausalLM` gives `{self.text_only_class}`, on which loading the adapter raises."
            )
        return text


def model_card(
    settings: Settings,
    result: RunResult,
    examples: int,
    wrapper: Wrapper | None = None,
    *,
    is_best: bool = False,
    saw_images: bool = False,
) -> bytes:
    model, is_adapter = settings.model, not settings.adapter.trains_every_weight
    base, is_local = _public_name(model.base_model), Path(model.base_model).expanduser().is_dir()
    header = ModelCardData(
        base_model=None if is_local else base,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if saw_images else "text-generation",
        tags=["qlora-dist", result.objective, *(["lora"] if is_adapter else [])],
    )
    sources = [_public_name(source.path) for source in parse_sources(settings.data.dataset, "dataset")]
    figures = {
        **({"pairs": f"{examples // 2:,}"} if result.objective == "dpo" else {"examples": f"{examples:,}"}),
        "updates": f"{result.steps:,}",
        "tokens": f"{result.tokens:,}",
        "mean training loss": _loss(result.train_loss),
        "held-out loss": _loss(result.eval_loss),
        **{f"held-out {name}": _score(name, result) for name in result.eval_metrics if "logps" not in name},
        "status": "the run's best evaluation" if is_best else result.status,
        "hardware": f"{result.world_size} x {result.device_name}",
    }
    table = ["| | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in figures.items())]
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {'A LoRA adapter' if is_adapter else 'A fine-tuned model'}, trained with qlora-dist",
        _yaml_block({"base_model": base, "dataset": sources}),
        "\n".join(table),
        "## Use",
        _usage(settings.adapter, model.quantization, wrapper),
        "## Settings",
        _settings_block(settings.result_defining()),
        "The licence and the limits of the base model and of the data apply.",
    ]
    return ("\n\n".join(sections) + "\n").encode(errors="backslashreplace")


def merged_card(
    settings: Mapping[str, object] | None, base_model: str, dtype: str, own_class: str, *, sees_images: bool
) -> bytes:
    """`settings` are those that the adapter's run recorded, if we trained it."""
    is_local = Path(base_model).expanduser().is_dir()
    task = "image-text-to-text" if sees_images else "text-generation"
    header = ModelCardData(
        base_model=None if is_local else base_model,
        library_name="transformers",
        pipeline_tag=task,
        tags=["qlora-dist", *([str(settings.get("objective", "sft"))] if settings else [])],
    )
    sections = [
        f"---\n{header.to_yaml()}\n---",
        "# A fine-tuned model, merged with qlora-dist",
        _yaml_block({"base_model": _public_name(base_model), "dtype": dtype}),
        "## Use",
        f"transformers' `{own_class}.from_pretrained` and its `{task}` pipeline load this folder."
        f" Keep it in {dtype}, in which it was checked: `merge.json` has the figures.",
        *(["## Settings", _settings_block(settings)] if settings else []),
        "The licence and the limits of the base model and of the data apply.",
    ]
    return ("\n\n".join(sections) + "\n").encode(errors="backslashreplace")


def _settings_block(settings: Mapping[str, object]) -> str:
    return _yaml_block(
        {
            name: Path(str(value)).name if name in PATH_FLAGS else value
            for name, value in settings.items()
            if value not in (None, False)
        }
    )


def _usage(adapter: AdapterSettings, quantization: str, wrapper: Wrapper | None) -> str:
    if adapter.trains_every_weight:
        loader = wrapper.own_class if wrapper else "AutoModelForCausalLM"
        return f"transformers' `{loader}.from_pretrained` loads this folder."
    lines = [
        "```bash",
        'qlora-dist generate --adapter FOLDER --prompt "..."',
        "qlora-dist merge --adapter FOLDER --output_dir merged",
        "```",
        "",
        wrapper.advice if wrapper else "peft's `AutoPeftModelForCausalLM.from_pretrained` loads it too.",
    ]
    if quantization not in ("none", *OWN_FOUR_BITS):
        lines.append(
            f"It was trained against the base in {quantization}, and is another model on the unquantised one."
        )
    if quantization in ("nf4", "fp4") and adapter.saved_module_names:
        lines.append(
            "In a 4-bit base, the head and any linear layers that were trained whole must stay unquantised:"
            " name them in `llm_int8_skip_modules`."
        )
    return "\n".join(lines)


def _public_name(name: str) -> str:
    path = Path(name).expanduser()
    return path.absolute().name if path.exists() or path.is_absolute() or "*" in name else name


def _score(name: str, result: RunResult) -> str:
    before = f", from {result.base_metrics[name]:.4f} before training" if name in result.base_metrics else ""
    return f"{result.eval_metrics[name]:.4f}{before}"


def _loss(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"


def _yaml_block(values: Mapping[str, object]) -> str:
    """The user's text goes only here, inside a fence that it can't close."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    fence = "`" * (1 + max([2, *map(len, re.findall("`+", text))]))
    return f"{fence}yaml\n{text}{fence}"
