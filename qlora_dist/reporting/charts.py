"""A run's curves, as Plotly figures in plain dictionaries. No text of the user's goes into them."""

from collections.abc import Mapping, Sequence

from qlora_dist.reporting.result import RankResult

Figure = dict[str, object]

_BLUE, _ORANGE, _GREY, _GRID = "#2563eb", "#d9530b", "#6b7280", "#e8eaee"
# Up to this many points are drawn as dots too, since one point alone makes no line.
_FEW_POINTS = 30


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
        return _figure(
            [it for it in curves if it["x"]], x_axis, y_axis, shapes=list(map(_resume_mark, resumed_at))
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
        "Memory of each rank, GiB": _figure(
            [bars("peak_memory_bytes", "peak", _BLUE), bars("base_weight_bytes", "base weights", _GREY)],
            {"title": {"text": "rank"}, "type": "category"},
            {},
        ),
    }


def draw_trials(curves: Mapping[int, Sequence[tuple[float | None, float | None]]]) -> Figure:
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
    return _figure(traces, {"title": {"text": "update"}}, {}, height=400, showlegend=True)


def _resume_mark(step: int) -> dict[str, object]:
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


def _figure(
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
