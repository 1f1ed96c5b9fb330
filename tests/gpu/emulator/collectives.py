"""gloo stands in for NCCL, and carries the GPU's tensors as host tensors. What either can't do is refused."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.emulator.kernels import operations_of

_c10d = torch.library.Library("c10d", "IMPL")
_make_group = distributed_c10d._new_process_group_helper

# gloo hands these the GPU's addresses as if they were the host's, and crashes: pytorch#152645.
_ONLY_ON_HOST_IN_GLOO = (
    "allgather_coalesced_",
    "allgather_into_tensor_coalesced_",
    "send",
    "recv_",
    "recv_any_source_",
)
_NOT_IN_NCCL = ("allgather_coalesced_", "recv_any_source_")
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


def _refuse_what_the_backend_would(operation, arguments):
    name = operation.overloadpacket.__name__
    given = {
        formal.name: value for formal, value in zip(operation._schema.arguments, arguments, strict=False)
    }
    backend, _ = distributed_c10d._world.pg_map[dist.ProcessGroup.unbox(given["process_group"])]
    if "nccl" not in backend:
        if name in _ONLY_ON_HOST_IN_GLOO:
            raise RuntimeError(f"a segmentation fault: gloo has no CUDA code for {name}")
        return
    if name in _NOT_IN_NCCL:
        raise NotImplementedError(f"ProcessGroupNCCL does not support {name}")
    if "reduce_op" in given and given["reduce_op"].op() in map(int, _BITWISE):
        raise ValueError("Cannot use a bitwise ReduceOp with NCCL")
    # A list for all ranks is copied to or from one buffer. Of the others NCCL gets only an address and a count.
    for value in arguments:
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_contiguous():
                raise ValueError(f"Tensors must be contiguous, in NCCL's {name}")


def _run_on_host(operation, *arguments, **options):
    _refuse_what_the_backend_would(operation, arguments)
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
