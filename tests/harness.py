"""Tasks of lm-evaluation-harness from local files, and the harness's own `hf` back end as the reference."""

import json
from unittest import mock

import datasets
import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests import tiny


def write_task(folder, name, rows, *, shots=(), **config):
    splits = {"test": rows, **({"train": shots} if shots else {})}
    files = {
        split: str(tiny.write_jsonl(folder / f"{name}-{split}.jsonl", it)) for split, it in splits.items()
    }
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
    }
    splits = {"test_split": "test", **({"fewshot_split": "train"} if shots else {})}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **data, **splits, **config}))


def metrics(*names):
    return [{"metric": name} for name in names]


def by_hf_back_end(model, tokenizer, folder, tasks, *, batch_size=1, max_length=None, **options):
    # `datasets` would report each load to its makers.
    with mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
        return lm_eval.simple_evaluate(
            HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=batch_size, max_length=max_length),
            tasks=tasks,
            task_manager=TaskManager(include_path=folder, include_defaults=False),
            bootstrap_iters=0,
            **options,
        )


def read_predictions(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def flat(value):
    return [leaf for it in value for leaf in flat(it)] if isinstance(value, list | tuple) else [value]


def assert_same_samples(lines, expected, *, of_base=False):
    """Each prompt, completion and greedy mark is the reference's, and each log-likelihood within rounding."""
    samples = {
        (task, it["doc_id"], it["filter"]): it for task, own in expected["samples"].items() for it in own
    }
    assert {(it["task"], it["doc_id"], it["filter"]) for it in lines} == set(samples)
    for line in lines:
        sample = samples[line["task"], line["doc_id"], line["filter"]]
        assert flat(line["arguments"]) == flat(sample["arguments"])
        theirs = [
            pytest.approx(it, 1e-5, 1e-4) if isinstance(it, float) else it for it in flat(sample["resps"])
        ]
        assert flat((line["base"] if of_base else line)["resps"]) == theirs, line["task"]


def assert_same_scores(scores, expected, field="score"):
    theirs = {
        (task, key): value
        for task, results in expected["results"].items()
        for key, value in results.items()
        if "," in key and "_stderr" not in key
    }
    ours = {(it["task"], f"{it['metric']},{it['filter']}"): it[field] for it in scores}
    assert ours == pytest.approx(theirs, rel=1e-4)
