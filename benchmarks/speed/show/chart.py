"""The results as one chart: a panel for each workload."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.speed.results import Comparison
from benchmarks.speed.workloads import WORKLOADS

_OURS, _PEERS = "#1f6feb", "#9aa4af"


def draw_chart(comparisons: Sequence[Comparison], path: Path) -> None:
    """Runs are never mixed: of a workload's runs, it shows the last of those with the most contenders."""
    chosen = {
        (it.setting.workload, it.setting.dtype): it
        for it in sorted(comparisons, key=lambda it: (len(it.medians), it.setting.run))
        if it.medians
    }
    panels = [chosen[key] for key in sorted(chosen, key=lambda key: (list(WORKLOADS).index(key[0]), key[1]))]
    if not panels:
        raise ValueError("Nothing was measured, so there is no chart.")
    heights = [len(panel.medians) for panel in panels]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 0.45 * len(panels) + 0.3), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, panel in zip(grid[:, 0], panels, strict=True):
        is_memory = panel.setting.workload == "long"
        figures = list(panel.medians.values())
        bars = axes.barh(
            [it.contender.label for it in figures],
            [it.peak_bytes / 2**20 if is_memory else it.speed for it in figures],
            color=[_OURS if it.contender.trainer == "qlora_dist" else _PEERS for it in figures],
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        unit = "peak MiB, less is better" if is_memory else "tokens a second"
        title = f"{WORKLOADS[panel.setting.workload].title}, {panel.setting.dtype}: {unit}"
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    machines = dict.fromkeys(f"{panel.setting.model} on {panel.setting.hardware}" for panel in panels)
    figure.supxlabel("\n".join(machines), fontsize=8)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "speed", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
