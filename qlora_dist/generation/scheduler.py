"""The plan of how a model decodes, and what every scheduler of requests offers."""

import abc
import logging
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from qlora_dist.generation.sampling import Request
from qlora_dist.kernels.kv_cache import PAGE_TOKENS
from qlora_dist.memory.step_plan import GenerationLimits
from qlora_dist.models.replica import ReplicaForm

logger = logging.getLogger(__name__)


DecodingMethod = Literal["paged", "padded", "uncached"]
Forward = Callable[[object], Tensor]
"""From a batch of the scheduler's kind to float32 logits [sequences, vocabulary]."""


@dataclass(frozen=True)
class DecodingPlan:
    """How a model generates. But for near ties, only `stops` and `context` change a completion."""

    method: DecodingMethod
    limit: GenerationLimits
    stops: Collection[int]
    context: int | None = None
    replica: ReplicaForm | None = None
    """How each rank holds its own copy of the model while it decodes. None decodes with the model that trains."""
    cuda_graphs: bool = False
    """Whether decode steps are replayed from CUDA graphs. It needs a replica."""
    triton_attention: bool = False
    """Whether decode steps attend to the paged KV cache by our Triton kernel, which gathers no pages."""

    def with_method(self, method: DecodingMethod) -> "DecodingPlan":
        """The same plan with another method. Only the paged one has a replica, and with no KV cache a batch is one."""
        limit = replace(self.limit, rows=1) if method == "uncached" else self.limit
        plan = replace(self, method=method, limit=limit)
        return (
            plan
            if method == "paged"
            else replace(plan, replica=None, cuda_graphs=False, triton_attention=False)
        )

    def with_at_most(self, rows: int) -> "DecodingPlan":
        return replace(self, limit=replace(self.limit, rows=max(1, min(rows, self.limit.rows))))

    def fallback(self) -> "tuple[DecodingPlan, str] | None":
        """The next slower plan, for when this one fails its check, and its name."""
        if self.cuda_graphs:
            return replace(self, cuda_graphs=False), "without CUDA graphs"
        if self.triton_attention:
            return replace(self, triton_attention=False), "without the Triton kernel for attention"
        if self.replica:
            return replace(self, replica=None), "with the model that trains, and no copy of it"
        if self.method == "uncached":
            return None
        method: DecodingMethod = "padded" if self.method == "paged" else "uncached"
        return self.with_method(method), method


class Scheduler(abc.ABC):
    """Batches the requests that are added to it, and completes them step by step. One thread uses it."""

    def __init__(self, forward: Forward, plan: DecodingPlan, device: torch.device) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.can_retry = True
        """Whether a pass may be given up when memory runs out. A sharded model's would leave its peers waiting."""
        self._forward = forward
        self._plan = plan
        self._limit = plan.limit
        self._device = device

    def add(self, request: Request) -> None:
        """Queues a request, whose prompt must be shorter than the context. Its completion is cut to fit that."""
        if self._plan.context:
            request.max_new_tokens = min(request.max_new_tokens, self._plan.context - len(request.prompt))
        assert request.prompt and request.max_new_tokens > 0
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Ends a request where it is. The next step frees its row."""
        request.finish_reason = request.finish_reason or "abort"
        if request in self.waiting:
            self.waiting.remove(request)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> list[Request]:
        """Runs the next prefill or decode step, and returns the requests that got tokens."""
        # On a CPU the dispatcher's time counts. FSDP and DeepSpeed can't run in inference mode, and a replica can.
        is_inference = bool(self._plan.replica) and self._device.type == "cpu"
        try:
            with torch.inference_mode() if is_inference else torch.no_grad():
                return self._step()
        except torch.OutOfMemoryError:
            if not self.can_retry or (len(self.running) <= 1 and self._limit.pass_tokens <= PAGE_TOKENS):
                raise
        limit = self._limit
        self._limit = replace(
            limit,
            rows=max(1, len(self.running) // 2),
            pass_tokens=max(PAGE_TOKENS, limit.pass_tokens // 2),
            cached_tokens=limit.cached_tokens // 2,
        )
        logger.warning(
            f"Generation ran out of memory, and goes on with {self._limit.rows} sequence(s) at once."
        )
        # Each reads its prompt and its completion so far again.
        self.waiting.extendleft(it for it in reversed(self.running) if not it.finish_reason)
        self.running = []
        self._reset()
        return []

    def close(self) -> None:  # noqa: B027
        """Frees what must not wait for the garbage collector."""

    @abc.abstractmethod
    def _step(self) -> list[Request]: ...

    @abc.abstractmethod
    def _reset(self) -> None:
        """Drops the KV cache."""
