"""The manifests' schemas, and their commands on two hosts."""

import os
import signal
import subprocess

import pytest
import yaml
from kubeflow_trainer_api import models

from qlora_dist.errors import ExitCode
from tests.launch.platforms import job_of, manifest, pod_of, start_pod, start_sky_node
from tests.launch.scripts import LAUNCH, Script, StandIn, assert_same_run, logged_steps

SETTINGS = {"base_model": "model", "dataset": "data"}
POD = {"NNODES": 2, "JOB_COMPLETION_INDEX": 0, "MASTER_ADDR": "127.0.0.1", "QLORA_DIST_LAUNCH_ID": "uid"}
SCHEMAS = {
    "Service": models.IoK8sApiCoreV1Service,
    "Job": models.IoK8sApiBatchV1Job,
    "TrainingRuntime": models.TrainerV1alpha1TrainingRuntime,
    "TrainJob": models.TrainerV1alpha1TrainJob,
}
# Only its schema, which reaches for no cloud. A server's is stricter than a client's.
CHECK_WITH_SKYPILOT = """
import sys, yaml
from sky.utils import common_utils, schemas
task = yaml.safe_load(sys.stdin)
common_utils.validate_schema(task, schemas.get_task_schema())
resources = schemas.get_resources_schema()
common_utils.validate_schema(task["resources"], resources)
recovery = resources["properties"]["job_recovery"]["anyOf"][1] | {"additionalProperties": False}
common_utils.validate_schema(task["resources"]["job_recovery"], recovery)
"""


@pytest.fixture
def running():
    """The nodes that a test has started, which end with it."""
    nodes = []
    yield nodes
    for node in nodes:
        node.vanish()


@pytest.mark.parametrize("platform", ["kubernetes", "kubeflow"])
def test_the_schema_knows_every_field(platform):
    for kind, document in manifest(platform).items():
        assert SCHEMAS[kind].from_dict(document).to_dict() == document  # An unknown field is dropped.


@pytest.mark.skipif(not os.environ.get("SKYPILOT_PYTHON"), reason="`make test-platforms` installs SkyPilot")
@pytest.mark.exhaustive
def test_skypilots_schema_takes_the_task(tmp_path):
    def check(text):
        command = [os.environ["SKYPILOT_PYTHON"], "-c", CHECK_WITH_SKYPILOT]
        env = {"HOME": tmp_path, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        return subprocess.run(command, input=text, env=env, capture_output=True, text=True)

    text = (LAUNCH / "skypilot.yaml").read_text()
    assert (done := check(text)).returncode == 0, done.stderr
    assert "on_exit_code" in check(text.replace("on_exit_codes", "on_exit_code")).stderr


def test_only_a_crash_and_a_preemption_are_retried():
    (job, _), (kubeflows, _) = job_of("kubernetes"), job_of("kubeflow")
    assert job["spec"] | {"template": None} == kubeflows["spec"] | {"template": None}
    final, preempted, _ = job["spec"]["podFailurePolicy"]["rules"]
    others = {ExitCode.FINISHED, ExitCode.CRASHED, ExitCode.CLOSED_PIPE}
    assert (final["action"], set(final["onExitCodes"]["values"])) == ("FailJob", set(ExitCode) - others)
    assert (preempted["action"], preempted["onExitCodes"]["values"]) == ("Ignore", [143])
    recovery = yaml.safe_load((LAUNCH / "skypilot.yaml").read_text())["resources"]["job_recovery"]
    assert recovery == {"recover_on_exit_codes": [143], "max_restarts_on_errors": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "env", "words"),
    [
        (["nomad", "auto"], {}, "no platform"),
        (["skypilot", "auto"], {}, "SKYPILOT_NUM_NODES is not set"),
        (["kubernetes", "auto"], POD | {"JOB_COMPLETION_INDEX": 2}, "the Job's completions"),
        (["kubernetes", "auto", "--lora_rank=x"], POD, "lora_r"),
    ],
    ids=["platform", "variable", "index", "flag"],
)
def test_a_bad_call_is_refused_before_the_nodes_meet(command, env, words):
    console = Script(LAUNCH / "platform.sh", *command, **env).exits_with(2).console
    assert words in console and "Fix: " in console and "meets" not in console


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("platform", ["kubernetes", pytest.param("kubeflow", marks=pytest.mark.exhaustive)])
def test_a_pod_is_preempted_while_the_other_lives(network, running, tmp_path, platform):
    stand_in = StandIn(tmp_path, ["wait", "75 SIGTERM"], "75 stop_file")
    job, service = job_of(platform)

    def start(index):
        flags = [f"--remote_dir=file://{tmp_path}/store"]
        running.append(
            start_pod(network, pod_of(job, index, "uid"), service, SETTINGS, flags, **stand_in.env)
        )
        return running[-1]

    second = start(1)
    # torch has failed to find the first pod, whose name is published only once it runs.
    second.wait_until(lambda: second.console.count("-0.my-run") > 1)
    first = start(0)
    first.wait_until(lambda: stand_in.starts(0) and stand_in.starts(1))
    first.send(signal.SIGTERM)
    first.exits_with(143)
    assert (tmp_path / "saved-0").exists()
    start(0).exits_with(75)
    second.wait_until(lambda: second.console.count("stays") == 2)
    second.send(signal.SIGTERM)
    assert "Restart" not in second.exits_with(143).console
    assert [it["env"]["QLORA_DIST_LAUNCH_ID"] for it in stand_in.starts(0) + stand_in.starts(1)] == [
        "uid"
    ] * 4


@pytest.mark.slow
def test_only_crashes_with_no_new_checkpoint_add_up(tmp_path):
    stand_in = StandIn(tmp_path, "killed", "save 1 -", "1 -", "0 -")
    command = ["kubernetes", "auto", "--base_model=model", "--dataset=data", f"--output_dir={tmp_path}/out"]
    env = POD | stand_in.env | {"NNODES": 1, "MAX_RESTARTS": 1, "MASTER_PORT": 0}
    Script(LAUNCH / "platform.sh", *command, **env).exits_with(1)
    assert len(stand_in.starts()) == 3


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "codes"),
    [
        ("3 -", [3, 0]),
        pytest.param("2 -", [2, 2], marks=pytest.mark.exhaustive),
        pytest.param("75 stop_file", [75, 0], marks=pytest.mark.exhaustive),
        pytest.param("wait", [143, 0], marks=pytest.mark.exhaustive),
    ],
)
def test_under_skypilot_the_first_node_reports_the_end(network, running, tmp_path, act, codes):
    stand_in = StandIn(tmp_path, act)
    url = f"file://{tmp_path}/a b$x"
    running += [start_sky_node(network, index, "task", SETTINGS, url, **stand_in.env) for index in (0, 1)]
    if act == "wait":
        running[0].wait_until(lambda: stand_in.starts(0) and stand_in.starts(1))
        for node in running:
            node.send(signal.SIGTERM, to_all=True)  # As SkyPilot does, and a machine that shuts down.
    for node, code in zip(running, codes, strict=True):
        node.exits_with(code)
    assert len(list(tmp_path.glob("saved-*"))) == 2 * (act == "wait")
    for [start] in map(stand_in.starts, (0, 1)):
        assert start["env"]["QLORA_DIST_LAUNCH_ID"] == "task" and url in start["argv"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_skypilot_job_on_fresh_machines_is_the_unbroken_run(network, running, tmp_path, long_run, unbroken):
    settings = long_run | {"cache_dir": "cache", "strategy": "fsdp", "save_steps": 3, "resume": "never"}

    def start():
        running[:] = [
            start_sky_node(network, it, "task", settings, f"file://{tmp_path}/store") for it in (0, 1)
        ]

    start()
    folder = running[0].disk / "qlora-output"
    running[0].wait_until(lambda: logged_steps(folder) >= 10)
    for node in running:
        node.vanish()
    assert logged_steps(folder) < long_run["max_steps"]
    start()
    for node in running:
        node.exits_with(0)
    assert "Resuming" in running[0].console
    assert_same_run(folder, unbroken)
