"""An elastic job: the ranks that `torchrun --nnodes MIN:MAX` starts anew whenever a node leaves or joins.

No node need last as long as the job, so what all its starts share is kept in the rendezvous' store.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import time
import uuid
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING

import psutil

from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters

logger = logging.getLogger(__name__)

SCRIPT_BACKEND = "lasting-c10d"
"""The name under which launch/elastic_agent.py registers its rendezvous."""
_LAUNCHERS = ("torchrun", "torch.distributed.run", "elastic_agent")
_NODE_RANGE = re.compile(r"(--nn\w*=)?\d+:\d+")


@dataclass(frozen=True)
class FirstStart:
    """What a job's later starts take from its first."""

    launch_id: str
    time: float
    world_size: int


class JobStore:
    """One job's keys in a c10d rendezvous that another process hosts."""

    def __init__(self, parameters: "RendezvousParameters") -> None:
        from torch.distributed import PrefixStore
        from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
        from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

        parameters.config["is_host"] = False
        backend, store = create_backend(parameters)
        self.rendezvous: RendezvousHandler = create_handler(store, backend, parameters)
        self._keys = PrefixStore(f"qlora-dist/{parameters.run_id}", store)

    def first_start(self, own: FirstStart) -> FirstStart:
        """Return the job's first start, which is `own` if no rank has named one yet."""
        stored = self._keys.compare_set("first-start", "", json.dumps(dataclasses.asdict(own)))
        return FirstStart(**json.loads(stored))

    def end(self, status: str) -> None:
        """End the job with "CODE REASON". No agent starts ranks on a closed rendezvous."""
        self._keys.compare_set("status", "", status)
        self.rendezvous.set_closed()

    def status(self) -> str | None:
        """Return how the job ended, if it has."""
        return self._keys.get("status").decode() if self._keys.check(["status"]) else None


class ElasticJob:
    """The job as a rank sees it, from the options of the torchrun that started it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options

    @functools.cached_property
    def first_start(self) -> FirstStart:
        # Not the rendezvous' id: that is "none" by default, and people give the same one again.
        launch_id = os.environ.get("QLORA_DIST_LAUNCH_ID") or f"elastic-{uuid.uuid4().hex}"
        return self._store.first_start(FirstStart(launch_id, time.time(), int(os.environ["WORLD_SIZE"])))

    def check(self) -> None:
        """Refuse a torchrun under which the run wouldn't survive a change of nodes."""
        if not self._has_store:
            raise InputError(
                f"An elastic run keeps its state in a c10d rendezvous, and this one is {self._options.rdzv_backend}.",
                "Give torchrun --rdzv_backend c10d. `launch/elastic.sh rendezvous` hosts one that outlives the nodes.",
            )
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            raise InputError(
                "torchrun tells the nodes only once where rank 0 is, so the job would fail when one joins"
                " or that one leaves.",
                "Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for torchrun on every node, or use launch/elastic.sh.",
            )
        if not self._options.max_restarts:
            logger.warning("torchrun has no --max_restarts, so the job ends when a node leaves.")

    def end(self, status: str) -> None:
        """Keep the agents from starting the ranks again. A user's own script may have more to do."""
        is_command = re.fullmatch(r"qlora[-_]dist(\.\w+)?", PurePath(self._options.training_script).name)
        if is_command and self._has_store:
            from torch.distributed.elastic.rendezvous import RendezvousError

            # A rendezvous that is gone starts no ranks either.
            with contextlib.suppress(RendezvousError, RuntimeError):
                self._store.end(status)

    @property
    def _has_store(self) -> bool:
        return self._options.rdzv_backend in ("c10d", SCRIPT_BACKEND)

    @functools.cached_property
    def _store(self) -> JobStore:
        from torch.distributed.elastic.rendezvous import RendezvousParameters

        options = self._options
        least, most = map(int, options.nnodes.split(":"))
        pairs = (pair.partition("=") for pair in options.rdzv_conf.split(",") if pair)
        config = {name.strip(): value.strip() for name, _, value in pairs}
        return JobStore(
            RendezvousParameters("c10d", options.rdzv_endpoint, options.rdzv_id, least, most, **config)
        )


@functools.cache
def find_elastic_job() -> ElasticJob | None:
    """Return the elastic job that this process is a rank of, if any."""
    # torchrun passes neither --nnodes nor the rendezvous' address on, so they come from its command line.
    words = _torchrun_arguments() if "TORCHELASTIC_RUN_ID" in os.environ else []
    if not (words and any(map(_NODE_RANGE.fullmatch, [*words, os.environ.get("PET_NNODES", "")]))):
        return None
    from torch.distributed.run import parse_args

    options = parse_args(words)
    is_elastic = ":" in options.nnodes and options.rdzv_backend != "static" and not options.standalone
    return ElasticJob(options) if is_elastic else None


def _torchrun_arguments() -> list[str]:
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            words = parent.cmdline()
            # The launcher's name follows the interpreter and an option or two.
            for place, word in enumerate(words[:5]):
                if PurePath(word).name in _LAUNCHERS:
                    return words[place + 1 :]
    return []
