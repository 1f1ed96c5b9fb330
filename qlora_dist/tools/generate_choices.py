"""`generate` with --choices: each prompt's likeliest choice, with the probability of each."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from qlora_dist.config.choices import parse_choices
from qlora_dist.config.commands import DecodingSettings
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.shapes import RowSchema
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.choices import (
    ChoiceEncoder,
    ChoicePrompt,
    Choices,
    answers_are_letters,
    read_label,
)
from qlora_dist.engine.choices import choice_probabilities
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.tools.generate_output import Sample
from qlora_dist.tools.generate_prompts import PromptSet

logger = logging.getLogger(__name__)

# For each rank. A kill loses one portion.
_MICRO_BATCHES_IN_PORTION = 16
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
class ChoiceJob:
    """The prompts of a job, each with its choices."""

    choices: Choices
    prompts: list[ChoicePrompt]

    @classmethod
    def of(cls, choices: Choices, prompts: PromptSet, subject: InferenceModel) -> "ChoiceJob":
        """Tokenises all choices, so that a bad row is refused before the weights load."""
        encoder, encoded, context = ChoiceEncoder(), [], subject.source.context_length
        known = subject.known_choices
        try:
            if choices.column and not (known and known.column):
                are_letters = answers_are_letters(choices.column, _answered_rows(prompts))
                choices = dataclasses.replace(choices, are_letters=are_letters)
            for prompt in prompts.prompts:
                renderer = prompts.renderer(prompt)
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
        return cls(choices, encoded)

    def portions(
        self, plan: EnginePlan, first: int, goes_on: Callable[[], bool]
    ) -> Iterator[list[list[Sample]]]:
        """Loads the model if any prompt is left from the `first` on, and yields a portion's answers at a time."""
        if first == len(self.prompts):
            return
        ranks, engine = plan.planner.ranks, load_engine(plan)
        rows_in_micro_batch = (
            plan.step.limit.tokens * len(self.prompts) // sum(it.tokens for it in self.prompts)
        )
        size = _MICRO_BATCHES_IN_PORTION * max(1, rows_in_micro_batch) * ranks.world_size
        for start in range(first, len(self.prompts), size):
            if ranks.max(not goes_on())[0]:
                break
            prompts = self.prompts[start : start + size]
            with ranks.watchdog.expecting_progress():
                found = choice_probabilities(engine, prompts, ranks.watchdog.tick)
            yield [[_likeliest(prompt, own)] for prompt, own in zip(prompts, found, strict=True)]
        engine.close()


def _answered_rows(prompts: PromptSet) -> Iterator[tuple[ColumnUsage, RowSchema, str]]:
    for prompt in prompts.prompts:
        renderer = prompts.renderer(prompt)
        values, shape, style = renderer.prompt_as_row(prompt.given)
        usage = ColumnUsage.from_row(values)
        # An index is a letter to the model, however the options are counted.
        counted = (
            dataclasses.replace(shape, index_base=0)
            if isinstance(usage.get(shape.answer or ""), int)
            else shape
        )
        label = None
        with suppress(BadRow):
            label = prompt.row and read_label(renderer, usage, counted, style)
        if label:
            yield usage, shape, label


def _likeliest(prompt: ChoicePrompt, probabilities: np.ndarray) -> Sample:
    if not np.isfinite(probabilities).all():
        raise ExplainedError(
            "The model's probabilities aren't finite.", "Try a wider --dtype, or an earlier checkpoint."
        )
    named = dict(zip(prompt.names, probabilities.tolist(), strict=True))
    return Sample(0, prompt.names[int(probabilities.argmax())], True, {}, named)
