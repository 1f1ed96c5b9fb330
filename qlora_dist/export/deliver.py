"""What `--merge` and `--push_to_hub` do once a run has finished."""

import gc
from pathlib import Path

from qlora_dist.config.settings import Settings
from qlora_dist.errors import ExitCode
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime import launch


def deliver(settings: Settings, result: RunResult) -> None:
    """Merge and push, if asked. On rank 0 alone, once the process group is gone, so that no rank waits for it."""
    if result.status != "finished" or launch.rank() != 0:
        return
    model = settings.model
    run = settings.run
    adapter = Path(run.output_dir).expanduser()
    # Until this is done, a kill must not pass for success.
    launch.record_exit(ExitCode.CRASHED)
    if run.merge and not (adapter / "merged").exists():
        from qlora_dist.export.merge import merge_adapter

        gc.collect()
        located = {"base_model": model.base_model, "revision": model.revision}
        merge_adapter(adapter, adapter / "merged", **located, trust_remote_code=model.trust_remote_code)
    if run.push_to_hub:
        from qlora_dist.checkpoint.hub import claim_repository, push_run

        push_run(run, claim_repository(run))
    launch.record_exit(ExitCode.FINISHED)
