#!/usr/bin/env python3
"""The entry point of a SageMaker training job: it turns /opt/ml into a run of torchrun.sh, and back.

Arguments are ignored: SageMaker passes `train`, and its toolkit a copy of hyperparameters.json.
Under the toolkit's `torch_distributed`, torchrun has started a copy for each GPU, and each copy runs one rank.
"""

import collections
import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.errors import ExitCode, ExplainedError, InputError
from qlora_dist.runtime import launch

ML = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))
LAUNCH = Path(__file__).resolve().parent
IS_UNDER_LAUNCHER = "LOCAL_RANK" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
CHANNELS = {
    "train": "dataset",
    "training": "dataset",
    "validation": "eval_dataset",
    "eval": "eval_dataset",
    "test": "eval_dataset",
    "model": "base_model",
}


def read_config(name: str) -> dict[str, Any]:
    return json.loads((ML / "input/config" / f"{name}.json").read_text())


def hyperparameter_flags() -> dict[str, str]:
    given = read_config("hyperparameters")
    flags = {name: value for name, value in given.items() if not name.startswith(("sagemaker_", "_tuning_"))}
    if "sagemaker_program" in given:
        flags = {name: _undo_json(value) for name, value in flags.items()}
    if name := flags.get("config"):
        places = (Path(name), LAUNCH.parent / name, LAUNCH.parent / "recipes" / f"{name}.yaml")
        flags["config"] = next((str(path) for path in places if path.is_file()), name)
    return flags


def _undo_json(value: str) -> str:
    """The SDK's framework estimators encode each value as JSON, but a tuning job adds bare ones."""
    try:
        decoded = json.loads(value)
    except ValueError:
        return value
    return decoded if isinstance(decoded, str) else value


def channel_flags(hosts: int) -> dict[str, str]:
    flags: dict[str, str] = {}
    for name, channel in read_config("inputdataconfig").items():
        folder = ML / "input/data" / name
        if channel.get("TrainingInputMode") == "Pipe":
            raise InputError(f"The channel {name} is a pipe.", "Use the input mode File or FastFile.")
        if hosts > 1 and channel.get("S3DistributionType") == "ShardedByS3Key":
            raise InputError(
                f"The channel {name} gives each host other files.",
                "Use FullyReplicated: the ranks split each update themselves.",
            )
        if name not in CHANNELS:
            print(f"The channel {name} sets no flag. A hyperparameter can point to {folder}.", flush=True)
        elif flags.setdefault(CHANNELS[name], str(folder)) != str(folder):
            other = Path(flags[CHANNELS[name]]).name
            raise InputError(f"The channels {other} and {name} both set {CHANNELS[name]}.", "Rename one.")
    return flags


def find_objective(flags: dict[str, str]) -> str:
    """The hyperparameter, or else the config file's, picks the command. That command reports a bad file or name."""
    named = flags.get("objective")
    with contextlib.suppress(KeyError, OSError, ValueError, TypeError, yaml.YAMLError):
        named = named or yaml.safe_load(Path(flags["config"]).read_bytes())["objective"]
    return named if named in ("dpo", "kto", "grpo", "reward", "distill") else "sft"


def train(flags: dict[str, str], hosts: list[str], resources: dict[str, Any]) -> tuple[int, str]:
    """Return the run's exit code and its last error."""
    defaults = {"TENSORBOARD_LOGGING_DIR": str(ML / "output/tensorboard")}
    if job := os.environ.get("TRAINING_JOB_ARN"):
        defaults["QLORA_DIST_LAUNCH_ID"] = job  # A spot job that comes back is the same launch.
    if len(hosts) > 1:
        interface = resources.get("network_interface_name", "eth0")
        defaults |= {"MASTER_PORT": "29500", "NCCL_SOCKET_IFNAME": interface, "GLOO_SOCKET_IFNAME": interface}
    place = {"NODES": ",".join(hosts), "NODE_RANK": str(hosts.index(resources["current_host"]))}
    objective = find_objective(flags)
    script = ["bash", str(LAUNCH / "torchrun.sh"), "auto", objective]
    command = [sys.executable, "-m", f"qlora_dist.{objective}"] if IS_UNDER_LAUNCHER else script
    process = subprocess.Popen(
        [*command, *(f"--{name}={flags[name]}" for name in flags)],
        env={**defaults, **os.environ, **(place if len(hosts) > 1 else {}), "PYTHON": sys.executable},
        stderr=subprocess.PIPE,
        errors="replace",
    )
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    tail: collections.deque[str] = collections.deque(maxlen=500)
    for line in process.stderr or ():
        print(line, end="", file=sys.stderr, flush=True)
        tail.append(line)
    # SageMaker shows only the first 1,024 characters, so start at the cause.
    starts = [index for index, line in enumerate(tail) if line.startswith("Error: ")]
    return process.wait(), "".join(list(tail)[starts[-1] if starts else -5 :])


def write_evaluation(result: dict[str, Any]) -> None:
    values = {name: result[name] for name in ("train_loss", "eval_loss") if result[name] is not None}
    values |= result.get("eval_metrics", {})
    if result.get("objective", "sft") == "sft" and values.get("eval_loss", math.inf) < math.log(
        sys.float_info.max
    ):
        values["perplexity"] = math.exp(values["eval_loss"])
    metrics = {name: {"value": value} for name, value in values.items() if math.isfinite(value)}
    report = {"status": result["status"], "steps": result["steps"], "metrics": metrics}
    (ML / "output/data").mkdir(parents=True, exist_ok=True)
    (ML / "output/data/evaluation.json").write_text(json.dumps(report, indent=2) + "\n")
    print(" ".join(f"{name}={value};" for name, value in values.items()), flush=True)


def publish(output_dir: Path) -> None:
    from qlora_dist.checkpoint.folder import model_files

    others = [output_dir / name for name in ("merged", "result.json", "qlora_dist.json", "run_config.yaml")]
    for path in filter(Path.exists, [*model_files(output_dir), *others]):
        target = ML / "model" / path.relative_to(output_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, dirs_exist_ok=True)
        else:
            shutil.copyfile(path, target)


def run() -> tuple[int, str]:
    resources = read_config("resourceconfig")
    hosts, host = sorted(resources["hosts"]), resources["current_host"]
    # All hosts' checkpoint folders are synchronised with one S3 prefix, so each keeps to its own name.
    flags = {"output_dir": str(ML / "checkpoints" / host), **channel_flags(len(hosts))}
    flags |= hyperparameter_flags()
    output_dir = Path(flags["output_dir"]).resolve()
    if output_dir.is_relative_to((ML / "model").resolve()):
        raise InputError(
            f"output_dir is in {ML / 'model'}, which would publish a model that fails its gate.",
            "Remove that hyperparameter: a finished model is copied there.",
        )
    code, error = train(flags, hosts, resources)
    if code == ExitCode.STOPPED:
        return code, "The run stopped before its end. A job with the same checkpoint location continues it."
    if code not in (ExitCode.FINISHED, ExitCode.FAILED_GATE, ExitCode.DIVERGED, ExitCode.NO_SIGNAL):
        return code, error
    is_first = launch.rank() == 0 if IS_UNDER_LAUNCHER else host == hosts[0]
    if not is_first:
        # The first host reports the outcome. A failure here would end the job before its report is written.
        return ExitCode.FINISHED, ""
    result = json.loads((output_dir / "result.json").read_text())
    write_evaluation(result)
    if code == ExitCode.FINISHED:
        publish(output_dir)
        return code, ""
    if code == ExitCode.NO_SIGNAL:
        return code, result["no_signal"]
    if code == ExitCode.DIVERGED:
        return code, "The run diverged, so no model is published.\nFix: Lower learning_rate."
    return code, f"The eval loss is {result['eval_loss']}, which fails max_eval_loss. No model is published."


def main() -> int:
    try:
        code, failure = run()
    except (ExplainedError, OSError) as error:
        code, failure = getattr(error, "exit_code", ExitCode.CRASHED), f"Error: {error}"
        print(failure, file=sys.stderr)
    if code != ExitCode.FINISHED:
        (ML / "output").mkdir(exist_ok=True)
        path = ML / "output/failure"
        # Of a host's ranks, only one has the cause.
        if failure.startswith("Error: ") or not (IS_UNDER_LAUNCHER and path.exists()):
            path.write_text(failure)
    return code


if __name__ == "__main__":
    sys.exit(main())
