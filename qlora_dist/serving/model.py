"""Loads the model that `serve` and `chat` run, as `generate` does but with no prompt at hand."""

import contextlib
import importlib.util
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.commands import InferenceModelSettings
from qlora_dist.config.serving import DEFAULT_MAX_LENGTH, ConversationSettings
from qlora_dist.data.images import ImageInfo
from qlora_dist.distributed.ranks import init_distributed_ranks
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.inference import layout_settings, plan_completions, trained_prompt_format
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.serving.prompts import PromptEncoder
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import load_image_processor

_SIZE_OF_PLANNED_IMAGE = 1024


@dataclass(frozen=True)
class ServedModel:
    """A loaded model, with what turns a conversation into its tokens."""

    engine: EngineCore
    tokenizer: PreTrainedTokenizerBase
    prompts: PromptEncoder
    stop_token_ids: Collection[int]
    has_adapter: bool
    image_store: dict[int, ImageInfo]
    """Where the vision encoder looks images up. It holds only those of the requests that are being decoded."""


@contextlib.contextmanager
def load_served_model(
    model: InferenceModelSettings,
    asked: ConversationSettings,
    *,
    batch_size: int | None = None,
    images: bool = False,
    max_image_pixels: int | None = None,
) -> Iterator[ServedModel]:
    """Loads the model in this one process. `images` also loads its vision encoder, if it has one."""
    layout = layout_settings()
    with init_distributed_ranks(
        hang_minutes=layout.parallel.hang_minutes, needs_group=layout.parallel.offload
    ) as ranks:
        subject = open_inference_model(
            model.adapter, model.base_model, model.revision, model.trust_remote_code
        )
        subject.refuse_reward_model("a conversation")
        planner = ModelPlanner.for_inference(subject, ranks, model.quantization, model.dtype)
        meta_model, tokenizer = planner.build(), subject.tokenizer()
        length = _resolve_max_length(asked.max_length, subject.source.context_length)
        recorded = subject.record.settings if subject.record else {}
        run = trained_prompt_format(subject.record, tokenizer)
        pixels = max_image_pixels or recorded.get("max_image_pixels")
        processor = load_image_processor(subject.source, tokenizer, pixels)
        planned = None
        if processor and images and importlib.util.find_spec("PIL"):
            side = math.isqrt(pixels or _SIZE_OF_PLANNED_IMAGE**2)
            planned = ImageSource({-1: ImageInfo(Path(), *processor.token_layout(side, side)[1:])}, processor)
        prompts = PromptEncoder(
            run,
            asked,
            tokenizer,
            planned.processor if planned else None,
            max_length=length,
            vocab_size=meta_model.vocab_size,
            box_units=recorded.get("box_units"),
        )

        plan = plan_completions(
            layout,
            planner,
            meta_model,
            run.stop_token_ids,
            prompt_tokens=length,
            new_tokens=0,
            batch_size=batch_size,
            images=planned,
        )
        image_store: dict[int, ImageInfo] = {}
        plan.images = ImageSource(image_store, planned.processor) if planned else None
        engine = load_engine(plan)
        assert plan.decoding
        yield ServedModel(engine, tokenizer, prompts, plan.decoding.stops, bool(subject.adapter), image_store)
        engine.close()


def _resolve_max_length(given: int | None, context: int | None) -> int:
    if given and context and given > context:
        raise InputError(f"--max_length is {given:,}, and the model's context is {context:,}.", "Lower it.")
    return given or min(context or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
