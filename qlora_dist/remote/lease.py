"""The lease on a URL: a heartbeat by which a second job is refused, and a replaced one learns that it is.

No data depends on it, since jobs write under their own names. So it needs no atomic write, and a wrong clock
costs only a wait or an early takeover.
"""

import contextlib
import dataclasses
import json
import logging
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from typing import Literal

from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.remote.snapshots import SNAPSHOTS_FOLDER, list_jobs
from qlora_dist.remote.store import Store, StoreError
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import json_bytes

logger = logging.getLogger(__name__)

LEASES_FOLDER = "leases"
LEASE_SECONDS = 30.0
_BEATS_IN_A_LEASE = 3
_RELEASE_SECONDS = 1.5

LeaseState = Literal["training", "closing", "ended"]


class Superseded(ExplainedError):
    """A newer job holds the URL."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"A newer job has taken over {url}, so this one stops. Its checkpoints on this disk are whole.",
            "Let that job go on. To run both, give each a --remote_dir of its own.",
        )


@dataclass(frozen=True)
class Heartbeat:
    """The content of a job's lease."""

    state: LeaseState
    time: float
    host: str
    launch_id: str


class Lease:
    """This job's hold on a URL. A thread renews it, with a connection of its own, so that no upload delays it."""

    def __init__(self, url: str, dead_job: str | None) -> None:
        """Waits for the last job's lease to lapse, and takes the URL. `dead_job` is known to have ended."""
        self._store = store = Store(url)
        earlier = list_jobs(store, LEASES_FOLDER)
        if earlier and earlier[-1] != dead_job:
            _wait_until_lapsed(store, earlier[-1])
        last = max([*earlier, *list_jobs(store, SNAPSHOTS_FOLDER)], default="0")
        self.job = f"{int(last.partition('-')[0]) + 1:06d}-{secrets.token_hex(4)}"
        self.is_superseded = False
        self._state: LeaseState = "training"
        self._state_changed = threading.Event()
        store.delete(_key_of(self.job))  # To find now, and not at the first pruning, that deleting is denied.
        self._beat()
        if store.read(_key_of(self.job)) is None:
            raise StoreError(f"{url} doesn't give back what is written to it.", is_permanent=True)
        if self._has_successor(store):  # Two jobs started at once.
            store.delete(_key_of(self.job))
            raise _another_job_error(url, None)
        self._earlier = earlier
        self._thread = threading.Thread(target=self._keep_beating, name="lease", daemon=True)
        self._thread.start()

    def confirm(self, store: Store) -> None:
        """Raises unless this is still the newest job. It asks through the caller's own connection."""
        if self.is_superseded or self._has_successor(store):
            self.is_superseded = True
            raise Superseded(store.url)

    def delete_earlier(self, store: Store) -> None:
        while self._earlier:
            store.delete(_key_of(self._earlier[-1]))
            self._earlier.pop()

    def announce_closing(self) -> None:
        """Asks the next job to wait for this one's last uploads."""
        if self._state == "training":
            self._state = "closing"
            self._state_changed.set()

    def release(self) -> None:
        """Spares the next job its wait, if the store answers in time."""
        self._state = "ended"
        self._state_changed.set()
        self._thread.join(_RELEASE_SECONDS)

    def _keep_beating(self) -> None:
        has_ended = False
        while not (has_ended or self.is_superseded):
            self._state_changed.wait(LEASE_SECONDS / _BEATS_IN_A_LEASE)
            self._state_changed.clear()
            has_ended = self._state == "ended"
            with contextlib.suppress(StoreError, Superseded):  # The uploads report an outage.
                self.confirm(self._store)
                self._beat()

    def _beat(self) -> None:
        beat = Heartbeat(self._state, time.time(), socket.gethostname(), launch.launch_id())
        self._store.write(_key_of(self.job), json_bytes(dataclasses.asdict(beat)))

    def _has_successor(self, store: Store) -> bool:
        return any(job > self.job for job in list_jobs(store, LEASES_FOLDER))


def _key_of(job: str) -> str:
    return f"{LEASES_FOLDER}/{job}.json"


def _read_heartbeat(store: Store, job: str) -> Heartbeat | None:
    with contextlib.suppress(ValueError, TypeError):
        return Heartbeat(**json.loads(store.read(_key_of(job)) or b""))
    return None


def _wait_until_lapsed(store: Store, job: str) -> None:
    """Returns once `job` has ended or fallen silent, and raises if it goes on training."""
    beat = _read_heartbeat(store, job)
    is_own_restart = beat and launch.may_be_restart() and beat.launch_id == launch.launch_id()
    if not beat or beat.state == "ended" or (is_own_restart and beat.state == "training"):
        return
    if (left := min(LEASE_SECONDS, beat.time + LEASE_SECONDS - time.time())) > 0:
        logger.info(f"A job on {beat.host} held {store.url} a moment ago. Waiting to see that it has ended.")
    end = time.monotonic() + left
    while time.monotonic() < end:
        time.sleep(LEASE_SECONDS / 60)
        now = _read_heartbeat(store, job) or beat
        if now.state == "ended":
            return
        if now != beat and now.state == "training":
            raise _another_job_error(store.url, now.host)
        if now != beat:
            beat, end = now, time.monotonic() + LEASE_SECONDS


def _another_job_error(url: str, host: str | None) -> InputError:
    return InputError(
        f"Another job{f', on {host},' if host else ''} is writing to {url}.",
        "Give another --remote_dir, or stop that job first.",
    )
