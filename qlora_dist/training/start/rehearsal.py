"""What can be checked with no device and no weights, such as on a login node. It leaves the tokens in the cache."""

import datetime

from qlora_dist.config.settings import Settings
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.model.vision.processor import open_processor
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.training.start.tokens import check_framing, inherited_framing, settle_tokenizer


def tokenise_ahead(settings: Settings) -> tuple[ModelSource, PreparedData]:
    first_adapter = None
    if settings.adapter.init_adapter:
        # It imports peft, which takes seconds.
        from qlora_dist.training.start.defaults import open_first_adapter, with_picture_size_of

        first_adapter = open_first_adapter(settings)
        settings = with_picture_size_of(settings, first_adapter)
    source = open_model(settings.model)
    settle_tokenizer(source, settings, first_adapter)
    data = prepare_data(
        settings.data,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=shows_bars(),
        objective=settings.objective.objective,
        processor=open_processor(source, source.tokenizer, settings.data.max_image_pixels),
        inherited=inherited_framing(source, first_adapter),
    )
    check_framing(source, data)
    return source, data


def check_ahead(settings: Settings, source: ModelSource, data: PreparedData) -> None:
    """Refuse what training would, as far as that doesn't depend on the hardware."""
    import torch

    from qlora_dist.config.combinations import refuse_unsupported
    from qlora_dist.model.adapters.lora import lora_config
    from qlora_dist.model.skeleton import build_skeleton
    from qlora_dist.scoring.exam import Exam
    from qlora_dist.training.evaluation import checks
    from qlora_dist.training.trackers import refuse_missing_trackers

    if settings.parallel.strategy != "auto":
        refuse_unsupported(settings, settings.parallel.strategy)
    refuse_missing_trackers(settings.run.trackers)
    checks.refuse_unknown_figure(settings)
    checks.refuse_idle_flags(settings, has_eval=data.eval is not None)
    if data.eval is not None and settings.evaluation.metrics:
        Exam.of(settings.evaluation, data, data.eval, source.tokenizer, {})
    if not (settings.adapter.trains_every_weight or settings.adapter.init_adapter):
        lora_config(
            build_skeleton(source.config, torch.float32, settings.model.trust_remote_code), settings.adapter
        )
