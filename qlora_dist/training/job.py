"""A training job from start to end, however it ends: plans, a trainer, updates, a result."""

import contextlib
import functools
import logging
from collections.abc import Sequence

import torch
from transformers import TrainerCallback

from qlora_dist.checkpoint import final
from qlora_dist.checkpoint.folder import RESULT_FILE
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.written import MODEL_FILES
from qlora_dist.config.settings import Settings
from qlora_dist.planning.leaner import explain_out_of_memory
from qlora_dist.reporting.report import REPORT_FILE
from qlora_dist.reporting.result import RunResult, Status
from qlora_dist.runtime import launch
from qlora_dist.runtime.stop import StopListener, StopRequested
from qlora_dist.training.factory import build_trainer
from qlora_dist.training.prepare import DataPlan, ModelPlan, RunPlan, prepare_run
from qlora_dist.training.results import files, samples
from qlora_dist.training.results.summary import gather_result, make_report, summarise
from qlora_dist.training.session import Session, open_session
from qlora_dist.training.trainer import Diverged, Trainer

logger = logging.getLogger(__name__)


def run_training(
    settings: Settings,
    listener: StopListener,
    callbacks: Sequence[TrainerCallback] = (),
    config_file: str | None = None,
) -> RunResult:
    """Start the run, go on with it, or say that it has ended. Every rank calls this."""
    with open_session(settings, listener, config_file) as session:
        folder = session.folder
        model, data, run = prepare_run(settings, session)
        if run.resume.result:
            result = RunResult.from_json(run.resume.result)
            if folder.find(MODEL_FILES) and not folder.find([RESULT_FILE]):
                files.write_result(result, folder)  # A kill came before this node's copy.
            logger.info(
                f"This run has ended already, so nothing is trained. {summarise(result, run.settings)}"
            )
        else:
            with session.ranks.watchdog.expecting_progress():
                result, progress = _train(model, data, run, session, callbacks)
                if folder.is_writer:
                    report = make_report(result, progress, model, data, run, folder.path)
                    if result.status in ("finished", "failed_gate"):
                        report.data_warnings.extend(files.check_tokenizer(model, data, folder.path))
                    files.write_report(report, folder.path)
                files.write_result(result, folder)
            if result.stop_reason == "time_limit" and progress.step == run.progress.step:
                logger.warning("The time limit came before a single update ended. Give the job more time.")
            is_well = result.status in ("finished", "stopped")
            logger.log(logging.INFO if is_well else logging.WARNING, summarise(result, run.settings))
        if (folder.path / REPORT_FILE).exists():
            logger.info(f"The report is {folder.path / REPORT_FILE}")
        launch.record_exit(result.exit_code, result.stop_reason)
    return result


def _train(
    model: ModelPlan, data: DataPlan, run: RunPlan, session: Session, callbacks: Sequence[TrainerCallback]
) -> tuple[RunResult, Progress]:
    result_of = functools.partial(gather_result, run=run, is_fast=model.blueprint.fast, ranks=session.ranks)
    trainer = None
    try:
        trainer = build_trainer(model, data, run, session, callbacks)
        status, reason = _take_updates(trainer, model, run)
    except StopRequested as stop:
        return result_of("stopped", stop.reason, run.progress, held=0), run.progress
    except torch.OutOfMemoryError as error:
        cause = f"It ran out of memory: {str(error).splitlines()[0]}"
        raise explain_out_of_memory(trainer.step_plan if trainer else run.step, cause) from error

    progress = trainer.progress
    if status == "finished":
        gate = run.settings.run.max_eval_loss
        if gate is not None and (progress.eval_loss is None or progress.eval_loss > gate):
            status = "failed_gate"
        so_far = result_of(status, reason, progress, held=trainer.base_weight_bytes)
        write = functools.partial(files.write_model, trainer, model, run.settings, so_far)
        final.publish(session.folder, write)
        # The model is safe by now, so a stop costs only these answers.
        with contextlib.suppress(StopRequested):
            _answer_samples(trainer, model, "after")
    return result_of(status, reason, progress, held=trainer.base_weight_bytes), progress


def _take_updates(trainer: Trainer, model: ModelPlan, run: RunPlan) -> tuple[Status, str | None]:
    shown = trainer.data.samples
    try:
        if run.resume.checkpoint:
            samples.recall_first_answers(shown, run.resume.checkpoint)
        else:
            _answer_samples(trainer, model, "before")
        if shown:
            trainer.checkpoints.constant_files[samples.ANSWERS_FILE] = samples.first_answers_bytes(shown)
        trainer.train()
    except StopRequested as stop:
        trainer.save()
        return "stopped", stop.reason
    except Diverged:
        return "diverged", None
    return "finished", None


def _answer_samples(trainer: Trainer, model: ModelPlan, when: str) -> None:
    """`when` is before or after."""
    if shown := trainer.data.samples:
        logger.info(f"Answering {len(shown)} held-out prompt(s) {when} training, for the report.")
        stops = trainer.data.examples.prompt_format.stop_token_ids
        room = samples.room_to_answer(shown, model.source.context_length)
        answers = trainer.engine.answer(
            [sample.prompt for sample in shown], stops, room, trainer.session.agree
        )
        for sample, answer in zip(shown, answers, strict=True):
            setattr(sample, when, answer)
