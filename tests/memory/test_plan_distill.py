"""`qlora-dist plan --objective distill`, and what a run plans for its teacher."""

import dataclasses
import json
import re
import shlex

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.random_model import write_config
from qlora_dist.cli import run
from qlora_dist.config.parser import parse_settings
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.kernels.registry import Kernel
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.memory.estimate import bytes_in_teacher_pass, estimate_memory
from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.planner import DataLengths, Hardware, MemoryPlanner
from qlora_dist.memory.sizes import TeacherSizes, measure_model_sizes
from qlora_dist.models.source import open_model
from qlora_dist.training.callbacks import MFU_FIELD, ThroughputMeter
from qlora_dist.training.updates import Update
from tests import tiny
from tests.distill.conftest import distill
from tests.ranks import as_argv

pytestmark = pytest.mark.slow

GIB = 2**30
# Of Llama-3-70B: its weights, and those of its embedding or its LM head.
WEIGHTS, TABLE = 70_553_706_496, 128_256 * 8192


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """Configs alone."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama3-8b", "llama3-70b")}
    for name, folder in folders.items():
        write_config(folder, name)
    return {"base_model": folders["llama3-8b"], "teacher_model": folders["llama3-70b"], "max_length": 1024}


@pytest.fixture
def plan(capsys):
    def ask(*, as_text=False, **flags):
        code = run(["plan", *as_argv(objective="distill", json=not as_text, **flags)])
        printed = capsys.readouterr()
        assert code == 0, printed.err
        return printed.out if as_text else json.loads(printed.out)

    return ask


@pytest.fixture(scope="module")
def small(llama):
    """The settings of sft on a tiny model, and its sizes."""
    settings = Settings.from_flat({"base_model": llama, "dataset": "rows", "dtype": "float32"})
    planner = ModelPlanner.for_training(settings, open_model(settings.model), None, Ranks.alone())
    return settings, measure_model_sizes(planner.build(loadable=False), on_cpu=False)


def test_a_70b_teacher_fits_beside_an_8b_student_on_two_cards(plan, full_size):
    answer = plan(**full_size, gpus=2, gpu_memory="48GiB")
    assert (answer["fits"], answer["strategy"]) == (True, "fsdp")
    assert answer["sampling"]["sequences"] == 8
    # Half of its 4-bit blocks with their scales and of both tables, and the LM head again, whole.
    expected = ((WEIGHTS - 2 * TABLE) * (1 / 2 + 1 / 64) + 4 * TABLE) / 2 + 2 * TABLE
    assert answer["per_rank_bytes"]["teacher"] == pytest.approx(expected, rel=0.002)
    assert answer["disk_bytes"]["teacher"] == 2 * WEIGHTS
    # One pass of 70B beside two of 8B.
    assert "the teacher's forward pass is 82% of training's FLOPs" in answer["time"]["assumptions"]
    gathered = re.search(r"gathers ([\d.]+) GB", str(answer["time"]["assumptions"]))[1]
    assert float(gathered) > 2 * (WEIGHTS - 2 * TABLE) / 2 / 1e9, "two micro-batches each gather the teacher"

    words = shlex.split(answer["command"])
    argv = words[words.index("qlora_dist.distill") + 1 :]
    settings = parse_settings(
        argv, command="distill", description="", defaults={"objective": "distill"}
    ).settings
    assert settings.distill.teacher == str(full_size["teacher_model"])


@pytest.mark.exhaustive
def test_the_advice_counts_the_teacher_and_the_datas_answers_need_no_sampling(plan, full_size):
    answer = plan(**full_size, lmbda=0, gpus=2, gpu_memory="24GiB")
    assert not answer["fits"] and answer["longest_example"] is None
    assert answer["sampling"] is answer["time"]["sampling_seconds_per_update"] is None
    assert answer["would_fit"]["gpus"] == 3
    assert answer["would_fit"]["memory_bytes"] > answer["per_rank_bytes"]["teacher"] + 4 * GIB
    assert "--offload true" in answer["command"]


def test_a_teacher_on_the_students_base_takes_only_its_adapter(plan, base, tmp_path):
    bare = AutoModelForCausalLM.from_pretrained(base["base_model"])
    model = get_peft_model(bare, LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path)
    flags = {"base_model": base["base_model"], "teacher_model": tmp_path, "teacher_quantization": "nf4"}
    answer = plan(**flags, max_length=64, gpus=1, gpu_memory="24GiB", gradient_checkpointing=True)
    assert answer["per_rank_bytes"]["teacher"] == 4 * model.num_parameters(only_trainable=True)
    assert answer["disk_bytes"]["teacher"] == 0


def test_a_missing_teacher_and_another_tokenizer_are_refused(llama, tmp_path, capsys):
    flags = {"objective": "distill", "base_model": llama, "max_length": 64}
    assert run(["plan", *as_argv(**flags)]) == 2
    assert "--teacher_model is missing" in capsys.readouterr().err

    tiny.save_tiny_model(tmp_path)
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(tmp_path)
    assert run(["plan", *as_argv(**flags, teacher_model=tmp_path)]) == 2
    assert "The teacher has another tokenizer" in capsys.readouterr().err


def test_offloading_takes_the_teachers_blocks_to_the_host(small):
    _, sizes = small
    setup, choices = ParallelSetup("fsdp", 2, 2, offload=False, on_cpu=False), MemoryOptions(64, 64)
    taught = dataclasses.replace(setup, teacher=TeacherSizes(sizes, shares_base=False))
    alone, offloaded = (
        estimate_memory(sizes, dataclasses.replace(it, offload=True), choices) for it in (setup, taught)
    )
    moved = estimate_memory(sizes, taught, choices).parts["teacher"] - offloaded.parts["teacher"]
    assert offloaded.host_bytes - alone.host_bytes >= moved >= sum(it.base_bytes for it in sizes.blocks) // 2


def test_a_teacher_that_shares_no_prefix_is_planned_for_whole_examples_under_any_objective(small):
    settings, sizes = small

    def in_its_pass(model):
        lengths = DataLengths(
            110, 110, prefix=100, common=100, teacher=TeacherSizes(model, shares_base=False)
        )
        plan = MemoryPlanner(sizes, settings, lengths, Hardware.of_gpus(1, 24 * GIB, None)).fastest_plan()
        assert plan.micro_batch_tokens == 100 + 16 * 10 and plan.sampling is None
        return bytes_in_teacher_pass(sizes, plan.setup, plan.choices)["activations"]

    without_tree = dataclasses.replace(sizes, kernels=sizes.kernels - {Kernel.PREFIX_TREE})
    assert in_its_pass(without_tree) / in_its_pass(sizes) == pytest.approx(16 * 110 / 260)


def test_the_mfu_counts_one_forward_pass_of_the_teacher(small):
    _, sizes = small
    example = Example(np.arange(20), np.r_[np.full(12, IGNORE_LABEL), np.arange(8)])

    def flops(**more):
        meter = ThroughputMeter(Ranks.alone(), sizes, 1.0, TeacherSizes(sizes, shares_base=True))
        meter.record_update(
            Update(None, [ExampleGroup((0,), (example,))], 20, **more), 1, 0, shares_prefixes=True
        )
        return meter.pop_metrics()[MFU_FIELD]

    blocks, attention, head = 20 * sizes.active_block_weights, 2 * 64 * 20 * 20, 8 * 64 * sizes.vocabulary
    assert flops(teacher_examples=[example]) - flops() == 2 * (blocks + attention + head)


@pytest.mark.parametrize("lmbda", [0.5, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_distill_chooses_what_plan_said(plan, base, tmp_path, lmbda):
    teacher = tiny.save_tiny_model(tmp_path / "teacher", seed=1, hidden_size=96)
    flags = base | {"teacher_model": teacher, "lmbda": lmbda, "max_steps": 1, "max_completion_length": 4}
    printed = plan(**flags, cpu_ranks=1, as_text=True)
    said, total = re.search(r": (single, .*)\.\n", printed)[1], re.search(r"total +(.*)", printed)[1]
    assert ("sampling" in said) == (lmbda > 0)
    outcome = distill(tmp_path / "run", **flags, env={"CUDA_VISIBLE_DEVICES": ""}).succeeded()
    assert f"{said}, about {total} of" in outcome.console
