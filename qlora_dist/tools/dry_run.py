"""What can be checked with no device and no weights, such as on a login node. It leaves the tokens in the cache."""

import contextlib
import datetime
from pathlib import Path

from qlora_dist.checkpoint.format import RunRecord, read_run_record
from qlora_dist.checkpoint.migrate import as_begun
from qlora_dist.config.settings import RunSettings, Settings
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.errors import InputError
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.tokenizer import check_framing, inherited_framing, prepare_tokenizer
from qlora_dist.vision.processor import load_image_processor


def tokenise_ahead(settings: Settings, *, may_resume: bool = False) -> tuple[ModelSource, PreparedData]:
    """With `may_resume`, as the run that the same flags would go on with, if there is one."""
    if stored := _stored_run(settings.run) if may_resume else None:
        settings = as_begun(settings, stored.settings, stored.notes.data_rules)
    first_adapter = None
    if settings.adapter.init_adapter:
        # It imports peft, which takes seconds.
        from qlora_dist.training.defaults import open_init_adapter, with_image_size_of

        first_adapter = open_init_adapter(settings)
        settings = with_image_size_of(settings, first_adapter)
    source = open_model(settings.model)
    prepare_tokenizer(source, settings, first_adapter)
    data = prepare_data(
        settings.data,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=shows_progress_bars(),
        objective=settings.objective.objective,
        processor=load_image_processor(source, source.tokenizer, settings.data.max_image_pixels),
        inherited=inherited_framing(source, first_adapter, stored),
    )
    check_framing(source, data)
    return source, data


def _stored_run(run: RunSettings) -> RunRecord | None:
    if run.resume != "auto":
        return None if run.resume == "never" else read_run_record(Path(run.resume).expanduser())
    folder = Path(run.output_dir).expanduser()
    # One that crashed before it logged an update starts anew.
    places = [
        *folder.glob("checkpoint-*"),
        *(it.parent for it in folder.glob("metrics.jsonl") if it.stat().st_size),
    ]
    return next(filter(None, map(_whole_record, places)), None)


def _whole_record(folder: Path) -> RunRecord | None:
    with contextlib.suppress(InputError):  # The run itself deals with a damaged checkpoint.
        return read_run_record(folder)
    return None


def check_ahead(settings: Settings, source: ModelSource, data: PreparedData) -> None:
    """Refuse what training would, as far as that doesn't depend on the hardware."""
    import torch

    from qlora_dist.config.settings import check_strategy_support
    from qlora_dist.eval.eval_set import EvalSet
    from qlora_dist.models.lora import lora_config
    from qlora_dist.models.skeleton import build_empty_model
    from qlora_dist.training.callbacks import refuse_missing_trackers
    from qlora_dist.training.intervals import refuse_idle_flags, validate_best_model_metric

    if settings.parallel.strategy != "auto":
        check_strategy_support(settings, settings.parallel.strategy)
    refuse_missing_trackers(settings.run.trackers)
    validate_best_model_metric(settings)
    refuse_idle_flags(settings, has_eval=data.eval is not None)
    if data.eval is not None and settings.evaluation.metrics:
        EvalSet.of(settings.evaluation, data, data.eval, source.tokenizer, {})
    if not (settings.adapter.is_full_finetune or settings.adapter.init_adapter):
        lora_config(
            build_empty_model(source.config, torch.float32, settings.model.trust_remote_code),
            settings.adapter,
        )
