"""How a run turns rows and prompts into text, kept so that generation can do exactly the same."""

import dataclasses
import datetime
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from qlora_dist.config.data import (
    DATA_RULES_VERSION,
    PER_DATASET_FLAGS,
    DataSettings,
    is_null_string,
    unescape_newlines,
)
from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.objective import OBJECTIVE_TRAITS, ObjectiveTraits
from qlora_dist.data.images import ImageIndex
from qlora_dist.data.parse.columns import ColumnUsage, canonical_name
from qlora_dist.data.parse.conversation import (
    Conversation,
    prompt_column_text,
    read_conversation,
    row_has_messages,
    text_around_question,
)
from qlora_dist.data.parse.images import IMAGE_MARKER_START
from qlora_dist.data.parse.preferences import PreferenceColumns, PreferenceFlags
from qlora_dist.data.parse.shapes import SCHEMA_FIX, ColumnHints, RowSchema, detect_schema
from qlora_dist.data.parse.values import BadRow, as_text
from qlora_dist.data.render.masks import ChatMasker, ChatMaskerFactory, MaskRules
from qlora_dist.data.render.template import Templates, choose_templates
from qlora_dist.data.render.tokens import (
    PlainTextRenderer,
    RenderedText,
    SpanTokenizer,
    format_columns,
    read_pretokenized_row,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | list[dict[str, Any]] | dict[str, Any]
PromptDefaults = dict[str, Any]
"""The parts of a prompt format that hold unless a flag or a row says otherwise, by the names of the flags."""
SHARED_DEFAULTS_KEY = "shared"
"""In a source's counts, the topic of the rows' system prompts and template variables."""


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """The settings by which rows become text. A run stores it."""

    chat_template: Templates
    date: str  # what a template that asks for today's date is told
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # None: a row must be one example, and is refused if the template rewrites its answers.
    exact_context: bool | None = False
    prompt_template: str = "auto"
    no_input_template: str | None = None
    system_prompt: str | None = None
    drop_system_message: bool = False
    input_separator: str | None = None
    prompt_column: list[str] | str | None = None
    completion_column: str | None = None
    option_index_base: int | None = None
    text_column: str | None = None
    ignore_columns: list[str] = field(default_factory=list)
    response_template: str | None = None
    instruction_template: str | None = None
    # Each shape that was trained on, with the style it was given. A bare prompt takes the first.
    trained: list[dict[str, Any]] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    rules: int = DATA_RULES_VERSION
    # From the adapter or the model that the run started from.
    inherited: PromptDefaults = field(default_factory=dict)
    shared: PromptDefaults = field(default_factory=dict)  # what every one of the run's rows had
    is_pretemplated: bool = False  # the prompts that were joined as they are came templated already
    # A reward model reads a text as any program renders and tokenises it whole, and not as it would be generated.
    is_scored: bool = False

    @classmethod
    def from_settings(
        cls,
        settings: DataSettings,
        tokenizer: "PreTrainedTokenizerBase",
        date: datetime.date,
        kind: ObjectiveTraits = OBJECTIVE_TRAITS["sft"],
    ) -> "PromptFormat":
        """Builds the prompt format of a run that starts on `date`."""
        exact_context = settings.exact_context
        if exact_context is None and settings.has_legacy_rules:
            exact_context = False
        elif exact_context is None and not (kind.exact_context and settings.completion_only is False):
            exact_context = kind.exact_context
        bare = cls(
            chat_template=choose_templates(
                settings.chat_template, tokenizer.chat_template, has_bos=bool(tokenizer.bos_token)
            ),
            date=date.isoformat(),
            rules=settings.rules,
            is_scored=kind.has_score_head,
        )
        flags = {name: getattr(settings, name) for name in PER_DATASET_FLAGS}
        ignored = split_comma_list(settings.ignore_columns)
        return bare.with_flags(flags | {"exact_context": exact_context, "ignore_columns": ignored})

    @classmethod
    def default(cls, tokenizer: "PreTrainedTokenizerBase") -> "PromptFormat":
        """Builds the format of a model with no run behind it: its chat template if it has one, else raw text."""
        bare = cls(chat_template=tokenizer.chat_template, date=datetime.date.today().isoformat())
        return dataclasses.replace(
            bare, stop_token_ids=PromptRenderer(bare, SpanTokenizer(tokenizer)).stop_token_ids()
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, object]) -> "PromptFormat":
        """Reads what `to_json` gave, in this release or an earlier one."""
        return cls(**stored)  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        """Returns the form in which a run stores the prompt format."""
        return dataclasses.asdict(self)

    def with_flags(self, flags: Mapping[str, Any]) -> "PromptFormat":
        """Returns the format with data flags, as they are typed, in place of its own."""
        changes = {"text_column" if name == "dataset_text_field" else name: it for name, it in flags.items()}
        for name in ("response_template", "instruction_template"):
            if isinstance(marker := changes.get(name), str):
                changes[name] = unescape_newlines(marker)
        for name in ("system_prompt", "input_separator"):
            if not self.has_legacy_rules and is_null_string(str(changes.get(name, ""))):
                changes[name] = None
        if changes.get("chat_template_kwargs", {}) is None:
            changes["chat_template_kwargs"] = {}
        if not isinstance(ignored := changes.get("ignore_columns", []), list):
            changes["ignore_columns"] = split_comma_list(str(ignored or ""))
        return self.from_json({name: changes.get(name, value) for name, value in self.to_json().items()})

    @property
    def has_legacy_rules(self) -> bool:
        """Whether the run reads its data as earlier releases did."""
        return self.rules < 3

    @property
    def default_system_prompt(self) -> str | None:
        """The system prompt of a row that has none."""
        return (self.inherited | self.shared).get("system_prompt")

    @property
    def opening_system(self) -> str | None:
        """The system prompt of a prompt that comes with no row."""
        return self.default_system_prompt if self.system_prompt is None else self.system_prompt

    @property
    def variables(self) -> dict[str, Any]:
        """The chat template's keyword arguments: inherited, from the flag, and shared by all rows."""
        name = "chat_template_kwargs"
        return self.inherited.get(name, {}) | self.chat_template_kwargs | self.shared.get(name, {})

    @property
    def separator(self) -> str:
        """What stands between a prompt's columns in a chat template."""
        given = (
            self.inherited.get("input_separator") if self.input_separator is None else self.input_separator
        )
        return "\n\n" if given is None else unescape_newlines(given)

    def with_overrides(
        self, system_prompt: str | None, variables: Mapping[str, object] | None
    ) -> "PromptFormat":
        """Overrides the run's system prompt and template variables. Null, or no variables, removes them."""
        own = self.system_prompt if system_prompt is None else system_prompt
        default = None if is_null_string(system_prompt) else self.default_system_prompt
        return dataclasses.replace(
            self,
            system_prompt=None if is_null_string(system_prompt) else own,
            chat_template_kwargs={} if variables == {} else {**self.variables, **(variables or {})},
            inherited={**self.inherited, "system_prompt": default, "chat_template_kwargs": {}},
            shared={},
        )

    @cached_property
    def hints(self) -> ColumnHints:
        """What the settings say about a file's columns."""
        return ColumnHints(
            prompt=tuple(self.prompt_column) if isinstance(self.prompt_column, list) else self.prompt_column,
            answer=self.completion_column,
            text=self.text_column,
            index_base=self.option_index_base,
            format_fields=tuple(format_columns(self.prompt_template)),
            format_ends_in_field=bool(re.search(r"\}(\s|\\n|<[^<>]*>)*$", self.prompt_template)),
            has_marker=self.response_template is not None,
            ignored=frozenset(map(canonical_name, self.ignore_columns)),
            has_legacy_rules=self.has_legacy_rules,
        )

    def encode_prompt(
        self, tokenizer: "PreTrainedTokenizerBase", prompt: Prompt, image_index: ImageIndex | None = None
    ) -> list[int]:
        """Tokenises a prompt as training did. A row's own last answer is left out.

        `image_index` has the images whose markers are in the prompt.
        """
        return self.renderer(tokenizer, image_index).encode_prompt(prompt, image_index)

    def renderer(
        self, tokenizer: "PreTrainedTokenizerBase", image_index: ImageIndex | None
    ) -> "PromptRenderer":
        """Returns this format's renderer for a tokenizer, which is made once."""
        if self._formatters.get("tokenizer") is not tokenizer:
            vocabulary = SpanTokenizer(
                tokenizer, image_index.rules.processor.written_token if image_index else None
            )
            self._formatters.update(tokenizer=tokenizer, formatter=PromptRenderer(self, vocabulary))
        return self._formatters["formatter"]

    @cached_property
    def _formatters(self) -> dict[str, Any]:
        # Copying a tokenizer takes up to a second, too long to repeat for every prompt.
        return {}


class PromptRenderer:
    """Renders rows and prompts in a prompt format. A style is `chat`, `raw`, an Alpaca form or a format string."""

    def __init__(self, prompt_format: PromptFormat, vocabulary: SpanTokenizer) -> None:
        self.format = prompt_format
        self.vocabulary = vocabulary

    @cached_property
    def chat(self) -> ChatMaskerFactory:
        """The renderers of the rows that go through a chat template."""
        given = self.format
        return ChatMaskerFactory(
            given.chat_template,
            datetime.date.fromisoformat(given.date),
            given.variables,
            self.vocabulary,
            MaskRules(given.exact_context, is_strict=not given.has_legacy_rules, is_scored=given.is_scored),
        )

    @cached_property
    def text(self) -> PlainTextRenderer:
        """The renderer of the rows that use no chat template."""
        ids = self.stop_token_ids()
        endings = tuple(token for token, index in self.vocabulary.added_ids.items() if index in ids)
        given = self.format
        return PlainTextRenderer(
            vocabulary=self.vocabulary,
            endings=endings,
            system_prompt=given.opening_system or "" if given.drop_system_message else given.system_prompt,
            default_system_prompt=given.default_system_prompt or "",
            no_input_template=given.no_input_template,
            response_marker=given.response_template,
            instruction_marker=given.instruction_template,
        )

    def stop_token_ids(self) -> list[int]:
        """Returns the tokens that end a completion, the likeliest first."""
        endings = []
        for markers in (masker.markers for masker in self.chat.usable_maskers()):
            text, call = markers.text, markers.call
            endings += [text.last or text.earlier, call.last or call.earlier]
            if text.last == self.vocabulary.eos:
                endings.append(text.earlier)  # EOS closes the whole conversation, and this each turn
        endings.append(self.vocabulary.eos)
        return list(
            dict.fromkeys(self.vocabulary.added_ids[it] for it in endings if it in self.vocabulary.added_ids)
        )

    def choose_style(self, shape: RowSchema, sample: list[dict[str, object]]) -> str:
        """Chooses how a file's prompts and answers are joined, by a `sample` of its rows."""
        if not shape.has_prompt:
            return "raw"
        if shape.kind == "conversation" or any(row_has_messages(values, shape) for values in sample):
            return "chat"
        if self.format.prompt_template != "auto":
            return self.format.prompt_template
        if "default" not in self.chat.dated_templates:
            return "alpaca" if shape.kind == "Alpaca" else "raw"
        templated = sum(self.is_templated(values.get(shape.main)) for values in sample)
        return "raw" if 2 * templated > len(sample) else "chat"

    def render_examples(
        self,
        values: dict[str, object],
        shape: RowSchema,
        style: str,
        completion_only: bool | None,
        notes: Counter[str],
    ) -> list[RenderedText]:
        """Renders a row's examples as text. Only the exact context gives more than one."""
        if shape.kind == "plain text":
            text = as_text(values[shape.main], f"The column {shape.main!r}")
            answers_only = self.format.response_template is not None and completion_only is not False
            return [self.text.render_plain_text(text, answers_only=answers_only, notes=notes)]
        if style != "chat":
            usage = ColumnUsage.from_row(values)
            rendered = self.text.render_prompt_completion(
                usage, shape, style, answers_only=completion_only is not False
            )
            if rendered.text:
                _count_prompt_defaults(notes, self.text.system_prompt_of(usage, shape, style), {})
            return [rendered._replace(cuts=[]) if self.format.is_scored else rendered]
        conversation = self._read_conversation(values, shape)
        if not any(conversation.learn) and (completion_only is not False or shape.answer):
            return [RenderedText("", [], [])]
        first = conversation.messages[0]
        _count_prompt_defaults(
            notes, first["content"] if first["role"] == "system" else "", conversation.variables
        )
        return self._masker_for(conversation).render_examples(
            conversation, answers_only=completion_only is not False, notes=notes
        )

    def encode_prompt(self, prompt: Prompt, image_index: ImageIndex | None = None) -> list[int]:
        """Tokenises a prompt as training did. A row's own last answer is left out."""
        values, shape, _ = self.prompt_as_row(prompt)
        if shape.kind == "token ids":
            ids, mask = read_pretokenized_row(values, 2**32, None)
            return ids[: mask.argmax() or len(ids)].tolist()
        return self.vocabulary.encode([self.prompt_text(prompt)], image_index).ids.tolist()

    def as_client_messages(self, prompt: Prompt, *, is_chat: bool) -> list[dict[str, str]] | None:
        """Returns the messages that a client sends for a prompt. None if roles and texts are not enough."""
        values, shape, style = self.prompt_as_row(prompt)
        if shape.kind == "token ids" or (style == "chat") != is_chat:
            return None
        if not is_chat:
            usage = ColumnUsage.from_row(values)
            text = prompt_column_text(usage, shape, shape.main)
            return [{"role": "user", "content": text.join(text_around_question(usage, shape, text, "\n\n"))}]
        conversation = self._prompt_conversation(values, shape)
        if conversation.tools or conversation.variables or any(len(it) > 2 for it in conversation.messages):
            return None
        # The run's own system prompt is left to the server.
        is_runs = conversation.messages[0] == {"role": "system", "content": self.format.opening_system}
        return conversation.messages[is_runs:]

    def _read_conversation(self, values: Mapping[str, object], shape: RowSchema) -> Conversation:
        given = self.format
        conversation = read_conversation(
            values, shape, given.system_prompt, given.separator, drops_system=given.drop_system_message
        )
        default = given.default_system_prompt
        if default is None or conversation.messages[0]["role"] in ("system", "developer"):
            return conversation
        return dataclasses.replace(
            conversation,
            messages=[{"role": "system", "content": default}, *conversation.messages],
            learn=[False, *conversation.learn],
            context_only=[index + 1 for index in conversation.context_only],
        )

    def _prompt_conversation(self, values: dict[str, object], shape: RowSchema) -> Conversation:
        values.pop(shape.answer or "", None)
        conversation = self._read_conversation(values, shape)
        while len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
        return conversation

    def prompt_text(self, prompt: Prompt) -> RenderedText:
        """Renders the text that precedes an answer in training."""
        return self.render_prompt(*self.prompt_as_row(prompt), Counter())[0]

    def render_prompt(
        self,
        values: dict[str, object],
        shape: RowSchema,
        style: str,
        notes: Counter[str],
        *,
        from_user: bool = False,
    ) -> tuple[RenderedText, Conversation | None]:
        """Renders a row's prompt, and returns any messages too. `from_user` ends it before tools were called."""
        conversation = None
        if style == "chat":
            conversation = self._prompt_conversation(values, shape)
            messages = conversation.messages
            while from_user and len(messages) > 1 and messages[-1]["role"] != "user":
                messages.pop()
            system_prompt = messages[0]["content"] if messages[0]["role"] == "system" else ""
            _count_prompt_defaults(notes, system_prompt, conversation.variables)
            rendered = self._masker_for(conversation).render_prompt(conversation)
        elif shape.kind == "plain text":
            text, marker = as_text(values[shape.main], "The prompt"), self.format.response_template
            if marker and marker in text:
                before, _, rest = text.rpartition(marker)
                is_asking = self.format.instruction_template and self.format.instruction_template in rest
                text = (text.rstrip() + before[len(before.rstrip()) :] if is_asking else before) + marker
            rendered = RenderedText(self.text.with_single_bos(text), [], [])
        else:
            rendered = RenderedText(self.text.text_around_completion(values, shape, style)[0], [], [])
        refuse_images_outside_chat(rendered.text, style)
        return rendered, conversation

    def split_last_answer(
        self, values: dict[str, object], shape: RowSchema, style: str
    ) -> tuple[RenderedText, str] | None:
        """Splits a row into the prompt for its last answer and that answer. None if it has none."""
        if style == "chat":
            conversation = self._read_conversation(values, shape)
            if not any(conversation.learn):
                return None
            masker = self._masker_for(conversation)
            last = max(index for index, learn in enumerate(conversation.learn) if learn)
            whole = masker.render_examples(
                conversation.first_messages(last + 1), answers_only=True, notes=Counter()
            )[-1]
            prompt = masker.render_prompt(conversation.first_messages(last))
        elif shape.kind == "plain text" and self.format.response_template is None:
            return None
        else:
            [whole] = self.render_examples(values, shape, style, True, Counter())
            if not whole.supervised:
                return None
            prompt = RenderedText(whole.text[: whole.supervised[-1][0]], [], [])
        return prompt, whole.text[slice(*whole.supervised[-1])]

    def completion_suffix(self, values: dict[str, object], shape: RowSchema, style: str) -> str:
        """Returns the words that a format string puts after every answer."""
        if style == "chat" or not shape.answer:
            return ""
        closing = self.text.text_around_completion(values, shape, style)[1]
        return min(
            (closing.partition(token)[0] for token in self.text.endings), key=len, default=closing
        ).strip()

    def _masker_for(self, conversation: Conversation) -> ChatMasker:
        return self.chat.masker_for_row(has_tools=bool(conversation.tools), variables=conversation.variables)

    def prompt_as_row(self, prompt: Prompt) -> tuple[dict[str, Any], RowSchema, str]:
        """Returns a prompt as a row, with the schema and the style that it is rendered in."""
        trained = [
            (RowSchema(it["kind"], it["main"], it["answer"]), it["style"]) for it in self.format.trained
        ]
        if isinstance(prompt, str):
            shape, style = next(iter(trained), (RowSchema("prompt and answer", "prompt"), None))
            if shape.kind in ("conversation", "token ids"):
                shape = RowSchema("prompt and answer", "prompt")
            values: dict[str, Any] = {shape.main: prompt}
            return values, shape, style or self.choose_style(shape, [values])
        hints = self.format.hints
        values = ColumnUsage({"messages": prompt} if isinstance(prompt, list) else prompt, hints.ignored)
        found = detect_schema(values, hints) or detect_schema(values, hints, needs_answer=False)
        if pair := PreferenceColumns.detect(values, PreferenceFlags(), hints):
            with suppress(BadRow):  # Its prompt may be whole though an answer is lacking.
                values, found = ColumnUsage(pair.split_sides(values)[0].row), pair.shape
        if found is None:
            raise BadRow(f"The columns {list(values)} hold no prompt that is known.", SCHEMA_FIX)
        for shape, style in trained:
            if shape.main == found.main and not row_has_messages(values, found):
                return values, hints.make_schema(shape.kind, shape.main, shape.answer), style
        return values, found, self.choose_style(found, [values])

    def is_templated(self, prompt: object) -> bool:
        """Whether a text is in the chat template already."""
        if not isinstance(prompt, str):
            return False
        markers = self.chat.masker_for_row().markers
        opening = markers.find_tags(markers.opening)[:1]
        header = markers.header.strip()
        starts_so = bool(opening) and prompt.lstrip().startswith((*opening, self.vocabulary.bos + opening[0]))
        return starts_so or (bool(markers.find_tags(header)) and prompt.rstrip().endswith(header))


def _count_prompt_defaults(notes: Counter[str], system_prompt: str, variables: Mapping[str, object]) -> None:
    """Counts a row's system prompt and template variables, so that a run can find those that all rows share."""
    shared_prompt = "" if IMAGE_MARKER_START in system_prompt else system_prompt
    shared_variables = json.dumps(variables, default=str) if variables else ""
    notes[f"{SHARED_DEFAULTS_KEY}:system_prompt:{shared_prompt}"] += 1
    notes[f"{SHARED_DEFAULTS_KEY}:chat_template_kwargs:{shared_variables}"] += 1


def collapse_varied_defaults(counts: Counter[str]) -> None:
    """Merges the counts of system prompts or variables that vary, since each row may have its own."""
    for topic in (f"{SHARED_DEFAULTS_KEY}:system_prompt:", f"{SHARED_DEFAULTS_KEY}:chat_template_kwargs:"):
        if len(keys := [key for key in counts if key.startswith(topic)]) > 1:
            counts[topic] = sum(counts.pop(key) for key in keys)


def refuse_images_outside_chat(text: str, style: str) -> None:
    if style != "chat" and IMAGE_MARKER_START in text:
        raise BadRow(
            "The row has an image, and only a chat template says how the model is shown one.",
            "Give --prompt_template chat and, if the model has no template, --chat_template.",
        )


def decode_completion(tokenizer: "PreTrainedTokenizerBase", prompt: list[int], answer: list[int]) -> str:
    """Decodes a completion after its prompt. Alone, it would lose its leading space under SentencePiece."""
    prompt = [token for token in prompt if token >= 0]
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(answer)
