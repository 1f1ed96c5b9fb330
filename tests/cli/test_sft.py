"""`sft` as users start it and read it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import reference as plain
from tests.ranks import Job, Outcome, as_argv, free_port, train

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_accelerate_launch_with_the_shipped_file(base, tmp_path):
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / "accelerate_configs" / "fsdp.yaml",
    ]
    argv = [sys.executable, *launcher, "--main_process_port", str(free_port()), "-m", "qlora_dist.sft"]
    done = subprocess.run([*argv, *as_argv(**base, output_dir=tmp_path)], capture_output=True, text=True)
    outcome = Outcome([done.returncode], done.stdout, done.stderr, tmp_path).succeeded()
    plain.train_plainly(base).check(outcome)
    assert (outcome.result["strategy"], outcome.result["world_size"]) == ("fsdp", 2)
    assert done.stdout == "" and "warn" not in done.stderr.lower() and "\r" not in done.stderr
    assert done.stderr.count("Running fsdp") == 1 and "rank 1 on" in done.stderr
    assert re.search(r"step 6/6, epoch [\d.]+: loss .* lr .* tokens/s.* left", done.stderr)
    assert all("step 6/6" in (tmp_path / "logs" / f"rank-{rank}.log").read_text() for rank in (0, 1))


def test_unconnected_processes_are_refused(base, tmp_path):
    argv = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--cpu",
        "--num_processes",
        "2",
        "-m",
        "qlora_dist.sft",
    ]
    done = subprocess.run(
        [*argv, *as_argv(**base, output_dir=tmp_path / "out")], capture_output=True, text=True
    )
    assert done.returncode != 0 and "starts them unconnected" in done.stderr
    assert not (tmp_path / "out").exists()


def test_the_saved_config_repeats_the_run(base, tmp_path):
    first = train(tmp_path / "first", 2, **{**base, "dtype": None}, strategy="zero2").succeeded()
    config = tmp_path / "first" / "run_config.yaml"
    assert yaml.safe_load(config.read_text())["dtype"] == first.result["dtype"] != "auto"
    second = train(tmp_path / "second", 2, config=config).succeeded()
    assert second.column("loss") == first.column("loss") and second.result["strategy"] == "zero2"


def test_a_wrong_target_lists_the_real_ones_once(base, tmp_path):
    outcome = train(tmp_path, 2, **base, lora_targets="q_proj,query")
    assert outcome.codes == [2, 2] and "Traceback" not in outcome.console
    assert outcome.console.count("down_proj, gate_proj, k_proj, o_proj, q_proj, up_proj, v_proj") == 1
    assert "Running" not in outcome.console


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"report_to": "tensorbored"}, "not an installed tracker"),
        ({"eval_dataset": None, "max_eval_loss": 1}, "needs held-out data"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"lora_modules_to_save": "wte"}, "embed_tokens"),
    ],
)
def test_refusals_come_before_the_weights(base, tmp_path, flags, words):
    outcome = train(tmp_path, **{**base, **flags})
    assert outcome.codes == [2] and words in outcome.console and "Running" not in outcome.console


def test_the_gate_and_tensorboard(base, tmp_path):
    outcome = train(tmp_path, 2, **base, max_eval_loss=0.5, report_to="tensorboard", logging_steps=2)
    assert outcome.codes == [3, 3] and outcome.result["status"] == "failed_gate"
    (folder,) = (tmp_path / "runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [2, 4, 6]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(outcome.column("loss"))
    assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx(
        outcome.column("eval_loss")
    )
    losses = plain.train_plainly(base).losses
    assert outcome.column("loss") == pytest.approx(
        [(losses[at] + losses[at + 1]) / 2 for at in (0, 2, 4)], abs=1e-4
    )
    recorded = json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
    settings = yaml.safe_load((tmp_path / "run_config.yaml").read_text())
    for name in ("global_batch_size", "lora_r", "dtype", "learning_rate"):
        assert recorded[name] == settings[name]
    assert not {"per_device_train_batch_size", "num_train_epochs", "system_prompt"} & set(recorded)


def on_a_terminal():
    sys.stderr.isatty = lambda: True


@pytest.mark.exhaustive
def test_a_terminal_gets_a_bar_instead_of_lines(base, tmp_path):
    console = train(tmp_path, **base, before=on_a_terminal).succeeded().console
    assert re.search(r"100% 6/6, 00:00 left, loss .* MFU", console) and "step 6/6" not in console


def with_eight_gpus():
    import torch

    from qlora_dist.distributed import ranks
    from qlora_dist.runtime.device import Device

    ranks.claim_device = lambda *_: Device(torch.device("cpu"), count=8, ranks_per_device=1)


def test_idle_devices_and_a_strategy_with_one_process_are_pointed_out(base, tmp_path):
    outcome = train(
        tmp_path, **{**base, "max_steps": 1}, strategy="zero3", before=with_eight_gpus
    ).succeeded()
    assert "7 of this node's 8 devices are idle" in outcome.console
    assert "runs as single" in outcome.console and outcome.result["strategy"] == "single"


def test_an_unknown_command_is_refused():
    outcome = Job(["stf"]).wait()
    assert outcome.codes == [2] and "Did you mean sft" in outcome.console
