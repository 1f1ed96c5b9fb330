"""What a training job holds from start to end: its ranks, its folder, its remote copy and its stop listener."""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.checkpoint.folder import RunFolder, lock_run_folder
from qlora_dist.checkpoint.format import MANIFEST_FILE, RUN_RECORD_FILE
from qlora_dist.config.data import parse_dataset_specs
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import MetricFunction
from qlora_dist.models.load import BaseWeightCache
from qlora_dist.runtime.launch import STOP_REASONS, StopListener, StopRequested
from qlora_dist.training.remote_dir import RemoteDir, open_remote_dir


def find_inputs(settings: Settings, config_file: str | None) -> dict[Path, str]:
    """Each path that the settings name, and what lies directly in such a folder, with its flag."""
    data = settings.data
    named = [
        ("base_model", settings.model.base_model),
        ("init_adapter", settings.adapter.init_adapter),
        ("teacher_model", settings.distill.teacher_model),
        ("chat_template", data.chat_template),
        ("deepspeed", settings.parallel.deepspeed),
        ("config", config_file),
        *(("eval_metric", spec.rpartition(":")[0]) for spec in settings.evaluation.metrics.values()),
        *(("reward_funcs", spec.file) for spec in settings.grpo.reward_specs),
        *(("tools", spec.file) for spec in settings.grpo.tool_specs),
    ]
    for flag, sources in settings.data_sources.items():
        for source in parse_dataset_specs(sources, flag):
            pattern = os.path.expanduser(source.path)  # noqa: PTH111
            named += [(flag, it) for it in (source.path, *glob.glob(pattern, recursive=True))]  # noqa: PTH207
    inputs: dict[Path, str] = {}
    for flag, name in named:
        # os.path takes what is no path at all, such as a template's text.
        if name and os.path.exists(expanded := os.path.expanduser(name)):  # noqa: PTH110, PTH111
            path = Path(expanded).absolute()
            inputs |= dict.fromkeys([path, *path.glob("*")], flag)
    return inputs


@dataclass(frozen=True)
class Session:
    """The ranks, the locked folder, its remote copy and the listener for stop requests of one training job."""

    ranks: Ranks
    folder: RunFolder
    listener: StopListener
    remote: RemoteDir
    functions: Mapping[str, MetricFunction] = field(default_factory=dict)
    """The metrics, rewards and tools that a Python call was given, by name."""
    base_cache: BaseWeightCache | None = None
    """The loaded base, which a sweep passes from one trial to the next."""

    def check_for_stop(self, save_is_due: bool = False) -> bool:
        """Raises StopRequested on all ranks if any was asked to stop. Returns whether a save is due on any."""
        self.ranks.watchdog.tick()
        self.remote.raise_if_lost()
        own_reason = self.listener.local_reason(after_saving=self.remote.upload_seconds)
        reason, save = self.ranks.max(STOP_REASONS.index(own_reason), save_is_due)
        if reason:
            self.remote.announce_stop()
            raise StopRequested(str(STOP_REASONS[reason]))
        return bool(save)


@contextlib.contextmanager
def open_session(
    settings: Settings, ranks: Ranks, listener: StopListener, config_file: str | None = None
) -> Iterator[Session]:
    """Locks the run's folder, fetches its remote copy, and starts to listen for its STOP file and its time limit."""
    _refuse_writing_into_an_input(settings)
    with lock_run_folder(settings.run.output_dir, ranks, find_inputs(settings, config_file)) as folder:
        if settings.adapter.is_full_finetune and not folder.is_shared:
            raise InputError(
                f"A full fine-tune's checkpoints are written in shards, but the nodes don't share {folder.path}.",
                "Put --output_dir on shared storage, or train LoRA, for which each node keeps a copy.",
            )
        listener.watch(folder.path, settings.run.time_limit_seconds)
        with open_remote_dir(settings, folder) as remote:
            yield Session(ranks, folder, listener, remote)


def _refuse_writing_into_an_input(settings: Settings) -> None:
    output = Path(settings.run.output_dir).expanduser().resolve()
    is_base_model = output == Path(settings.model.base_model).expanduser().resolve()
    if is_base_model and (output / "config.json").exists():
        raise InputError(
            f"--output_dir {output} is the base model's own folder.", "Give another --output_dir."
        )
    if (output / "sweep.json").exists() and (output / "sweep.html").exists():
        raise InputError(f"--output_dir {output} holds a sweep.", "Give another --output_dir.")
    if (output / MANIFEST_FILE).exists() and (output / RUN_RECORD_FILE).exists():
        raise InputError(
            f"--output_dir {output} is a checkpoint.", "Give the run's folder; --resume picks a checkpoint."
        )
