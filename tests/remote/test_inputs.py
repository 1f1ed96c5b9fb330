"""URLs as --dataset, --adapter, --init_adapter and --resume, and those that are refused."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from qlora_dist import finetune
from qlora_dist.cli import run as run_in_process
from qlora_dist.config.data import DatasetSpec
from qlora_dist.data.read.sources import find_eval_splits, resolve_source
from qlora_dist.errors import InputError
from qlora_dist.remote.inputs import locate_adapter
from tests import tiny
from tests.export.adapters import peft_adapter
from tests.ranks import command
from tests.remote.runs import assert_same_losses, run
from tests.runtime import faults
from tests.runtime.outcomes import assert_same_run, assert_stopped

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))


def own_cache(folder):
    return faults.assign("huggingface_hub.constants", "HF_HOME", str(folder))


def test_a_file_a_glob_and_a_folder_are_read_as_their_local_copies(s3):
    url = s3.new_url()
    files = {"train-0.jsonl": b"0", "train-1.jsonl": b"1", "test.jsonl": b"2", "images/a b.png": b"3"}
    for name, content in (files | {"run/qlora_dist.json": b"{}", "run/metrics.jsonl": b"4"}).items():
        s3.fs.pipe_file(f"{url}/{name}", content)

    def read(path, **keys):
        return [file.read_bytes() for file in resolve_source(DatasetSpec(path=path, **keys)).files]

    assert read(f"{url}/test.jsonl") == [b"2"]
    assert read(f"{url}/train-?.jsonl") == read(url) == read(f"{url}/") == [b"0", b"1"]
    source = resolve_source(DatasetSpec(path=url))
    assert source.name.startswith(url) and find_eval_splits([source])[0].files[0].read_bytes() == b"2"
    assert sorted(it.name for it in source.files[0].parent.iterdir()) == ["images", *sorted(files)[1:]]
    [chosen] = resolve_source(DatasetSpec(path=url, data_files="*-1.jsonl")).files
    assert sorted(it.name for it in chosen.parent.iterdir()) == ["images", "train-1.jsonl"]

    s3.fs.pipe_file(f"{url}/train-0.jsonl", b"5")
    s3.fs.rm_file(f"{url}/train-1.jsonl")
    assert read(url) == [b"5"]
    for absent in (f"{url}/train.jsonl", f"{url}/*.csv", "s3://no-such-bucket/train.jsonl"):
        with pytest.raises(InputError, match=r"No file or folder matches|bucket"):
            read(absent)


def test_a_file_url_is_read_as_pathlib_writes_it(tmp_path):
    (path := tmp_path / "my data.jsonl").touch()
    assert resolve_source(DatasetSpec(path=path.as_uri())).files == (path,)


@pytest.mark.exhaustive
def test_a_chain_of_runs_needs_no_local_file(s3, flags, unbroken, tmp_path):
    data, url, cache = s3.new_url(), s3.new_url(), own_cache(tmp_path / "home")
    for name in ("dataset", "eval_dataset"):
        s3.fs.put_file(flags[name], f"{data}/{name}.jsonl")
    remote = {**flags, "dataset": f"{data}/dataset.jsonl", "eval_dataset": f"{data}/eval_dataset.jsonl"}
    stopped = run(
        s3, tmp_path / "a", before=faults.together(cache, faults.stop_in_update(5)), remote_dir=url, **remote
    )
    assert_stopped(stopped, "SIGTERM", 4)
    with pytest.raises(InputError, match=f"(?s)has not finished.*Give {url}/checkpoint-4"):
        locate_adapter(url)
    assert_same_run(run(s3, tmp_path / "b", before=cache, resume=f"{url}/checkpoint-4", **remote), unbroken)
    assert_same_losses(run(s3, tmp_path / "c", 2, before=cache, remote_dir=url, **remote), unbroken)
    for part in ("", "/best", "/checkpoint-6"):
        for name in ("adapter_model.safetensors", "tokenizer.json", "chat_template.jinja"):
            assert (locate_adapter(url + part) / name).read_bytes() == Path(
                f"{tmp_path}/c{part}", name
            ).read_bytes()
    measured = command(
        "evaluate", before=cache, adapter=url, dataset=remote["eval_dataset"], dtype="float32", json=True
    )
    assert json.loads(measured.succeeded().stdout)["eval_loss"] == pytest.approx(
        unbroken.result["eval_loss"], abs=1e-5
    )

    # The first adapter is this run's reference, which `evaluate` must find again.
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(8))
    dpo = {**flags, "dataset": pairs, "eval_dataset": pairs, "lora_r": None, "max_steps": 2, "command": "dpo"}
    second = run(s3, tmp_path / "d", before=cache, init_adapter=url, remote_dir=f"{url}-dpo", **dpo)
    assert_same_run(second, run(s3, tmp_path / "e", init_adapter=tmp_path / "c", **dpo))
    measured = command(
        "evaluate", before=cache, adapter=f"{url}-dpo", dataset=pairs, dtype="float32", json=True
    )
    assert json.loads(measured.succeeded().stdout)["eval_loss"] == pytest.approx(
        second.result["eval_loss"], abs=1e-5
    )


def test_a_folder_that_peft_saved_is_merged_from_its_url(s3, llama, tmp_path):
    url = s3.new_url()
    peft_adapter(tmp_path / "adapter", llama)
    s3.fs.put(f"{tmp_path}/adapter/", f"{url}/", recursive=True)
    s3.fs.pipe_file(f"{url}/optimizer.pt", b"a pickle")
    assert not (locate_adapter(url) / "optimizer.pt").exists()
    for name, adapter in (("remote", url), ("local", tmp_path / "adapter")):
        command(
            "merge", before=own_cache(tmp_path / "home"), adapter=adapter, output_dir=tmp_path / name
        ).succeeded()
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("remote", "local")}) == 1
    with pytest.raises(InputError, match="holds no adapter"):
        locate_adapter(f"{url}-typo")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--output_dir s3://bucket/run", "Give the URL as --remote_dir"),
        ("--remote_dir s3://bucket/data --eval_dataset s3://bucket/data/", "is also --eval_dataset"),
        ("--remote_dir bucket/run", "is no URL"),
        ("--remote_dir s3:/bucket/run", "s3://bucket/folder"),
        ("--remote_dir simplecache::s3://bucket/run", "s3://bucket/folder"),
        ("--remote_dir file://relative", "three slashes"),
        ("--remote_dir file:///tmp/run/copy --output_dir /tmp/run", "apart from --output_dir"),
        ("--remote_dir s3://me:hunter2/+@bucket/run", "holds a password"),
        ("--init_adapter az://box/run?sig=hunter2", "holds a password"),
        ("--eval_dataset https://hunter2@example.invalid/rows.csv", "holds a password"),
    ],
)
def test_a_url_that_would_lose_the_run_or_leak_is_refused(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_in_process(["sft", "--base_model", "m", "--dataset", "d", *words.split()]) == 2
    said = capsys.readouterr().err
    assert cause in said and "hunter2" not in said and not any(tmp_path.iterdir())


def test_an_unknown_kind_of_store_is_refused(base, tmp_path):
    with pytest.raises(InputError, match="no known kind of store"):
        finetune(**base, output_dir=tmp_path, remote_dir="made-up://bucket/run")
