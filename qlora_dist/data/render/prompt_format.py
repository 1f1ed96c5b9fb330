"""How a run turns rows and prompts into text, kept so that generation can do exactly the same."""

import dataclasses
import datetime
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qlora_dist.config.data import DataSettings, split_format, with_line_breaks
from qlora_dist.data.render.chat_template import ChatTemplate, choose_chat_template, with_fixed_date
from qlora_dist.data.render.masks import ChatMasker
from qlora_dist.data.render.plain_text import TextMasker
from qlora_dist.data.render.token_rows import read_token_row
from qlora_dist.data.render.vocabulary import MarkedText, Vocabulary
from qlora_dist.data.rows.messages import holds_messages, read_conversation
from qlora_dist.data.rows.shapes import SHAPE_FIX, ColumnHints, Shape, detect_shape
from qlora_dist.data.rows.values import BadRow, as_text, column_key, with_column_keys
from qlora_dist.errors import InputError

Prompt = str | list[dict[str, Any]] | dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    chat_template: str | None
    date: str  # what a template that asks for today's date is told
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    prompt_template: str = "auto"
    system_prompt: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    text_column: str | None = None
    response_template: str | None = None
    instruction_template: str | None = None
    # Each shape that was trained on, with the style it was given. A bare prompt takes the first.
    trained: list[dict[str, Any]] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)

    @classmethod
    def from_settings(cls, settings: DataSettings, tokenizer: Any, date: datetime.date) -> "PromptFormat":
        return cls(
            chat_template=choose_chat_template(settings.chat_template, tokenizer),
            date=date.isoformat(),
            chat_template_kwargs=dict(settings.chat_template_kwargs or {}),
            prompt_template=settings.prompt_template,
            system_prompt=settings.system_prompt,
            prompt_column=settings.prompt_column,
            completion_column=settings.completion_column,
            text_column=settings.dataset_text_field,
            response_template=settings.response_template and with_line_breaks(settings.response_template),
            instruction_template=settings.instruction_template
            and with_line_breaks(settings.instruction_template),
        )

    @classmethod
    def default(cls, tokenizer: Any) -> "PromptFormat":
        """For a model with no run behind it: its own chat template if it has one, else raw text."""
        bare = cls(
            chat_template=choose_chat_template(None, tokenizer), date=datetime.date.today().isoformat()
        )
        return dataclasses.replace(
            bare, stop_token_ids=Formatter(bare, Vocabulary(tokenizer)).stop_token_ids()
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "PromptFormat":
        return cls(**stored)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def hints(self) -> ColumnHints:
        fields = [name for _, name in split_format(self.prompt_template) if name]
        return ColumnHints(
            prompt=self.prompt_column,
            answer=self.completion_column,
            text=self.text_column,
            format_fields=tuple(map(column_key, fields)),
            format_ends_in_field=bool(re.search(r"\}(\s|\\n|<[^<>]*>)*$", self.prompt_template)),
            has_marker=self.response_template is not None,
        )

    def encode_prompt(self, tokenizer: Any, prompt: Prompt) -> list[int]:
        """The tokens that precede an answer in training. A row's own last answer is left out."""
        if self._formatters.get("tokenizer") is not tokenizer:
            self._formatters.update(tokenizer=tokenizer, formatter=Formatter(self, Vocabulary(tokenizer)))
        return self._formatters["formatter"].encode_prompt(prompt)

    @cached_property
    def _formatters(self) -> dict[str, Any]:
        # Copying a tokenizer takes up to a second, too long to repeat for every prompt.
        return {}


class Formatter:
    """A prompt format bound to a vocabulary. A style is `chat`, `raw`, an Alpaca form or a format string."""

    def __init__(self, prompt_format: PromptFormat, vocabulary: Vocabulary) -> None:
        self.format = prompt_format
        self.vocabulary = vocabulary

    @cached_property
    def dated_template(self) -> str | None:
        template = self.format.chat_template
        return template and with_fixed_date(template, datetime.date.fromisoformat(self.format.date))

    @cached_property
    def chat(self) -> ChatMasker:
        if not self.dated_template:
            raise InputError(
                "The data needs a chat template, and the model has none.",
                "Use the model's instruct version, or give a template with --chat_template FILE. "
                "The smallest is "
                "--chat_template '{% for m in messages %}{{ m.role }}: "
                "{{ m.content }}{{ eos_token }}{% endfor %}'.",
            )
        variables = {**self.vocabulary.named_tokens, **self.format.chat_template_kwargs}
        return ChatMasker(ChatTemplate(self.dated_template, variables), self.vocabulary)

    @cached_property
    def text(self) -> TextMasker:
        ids = self.stop_token_ids()
        endings = tuple(token for token, index in self.vocabulary.added_ids.items() if index in ids)
        given = self.format
        return TextMasker(
            self.vocabulary, endings, given.system_prompt, given.response_template, given.instruction_template
        )

    def stop_token_ids(self) -> list[int]:
        endings = [self.vocabulary.eos]
        if chat := self._usable_chat:
            text, call = chat.markers.text, chat.markers.call
            endings = [text.last or text.earlier, call.last or call.earlier, *endings]
            if text.last == self.vocabulary.eos:
                endings.append(text.earlier)  # EOS closes the whole conversation, and this each turn
        return list(
            dict.fromkeys(self.vocabulary.added_ids[it] for it in endings if it in self.vocabulary.added_ids)
        )

    def choose_style(self, shape: Shape, sample: list[dict[str, Any]]) -> str:
        if shape.kind in ("token ids", "plain text"):
            return "raw"
        if shape.kind == "conversation" or any(holds_messages(values, shape) for values in sample):
            return "chat"
        if self.format.prompt_template != "auto":
            return self.format.prompt_template
        if not self.format.chat_template:
            return "alpaca" if shape.kind == "Alpaca" else "raw"
        templated = sum(self._is_templated(values.get(shape.main)) for values in sample)
        return "raw" if 2 * templated > len(sample) else "chat"

    def mark(
        self,
        values: dict[str, Any],
        shape: Shape,
        style: str,
        completion_only: bool | None,
        notes: Counter[str],
    ) -> MarkedText:
        if shape.kind == "plain text":
            text = as_text(values[shape.main], f"The column {shape.main!r}")
            answers_only = self.format.response_template is not None and completion_only is not False
            return self.text.mark_text(text, answers_only=answers_only, notes=notes)
        if style != "chat":
            return self.text.mark_pair(values, shape, style, answers_only=completion_only is not False)
        conversation = read_conversation(values, shape, self.format.system_prompt)
        if not any(conversation.learn) and (completion_only is not False or shape.answer):
            return MarkedText("", [], [])
        return self.chat.mark(conversation, answers_only=completion_only is not False, notes=notes)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        values, shape, style = self._as_row(prompt)
        if shape.kind == "token ids":
            ids, mask = read_token_row(values, 2**32, None)
            return ids[: mask.argmax() or len(ids)].tolist()
        if style == "chat":
            values = {key: value for key, value in values.items() if key != shape.answer}
            conversation = read_conversation(values, shape, self.format.system_prompt)
            while len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant":
                conversation.messages.pop()
            marked = self.chat.prompt(conversation)
        elif shape.kind == "plain text":
            text, marker = as_text(values[shape.main], "The prompt"), self.format.response_template
            if marker and marker in text:
                text = text[: text.rindex(marker) + len(marker)]
            marked = MarkedText(self.text.opened(text), [], [])
        else:
            marked = MarkedText(self.text.around_answer(values, shape, style)[0], [], [])
        return self.vocabulary.encode([marked]).ids.tolist()

    def _as_row(self, prompt: Prompt) -> tuple[dict[str, Any], Shape, str]:
        trained = [(Shape(it["kind"], it["main"], it["answer"]), it["style"]) for it in self.format.trained]
        if isinstance(prompt, str):
            shape, style = next(iter(trained), (Shape("prompt and answer", "prompt"), None))
            if shape.kind in ("conversation", "token ids"):
                shape = Shape("prompt and answer", "prompt")
            values: dict[str, Any] = {shape.main: prompt}
            return values, shape, style or self.choose_style(shape, [values])
        values = {"messages": prompt} if isinstance(prompt, list) else with_column_keys(prompt)
        found = detect_shape(values, self.format.hints) or detect_shape(
            values, self.format.hints, needs_answer=False
        )
        if found is None:
            raise BadRow(f"The columns {list(values)} hold no prompt that is known.", SHAPE_FIX)
        for shape, style in trained:
            if shape.main == found.main and not holds_messages(values, found):
                return values, shape, style
        return values, found, self.choose_style(found, [values])

    def _is_templated(self, prompt: Any) -> bool:
        if not isinstance(prompt, str):
            return False
        markers = self.chat.markers
        opening = markers.tags(markers.opening)[:1]
        header = markers.header.strip()
        starts_so = bool(opening) and prompt.lstrip().startswith((*opening, self.vocabulary.bos + opening[0]))
        return starts_so or (bool(markers.tags(header)) and prompt.rstrip().endswith(header))

    @cached_property
    def _usable_chat(self) -> ChatMasker | None:
        try:
            return self.chat
        except InputError:
            return None  # data that needs the template meets this error where it asks for `chat`


def continuation(tokenizer: Any, prompt: list[int], answer: list[int]) -> str:
    """Decoded alone, an answer would lose its leading space under SentencePiece."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(answer)
