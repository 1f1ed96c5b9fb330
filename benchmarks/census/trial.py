"""One architecture's way through the product, judged by plain transformers and peft."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import torch
from peft import PeftModel
from safetensors.torch import load_file

import qlora_dist
from benchmarks.census.checkpoints import load_checkpoint, small_configs, write_checkpoint
from benchmarks.census.commands import false_alarm, last_error, run_command, summarize
from benchmarks.census.findings import Finding, Verdict
from benchmarks.census.uses import TOLERANCE, compare_greedy, try_uses
from qlora_dist.cli import run
from qlora_dist.errors import ExitCode
from tests import reference, tiny
from tests.ranks import as_argv

# Training must move the loss by much more, or an adapter that loads as nothing would pass.
_LEAST_EFFECT = 10 * TOLERANCE


def try_architecture(model_type: str) -> Finding:
    """Train two updates on a 4-bit base, reload the adapter and the merged model, then try the other uses."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        folder = Path(name)
        flags = _write_data(folder)
        try:
            before = _write_base(model_type, folder / "base", flags)
        except Exception as error:
            return Finding(model_type, "not run", summarize(error))
        settings = {"dtype": "float32", "global_batch_size": 3, "max_steps": 2, "warmup_steps": 0}
        settings |= {
            "learning_rate": 1e-2,
            "lora_r": 4,
            "report_prompts": 1,
            "merge": True,
            "max_length": 128,
            "overlong": "truncate",
        }
        failure, log = run_command("sft", **flags, **settings)
        if failure:
            return Finding(model_type, failure.verdict, failure.detail)
        result = json.loads((folder / "run" / "result.json").read_text())
        try:
            plain = PeftModel.from_pretrained(load_checkpoint(model_type, folder / "base"), folder / "run")
            fault = _judge(model_type, folder, plain, flags, before, result["eval_loss"])
        except Exception as error:
            fault = f"what the run wrote doesn't load: {summarize(error)}"
        if fault := fault or false_alarm(log):
            return Finding(model_type, "wrong", fault)
        off = re.findall(r"Switched off (.*?), on all ranks", log)
        reasons = re.findall(r"(?:Switched off .*?ranks|fit this model|generate with this model): (.*)", log)
        verdict: Verdict = "fast" if result["fast_path"] else "plain"
        return Finding(model_type, verdict, " | ".join(reasons), tuple(off), try_uses(folder, plain))


def try_check(model_type: str) -> Finding:
    """Start a run in each compute type, and report what the check on the real model says of this sound one."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = _write_data(folder)
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                _write_base(model_type, folder / "base", flags)
        except Exception as error:
            return Finding(model_type, "not run", summarize(error))
        passed = []
        for dtype in ("float32", "bfloat16", "float16"):
            with contextlib.redirect_stderr(io.StringIO()) as console:
                settings = {
                    "dtype": dtype,
                    "output_dir": folder / dtype,
                    "report_prompts": 1,
                    "max_length": 128,
                }
                # The run ends once its check has passed.
                with mock.patch(
                    "qlora_dist.training.factory.CheckpointWriter", side_effect=KeyboardInterrupt
                ):
                    code = run(["sft", *as_argv(**flags | settings)])
            log = console.getvalue()
            if alarm := false_alarm(log):
                return Finding(model_type, "wrong", f"in {dtype}: {alarm}")
            if not (found := re.search("passes its check, in .*? s: (.*)", log)):
                is_refusal = code == ExitCode.BAD_INPUT
                return Finding(model_type, "refused" if is_refusal else "crash", last_error(log, is_refusal))
            passed += [*re.findall("can't be compared.*", log), found[1]]
        return Finding(model_type, "passes", " | ".join(dict.fromkeys(passed)))


def try_decoding(model_type: str) -> Finding:
    """Train a little, then compare greedy completions of 200 prompts, token by token, with plain peft's choice."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()) as console:
        folder = Path(name)
        try:
            _write_base(model_type, folder / "base", _write_data(folder))
        except Exception as error:
            return Finding(model_type, "not run", summarize(error))
        try:
            engine = qlora_dist.Engine(folder / "base", dtype="float32", lora_r=4, max_length=128)
        except qlora_dist.InputError as refusal:
            return Finding(model_type, "refused", refusal.cause)
        engine.forward_backward(engine.encode(tiny.sums(3)))
        engine.optim_step(1e-2)
        engine.save(folder / "run")
        plain = PeftModel.from_pretrained(load_checkpoint(model_type, folder / "base"), folder / "run")
        outcome = compare_greedy(engine, plain, prompts=200, new_tokens=20)
        if alarm := false_alarm(console.getvalue()):
            return Finding(model_type, "wrong", alarm)
        return Finding(model_type, outcome.verdict, outcome.detail)


def _write_data(folder: Path) -> dict[str, str]:
    """Returns the flags of a run in `folder`."""
    return {
        "base_model": str(folder / "base"),
        "dataset": tiny.write_jsonl(folder / "train.jsonl", tiny.sums(6)),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", tiny.sums(3, seed=1)),
        "output_dir": str(folder / "run"),
        "cache_dir": str(folder / "cache"),
    }


def _write_base(model_type: str, folder: Path, flags: dict[str, str]) -> float:
    """The smallest that plain transformers runs. Returns its held-out loss."""
    errors = []
    for config in small_configs(model_type):
        try:
            write_checkpoint(folder, model_type, config)
            return reference.held_out_loss(load_checkpoint(model_type, folder), flags)
        except Exception as error:
            errors.append(error)
    raise errors[2]  # Of the one with real heads and narrow towers, which is the likeliest to work.


def _judge(
    model_type: str, folder: Path, plain: PeftModel, flags: dict[str, str], before: float, trained: float
) -> str | None:
    models = {"plain peft": plain, "the merged model": load_checkpoint(model_type, folder / "run" / "merged")}
    for name, model in models.items():
        if not abs((loss := reference.held_out_loss(model, flags)) - trained) <= TOLERANCE:
            return f"{name} has the loss {loss:.5f}, and the run {trained:.5f}"
    base, merged = (
        {key for path in it.glob("*.safetensors") for key in load_file(path)}
        for it in (folder / "base", folder / "run" / "merged")
    )
    if base != merged:
        return f"only one of the base and the merged model has {min(base ^ merged)}"
    return None if abs(before - trained) > _LEAST_EFFECT else f"training left the loss at {trained:.5f}"
