"""The prompts of `generate`. All are read and encoded before the weights load, so a bad row costs nothing."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.commands import PromptSettings
from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.framing import select_prompt_format, source_formats
from qlora_dist.data.generated_rows import PromptRow, expected_answer, read_formatted_prompts, training_prompt
from qlora_dist.data.images import ImageIndex, decode_with_images
from qlora_dist.data.parse.columns import unsupported_media_error
from qlora_dist.data.parse.images import without_embedded_files
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.prepare import image_rules
from qlora_dist.data.render.choices import ChoicePrompt, find_choice, with_choices_column
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat, PromptRenderer
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import EvalPrompt, Metric, validate_metrics
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import load_image_processor


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's tokens, with the row and the format that they were made from."""

    ids: list[int]
    row: dict[str, object]
    given: Prompt
    format: PromptFormat


class PromptSet:
    """A job's prompts, in the run's format. `date` is what a template is told if there is no run."""

    def __init__(
        self, subject: InferenceModel, asked: PromptSettings, date: str, choices_column: str | None = None
    ) -> None:
        self.tokenizer = subject.tokenizer()
        formats = [
            with_choices_column(it, choices_column)
            for it in _prompt_formats(subject, self.tokenizer, asked, date)
        ]
        self.stop_token_ids = formats[0].stop_token_ids
        recorded = subject.record.settings if subject.record else {}
        self.max_image_pixels = asked.max_image_pixels or recorded.get("max_image_pixels")
        processor = load_image_processor(subject.source, self.tokenizer, self.max_image_pixels)
        reading = DataSettings(
            dataset="-", fetch_images=asked.fetch_images, box_units=recorded.get("box_units")
        )
        self._image_index = index = ImageIndex(image_rules(processor, reading)) if processor else None
        self.prompts = _encode_prompts(asked, formats, self.tokenizer, subject.source.context_length, index)
        self.images = ImageSource(index.images, processor) if processor and index and index.images else None

    def text(self, prompt: EncodedPrompt) -> str:
        """The prompt as the model sees it."""
        return decode_with_images(self.tokenizer, prompt.ids)

    def renderer(self, prompt: EncodedPrompt) -> PromptRenderer:
        return prompt.format.renderer(self.tokenizer, self._image_index)

    def training_prompts(self) -> list[dict[str, object]]:
        """Each prompt's columns in a row for `sft`."""
        return [
            training_prompt(self.renderer(it), it.given, self._image_index)
            or {"prompt": self.text(it).removeprefix(self.tokenizer.bos_token or "")}
            for it in self.prompts
        ]

    def _expected_choice(
        self, prompt: EncodedPrompt, number: int, expected: str | None, own: ChoicePrompt, metric: str | None
    ) -> str | None:
        """The choice that a row's answer names. A number that could be an index counts if it is a choice as typed."""
        values, shape, _ = self.renderer(prompt).prompt_as_row(prompt.given)
        if expected is None:
            typed = values.get(shape.answer) if shape.answer else None
            return None if typed is None else find_choice(str(typed), own.names)
        if (choice := find_choice(expected, own.names)) is None and metric:
            raise InputError(
                f"The answer {expected[:80]!r} of prompt {number} is none of its choices, such as {own.names[0]!r}.",
                f"Write it as its choice is written, or leave out --eval_metric {metric}.",
            )
        return choice or expected

    def eval_prompts(self, metrics: list[Metric], choices: Sequence[ChoicePrompt] = ()) -> list[EvalPrompt]:
        """What each prompt's samples are scored against. Refuses metrics that can't work on these rows."""
        built_in = next((it.name for it in metrics if not it.function), None)
        found = []
        for number, prompt in enumerate(self.prompts, start=1):
            renderer = self.renderer(prompt)
            expected, closing = expected_answer(renderer, self.tokenizer, prompt.given, self._image_index)
            if choices:
                expected = self._expected_choice(prompt, number, expected, choices[number - 1], built_in)
            if expected is None and built_in:
                raise InputError(
                    f"{built_in} compares with a row's own answer, and prompt {number} has none that is certain.",
                    "Give each row an answer, and an option's as its letter; or give a function that checks a"
                    " completion, as --eval_metric FILE.py:FUNCTION.",
                )
            if expected is None:  # A lone closing tag tells a metric that the prompt opened the reasoning.
                expected = "</think>" * self.text(prompt).rstrip().endswith("<think>")
            found.append(EvalPrompt(f"prompt {number}", prompt.row, prompt.ids, expected, 0, closing))
        validate_metrics(metrics, found)
        return found


def _prompt_formats(
    subject: InferenceModel, tokenizer: PreTrainedTokenizerBase, asked: PromptSettings, date: str
) -> list[PromptFormat]:
    run = (
        PromptFormat.from_json(subject.record.prompt_format)
        if subject.record
        else dataclasses.replace(PromptFormat.default(tokenizer), date=date)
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
) -> list[EncodedPrompt]:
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
        encoded.append(EncodedPrompt(ids, without_embedded_files(read.row), read.prompt, prompt_format))
    if not encoded:
        raise InputError("--dataset has no rows.", "Check its path and split.")
    return encoded


def _with_image_markers(prompt: Prompt, asked: PromptSettings, image_index: ImageIndex | None) -> Prompt:
    """--prompt or --messages, with a mark for each image."""
    if image_index is None and asked.image:
        raise unsupported_media_error("--image gives", "image", "Or leave it out.")
    if image_index is None:
        return prompt
    row = {"prompt": prompt, **({"images": asked.image} if asked.image else {})}
    return cast(Prompt, image_index.mark_row_images(row, ["prompt"], (), Path.cwd())["prompt"])
