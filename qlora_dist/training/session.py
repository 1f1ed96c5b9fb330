"""What a training job holds from start to end: its ranks, its folder and its ear for requests to stop."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.checkpoint.folder import RunFolder, claim_folder
from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.stored import MANIFEST_FILE
from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.model.weights.kept import KeptBase
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.runtime.stop import REASONS, StopListener, StopRequested
from qlora_dist.scoring.metrics import UserFunction
from qlora_dist.training.start.inputs import find_inputs


@dataclass(frozen=True)
class Session:
    ranks: Ranks
    folder: RunFolder
    listener: StopListener
    functions: Mapping[str, UserFunction] = field(default_factory=dict)
    """The scores that a Python call was given, by name."""
    kept_base: KeptBase | None = None
    """In a sweep."""

    def agree(self, save_is_due: bool = False) -> bool:
        """All ranks stop here if any was asked to. Returns whether any rank's clock asks for a save."""
        self.ranks.watchdog.tick()
        reason, save = self.ranks.max(REASONS.index(self.listener.local_reason()), save_is_due)
        if reason:
            raise StopRequested(str(REASONS[reason]))
        return bool(save)


@contextlib.contextmanager
def open_session(
    settings: Settings, ranks: Ranks, listener: StopListener, config_file: str | None = None
) -> Iterator[Session]:
    _refuse_writing_into_an_input(settings)
    with claim_folder(settings.run.output_dir, ranks, find_inputs(settings, config_file)) as folder:
        if settings.adapter.trains_every_weight and not folder.is_shared:
            raise InputError(
                f"A full fine-tune's checkpoints are written in shards, but the nodes don't share {folder.path}.",
                "Put --output_dir on shared storage, or train LoRA, for which each node keeps a copy.",
            )
        listener.watch(folder.path, settings.run.time_limit_seconds)
        yield Session(ranks, folder, listener)


def _refuse_writing_into_an_input(settings: Settings) -> None:
    output = Path(settings.run.output_dir).expanduser().resolve()
    is_base_model = output == Path(settings.model.base_model).expanduser().resolve()
    if is_base_model and (output / "config.json").exists():
        raise InputError(
            f"--output_dir {output} is the base model's own folder.", "Give another --output_dir."
        )
    if (output / "sweep.json").exists() and (output / "sweep.html").exists():
        raise InputError(f"--output_dir {output} holds a sweep.", "Give another --output_dir.")
    if (output / MANIFEST_FILE).exists() and (output / RECORD_FILE).exists():
        raise InputError(
            f"--output_dir {output} is a checkpoint.", "Give the run's folder; --resume picks a checkpoint."
        )
