"""Builds a conversation's loss mask, and detects what the chat template dropped from it."""

import datetime
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from qlora_dist.config.data import RESERVED_TEMPLATE_VARIABLES
from qlora_dist.data.parse.conversation import Conversation
from qlora_dist.data.parse.images import IMAGE_MARKER, IMAGE_MARKER_START
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.parse.values import MAX_ROW_CHARACTERS, BadRow, as_text, map_leaves
from qlora_dist.data.render.template import (
    CLOSE_TAG,
    OPEN_TAG,
    ChatTemplate,
    Templates,
    Tools,
    closes_reasoning,
    opens_reasoning,
    reasoning_of,
    shows_reasoning,
    split_inline_reasoning,
    template_name,
    with_every_reasoning_key,
    with_fixed_date,
    with_reasoning_field,
    without_spaces,
)
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer, strip_endings
from qlora_dist.data.render.turns import (
    RenderedConversation,
    Span,
    Transcript,
    TurnMarkers,
    answer_not_located_error,
    matches_inference,
    transcript_as_generated,
)
from qlora_dist.errors import InputError

_ROLE_TEXTS = {"user": "a user's message", "tool": "a tool's result", "assistant": "an earlier answer"}
_SYSTEM_TEXT = "the system prompt"
MESSAGE_TEXTS = (*_ROLE_TEXTS.values(), _SYSTEM_TEXT)
# In a JSON schema, the keys under these are the author's names. All other keys are the schema's own words.
_NAMED_CHILDREN = ("properties", "$defs", "definitions")

MISSING = "not_rendered:"  # followed by the name of what the text lacks
UNREAD = "unread_variable:"  # followed by its name

_REWRITES = {
    "reasoning_dropped": "leaves out the reasoning of an earlier answer",
    "other_context": "rewrites what comes before an earlier answer",
}
_WARNINGS = {
    **{
        key: f"With --exact_context false, the chat template {what}: {{:,}} time(s)."
        for key, what in _REWRITES.items()
    },
    "reasoning_while_off": "Answers with reasoning although the template's prompt turns thinking off: {:,}.",
    "reasoning_inlined": "Answers whose reasoning is put between <think> and </think>, "
    "because the chat template has no place for it: {:,}.",
}

# For the exact context each answer's prompt is rendered, so the work grows with the square of their number.
MAX_EXACT_ANSWERS = 250
_ANSWERS_TRIED = 8

_MASKERS_KEPT = 64  # each row may have variables of its own


class MaskRules(NamedTuple):
    """The parts of a `PromptFormat` that decide a conversation's mask."""

    exact_context: bool | None
    is_strict: bool  # or else, as under legacy rules, what the template loses of a row is only counted
    is_scored: bool


class ChatMasker:
    """Renders conversations and finds their supervised spans, for one template and set of variables."""

    def __init__(self, template: ChatTemplate, vocabulary: SpanTokenizer, rules: MaskRules) -> None:
        self.template = template
        self.markers = TurnMarkers(template, vocabulary)
        self._vocabulary = vocabulary
        self._rules = rules

    def render_examples(
        self, conversation: Conversation, *, answers_only: bool, notes: Counter[str]
    ) -> list[RenderedText]:
        """Renders a conversation as one example or, with the exact context, several if turns are rewritten."""
        answers = [index for index, learn in enumerate(conversation.learn) if learn]
        whole = self._render_conversation(conversation)
        if self._rules.exact_context and len(answers) > MAX_EXACT_ANSWERS:
            # It stays one example if the template leaves its first answers as they were written.
            (transcript, _), *others = self._exact_context_transcripts(
                whole, [*answers[:_ANSWERS_TRIED], answers[-1]]
            )
            if others:
                raise _exact_context_limit_error(
                    f"has {len(answers):,} answers, over the limit of {MAX_EXACT_ANSWERS}"
                )
            examples = [(transcript, answers)]
        elif self._rules.exact_context:
            examples = self._exact_context_transcripts(whole, answers)
        else:
            examples = [(self._single_transcript(whole, answers, answers_only), answers)]

        findings = [UNREAD + name for name in self.template.unread_variables]
        for transcript, learned in examples:
            self._check_transcript(transcript, learned, whole, conversation.learn, findings)
        if self._rules.is_strict:
            refuse_dropped_content(findings, self.template, may_rewrite=self._rules.exact_context is False)
        for finding in findings:
            notes[finding] += 1
        return [
            self._with_loss_spans(
                transcript, learned, whole, None if answers_only else conversation.context_only
            )
            for transcript, learned in examples
        ]

    def render_prompt(self, conversation: Conversation) -> RenderedText:
        """Renders the generation prompt for the conversation's next answer, to be tokenised as in training."""
        rendering = self._render_conversation(conversation, as_prompt=True)
        turns = [] if self._rules.exact_context else rendering.turns().values()
        return RenderedText(rendering.text, [], self._token_boundaries(rendering.text, turns))

    def _single_transcript(
        self, whole: RenderedConversation, answers: list[int], answers_only: bool
    ) -> Transcript:
        """Renders the conversation as the template does, unless that would spoil the last answer."""
        if self._rules.is_scored:
            return Transcript(whole.as_rendered, whole, {})
        # What follows the last answer can be left out only if it is not learned.
        may_end_there = answers and (answers_only or answers[-1] + 1 == len(whole.messages))
        if answers and not matches_inference(whole, answers[-1]) and may_end_there:
            return transcript_as_generated(whole.truncated_after(answers[-1]))
        return Transcript(whole.text, whole, {})

    def _exact_context_transcripts(
        self, whole: RenderedConversation, answers: list[int]
    ) -> list[tuple[Transcript, list[int]]]:
        """Returns texts and the answers learned in each. An answer joins a later text that holds it unchanged."""
        examples: list[tuple[Transcript, list[int]]] = []
        if self._rules.is_strict and answers and answers[-1] + 1 < len(whole.messages):
            examples.append((Transcript(whole.text, whole, {}), []))  # What follows the last answer may stay.
        for index in reversed(answers):
            own = transcript_as_generated(whole.truncated_after(index))
            start, end = own.last_turn[index]
            written = self.markers.without_final_closing(own.text[:end])
            for later, learned in examples:
                if later.text.startswith(written) and later.turns[index] == (start, len(written)):
                    learned.insert(0, index)
                    break
            else:
                examples.insert(0, (own, [index]))
                if sum(len(it.text) for it, _ in examples) > MAX_ROW_CHARACTERS:
                    raise _exact_context_limit_error(
                        f"gives examples over the limit of {MAX_ROW_CHARACTERS:,} characters"
                    )
        return [it for it in examples if it[1]]

    def _check_transcript(
        self,
        transcript: Transcript,
        learned: list[int],
        whole: RenderedConversation,
        learn: list[bool],
        findings: list[str],
    ) -> None:
        """Refuses an answer that is not whole, and notes all else that the text lacks or adds."""
        text, messages = transcript.text, whole.messages
        for index in learned:
            start, end = transcript.turns[index]
            check_rendered_answer(messages[index], text[start:end], index)
            if not reasoning_of(messages[index]):
                continue
            if not shows_reasoning(text[start:end], messages[index]):
                findings.append("reasoning_dropped")
            elif self.template.thinking_switch or closes_reasoning(text[:start]):
                findings.append("reasoning_while_off")
            elif self.template.ignores_reasoning and CLOSE_TAG not in messages[index]["content"]:
                findings.append("reasoning_inlined")
        is_rewritten = not (self._rules.is_scored or transcript.history.other_context.isdisjoint(learned))
        if is_rewritten and "reasoning_dropped" not in findings:
            findings.append("other_context")
        shown = messages if transcript.history is whole else messages[: learned[-1] + 1]
        for what in find_dropped_context(text, transcript.turns, shown, learn, whole.tools):
            if MISSING + what not in findings:  # once for the row, however many examples it gives
                findings.append(MISSING + what)

    def _with_loss_spans(
        self,
        transcript: Transcript,
        learned: list[int],
        whole: RenderedConversation,
        all_but: list[int] | None,
    ) -> RenderedText:
        """Supervises the `learned` answers, or else the whole text with the exception of `all_but`."""
        text, turns = transcript.text, transcript.turns
        if all_but is None:
            spans = [turns[index] for index in learned]
        else:
            edges = [edge for index in all_but for edge in turns[index]]
            spans = list(zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True))
        cuts = self._token_boundaries(text, spans if self._rules.exact_context else turns.values())

        def request() -> tuple[dict[str, object], int]:
            if not learned or learned[-1] in transcript.history.other_context:
                return {}, 0
            prompt_length = turns[learned[-1]][0] - len(self.markers.missing_header)
            return self.template.client_request(whole.messages[: learned[-1]], whole.tools), prompt_length

        answers = [turns[index] for index in learned]
        return RenderedText(text, spans, cuts, request, has_tools=bool(whole.tools), answers=answers)

    def _token_boundaries(self, text: str, turns: Iterable[Span]) -> list[int]:
        cuts = set()
        for start, end in () if self._rules.is_scored else turns:
            cuts.add(start)
            # An added token ends a piece by itself, and may swallow the whitespace after it.
            if end < len(text) and not text.endswith(self._whole_endings, 0, end):
                cuts.add(end)
        return sorted(cuts)

    @cached_property
    def _whole_endings(self) -> tuple[str, ...]:
        text, call = self.markers.text, self.markers.call
        endings = (self._vocabulary.eos, text.last, text.earlier, call.last, call.earlier)
        return tuple(it for it in endings if it in self._vocabulary.added_ids)

    def _render_conversation(
        self, conversation: Conversation, *, as_prompt: bool = False
    ) -> RenderedConversation:
        messages = [self._prepare_message(message) for message in conversation.messages]
        tools: Tools = conversation.tools and map_leaves(
            conversation.tools, self._vocabulary.escape_json_leaf
        )
        self.template.check_nothing_dropped(messages, tools, as_prompt=as_prompt)
        return RenderedConversation(self.template, self.markers, messages, tools, as_prompt=as_prompt)

    def _prepare_message(self, message: Message) -> Message:
        """Escapes a message's special tokens, and puts its reasoning where the template looks for it."""
        content = message["content"]
        # The template adds the end of the turn, and one is enough.
        if message["role"] == "assistant":
            content = strip_endings(content, self._whole_endings)
        has_fields = len(message) > 2
        if has_fields:
            message = map_leaves(message, self._vocabulary.escape_json_leaf)
        message = {**message, "content": self._vocabulary.escape_special_tokens(content)}
        if message["role"] != "assistant":
            return message
        if has_fields:
            message = with_every_reasoning_key(message)
        if CLOSE_TAG in content and self.template.needs_reasoning_field:
            is_opened = opens_reasoning(self.markers.prefill)
            message = with_reasoning_field(message, is_opened=is_opened)
        return message


def _exact_context_limit_error(what: str) -> BadRow:
    return BadRow(
        f"The chat template rewrites earlier turns, so each answer needs its own example. The conversation {what}.",
        "Split it into several rows, or learn the turns as rewritten with --exact_context false.",
    )


class ChatMaskerFactory:
    """Makes a masker for each template and set of variables that the rows call for."""

    def __init__(
        self,
        templates: Templates,
        date: datetime.date,
        variables: Mapping[str, object],
        vocabulary: SpanTokenizer,
        rules: MaskRules,
    ) -> None:
        named = templates if isinstance(templates, dict) else {"default": templates}
        self.dated_templates = {name: with_fixed_date(text, date) for name, text in named.items() if text}
        self._variables = variables
        self._vocabulary = vocabulary
        self._rules = rules
        self._maskers: dict[tuple[str, str], ChatMasker] = {}

    def masker_for_row(
        self, *, has_tools: bool = False, variables: Mapping[str, object] | None = None
    ) -> ChatMasker:
        """Returns the masker for a row. The row's own `variables` override the run's."""
        name = template_name(self.dated_templates, has_tools=has_tools)
        key = (name, repr(variables) if variables else "")
        if key not in self._maskers:
            if len(self._maskers) == _MASKERS_KEPT:
                self._maskers.popitem()
            self._maskers[key] = self._build_masker(name, variables or {})
        return self._maskers[key]

    def usable_maskers(self) -> list[ChatMasker]:
        """Returns the maskers for rows without and with tools. A faulty one raises only when a row needs it."""
        found = []
        for has_tools in (False, True):
            try:
                found.append(self.masker_for_row(has_tools=has_tools))
            except InputError:
                continue
        return list(dict.fromkeys(found))

    def added_end_of_turn(self) -> str | None:
        """Returns the token that is added after the last answer, if the template leaves that open."""
        ending = self.masker_for_row(has_tools="default" not in self.dated_templates).markers.text
        return None if ending.last else ending.earlier or self._vocabulary.eos

    def control_tokens(self) -> list[str]:
        """Returns the tags that the templates mark turns with, whether or not the tokenizer has them."""
        return list(
            dict.fromkeys(it for masker in self.usable_maskers() for it in masker.markers.control_tokens)
        )

    def non_stopping_ending(self) -> str | None:
        """Returns a template's end-of-turn text, if that is no token at which generation could stop."""
        endings = (masker.markers.text.last for masker in self.usable_maskers())
        return next((it for it in endings if it and it not in self._vocabulary.added_ids), None)

    def _build_masker(self, name: str, own_variables: Mapping[str, object]) -> ChatMasker:
        if name not in self.dated_templates:
            raise self._no_template()
        if reserved := RESERVED_TEMPLATE_VARIABLES.intersection(own_variables):
            raise BadRow(f"The row's chat_template_kwargs set {sorted(reserved)}.", "Remove those keys.")
        variables = {**self._variables, **map_leaves(dict(own_variables), self._vocabulary.escape_json_leaf)}
        template = ChatTemplate(
            self.dated_templates[name],
            self._vocabulary.named_tokens,
            variables,
            needs_tools=name == "tool_use",
            image_token=self._vocabulary.image_token,
        )
        # A switch that the template lacks loses nothing, but a text that it never prints is lost.
        lost = [it for it in template.unread_variables if _is_free_text(own_variables.get(it))]
        if lost and self._rules.is_strict:
            raise BadRow(
                f"The chat template never reads {lost[0]!r} of the row's chat_template_kwargs.",
                f"Give a --chat_template that does, or leave it out with --ignore_columns {shlex.quote(lost[0])}.",
            )
        try:
            return ChatMasker(template, self._vocabulary, self._rules)
        except InputError as error:
            if own_variables:  # the template may be sound, and only this row's variables at fault
                raise BadRow(f"With the row's chat_template_kwargs: {error.cause}", error.fix) from None
            raise

    def _no_template(self) -> InputError:
        if self.dated_templates:
            return InputError(
                f"The model has the chat templates {', '.join(self.dated_templates)}, but no default one.",
                "Name one with --chat_template.",
            )
        return InputError(
            "The data needs a chat template, and the model has none.",
            "Use the model's instruct version, or give --chat_template a file or a name, such as chatml. "
            "The smallest template, which needs no new tokens, is --chat_template "
            "'{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}'.",
        )


def _is_free_text(value: object) -> bool:
    """Whether a variable holds content. A short word in lower case, such as `high`, is a setting."""
    if isinstance(value, dict | list):
        return bool(value)
    return isinstance(value, str) and not re.fullmatch("[a-z]{0,8}", value)


def check_rendered_answer(message: Message, turn: str, index: int) -> None:
    """Refuses a rendered turn that lacks any of the message's text, tool names or arguments."""
    answer = split_inline_reasoning(message["content"])[1]
    if not _text_contains(turn, answer):
        if answer.lstrip().startswith(OPEN_TAG):
            raise BadRow(f"Message {index + 1} opens <think> and never closes it.", "Complete the answer.")
        raise answer_not_located_error(index, "the template changes its text")
    for function in (call["function"] for call in message.get("tool_calls", ())):
        for value in (function["name"], *_keys_and_values(function["arguments"])):
            if not _text_contains(turn, value):
                raise BadRow(
                    f"The chat template would drop or change {value[:60]!r} "
                    f"in a tool call of message {index + 1}.",
                    "Give a template that renders all of it, with --chat_template, or choose another model.",
                )


def find_dropped_context(
    text: str, turns: Mapping[int, Span], messages: list[Message], learn: list[bool], tools: Tools
) -> set[str]:
    """Names the kinds of context that `text` lacks in whole or in part, such as "a tool's result"."""
    missing = set()
    position = 0
    stops = iter([*(start for start, _ in turns.values()), len(text)])
    stop = next(stops)
    for index, message in enumerate(messages):
        what = _ROLE_TEXTS.get(message["role"], _SYSTEM_TEXT)
        if index in turns:
            start, position = turns[index]
            stop = next(stops)
            if not learn[index] and not _text_contains(
                text[start:position], split_inline_reasoning(message["content"])[1]
            ):
                missing.add(what)
            continue
        # Looking between the answers first keeps a long conversation linear. A few templates move a message.
        content = message["content"].strip()
        if IMAGE_MARKER_START in content:
            missing |= {
                what for piece in IMAGE_MARKER.split(content)[::2] if not _text_contains(text, piece.strip())
            }
        elif (found := text.find(content, position, stop)) >= 0:
            position = found + len(content)
        elif what not in missing and not (
            _text_contains(text[position:stop], content) or _text_contains(text, content)
        ):
            missing.add(what)
    for key, value in _tool_definition_texts(tools or [], "tools"):
        if (
            value not in text
            and (what := f"a tool's {key!r}") not in missing
            and not _text_contains(text, value)
        ):
            missing.add(what)
    return missing


def _text_contains(text: str, value: str) -> bool:
    """Whether `text` holds `value`, up to whitespace and the escapes of JSON and of Python."""
    if value in text:
        return True
    spellings = [json.dumps(value, ensure_ascii=False)[1:-1], json.dumps(value)[1:-1], repr(value)[1:-1]]
    spellings.append(spellings[0].replace('\\"', '"').replace("'", "\\'"))
    if any(spelling in text for spelling in spellings):
        return True
    text = without_spaces(text)
    return any(without_spaces(spelling) in text for spelling in (value, *spellings))


def _keys_and_values(value: object) -> Iterator[str]:
    """Yields a JSON value's keys and leaves as text. Not true, false or null, whose spellings vary."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _keys_and_values(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield as_text(value, "")


def _tool_definition_texts(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yields the texts of a tool's definition, each with the key that it stands under."""
    if isinstance(value, list):
        for item in value:
            yield from _tool_definition_texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if key in _NAMED_CHILDREN:
                yield key, name
                yield from _tool_definition_texts(item, "parameters")
            elif name != "type":  # templates translate types into other languages
                yield from _tool_definition_texts(item, name)
    else:
        yield from ((key, text) for text in _keys_and_values(value))


def refuse_dropped_content(findings: Sequence[str], template: ChatTemplate, *, may_rewrite: bool) -> None:
    """Refuses a row whose text, by these findings, would teach something else than the row says."""
    for finding in findings:
        if (what := finding.removeprefix(MISSING)) in MESSAGE_TEXTS:
            raise BadRow(
                f"The chat template would drop or change a part of {what}.",
                "Give a template that renders all of it, with --chat_template. If that part is a switch,"
                " such as /no_think, take it out and set it with --chat_template_kwargs.",
            )
        if finding in _REWRITES and not may_rewrite:
            raise BadRow(
                f"The chat template {_REWRITES[finding]}, and this row must stay one example.",
                "Give the earlier answers weight 0, or learn them as rewritten with --exact_context false.",
            )
        if finding == "reasoning_while_off":
            switch = template.thinking_switch
            raise BadRow(
                "An answer has reasoning, but the chat template's prompt turns thinking off.",
                f"Turn it on with --chat_template_kwargs {shlex.quote(json.dumps(switch))}, or in a column of"
                " that name for the rows that reason. Or take the reasoning out."
                if switch
                else "Take out the reasoning, or what turns it off; or give another --chat_template.",
            )


def template_notes(counts: Mapping[str, int]) -> dict[str, int]:
    """Picks from a source's counts those that are about the chat template."""
    return {
        key: count for key, count in counts.items() if key in _WARNINGS or key.startswith((MISSING, UNREAD))
    }


def template_warnings(notes: Mapping[str, int]) -> Iterator[str]:
    """Yields a warning for each of the `template_notes`."""
    for key, count in sorted(notes.items()):
        if key in _WARNINGS:
            yield _WARNINGS[key].format(count)
        elif key.startswith(UNREAD):
            name = key.removeprefix(UNREAD)
            yield f"Rows whose chat_template_kwargs set {name!r}, which the chat template never reads: {count:,}."
        else:
            yield (
                f"Rows in which the chat template drops or changes {key.removeprefix(MISSING)}: {count:,}. "
                "`qlora-dist inspect` shows what the model sees."
            )
