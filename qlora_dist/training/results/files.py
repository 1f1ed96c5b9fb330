"""The files that a run writes when it ends."""

import datetime
import logging
from pathlib import Path

from qlora_dist.checkpoint import final
from qlora_dist.checkpoint.folder import RESULT_FILE, RunFolder, partial_path
from qlora_dist.config.settings import Settings
from qlora_dist.data.render.serving import check_saved_tokenizer
from qlora_dist.model.skeleton import text_only_class
from qlora_dist.model.towers import towers_of
from qlora_dist.model.weights.companions import copy_companions
from qlora_dist.model.weights.save import save_configs, save_tokenizer
from qlora_dist.reporting.model_card import CARD_FILE, Wrapper, model_card
from qlora_dist.reporting.report import REPORT_FILE, Report
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime.files import json_bytes, write_atomically, write_durably
from qlora_dist.runtime.stop import STOP_FILE
from qlora_dist.training.prepare import DataPlan, ModelPlan
from qlora_dist.training.trainer import Trainer

logger = logging.getLogger(__name__)


def write_model(
    trainer: Trainer, model: ModelPlan, settings: Settings, result: RunResult, target: Path | None
) -> None:
    """The adapter or the whole model, with its tokenizer and card. Ranks with no `target` only help to gather."""
    strategy = trainer.engine.strategy
    trainable = trainer.checkpoints.trainable
    examples = trainer.data.examples
    blueprint = model.blueprint
    if blueprint.lora_config:
        final.write_adapter(target, strategy, trainable, blueprint.lora_config)
    else:
        final.write_whole_model(target, strategy, trainable, blueprint, model.reader)
        if target:
            save_configs(target, blueprint.bare, model.source, examples.prompt_format.stop_token_ids)
    if target:
        save_tokenizer(target, model.source.tokenizer, examples.prompt_format.chat_template)
        if not blueprint.lora_config:
            copy_companions(
                target, model.source, model.source.tokenizer, examples.prompt_format.chat_template
            )
        wrapper = _describe_wrapper(model)
        write_durably(target / CARD_FILE, model_card(settings, result, len(examples.train), wrapper))
        if wrapper and blueprint.lora_config:
            logger.info(wrapper.advice)


def _describe_wrapper(model: ModelPlan) -> Wrapper | None:
    bare = model.blueprint.bare
    if not towers_of(bare).paths:
        return None
    rows = model.blueprint.vocab_size
    is_grown = rows > model.source.config.get_text_config().vocab_size
    return Wrapper(type(bare).__name__, text_only_class(bare.config), rows if is_grown else None)


def check_tokenizer(model: ModelPlan, data: DataPlan, folder: Path) -> list[str]:
    """Compare the tokenizer that `write_model` saved with the trained ids. Returns the warnings that it logged."""
    mismatch = check_saved_tokenizer(
        folder,
        data.examples.specimens,
        model.source.tokenizer,
        datetime.date.fromisoformat(data.examples.prompt_format.date),
        trust_remote_code=model.source.settings.trust_remote_code,
    )
    return [mismatch] if mismatch else []


def write_report(report: Report, folder: Path) -> None:
    path = folder / REPORT_FILE
    try:
        write_atomically(path, report.to_html())
    except OSError as error:
        # It is larger than many a checkpoint, and must not cost the run its result.
        for stale in (path, partial_path(path)):
            stale.unlink(missing_ok=True)
        logger.warning(f"There is no report: can't write {path} ({error.strerror}).")


def write_result(result: RunResult, folder: RunFolder) -> None:
    if folder.is_writer:
        write_atomically(folder.path / RESULT_FILE, json_bytes(result.to_json()))
        # A STOP that came while the run was stopping for preemption is left for the requeued job.
        if result.stop_reason in (None, "stop_file"):
            (folder.path / STOP_FILE).unlink(missing_ok=True)
