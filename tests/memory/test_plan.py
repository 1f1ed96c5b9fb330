"""`qlora-dist plan` on the configs of real models."""

import json
import re
import shlex

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.random_model import write_config
from qlora_dist.cli import run
from qlora_dist.config.parser import parse_settings
from tests import tiny
from tests.ranks import as_argv, train
from tests.sweeps import sweep

GIB = 2**30


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    """A folder with config.json alone."""
    folder = tmp_path_factory.mktemp("llama 8b")
    write_config(folder, "llama3-8b")
    return folder


@pytest.fixture
def plan(capsys):
    def ask(**flags):
        assert run(["plan", *as_argv(**flags), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return ask


def test_the_parts_are_those_of_llama_3_8b(plan, eight):
    answer = plan(base_model=eight, max_length=2048, gpus=4, gpu_memory="24GiB")
    parts = answer["per_rank_bytes"]
    assert (answer["fits"], answer["strategy"], answer["would_fit"]) == (True, "fsdp", None)
    assert parts.pop("total") == sum(parts.values())
    # The published counts: 8,030,261,248 weights, and 41,943,040 in adapters of rank 16.
    in_layers = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    assert parts["base_weights"] == (in_layers // 2 + 2 * (8_030_261_248 - in_layers)) // 4
    assert (parts["adapters"], parts["optimizer"]) == (4 * 41_943_040, 8 * 41_943_040)
    assert answer["disk_bytes"]["base_model"] == 2 * 8_030_261_248


@pytest.mark.exhaustive
def test_what_is_offered_instead_does_fit(plan, eight):
    flags = {"base_model": eight, "max_length": 32768, "gpus": 2, "gpu_memory": "5GiB"}
    answer = plan(**flags)
    least = answer["would_fit"]
    assert not answer["fits"]
    assert least["gpus"] > 2 and least["attention_only_bytes"] is None
    assert plan(**flags | {"gpus": least["gpus"]})["fits"]
    assert plan(**flags | {"max_length": least["max_length"]})["fits"]
    assert plan(**flags | {"gpu_memory": f"{least['memory_bytes'] / GIB + 0.001}GiB"})["fits"]
    assert not plan(**flags | {"gpu_memory": f"{least['memory_bytes'] / GIB - 0.01}GiB"})["fits"]


@pytest.mark.exhaustive
def test_the_time_says_what_it_assumes_of_the_network_or_takes_its_rate(plan, eight):
    flags = {"base_model": eight, "max_length": 4096, "gpus": 2, "gpu_memory": "24GiB"}
    flags |= {"global_batch_size": 1, "sequence_parallel": 2, "gradient_checkpointing": True}
    free, slow = (plan(**flags, link_gb_per_s=rate)["time"] for rate in (None, 0.01))
    said = re.search(
        r"gathers ([\d.]+) GB .* exchanges ([\d.]+) GB .* in no time", " ".join(free["assumptions"])
    )
    gathered, exchanged = map(float, said.groups())
    # 2,048 tokens, 32 blocks, three passes, and 80 heads of 128 in 16 bits.
    assert exchanged == pytest.approx(2048 * 32 * 3 * 80 * 128 * 2 / 1e9, rel=0.01)
    assert slow["seconds_per_update"] == pytest.approx([(gathered + exchanged) / 0.01] * 2, rel=0.01)


@pytest.mark.exhaustive
def test_a_mixture_is_offered_adapters_on_attention_alone(plan, tmp_path, capsys):
    write_config(tmp_path, "mixtral-8x7b", blocks=12)
    flags = {"base_model": tmp_path, "max_length": 1024, "gpus": 1, "gpu_memory": "8GiB"}
    least = plan(**flags)["would_fit"]
    assert least["attention_only_bytes"] < least["memory_bytes"]
    just_short = plan(**flags | {"gpu_memory": f"{least['memory_bytes'] / GIB - 0.1}GiB"})
    assert just_short["cheapest_change"]["flags"] == {"optim": "adamw_8bit"}
    flags["gpu_memory"] = f"{least['attention_only_bytes'] / GIB + 0.001}GiB"
    assert plan(**flags, lora_targets="attention")["fits"]
    assert run(["plan", *as_argv(**flags)]) == 0
    assert (
        "The cheapest change that fits is --lora_targets attention. That is another run"
        in capsys.readouterr().out
    )


def test_a_length_that_sft_would_refuse_is_refused(llama, capsys):
    assert run(["plan", *as_argv(base_model=llama, max_length=513, gpus=1, gpu_memory="80GiB")]) == 2
    assert "the model's context is 512 tokens" in capsys.readouterr().err


def test_the_command_parses_back_to_the_settings(plan, llama):
    flags = {
        "base_model": llama,
        "max_length": 64,
        "system_prompt": "- it's $(date); `x`",
        "lora_targets": ["q_proj"],
    }
    words = shlex.split(plan(**flags, gpus=16, gpu_memory="24GiB", gradient_checkpointing=True)["command"])
    start = words.index("qlora_dist.sft")
    assert (words[words.index("--nnodes") + 1], words[words.index("--nproc_per_node") + 1]) == ("2", "8")
    settings = parse_settings(words[start + 1 :], command="sft", description="").settings.to_flat()
    assert {name: settings[name] for name in flags} == flags
    assert (settings["strategy"], settings["gradient_checkpointing"]) == ("ddp", "auto")


def test_a_shared_prefix_is_found_in_local_data(plan, llama, tmp_path):
    rows = [{"input_ids": [5] * 100 + [first] * 20} for first in range(10, 26)]
    flags = {"base_model": llama, "max_length": 120, "gpus": 1, "gpu_memory": "24GiB"}
    local = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    assert plan(**flags, dataset=local)["micro_batch_tokens"] == 100 + 16 * 20
    assert plan(**flags, dataset=local, lora_dropout=0.1)["micro_batch_tokens"] == 16 * 120
    assert plan(**flags, dataset=tmp_path / "elsewhere.jsonl")["micro_batch_tokens"] == 16 * 120


def test_the_host_must_hold_what_is_offloaded(eight, capsys):
    flags = as_argv(
        base_model=eight, max_length=512, gpus=1, gpu_memory="6GiB", offload=True, host_memory="8GiB"
    )
    assert run(["plan", *flags]) == 0
    assert "It doesn't fit in the host's memory." in capsys.readouterr().out


def test_a_first_adapter_is_planned_at_its_own_rank(plan, llama, tmp_path):
    config = LoraConfig(r=3, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    model.save_pretrained(tmp_path)
    answer = plan(base_model=llama, init_adapter=tmp_path, max_length=64, gpus=1, gpu_memory="24GiB")
    assert answer["per_rank_bytes"]["adapters"] == 4 * model.num_parameters(only_trainable=True)


@pytest.mark.slow
def test_sft_chooses_what_plan_said(plan, base, tmp_path):
    flags = {**base, "max_steps": 1, "gradient_checkpointing": True}
    answer = plan(**flags, cpu_ranks=2)
    outcome = train(tmp_path, 2, **flags).succeeded()
    assert f"up to {answer['micro_batch_tokens']:,} tokens, 2 blocks checkpointed" in outcome.console
    parts = answer["per_rank_bytes"]
    assert parts["base_weights"] + parts["scales"] == pytest.approx(
        outcome.result["ranks"][0]["base_weight_bytes"], rel=1e-3
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Add --max_length, or --dataset"),
        ({"max_length": 64, "gpu_memory": "24"}, "with its unit"),
        ({"max_length": 64, "gpu_memory": "0GiB"}, "with its unit"),
        ({"max_length": 64, "gpus": 0}, "at least 1"),
        ({"max_length": 64, "gpus": 2, "cpu_ranks": 2}, "without GPUs"),
    ],
)
def test_bad_questions_get_their_fix(llama, capsys, flags, message):
    assert run(["plan", *as_argv(base_model=llama, **flags)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "flags"),
    sweep(
        [
            ("llama3-70b", {"gpus": 2, "gpu_memory": "24GiB", "max_length": 2048, "lora_r": 8}),
            ("llama3-405b", {"gpus": 8, "gpu_memory": "40GiB", "max_length": 2048, "lora_r": 8}),
            ("llama3-8b", {"gpus": 1, "gpu_memory": "24GiB", "max_length": 65_536}),
            ("llama3-8b", {"gpus": 1, "gpu_memory": "80GiB", "max_length": 500_000}),
            ("llama3-70b", {"gpus": 8, "gpu_memory": "80GiB", "max_length": 131_072}),
        ],
        usual=[("llama3-70b", {"gpus": 2, "gpu_memory": "24GiB", "max_length": 2048, "lora_r": 8})],
    ),
    ids=str,
)
def test_what_is_larger_than_the_gpu_fits_with_the_weights_on_it(plan, tmp_path, shape, flags):
    config = write_config(tmp_path, shape)
    config.max_position_embeddings = 2**24
    config.save_pretrained(tmp_path)
    answer = plan(base_model=tmp_path, **flags)
    assert answer["fits"] and answer["per_rank_bytes"]["base_weights"] and answer["would_fit"] is None
    assert answer["offload_activations"] or answer["sequence_parallel"] > 1
    assert answer["longest_example"] >= flags["max_length"]


def test_the_longest_example_fits_and_a_longer_one_does_not(plan, eight):
    flags = {"base_model": eight, "gpus": 2, "gpu_memory": "10GiB", "host_memory": "64GiB"}
    longest = plan(**flags, max_length=512)["longest_example"]
    assert plan(**flags, max_length=longest)["fits"] and not plan(**flags, max_length=longest + 64)["fits"]


@pytest.mark.exhaustive
def test_a_small_host_leads_to_sequence_parallelism_and_a_named_flag_is_obeyed(plan, eight):
    flags = {"base_model": eight, "gpus": 8, "gpu_memory": "24GiB", "max_length": 64_000}
    roomy, small = (plan(**flags, host_memory=host) for host in ("1024GiB", "40GiB"))
    assert (roomy["offload_activations"], roomy["sequence_parallel"]) == (True, 1)
    assert small["fits"] and not small["offload_activations"] and small["sequence_parallel"] > 1
    assert not plan(**flags, offload_activations=False, sequence_parallel=1)["fits"]


@pytest.mark.exhaustive
def test_the_advice_frees_a_pinned_flag_and_names_the_host_that_would_do(plan, eight):
    flags = {"base_model": eight, "gpus": 1, "gpu_memory": "24GiB", "max_length": 65_536}
    pinned = plan(**flags, offload_activations=False)
    assert not pinned["fits"] and pinned["would_fit"] is None and "--offload" not in pinned["command"]
    host = plan(**flags, host_memory="16GiB")["would_fit"]["host_bytes"]
    assert plan(**flags, host_memory=f"{host / GIB + 0.01}GiB")["fits"]
