"""The key-value store through which the ranks find each other."""

import json
import os
import time
import uuid
from typing import TypeVar

import torch.distributed as dist

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime import launch
from qlora_dist.runtime.failures import summarise
from qlora_dist.runtime.start.network import NETWORK_FIX

T = TypeVar("T")


def open_store(rank: int, world_size: int) -> dist.Store:
    """An empty corner of the launcher's store.

    A torchrun that restarts its workers keeps the keys of the attempt before, and its count of restarts
    differs between nodes. So rank 0 names a new corner, in answer to a name that each rank has just made up.
    """
    try:
        whole = next(dist.rendezvous("env://"))[0]
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise ExplainedError(f"The ranks can't meet at {place}: {summarise(error)}", NETWORK_FIX) from error
    store = dist.PrefixStore("qlora-dist", whole)
    corner = name = uuid.uuid4().hex
    if rank == 0:
        _welcome(store, corner, world_size)
        _forget_closed_group(whole)
    else:
        store.set(f"hello/{rank}", name)
        corner = store.get(f"welcome/{name}").decode()
        store.set(f"{corner}/joined/{rank}", "1")
    return dist.PrefixStore(corner, store)


def exchange(store: dist.Store | None, topic: str, own: T) -> list[T]:
    """Collect every rank's value, as JSON, before there is a process group. `store` is None for one process."""
    if store is None:
        return [own]
    store.set(f"{topic}/{launch.rank()}", json.dumps(own))
    return [json.loads(store.get(f"{topic}/{rank}")) for rank in range(launch.world_size())]


def _forget_closed_group(store: dist.Store) -> None:
    """Each of TRL's configs starts a group if there is none. The next would hang on the last one's addresses."""
    for key in store.list_keys():
        if key.lstrip("/").startswith("default_pg"):
            store.delete_key(key)


def _welcome(store: dist.Store, corner: str, world_size: int) -> None:
    end = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    absent = list(range(1, world_size))
    while absent := [rank for rank in absent if not store.check([f"{corner}/joined/{rank}"])]:
        if time.monotonic() > end:
            raise ExplainedError(
                f"{len(absent)} rank(s) never joined, the first of them rank {absent[0]}.",
                "Look for an error on its node.",
            )
        for rank in absent:
            if store.check([f"hello/{rank}"]):
                store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", corner)
        time.sleep(0.02)
