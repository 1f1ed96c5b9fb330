"""Finding the harness's tasks, and the intervals of their scores."""

import math

import numpy as np
import pytest
from lm_eval.api import metrics
from lm_eval.api.group import Group
from lm_eval.config.group import AggMetricConfig
from lm_eval.tasks import TaskManager

from qlora_dist.eval.harness.compare import group_interval, paired_interval
from qlora_dist.eval.harness.index import built_in_folders, find_tasks
from qlora_dist.eval.task_scores import TaskScore


def test_only_the_folders_of_the_named_tasks_are_parsed():
    manager = find_tasks(["ai2_arc", "gsm8k"], None, {})
    assert manager.task_index["ai2_arc"].tags == {"arc_easy", "arc_challenge"}
    assert "gsm8k" in manager.all_tasks and len(manager.all_tasks) < 100


@pytest.mark.exhaustive
def test_the_search_finds_the_folders_of_all_that_the_harness_knows():
    index, folders = TaskManager().task_index, built_in_folders()

    def is_found(name, entry):
        files = [entry.yaml_path] if entry.yaml_path else [index[it].yaml_path for it in entry.tags]
        homes = folders.get(name, ())
        return len(homes) > 1 or all(any(map(file.is_relative_to, homes)) for file in files)

    assert len(index) > 10_000 and [name for name, entry in index.items() if not is_found(name, entry)] == []


def test_the_bootstrap_of_a_perplexity_is_paired_and_agrees_with_the_delta_method():
    generator = np.random.default_rng(0)
    before = generator.normal(-2, 1, 400)
    after = before + generator.normal(0.1, 0.1, 400)
    low, high = paired_interval(metrics.perplexity, *(dict(enumerate(it.tolist())) for it in (before, after)))
    old, new = math.exp(-before.mean()), math.exp(-after.mean())
    margin = 1.96 * np.std(new * after - old * before) / 20
    assert (low, high) == pytest.approx((new - old - margin, new - old + margin), abs=0.2 * margin)


def test_there_is_no_interval_of_few_or_unpaired_documents_or_of_an_unknown_aggregation():
    values = dict(enumerate([0.0, 1.0] * 10))
    assert paired_interval(metrics.mean, values, values)
    assert paired_interval(max, values, values) is None
    assert paired_interval(metrics.median, values, values) is None
    assert paired_interval(metrics.mean, values, values | {99: 1.0}) is None
    assert paired_interval(metrics.mean, {0: 1.0, 1: 0.0}, {0: 1.0, 1: 1.0}) is None
    assert paired_interval(metrics.mean, values, values | {0: math.nan}) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("weight_by_size", [True, False])
def test_a_groups_interval_covers_the_true_difference_95_times_in_100(weight_by_size):
    generator, sizes, rises = np.random.default_rng(0), [40, 100, 300], [0.3, 0.1, 0.05]
    group = Group("all", aggregate_metric_list=[AggMetricConfig("acc", weight_by_size=weight_by_size)])
    truth = np.average(rises, weights=sizes if weight_by_size else None) - 0.1
    covered = 0
    for _ in range(2000):
        parts = []
        for size, rise in zip(sizes, rises, strict=True):
            change = generator.choice([1, -1, 0], size, p=[rise, 0.1, 0.9 - rise])
            interval = paired_interval(metrics.mean, dict(enumerate(change < 0)), dict(enumerate(change > 0)))
            names = {
                "task": "",
                "metric": "acc",
                "filter": "none",
                "num_fewshot": 0,
                "higher_is_better": True,
            }
            parts.append(
                TaskScore(**names, documents=size, score=0, difference=change.mean(), interval=interval)
            )
        low, high = group_interval(group, parts)
        covered += low <= truth <= high
    assert 0.935 < covered / 2000 < 0.975
