"""CUDA graphs for fake tensors. A capture runs the step and keeps its memory in a pool, and a replay takes none."""

from unittest import mock

import torch

from benchmarks.plan_trace.fake_tensors import FakeGPU


def install(gpu: FakeGPU) -> None:
    class Graph:
        """As on the emulated GPU, a pool's blocks don't merge: a graph that fits in none of them adds one."""

        def capture_begin(self, pool: list[torch.Tensor] | None = None, capture_error_mode: str = "") -> None:
            self._blocks = pool or []
            # The capture allocates in the largest block.
            self._largest = len(self._blocks.pop()) if self._blocks else 0
            self._before = gpu.live_bytes
            gpu.start_phase("capture")

        def capture_end(self) -> None:
            needed = gpu.end_phase("capture") - self._before
            sizes = [self._largest, needed] if needed > self._largest else [self._largest]
            self._blocks += [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]

        def pool(self) -> list[torch.Tensor]:
            return self._blocks

        def replay(self) -> None:
            pass

        def reset(self) -> None:
            self._blocks = []

    mock.patch("torch.cuda.CUDAGraph", Graph).start()
    mock.patch("torch.cuda.memory_reserved", lambda device=None: gpu.live_bytes).start()
