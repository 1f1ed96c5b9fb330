"""One architecture's way through the product, judged by plain transformers and peft."""

import contextlib
import io
import json
import logging
import re
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest import mock

import torch
from peft import PeftModel
from safetensors.torch import load_file

import qlora_dist
from benchmarks.census.checkpoints import own_class, small_configs, write_checkpoint
from qlora_dist.cli import run
from qlora_dist.errors import ExitCode
from tests import reference, tiny
from tests.ranks import as_argv

_TOLERANCE = 1e-4
# Training must move the loss by much more, or an adapter that loads as nothing would pass.
_LEAST_EFFECT = 10 * _TOLERANCE
# Two log-probabilities this close are equal but for float32's rounding.
_TIE = 2e-6

Verdict = Literal["fast", "plain", "refused", "not run", "crash", "wrong", "passes"]


@dataclass(frozen=True)
class Finding:
    model_type: str
    verdict: Verdict
    """`not run`: plain transformers can't build it this small, or can't run it on text on a CPU.

    `passes`: only the start-up check, or decoding, was tried.
    """
    detail: str = ""
    switched_off: tuple[str, ...] = ()


def try_architecture(model_type: str) -> Finding:
    """Train two updates on a 4-bit base, then reload the adapter and the merged model."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()) as console:
        folder = Path(name)
        flags = _write_data(folder)
        try:
            before = _write_base(model_type, folder / "base", flags)
        except Exception as error:
            return Finding(model_type, "not run", _summary(error))
        settings = {"dtype": "float32", "global_batch_size": 3, "max_steps": 2, "warmup_steps": 0}
        settings |= {
            "learning_rate": 1e-2,
            "lora_r": 4,
            "report_prompts": 1,
            "merge": True,
            "max_length": 128,
            "overlong": "truncate",
        }
        code = run(["sft", *as_argv(**flags, **settings)])
        log = console.getvalue()
        if code != ExitCode.FINISHED:
            is_refusal = code == ExitCode.BAD_INPUT and "Running " not in log
            return Finding(model_type, "refused" if is_refusal else "crash", _last_error(log, is_refusal))
        result = json.loads((folder / "run" / "result.json").read_text())
        try:
            fault = _judge(model_type, folder, flags, before, result["eval_loss"])
        except Exception as error:
            fault = f"what the run wrote doesn't load: {_summary(error)}"
        if fault := fault or _false_alarm(log):
            return Finding(model_type, "wrong", fault)
        off = re.findall(r"Switched off (.*?), on all ranks", log)
        reasons = re.findall(r"(?:Switched off .*?ranks|fit this model|generate with this model): (.*)", log)
        verdict: Verdict = "fast" if result["fast_path"] else "plain"
        return Finding(model_type, verdict, " | ".join(reasons), tuple(off))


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
            return Finding(model_type, "not run", _summary(error))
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
            if alarm := _false_alarm(log):
                return Finding(model_type, "wrong", f"in {dtype}: {alarm}")
            if not (found := re.search("passes its check, in .*? s: (.*)", log)):
                is_refusal = code == ExitCode.BAD_INPUT
                return Finding(model_type, "refused" if is_refusal else "crash", _last_error(log, is_refusal))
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
            return Finding(model_type, "not run", _summary(error))
        try:
            engine = qlora_dist.Engine(folder / "base", dtype="float32", lora_r=4, max_length=128)
        except qlora_dist.InputError as refusal:
            return Finding(model_type, "refused", refusal.cause)
        examples = engine.encode(tiny.sums(200))
        engine.forward_backward(examples[:3])
        engine.optim_step(1e-2)
        engine.save(folder / "run")
        prompts = [it["input_ids"][: it["weights"].index(1)] for it in examples]
        samples = [sample for [sample] in engine.sample(prompts, max_new_tokens=20, temperature=0)]
        if alarm := _false_alarm(console.getvalue()):
            return Finding(model_type, "wrong", alarm)
        model = PeftModel.from_pretrained(_load(model_type, folder / "base"), folder / "run").eval()
        ties = 0
        for prompt, sample in zip(prompts, samples, strict=True):
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([prompt + sample.token_ids]), use_cache=False).logits
            log_probs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            picked = log_probs[range(len(log_probs)), sample.token_ids]
            behind = (log_probs.amax(-1) - picked).max().item()
            error = (picked - torch.tensor(sample.log_probs)).abs().max().item()
            if not (behind <= _TIE and error <= _TOLERANCE):
                detail = (
                    f"a token is {behind:.1e} behind the likeliest, and a log-probability off by {error:.1e}"
                )
                return Finding(model_type, "wrong", detail)
            ties += behind > 0
        plan = engine._core.plan.decoding
        way = f"{plan.method}, {plan.replica or 'in place'}"
        return Finding(model_type, "passes", f"{way}: {200 - ties} of 200 equal, {ties} parted at a tie")


def _false_alarm(log: str) -> str | None:
    return next(iter(re.findall(".*fails its check.*", log)), None)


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
            return reference.held_out_loss(_load(model_type, folder), flags)
        except Exception as error:
            errors.append(error)
    raise errors[2]  # Of the one with real heads and narrow towers, which is the likeliest to work.


def _judge(model_type: str, folder: Path, flags: dict[str, str], before: float, trained: float) -> str | None:
    models = {
        "plain peft": PeftModel.from_pretrained(_load(model_type, folder / "base"), folder / "run"),
        "the merged model": _load(model_type, folder / "run" / "merged"),
    }
    for name, model in models.items():
        if not abs((loss := reference.held_out_loss(model, flags)) - trained) <= _TOLERANCE:
            return f"{name} has the loss {loss:.5f}, and the run {trained:.5f}"
    base, merged = (
        {key for path in it.glob("*.safetensors") for key in load_file(path)}
        for it in (folder / "base", folder / "run" / "merged")
    )
    if base != merged:
        return f"only one of the base and the merged model has {min(base ^ merged)}"
    return None if abs(before - trained) > _LEAST_EFFECT else f"training left the loss at {trained:.5f}"


def _load(model_type: str, folder: Path) -> torch.nn.Module:
    return own_class(model_type).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _summary(error: Exception) -> str:
    logging.getLogger(__name__).debug("It fails so:", exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({Path(frame.filename).name}:{frame.lineno})"


def _last_error(log: str, is_refusal: bool) -> str:
    return log.rpartition("\nFix: ")[0].splitlines()[-1] if is_refusal else log[-1500:]
