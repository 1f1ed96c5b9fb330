"""The SageMaker entry and its recipe, in the folders that SageMaker documents."""

import json
import math
import sys

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import reference as plain
from tests import tiny
from tests.launch.network import HOSTS
from tests.launch.scripts import LAUNCH, Script, StandIn, ended
from tests.ranks import free_port

pytestmark = pytest.mark.slow

ENTRY = [sys.executable, LAUNCH / "sagemaker_train.py", "train"]
FILE = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated"}
ROWS = [[3 + (start + step) % 5 for step in range(12 + start % 4)] for start in range(80)]


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    shape = {
        name: value
        for name, value in tiny.SHAPE.items()
        if name not in ("intermediate_size", "num_key_value_heads")
    }
    tiny.save_tiny_model(folder / "model", "falcon", shape=shape | {"initializer_range": 0.15})
    for name, rows in (("train", ROWS), ("validation", ROWS[:4])):
        Dataset.from_dict({"input_ids": rows}).save_to_disk(folder / name)
    return folder


def lay_out(ml, hyperparameters, inputs, hosts=("algo-1",), host="algo-1", data=None):
    resources = {"current_host": host, "hosts": list(hosts), "network_interface_name": "eth0"}
    (ml / "input/config").mkdir(parents=True)
    for name, content in (
        ("hyperparameters", hyperparameters),
        ("inputdataconfig", inputs),
        ("resourceconfig", resources),
    ):
        (ml / f"input/config/{name}.json").write_text(json.dumps(content))
    if data:
        (ml / "input/data").symlink_to(data)
    for name in ("model", "output/data", "checkpoints"):
        (ml / name).mkdir(parents=True)


@pytest.mark.exhaustive
def test_the_recipe_on_two_hosts_publishes_one_model_with_its_evaluation(network, channels):
    # A random model needs larger and more steps than Falcon to pass the recipe's gate.
    sizes = {"config": "falcon_sagemaker", "learning_rate": "0.01", "num_epochs": "4"}
    inputs = dict.fromkeys(("model", "train", "validation"), FILE)
    first, second = (network.disk(host) for host in HOSTS)
    for host in HOSTS:
        lay_out(network.disk(host), sizes, inputs, HOSTS, host, channels)
    env = {"SAGEMAKER_BASE_DIR": network.private, "HF_HOME": network.private / "hf", "NPROC_PER_NODE": 1}
    for script in [Script(*network.on(host), *ENTRY, **env) for host in HOSTS]:
        script.exits_with(0)

    run = ended(first / "checkpoints/node1")
    assert (run.result["world_size"], run.result["dtype"], run.result["steps"]) == (2, "bfloat16", 20)
    assert not list(run.folder.glob("checkpoint-*"))
    assert not [*(second / "model").iterdir(), *(second / "output/data").iterdir()]
    assert not [*first.glob("output/failure"), *second.glob("output/failure")]

    evaluation = json.loads((first / "output/data/evaluation.json").read_text())
    loss = evaluation["metrics"]["eval_loss"]["value"]
    assert evaluation["status"] == "finished" and loss < 2
    assert evaluation["metrics"]["perplexity"]["value"] == pytest.approx(math.exp(loss))
    published = PeftModel.from_pretrained(plain.load_base(channels / "model"), first / "model")
    with torch.no_grad():
        reloaded = plain.mean_loss(published, [(torch.tensor(row), 1) for row in ROWS[:4]])
    assert reloaded.item() == pytest.approx(loss, abs=0.05)  # float32 against bfloat16

    events = EventAccumulator(str(first / "output/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(2, 21, 2))
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        run.column("loss"), abs=1e-3
    )
    assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx([loss])


@pytest.mark.exhaustive
def test_a_model_that_fails_the_gate_is_not_published(channels, tmp_path):
    # As the SDK's framework estimators write them.
    given = {
        "sagemaker_program": "sagemaker_train.py",
        "config": "recipes/falcon_sagemaker.yaml",
        "max_steps": 2,
    }
    encoded = {name: json.dumps(value) for name, value in given.items()}
    lay_out(tmp_path, encoded, dict.fromkeys(("model", "train", "validation"), FILE), data=channels)
    Script(*ENTRY, SAGEMAKER_BASE_DIR=tmp_path, HF_HOME=tmp_path / "hf").exits_with(3)
    assert (tmp_path / "checkpoints/algo-1/adapter_model.safetensors").exists()
    assert not list((tmp_path / "model").iterdir())
    evaluation = json.loads((tmp_path / "output/data/evaluation.json").read_text())
    assert evaluation["status"] == "failed_gate"
    assert str(evaluation["metrics"]["eval_loss"]["value"]) in (tmp_path / "output/failure").read_text()


@pytest.mark.exhaustive
def test_the_objective_in_a_recipe_picks_the_command(llama, tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)
    tiny.write_jsonl(tmp_path / "data/train/pairs.jsonl", tiny.pairs(20))
    given = {
        "config": "dpo_after_sft",
        "base_model": llama,
        "max_steps": "1",
        "max_length": "128",
        "dtype": "float32",
    }
    lay_out(tmp_path / "ml", given, {"train": FILE}, data=tmp_path / "data")
    Script(*ENTRY, SAGEMAKER_BASE_DIR=tmp_path / "ml", HF_HOME=tmp_path / "hf").exits_with(0)
    metrics = json.loads((tmp_path / "ml/output/data/evaluation.json").read_text())["metrics"]
    assert "rewards/accuracies" in metrics and "perplexity" not in metrics
    assert (tmp_path / "ml/model/merged/config.json").exists()


@pytest.mark.exhaustive
def test_under_the_toolkits_torchrun_each_copy_is_one_rank(channels, tmp_path):
    given = {"config": "falcon_sagemaker", "max_steps": "1", "max_eval_loss": "99", "report_prompts": "0"}
    lay_out(tmp_path, given, dict.fromkeys(("model", "train", "validation"), FILE), data=channels)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
    ]
    env = {"SAGEMAKER_BASE_DIR": tmp_path, "HF_HOME": tmp_path / "hf"}
    script = Script(*torchrun, f"--master_port={free_port()}", ENTRY[1], **env).exits_with(0)
    assert ended(tmp_path / "checkpoints/algo-1").result["world_size"] == 2
    assert (tmp_path / "model/adapter_model.safetensors").exists()
    assert script.console.count("perplexity=") == 1


@pytest.mark.parametrize(
    ("hyperparameters", "inputs", "words"),
    [
        ({"base_model": "model", "lora_rank": "8"}, {"train": FILE}, "--lora_rank is not a flag"),
        ({}, {"train": {"TrainingInputMode": "Pipe"}}, "is a pipe"),
        ({}, {"validation": FILE, "test": FILE}, "both set eval_dataset"),
    ],
    ids=["flag", "pipe", "channels"],
)
def test_the_failure_file_starts_with_the_cause(tmp_path, hyperparameters, inputs, words):
    lay_out(tmp_path, hyperparameters, inputs)
    Script(*ENTRY, SAGEMAKER_BASE_DIR=tmp_path, NPROC_PER_NODE=1).exits_with(2)
    cause, fix = (tmp_path / "output/failure").read_text().splitlines()[:2]
    assert words in cause and fix.startswith("Fix: ")


def test_a_stopped_job_saves_and_publishes_nothing(tmp_path):
    lay_out(tmp_path, {"system_prompt": '"it\'s" $HOME'}, {})
    stand_in = StandIn(tmp_path, "wait")
    script = Script(*ENTRY, SAGEMAKER_BASE_DIR=tmp_path, **stand_in.env)
    script.wait_until(stand_in.starts)
    script.process.terminate()
    script.exits_with(75)
    assert (tmp_path / "saved-0").exists() and not list((tmp_path / "model").iterdir())
    assert stand_in.starts()[0]["argv"][-1] == '--system_prompt="it\'s" $HOME'
