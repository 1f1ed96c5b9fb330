"""--remote_dir on a real S3 server: fresh machines, stops, outages and other jobs."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from qlora_dist.training.remote_dir import RemoteDir
from tests.remote.runs import assert_same_losses, pause_until, reached, run, start, wait_for
from tests.remote.s3 import KEY_ID, SECRET, s3_server
from tests.runtime import faults
from tests.runtime.outcomes import assert_fails_with, assert_same_run, assert_stopped, checkpoints

pytestmark = pytest.mark.slow


def download(s3, url, folder):
    """As `aws s3 cp --recursive` would."""
    s3.fs.get(f"{url}/", f"{folder}/", recursive=True)
    return folder


def contents(s3, url):
    return {key: s3.fs.cat_file(f"{url}/{key}") for key in s3.keys(url) if not key.startswith("leases/")}


@faults.deferred
def shorten_wait():
    """Only the wait for the uploads: so short a deadline for the watchdog would trip on a busy machine."""
    wait = RemoteDir.wait

    def wait_briefly(remote, **options):
        remote.settings = remote.settings.replace(hang_minutes=0.03)
        wait(remote, **options)

    RemoteDir.wait = wait_briefly


def stop_after(s3, folder, steps, **options):
    outcome = run(s3, folder, before=faults.stop_in_update(steps + 1), **options)
    assert_stopped(outcome, "SIGTERM", steps)
    return outcome


def test_a_stopped_run_goes_on_from_a_fresh_machine_on_another_layout(s3, flags, unbroken, tmp_path):
    url = s3.new_url()
    flags = {**flags, "remote_dir": url, "save_steps": None}
    stop_after(s3, tmp_path / "first", 3, ranks=2, strategy="zero3", **flags)
    assert s3.whole_checkpoints(url) == [3]
    assert json.loads(s3.fs.cat_file(f"{url}/result.json"))["status"] == "stopped"

    nodes = [["--output_dir", tmp_path / name] for name in "ab"]
    second = run(s3, tmp_path / "a", 2, strategy="fsdp", nodes=nodes, **flags)
    assert_same_losses(second, unbroken)
    assert "checkpoint-3, saved by zero3 on 2 rank(s)" in second.console
    assert (
        max(it["base_weight_bytes"] for it in second.result["ranks"])
        < unbroken.result["ranks"][0]["base_weight_bytes"]
    )

    copy = download(s3, url, tmp_path / "copy")
    for name in (
        "result.json",
        "metrics.jsonl",
        "report.html",
        "tokenizer.json",
        "best/adapter_model.safetensors",
    ):
        assert (copy / name).read_bytes() == (second.folder / name).read_bytes(), name
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(flags["base_model"]), copy)
    loaded = {name.replace(".default", ""): it for name, it in model.state_dict().items() if "lora_" in name}
    torch.testing.assert_close(loaded, second.weights, rtol=0, atol=0)
    assert len(list(copy.glob("logs/*/rank-0.log"))) == 2
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert not any(secret.encode() in path.read_bytes() for secret in (KEY_ID, SECRET)), path

    before = contents(s3, url)
    third = run(s3, tmp_path / "third", **flags | {"save_total_limit": 1})
    assert "has ended already" in third.console
    assert_same_run(third, second)
    assert contents(s3, url) == before


@pytest.mark.exhaustive
def test_the_best_weights_survive_the_machine(s3, flags, tmp_path):
    # The first evaluation's loss is the highest, so it stays the best.
    flags = {**flags, "greater_is_better": True, "load_best_model_at_end": True, "save_total_limit": 1}
    expected = run(s3, tmp_path / "unbroken", **flags).succeeded()
    assert expected.result["best_step"] == 2
    flags["remote_dir"] = s3.new_url()
    stop_after(s3, tmp_path / "first", 5, **flags)
    assert_same_run(run(s3, tmp_path / "second", **flags), expected)


@pytest.mark.exhaustive
def test_a_full_fine_tune_goes_on_from_its_shards(s3, flags, tmp_path):
    flags = {**flags, "lora_r": 0, "remote_dir": s3.new_url()}
    stop_after(s3, tmp_path / "first", 3, ranks=2, strategy="fsdp", **flags)
    assert_same_losses(
        run(s3, tmp_path / "second", **flags), run(s3, tmp_path / "own", **flags | {"remote_dir": None})
    )
    assert AutoModelForCausalLM.from_pretrained(download(s3, flags["remote_dir"], tmp_path / "copy"))


@pytest.mark.exhaustive
def test_a_slow_store_holds_up_no_update_and_gets_the_newest(s3, flags, unbroken, tmp_path):
    url, gate = s3.new_url(), tmp_path / "gate"
    s3.relay.bytes_per_second = 50_000
    job = start(s3, tmp_path / "run", before=faults.in_update(6, pause_until(gate)), remote_dir=url, **flags)
    reached(gate)
    assert 5 in checkpoints(tmp_path / "run") and 5 not in s3.whole_checkpoints(url)
    s3.relay.bytes_per_second = None
    gate.touch()
    assert_same_run(job.wait(), unbroken)
    assert checkpoints(tmp_path / "run") == s3.whole_checkpoints(url) == [5, 6]
    assert {key.split("/")[2] for key in s3.keys(url) if "/checkpoint-" in key} == {
        "checkpoint-5",
        "checkpoint-6",
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fail", "mend"), [("stop", "start"), ("fill", "make_room")])
def test_training_goes_on_through_an_outage(flags, unbroken, tmp_path_factory, tmp_path, fail, mend):
    with s3_server(tmp_path_factory.mktemp("own"), disk_mib=64 if fail == "fill" else None) as s3:
        url, first, second = s3.new_url(), tmp_path / "first", tmp_path / "second"
        pauses = faults.together(
            faults.in_update(2, pause_until(first)), faults.in_update(6, pause_until(second))
        )
        job = start(s3, tmp_path / "run", before=pauses, remote_dir=url, **flags)
        reached(first)
        getattr(s3, fail)()
        first.touch()
        reached(second)
        wait_for(lambda: "is retried" in (tmp_path / "run/logs/rank-0.log").read_text())
        getattr(s3, mend)()
        wait_for(lambda: "checkpoint-5 is whole" in (tmp_path / "run/logs/rank-0.log").read_text())
        job.kill()
        assert job.wait().console.count("Warning: Can't") == 1
        fresh = run(s3, tmp_path / "fresh", remote_dir=url, **flags)
        assert_same_run(fresh, unbroken)
        assert "Fetching checkpoint-5" in fresh.console


@pytest.mark.parametrize(
    ("fail", "mend"), [("stop", "start"), pytest.param("freeze", "thaw", marks=pytest.mark.exhaustive)]
)
def test_no_rank_exits_0_if_the_results_did_not_arrive(s3, flags, tmp_path, fail, mend):
    url, gate = s3.new_url(), tmp_path / "gate"
    flags = {**flags, "remote_dir": url}
    job = start(
        s3,
        tmp_path / "run",
        2,
        before=faults.together(shorten_wait(), faults.in_update(6, pause_until(gate))),
        **flags,
    )
    reached(gate)
    getattr(s3, fail)()
    gate.touch()
    outcome = job.wait()
    getattr(s3, mend)()
    assert_fails_with(outcome, 1, "The results didn't arrive", "run the same command again")
    assert "result.json" not in s3.keys(url)
    again = run(s3, tmp_path / "run", **flags).succeeded()
    assert "nothing is trained" in again.console
    assert (
        s3.fs.cat_file(f"{url}/adapter_model.safetensors")
        == (again.folder / "adapter_model.safetensors").read_bytes()
    )


def test_the_store_is_tried_before_the_weights_load(s3, flags, tmp_path):
    def attempt(url, *actions, **env):
        outcome = run(
            s3,
            tmp_path / "run",
            env=env,
            before=faults.together(*actions, faults.in_loading(faults.send("SIGKILL"))),
            remote_dir=url,
            **flags,
        )
        assert SECRET not in outcome.console and "not-the-secret" not in outcome.console
        return outcome

    assert_fails_with(attempt("s3://no-such-bucket/run"), 2, "bucket exists")
    assert not s3.fs.exists("no-such-bucket")
    assert_fails_with(attempt(s3.new_url(), AWS_SECRET_ACCESS_KEY="not-the-secret"), 2, "credentials")
    s3.stop()
    outcome = attempt(s3.new_url())
    s3.start()
    assert_fails_with(outcome, 1, "Check the network")
    s3.freeze()
    outcome = attempt(s3.new_url(), faults.assign("qlora_dist.remote.store", "REQUEST_SECONDS", 0.5))
    s3.thaw()
    assert_fails_with(outcome, 1, "the store doesn't answer")
    assert_fails_with(attempt(f"file://{tmp_path}/unmounted/run"), 2, "unmounted doesn't exist")
    s3.fs.pipe_file(f"{(url := s3.new_url())}/adapter_model.safetensors", b"mine")
    assert_fails_with(attempt(url), 2, "holds adapter_model.safetensors")
    assert s3.keys(url) == ["adapter_model.safetensors"]


@pytest.mark.exhaustive
def test_another_runs_url_is_refused_and_nothing_of_it_stays(s3, flags, unbroken, tmp_path):
    url = s3.new_url()
    stop_after(s3, tmp_path / "first", 2, remote_dir=url, **flags)
    before, other = contents(s3, url), {**flags, "seed": 7}
    refused = run(s3, tmp_path / "other", remote_dir=url, **other)
    assert_fails_with(
        refused, 2, f"{url}/checkpoint-2 is from a run with another result", "another --remote_dir"
    )
    stop_after(s3, tmp_path / "other", 3, remote_dir=s3.new_url(), **other)
    assert_fails_with(
        run(s3, tmp_path / "other", remote_dir=url, **other), 2, "holds another run", "--seed was"
    )
    assert contents(s3, url) == before


@pytest.mark.exhaustive
def test_a_second_job_is_refused_and_a_replaced_one_spoils_nothing(s3, flags, unbroken, tmp_path):
    url, gate = s3.new_url(), tmp_path / "gate"
    flags = {**flags, "remote_dir": url}
    first = start(s3, tmp_path / "first", before=faults.in_update(3, pause_until(gate)), **flags)
    reached(gate)
    assert_fails_with(run(s3, tmp_path / "second", **flags), 2, "Another job", "is writing to")

    # It is frozen in the middle of its next upload, as a paused machine is, and wakes after its successor's end.
    def freeze(piece):
        if piece.startswith(b"PUT") and b"/optimizer" in piece:
            s3.relay.on_upload = None
            os.kill(first.processes[0].pid, signal.SIGSTOP)

    wait_for(lambda: 2 in s3.whole_checkpoints(url))
    s3.relay.on_upload = freeze
    gate.touch()
    wait_for(lambda: s3.relay.on_upload is None)
    second = run(s3, tmp_path / "second", 2, **flags)
    assert_same_losses(second, unbroken)
    before = contents(s3, url)
    os.kill(first.processes[0].pid, signal.SIGCONT)
    assert_fails_with(first.wait(), 1, "A newer job has taken over")
    assert before.items() <= contents(s3, url).items()
    assert_same_run(run(s3, tmp_path / "third", **flags), second)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(s3, flags, unbroken, tmp_path):
    url = s3.new_url()
    flags = {**flags, "remote_dir": url}
    stop_after(s3, tmp_path / "first", 3, **flags | {"save_total_limit": 0, "max_steps": 6})
    run(s3, tmp_path / "first", before=faults.stop_in_update(5), **flags)

    def damage(step):
        for key in s3.keys(url):
            if key.endswith(f"checkpoint-{step}/optimizer.safetensors"):
                s3.fs.pipe_file(f"{url}/{key}", s3.fs.cat_file(f"{url}/{key}")[:-1] + b"?")

    assert s3.whole_checkpoints(url) == [3, 4]
    damage(4)
    second = stop_after(s3, tmp_path / "second", 3, **flags)
    assert "checkpoint-4 is damaged" in second.console and "Fetching checkpoint-3" in second.console
    damage(3)
    assert_fails_with(run(s3, tmp_path / "third", **flags), 2, "No checkpoint in", "fails its checksum")
    assert_same_run(run(s3, tmp_path / "first", **flags), unbroken)


@pytest.mark.exhaustive
def test_a_whole_disk_mends_a_damaged_result(s3, flags, tmp_path):
    url = s3.new_url()
    flags = {**flags, "remote_dir": url, "max_steps": 1}
    first = run(s3, tmp_path / "first", **flags).succeeded()
    for key in s3.keys(url):
        if key.startswith("snapshots/") and key.endswith(".safetensors"):
            s3.fs.pipe_file(f"{url}/{key}", s3.fs.cat_file(f"{url}/{key}")[:-1] + b"?")
    run(s3, tmp_path / "first", **flags).succeeded()
    fresh = run(s3, tmp_path / "fresh", **flags)
    assert_same_run(fresh, first)
    assert "damaged" not in fresh.console


@pytest.mark.exhaustive
def test_starting_afresh_keeps_the_earlier_run_and_a_users_files(s3, flags, tmp_path):
    url = s3.new_url()
    flags = {**flags, "remote_dir": url}
    mine = {"README.md": b"my notes", "data/rows.txt": b"rows"}
    for key, content in mine.items():
        s3.fs.pipe_file(f"{url}/{key}", content)
    first = run(s3, tmp_path / "first", merge=True, **flags).succeeded()
    assert AutoModelForCausalLM.from_pretrained(download(s3, url, tmp_path / "copy") / "merged")
    [aside] = (tmp_path / "copy").glob("replaced-*/README.md")
    assert aside.read_bytes() == mine["README.md"]
    earlier = {key: it for key, it in contents(s3, url).items() if key.startswith(("snapshots/", "data/"))}

    tuned = s3.fs.cat_file(f"{url}/adapter_model.safetensors")[:-1] + b"?"
    s3.fs.pipe_file(f"{url}/adapter_model.safetensors", tuned)

    # A launcher restarts the same command, --resume never and all.
    afresh = {**flags, "seed": 7, "resume": "never", "env": {"QLORA_DIST_LAUNCH_ID": "one"}}
    stop_after(s3, tmp_path / "second", 2, **afresh)
    assert not [key for key in s3.keys(url) if key.startswith(("merged/", "best/", "adapter_config"))]
    third = run(s3, tmp_path / "third", **afresh).succeeded()
    assert "Fetching checkpoint-2" in third.console and third.column("loss") != first.column("loss")
    assert earlier.items() <= contents(s3, url).items()
    assert tuned in [it for key, it in contents(s3, url).items() if key.startswith("replaced-")]
    assert (
        s3.fs.cat_file(f"{url}/adapter_model.safetensors")
        == (third.folder / "adapter_model.safetensors").read_bytes()
    )


@pytest.mark.exhaustive
def test_a_stale_disk_catches_up_with_a_run_that_was_extended_elsewhere(s3, flags, tmp_path):
    flags = {**flags, "remote_dir": s3.new_url()}
    run(s3, tmp_path / "first", **flags | {"max_steps": 2}).succeeded()
    longer = run(s3, tmp_path / "second", extend=True, **flags).succeeded()
    again = run(s3, tmp_path / "first", **flags)
    assert "has ended already" in again.console
    assert_same_run(again, longer)
    assert (tmp_path / "first/earlier-run-1/adapter_model.safetensors").exists()


@pytest.mark.exhaustive
def test_a_sweep_goes_on_from_a_fresh_machine(s3, flags, tmp_path):
    url = s3.new_url()
    flags = {
        **flags,
        "command": "sweep",
        "grid": {"lora_r": [2, 4]},
        "lora_r": None,
        "max_steps": 2,
        "remote_dir": url,
    }
    assert run(s3, tmp_path / "first", before=faults.stop_in_update(2), **flags).codes == [75]
    shutil.rmtree(tmp_path / "first")
    assert "Resuming from" in run(s3, tmp_path / "second", **flags).succeeded().console
    table = json.loads(s3.fs.cat_file(f"{url}/sweep.json"))
    assert [it["result"]["status"] for it in table["trials"]] == ["finished"] * 2
    assert f"{table['best']}/adapter_model.safetensors" in s3.keys(url)
