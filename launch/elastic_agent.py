"""torchrun for elastic.sh, on a rendezvous that only the job's end closes. `serve PORT` hosts that rendezvous.

A plain agent closes it for all nodes when it fails, as it does if a peer dies while they meet. It also counts
each lost node as a crash.
"""

import os
import signal
import sys
import uuid
from pathlib import Path

from torch.distributed import DistNetworkError, DistStoreError, TCPStore, run
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from qlora_dist.distributed.rendezvous import address_toward
from qlora_dist.errors import ExitCode
from qlora_dist.runtime.elastic import SCRIPT_BACKEND, JobStore


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class JobEnded(Exception):
    """The rendezvous is closed. The argument is the job's "CODE REASON"."""


class LastingRendezvous(rendezvous.RendezvousHandler):
    """torch's c10d rendezvous, which also tells a crash from a change of nodes."""

    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        # The default is the host's name, which rented machines often can't resolve for each other.
        parameters.local_addr = address_toward(
            parse_rendezvous_endpoint(parameters.endpoint, DEFAULT_PORT)[0]
        )
        self._job = JobStore(parameters)
        self._inner = self._job.rendezvous
        self._name = uuid.uuid4().hex
        self._members: set[bytes] = set()
        self._crashes = 0

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        self._leave_if_closed()
        # The job goes on, so these say nothing of how it ends.
        for status in Path(os.environ["QLORA_DIST_STATUS_DIR"]).glob("rank-*"):
            status.unlink()
        info, members = self._meet()
        self._crashes = self._crashes + 1 if members == self._members else 0
        self._members = members
        allowed = int(os.environ["MAX_RESTARTS"])
        if self._crashes > allowed:
            say(f"The run crashed, and has no restart left (MAX_RESTARTS={allowed}).")
            self._job.end(f"{ExitCode.CRASHED:d} -")
            self._leave_if_closed()
        if self._crashes:
            say(f"The run crashed. Restart {self._crashes} of {allowed} goes on from the last checkpoint.")
        else:
            say(f"The job has {info.world_size} node(s), and this is node {info.rank}.")
        return info

    def _meet(self) -> tuple[rendezvous.RendezvousInfo, set[bytes]]:
        """Join rounds until all members of one answer. A dead node counts as a member until its heartbeat lapses."""
        while True:
            try:
                info = self._inner.next_rendezvous()
                info.store.set(f"member/{info.rank}", self._name)
                return info, set(info.store.multi_get([f"member/{it}" for it in range(info.world_size)]))
            except DistStoreError:
                say("A node left while the nodes met, so they meet again.")
            except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
                self._leave_if_closed()

    def _leave_if_closed(self) -> None:
        if (status := self._job.status()) or self._inner.is_closed():
            if not self._members:
                say("This job has ended. To start another, give a new JOB_ID or start the rendezvous anew.")
            raise JobEnded(status or f"{ExitCode.CRASHED:d} -")

    def num_nodes_waiting(self) -> int:
        # After the end rank 0 may still merge, and a node that came too late mustn't cut that short.
        return 0 if self._inner.is_closed() else self._inner.num_nodes_waiting()

    def shutdown(self) -> bool:
        return True

    def get_backend(self) -> str:
        return SCRIPT_BACKEND

    def get_run_id(self) -> str:
        return self._inner.get_run_id()

    def is_closed(self) -> bool:
        return self._inner.is_closed()

    def set_closed(self) -> None:
        self._inner.set_closed()


def serve(port: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        store = TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    except DistNetworkError:
        say(f"Error: Can't listen on port {port}.\nFix: Name another: launch/elastic.sh rendezvous PORT")
        sys.exit(ExitCode.BAD_INPUT)
    say(f"The rendezvous listens on port {store.port}.")
    signal.pause()


def run_agent(arguments: list[str]) -> None:
    # Otherwise the agents look up rank 0's address only once.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    rendezvous.rendezvous_handler_registry.register(SCRIPT_BACKEND, LastingRendezvous)
    options = run.parse_args(arguments)
    try:
        run.run(options)
    except JobEnded as ended:
        Path(os.environ["QLORA_DIST_STATUS_DIR"], "rank-job").write_text(f"{ended}\n")
    except (rendezvous.RendezvousConnectionError, DistNetworkError):
        sys.exit(
            f"Error: Can't reach the rendezvous at {options.rdzv_endpoint}.\n"
            "Fix: Run `launch/elastic.sh rendezvous` there, and open its port to this node."
        )
    except rendezvous.RendezvousTimeoutError:
        sys.exit(
            f"Error: Too few nodes came for NNODES={options.nnodes}.\n"
            "Fix: Start more, or wait longer with RDZV_CONF=join_timeout=SECONDS."
        )


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(int(sys.argv[2]))
    else:
        run_agent(sys.argv[1:])
