"""Guesses which columns of an unclear file are its prompt and its answer, and suggests the flags for that."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from qlora_dist.data.parse.columns import (
    canonical_name,
    has_trainable_content,
    is_answer_name,
    is_empty,
    is_ignorable_metadata,
    is_image_column,
    is_image_reference,
    is_quality_flag_name,
    is_reasoning_name,
    is_short_value,
    is_significant_name,
    may_be_numeric_input,
    may_leak_answer,
    name_word_pattern,
    snake_case,
)
from qlora_dist.data.parse.conversation import (
    SYSTEM_COLUMNS,
    is_context_column,
    is_label_list_name,
    prompt_columns,
)
from qlora_dist.data.parse.messages import REASONING_KEYS, is_message
from qlora_dist.data.parse.quality import (
    CHOSEN_COLUMNS,
    QUALITY_COLUMNS,
    REJECTED_COLUMNS,
    parse_desirable_label,
)
from qlora_dist.data.parse.shapes import (
    CLASS_LABEL_COLUMNS,
    OPTION_ANSWERS,
    PROMPT_COLUMNS,
    ColumnHints,
    RowSchema,
    option_columns,
)
from qlora_dist.data.parse.values import column_key

_MOST_ANSWERS = 3
_WORDS_IN_NAME = 5
_SHORTEST_DOCUMENT = 200  # characters
_LENGTH_RATIO = 4  # between translations, as of English to Chinese


_QUESTION_NAME = name_word_pattern("question|query|prompt|instruction|problem|request|task|goal|user|ask")
_CONTEXT_NAME = name_word_pattern(
    "evidence|note|hint|fact|snippet|excerpt|source|src|text|body|content|dialog|dialogue|description|input"
    "|title|heading|headline"
)
_PLAIN_ENDING = re.compile(r"_(text|str|string|[a-z]{1,2}|\d+)$")
_ID_OR_URL_NAME = re.compile(r".+_(ids?|url|link)")
_ANSWER_COLUMNS = (*CLASS_LABEL_COLUMNS, *OPTION_ANSWERS)
_CHAT_ONLY = ("history", "chat_template_kwargs", *REASONING_KEYS)
_FEEDBACK = (*REJECTED_COLUMNS, *(name for name in QUALITY_COLUMNS if name not in ("label", "chosen")))
_NO_PROMPT_OR_ANSWER = (*SYSTEM_COLUMNS, "tools", "functions", *_CHAT_ONLY, *_FEEDBACK)


@dataclass(frozen=True)
class FlagSuggestion:
    """One way to read a file: the flags for it, and the condition under which they are right."""

    meaning: str  # a condition, such as "If 'reply' is the answer"
    flags: Mapping[str, object]

    def __str__(self) -> str:
        words = [
            word for name, value in self.flags.items() for word in (f"--{name}", _format_flag_value(value))
        ]
        return f"{self.meaning}: {shlex.join(words)}"

    def with_flags(self, flags: Mapping[str, object]) -> "FlagSuggestion":
        """Returns the suggestion with `flags` in front of its own."""
        return FlagSuggestion(self.meaning, {**flags, **self.flags})


class ColumnRoleGuesser:
    """Guesses each column's role from its name and some values. Suggestions spell names as the file does."""

    def __init__(self, rows: Sequence[Mapping[str, object]], hints: ColumnHints) -> None:
        self._hints = hints
        self._spelled = {column_key(name): name for row in rows for name in row}
        self._values = {
            column: [row[name] for row in rows if not is_empty(row.get(name))]
            for column, name in self._spelled.items()
            if canonical_name(name) not in hints.ignored
        }

    def suggest_without_schema(self) -> Iterator[FlagSuggestion]:
        """Yields readings of a file of no known schema: the answer by its name, and the other texts as prompt."""
        hints = self._hints
        columns = [it for it in self._values if self._has_content(it) and it not in _NO_PROMPT_OR_ANSWER]
        # What every row has is no answer, where other columns make a pair.
        varied = [
            it for it in columns if len(self._values[it]) < 3 or len(set(map(str, self._values[it]))) > 1
        ]
        if len(varied) > 1:
            columns = [it for it in columns if it in varied or self._has_role_by_name(it)]
        texts = [it for it in columns if self._is_text(it)]
        if self._may_hold_nested_rows(max(columns, key=self._median_length, default="")):
            return
        named = [it for it in hints.listed_columns(self._values) if it in self._values]
        free = [it for it in columns if it not in named]
        given = [it for it in (hints.answer and column_key(hints.answer), *CHOSEN_COLUMNS) if it in free]
        # Beside a question, a `query` is its SQL.
        answers = given[:1] or self._answers_by_name(free) or ["query"] * ({"question", "query"} <= set(free))
        quality_flags = [
            it for it in map(column_key, self.quality_flag_columns()) if it in free and not given
        ]
        for answer in dict.fromkeys([*(answers or self._answers_by_position(free)), *quality_flags]):
            others = [it for it in texts if it not in (answer, *answers)]
            others = [it for it in others if not _are_numbered_alike(it, answer)] or others
            prompts = named or self._in_prompt_order(self._safe_for_prompt(others) or others[:1])
            further = self._possible_inputs(columns, prompts, answer) if prompts and not named else []
            if not (answers or named) and self._may_be_translations([*prompts, answer]):
                yield self._suggest_pair(prompts[:1], answer)
            # A number may as well have been computed from the answer, so the texts are also offered alone.
            for added in (further, [it for it in further if self._is_text(it)]):
                if added or (prompts and answer in quality_flags):
                    whole = self._in_prompt_order([it for it in self._values if it in (*prompts, *added)])
                    whole.sort(key=lambda it: it in answers and _is_label_column(answer))
                    yield self._suggest_pair(whole, answer)
            if prompts and answer not in quality_flags:
                yield self._suggest_pair(prompts, answer)
        if texts and not (hints.prompt or hints.answer):
            longest = max(texts, key=self._median_length)
            if len(texts) == 1 or (not answers and self._median_length(longest) > _SHORTEST_DOCUMENT):
                yield self._suggest_corpus(longest)

    def may_lack_header(self) -> bool:
        """Whether the names look like a row: one is a sentence or a number, or is also among its column's values."""
        return any(
            not is_short_value(name, _WORDS_IN_NAME)
            or not any(map(str.isalpha, name))
            or name in self._values.get(column, ())
            for column, name in self._spelled.items()
        )

    def quality_flag_columns(self) -> list[str]:
        """Returns the columns that say yes or no of a row, such as `is_toxic`."""
        return [
            self._spelled[column]
            for column, values in self._values.items()
            if is_quality_flag_name(self._spelled[column])
            and all(parse_desirable_label(column, it) is not None for it in values)
        ]

    def suggest_for_unread(
        self, shape: RowSchema, style: str, lost: Collection[str], *, are_pairs: bool
    ) -> Iterator[FlagSuggestion]:
        """Yields the places that the `lost` columns may have in a file of a known schema."""
        lost = [it for it in self._values if it in map(column_key, lost)]
        if shape.kind == "token ids":
            return
        if shape.kind == "plain text":
            yield from self._suggest_for_plain_text(shape.main, lost)
            return
        if style != "chat" and (chat_only := [it for it in lost if it in _CHAT_ONLY]):
            yield FlagSuggestion(f"To read {self._quote_names(chat_only)}", {"prompt_template": "chat"})
        lost = [
            it for it in lost if it not in _NO_PROMPT_OR_ANSWER and not is_image_reference(self._values[it])
        ]
        own = [it for it in prompt_columns(tuple(self._values), shape) if self._values.get(it)]
        if shape.kind == "Alpaca":
            own += [it for it in ("input", "context") if self._values.get(it) and it not in own + lost]
        answers = [] if are_pairs else self._answers_by_name(lost)
        if shape.answer:  # such as `annotator_labels`, which only describes the row
            answers = [it for it in answers if it in CLASS_LABEL_COLUMNS or not is_label_list_name(it)]
        inputs = self._safe_for_prompt([it for it in lost if self._is_text(it) or self._is_nested(it)])
        if inputs:
            yield self._suggest_as_input(
                f"If the model should be given {self._quote_names(inputs)}", inputs, own, style
            )
        if further := self._possible_inputs(lost, [*inputs, *own], shape.answer or shape.main):
            inputs = [it for it in lost if it in (*inputs, *further)]
            meaning = f"If a request will come with {self._quote_names(inputs)}, for the model to see"
            yield self._suggest_as_input(meaning, inputs, own, style)
        for answer in answers:
            if _is_label_column(answer) and shape.answer and shape.answer not in CLASS_LABEL_COLUMNS:
                yield self._suggest_pair([*own, shape.answer], answer)
            yield self._suggest_pair(own, answer)
        if shape.main == "text" and shape.answer in CLASS_LABEL_COLUMNS:
            yield self._suggest_corpus(shape.main)

    def _suggest_as_input(
        self, meaning: str, inputs: list[str], own: list[str], style: str
    ) -> FlagSuggestion:
        if self._hints.format_fields:
            gap = "\n\n" if "\n" in style else r"\n\n"
            return FlagSuggestion(
                meaning, {"prompt_template": "".join(f"{{{it}}}{gap}" for it in inputs) + style}
            )
        return FlagSuggestion(
            meaning, {"prompt_column": self._file_spellings([*(it for it in inputs if it not in own), *own])}
        )

    def _possible_inputs(self, columns: list[str], prompts: list[str], answer: str) -> list[str]:
        """Returns the columns that the answer may depend on too, though their names don't say so.

        One that is named like an answer, as `code` is, counts if it stands before the prompt, or is what is judged.
        """
        places = {column: place for place, column in enumerate(self._values)}
        last = max(places.get(it, 0) for it in prompts)
        forms = tuple(f"{snake_case(self._spelled.get(it, it))}_" for it in (*prompts, answer))
        found = []
        for column in columns:
            name = snake_case(self._spelled[column])
            if (
                column in (*prompts, answer)
                or _is_label_column(column)
                or _are_numbered_alike(column, answer)
            ):
                continue
            if (
                name.startswith(forms)
                or is_reasoning_name(name)
                or (is_significant_name(name) and not is_answer_name(name))
            ):
                continue  # such as `query_toks` beside `query`
            if _ID_OR_URL_NAME.fullmatch(name) or self._repeats_labels(column, answer):
                continue
            is_judged = _is_label_column(answer) and is_answer_name(name) and not is_label_list_name(name)
            is_early = places[column] < places.get(answer, 0) and (places[column] < last or is_judged)
            is_number = any(may_be_numeric_input(name, it) for it in self._values[column])
            if (is_early or not may_leak_answer(name)) and (is_number or self._is_text(column)):
                found.append(column)
        return found

    def _repeats_labels(self, column: str, answer: str) -> bool:
        """Whether a column holds other labels in the answer's own words, such as each annotator's vote."""
        if not is_label_list_name(answer) or option_columns((column,)):
            return False
        labels = {it for it in self._values.get(answer, ()) if isinstance(it, str)}
        lists = [
            it if isinstance(it, list) else [it] * is_label_list_name(column) for it in self._values[column]
        ]
        if len(lists) > 1 and all(it == lists[0] for it in lists):
            return False  # the labels to choose from
        said = [str(it) for items in lists for it in items if it is not None]
        return 2 * sum(it in labels for it in said) > len(said)

    def _may_be_translations(self, columns: list[str]) -> bool:
        """Whether several texts may say the same, as translations do: no name sets one apart, nor its length."""
        if len(columns) < 3 or any(self._has_role_by_name(it) or not self._is_text(it) for it in columns):
            return False
        lengths = list(map(self._median_length, columns))
        stems = set(map(_strip_number_suffix, columns))
        return len(stems) == len(columns) and max(lengths) <= _LENGTH_RATIO * min(lengths)

    def _answers_by_position(self, columns: list[str]) -> list[str]:
        """Returns the last columns, where an answer most often stands. `ref2` is only an alternative to `ref1`."""
        columns = [it for it in columns if not self._is_nested(it)]
        firsts = list({_strip_number_suffix(it): it for it in reversed(columns)}.values())
        return [it for it in columns if it in firsts or len(firsts) == 1][:-_MOST_ANSWERS:-1]

    def _suggest_for_plain_text(self, text: str, lost: list[str]) -> Iterator[FlagSuggestion]:
        for image in (it for it in lost if is_image_column(it, self._values[it][0])):
            yield self._suggest_pair([image], text)
        lost = [it for it in lost if not is_image_reference(self._values[it])]
        answers = self._answers_by_name(lost)
        questions = [it for it in lost if it not in answers and _QUESTION_NAME.search(snake_case(it))]
        for answer in answers or ([] if questions else lost[:_MOST_ANSWERS]):
            yield self._suggest_pair([text, *questions], answer)
        if not answers:
            prompts = (
                questions or [it for it in lost if self._is_text(it) and it not in CLASS_LABEL_COLUMNS][:1]
            )
            yield from [self._suggest_pair(prompts, text)] if prompts else ()
        yield self._suggest_corpus(text)

    def _answers_by_name(self, columns: list[str]) -> list[str]:
        options = option_columns(tuple(columns))
        named = [
            it
            for it in columns
            if (it in _ANSWER_COLUMNS or is_answer_name(self._spelled[it]) or is_label_list_name(it))
            and not (is_context_column(it) or it in options or _QUESTION_NAME.search(snake_case(it)))
            and not re.search("incorrect|wrong|distractor", it)
        ]
        # A name's last word says what it holds, as in `sql_complexity`. Beside an answer, a `category` is a topic.
        heads = {it: _PLAIN_ENDING.sub("", snake_case(self._spelled[it])).rpartition("_")[2] for it in named}
        sure = [
            it for it in named if it != "category" and (it in _ANSWER_COLUMNS or is_answer_name(heads[it]))
        ]
        return (sure or named)[:_MOST_ANSWERS]

    def _safe_for_prompt(self, columns: list[str]) -> list[str]:
        """Returns the columns that give no answer away. If some are named as context, only those."""
        names = {it: snake_case(self._spelled[it]) for it in columns}
        options = option_columns(tuple(columns))
        sure = [it for it in columns if is_context_column(it) or it in (*PROMPT_COLUMNS, *options)]
        safe = [
            it
            for it in columns
            if it in sure or not (it in CLASS_LABEL_COLUMNS or may_leak_answer(names[it]))
        ]
        material = [
            it for it in safe if _CONTEXT_NAME.search(names[it]) and not _ID_OR_URL_NAME.fullmatch(names[it])
        ]
        plain = [it for it in safe if all(isinstance(value, str | int | float) for value in self._values[it])]
        likely = {*sure, *material, *(it for it in plain if _QUESTION_NAME.search(names[it]))}
        return [it for it in safe if it in likely or (it in plain and likely <= set(options))]

    def _in_prompt_order(self, columns: list[str]) -> list[str]:
        """Sorts columns as a prompt has them: the context, the question, its options."""
        options = option_columns(tuple(columns))
        questions = [
            it
            for it in columns
            if not is_context_column(it) and _QUESTION_NAME.search(snake_case(self._spelled[it]))
        ]
        # The question is one text, so a list stands before it.
        texts = [it for it in columns if not any(isinstance(value, list) for value in self._values[it])]
        return sorted(columns, key=lambda it: (it in options, it in questions, it in texts))

    def _suggest_pair(self, prompts: list[str], answer: str) -> FlagSuggestion:
        return FlagSuggestion(
            f"If {self._quote_names([answer])} is the answer to {self._quote_names(prompts)}",
            {"prompt_column": self._file_spellings(prompts), "completion_column": self._spelled[answer]},
        )

    def _suggest_corpus(self, text: str) -> FlagSuggestion:
        flags = {"dataset_text_field": self._spelled[text]}
        return FlagSuggestion(f"If {self._quote_names([text])} is plain text, to be learned whole", flags)

    def _file_spellings(self, columns: list[str]) -> list[str]:
        return [self._spelled.get(column, column) for column in columns]

    def _quote_names(self, columns: list[str]) -> str:
        return " and ".join(map(repr, self._file_spellings(columns)))

    def _has_role_by_name(self, column: str) -> bool:
        """Whether a column's name, or a flag, gives it a part in the example."""
        name = snake_case(self._spelled[column])
        flagged = (*self._hints.listed_columns(self._values), column_key(self._hints.answer or ""))
        is_asked = is_context_column(column) or _QUESTION_NAME.search(name) or _CONTEXT_NAME.search(name)
        return column in (*flagged, *CHOSEN_COLUMNS) or bool(is_asked or self._answers_by_name([column]))

    def _has_content(self, column: str) -> bool:
        name = self._spelled[column]
        return any(
            not is_ignorable_metadata(name, it, may_be_answer=column in CLASS_LABEL_COLUMNS)
            for it in self._values[column]
        )

    def _is_text(self, column: str) -> bool:
        values = self._values[column]
        is_shown = is_context_column(column) or not self._is_nested(column) or bool(option_columns((column,)))
        has_text = any(
            isinstance(it, str | list | dict) and has_trainable_content(self._spelled[column], it)
            for it in values
        )
        return is_shown and has_text

    def _is_nested(self, column: str) -> bool:
        items = [
            it for value in self._values[column] for it in (value if isinstance(value, list) else [value])
        ]
        return any(isinstance(it, dict) and not is_message(it) and "messages" not in it for it in items)

    def _may_hold_nested_rows(self, column: str) -> bool:
        """Whether a column is nested, and is no input, list of options or answer by its name."""
        is_named = is_context_column(column) or option_columns((column,)) or is_answer_name(column)
        return bool(column) and not is_named and self._is_nested(column)

    def _median_length(self, column: str) -> float:
        return median(len(str(value)) for value in self._values[column] or [""])


def _are_numbered_alike(one: str, other: str) -> bool:
    """Whether two names differ at most in their numbers, as `ref1` and `ref2` do."""
    return _strip_number_suffix(one) == _strip_number_suffix(other)


def _strip_number_suffix(column: str) -> str:
    return re.sub(r"(?<=[a-z])_?\d+$", "", column)


def _is_label_column(column: str) -> bool:
    return column in CLASS_LABEL_COLUMNS or is_quality_flag_name(column)


def _format_flag_value(value: object) -> str:
    """A flag's value, as the command line takes it."""
    if not isinstance(value, list):
        return str(value)
    is_plain = all(re.fullmatch(r"[^\W\d][\w .-]*", name) and name.lower() != "null" for name in value)
    return ",".join(value) if is_plain else json.dumps(value, ensure_ascii=False)
