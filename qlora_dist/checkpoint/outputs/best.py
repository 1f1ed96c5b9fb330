"""best/: the weights of the best evaluation. Those that it replaces stay hidden while a checkpoint counts on them."""

import contextlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from qlora_dist.checkpoint.folder import BEST_FOLDER, RunFolder, partial_folder, partial_path
from qlora_dist.checkpoint.written import LIST_FILE, find_change, list_bytes, read_list
from qlora_dist.runtime.files import json_bytes, remove, replace_durably, write_durably

EVALUATION_FILE = "evaluation.json"


def step_of(folder: Path) -> int | None:
    """The update whose weights a folder like best/ holds. None if we didn't write it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / EVALUATION_FILE).read_bytes())["step"])
    return None


def kept_in(run: Path) -> dict[Path, int]:
    """best/ and the hidden ones, with their steps."""
    paths = [run / BEST_FOLDER, *sorted(run.glob(f".{BEST_FOLDER}-[0-9]*"))]
    return {path: step for path in paths if (step := step_of(path)) is not None}


@dataclass(frozen=True)
class BestWeights:
    folder: RunFolder

    @property
    def path(self) -> Path:
        return self.folder.path / BEST_FOLDER

    def replace(self, line: Mapping[str, object], write: Callable[[Path | None], None]) -> None:
        """All ranks call `write`, the writers with a folder. `line` is the evaluation's, as in metrics.jsonl."""
        if not self.folder.is_writer:
            write(None)
            return
        with partial_folder(self.path) as partial:
            write(partial)
            write_durably(partial / LIST_FILE, list_bytes(partial, self.folder.ranks.watchdog.tick))
            write_durably(partial / EVALUATION_FILE, json_bytes(line))
            self._put_in_place(partial)

    def bring_back(self, step: int | None, elsewhere: Path | None) -> bool:
        """Make best/ that of `step`, on every disk. Returns whether it is. `elsewhere` is another run's folder."""
        ranks = self.folder.ranks
        found = None
        if self.folder.is_writer:
            places = kept_in(self.folder.path) | (kept_in(elsewhere) if elsewhere else {})
            found = next((it for it in places if places[it] == step and not find_change(it)), None)
            if found and found.parent == self.folder.path:
                self._put_in_place(found)
                found = self.path
            else:
                self._hide()
        holders = [rank for rank, has_it in enumerate(ranks.gather(bool(found))) if has_it]
        lacks_it = self.folder.is_writer and found != self.path
        if holders and ranks.max(lacks_it)[0]:
            self._copy(found, holders[0], lacks_it)
        return bool(holders)

    def forget_all_but(self, steps: Collection[int | None]) -> None:
        """Of the hidden ones."""
        for path, step in kept_in(self.folder.path).items() if self.folder.is_writer else ():
            if path != self.path and step not in steps:
                remove(path.rename(partial_path(self.path)))

    def _put_in_place(self, source: Path) -> None:
        if source == self.path:
            return
        if step_of(self.path) == step_of(source):
            remove(self.path)  # It is damaged, or is being written again.
        self._hide()
        replace_durably(source, self.path)

    def _hide(self) -> None:
        if (step := step_of(self.path)) is not None:
            hidden = self.path.with_name(f".{BEST_FOLDER}-{step}")
            remove(hidden)
            self.path.rename(hidden)
        elif self.path.is_symlink() or self.path.exists():
            self.folder.move_aside([self.path], "replaced")

    def _copy(self, source: Path | None, holder: int, lacks_it: bool) -> None:
        ranks = self.folder.ranks
        held = source if ranks.rank == holder else None
        names = ranks.broadcast(
            [*(read_list(held) or ()), LIST_FILE, EVALUATION_FILE] if held else [], holder
        )
        with partial_folder(self.path) if lacks_it else contextlib.nullcontext() as partial:
            for name in names:
                ranks.watchdog.tick()
                content = (held / name).read_bytes() if held else b""
                content = content if self.folder.is_shared else ranks.broadcast(content, holder)
                if partial:
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    write_durably(partial / name, content)
            if partial:
                self._put_in_place(partial)
