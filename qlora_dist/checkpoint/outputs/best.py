"""best/: the weights of the best evaluation. Those that it replaces stay hidden while a checkpoint counts on them."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from qlora_dist.checkpoint.folder import BEST_FOLDER, DISCARDED, RunFolder, partial_folder, partial_path
from qlora_dist.checkpoint.written import (
    LIST_FILE,
    find_change,
    foreign_entries,
    list_bytes,
    read_list,
    remove_files,
    unedited,
)
from qlora_dist.runtime.files import json_bytes, remove, replace_durably, write_durably

logger = logging.getLogger(__name__)

EVALUATION_FILE = "evaluation.json"
_BESIDE_THE_LIST = (LIST_FILE, EVALUATION_FILE)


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
                self._discard(path)

    def _put_in_place(self, source: Path) -> None:
        if source != self.path:
            is_same_step = step_of(self.path) == step_of(source)  # It is damaged, or is being written again.
            hidden = self._hide(ending="-old" * is_same_step)
            replace_durably(source, self.path)
            if hidden and is_same_step:
                self._discard(hidden)
        self._return_users_files()

    def _return_users_files(self) -> None:
        """What a user put in best/ stays there. After a kill it may be in any of the hidden ones."""
        for hidden in kept_in(self.folder.path):
            if hidden == self.path or hidden.is_symlink():
                continue
            for entry in foreign_entries(hidden, [*(read_list(hidden) or ()), *_BESIDE_THE_LIST]):
                target = self.path / entry.relative_to(hidden)
                if step_of(self.path) is not None and target.parent.is_dir() and not os.path.lexists(target):
                    entry.rename(target)

    def _discard(self, hidden: Path) -> None:
        """Remove what we wrote. Anything else that can't go back to best/, such as an edited card, is moved aside."""
        self._return_users_files()
        own = [*unedited(hidden, read_list(hidden) or {}, LIST_FILE), *_BESIDE_THE_LIST]
        if hidden.is_symlink() or not foreign_entries(hidden, own):
            remove(hidden.rename(partial_path(self.path.with_name(DISCARDED))))
            return
        aside = self.folder.free_name("replaced") / BEST_FOLDER
        aside.parent.mkdir()
        remove_files(hidden.rename(aside), own)
        logger.warning(f"The files that you changed or added in an earlier {self.path} are in {aside}.")

    def _hide(self, ending: str = "") -> Path | None:
        if (step := step_of(self.path)) is None:
            self.folder.move_aside([self.path] if os.path.lexists(self.path) else [], "replaced")
            return None
        hidden = self.path.with_name(f".{BEST_FOLDER}-{step}{ending}")
        if os.path.lexists(hidden):
            self._discard(hidden)
        return self.path.rename(hidden)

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
