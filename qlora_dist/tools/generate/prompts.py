"""The prompts of `generate`, with any choices. All are encoded before the weights load, so a bad row costs nothing."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.choices import parse_choices
from qlora_dist.config.commands import DecodingSettings, PromptSettings
from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.framing import select_prompt_format, source_formats
from qlora_dist.data.generated_rows import PromptRow, expected_answer, read_formatted_prompts, training_prompt
from qlora_dist.data.images import ImageIndex, decode_with_images
from qlora_dist.data.parse.columns import ColumnUsage, unsupported_media_error
from qlora_dist.data.parse.images import without_embedded_files
from qlora_dist.data.parse.shapes import RowSchema
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.prepare import image_rules
from qlora_dist.data.render.choices import (
    ChoiceEncoder,
    ChoicePrompt,
    Choices,
    answers_are_letters,
    find_choice,
    read_label,
    with_choices_column,
)
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat, PromptRenderer
from qlora_dist.engine.inference import trained_prompt_format
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import EvalPrompt, Metric, validate_metrics
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)


_FLAGS_OF_DECODING = ("num_samples", "temperature", "json_schema", "max_new_tokens")


def choices_to_answer_with(subject: InferenceModel, wanted: DecodingSettings) -> Choices | None:
    """The flag's choices or, by default, the run's. None if the answers are generated."""
    is_inherited = wanted.choices is None
    of_run = subject.record.settings.get("choices") if subject.record else None
    if not (asked := parse_choices(of_run if is_inherited else wanted.choices)):
        return None
    for name in _FLAGS_OF_DECODING:
        if getattr(wanted, name) != getattr(DecodingSettings, name):
            whose = "the run's " * is_inherited
            raise InputError(
                f"--{name} is for answers that are generated, and {whose}--choices only picks among its own.",
                "Remove it, or give --choices none.",
            )
    known = subject.known_choices
    if is_inherited:
        logger.info("Each answer is one of the run's choices. --choices none generates text instead.")
    elif asked.labels:
        return Choices(list(asked.labels))
    elif asked.column and not (known and known.column):
        return Choices(column=asked.column)
    if known is None:
        raise InputError(
            "--choices auto takes the labels that a run has stored, and this model has none.",
            "List them, like --choices [billing,refund].",
        )
    return dataclasses.replace(known, column=asked.column or known.column)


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
        self, subject: InferenceModel, asked: PromptSettings, date: str, choices: Choices | None
    ) -> None:
        self.tokenizer = subject.tokenizer()
        formats = [
            with_choices_column(it, choices.column if choices else None)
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
        self.choices = choices
        self.choice_prompts = self._encode_choices(choices, subject) if choices else []
        """Each prompt with its choices. Empty if the answers are generated."""
        known = None if choices else subject.known_choices
        self.learned_labels = {it.strip() for it in known.labels} if known else set()
        """What generated answers should be among, if the run's were labels."""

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

    def _encode_choices(self, choices: Choices, subject: InferenceModel) -> list[ChoicePrompt]:
        encoder, encoded, context = ChoiceEncoder(), [], subject.source.context_length
        known = subject.known_choices
        try:
            if choices.column and not (known and known.column):
                are_letters = answers_are_letters(choices.column, self._answered_rows())
                choices = dataclasses.replace(choices, are_letters=are_letters)
            for prompt in self.prompts:
                renderer = self.renderer(prompt)
                values, shape, style = renderer.prompt_as_row(prompt.given)
                if choices.column and not prompt.row:
                    raise BadRow(
                        f"--choices names the column {choices.column!r}, and only the rows of --dataset have any.",
                        "List this prompt's, like --choices [A,B,C]; or give --choices none.",
                    )
                names = choices.of_row(ColumnUsage.from_row(values), shape)
                own = encoder.encode(renderer, values, shape, style, prompt.ids, names)
                if context and own.longest > context:
                    raise BadRow(
                        f"With a choice it has {own.longest:,} tokens, and the model's context is {context:,}.",
                        "Shorten it.",
                    )
                encoded.append(own)
        except BadRow as bad:
            raise InputError(f"Prompt {len(encoded) + 1}: {bad.cause}", bad.fix) from None
        return encoded

    def _answered_rows(self) -> Iterator[tuple[ColumnUsage, RowSchema, str]]:
        for prompt in self.prompts:
            renderer = self.renderer(prompt)
            values, shape, style = renderer.prompt_as_row(prompt.given)
            usage = ColumnUsage.from_row(values)
            # An index is a letter to the model, however the options are counted.
            is_index = isinstance(usage.get(shape.answer or ""), int)
            counted = dataclasses.replace(shape, index_base=0) if is_index else shape
            label = None
            with suppress(BadRow):
                label = prompt.row and read_label(renderer, usage, counted, style)
            if label:
                yield usage, shape, label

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

    def eval_prompts(self, metrics: list[Metric]) -> list[EvalPrompt]:
        """What each prompt's samples are scored against. Refuses metrics that can't work on these rows."""
        built_in = next((it.name for it in metrics if not it.function), None)
        found = []
        for number, prompt in enumerate(self.prompts, start=1):
            renderer = self.renderer(prompt)
            expected, closing = expected_answer(renderer, self.tokenizer, prompt.given, self._image_index)
            if choices := self.choice_prompts:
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
    run = trained_prompt_format(subject.record, tokenizer)
    run = run if subject.record else dataclasses.replace(run, date=date)
    formats = source_formats(run)
    if asked.system_prompt is None and asked.messages and asked.messages[0].get("role") == "system":
        # As in the saved template, a request's own goes over the run's.
        formats = [dataclasses.replace(it, system_prompt=None, drop_system_message=False) for it in formats]
    return with_prompt_flags(formats, asked)


def with_prompt_flags(formats: Sequence[PromptFormat], asked: PromptSettings) -> list[PromptFormat]:
    """The formats, with what the flags say of the system prompt, the template's variables and the columns."""
    return [
        dataclasses.replace(
            own.with_overrides(asked.system_prompt, asked.chat_template_kwargs),
            prompt_column=asked.prompt_column or own.prompt_column,
            ignore_columns=own.ignore_columns + split_comma_list(asked.ignore_columns),
        )
        for own in formats
    ]


def dataset_settings(asked: PromptSettings) -> DataSettings:
    """How the files of --dataset are read."""
    assert asked.dataset is not None
    return DataSettings(dataset=asked.dataset, **{it: getattr(asked, it) for it in FILE_READING_FLAGS})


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
        prompts += read_formatted_prompts(dataset_settings(asked), formats, image_index)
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
