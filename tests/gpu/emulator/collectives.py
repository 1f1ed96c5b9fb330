"""gloo stands in for NCCL, and carries the card's tensors as host tensors."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.emulator.kernels import operations_of

_c10d = torch.library.Library("c10d", "IMPL")
_make_group = distributed_c10d._new_process_group_helper


def _run_on_host(operation, *arguments, **options):
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise RuntimeError(f"{operation} has tensors on {' and '.join(sorted(devices))}")
    result = operation(*tree_map_only(torch.Tensor, torch.ops.emulator.host_view, arguments), **options)
    has_tensors = isinstance(result, tuple)
    work = result[-1] if has_tensors else result
    dist.Work.unbox(work).wait()
    return (arguments[0], work) if has_tensors else work


def _group_by_gloo(size, rank, members, backend, *rest, **options):
    """The group goes on naming the backend that was asked for, so `dist.get_backend()` tells what that was."""
    by_gloo = dist.Backend("cuda:gloo" if backend == "nccl" else backend.replace("nccl", "gloo"))
    group, store = _make_group(size, rank, members, by_gloo, *rest, **options)
    if isinstance(group, dist.ProcessGroup):
        distributed_c10d._world.pg_map[group] = (backend, store)
        # With NCCL among several backends torch names a default. Without one, it warns as the group ends.
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return group, store


def install():
    distributed_c10d._new_process_group_helper = _group_by_gloo
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, operation, has_cpu_kernel in operations_of("c10d"):
            if has_cpu_kernel:
                _c10d.impl(name, functools.partial(_run_on_host, operation), "CUDA", allow_override=True)
