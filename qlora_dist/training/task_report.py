"""Keeps the scores of `evaluate --tasks` in a finished run's folder, and shows them in its report."""

import dataclasses
import json
import logging
import re
from pathlib import Path

from filelock import FileLock, Timeout

from qlora_dist.checkpoint.folder import LOCK_FILE, TASK_SCORES_FILE, staging_path
from qlora_dist.eval.task_scores import TaskEvaluation
from qlora_dist.runtime.files import json_bytes, write_atomically
from qlora_dist.training.report import REPORT_FILE, render_template

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_LOCK_WAIT_SECONDS = 5
# A user's text can't look like these, since the report escapes it.
_SECTION = re.compile(rb"<!-- tasks -->.*?<!-- /tasks -->\n", re.DOTALL)
_OUR_REPORT = re.compile(rb'<p class="note" id="layout">.*?(?=<h2>)', re.DOTALL)


def store_task_scores(folder: Path, evaluation: TaskEvaluation) -> None:
    """Adds the scores to those that the run has. If that can't be done, it only warns."""
    path = folder / TASK_SCORES_FILE
    try:
        with FileLock(folder / LOCK_FILE, timeout=_LOCK_WAIT_SECONDS):
            if (earlier := _read_evaluations(path)) is None:
                logger.warning(
                    f"The scores aren't stored: {path} is not this release's, and is left as it is."
                )
                return
            evaluations = [*filter(None, (_without_scores_of(it, evaluation) for it in earlier)), evaluation]
            content = {"format_version": _FORMAT_VERSION, "evaluations": [it.to_json() for it in evaluations]}
            _replace_file(path, json_bytes(content))
            logger.info(f"The scores are stored in {path}")
            _show_in_report(folder / REPORT_FILE, evaluations)
    except Timeout:
        logger.warning(f"The scores aren't stored: another job is writing to {folder}.")
    except OSError as error:
        logger.warning(f"The run's report won't show the scores: can't write to {folder} ({error.strerror}).")


def _read_evaluations(path: Path) -> list[TaskEvaluation] | None:
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_bytes())
        is_known = stored["format_version"] == _FORMAT_VERSION
        return list(map(TaskEvaluation.from_json, stored["evaluations"])) if is_known else None
    except (ValueError, KeyError, TypeError):
        return None


def _without_scores_of(earlier: TaskEvaluation, new: TaskEvaluation) -> TaskEvaluation | None:
    """Drops what has now been measured again, in the same way. None if nothing is left."""
    again = (
        {(it.task, it.num_fewshot) for it in new.scores} if earlier.conditions == new.conditions else set()
    )
    kept = [it for it in earlier.scores if (it.task, it.num_fewshot) not in again]
    return dataclasses.replace(earlier, scores=kept) if kept else None


def _show_in_report(path: Path, evaluations: list[TaskEvaluation]) -> None:
    """Puts a section before the report's first heading. The rest needs the run's data, so it stays as it is."""
    page = _SECTION.sub(b"", path.read_bytes(), count=1) if path.is_file() else b""
    if not (opening := _OUR_REPORT.search(page)):
        logger.warning(f"No report shows the scores: {path} is missing, or is not the run's.")
        return
    section = render_template("tasks.html.jinja", {"evaluations": evaluations}) + b"\n"
    _replace_file(path, page[: opening.end()] + section + page[opening.end() :])
    logger.info(f"The report is {path}")


def _replace_file(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError:
        staging_path(path).unlink(missing_ok=True)
        raise
