"""kubernetes.yaml and kubeflow.yaml under Kubernetes' own API server and Job controller: `make test-platforms`."""

import json
import os
import signal

import pytest

from tests.launch.control_plane import RunningJob, control_plane
from tests.launch.platforms import job_of, manifest, start_pod
from tests.launch.scripts import LAUNCH, StandIn, assert_same_run, logged_steps

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as it:
        yield it


@pytest.fixture
def submit(plane, network, tmp_path, request):
    def submit(platform, settings, flags=(), **env):
        job, service = job_of(platform)
        flags = [f"--remote_dir=file://{tmp_path}/store", *flags]
        running = RunningJob(plane, job, lambda pod: start_pod(network, pod, service, settings, flags, **env))
        request.addfinalizer(running.remove)
        return running

    return submit


@pytest.fixture
def play(submit, tmp_path):
    def play(platform, *acts, **env):
        stand_in = StandIn(tmp_path, *acts)
        job = submit(platform, {"base_model": "model", "dataset": "data"}, **stand_in.env, **env)
        return job, stand_in

    return play


def check_strictly(plane, platform, kind):
    done = plane.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", LAUNCH / f"{platform}.yaml")
    assert (done.returncode, done.stderr) == (0, "")
    misspelt = json.dumps(manifest(platform)[kind]).replace("GracePeriod", "Grace")
    assert "unknown field" in plane.kubectl("apply", "--dry-run=server", "-f", "-", given=misspelt).stderr


def test_the_api_server_takes_the_job(plane):
    check_strictly(plane, "kubernetes", "Job")


@pytest.mark.skipif(not os.environ.get("TRAINER"), reason="TRAINER names no clone of kubeflow/trainer")
def test_the_api_server_takes_the_train_job_under_kubeflows_definitions(plane):
    done = plane.kubectl("apply", "--server-side", "-k", f"{os.environ['TRAINER']}/manifests/base/crds")
    assert done.returncode == 0, done.stderr
    assert plane.kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0
    check_strictly(plane, "kubeflow", "TrainingRuntime")


@pytest.mark.parametrize(
    ("platform", "act"),
    [
        ("kubernetes", "2 -"),
        ("kubeflow", "3 -"),
        ("kubernetes", "4 -"),
        ("kubeflow", "5 -"),
        ("kubernetes", "75 stop_file"),
        ("kubeflow", "75 SIGINT"),
    ],
)
def test_a_final_code_fails_the_job_by_its_first_pod(play, platform, act):
    job, stand_in = play(platform, act)
    assert job.ends() == "PodFailurePolicy"
    assert job.exit_codes(0) == [int(act.split()[0])] and next(iter(job.codes)) == job.newest(0)
    assert len(stand_in.starts()) == 1


def test_crashes_are_retried_a_bounded_number_of_times(play):
    job, stand_in = play("kubernetes", "1 -", "1 -", "0 -", MAX_RESTARTS=0)
    assert job.ends() == "MaxFailedIndexesExceeded"
    assert job.exit_codes(0) == [1, 1] and len(stand_in.starts()) == 2


def test_preemptions_use_up_no_retries(play):
    job, stand_in = play("kubeflow", *[["75 SIGTERM", "wait"]] * 2, "0 -", MAX_RESTARTS=0)
    for count in (1, 2):
        job.wait_until(lambda count=count: len(stand_in.starts(1)) == count)
        job.delete_pod(1)
    assert job.ends() == "SuccessPolicy"
    assert job.exit_codes(0) == [0] and job.exit_codes(1) == [143] * 3
    assert {it["env"]["QLORA_DIST_LAUNCH_ID"] for rank in (0, 1) for it in stand_in.starts(rank)} == {job.uid}


def test_the_first_pod_is_replaced_after_the_others_have_finished(play):
    job, stand_in = play("kubernetes", ["wait", "0 -"], "0 -")
    job.wait_until(lambda: stand_in.starts(0) and stand_in.starts(1))
    job.nodes[job.newest(0)].send(signal.SIGKILL)
    assert job.ends() == "SuccessPolicy"
    assert len(job.exit_codes(0)) == 2 and len(job.exit_codes(1)) == 1


@pytest.mark.parametrize(("platform", "loss"), [("kubernetes", "lose_machine"), ("kubeflow", "evict")])
def test_a_run_that_loses_its_first_pod_is_the_unbroken_run(
    submit, network, long_run, unbroken, platform, loss
):
    settings = long_run | {"cache_dir": "cache", "strategy": "fsdp", "save_steps": 3, "resume": "never"}
    job = submit(platform, settings)
    folder = network.disk("node1") / "scratch" / "output"
    job.wait_until(lambda: job.nodes and logged_steps(folder) >= 7)
    getattr(job, loss)(0)
    assert job.ends() == "SuccessPolicy"
    assert job.exit_codes(0) == [143 if loss == "evict" else None, 0] and len(job.exit_codes(1)) == 1
    assert "Resuming" in job.nodes[job.newest(0)].console
    assert_same_run(folder, unbroken)
