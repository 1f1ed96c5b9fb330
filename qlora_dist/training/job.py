"""A training job from start to end, however it ends."""

import contextlib
import logging
from pathlib import Path

from qlora_dist.checkpoint import final
from qlora_dist.checkpoint.folder import MODEL_FILES, RESULT_FILE, RunFolder, partial_path
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.config.settings import Settings
from qlora_dist.model.weights.save import save_configs, save_tokenizer
from qlora_dist.reporting.model_card import CARD_FILE, model_card
from qlora_dist.reporting.report import REPORT_FILE, Report
from qlora_dist.reporting.result import RunResult, Status
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import json_bytes, write_atomically, write_durably
from qlora_dist.runtime.stop import STOP_FILE, StopListener, StopRequested
from qlora_dist.training import outcome, samples
from qlora_dist.training.decide import Decided, decide_run
from qlora_dist.training.factory import Ready, build_trainer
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
            logger.info(
                f"This run has ended already, so nothing is trained. {outcome.summary(result, decided)}"
            )
        else:
            with session.ranks.watchdog.expecting_progress():
                result = _train(decided, session)
            logger.log(
                logging.INFO if result.exit_code in (0, 75) else logging.WARNING,
                outcome.summary(result, decided),
            )
        if (session.folder.path / REPORT_FILE).exists():
            logger.info(f"The report is {session.folder.path / REPORT_FILE}")
        launch.record_exit(result.exit_code, result.stop_reason)
    return result


def _train(decided: Decided, session: Session) -> RunResult:
    ranks, folder = session.ranks, session.folder
    try:
        ready = build_trainer(decided, session)
    except StopRequested as stop:
        result = outcome.gather_result("stopped", stop.reason, decided.progress, decided, ranks, held=0)
        return _conclude(result, decided.progress, decided, folder)

    progress, gate = ready.trainer.run.progress, decided.settings.run.max_eval_loss
    status, reason = _run_updates(decided, ready)
    is_complete = status == "finished"
    if is_complete and gate is not None and (progress.eval_loss is None or progress.eval_loss > gate):
        status = "failed_gate"
    held = ready.base_weight_bytes[ranks.rank]
    if is_complete:
        so_far = outcome.gather_result(status, reason, progress, decided, ranks, held)
        final.publish(folder, lambda target: _write_model(target, decided, ready, so_far))
        # The model is safe by now, so a stop costs only these answers.
        with contextlib.suppress(StopRequested):
            for sample, answer in zip(decided.samples, _answer_samples(decided, ready, "after"), strict=True):
                sample.after = answer
    return _conclude(
        outcome.gather_result(status, reason, progress, decided, ranks, held), progress, decided, folder
    )


def _run_updates(decided: Decided, ready: Ready) -> tuple[Status, str | None]:
    trainer, run = ready.trainer, ready.trainer.run
    try:
        _note_first_answers(decided, ready)
        run.start_clock()
        if run.evaluation_is_due and decided.earlier.checkpoint:
            run.evaluate()  # The stop came in the middle of it.
            run.count_time()
        if run.progress.step < run.cadence.total_steps:
            trainer.train()
    except StopRequested as stop:
        trainer.end_early()
        run.save()
        return "stopped", stop.reason
    except Diverged:
        trainer.end_early()
        return "diverged", None
    finally:
        run.count_time()
    return "finished", None


def _note_first_answers(decided: Decided, ready: Ready) -> None:
    if decided.earlier.checkpoint:
        samples.recall_first_answers(decided.samples, decided.earlier.checkpoint)
    else:
        for sample, answer in zip(decided.samples, _answer_samples(decided, ready, "before"), strict=True):
            sample.before = answer
    if decided.samples:
        files = ready.trainer.run.checkpoints.constant_files
        files[samples.ANSWERS_FILE] = samples.first_answers_bytes(decided.samples)


def _answer_samples(decided: Decided, ready: Ready, when: str) -> list[list[int]]:
    if not decided.samples:
        return []
    logger.info(f"Answering {len(decided.samples)} held-out prompt(s) {when} training, for the report.")
    run, prompts = ready.trainer.run, [sample.prompt for sample in decided.samples]
    room = samples.room_to_answer(decided.samples, decided.source.context_length)
    return run.engine.answer(prompts, decided.data.prompt_format.stop_token_ids, room, run.session.agree)


def _write_model(target: Path | None, decided: Decided, ready: Ready, result: RunResult) -> None:
    strategy, prompts = ready.trainer.run.engine.strategy, decided.data.prompt_format
    if decided.lora_config:
        final.write_adapter(target, strategy, ready.trainable, decided.lora_config)
    else:
        final.write_whole_model(target, strategy, ready.trainable, decided.blueprint, decided.reader)
        if target:
            save_configs(target, decided.blueprint.bare, decided.source, prompts.stop_token_ids)
    if target:
        save_tokenizer(target, decided.source.tokenizer, prompts.chat_template)
        write_durably(target / CARD_FILE, model_card(decided.settings, result, len(decided.data.train)))


def _conclude(result: RunResult, progress: Progress, decided: Decided, folder: RunFolder) -> RunResult:
    if folder.is_writer:
        _write_report(outcome.report(result, progress, decided, folder.path), folder.path / REPORT_FILE)
    _write_result(result, folder)
    if result.stop_reason == "time_limit" and progress.step == decided.progress.step:
        logger.warning("The time limit came before a single update ended. Give the job more time.")
    return result


def _write_report(report: Report, path: Path) -> None:
    try:
        write_atomically(path, report.to_html())
    except OSError as error:
        # It is larger than many a checkpoint, and must not cost the run its result.
        for stale in (path, partial_path(path)):
            stale.unlink(missing_ok=True)
        logger.warning(f"There is no report: can't write {path} ({error.strerror}).")


def _write_result(result: RunResult, folder: RunFolder) -> None:
    if folder.is_writer:
        write_atomically(folder.path / RESULT_FILE, json_bytes(result.to_json()))
        # A STOP that came while the run was stopping for preemption is left for the requeued job.
        if result.stop_reason in (None, "stop_file"):
            (folder.path / STOP_FILE).unlink(missing_ok=True)
