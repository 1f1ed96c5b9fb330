"""A training job from start to end, however it ends."""

import logging
from pathlib import Path

from qlora_dist.checkpoint import final
from qlora_dist.checkpoint.folder import MODEL_FILES, RESULT_FILE, RunFolder
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.config.settings import Settings
from qlora_dist.model.save import save_configs, save_tokenizer
from qlora_dist.reporting.result import RankResult, RunResult, Status
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import json_bytes, write_atomically
from qlora_dist.runtime.stop import STOP_FILE, StopListener, StopRequested
from qlora_dist.training.factory import Decided, Ready, build_trainer, decide_run
from qlora_dist.training.run import Diverged
from qlora_dist.training.session import Session, open_session

logger = logging.getLogger(__name__)


def run_training(settings: Settings, listener: StopListener) -> RunResult:
    with open_session(settings, listener) as session:
        decided = decide_run(settings, session)
        if decided.earlier.result:
            result = RunResult.from_json(decided.earlier.result)
            if session.folder.find(MODEL_FILES) and not session.folder.find([RESULT_FILE]):
                _write_result(result, session.folder)  # A kill came before this node's copy.
            logger.info(f"This run has ended already, so nothing is trained. {_summary(result, decided)}")
        else:
            with session.ranks.watchdog.expecting_progress():
                result = _train(decided, session)
            logger.log(
                logging.INFO if result.exit_code in (0, 75) else logging.WARNING, _summary(result, decided)
            )
        launch.record_exit(result.exit_code, result.stop_reason)
    return result


def _train(decided: Decided, session: Session) -> RunResult:
    try:
        ready = build_trainer(decided, session)
    except StopRequested as stop:
        return _conclude("stopped", stop.reason, decided.progress, decided, session, None)
    trainer = ready.trainer
    run, gate = trainer.run, decided.settings.run.max_eval_loss
    status: Status = "finished"
    reason = None
    try:
        if run.evaluation_is_due and decided.earlier.checkpoint:
            run.evaluate()  # The stop came in the middle of it.
        if run.progress.step < run.cadence.total_steps:
            trainer.train()
    except StopRequested as stop:
        trainer.end_early()
        run.save()
        status, reason = "stopped", stop.reason
    except Diverged:
        trainer.end_early()
        status = "diverged"
    run.count_time()
    if status == "finished":
        final.publish(session.folder, lambda target: _write_model(target, decided, ready))
        if gate is not None and (run.progress.eval_loss is None or run.progress.eval_loss > gate):
            status = "failed_gate"
    return _conclude(status, reason, run.progress, decided, session, ready)


def _write_model(target: Path | None, decided: Decided, ready: Ready) -> None:
    strategy, prompts = ready.trainer.run.engine.strategy, decided.data.prompt_format
    if decided.lora_config:
        final.write_adapter(target, strategy, ready.trainable, decided.lora_config)
    else:
        final.write_whole_model(target, strategy, ready.trainable, decided.blueprint, decided.reader)
        if target:
            save_configs(target, decided.blueprint.bare, decided.source, prompts.stop_token_ids)
    if target:
        save_tokenizer(target, decided.source.tokenizer, prompts.chat_template)


def _conclude(
    status: Status,
    reason: str | None,
    progress: Progress,
    decided: Decided,
    session: Session,
    ready: Ready | None,
) -> RunResult:
    ranks = session.ranks
    held = ready.base_weight_bytes[ranks.rank] if ready else 0
    own = RankResult(host=ranks.host, base_weight_bytes=held, peak_memory_bytes=ranks.device.peak_memory)
    result = RunResult(
        status=status,
        stop_reason=reason,
        strategy=decided.step.layout.name,
        world_size=ranks.world_size,
        device=ranks.device.type,
        device_name=ranks.device.name,
        dtype=decided.settings.model.dtype,
        fast_path=decided.blueprint.fast,
        steps=progress.step,
        skipped_updates=progress.skipped_updates,
        train_loss=progress.mean_loss,
        eval_loss=progress.eval_loss,
        best_eval_loss=progress.best_eval_loss,
        tokens=progress.tokens,
        train_seconds=progress.train_seconds,
        tokens_per_s=progress.tokens / progress.train_seconds if progress.train_seconds else 0.0,
        ranks=ranks.gather(own),
    )
    _write_result(result, session.folder)
    if reason == "time_limit" and progress.step == decided.progress.step:
        logger.warning("The time limit came before a single update ended. Give the job more time.")
    return result


def _write_result(result: RunResult, folder: RunFolder) -> None:
    if folder.is_keeper:
        write_atomically(folder.path / RESULT_FILE, json_bytes(result.to_json()))
        # A STOP that came while the run was stopping for preemption is left for the requeued job.
        if result.stop_reason in (None, "stop_file"):
            (folder.path / STOP_FILE).unlink(missing_ok=True)


def _summary(result: RunResult, decided: Decided) -> str:
    run = decided.settings.run
    if result.status == "stopped":
        stopped = f"Stopped ({result.stop_reason}) after {result.steps} updates."
        if run.save_only_model and result.steps:
            return f"{stopped} With --save_only_model its checkpoint can't be resumed."
        command = "The same command" if run.resume == "auto" else "With --resume auto, the same command"
        return f"{stopped} {command} continues the run."
    if result.status == "diverged":
        return (
            f"The run diverged: its last updates, up to {result.steps}, had gradients that weren't finite.\n"
            "Fix: lower --learning_rate or use a wider --dtype, and add --resume never."
        )
    if result.status == "failed_gate":
        return (
            f"The run failed its gate: the eval loss is {result.eval_loss},"
            f" and --max_eval_loss is {run.max_eval_loss}."
        )
    skipped = f", {result.skipped_updates} of them skipped," if result.skipped_updates else ""
    saved = "adapter" if decided.lora_config else "model"
    return (
        f"Finished {result.steps} updates{skipped} in {result.train_seconds:,.0f} s"
        f" at {result.tokens_per_s:,.0f} tokens/s. The {saved} is in {run.output_dir}."
    )
