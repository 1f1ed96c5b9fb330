"""What a run writes for people: report.html with its charts, and the model card."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml
from huggingface_hub import ModelCardData
from plotly.offline import get_plotlyjs
from tqdm import tqdm

from qlora_dist.config.data import parse_dataset_specs
from qlora_dist.config.model import PREQUANTIZED_FORMATS, AdapterSettings
from qlora_dist.config.settings import PATH_FLAGS, Settings
from qlora_dist.eval.eval_set import ScoreReport
from qlora_dist.result import RankResult, RunResult
from qlora_dist.runtime.host_memory import format_bytes

Figure = dict[str, object]

_BLUE, _ORANGE, _GREY, _GRID = "#2563eb", "#d9530b", "#6b7280", "#e8eaee"
# Up to this many points are drawn as dots too, since one point alone makes no line.
_FEW_POINTS = 30

REPORT_FILE = "report.html"

MODEL_CARD_FILE = "README.md"


def draw_charts(
    metrics: Sequence[Mapping[str, float]],
    resumed_at: Sequence[int],
    ranks: Sequence[RankResult],
    scores: Sequence[str] = (),
) -> dict[str, Figure]:
    """By title."""

    def curve(key: str, name: str, colour: str = _BLUE) -> dict[str, object]:
        lines = [line for line in metrics if key in line]
        return {
            "type": "scatter",
            "name": name,
            "x": [line["step"] for line in lines],
            "y": [line[key] for line in lines],
            "mode": "lines+markers" if len(lines) <= _FEW_POINTS or key.startswith("eval_") else "lines",
            "line": {"color": colour, "width": 1.5},
        }

    def over_updates(*curves: dict[str, object], **y_axis: object) -> Figure:
        last = max((line["step"] for line in metrics), default=0)
        x_axis = {"title": {"text": "update"}, **({"dtick": 1} if last < 10 else {})}
        return _plotly_figure(
            [it for it in curves if it["x"]], x_axis, y_axis, shapes=list(map(_resume_marker, resumed_at))
        )

    def bars(field: str, name: str, colour: str) -> dict[str, object]:
        sizes = [getattr(rank, field) / 2**30 for rank in ranks]
        return {
            "type": "bar",
            "name": name,
            "x": list(range(len(ranks))),
            "y": sizes,
            "marker": {"color": colour},
        }

    preference = {}
    if any("rewards/accuracies" in line for line in metrics):
        for title, key in (("Accuracy", "rewards/accuracies"), ("Margin", "rewards/margins")):
            preference[title] = over_updates(
                curve(key, "training"), curve(f"eval_{key}", "held out", _ORANGE)
            )
        preference["Rewards"] = over_updates(
            curve("rewards/chosen", "chosen"), curve("rewards/rejected", "rejected", _GREY)
        )
    return {
        "Loss": over_updates(curve("loss", "training"), curve("eval_loss", "held out", _ORANGE)),
        **{f"Held-out {name}": over_updates(curve(f"eval_{name}", "held out", _ORANGE)) for name in scores},
        **preference,
        "Learning rate": over_updates(
            curve("learning_rate", "learning rate"), tickformat=".1e", rangemode="tozero"
        ),
        "Gradient norm": over_updates(curve("grad_norm", "before clipping"), rangemode="tozero"),
        "Tokens a second": over_updates(curve("tokens_per_s", "without padding"), rangemode="tozero"),
        "Memory of each rank, GiB": _plotly_figure(
            [bars("peak_memory_bytes", "peak", _BLUE), bars("base_weight_bytes", "base weights", _GREY)],
            {"title": {"text": "rank"}, "type": "category"},
            {},
        ),
    }


def draw_sweep_chart(curves: Mapping[int, Sequence[tuple[float | None, float | None]]]) -> Figure:
    """A sweep's chart, from each trial's number and its evaluations."""
    traces: list[dict[str, object]] = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": f"trial {number}",
            "x": [step for step, _ in points],
            "y": [value for _, value in points],
        }
        for number, points in curves.items()
    ]
    return _plotly_figure(traces, {"title": {"text": "update"}}, {}, height=400, showlegend=True)


def _resume_marker(step: int) -> dict[str, object]:
    return {
        "type": "line",
        "x0": step,
        "x1": step,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": _GREY, "width": 1, "dash": "dot"},
        "label": {"text": "resumed", "textposition": "end", "yanchor": "bottom", "font": {"size": 11}},
    }


def _plotly_figure(
    traces: list[dict[str, object]], x_axis: dict[str, object], y_axis: dict[str, object], **more: object
) -> Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    layout = {
        "height": 270,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "hovermode": "x unified",
        "xaxis": axis | x_axis,
        "yaxis": axis | y_axis,
    }
    return {"data": traces, "layout": layout | more}


@dataclass(frozen=True)
class DisplayedCompletion:
    text: str
    is_cut_off: bool = False


@dataclass(frozen=True)
class SampleComparison:
    prompt: str
    expected: DisplayedCompletion
    before: DisplayedCompletion | None
    after: DisplayedCompletion | None
    thumbnails: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class HtmlReport:
    base_model: str
    result: RunResult
    verdict: str
    total_steps: int
    metrics: Sequence[Mapping[str, float]]
    resumed_at: Sequence[int]
    data_lines: Sequence[str]
    data_warnings: list[str]
    exchanges: Sequence[SampleComparison]
    scores: ScoreReport | None
    run_warnings: list[str]
    settings: str

    def to_html(self) -> bytes:
        scores = list(self.scores.means) if self.scores else []
        charts = draw_charts(self.metrics, self.resumed_at, self.result.ranks, scores)
        return render_html_page("report.html.jinja", vars(self), charts)


def render_html_page(template: str, values: Mapping[str, object], charts: Mapping[str, Figure]) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("qlora_dist.training", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters.update(bytes=format_bytes, seconds=tqdm.format_interval)
    page = pages.get_template(template).render(values, charts=list(charts.items()), plotly=get_plotlyjs())
    return page.encode(errors="backslashreplace")


@dataclass(frozen=True)
class MultimodalBaseInfo:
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
    wrapper: MultimodalBaseInfo | None = None,
    *,
    is_best: bool = False,
    saw_images: bool = False,
) -> bytes:
    model, is_adapter = settings.model, not settings.adapter.is_full_finetune
    base, is_local = _name_without_local_path(model.base_model), Path(model.base_model).expanduser().is_dir()
    header = ModelCardData(
        base_model=None if is_local else base,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if saw_images else "text-generation",
        tags=["qlora-dist", result.objective, *(["lora"] if is_adapter else [])],
    )
    sources = [
        _name_without_local_path(source.path)
        for source in parse_dataset_specs(settings.data.dataset, "dataset")
    ]
    figures = {
        **({"pairs": f"{examples // 2:,}"} if result.objective == "dpo" else {"examples": f"{examples:,}"}),
        "updates": f"{result.steps:,}",
        "tokens": f"{result.tokens:,}",
        "mean training loss": _format_loss(result.train_loss),
        "held-out loss": _format_loss(result.eval_loss),
        **{
            f"held-out {name}": _format_eval_metric(name, result)
            for name in result.eval_metrics
            if "logps" not in name
        },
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
        _usage_section(settings.adapter, model.quantization, wrapper),
        "## Settings",
        _settings_block(settings.fixed_on_resume()),
        "The licence and the limits of the base model and of the data apply.",
    ]
    return ("\n\n".join(sections) + "\n").encode(errors="backslashreplace")


def merged_model_card(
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
        _yaml_block({"base_model": _name_without_local_path(base_model), "dtype": dtype}),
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


def _usage_section(adapter: AdapterSettings, quantization: str, wrapper: MultimodalBaseInfo | None) -> str:
    if adapter.is_full_finetune:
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
    if quantization not in ("none", *PREQUANTIZED_FORMATS):
        lines.append(
            f"It was trained against the base in {quantization}, and is another model on the unquantised one."
        )
    if quantization in ("nf4", "fp4") and adapter.saved_module_names:
        lines.append(
            "In a 4-bit base, the head and any linear layers that were trained whole must stay unquantised:"
            " name them in `llm_int8_skip_modules`."
        )
    return "\n".join(lines)


def _name_without_local_path(name: str) -> str:
    path = Path(name).expanduser()
    return path.absolute().name if path.exists() or path.is_absolute() or "*" in name else name


def _format_eval_metric(name: str, result: RunResult) -> str:
    before = f", from {result.base_metrics[name]:.4f} before training" if name in result.base_metrics else ""
    return f"{result.eval_metrics[name]:.4f}{before}"


def _format_loss(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"


def _yaml_block(values: Mapping[str, object]) -> str:
    """The user's text goes only here, inside a fence that it can't close."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    fence = "`" * (1 + max([2, *map(len, re.findall("`+", text))]))
    return f"{fence}yaml\n{text}{fence}"
