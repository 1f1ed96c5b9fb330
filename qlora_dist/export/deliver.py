"""What `--merge` and `--push_to_hub` do once a run has finished."""

import gc
import logging
import os
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from qlora_dist.checkpoint.folder import MERGED_FOLDER, claim_folder
from qlora_dist.config.model import ModelSettings
from qlora_dist.config.settings import Settings
from qlora_dist.errors import ExitCode
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.ranks import Ranks

logger = logging.getLogger(__name__)


def deliver(settings: Settings, result: RunResult) -> None:
    """Merge and push, if asked. On rank 0 alone, once the process group is gone, so that no rank waits for it."""
    if result.status != "finished" or launch.rank() != 0:
        return
    run = settings.run
    # Until this is done, a kill must not pass for success.
    launch.record_exit(ExitCode.CRASHED)
    if run.merge:
        _merge_unless_done(settings)
    if run.push_to_hub:
        from qlora_dist.checkpoint.outputs.hub import claim_repository, push_run

        push_run(run, claim_repository(run))
    launch.record_exit(ExitCode.FINISHED)


def _merge_unless_done(settings: Settings) -> None:
    from qlora_dist.export.merge import find_staleness, merge_adapter

    with claim_folder(settings.run.output_dir, Ranks.alone()) as folder:
        merged = folder.path / MERGED_FOLDER
        if os.path.lexists(merged) and not (merged.is_dir() and not any(merged.iterdir())):
            if not (reason := find_staleness(merged, folder.path)):
                logger.info(f"{merged} holds this run's merged model already.")
                return
            logger.warning(f"{merged} can't be taken for this run's merged model: {reason}.")
            folder.move_aside([merged], "replaced")
        gc.collect()
        model = settings.model
        located = {"base_model": model.base_model, "revision": _commit_of_run(model)}
        merge_adapter(folder.path, merged, **located, trust_remote_code=model.trust_remote_code)


def _commit_of_run(model: ModelSettings) -> str | None:
    """As the run noted it in the hub's cache. By now the hub may name a newer one, or be out of reach."""
    if Path(model.base_model).expanduser().is_dir():
        return model.revision
    config = try_to_load_from_cache(model.base_model, "config.json", revision=model.revision)
    return Path(config).parent.name if isinstance(config, str) else model.revision
