"""Puts a model's scores beside its base's, with the paired 95% interval of each difference.

A mean gets the interval of a run's own scores. The harness's other quick aggregations get a bootstrap over the
documents. BLEU and a task's own functions get none: they may take seconds for each of its 2,000 calls.
"""

import json
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api import metrics
from lm_eval.api.group import Group
from lm_eval.utils import handle_non_serializable

from qlora_dist.eval.eval_set import MIN_ROWS_FOR_INTERVAL, PairedScoreComparison
from qlora_dist.eval.harness.suite import HarnessResults, TaskSuite
from qlora_dist.eval.task_scores import TaskScore

Aggregation = Callable[[list[Any]], float]

_RESAMPLES = 1000
_RESAMPLED_AGGREGATIONS = (
    metrics.perplexity,
    metrics.weighted_perplexity,
    metrics.bits_per_byte,
    metrics.f1_score,
    metrics.matthews_corrcoef,
    metrics.brier_score,
    metrics.median,
    metrics.nanmean,
)


def compare_results(suite: TaskSuite, own: HarnessResults, base: HarnessResults | None) -> list[TaskScore]:
    """Returns the groups' scores, and then the tasks'."""
    found: dict[tuple[str, str], TaskScore] = {}
    for name in (*suite.tasks, *suite.groups):
        for key, score in own["results"][name].items():
            metric, is_metric, filter_name = key.rpartition(",")
            if not is_metric or metric.endswith("_stderr"):
                continue
            if not isinstance(score, numbers.Real):
                suite.warnings.append(f"{metric} of {name} is no number, and is left out: {score!r:.200}")
                continue
            compared: dict[str, Any] = {}
            if base and isinstance(theirs := base["results"][name].get(key), numbers.Real):
                if name in suite.tasks:
                    aggregation = suite.tasks[name].aggregation().get(metric, metrics.mean)
                    before, after = (_by_document(it, name, metric, filter_name) for it in (base, own))
                    interval = paired_interval(aggregation, before, after)
                else:
                    group = suite.groups[name]
                    parts = [found.get((it.task_name, key)) for it in group.get_all_tasks()]
                    interval = group_interval(group, list(filter(None, parts)))
                compared = {
                    "base_score": float(theirs),
                    "difference": float(score) - float(theirs),
                    "interval": interval,
                }
            found[name, key] = TaskScore(
                task=name,
                metric=metric,
                filter=filter_name,
                is_group=name not in suite.tasks,
                num_fewshot=own["n-shot"].get(name),
                documents=own["results"][name]["sample_len"],
                higher_is_better=own["higher_is_better"].get(name, {}).get(metric),
                score=float(score),
                **compared,
            )
    return sorted(found.values(), key=lambda it: not it.is_group)


def _by_document(results: HarnessResults, task: str, metric: str, filter_name: str) -> dict[int, Any]:
    samples = results["samples"][task]
    return {
        it["doc_id"]: it[metric] for it in samples if it["filter"] == filter_name and metric in it["metrics"]
    }


def paired_interval(
    aggregation: Aggregation, before: Mapping[int, Any], after: Mapping[int, Any]
) -> list[float] | None:
    """The 95% interval of the aggregate's change, from each document's value for both models, if it has one."""
    if before.keys() != after.keys() or len(before) < MIN_ROWS_FOR_INTERVAL:
        return None
    old, new = list(before.values()), [after[it] for it in before]
    if aggregation is metrics.mean:
        old, new = list(map(float, old)), list(map(float, new))
        is_finite = all(map(math.isfinite, old + new))
        interval = PairedScoreComparison.from_scores("", old, new).interval if is_finite else None
        return list(interval) if interval else None
    return _bootstrap_interval(aggregation, old, new) if aggregation in _RESAMPLED_AGGREGATIONS else None


def _bootstrap_interval(
    aggregation: Aggregation, old: Sequence[Any], new: Sequence[Any]
) -> list[float] | None:
    generator = np.random.default_rng(0)
    changes = []
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's, of a resample that lacks a class.
        for _ in range(_RESAMPLES):
            drawn = generator.integers(len(old), size=len(old)).tolist()
            try:
                changes.append(
                    aggregation([new[it] for it in drawn]) - aggregation([old[it] for it in drawn])
                )
            except (OverflowError, ZeroDivisionError):
                return None
    low, high = np.quantile(changes, [0.025, 0.975]).tolist()
    # Where every resample gives the same, the bootstrap knows nothing of the spread.
    return [low, high] if np.isfinite(changes).all() and low < high else None


def group_interval(group: Group, parts: Sequence[TaskScore]) -> list[float] | None:
    """A group's score is a weighted mean of independent tasks', so their intervals' arms add in squares (MOVER)."""
    rule = [
        it
        for it in group.aggregate_metric_list or ()
        if it.metric == parts[0].metric and (it.filter_list is None or parts[0].filter in it.filter_list)
    ][-1]
    if not all(it.interval for it in parts):
        return None
    weights = np.array([it.documents if rule.weight_by_size else 1 for it in parts], float)
    weights /= weights.sum()
    differences = np.array([it.difference for it in parts])
    arms = np.array([it.interval for it in parts]) - differences[:, None]
    below, above = np.linalg.norm(weights[:, None] * arms, axis=0)
    return [float(weights @ differences - below), float(weights @ differences + above)]


def prediction_lines(own: HarnessResults, base: HarnessResults | None) -> Iterator[bytes]:
    """A line of JSON for each document and filter, with its requests, and each model's answers and scores."""

    def outcome(sample: Mapping[str, Any]) -> dict[str, Any]:
        answers = {name: sample[name] for name in ("resps", "filtered_resps")}
        return answers | {"metrics": {name: sample[name] for name in sample["metrics"]}}

    for task, samples in own["samples"].items():
        for place, sample in enumerate(samples):
            line = {"task": task} | {
                name: sample[name] for name in ("doc_id", "filter", "target", "arguments")
            }
            line |= outcome(sample) | ({"base": outcome(base["samples"][task][place])} if base else {})
            yield json.dumps(line, default=_plain_value).encode() + b"\n"


def _plain_value(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else handle_non_serializable(value)
