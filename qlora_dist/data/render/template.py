"""Chooses a Jinja chat template and renders conversations with it."""

import datetime
import difflib
import importlib.util
import json
import re
from collections.abc import Collection, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jinja2

from qlora_dist.data.parse.images import IMAGE_MARKER, IMAGE_MARKER_START
from qlora_dist.data.parse.messages import REASONING_KEYS, Message
from qlora_dist.data.parse.values import BadRow, VerbatimFloat, map_leaves
from qlora_dist.errors import InputError

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"
# Gemma's form of the same. Only its templates write it, from the field.
OPEN_CHANNEL = "<|channel>thought\n"
CLOSE_CHANNEL = "<channel|>"
_EMPTY_BLOCK = re.compile(r"\s*(?:<think>)?\s*(</think>\n*)")

Tools = list[dict[str, Any]] | None

_PROBE_TEXT = re.compile(r"Zq[0-9a-z]+?probe")
# Each variable with its value for on, and for off.
_THINKING_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
    ("reasoning", True, False),
)
_NUMBER_STAND_IN = 8_190_273_645_500_000
_SPELLED_NUMBER = re.compile(r"81902736455\d{5}")

# A tokenizer has one template, several by name, or none.
Templates = str | dict[str, str] | None

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class ChatTemplate:
    """One Jinja template, with the tokenizer's `named_tokens` and the user's `variables`."""

    def __init__(
        self,
        text: str,
        named_tokens: Mapping[str, object],
        variables: Mapping[str, object],
        *,
        needs_tools: bool = False,
        image_token: str | None = None,
    ) -> None:
        self._text = text
        # transformers copies each variable for every rendering, so only those that are read are passed.
        self._named_tokens = {name: token for name, token in named_tokens.items() if name in text}
        self._variables = variables
        self._image_token = image_token
        self._needs_tools = needs_tools  # a `tool_use` template may fail on a probe that has none
        self._checked_outlines: set[tuple[object, ...]] = set()
        self.unread_variables = unused_template_kwargs(variables, text)

    def client_request(self, messages: list[Message], tools: Tools) -> dict[str, object]:
        """The arguments of `apply_chat_template` with which a client asks for the answer to `messages`."""
        return {**self._variables, "conversation": self.adapt_messages(messages), "tools": tools}

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Converts messages to the form of content and tool calls that this template reads."""
        if self._wants_parts or self._image_token:
            messages = [
                {**it, "content": as_content_parts(it["content"])}
                if self._wants_parts or IMAGE_MARKER_START in it["content"]
                else it
                for it in messages
            ]
        return [
            _respell_tool_calls(it, *self._call_spelling) if "tool_calls" in it else it for it in messages
        ]

    def render(self, messages: list[Message], tools: Tools = None, *, as_prompt: bool = False) -> str:
        """Renders a conversation. `as_prompt` adds the generation prompt. Images stay markers."""
        text = self._render_exact_numbers(messages, tools, as_prompt)
        return restore_image_markers(text, messages, self._image_token) if self._image_token else text

    def _render_exact_numbers(self, messages: list[Message], tools: Tools, as_prompt: bool) -> str:
        if not tools and not any("tool_calls" in message for message in messages):
            return self._render_jinja(self.adapt_messages(messages), None, as_prompt)

        # The template's tojson would print 1.50 as 1.5, so such numbers pass through it as stand-ins.
        spellings: dict[str, str] = {}

        def stand_in(leaf: object) -> object:
            if not isinstance(leaf, VerbatimFloat):
                return leaf
            number = _NUMBER_STAND_IN + len(spellings)
            spellings[str(number)] = leaf.text
            return number

        messages, tools = map_leaves([messages, tools], stand_in)
        text = self._render_jinja(self.adapt_messages(messages), tools, as_prompt)
        return _SPELLED_NUMBER.sub(lambda match: spellings.get(match[0], match[0]), text)

    def check_nothing_dropped(
        self, messages: list[Message], tools: Tools, *, as_prompt: bool = False
    ) -> None:
        """Renders the conversation's outline with a unique word in every place, and looks for each word."""
        outline = (
            bool(tools),
            as_prompt,
            *((it["role"], bool(it["content"].strip()), len(it.get("tool_calls", ()))) for it in messages),
        )
        if outline in self._checked_outlines:
            return
        expected = {probe_text("tool"): "the tools"} if tools else {}
        probes = []
        for number, message in enumerate(messages, 1):
            probe = dict(message)
            if message["content"].strip():
                probe["content"] = probe_text(number)
                expected[probe["content"]] = f"the text of message {number} ({message['role']})"
            if calls := message.get("tool_calls"):
                labels = [f"{number}x{index}" for index in range(len(calls))]
                probe["tool_calls"] = [
                    {**call, "function": probe_call(label)["function"]}
                    for call, label in zip(calls, labels, strict=True)
                ]
                for word in (probe_text(label + part) for label in labels for part in ("name", "value")):
                    expected[word] = f"a tool call of message {number}"
            probes.append(probe)
        text = self.render(probes, probe_tools() if tools else None, as_prompt=as_prompt)
        found = set(_PROBE_TEXT.findall(text))
        if dropped := dict.fromkeys(what for word, what in expected.items() if word not in found):
            raise BadRow(
                f"The chat template would drop {' and '.join(dropped)}.",
                "Give a template that renders all of it, with --chat_template, or choose another model.",
            )
        self._checked_outlines.add(outline)

    def _render_jinja(self, messages: list[Message], tools: Tools, as_prompt: bool) -> str:
        if self._needs_tools and not tools:
            tools = probe_tools()
        is_only_text = not (tools or self._variables) and all(
            len(it) == 2 and type(it["content"]) is str for it in messages
        )
        try:
            if is_only_text:  # nothing for transformers to convert, which would take as long as rendering
                return _compile_template(self._text).render(
                    messages=messages,
                    tools=tools,
                    documents=None,
                    add_generation_prompt=as_prompt,
                    **self._named_tokens,
                )
            from transformers.utils.chat_template_utils import render_jinja_template

            rendered, _ = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self._text,
                add_generation_prompt=as_prompt,
                **{**self._named_tokens, **self._variables},
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}",
                "Correct it.",
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRow(
                f"The chat template cannot render this conversation: {error}",
                "Change the conversation to what the template expects, or give another with --chat_template.",
            ) from None
        return rendered[0]

    def _render_or_empty(self, messages: list[Message], tools: Tools = None) -> str:
        try:
            return self._render_jinja(messages, tools, False)
        except BadRow:
            return ""

    @cached_property
    def ignores_reasoning(self) -> bool:
        """Whether the last answer's reasoning is left out when it comes in a field."""
        return probe_text("thought") not in self._reasoning_probes[0]

    @cached_property
    def needs_reasoning_field(self) -> bool:
        """Whether the template has a form for reasoning, but would take <think> tags for part of the answer."""
        in_field, inline = map(without_spaces, self._reasoning_probes)
        return not self.ignores_reasoning and in_field != inline

    @cached_property
    def thinking_switch(self) -> dict[str, object]:
        """The variable that would turn thinking on. Empty if it is on, or if the template has no such switch."""

        def prompt(**changes: object) -> str | None:
            other = ChatTemplate(
                self._text, self._named_tokens, {**self._variables, **changes}, needs_tools=self._needs_tools
            )
            try:
                return other.render([{"role": "user", "content": "?"}], as_prompt=True)
            except BadRow:
                return None

        if opens_reasoning(prompt() or ""):
            return {}
        for name, on, off in _THINKING_SWITCHES:
            if (
                name in self._text
                and prompt(**{name: off}) == prompt() != (thinking := prompt(**{name: on}))
                and thinking
            ):
                return {name: on}
        return {}

    @cached_property
    def _reasoning_probes(self) -> list[str]:
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": "!", **dict.fromkeys(REASONING_KEYS, probe_text("thought"))}
        spellings = (answer, with_inline_reasoning(answer, ""))
        return [self._render_or_empty(self.adapt_messages([question, it])) for it in spellings]

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template reads content only as a list of parts, as those of vision-language models may."""
        word = probe_text("user")
        as_text, as_content_parts = (
            word in self._render_or_empty([{"role": "user", "content": content}])
            for content in (word, [{"type": "text", "text": word}])
        )
        return as_content_parts and not as_text

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool]:
        """Whether the template needs arguments as JSON text, and whether it needs empty content as null."""
        question = {"role": "user", "content": "?"}
        call = {"role": "assistant", "content": "", "tool_calls": [probe_call("")]}
        for spelling in ((False, False), (False, True), (True, False), (True, True)):
            text = self._render_or_empty([question, _respell_tool_calls(call, *spelling)], probe_tools())
            if probe_text("value") in text and "{'key'" not in text:
                return spelling
        return False, False


@cache
def _compile_template(text: str) -> jinja2.Template:
    """Compiles a template in transformers' own sandbox, with its filters and functions."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(text).environment.from_string(text)
    template.globals = dict(template.globals)  # as a ChainMap, it is walked twice in every rendering
    return template


def _respell_tool_calls(message: Message, arguments_as_text: bool, empty_as_null: bool) -> Message:
    calls = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
    for function in (call["function"] for call in calls if arguments_as_text):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    content = None if empty_as_null and not message["content"] else message["content"]
    return {**message, "content": content, "tool_calls": calls}


def choose_templates(given: str | None, own: Templates, *, has_bos: bool) -> Templates:
    """Resolves `--chat_template`, which is `given`, for a tokenizer whose templates are `own`."""
    if given is None:
        return own
    text = _read_template(given, own)
    # Jinja prints a missing variable as nothing, but fails to add it to a string, here and in a server.
    if not has_bos and re.search(r"bos_token\s*\+|\+\s*bos_token", text):
        return "{% set bos_token = bos_token | default('') %}{{ '' }}" + text
    return text


def _read_template(given: str, own: Templates) -> str:
    """Reads a template that is given as Jinja text, as a file or by name. A file wins over a name."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (FileNotFoundError, IsADirectoryError):
        return _template_by_name(given, own if isinstance(own, dict) else {})
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--chat_template is neither Jinja text nor a UTF-8 file: {error}",
            "Give the path of a .jinja file.",
        ) from None


def template_name(templates: Templates, *, has_tools: bool) -> str:
    """Which of a tokenizer's templates renders a row, by the rule of `apply_chat_template`."""
    return "tool_use" if has_tools and isinstance(templates, dict) and "tool_use" in templates else "default"


def trl_templates() -> dict[str, Path]:
    """The files of the templates that trl ships, by name. Importing trl would take seconds."""
    spec = importlib.util.find_spec("trl")
    folders = (spec and spec.submodule_search_locations) or []
    return {path.stem: path for it in folders for path in sorted(Path(it, "chat_templates").glob("*.jinja"))}


def _template_by_name(name: str, own: dict[str, str]) -> str:
    texts, files = {"chatml": CHATML, **own}, trl_templates()
    if name in texts:
        return texts[name]
    if name in files:
        return files[name].read_text("utf-8")
    names = [*texts, *(it for it in files if not it.endswith("_training"))]
    close = difflib.get_close_matches(Path(name).name.removesuffix(".jinja").lower(), names, n=6)
    raise InputError(
        f"--chat_template {name} is neither Jinja text nor a file, nor a known name.",
        f"Give the path of a .jinja file, or a name. {'The closest' if close else 'The names'} are "
        f"{', '.join(close or names)}.",
    )


def without_spaces(text: str) -> str:
    """Removes all whitespace, which templates trim and add as they like."""
    return "".join(text.split())


def split_inline_reasoning(content: str) -> tuple[str, str]:
    """Splits content into its opening reasoning block, with tags and trailing space, and the rest."""
    if CLOSE_TAG not in content:
        return "", content
    rest = content.rpartition(CLOSE_TAG)[2].lstrip()
    return content[: len(content) - len(rest)], rest


def reasoning_of(message: Message) -> list[str]:
    """Each text that the message gives as its reasoning."""
    if len(message) == 2 and CLOSE_TAG not in message["content"]:
        return []  # the common case, kept quick
    inline = message["content"].rpartition(CLOSE_TAG)[0].strip().removeprefix(OPEN_TAG)
    texts = [inline, *(message.get(key, "") for key in REASONING_KEYS)]
    return [text for text in texts if text.strip()]


def shows_reasoning(turn: str, message: Message) -> bool:
    """Whether the rendered `turn` has all the message's reasoning, with its answer and calls after that."""
    if not (thoughts := reasoning_of(message)):
        return True
    sequels = [split_inline_reasoning(message["content"])[1].rstrip()]
    sequels += [call["function"]["name"] for call in message.get("tool_calls", ())[:1]]
    return all(
        _appear_in_order(turn, thought.strip(), sequel)
        or _appear_in_order(*map(without_spaces, (turn, thought, sequel)))
        for thought in thoughts
        for sequel in sequels
    )


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt leaves the model inside a reasoning block."""
    return prompt.rstrip().endswith(OPEN_TAG)


def closes_reasoning(prompt: str) -> bool:
    """Whether the prompt closes the reasoning block, or writes an empty one, so that the model answers at once."""
    return prompt.rstrip().endswith((CLOSE_TAG, CLOSE_CHANNEL))


def with_reasoning_field(message: Message, *, is_opened: bool) -> Message:
    """Moves inline reasoning to the field. Where prompts open the block, data may lack the opening tag."""
    thought, closed, answer = message["content"].lstrip().partition(CLOSE_TAG)
    is_inline = closed and (thought.startswith(OPEN_TAG) or (is_opened and OPEN_TAG not in thought))
    if not is_inline or _reasoning_field(message):
        return message
    thought = thought.removeprefix(OPEN_TAG).strip()
    return {**message, "content": answer.lstrip(), **dict.fromkeys(REASONING_KEYS, thought)}


def with_every_reasoning_key(message: Message) -> Message:
    """Gives the field all its names, since each template reads just one. An empty field would hide tags."""
    if thought := _reasoning_field(message):
        return {**message, **{key: message.get(key) or thought for key in REASONING_KEYS}}
    if CLOSE_TAG in message["content"]:
        return {key: value for key, value in message.items() if key not in REASONING_KEYS or value}
    return message


def with_inline_reasoning(message: Message, prompt: str) -> Message:
    """Moves the field's reasoning into the content. A block that `prompt` opens is closed, even if empty."""
    thought = _reasoning_field(message)
    if not thought and (CLOSE_TAG in message["content"] or not opens_reasoning(prompt)):
        return message
    gap = "" if prompt.endswith(OPEN_TAG) else "\n"
    block = f"{OPEN_TAG}{gap}{thought.strip()}{gap}{CLOSE_TAG}{gap}{gap}"
    return {**_without_reasoning_field(message), "content": block + message["content"]}


def without_reasoning(message: Message) -> Message:
    """Removes a message's reasoning, inline or in a field."""
    return {**_without_reasoning_field(message), "content": split_inline_reasoning(message["content"])[1]}


def write_reasoning(prompt: str, message: Message, bare_turn: str) -> str:
    """Writes what follows `prompt`: the message's reasoning, then `bare_turn`, which was rendered without it."""
    block = split_inline_reasoning(with_inline_reasoning(message, prompt)["content"])[0]
    if opens_reasoning(prompt) and block.lstrip().startswith(OPEN_TAG):
        prefilled_gap = prompt.rpartition(OPEN_TAG)[2]
        block = block.lstrip().removeprefix(OPEN_TAG).removeprefix(prefilled_gap)
    if empty := _EMPTY_BLOCK.match(bare_turn):
        block = block if reasoning_of(message) else empty[1]  # the template's own way to close it
        bare_turn = bare_turn[empty.end() :]
    return block + bare_turn


def _reasoning_field(message: Message) -> str:
    return next((it for key in REASONING_KEYS if (it := message.get(key, "")).strip()), "")


def _without_reasoning_field(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _appear_in_order(text: str, first: str, second: str) -> bool:
    position = text.find(first)
    return position >= 0 and text.find(second, position + len(first)) >= 0


def as_content_parts(content: str) -> list[dict[str, str]]:
    """Splits a message's content into text and image parts, as vision-language templates read it."""
    pieces = IMAGE_MARKER.split(content)
    return [
        {"type": "image"} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]


def restore_image_markers(text: str, messages: list[Message], image_token: str) -> str:
    """Puts each image's marker where the template wrote its image token."""
    showing = [message for message in messages if IMAGE_MARKER_START in message["content"]]
    if not showing:
        return text
    if any(message["role"] == "assistant" for message in showing):
        raise BadRow(
            "An answer holds an image, and the model writes only text.", "Move it to the user's message."
        )
    marks = [match[0] for message in showing for match in IMAGE_MARKER.finditer(message["content"])]
    first, *rest = text.split(image_token)
    if len(rest) != len(marks):
        raise BadRow(
            f"The chat template writes {image_token} {len(rest)} time(s) for {len(marks)} image(s).",
            "Give the model's template for images with --chat_template, and keep them in the user's messages.",
        )
    return first + "".join(mark + piece for mark, piece in zip(marks, rest, strict=True))


def message_text_bounds(content: str) -> tuple[int, int]:
    """Where a message's words start and end, inside the whitespace and the images around them."""
    words = IMAGE_MARKER.sub(lambda match: " " * len(match[0]), content)
    if not words.strip():
        return (len(content),) * 2 if words != content else (0, 0)
    return len(words) - len(words.lstrip()), len(words.rstrip())


def probe_text(label: object) -> str:
    """Returns a unique word for probing a template, which none holds and none would alter."""
    return f"Zq{label}probe"


def probe_call(label: object) -> dict[str, Any]:
    """A tool call made of probe text."""
    function = {"name": probe_text(f"{label}name"), "arguments": {"key": probe_text(f"{label}value")}}
    return {"id": "call00001", "type": "function", "function": function}


def probe_tools() -> list[dict[str, Any]]:
    """A list of one tool, whose name is probe text."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {"name": probe_text("tool"), "description": "A tool.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def with_fixed_date(template: str, date: datetime.date) -> str:
    """Shadows `strftime_now` with a macro: transformers lets no function into a template's variables."""
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", template)))
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(date.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + template


def unused_template_kwargs(names: Collection[str], templates: Templates) -> list[str]:
    text = " ".join(templates.values()) if isinstance(templates, dict) else templates or ""
    return [name for name in names if not re.search(rf"\b{re.escape(name)}\b", text)]
