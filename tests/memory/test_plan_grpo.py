"""`qlora-dist plan --objective grpo`, and the advice to a run of it."""

import json
import re
import shlex

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.random_model import write_config
from qlora_dist.cli import run
from qlora_dist.config.parser import parse_settings
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.step_plan import explain_out_of_memory, plan_after_oom, plan_rollouts, plan_step
from qlora_dist.models.source import open_model
from tests import tiny
from tests.ranks import Job, as_argv

pytestmark = pytest.mark.slow

GIB = 2**30
# Of Llama-3-8B: keys and values, 8 heads of 128, 32 blocks, 16 bits.
TOKEN_BYTES = 2 * 8 * 128 * 32 * 2


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    config = write_config(folder, "llama3-8b")
    config.max_position_embeddings = 2**24
    config.save_pretrained(folder)
    return {"base_model": folder, "gpus": 1, "gpu_memory": "24GiB"}


@pytest.fixture
def plan(capsys):
    def ask(*, as_text=False, **flags):
        assert run(["plan", *as_argv(objective="grpo", json=not as_text, **flags)]) == 0, (
            capsys.readouterr().err
        )
        printed = capsys.readouterr().out
        return printed if as_text else json.loads(printed)

    return ask


def test_the_peak_is_the_larger_phase_and_long_completions_take_turns(plan, eight):
    short = plan(**eight, max_length=1024)
    assert (short["peak"], short["sampling"]["replica"]) == ("training", "stored")
    assert short["per_rank_bytes"]["total"] == short["training_bytes"] > short["sampling"]["bytes"]
    assert short["sampling"]["sequences_at_once"] == 16 * 8
    # A prompt stands once for its completions.
    assert short["sampling"]["cached_tokens"] == pytest.approx(16 * (512 + 8 * 512), rel=0.04)

    long = plan(**eight, max_length=4608, max_completion_length=4096, gradient_checkpointing=True)
    parts, sampling = long["per_rank_bytes"], long["sampling"]
    assert (long["fits"], long["peak"]) == (True, "sampling")
    assert parts.pop("total") == sum(parts.values()) == sampling["bytes"] <= 0.92 * 24 * GIB
    assert 16 < sampling["sequences_at_once"] < 32
    assert parts["kv_cache"] == pytest.approx(sampling["cached_tokens"] * TOKEN_BYTES, rel=0.04)
    assert (
        long["time"]["sampling_seconds_per_update"][0] > 20 * short["time"]["sampling_seconds_per_update"][0]
    )


@pytest.mark.parametrize(
    ("memory", "replica"), [("80GiB", "stored"), pytest.param("40GiB", None, marks=pytest.mark.exhaustive)]
)
def test_sharded_ranks_get_a_replica_where_one_fits(plan, tmp_path, memory, replica):
    write_config(tmp_path, "llama3-70b")
    answer = plan(base_model=tmp_path, max_length=1024, gpus=8, gpu_memory=memory)
    assert (answer["fits"], answer["strategy"], answer["sampling"]["replica"]) == (True, "fsdp", replica)
    assert answer["sampling"]["sequences_at_once"] == 2 * 8


@pytest.mark.exhaustive
def test_a_sequence_that_trains_but_has_no_room_in_the_cache_does_not_fit(plan, eight):
    flags = eight | {"max_length": 140_000}
    answer = plan(**flags)
    assert answer["training_bytes"] < 0.92 * 24 * GIB < answer["sampling"]["bytes"]
    assert not answer["fits"]
    least = answer["would_fit"]
    assert plan(**flags | {"max_length": least["max_length"]})["fits"]
    assert plan(**flags | {"gpu_memory": f"{least['memory_bytes'] / GIB + 0.001}GiB"})["fits"]


def test_the_command_is_one_of_grpo(plan, llama):
    flags = {"base_model": llama, "max_length": 64, "max_completion_length": 16, "reward_weights": [1, 2]}
    words = shlex.split(plan(**flags, gpus=2, gpu_memory="24GiB")["command"])
    settings = parse_settings(
        words[words.index("qlora_dist.grpo") + 1 :],
        command="grpo",
        description="",
        defaults={"objective": "grpo"},
    ).settings
    assert {name: settings.to_flat()[name] for name in flags} == flags
    assert len(settings.grpo.reward_specs) == 2


def test_iterations_share_a_batchs_sampling(plan, llama, tmp_path):
    flags = {
        "base_model": llama,
        "gpus": 1,
        "gpu_memory": "24GiB",
        "max_completion_length": 16,
        "num_epochs": 1,
    }
    flags |= {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.sums(40)), "cache_dir": tmp_path}
    once, twice = (plan(**flags, num_iterations=count)["time"] for count in (1, 2))
    assert (once["updates"], twice["updates"]) == (3, 6)
    assert once["sampling_seconds_per_update"][0] == 2 * twice["sampling_seconds_per_update"][0]
    assert plan(**flags, beta=0.1)["time"]["seconds"][0] > once["seconds"][0]


def test_a_reference_adapter_takes_host_memory_and_disk(plan, llama, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path)
    size = 4 * model.num_parameters(only_trainable=True)
    flags = {
        "base_model": llama,
        "init_adapter": tmp_path,
        "max_length": 64,
        "gpus": 1,
        "gpu_memory": "24GiB",
    }
    without, with_beta = plan(**flags), plan(**flags, beta=0.1)
    assert with_beta["host_bytes"] - without["host_bytes"] >= 2 * size
    assert with_beta["disk_bytes"]["checkpoints"] - without["disk_bytes"]["checkpoints"] == 3 * size


def test_less_memory_for_training_is_the_same_run_of_grpo(llama):
    flags = {"base_model": llama, "dataset": "rows", "dtype": "float32", "global_batch_size": 6}
    settings = Settings.from_flat(flags | {"objective": "grpo", "max_completion_length": 100})
    planner = ModelPlanner.for_training(settings, open_model(settings.model), None, Ranks.alone())
    lengths = DataLengths.of_max_length(settings, 200)
    step = plan_step(settings, planner.build(loadable=False), lengths, Ranks.alone())
    retried = plan_after_oom(step)
    assert retried.limit.tokens < step.limit.tokens
    assert retried.memory_plan.sampling == step.memory_plan.sampling

    advised = re.search(r"Add (.*?), and", explain_out_of_memory(step, "It ran out.").fix)[1].split()
    argv = [*as_argv(base_model=llama, dataset="rows"), *advised]
    assert (
        parse_settings(
            argv, command="grpo", description="", defaults={"objective": "grpo"}
        ).settings.batch.update_size(1)
        == 6
    )

    replica, limits = plan_rollouts(step, is_paged=False)
    assert replica is None and limits.cached_tokens == limits.rows * 200 == 6 * 8 * 200


def test_grpo_chooses_what_plan_said(plan, base, tmp_path):
    flags = base | {"max_steps": 1, "global_batch_size": 2, "num_generations": 3, "max_completion_length": 4}
    said = re.search(r": (single, .*)\.\n", plan(**flags, cpu_ranks=1, as_text=True))[1]
    assert "sampling 6 of a rank's 6 sequences" in said
    (tmp_path / "reward.py").write_text(
        "def order(completions, **_):\n    return list(range(len(completions)))\n"
    )
    argv = as_argv(**flags, reward_funcs=f"{tmp_path}/reward.py:order", output_dir=tmp_path / "run")
    assert said in Job(["grpo", *argv], env={"CUDA_VISIBLE_DEVICES": ""}).wait().succeeded().console
