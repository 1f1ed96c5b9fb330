"""The answers that a row may be given, and the tokens of each, as training would have them for its answer."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.conversation import (
    Conversation,
    completion_as_text,
    find_options,
    read_completion,
    read_conversation,
)
from qlora_dist.data.parse.messages import REASONING_KEYS
from qlora_dist.data.parse.shapes import RowSchema, option_columns, read_choice_options
from qlora_dist.data.parse.values import BadRow, by_column_key, column_key
from qlora_dist.data.render.prompt_format import PromptFormat, PromptRenderer
from qlora_dist.data.render.template import probe_text
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer, format_columns, strip_endings

_PROBE = probe_text("choice")
# No more of a prompt than this can change the tokens that follow it.
_CONTEXT_CHARACTERS = 24
_ENCODINGS_KEPT = 64


@dataclass(frozen=True)
class Choices:
    """--choices, as the data has resolved it. A run stores it."""

    labels: list[str] = field(default_factory=list)
    column: str | None = None
    are_letters: bool = True
    """Whether options that the prompt shows with letters are answered by those, and not by their texts."""

    @classmethod
    def of_answers(cls, answers: Iterable[str]) -> "Choices":
        """The distinct answers, sorted. Of those that differ only by case or spaces, the first stands for all."""
        first: dict[str, str] = {}
        for answer in answers:
            first.setdefault(label_key(answer), answer)
        return cls(sorted(first.values()))

    def of_row(self, usage: ColumnUsage, shape: RowSchema) -> Collection[str]:
        """The row's choices, in their order."""
        if self.column is None:
            return self._label_set
        key = column_key(self.column)
        row = by_column_key(usage.row)
        if key not in row:
            raise BadRow(
                f"--choices names the column {self.column!r}, and the row has only {list(usage.row)[:30]}.",
                "Add that column or, if the name is yours, correct it. A list of answers is like [billing,refund].",
            )
        options = read_choice_options(row, (key,))
        if options is None:
            raise BadRow(
                f"The column {self.column!r} holds no list of choices.",
                'Write it like ["billing", "refund"].',
            )
        shown = find_options(usage, shape) if self.are_letters else None
        if shown and shown.columns == (key,):
            return options.letters
        return dict.fromkeys(filter(None, options.texts))

    @cached_property
    def _label_set(self) -> Mapping[str, None]:
        return dict.fromkeys(self.labels)


@dataclass(frozen=True)
class ChoicePrompt:
    """A prompt's tokens, with those of each answer that it may get."""

    ids: list[int]
    names: Sequence[str]
    choices: Sequence[tuple[int, ...]]
    """For each name its tokens, up to the end of the turn."""

    @property
    def longest(self) -> int:
        """The tokens that are computed of the prompt with its longest choice."""
        return len(self.ids) + max(map(len, self.choices)) - 1

    @property
    def tokens(self) -> int:
        """Those of the prompt and all its choices."""
        return len(self.ids) + sum(map(len, self.choices))


def with_choices_column(prompt_format: PromptFormat, column: str | None) -> PromptFormat:
    """Leaves the column of --choices out on purpose, unless the prompt shows it."""
    ignored, hints = prompt_format.ignore_columns, prompt_format.hints
    if column is None or column in ignored:
        return prompt_format
    key = column_key(column)
    is_shown = option_columns((key,)) or key in (*hints.listed_columns(), *hints.format_fields)
    return prompt_format if is_shown else replace(prompt_format, ignore_columns=[*ignored, column])


def read_label(renderer: PromptRenderer, usage: ColumnUsage, shape: RowSchema, style: str) -> str | None:
    """The text of a row's last answer. It is empty if there is none, and None if it is more than a text."""
    if not shape.has_prompt:
        return None
    if style == "chat":
        conversation = read_conversation(usage, shape, None, "", drops_system=False)
        learned = [it for it, learn in zip(conversation.messages, conversation.learn, strict=True) if learn]
        if learned and any(learned[-1].get(key) for key in ("tool_calls", *REASONING_KEYS)):
            return None
        label = learned[-1]["content"] if learned else ""
    else:
        label = completion_as_text(read_completion(usage, shape, format_columns(style)), shape.answer)
    label = strip_endings(label, renderer.text.endings)
    return label if label.strip() else ""


class ChoiceEncoder:
    """Tokenises choices. Most rows have the same ones in the same place, so the last few results are kept."""

    def __init__(self) -> None:
        self._encode = lru_cache(_ENCODINGS_KEPT)(_encode_choices)

    def encode(
        self,
        renderer: PromptRenderer,
        values: Mapping[str, object],
        shape: RowSchema,
        style: str,
        prompt: list[int],
        names: Collection[str],
    ) -> ChoicePrompt:
        """Joins a row's tokenised `prompt` with its choices."""
        if shape.kind == "token ids":
            raise BadRow("--choices can't follow a prompt of token ids.", "Give the text, or --choices none.")
        usage = ColumnUsage.from_row(values)  # Copied, since rendering a prompt takes the answer out.
        context, before, after = _text_around_answer(
            renderer, ColumnUsage(usage.row, usage.ignored), shape, style
        )
        encoded = self._encode(renderer.vocabulary, tuple(names), context, before, after, style == "raw")
        return ChoicePrompt(prompt, *encoded)


def _text_around_answer(
    renderer: PromptRenderer, values: dict[str, object], shape: RowSchema, style: str
) -> tuple[str, str, str]:
    """The prompt's end, and what is learned before and after an answer's own text."""
    prompt, asked = renderer.render_prompt(values, shape, style, Counter())
    context = prompt.text[-_CONTEXT_CHARACTERS:]
    if asked is None:
        closing = renderer.text.text_around_completion(values, shape, style)[1] if shape.answer else ""
        has_end = closing.rstrip().endswith(renderer.text.endings)
        return context, "", closing.rstrip() if has_end else closing + renderer.vocabulary.eos
    answered = Conversation(
        [*asked.messages, {"role": "assistant", "content": _PROBE}],
        [*[False] * len(asked.messages), True],
        [],
        asked.tools,
        asked.variables,
    )
    masker = renderer.chat.masker_for_row(has_tools=bool(asked.tools), variables=asked.variables)
    whole = masker.render_examples(answered, answers_only=True, notes=Counter())[-1]
    before, _, after = whole.text[slice(*whole.supervised[-1])].partition(_PROBE)
    return context, before, after


def _encode_choices(
    vocabulary: SpanTokenizer, names: tuple[str, ...], context: str, before: str, after: str, is_raw: bool
) -> tuple[tuple[str, ...], list[tuple[int, ...]]]:
    """Returns the names, for the rows to share, and the tokens of each."""
    escape = str if is_raw else vocabulary.escape_special_tokens
    tokens = vocabulary.encode([RenderedText.of_answer(context, before + escape(it) + after) for it in names])
    bounds = tokens.lengths.cumsum()[:-1]
    pairs = zip(np.split(tokens.ids, bounds), np.split(tokens.mask, bounds), strict=True)
    choices = [tuple(ids[mask].tolist()) for ids, mask in pairs]
    first: dict[tuple[int, ...], str] = {}
    for name, ids in zip(names, choices, strict=True):
        if first.setdefault(ids, name) != name:
            raise BadRow(
                f"The tokenizer gives the choices {first[ids]!r} and {name!r} the same tokens.",
                "Rename one of them.",
            )
    return names, choices


def label_key(label: str) -> str:
    """What labels that differ only by case or spaces have in common."""
    return _composed("".join(label.split()).casefold())


def _composed(text: str) -> str:
    """One spelling for an accent, which macOS writes as a character of its own."""
    return unicodedata.normalize("NFC", text)


def find_choice(label: str, choices: Collection[str]) -> str | None:
    """The choice that a row's answer spells, if there is just one."""
    if label in choices:
        return label
    key = label_key(label)
    alike = [it for it in choices if label_key(it) == key]
    alike = [it for it in alike if _composed(it.strip()) == _composed(label.strip())] or alike
    return alike[0] if len(alike) == 1 else None


def answers_are_letters(column: str, answered: Iterable[tuple[ColumnUsage, RowSchema, str]]) -> bool:
    """Whether most of these rows' answers are letters of their options. True if there are no rows."""
    lettered = Choices(column=column)
    votes = [label.strip() in lettered.of_row(usage, shape) for usage, shape, label in answered]
    return 2 * sum(votes) >= len(votes)
