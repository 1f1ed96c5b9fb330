"""accelerate.sh and torchrun.sh on one node, under the real launchers."""

import signal
import subprocess

import pytest

from tests import reference as plain
from tests.launch.network import require_programs
from tests.launch.scripts import AWKWARD, LAUNCH, ROOT, Script, StandIn, ended
from tests.ranks import as_argv

pytestmark = pytest.mark.slow


def test_shellcheck_passes():
    require_programs("shellcheck")
    scripts = [*LAUNCH.glob("*.sh"), *LAUNCH.glob("*.sbatch"), ROOT / ".ci/run"]
    done = subprocess.run(
        ["shellcheck", "--external-sources", *scripts], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.exhaustive
def test_accelerate_trains_as_the_plain_loop_and_gives_back_a_failed_gate(base, tmp_path):
    flags = as_argv(**base, output_dir=tmp_path, max_eval_loss=0.5)
    script = Script(LAUNCH / "accelerate.sh", "fsdp_offload", *flags, NPROC_PER_NODE=2).exits_with(3)
    assert "Traceback" not in script.console and "Restart" not in script.console
    outcome = ended(tmp_path)
    assert (outcome.result["strategy"], outcome.result["world_size"]) == ("fsdp", 2)
    assert "offload: true" in (tmp_path / "run_config.yaml").read_text()
    plain.train_plainly(base).check(outcome)


def test_accelerate_passes_arguments_untouched(tmp_path):
    stand_in = StandIn(tmp_path, "4 -")
    Script(LAUNCH / "accelerate.sh", "ddp", "--config", "x.yaml", *AWKWARD, **stand_in.env).exits_with(4)
    assert [start["argv"] for start in stand_in.starts()] == [
        ["qlora_dist.sft", "--config", "x.yaml", *AWKWARD]
    ]


def test_torchrun_restarts_after_a_crash_with_the_same_arguments_and_launch_id(tmp_path):
    stand_in = StandIn(tmp_path, "0 killed", "0 -", "2 -")
    Script(LAUNCH / "torchrun.sh", "fsdp_offload", *AWKWARD, **stand_in.env).exits_with(0)
    Script(LAUNCH / "torchrun.sh", "auto", **stand_in.env).exits_with(2)
    first, restart, new_command = stand_in.starts()
    assert (
        first["argv"]
        == restart["argv"]
        == ["qlora_dist.sft", "--strategy", "fsdp", "--offload", "true", *AWKWARD]
    )
    ids = [start["env"]["QLORA_DIST_LAUNCH_ID"] for start in (first, restart, new_command)]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("act", "code", "is_failure"), [("75 stop_file", 75, False), ("5 no_signal", 5, True)]
)
def test_the_launcher_does_not_call_a_clean_stop_a_failure(tmp_path, act, code, is_failure):
    script = Script(LAUNCH / "torchrun.sh", "ddp", **StandIn(tmp_path, act).env).exits_with(code)
    assert "Restart" not in script.console
    assert ("exitcode" in script.console) == is_failure


@pytest.mark.exhaustive
def test_restarts_are_bounded(tmp_path):
    stand_in = StandIn(tmp_path, "killed", "1 -", "0 -")
    Script(LAUNCH / "torchrun.sh", "ddp", **stand_in.env, MAX_RESTARTS=1).exits_with(1)
    assert len(stand_in.starts()) == 2


@pytest.mark.parametrize(
    ("script", "number"),
    [
        ("accelerate.sh", signal.SIGUSR1),
        pytest.param("torchrun.sh", signal.SIGINT, marks=pytest.mark.exhaustive),
        ("torchrun.sh", signal.SIGTERM),
    ],
)
def test_a_signal_reaches_the_ranks_and_they_get_time_to_save(tmp_path, script, number):
    stand_in = StandIn(tmp_path, "wait")
    running = Script(LAUNCH / script, "fsdp", **stand_in.env | {"NPROC_PER_NODE": 2})
    running.wait_until(lambda: stand_in.starts(0) and stand_in.starts(1))
    running.process.send_signal(number)
    running.exits_with(75)
    assert (len(list(tmp_path.glob("saved-*"))), len(stand_in.starts())) == (2, 1)


@pytest.mark.parametrize(
    ("command", "env", "words"),
    [
        (["accelerate.sh", "--base_model", "x"], {}, "zero3_offload"),
        (["torchrun.sh"], {}, "names no config"),
        (["torchrun.sh", "zero4"], {}, "'zero4' names no config"),
        (["torchrun.sh", "fsdp"], {"MAX_RESTARTS": "many"}, "MAX_RESTARTS"),
        (["torchrun.sh", "fsdp"], {"PYTHON": "false"}, "can't import qlora_dist"),
        (["torchrun.sh", "fsdp"], {"NNODES": 2}, "NODES lists 1"),
        (["torchrun.sh", "fsdp"], {"NODES": "127.0.0.1,127.0.0.2"}, "NODE_RANK"),
    ],
    ids=str,
)
def test_a_bad_call_is_refused_with_a_fix(command, env, words):
    console = Script(LAUNCH / command[0], *command[1:], **env).exits_with(2).console
    assert words in console and "Fix: " in console
