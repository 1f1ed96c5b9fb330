"""The reference policy of the KL penalty: the adapter switched off, or an initial adapter as it began."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qlora_dist.engine.core import EngineCore
from qlora_dist.runtime.launch import StopRequested

REFERENCE_ADAPTER_FILE = "reference_adapter.npz"


class ReferencePolicy:
    """Turns the live model into the reference for a while, so that no second model is held."""

    def __init__(self, engine: EngineCore, checkpoint: Path | None) -> None:
        """A run that starts from an adapter takes it from its `checkpoint` or, with none, from the live model."""
        self._engine = engine
        self._weights: dict[str, Tensor] = {}
        if engine.plan.settings.adapter.init_adapter and checkpoint:
            with np.load(checkpoint / REFERENCE_ADAPTER_FILE, allow_pickle=False) as stored:
                self._weights = {name: torch.from_numpy(stored[name]) for name in engine.trainable}
        elif engine.plan.settings.adapter.init_adapter:
            self._weights = self._live_weights()

    def checkpoint_files(self) -> dict[str, bytes]:
        """The initial adapter, which may be gone by the time the run resumes."""
        if not self._weights:
            return {}
        buffer = io.BytesIO()
        np.savez(buffer, **{name: it.float().numpy() for name, it in self._weights.items()})  # type: ignore[arg-type]
        return {REFERENCE_ADAPTER_FILE: buffer.getvalue()}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """All ranks enter it together, for passes with no gradient."""
        if not self._weights:
            with self._engine.adapter_disabled():
                yield
            return
        policy = self._live_weights()
        self._set_weights(self._weights)
        try:
            yield
        except StopRequested:  # All ranks have it, and will save the policy.
            self._set_weights(policy)
            raise
        self._set_weights(policy)

    def _live_weights(self) -> dict[str, Tensor]:
        gather = self._engine.strategy.gather
        return {name: gather(it).to("cpu", copy=True) for name, it in self._engine.trainable.items()}

    def _set_weights(self, weights: Mapping[str, Tensor]) -> None:
        strategy = self._engine.strategy
        strategy.release()
        strategy.restore((it, weights[name], {}) for name, it in self._engine.trainable.items())
