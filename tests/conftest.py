import os

import pytest
import torch

pytest.register_assert_rewrite("tests.reference", "tests.ranks", "tests.gpu.checks")

from tests import tiny  # noqa: E402

torch.set_num_threads(1)
# For the programs that tests start. Threads that spin while they wait would starve the other worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpu", action="store_true", help="fail if there is no GPU, rather than emulate one"
    )


def pytest_configure(config):
    if config.getoption("--real-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} finds no CUDA or ROCm GPU here. Check the driver, CUDA_VISIBLE_DEVICES"
            " and the build of torch. Without a GPU, `pytest -m gpu` runs these tests on an emulated one."
        )


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """The ranks that a test starts see a GPU only if the test asks for one."""
    if not request.node.get_closest_marker("gpu"):
        torch.cuda.is_available()  # This process looks now, and so keeps its own view.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def base(llama, tmp_path_factory):
    """The flags of a small run. 23 rows in updates of 7 divide evenly among no number of ranks."""
    folder = tmp_path_factory.mktemp("data")
    return {
        "base_model": llama,
        "dataset": tiny.write_jsonl(folder / "train.jsonl", tiny.sums(23)),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", tiny.sums(5, seed=1)),
        "cache_dir": folder / "cache",
        "dtype": "float32",
        "global_batch_size": 7,
        "per_device_batch_size": 2,
        "max_steps": 6,
        "warmup_steps": 1,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "lora_r": 4,
        "report_prompts": 0,
    }
