import pytest

from tests import tiny
from tests.ranks import Job, as_argv


def train(folder, ranks=1, *, command="reward", before=None, env=None, **flags):
    return Job(
        [command, *as_argv(output_dir=folder, **flags)], ranks, before=before, env=env, folder=folder
    ).wait()


@pytest.fixture(scope="session")
def flags(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    rows = [row | {"margin": number % 3 / 2} for number, row in enumerate(tiny.pairs(23))]
    return base | {
        "dataset": tiny.write_jsonl(folder / "train.jsonl", rows),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", tiny.pairs(5, seed=1)),
        "per_device_batch_size": None,
        "center_rewards_coefficient": 0.01,
    }


@pytest.fixture(scope="session")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "judge"
    return train(
        folder, **flags | {"report_prompts": 2}, merge=True, metric_for_best_model="margin"
    ).succeeded()
