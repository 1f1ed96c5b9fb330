"""report.html: one file about a run, which opens with no network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
from plotly.offline import get_plotlyjs
from tqdm import tqdm

from qlora_dist.reporting.charts import Figure, draw_charts
from qlora_dist.reporting.result import RunResult
from qlora_dist.reporting.scores import Scores
from qlora_dist.runtime.memory import format_bytes

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class ShownAnswer:
    text: str
    is_cut_off: bool = False


@dataclass(frozen=True)
class Exchange:
    prompt: str
    expected: ShownAnswer
    before: ShownAnswer | None
    after: ShownAnswer | None
    thumbnails: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Report:
    base_model: str
    result: RunResult
    verdict: str
    total_steps: int
    metrics: Sequence[Mapping[str, float]]
    resumed_at: Sequence[int]
    data_lines: Sequence[str]
    data_warnings: list[str]
    exchanges: Sequence[Exchange]
    scores: Scores | None
    run_warnings: list[str]
    settings: str

    def to_html(self) -> bytes:
        scores = list(self.scores.means) if self.scores else []
        charts = draw_charts(self.metrics, self.resumed_at, self.result.ranks, scores)
        return render_page("report.html.jinja", vars(self), charts)


def render_page(template: str, values: Mapping[str, object], charts: Mapping[str, Figure]) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("qlora_dist.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters.update(bytes=format_bytes, seconds=tqdm.format_interval)
    page = pages.get_template(template).render(values, charts=list(charts.items()), plotly=get_plotlyjs())
    return page.encode(errors="backslashreplace")
