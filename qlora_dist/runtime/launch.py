"""What the launcher tells this process, and what the process tells it back. Imports no torch."""

import contextlib
import os
from pathlib import Path

from qlora_dist.errors import InputError


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def ranks_on_node() -> int | None:
    """Only torchrun says so: DeepSpeed's launcher and a plain srun don't."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def refuse_unconnected_processes() -> None:
    """Some launches start several processes that know nothing of each other, and each would train alone."""
    if "RANK" in os.environ:
        return
    # Only accelerate's one-process launcher sets the first, and it sets the second only when asked for more.
    if "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ:
        raise InputError(
            "accelerate was asked for several processes or machines, but starts them unconnected:"
            " it does so with --cpu, and when no distributed type is set.",
            "Drop --cpu and use a file from accelerate_configs/, which work on CPUs too, or use torchrun.",
        )
    for variable in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if int(os.environ.get(variable, 1)) > 1:
            raise InputError(
                f"This is one of {os.environ[variable]} tasks ({variable}), but no launcher connects them.",
                "Start one task for each node and let it run torchrun, as the scripts in launch/ do.",
            )


def status_folder() -> Path | None:
    """Set by the scripts in launch/: torchrun and accelerate turn every exit code into 1."""
    folder = os.environ.get("QLORA_DIST_STATUS_DIR")
    return Path(folder) if folder else None


def record_exit(code: int, reason: str | None = None) -> None:
    if (folder := status_folder()) and folder.is_dir():
        # The failure being recorded may be a full disk. The scripts take a missing code for a crash.
        with contextlib.suppress(OSError):
            (folder / f"rank-{rank()}").write_text(f"{int(code)} {reason or '-'}\n")


def launch_id() -> str:
    """The same for a command and its automatic restarts, else empty."""
    return os.environ.get("QLORA_DIST_LAUNCH_ID") or os.environ.get("SLURM_JOB_ID", "")


def may_be_restart() -> bool:
    return "QLORA_DIST_LAUNCH_ID" in os.environ or int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
