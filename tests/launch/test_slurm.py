"""The shipped sbatch templates on a real Slurm with two nodes."""

import json
import shutil

import pytest

from tests import reference as plain
from tests import tiny
from tests.launch.cluster import SlurmJob, slurm_on
from tests.launch.network import HOSTS
from tests.launch.scripts import (
    AWKWARD,
    LAUNCH,
    REQUIRED,
    ROOT,
    StandIn,
    assert_same_run,
    ended,
    logged_steps,
    wait_until,
)
from tests.ranks import as_argv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def started_cluster(network):
    with slurm_on(network) as cluster:
        yield cluster


@pytest.fixture
def cluster(started_cluster):
    yield started_cluster
    started_cluster.run("scancel", "--me")
    wait_until(started_cluster.is_idle, lambda: started_cluster.run("squeue"), pause=0.3)


def play(cluster, folder, *acts, options=(), **env):
    stand_in = StandIn(folder, *acts)
    flags = [*REQUIRED, "--output_dir", folder / "out"]
    return cluster.submit(*options, LAUNCH / "fsdp.sbatch", *flags, env=stand_in.env | env), stand_in


def test_a_job_gets_the_time_limit_signal_requeues_and_ends_as_the_unbroken_run(
    cluster, network, long_run, unbroken, tmp_path
):
    flags = as_argv(**long_run, output_dir=tmp_path, resume="never", save_steps=1000)
    job = cluster.submit(LAUNCH / "fsdp.sbatch", *flags, env={"NPROC_PER_NODE": 1})
    job.wait_until(lambda: logged_steps(tmp_path) >= 2)
    # Hold the run where it is and bring the limit near: Slurm looks at limits only twice a minute.
    held = network.ranks()[0]
    held.suspend()
    cluster.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=5")
    job.wait_until(lambda: list(network.disk("node1").glob("*/time_limit")))
    cluster.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")
    held.resume()

    job.wait_until(lambda: "Requeueing" in job.log)
    stopped = ended(tmp_path).result
    assert (stopped["status"], stopped["stop_reason"]) == ("stopped", "time_limit")
    assert 2 <= stopped["steps"] < long_run["max_steps"]
    assert (tmp_path / f"checkpoint-{stopped['steps']}").is_dir()
    assert job.wait() == ("COMPLETED", 0, 1), job.log
    assert_same_run(tmp_path, unbroken)
    assert not list(tmp_path.glob("earlier-run-*")), "--resume never was obeyed twice"


@pytest.mark.exhaustive
def test_the_zero_template_equals_the_plain_loop_and_a_dependent_job_merges(cluster, base, tmp_path):
    job = cluster.submit(LAUNCH / "zero.sbatch", *as_argv(**base, output_dir=tmp_path))
    small = [f"--dependency=afterok:{job.number}", "--cpus-per-task=1", "--mem=0"]
    flags = as_argv(adapter=tmp_path, output_dir=tmp_path / "merged", dtype="float32")
    merge = cluster.submit(*small, LAUNCH / "merge.sbatch", *flags)
    assert job.wait() == ("COMPLETED", 0, 0), job.log
    outcome = ended(tmp_path)
    assert outcome.result["strategy"] == "zero3"
    assert [rank["host"] for rank in outcome.result["ranks"]] == list(HOSTS)
    plain.train_plainly(base).check(outcome)
    assert merge.wait() == ("COMPLETED", 0, 0), merge.log
    merged = plain.load_base(tmp_path / "merged", quantization="none")
    assert plain.held_out_loss(merged, base) == pytest.approx(outcome.result["eval_loss"], abs=1e-4)


@pytest.mark.exhaustive
def test_doctor_sees_the_nodes_and_their_private_disks(cluster, network):
    flags = ["doctor", "--json", "--output_dir", network.private / "out"]
    job = cluster.submit(LAUNCH / "fsdp.sbatch", *flags, env={"NPROC_PER_NODE": 1})
    assert job.wait() == ("COMPLETED", 0, 0), job.log
    (report,) = (json.loads(line) for line in job.log.splitlines() if line.startswith("{"))
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert findings["4-bit"]["hosts"] == list(HOSTS)
    assert (findings["network"]["level"], findings["shared_disk"]["level"]) == ("ok", "warning")


@pytest.mark.exhaustive
def test_a_copy_of_the_scripts_passes_arguments_on_and_restarts_a_bounded_number_of_times(
    cluster, network, tmp_path
):
    copy = tmp_path / "my project"
    for name in ("launch", "deepspeed_configs"):
        shutil.copytree(ROOT / name, copy / name)
    stand_in = StandIn(tmp_path, ["wait", "killed"], "1 -", "0 -")
    before = {host: set(network.disk(host).glob("tmp.*")) for host in HOSTS}
    arguments = ["zero2_offload", *REQUIRED, *AWKWARD]
    job = cluster.submit(copy / "launch/zero.sbatch", *arguments, env=stand_in.env | {"MAX_RESTARTS": 1})
    assert job.wait() == ("FAILED", 1, 0), job.log
    starts = stand_in.starts(0) + stand_in.starts(1)
    config = str(copy / "deepspeed_configs/zero2_offload.json")
    assert [start["argv"] for start in starts] == 4 * [
        ["qlora_dist.sft", "--deepspeed", config, *arguments[1:]]
    ]
    assert len({start["env"]["QLORA_DIST_LAUNCH_ID"] for start in starts}) == 1
    assert {host: set(network.disk(host).glob("tmp.*")) for host in HOSTS} == before


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("act", "code"),
    [(["wait", "2 -"], 2), ("3 -", 3), ("5 no_signal", 5), ("save 75 stop_file", 75)],
    ids=str,
)
def test_a_deliberate_end_is_final_and_holds_back_dependent_jobs(cluster, tmp_path, act, code):
    job, stand_in = play(cluster, tmp_path, act)
    options = [f"--dependency=afterok:{job.number}", "--kill-on-invalid-dep=yes"]
    dependent = cluster.submit(*options, "--wrap=true")
    assert job.wait() == ("FAILED", code, 0), job.log
    assert len(stand_in.starts()) == 1
    assert dependent.wait()[0] == "CANCELLED"


def test_bad_flags_end_the_job_before_any_rank_starts(cluster, tmp_path):
    stand_in = StandIn(tmp_path)
    job = cluster.submit(LAUNCH / "fsdp.sbatch", *REQUIRED, "--lora_rank", 4, env=stand_in.env)
    assert job.wait() == ("FAILED", 2, 0), job.log
    assert "--lora_rank is not a flag" in job.log and "Traceback" not in job.log


@pytest.mark.exhaustive
def test_a_job_that_gets_no_further_is_not_requeued_again(cluster, tmp_path):
    job, _ = play(cluster, tmp_path, "save 75 time_limit", "75 time_limit", options=["--nodes=1"])
    job.wait_until(lambda: "no new checkpoint" in job.log)
    assert job.wait() == ("FAILED", 75, 1), job.log


def test_scancel_lets_the_ranks_save_and_is_final(cluster, tmp_path):
    job, stand_in = play(cluster, tmp_path, "save wait")
    job.wait_until(lambda: stand_in.starts(0) and stand_in.starts(1))
    cluster.run("scancel", job.number)
    state, _, requeues = job.wait()
    assert (state, requeues, len(stand_in.starts())) == ("CANCELLED", 0, 1), job.log
    assert len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("partition", ["main", "graceful", "abrupt"])
def test_a_preempted_job_saves_and_comes_back_once(cluster, tmp_path, partition):
    job, stand_in = play(cluster, tmp_path, "wait", "0 -", options=[f"--partition={partition}", "--nodes=1"])
    job.wait_until(stand_in.starts)
    cluster.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert job.wait() == ("COMPLETED", 0, 1), job.log
    assert (tmp_path / "saved-0").exists()
    first, second = (start["env"]["QLORA_DIST_LAUNCH_ID"] for start in stand_in.starts())
    assert first == second


@pytest.mark.exhaustive
def test_submit_checks_and_tokenises_before_a_sweep_of_dpo_runs_on_both_nodes(cluster, base, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(8))
    flags = {**base, "dataset": pairs, "eval_dataset": pairs, "max_steps": 1, "cache_dir": tmp_path / "cache"}
    submit = [LAUNCH / "submit.sh", "--parsable", "--gres=none", LAUNCH / "fsdp.sbatch"]
    assert cluster.run(*submit, "dpo", *as_argv(**flags, lora_targets="nowhere"), check=False) == ""
    [entry] = (path for path in (tmp_path / "cache").iterdir() if path.is_dir())

    sweep = as_argv(**flags, objective="dpo", grid={"beta": [0.1, 0.5]}, output_dir=tmp_path / "sweep")
    job = SlurmJob(
        cluster,
        cluster.run(*submit, "sweep", *sweep, env={"NPROC_PER_NODE": 1, "CHECK_WITH": "--partition main"}),
    )
    assert job.wait() == ("COMPLETED", 0, 0), job.log
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == [entry]
    results = [trial["result"] for trial in json.loads((tmp_path / "sweep/sweep.json").read_text())["trials"]]
    assert [(it["objective"], it["strategy"], it["world_size"]) for it in results] == [("dpo", "fsdp", 2)] * 2
