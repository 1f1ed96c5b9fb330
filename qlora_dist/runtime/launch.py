"""What passes between the launcher and this process: its rank, its exit status and requests to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime.elastic import find_elastic_job

# Of several reasons the last one here wins, so that a user's stop is never taken for preemption.
STOP_REASONS = (None, "SIGTERM", "SIGUSR1", "time_limit", "SIGINT", "stop_file")
STOP_FILE = "STOP"
# These stop a whole elastic job. The signals of preemption mean that one node leaves.
_FINAL_STOP_REASONS = ("time_limit", "SIGINT", "stop_file")
_RESTARTED_CODES = (ExitCode.CRASHED, ExitCode.STOPPED, ExitCode.CLOSED_PIPE)


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def ranks_on_node() -> int | None:
    """Return this node's number of ranks, if the launcher says. torchrun does; DeepSpeed's and a plain srun don't."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_elastic() -> bool:
    return find_elastic_job() is not None


def first_world_size() -> int | None:
    """Return the number of ranks that an elastic job began with. None for any other launch."""
    return job.first_start.world_size if (job := find_elastic_job()) else None


def refuse_unconnected_processes() -> None:
    """Refuse a launch of several processes that know nothing of each other, since each would train alone."""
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


@contextlib.contextmanager
def temporary_env(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables, and put back what they were."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def status_folder() -> Path | None:
    """Return where the scripts in launch/ read exit codes, which torchrun and accelerate all turn into 1."""
    folder = os.environ.get("QLORA_DIST_STATUS_DIR")
    return Path(folder) if folder else None


def record_exit(code: int, reason: str | None = None) -> None:
    """Leave this rank's exit code for the scripts in launch/, and end an elastic job if a restart can't help."""
    status = f"{int(code)} {reason or '-'}"
    if (folder := status_folder()) and folder.is_dir():
        # The failure being recorded may be a full disk. The scripts take a missing code for a crash.
        with contextlib.suppress(OSError):
            (folder / f"rank-{rank()}").write_text(f"{status}\n")
    if (code not in _RESTARTED_CODES or reason in _FINAL_STOP_REASONS) and (job := find_elastic_job()):
        job.end(status)


def launch_id() -> str:
    """Return an id that a command shares with its automatic restarts, or an empty string."""
    if job := find_elastic_job():
        return job.first_start.launch_id
    return os.environ.get("QLORA_DIST_LAUNCH_ID") or os.environ.get("SLURM_JOB_ID", "")


def may_be_restart() -> bool:
    is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    return is_requeued or "QLORA_DIST_LAUNCH_ID" in os.environ or is_elastic()


class StopRequested(Exception):
    """A request to stop the run, raised on all ranks at the same point."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM act as Ctrl-C does, so that a command with nothing to save removes its files and children."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def noting_signals(*numbers: int) -> Iterator[list[int]]:
    """Lists these signals as they come, so that none breaks into a step of the work."""
    received: list[int] = []
    before = {it: signal.signal(it, lambda number, _: received.append(number)) for it in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class StopListener:
    """Listens for requests to stop: signals, the STOP file and the time limit."""

    def __init__(self) -> None:
        self._started = time.time()
        self._signals: dict[str, float] = {}
        self._stop_files: set[Path] = set()
        self._deadline: float | None = None
        self._last_check: float | None = None
        self._longest_gap = 0.0

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator["StopListener"]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if in_main_thread else ()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        name = signal.Signals(number).name
        if name == "SIGINT" and name not in self._signals and rank() == 0:
            os.write(2, b"\nStopping at the next safe point. Press Ctrl-C again to quit without saving.\n")
        first = self._signals.setdefault(name, time.monotonic())
        # Launchers forward one Ctrl-C twice in quick succession.
        if name == "SIGINT" and time.monotonic() - first > 1:
            raise KeyboardInterrupt

    def watch(self, output_dir: Path, time_limit: float | None) -> None:
        """Obey this folder's STOP file and the time limit. Folders add up, so a sweep's trial obeys the sweep's too."""
        self._stop_files.add(output_dir / STOP_FILE)
        if time_limit is not None:
            if job := find_elastic_job():
                self._started = min(self._started, job.first_start.time)
            self._deadline = self._started + time_limit
        elif slurm_end := os.environ.get("SLURM_JOB_END_TIME"):
            self._deadline = float(slurm_end)

    def forget(self, output_dir: Path) -> None:
        self._stop_files.discard(output_dir / STOP_FILE)

    def local_reason(self, after_saving: float = 0.0) -> str | None:
        """Return why this rank should stop, if it should. A stop takes `after_saving` more seconds, to upload."""
        reasons: list[str | None] = [None, *self._signals]
        if any(path.exists() for path in self._stop_files):
            reasons.append("stop_file")
        folder = status_folder()
        if self._is_out_of_time(after_saving) or (folder is not None and (folder / "time_limit").exists()):
            reasons.append("time_limit")
        return max(reasons, key=STOP_REASONS.index)

    def _is_out_of_time(self, after_saving: float) -> bool:
        now = time.time()
        self._longest_gap = max(self._longest_gap, now - (self._last_check or now))
        self._last_check = now
        if self._deadline is None:
            return False
        # Leave time to reach the next check and to save; the gaps between checks include earlier saves.
        reserve = min(60.0, 0.1 * (self._deadline - self._started)) + 2 * self._longest_gap
        return now + reserve + after_saving >= self._deadline
