"""Progress on rank 0: a bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections.abc import Mapping

from tqdm import tqdm

from qlora_dist.runtime.logs import shows_bars

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


class ProgressDisplay:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step, self._total_steps = first_step, total_steps
        self._started = time.monotonic()
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._bar = tqdm(
            initial=first_step,
            total=total_steps,
            disable=not shows_bars(),
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left",
            dynamic_ncols=True,
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, line: Mapping[str, float]) -> None:
        step, elapsed = line["step"], time.monotonic() - self._started
        figures = f"loss {line['loss']:.4f}, {line['tokens_per_s']:,.0f} tokens/s"
        self._bar.set_postfix_str(figures)
        is_due = elapsed - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._total_steps
        self._last_line = elapsed if is_due else self._last_line
        left = tqdm.format_interval(elapsed / (step - self._first_step) * (self._total_steps - step))
        shares = f"{line['matrix_rate_share']:.0%} of the matrix rate"
        shares += f", {line['waiting_share']:.0%} waiting for other ranks" if line["waiting_share"] else ""
        logger.log(
            logging.INFO if is_due and self._bar.disable else logging.DEBUG,
            f"step {step}/{self._total_steps}: {figures}, gradient norm {line['grad_norm']:.3g}, {shares}, {left} left",
        )

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
