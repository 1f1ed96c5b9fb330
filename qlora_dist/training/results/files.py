"""The files that a run writes when it ends."""

import datetime
import logging
from pathlib import Path

from qlora_dist.checkpoint.folder import RESULT_FILE, RunFolder, partial_path
from qlora_dist.data.render.serving import check_saved_tokenizer
from qlora_dist.reporting.report import REPORT_FILE, Report
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime.files import json_bytes, write_atomically
from qlora_dist.runtime.stop import STOP_FILE
from qlora_dist.scoring.exam import PREDICTIONS_FILE, Exam, Marks
from qlora_dist.training.prepare import DataPlan, ModelPlan

logger = logging.getLogger(__name__)


def check_tokenizer(model: ModelPlan, data: DataPlan, folder: Path) -> list[str]:
    """Compare the tokenizer that the run saved with the trained ids. Returns the warnings that it logged."""
    mismatch = check_saved_tokenizer(
        folder,
        data.examples.specimens,
        model.source.tokenizer,
        datetime.date.fromisoformat(data.examples.prompt_format.date),
        trust_remote_code=model.source.settings.trust_remote_code,
    )
    return [mismatch] if mismatch else []


def write_report(report: Report, folder: Path) -> None:
    path = folder / REPORT_FILE
    try:
        write_atomically(path, report.to_html())
    except OSError as error:
        # It is larger than many a checkpoint, and must not cost the run its result.
        for stale in (path, partial_path(path)):
            stale.unlink(missing_ok=True)
        logger.warning(f"There is no report: can't write {path} ({error.strerror}).")


def write_predictions(exam: Exam, before: Marks | None, after: Marks, folder: Path) -> None:
    write_atomically(folder / PREDICTIONS_FILE, exam.predictions({"_before": before, "_after": after}))


def write_result(result: RunResult, folder: RunFolder) -> None:
    if folder.is_writer:
        write_atomically(folder.path / RESULT_FILE, json_bytes(result.to_json()))
        # A STOP that came while the run was stopping for preemption is left for the requeued job.
        if result.status != "stopped" or result.stop_reason == "stop_file":
            (folder.path / STOP_FILE).unlink(missing_ok=True)
