"""What a run writes for people: report.html with its charts, and the model card."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import yaml
from huggingface_hub import ModelCardData
from plotly.offline import get_plotlyjs
from tqdm import tqdm

from qlora_dist.config.data import parse_dataset_specs
from qlora_dist.config.model import PREQUANTIZED_FORMATS, AdapterSettings
from qlora_dist.config.objective import DEFAULT_OBJECTIVE, ObjectiveTraits
from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.config.settings import PATH_FLAGS, Settings
from qlora_dist.eval.eval_set import ScoreReport
from qlora_dist.result import RankResult, RunResult
from qlora_dist.runtime.host_memory import format_bytes
from qlora_dist.training.completions import ShownCompletion
from qlora_dist.training.samples import RewardedPair, SampleComparison

REPORT_FILE = "report.html"
MODEL_CARD_FILE = "README.md"
_REWARD_TASK = "text-classification"

Figure = dict[str, object]
"""A Plotly figure. No text of the user's goes into one."""

_BLUE, _ORANGE, _GREY, _GRID = "#2563eb", "#d9530b", "#6b7280", "#e8eaee"
# Up to this many points are drawn as dots too, since one point alone makes no line.
_FEW_POINTS = 30


@dataclass(frozen=True, kw_only=True)
class HtmlReport:
    """The content of report.html, one file about a run that opens with no network."""

    base_model: str
    traits: ObjectiveTraits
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
    extremes: Mapping[str, Sequence[ShownCompletion]] = field(default_factory=dict)
    """The best and the worst of the completions that a run sampled towards its end."""
    rewarded_pairs: Sequence[RewardedPair] = ()
    source_losses: Sequence[str] = ()
    """The name of each held-out source's loss, if there are several."""

    def to_html(self) -> bytes:
        scores = [*self.source_losses, *(self.scores.means if self.scores else ())]
        charts = draw_charts(
            self.metrics, self.resumed_at, self.result.ranks, scores, self.traits.accuracy_metrics
        )
        return render_html_page("report.html.jinja", vars(self), charts)


def render_html_page(template: str, values: Mapping[str, object], charts: Mapping[str, Figure]) -> bytes:
    """Fill a whole page's template, with Plotly and the charts inside the page."""
    return render_template(template, {**values, "charts": list(charts.items()), "plotly": get_plotlyjs()})


def render_template(template: str, values: Mapping[str, object]) -> bytes:
    """Fill one of this folder's Jinja templates."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("qlora_dist.training", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters.update(bytes=format_bytes, seconds=tqdm.format_interval)
    return pages.get_template(template).render(values).encode(errors="backslashreplace")


def draw_charts(
    metrics: Sequence[Mapping[str, float]],
    resumed_at: Sequence[int],
    ranks: Sequence[RankResult],
    scores: Sequence[str],
    accuracy_metrics: Sequence[str],
) -> dict[str, Figure]:
    """Return the report's charts of the losses, scores, speed and memory, by title."""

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

    def bars(size: str, name: str, colour: str) -> dict[str, object]:
        sizes = [getattr(rank, size) / 2**30 for rank in ranks]
        return {
            "type": "bar",
            "name": name,
            "x": list(range(len(ranks))),
            "y": sizes,
            "marker": {"color": colour},
        }

    def trained_and_held_out(key: str, **y_axis: object) -> Figure:
        return over_updates(curve(key, "training"), curve(f"eval_{key}", "held out", _ORANGE), **y_axis)

    keys = dict.fromkeys(key for line in metrics for key in line)
    preference = {}
    if accuracy_metrics and accuracy_metrics[0] in keys:
        preference = dict(
            zip(("Accuracy", "Margin"), map(trained_and_held_out, accuracy_metrics), strict=True)
        )
    if "rewards/accuracies" in keys:
        preference["Rewards"] = over_updates(
            curve("rewards/chosen", "chosen"), curve("rewards/rejected", "rejected", _GREY)
        )
    if "mean_reward" in keys:
        preference["Mean reward"] = trained_and_held_out("mean_reward")
    leading = {"Loss": trained_and_held_out("loss")}
    if "completions/mean_length" in keys:
        by_function = [it for it in keys if it.startswith("rewards/") and it.endswith("/mean")]
        sampled = {
            "Reward": "reward",
            **{f"Reward {it.split('/')[1]}": it for it in by_function if len(by_function) > 1},
            "Completion length, tokens": "completions/mean_length",
            "Share of completions cut off": "completions/clipped_ratio",
            "Entropy of a token, nats": "entropy",
            "Share of prompts with equal rewards": "frac_reward_zero_std",
            "KL from the reference": "kl",
            "Tool calls in a completion": "tools/call_frequency",
        }
        of_samples = {
            title: over_updates(curve(key, "sampled"), curve(f"eval_{key}", "held out, greedy", _ORANGE))
            for title, key in sampled.items()
            if key in keys
        }
        if "reward" in keys:  # It says more than a policy's loss, which has no held-out value.
            leading = of_samples | {"Loss": over_updates(curve("loss", "training"))}
        else:
            leading |= of_samples
        scores = [name for name in scores if name != "reward"]
    if f"eval_{RETAIN_KL}" in keys:
        leading["Drift on the retained set, KL in nats"] = trained_and_held_out(RETAIN_KL, rangemode="tozero")
    return {
        **leading,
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
    """Return a sweep's chart, from each trial's number and its evaluations."""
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
class MultimodalBaseInfo:
    """What a model card must say of a base that has a vision or audio encoder beside its decoder."""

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
    """Return the README.md of a trained adapter or model."""
    model, is_adapter = settings.model, not settings.adapter.is_full_finetune
    traits = settings.objective.traits
    sources = [
        _name_without_local_path(source.path)
        for source in parse_dataset_specs(settings.data.dataset, "dataset")
    ]
    figures = {
        **({"pairs": f"{examples // 2:,}"} if traits.has_pairs else {"examples": f"{examples:,}"}),
        "updates": f"{result.steps:,}",
        "tokens": f"{result.tokens:,}",
        "mean training loss": _format_loss(result.train_loss),
        **({} if traits.has_rewards else {"held-out loss": _format_loss(result.eval_loss)}),
        **{
            f"held-out {name}": _format_eval_metric(name, result)
            for name in result.eval_metrics
            if "logps" not in name
        },
        "status": "the run's best evaluation" if is_best else result.status,
        "hardware": f"{result.world_size} x {result.device_name}",
    }
    table = ["| | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in figures.items())]
    return _render_model_card(
        model.base_model,
        "peft" if is_adapter else "transformers",
        _REWARD_TASK if model.has_score_head else _pipeline_task(saw_images),
        [result.objective, *(["lora"] if is_adapter else [])],
        f"# {'A LoRA adapter' if is_adapter else 'A fine-tuned model'}, trained with qlora-dist",
        _yaml_block({"base_model": _name_without_local_path(model.base_model), "dataset": sources}),
        "\n".join(table),
        "## Use",
        _reward_usage_section(is_adapter, model.quantization)
        if model.has_score_head
        else _usage_section(settings.adapter, model.quantization, wrapper),
        "## Settings",
        _settings_block(settings.fixed_on_resume()),
    )


def merged_model_card(
    settings: Mapping[str, object] | None, base_model: str, dtype: str, own_class: str, *, takes_images: bool
) -> bytes:
    """Return the README.md of a merged model. `settings` are its run's, if we trained it."""
    task = _REWARD_TASK if own_class.endswith("ForSequenceClassification") else _pipeline_task(takes_images)
    return _render_model_card(
        base_model,
        "transformers",
        task,
        [str(settings.get("objective", DEFAULT_OBJECTIVE))] if settings else [],
        "# A fine-tuned model, merged with qlora-dist",
        _yaml_block({"base_model": _name_without_local_path(base_model), "dtype": dtype}),
        "## Use",
        f"transformers' `{own_class}.from_pretrained` and its `{task}` pipeline load this folder."
        f" Keep it in {dtype}, in which it was checked: `merge.json` has the figures.",
        *(["## Settings", _settings_block(settings)] if settings else []),
    )


def _render_model_card(base_model: str, library: str, task: str, tags: list[str], *sections: str) -> bytes:
    """Put the hub's header before `sections`. A card may be published, so it names no local path."""
    header = ModelCardData(
        base_model=None if Path(base_model).expanduser().is_dir() else _name_without_local_path(base_model),
        library_name=library,
        pipeline_tag=task,
        tags=["qlora-dist", *tags],
    )
    licence = "The licence and the limits of the base model and of the data apply.\n"
    return "\n\n".join([f"---\n{header.to_yaml()}\n---", *sections, licence]).encode(
        errors="backslashreplace"
    )


def _pipeline_task(takes_images: bool) -> str:
    return "image-text-to-text" if takes_images else "text-generation"


def _settings_block(settings: Mapping[str, object]) -> str:
    def without_folders(value: object) -> object:
        return list(map(without_folders, value)) if isinstance(value, list) else Path(str(value)).name

    return _yaml_block(
        {
            name: without_folders(value) if name in PATH_FLAGS else value
            for name, value in settings.items()
            if value is not None and value is not False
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
    lines += _quantization_note(quantization)
    if quantization in ("nf4", "fp4") and adapter.saved_module_names:
        lines.append(
            "In a 4-bit base, the head and any linear layers that were trained whole must stay unquantised:"
            " name them in `llm_int8_skip_modules`."
        )
    return "\n".join(lines)


def _reward_usage_section(is_adapter: bool, quantization: str) -> str:
    loader = "AutoPeftModelForSequenceClassification" if is_adapter else "AutoModelForSequenceClassification"
    lines = [
        "A reward model: give it to `qlora-dist generate --dataset` or `qlora-dist grpo --reward_funcs`, or:",
        "",
        "```python",
        "tokenizer = AutoTokenizer.from_pretrained(FOLDER)",
        f"model = {loader}.from_pretrained(FOLDER, num_labels=1)",
        "model.config.get_text_config().pad_token_id = tokenizer.pad_token_id",
        'rewards = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]',
        "```",
    ]
    lines += _quantization_note(quantization)
    return "\n".join(lines)


def _quantization_note(quantization: str) -> list[str]:
    if quantization in ("none", *PREQUANTIZED_FORMATS):
        return []
    return [
        f"It was trained against the base in {quantization}, and is another model on the unquantised one."
    ]


def _name_without_local_path(name: str) -> str:
    path = Path(name).expanduser()
    return path.absolute().name if path.exists() or path.is_absolute() or "*" in name else name


def _format_eval_metric(name: str, result: RunResult) -> str:
    before = f", from {result.base_metrics[name]:.4f} before training" if name in result.base_metrics else ""
    teacher = (
        f"; the teacher has {result.teacher_metrics[name]:.4f}" if name in result.teacher_metrics else ""
    )
    return f"{result.eval_metrics[name]:.4f}{before}{teacher}"


def _format_loss(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"


def _yaml_block(values: Mapping[str, object]) -> str:
    """Return `values` as YAML in a Markdown fence that they can't close. The user's text goes only here."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    fence = "`" * (1 + max([2, *map(len, re.findall("`+", text))]))
    return f"{fence}yaml\n{text}{fence}"
