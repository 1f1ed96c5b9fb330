"""What all callers of the Hugging Face hub share: telling an outage from a mistake, and asking once a job."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from huggingface_hub.errors import OfflineModeIsEnabled

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime.logs import exception_chain, summarize_error

if TYPE_CHECKING:
    from torch.distributed import Store

_BUSY_STATUSES = (408, 425, 429)
# By name, because each release of the hub's client raises those of another HTTP library.
_BROKEN_TRANSFERS = {
    "NetworkError",
    "TimeoutException",
    "RemoteProtocolError",
    "ProxyError",
    "XetDownloadError",
}
_lookup_store: ContextVar["Store | None"] = ContextVar("answers", default=None)


class HubOutage(ExplainedError):
    """An outage of the Hugging Face hub. It exits with 1, so that the launch scripts try again."""


def raise_if_hub_outage(error: BaseException, task: str) -> None:
    """Raise HubOutage if one is behind `error`. `task` ends the sentence "Can't ...". Offline mode is no outage."""
    for cause in exception_chain(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, OfflineModeIsEnabled) or (
            status and status < 500 and status not in _BUSY_STATUSES
        ):
            return
        is_broken = not _BROKEN_TRANSFERS.isdisjoint(kind.__name__ for kind in type(cause).__mro__)
        if status or is_broken or isinstance(cause, ConnectionError | TimeoutError):
            reason = f"it answers with status {status}" if status else summarize_error(cause)
            raise HubOutage(
                f"Can't {task}: the hub is busy or out of reach ({reason}).",
                "Run the same command again later; the scripts in launch/ do. On a node with no network,"
                " run `hf download` elsewhere, share HF_HOME and set HF_HUB_OFFLINE=1.",
            ) from None


@contextlib.contextmanager
def sharing_hub_lookups(store: "Store") -> Iterator[None]:
    """Keep the results of `lookup_once_per_job` in `store`, which all ranks of the job see."""
    token = _lookup_store.set(store)
    try:
        yield
    finally:
        _lookup_store.reset(token)


def lookup_once_per_job(question: str, ask: Callable[[], str]) -> str:
    """Let the first rank that has this question `ask`; all others, and later calls, get its answer.

    It is no collective, so any rank may call it at any time. Outside a job, each call asks.
    """
    store = _lookup_store.get()
    if store is None:
        return ask()
    if store.add(f"asking/{question}", 1) == 1:
        answer = ""
        try:
            answer = ask()
        finally:
            store.set(f"answer-to/{question}", answer)
    # After a failure each rank asks for itself, and so raises its own error.
    return store.get(f"answer-to/{question}").decode() or ask()
