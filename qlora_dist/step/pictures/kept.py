"""A frozen tower's outputs on disk, which ranks, epochs and restarts share."""

import logging
import os
import tempfile
import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, uint8

from qlora_dist.runtime.memory import format_bytes

logger = logging.getLogger(__name__)


class KeptOutputs:
    """The first ones stay. Epochs go round in a cycle, in which any eviction would lose each just before its turn."""

    def __init__(self, folder: Path, budget: int, writers: int) -> None:
        self._folder = folder
        self._budget = budget
        used = sum(it.stat().st_size for it in folder.glob("*.safetensors"))
        self._room = (budget - used) // writers
        self._is_closed = not budget

    def read(self, key: int) -> Tensor | None:
        """None if it isn't there, or is damaged."""
        try:
            with safe_open(self._path(key), "pt") as file:
                output = file.get_tensor("output").clone()
                return output if file.metadata() == _checksum(output) else None
        except (OSError, SafetensorError):
            return None

    def write(self, key: int, output: Tensor) -> None:
        if self._is_closed:
            return
        if output.nbytes > self._room:
            self._close(
                f"The kept tower outputs fill --image_cache_gib, which is {format_bytes(self._budget)}"
            )
            return
        self._room -= output.nbytes
        output = output.cpu().contiguous()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as draft:
                Path(draft, "output").write_bytes(save({"output": output}, _checksum(output)))
                Path(draft, "output").replace(self._path(key))
        except OSError as error:
            self._close(
                f"No more tower outputs can be kept in {self._folder} ({os.strerror(error.errno or 0)})"
            )

    def _close(self, cause: str) -> None:
        logger.warning(f"{cause}. Further pictures go through the tower each time, which is only slower.")
        self._is_closed = True

    def _path(self, key: int) -> Path:
        return self._folder / f"{-key:x}.safetensors"


def _checksum(output: Tensor) -> dict[str, str]:
    return {"crc32": str(zlib.crc32(output.view(uint8).numpy().data))}
