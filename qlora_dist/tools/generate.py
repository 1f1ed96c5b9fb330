"""`generate`: completions of prompts, in the run's own chat template and up to its own stop tokens."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.commands import DecodingSettings, GenerateModelSettings, PromptSettings
from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.file_plan import PromptRow
from qlora_dist.data.framing import read_formatted_prompts, select_prompt_format, source_formats
from qlora_dist.data.images import ImageIndex, decode_with_images
from qlora_dist.data.parse.columns import unsupported_media_error
from qlora_dist.data.parse.images import without_embedded_files
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.prepare import image_rules
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat
from qlora_dist.distributed.ranks import init_distributed_ranks
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import merge_output_columns
from qlora_dist.generation.decode import completion_text
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.memory.planner import DataLengths
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)

# For each rank. Sorting so many makes good batches, and the first answers still come soon.
_GENERATED_TOGETHER = 512


@dataclass(frozen=True)
class GeneratedAnswer:
    """One result of `generate`."""

    prompt: str
    """As the model saw it."""
    answer: str
    stopped: bool
    """Whether the model ended its turn, and wasn't cut off."""
    row: dict[str, object]
    """The columns of its row in --dataset."""

    def to_json(self) -> dict[str, object]:
        return merge_output_columns(
            self.row, {"prompt": self.prompt, "answer": self.answer, "stopped": self.stopped}
        )


def run_generation(
    model: GenerateModelSettings,
    asked: PromptSettings,
    wanted: DecodingSettings,
    goes_on: Callable[[], bool] = lambda: True,
) -> Iterator[GeneratedAnswer]:
    """Yields the completions in the prompts' order, on every rank, until `goes_on` is false on any."""
    # Only the layout counts: that of the flag, or else the launcher's.
    layout = settings_from_keywords({"base_model": "-", "dataset": "-", "strategy": model.strategy}).settings
    with init_distributed_ranks(
        hang_minutes=layout.parallel.hang_minutes, needs_group=layout.parallel.offload
    ) as ranks:
        with ranks.local_main_first():
            subject = open_inference_model(
                model.adapter, model.base_model, model.revision, model.trust_remote_code
            )
        planner = ModelPlanner.for_inference(
            subject, ranks, model.quantization or subject.quantization, model.dtype
        )
        meta_model = planner.build()
        tokenizer = subject.tokenizer()
        formats = _prompt_formats(subject, tokenizer, asked)
        pixels = asked.max_image_pixels or (
            subject.record.settings.get("max_image_pixels") if subject.record else None
        )
        with ranks.local_main_first():
            processor = load_image_processor(subject.source, tokenizer, pixels)
            units = subject.record.settings.get("box_units") if subject.record else None
            reading = DataSettings(dataset="-", fetch_images=asked.fetch_images, box_units=units)
            image_index = ImageIndex(image_rules(processor, reading)) if processor else None
            prompts, rows = _encode_prompts(
                asked, formats, tokenizer, subject.source.context_length, image_index
            )
        images = (
            ImageSource(image_index.images, processor)
            if processor and image_index and image_index.images
            else None
        )
        if len(set(ranks.gather(hash(tuple(map(tuple, prompts)))))) > 1:
            raise InputError("The ranks see different prompts.", "Give every node the same files.")
        longest = max(map(len, prompts))
        # Nearly all passes take one token of each row.
        plan = plan_inference(layout, planner, meta_model, DataLengths(longest, longest, mean=1), images)
        plan.plan_decoding(formats[0].stop_token_ids, longest + wanted.max_new_tokens)
        assert plan.decoding
        plan.decoding = plan.decoding.with_at_most(min(len(prompts), wanted.batch_size or sys.maxsize))
        engine = load_engine(plan)

        together = min(_GENERATED_TOGETHER, 4 * plan.decoding.limit.rows) * ranks.world_size
        seeds = sample_seeds(wanted.seed, prompts)
        cut_off = 0
        for start in range(0, len(prompts), together):
            if ranks.max(not goes_on())[0]:
                break
            numbers = range(start, min(start + together, len(prompts)))
            requests = [
                Request(prompts[it], wanted.max_new_tokens, wanted.temperature, wanted.top_p, seeds[it])
                for it in numbers
            ]
            with ranks.watchdog.expecting_progress():
                engine.sample(requests)
            for number, request in zip(numbers, requests, strict=True):
                stopped = request.finish_reason == "stop"
                cut_off += not stopped
                text = completion_text(tokenizer, request)
                yield GeneratedAnswer(
                    decode_with_images(tokenizer, prompts[number]), text, stopped, rows[number]
                )
        engine.close()
    if cut_off:
        logger.warning(
            f"{cut_off} completion(s) reached --max_new_tokens or the context's end before a stop token."
        )


def _prompt_formats(
    subject: InferenceModel, tokenizer: PreTrainedTokenizerBase, asked: PromptSettings
) -> list[PromptFormat]:
    run = (
        PromptFormat.from_json(subject.record.prompt_format)
        if subject.record
        else PromptFormat.default(tokenizer)
    )
    formats = source_formats(run)
    if asked.system_prompt is None and asked.messages and asked.messages[0].get("role") == "system":
        # As in the saved template, a request's own goes over the run's.
        formats = [dataclasses.replace(it, system_prompt=None, drop_system_message=False) for it in formats]
    return [
        dataclasses.replace(
            own.with_overrides(asked.system_prompt, asked.chat_template_kwargs),
            prompt_column=asked.prompt_column or own.prompt_column,
            ignore_columns=own.ignore_columns + split_comma_list(asked.ignore_columns),
        )
        for own in formats
    ]


def _encode_prompts(
    asked: PromptSettings,
    formats: list[PromptFormat],
    tokenizer: PreTrainedTokenizerBase,
    context: int | None,
    image_index: ImageIndex | None,
) -> tuple[list[list[int]], list[dict[str, object]]]:
    """The prompts' tokens, with their rows. All are encoded before the weights load, so a bad row costs nothing."""
    given: list[Prompt] = [it for it in (asked.prompt, asked.messages) if it is not None]
    prompts = [
        (select_prompt_format(formats, it), PromptRow(_with_image_markers(it, asked, image_index), {}))
        for it in given
    ]
    if asked.dataset is not None:
        prompts += read_formatted_prompts(
            DataSettings(dataset=asked.dataset, **{it: getattr(asked, it) for it in FILE_READING_FLAGS}),
            formats,
            image_index,
        )
    encoded = []
    for number, (prompt_format, read) in enumerate(prompts, start=1):
        try:
            ids = prompt_format.encode_prompt(tokenizer, read.prompt, image_index)
        except BadRow as error:
            raise InputError(f"Prompt {number}: {error.cause}", error.fix) from None
        if not ids:
            raise InputError(f"Prompt {number} is empty.", "Give some text for the model to continue.")
        if context and len(ids) >= context:
            raise InputError(
                f"Prompt {number} has {len(ids):,} tokens, and the model's context is {context:,}.",
                "Shorten it.",
            )
        encoded.append(ids)
    if not encoded:
        raise InputError("--dataset has no rows.", "Check its path and split.")
    return encoded, [without_embedded_files(read.row) for _, read in prompts]


def _with_image_markers(prompt: Prompt, asked: PromptSettings, image_index: ImageIndex | None) -> Prompt:
    """--prompt or --messages, with a mark for each image."""
    if image_index is None and asked.image:
        raise unsupported_media_error("--image gives", "image", "Or leave it out.")
    if image_index is None:
        return prompt
    row = {"prompt": prompt, **({"images": asked.image} if asked.image else {})}
    return cast(Prompt, image_index.mark_row_images(row, ["prompt"], (), Path.cwd())["prompt"])
