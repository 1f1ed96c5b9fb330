"""Starting an accelerator: whether one is there, whether it computes, and torch's switches for CUDA."""

import contextlib
import logging
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# The last is Slurm's word in a job that has no GPUs.
_NO_CARDS = ("", "-1", "nodevfiles")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
_ALLOCATOR_CONFIGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def refuse_dead_card() -> None:
    """Call it when torch offers no accelerator. Raises torch's own reason if this job has a GPU all the same."""
    if any(os.environ.get(name, "all").strip().lower() in _NO_CARDS for name in _VISIBILITY):
        return
    # torch counts through the management library, which still answers when CUDA doesn't start.
    is_counted = torch.cuda.device_count() > 0
    if not (is_counted or _may_open_a_card() or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"):
        return
    if is_counted or torch.version.cuda or torch.version.hip:
        torch.cuda.init()
        raise RuntimeError("torch finds no GPU that it can use")
    logger.warning(
        f"This machine has a GPU, but torch {torch.__version__} was built without CUDA or ROCm, so the CPU"
        " is used. Install torch for that GPU, or set CUDA_VISIBLE_DEVICES= to ask for the CPU."
    )


def _may_open_a_card() -> bool:
    """A scheduler denies a job the cards that aren't its own. Any other error is the card's."""
    for path in _DEVICE_FILES.glob("kfd" if torch.version.hip else "nvidia[0-9]*"):
        try:
            os.close(os.open(path, os.O_RDWR))
        except PermissionError:
            continue
        except OSError:
            pass
        return True
    return False


def start_card(device: torch.device) -> None:
    """Make `device` the current one, and check a small product on it. Raises RuntimeError if it fails."""
    is_expandable = device.type == "cuda" and _may_expand_segments()
    if is_expandable:
        _set_expandable_segments(True)
    torch.get_device_module(device.type).set_device(device.index)
    try:
        _check_product(device)
    except RuntimeError:
        if not is_expandable:
            raise
        # Some virtual GPUs lack the driver's calls for it, which shows only at the first allocation.
        _set_expandable_segments(False)
        _check_product(device)
        logger.info("This GPU has no expandable segments, so its memory may fragment.")


def _check_product(device: torch.device) -> None:
    # Small whole numbers, which are exact in any type.
    matrix = (torch.arange(64 * 64) % 3).float().view(64, 64)
    placed = matrix.to(device)
    if not torch.equal((placed @ placed).cpu(), matrix @ matrix):
        raise RuntimeError("a test product on it is wrong")


def _may_expand_segments() -> bool:
    """Not against the user's own config, and not on ROCm, WSL or a Jetson, where they are missing or fail."""
    is_unsupported = torch.version.hip or any(
        it in platform.release().lower() for it in ("microsoft", "tegra")
    )
    return not is_unsupported and not any(name in os.environ for name in _ALLOCATOR_CONFIGS)


def _set_expandable_segments(is_on: bool) -> None:
    """With them, rows of every length reuse the same memory, and a card can be filled without fragments."""
    os.environ[_ALLOCATOR_CONFIGS[0]] = setting = f"expandable_segments:{is_on}"
    # torch reads the variable once, and a notebook or a library's import may have started CUDA by now.
    torch._C._accelerator_setAllocatorSettings(setting)


def identify_card(device: torch.device) -> str:
    """Name the card alike in all processes of a node, whichever of the node's cards each of them sees."""
    module = torch.get_device_module(device.type)
    listed = [entry.strip() for entry in os.environ.get(_VISIBILITY[0], "").split(",") if entry.strip()]
    labels = [
        str(getattr(module.get_device_properties(index), "uuid", listed[index : index + 1]))
        for index in range(device.index + 1)
    ]
    # The partitions of a card can have one UUID.
    return f"{labels[-1]} {labels.count(labels[-1])}"


@contextlib.contextmanager
def local_rank_as_index(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes LOCAL_RANK for the card's index. It isn't, where ranks share a card or each sees only one."""
    before = {name: os.environ[name] for name in _LOCAL_RANKS if name in os.environ}
    os.environ.update(dict.fromkeys({"LOCAL_RANK", *before}, str(device.index)))
    try:
        yield
    finally:
        os.environ.pop("LOCAL_RANK", None)
        os.environ.update(before)


@contextlib.contextmanager
def own_triton_cache(rank: int) -> Iterator[None]:
    """Give a rank its own Triton cache: ranks that compile one kernel at once into a home on NFS can crash."""
    if rank == 0 or "TRITON_HOME" in os.environ:
        yield
        return
    # As Triton expands it: pathlib would raise for a user who has no home.
    os.environ["TRITON_HOME"] = os.path.expanduser(f"~/.triton/rank-{rank}")  # noqa: PTH111
    try:
        yield
    finally:
        os.environ.pop("TRITON_HOME", None)


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch's attention off cuDNN, which builds a graph for each new length, and so for each generated token."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)
