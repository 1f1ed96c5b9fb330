"""`sweep`: one run for each combination of some settings, and a table of their results."""

import contextlib
import dataclasses
import gc
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash
import yaml

from qlora_dist.checkpoint.folder import RESULT_FILE, RunFolder, lock_run_folder
from qlora_dist.checkpoint.format import RUN_RECORD_FILE, RunRecord, read_run_record
from qlora_dist.checkpoint.hub import prepare_hub_repo
from qlora_dist.config.commands import SweepTrial, format_grid_value
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.config.settings import EvaluationSettings, Settings
from qlora_dist.data.cache import IGNORE_LABEL
from qlora_dist.distributed.ranks import Ranks, init_distributed_ranks
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.export.merge import merge_and_push
from qlora_dist.losses import objective_metric_names
from qlora_dist.models.load import BaseWeightCache
from qlora_dist.remote.store import Store, refusing_denied_access
from qlora_dist.remote.uploader import upload_small_files
from qlora_dist.result import RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import json_bytes, write_atomically
from qlora_dist.runtime.launch import STOP_FILE, StopListener
from qlora_dist.runtime.logs import escape_control_chars, log_only_errors, log_to_file
from qlora_dist.tools.inspect import check_without_weights, tokenize_without_weights
from qlora_dist.training.job import run_in_session
from qlora_dist.training.prepare import prepare_run
from qlora_dist.training.report import draw_sweep_chart, render_html_page
from qlora_dist.training.session import find_inputs, open_session

logger = logging.getLogger(__name__)


SWEEP_HTML_FILE = "sweep.html"
SWEEP_JSON_FILE = "sweep.json"

# Of dpo and kto, and of reward. They compare between trials whose losses differ.
_PAIR_ACCURACY_KEYS = ("rewards/accuracies", "accuracy")


@dataclass
class TrialRecord:
    """A trial of this grid, or of an earlier one in the same folder."""

    name: str
    values: dict[str, object]
    eval_digests: dict[str, str]
    """For each metric, a digest of what it measures. Only trials with equal digests can be compared."""
    result: RunResult | None = None

    @property
    def eval_metrics(self) -> dict[str, float]:
        if self.result is None:
            return {}
        loss = self.result.eval_loss
        return ({} if loss is None else {"loss": loss}) | self.result.eval_metrics


@dataclass
class SweepTable:
    """A sweep's results side by side: for the console, in sweep.json and in sweep.html."""

    folder: Path
    entries: Sequence[TrialRecord]
    metric: str
    maximizes_metric: bool
    eval_digests: set[str]
    """This grid's digests for `metric`. Only a sweep that an earlier release began may have several."""
    stop_reason: str | None = None

    @property
    def best_trial(self) -> TrialRecord | None:
        """The finished trial that delivers the best model. Of equals, that with the lower loss."""
        sign = -1 if self.maximizes_metric else 1
        ranked = [
            it
            for it in self.entries
            if it.result
            and it.result.status == "finished"
            and self.metric in it.eval_metrics
            and self._is_comparable(it)
        ]
        return min(
            ranked,
            key=lambda it: (sign * it.eval_metrics[self.metric], it.eval_metrics.get("loss", 0)),
            default=None,
        )

    def _is_comparable(self, entry: TrialRecord) -> bool:
        return entry.eval_digests.get(self.metric) in self.eval_digests

    @property
    def exit_code(self) -> int:
        if self.stop_reason:
            return ExitCode.STOPPED
        if self.best_trial:
            return ExitCode.FINISHED
        has_failed_gate = any(it.result and it.result.status == "failed_gate" for it in self.entries)
        return ExitCode.FAILED_GATE if has_failed_gate else ExitCode.DIVERGED

    def table_rows(self) -> list[list[str]]:
        """The heading, then a row for each trial."""
        flags = [*dict.fromkeys(flag for it in self.entries for flag in it.values)]
        names = [
            *dict.fromkeys(name for it in self.entries for name in it.eval_metrics if "logps" not in name)
        ]
        rows = [["trial", *flags, "status", "updates", *(f"eval_{it}" for it in names), "best_step"]]
        for number, entry in enumerate(self.entries, start=1):
            outcome = ["not begun", *[""] * (len(names) + 2)]
            if result := entry.result:
                status = result.status + ("" if self._is_comparable(entry) else ", on another test")
                shown = [
                    f"{entry.eval_metrics[name]:.4f}" if name in entry.eval_metrics else "" for name in names
                ]
                outcome = [status, str(result.steps), *shown, str(result.best_step or "")]
            values = [format_grid_value(entry.values[flag]) if flag in entry.values else "" for flag in flags]
            rows.append([str(number), *values, *outcome])
        return rows

    def summary_lines(self) -> list[str]:
        lines = []
        if self.stop_reason:
            lines.append(f"The sweep was stopped ({self.stop_reason}). The same command goes on with it.")
        if (best := self.best_trial) is None:
            return [*lines, "No trial has finished with a result."]
        if len(self.eval_digests) > 1:
            lines.append(
                f"The trials' eval_{self.metric} is of different tokens, rows or objectives, so its best need not be"
                " the best model."
            )
        so_far = " so far" if self.stop_reason or not all(it.result for it in self.entries) else ""
        return [
            *lines,
            f"The best{so_far} is trial {self.entries.index(best) + 1},"
            f" with eval_{self.metric} {best.eval_metrics[self.metric]:.4f}: {self.folder / best.name}",
        ]

    def as_text(self) -> str:
        table_rows = self.table_rows()
        widths = [max(map(len, column)) for column in zip(*table_rows, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table_rows]
        return "\n".join([*rows, "", *self.summary_lines()])

    def write_json_and_html(self) -> None:
        key, best = f"eval_{self.metric}", self.best_trial
        trials = [
            {
                "folder": it.name,
                "values": it.values,
                "result": it.result and it.result.to_json(),
                "tests": it.eval_digests,
            }
            for it in self.entries
        ]
        summary = {"metric": key, "best": best and best.name, "trials": trials}
        write_atomically(self.folder / SWEEP_JSON_FILE, json_bytes(summary))
        curves = {
            number: [(line["step"], line[key]) for line in entry.result.history if key in line]
            for number, entry in enumerate(self.entries, start=1)
            if entry.result
        }
        page = {
            "cells": self.table_rows(),
            "verdict": self.summary_lines(),
            "best": best and self.entries.index(best),
            "trials": self.entries,
        }
        write_atomically(
            self.folder / SWEEP_HTML_FILE,
            render_html_page("sweep.html.jinja", page, {key: draw_sweep_chart(curves)}),
        )


def check_trials(trials: Sequence[SweepTrial]) -> None:
    """Check each trial's settings and tokenise its data, with no device and no weights."""
    for trial in trials:
        with _prefix_errors_with_trial(trial):
            source, data = tokenize_without_weights(trial.settings, may_resume=True)
            check_without_weights(trial.settings, source, data)
        _require_trial_evaluation(trial, has_eval=data.eval is not None)
    logger.info(f"All {len(trials)} trials pass the check, and their tokens are in the cache.")


def run_trials(
    settings: Settings, trials: Sequence[SweepTrial], listener: StopListener, config_file: str | None
) -> SweepTable:
    """Run the trials one after another, on ranks that meet once.

    Every rank calls this. It returns early if a trial is stopped.
    """
    run = settings.run
    offloads = any(trial.settings.parallel.offload for trial in trials)
    with (
        init_distributed_ranks(hang_minutes=settings.parallel.hang_minutes, needs_group=offloads) as ranks,
        lock_run_folder(run.output_dir, ranks, find_inputs(settings, config_file)) as folder,
    ):
        if any(ranks.gather((folder.path / RUN_RECORD_FILE).exists())):
            raise InputError(f"{folder.path} holds a single run.", "Give the sweep another --output_dir.")
        if run.push_to_hub and ranks.rank == 0:
            prepare_hub_repo(run)
        if run.remote_dir and ranks.rank == 0:
            with refusing_denied_access():
                Store(run.remote_dir).make_root()
        listener.watch(folder.path, run.time_limit_seconds)
        logger.info(f"Checking all {len(trials)} trials before any weights load.")
        checked = [_validate_trial(trial, ranks, listener, config_file) for trial in trials]
        table = _init_sweep_table(settings, trials, checked, folder)
        entries = {entry.name: entry for entry in table.entries}
        base_cache = BaseWeightCache()
        for number, trial in enumerate(trials, start=1):
            logger.info(f"Trial {number} of {len(trials)}: {trial.name}")
            with open_session(trial.settings, ranks, listener, config_file) as session:
                result, _ = run_in_session(
                    trial.settings, dataclasses.replace(session, base_cache=base_cache)
                )
            listener.forget(session.folder.path)
            log_to_file(None)
            gc.collect()
            entries[trial.name].result = result
            table.stop_reason = result.stop_reason if result.status == "stopped" else None
            if folder.is_writer:
                table.write_json_and_html()
            if result.status == "stopped":
                break
        if run.remote_dir and ranks.rank == 0:
            upload_small_files(run.remote_dir, folder.find([SWEEP_JSON_FILE, SWEEP_HTML_FILE]))
        ranks.barrier()
        if folder.is_writer and table.stop_reason in (None, "stop_file"):
            (folder.path / STOP_FILE).unlink(missing_ok=True)
        launch.record_exit(table.exit_code, table.stop_reason)
    return table


def finish_sweep(settings: Settings, table: SweepTable) -> int:
    """Merge and push the best trial if asked, and show the table. Returns the exit code."""
    run = settings.run
    if (
        table.exit_code == ExitCode.FINISHED
        and (best := table.best_trial)
        and best.result
        and launch.rank() == 0
    ):
        name = run.hub_model_id or Path(run.output_dir).expanduser().resolve().name
        # It may be of an earlier grid. Its own config says where its base is.
        trial = table.folder / best.name
        own = yaml.safe_load((trial / "run_config.yaml").read_bytes()) if run.merge else {}
        located = {flag: own[flag] for flag in ("base_model", "revision", "trust_remote_code") if flag in own}
        hub_model_id = name if run.push_to_hub else None
        merge_and_push(
            settings.replace(
                **located,
                output_dir=str(trial),
                remote_dir=run.remote_dir_for(best.name),
                hub_model_id=hub_model_id,
            ),
            best.result,
        )
    logger.info(f"The table and its chart are in {Path(run.output_dir, SWEEP_HTML_FILE)}")
    if launch.rank() == 0:
        print(escape_control_chars(table.as_text()))
    return table.exit_code


class _ValidatedTrial(NamedTuple):
    eval_digests: dict[str, str]
    """For each metric by which trials can be ranked, a digest of what it measures."""
    record: RunRecord


def _validate_trial(
    trial: SweepTrial, ranks: Ranks, listener: StopListener, config_file: str | None
) -> _ValidatedTrial:
    """Plan a trial's run, and hash what each of its metrics measures. Its warnings come when it runs."""
    settings = trial.settings
    with (
        log_only_errors(),
        open_session(settings, ranks, listener, config_file) as session,
        _prefix_errors_with_trial(trial),
    ):
        run = prepare_run(settings, session)
    listener.forget(session.folder.path)
    held_out = run.data.eval
    _require_trial_evaluation(trial, has_eval=held_out is not None)
    assert held_out is not None
    # A loss is that of the supervised tokens, however their prompts are formatted.
    labels_hash = xxhash.xxh3_64()
    for index in range(len(held_out)):
        labels = held_out[index].labels
        labels_hash.update(labels[labels != IGNORE_LABEL].astype("<i8").tobytes())
    objective = json.dumps(vars(settings.objective), sort_keys=True)
    rows = json.dumps([it.row for it in run.eval_set.questions] if run.eval_set else [], default=str)
    losses = ("loss", *run.source_losses.values())
    eval_digests = {
        name: labels_hash.hexdigest() + objective for name in (*losses, *objective_metric_names(settings))
    }
    eval_digests |= {name: labels_hash.hexdigest() for name in eval_digests if name in _PAIR_ACCURACY_KEYS}
    # Among fewer choices, it is an easier test.
    choices = [sorted(it.names) for it in run.eval_set.choice_prompts] if run.eval_set else []
    eval_digests |= dict.fromkeys(settings.evaluation.metrics, rows + json.dumps(choices) * bool(choices))
    if settings.objective.has_teacher:
        # A divergence is from one teacher, on answers that were drawn in one way.
        drawn = [run.record.eval_fingerprint, run.record.notes.teacher_fingerprint, settings.distill.lmbda]
        eval_digests |= dict.fromkeys(losses, objective + json.dumps([drawn, vars(settings.grpo)]))
    if settings.retain.retain_dataset:
        # A drift is from one model, on its answers to the same rows.
        notes, written = run.record.notes, settings.retain.retain_max_new_tokens
        start = [run.record.model_fingerprint, run.settings.model.quantization, notes.first_adapter_digest]
        eval_digests[RETAIN_KL] = json.dumps([start, notes.retain_fingerprint, written])
    if settings.objective.has_rewards:
        # A reward is of the rows and the functions, whatever loss has trained for it.
        rewards = json.dumps([settings.grpo.reward_funcs, settings.grpo.reward_weights or None])
        eval_digests |= dict.fromkeys(objective_metric_names(settings), rows)
        eval_digests |= dict.fromkeys(("loss", "reward"), rows + rewards)
    return _ValidatedTrial(
        {name: xxhash.xxh3_64_hexdigest(it.encode()) for name, it in eval_digests.items()}, run.record
    )


def _init_sweep_table(
    settings: Settings, trials: Sequence[SweepTrial], checked: Sequence[_ValidatedTrial], folder: RunFolder
) -> SweepTable:
    """Start the table with this grid's trials and those of earlier grids, in the order of their first runs."""
    metric, maximizes_metric = _choose_ranking_metric(settings.evaluation, checked)
    entries = {entry.name: entry for entry in (_read_trial_records(folder) if folder.is_writer else [])}
    for entry in entries.values():
        # Earlier releases stored no digests.
        record = None if entry.eval_digests else read_run_record(folder.path / entry.name)
        alike = (it.eval_digests for it in checked if record and _has_same_eval_setup(record, it.record))
        entry.eval_digests = next(alike, entry.eval_digests)
    for trial, own in zip(trials, checked, strict=True):
        result = None if settings.run.resume == "never" else _read_trial_result(folder.path / trial.name)
        entries[trial.name] = TrialRecord(trial.name, trial.values, own.eval_digests, result)
    eval_digests = {it.eval_digests[metric] for it in checked}
    return SweepTable(
        folder.path, folder.ranks.broadcast(list(entries.values())), metric, maximizes_metric, eval_digests
    )


def _has_same_eval_setup(one: RunRecord, other: RunRecord) -> bool:
    flags = [field.name for field in dataclasses.fields(ObjectiveSettings)]
    objectives = (json.dumps([it.settings.get(flag) for flag in flags]) for it in (one, other))
    return one.eval_fingerprint == other.eval_fingerprint and len(set(objectives)) == 1


def _choose_ranking_metric(
    settings: EvaluationSettings, checked: Sequence[_ValidatedTrial]
) -> tuple[str, bool]:
    """A metric that measures the same in all trials, and whether more of it is better."""
    metric = settings.best_metric_name
    shared = [
        name
        for name in (metric, *settings.metrics, *_PAIR_ACCURACY_KEYS)
        if name in checked[0].eval_digests and len({it.eval_digests.get(name) for it in checked}) == 1
    ]
    if metric in shared or any(it.record.notes.data_rules < 3 for it in checked):
        return metric, settings.maximizes_metric
    if shared and settings.metric_for_best_model is None:
        logger.info(f"The trials' losses measure different things, so eval_{shared[0]} ranks them.")
        return shared[0], not shared[0].endswith("loss")
    raise InputError(
        f"The trials' eval_{metric} would be of different tokens, rows or objectives, so it can't rank them.",
        f"Give --metric_for_best_model {shared[0]}."
        if shared
        else "Hold out the same rows in each, and add --eval_metric, whose score then ranks them. Or run each alone.",
    )


@contextlib.contextmanager
def _prefix_errors_with_trial(trial: SweepTrial) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the trial {trial.name}: {error.cause}", error.fix) from None


def _require_trial_evaluation(trial: SweepTrial, *, has_eval: bool) -> None:
    if not has_eval or (trial.settings.run.eval_strategy == "no" and not trial.settings.evaluation.metrics):
        raise InputError(
            "A sweep compares its trials on held-out data, and these are never evaluated.",
            "Add --eval_dataset or --eval_fraction, and don't give --eval_strategy no.",
        )


def _read_trial_result(trial: Path) -> RunResult | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return RunResult.from_json(json.loads((trial / RESULT_FILE).read_bytes())).found_in(trial)
    return None


def _read_trial_records(folder: RunFolder) -> list[TrialRecord]:
    """The trials that sweep.json lists and that have a result. A user's files of our names are moved aside."""
    try:
        listed = json.loads((folder.path / SWEEP_JSON_FILE).read_bytes())["trials"]
        entries = [TrialRecord(it["folder"], dict(it["values"]), dict(it.get("tests", {}))) for it in listed]
    except (OSError, ValueError, KeyError, TypeError):
        folder.move_aside(folder.find([SWEEP_JSON_FILE, SWEEP_HTML_FILE]), "replaced")
        return []
    for entry in entries:
        entry.result = _read_trial_result(folder.path / Path(entry.name).name)
    return [entry for entry in entries if entry.result]
