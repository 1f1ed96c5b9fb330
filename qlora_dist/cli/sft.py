"""`qlora-dist sft`"""

import gc
import logging
from pathlib import Path

from qlora_dist.config.parsing.parser import ParsedSettings, parse_settings
from qlora_dist.errors import ExitCode
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports
from qlora_dist.runtime.stop import StopListener

logger = logging.getLogger(__name__)

DESCRIPTION = "Fine-tune a language model. Run it again in the same output_dir, and it goes on where it was."


def main(argv: list[str]) -> int:
    # Listen from the first moment: a signal may come while the libraries are still being imported.
    with StopListener().catching_signals() as listener:
        parsed = parse_settings(argv, command="sft", description=DESCRIPTION)
        result = train(parsed, listener)
    deliver(parsed, result)
    return result.exit_code


def train(parsed: ParsedSettings, listener: StopListener) -> RunResult:
    launch.refuse_unconnected_processes()
    for note in parsed.notes:
        logger.info(note)
    with quiet_imports():
        from qlora_dist.training.job import run_training

    return run_training(parsed.settings, listener)


def deliver(parsed: ParsedSettings, result: RunResult) -> None:
    """Merge and push, if asked. On rank 0 alone, once the process group is gone, so that no rank waits for it."""
    if result.status != "finished" or launch.rank() != 0:
        return
    model, run = parsed.settings.model, parsed.settings.run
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
