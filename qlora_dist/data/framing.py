"""The prompt format and chat template that a run saves, and a check that a server gets the trained tokens."""

import dataclasses
import datetime
import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

from qlora_dist.config.data import (
    DataSettings,
    parse_format_string,
)
from qlora_dist.data.parse.shapes import RowSchema, detect_schema
from qlora_dist.data.parse.values import BadRow, column_key
from qlora_dist.data.render.examples import TokenizerTestCase
from qlora_dist.data.render.prompt_format import Prompt, PromptDefaults, PromptFormat, PromptRenderer
from qlora_dist.data.render.template import Templates, probe_text, unused_template_kwargs, with_fixed_date
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# Jinja drops the line break after a comment or a block.
_SAVED_TEMPLATE_HEADER = "{# qlora-dist: frames a request as the model was trained. #}\n"
_SYSTEM, _QUESTION, _ANSWER = map(probe_text, ("system", "question", "answer"))
_PROBE_TO_JINJA = {_SYSTEM: "system", _QUESTION: "message['content']", _ANSWER: "message['content']"}
_LONGEST_SHOWN = 200


class TrainedRowFormat(TypedDict):
    """A row schema and prompt style that a run trained on, as `PromptFormat.trained` stores it."""

    kind: str
    main: str
    answer: str | None
    style: str
    source: NotRequired[str]  # the last part of its path
    flags: NotRequired[dict[str, object]]  # its value of each flag that any source has set for itself


def same_source_first(trained: Sequence[TrainedRowFormat], path: str) -> list[TrainedRowFormat]:
    """Sorts the trained formats so that a source with the file name of `path` comes first."""
    return sorted(trained, key=lambda entry: entry.get("source") != Path(path).name)


def without_source_flags(
    trained: Sequence[TrainedRowFormat], names: Collection[str]
) -> list[TrainedRowFormat]:
    """Takes out the flags that the user gives now, so that those hold for every source."""
    return [
        {**entry, "flags": {name: value for name, value in entry["flags"].items() if name not in names}}
        if "flags" in entry
        else entry
        for entry in trained
    ]


def source_formats(run: PromptFormat) -> list[PromptFormat]:
    """Returns the format of each training source, or only the run's if they all shared it."""
    formats = [
        dataclasses.replace(run.with_flags(it["flags"]), trained=[it]) for it in run.trained if "flags" in it
    ]
    return formats or [run]


def select_prompt_format(formats: list[PromptFormat], prompt: Prompt) -> PromptFormat:
    """Returns the first format that was trained on rows like this prompt; for a string, the first."""
    return next((it for it in formats if format_matches_prompt(it, prompt)), formats[0])


def format_matches_prompt(candidate: PromptFormat, prompt: Prompt) -> bool:
    if not isinstance(prompt, dict):
        return isinstance(prompt, str) or any(it["kind"] == "conversation" for it in candidate.trained)
    shape = detect_schema(prompt, candidate.hints, needs_answer=False)
    return shape is not None and any(it["main"] == shape.main for it in candidate.trained)


def chat_templates_to_save(run: PromptFormat, tokenizer: "PreTrainedTokenizerBase") -> Templates:
    """Returns the chat template to save, which by default formats a user's turn as the run did.

    The run's record keeps the template without these defaults, and our own commands use that one.
    """
    served = _format_for_serving(run)
    if served is None:
        return run.chat_template
    is_chat = served.trained[0]["style"] == "chat"
    if is_chat and served.opening_system is None and not served.variables:
        return run.chat_template
    formatter = PromptRenderer(served, SpanTokenizer(tokenizer))
    if not is_chat:
        text = format_to_chat_template(formatter) or _jinja_for_filled_prompts(formatter)
        return {**run.chat_template, "default": text} if isinstance(run.chat_template, dict) else text
    if isinstance(run.chat_template, dict):
        return {name: template_with_defaults(text, formatter) for name, text in run.chat_template.items()}
    return template_with_defaults(run.chat_template or "", formatter)


def has_saved_defaults(template: bytes) -> bool:
    """Whether `chat_templates_to_save` has written a run's prompt format into this template."""
    return template.startswith(_SAVED_TEMPLATE_HEADER.encode())


def template_with_defaults(
    template: str, formatter: PromptRenderer, fixed: Mapping[str, object] | None = None
) -> str:
    """Writes the run's system prompt and variables into a template as defaults. `fixed` ones always hold."""
    run = formatter.format
    lines = [f"{{% set {name} = {jinja_literal(value)} %}}" for name, value in (fixed or {}).items()]
    lines += [
        f"{{% if {name} is not defined %}}{{% set {name} = {jinja_literal(value)} %}}{{% endif %}}"
        for name, value in run.variables.items()
        if name.isidentifier()
    ]
    if (text := run.opening_system) is not None:
        masker = formatter.chat.masker_for_row(has_tools="default" not in formatter.chat.dated_templates)
        system = masker.template.adapt_messages([{"role": "system", "content": text}])
        lines.append(
            "{% if messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{% set messages = {jinja_literal(system)} + messages %}}{{% endif %}}"
        )
    return (
        "".join([_SAVED_TEMPLATE_HEADER, *(f"{line}\n" for line in lines), template]) if lines else template
    )


def format_to_chat_template(formatter: PromptRenderer) -> str | None:
    """Converts a run's --prompt_template to a chat template. None if a user's turn can't fill it."""
    try:
        return _jinja_for_turns(formatter, "")
    except BadRow:
        return None


def jinja_literal(value: object) -> str:
    """Writes a value as a Jinja literal. Whatever a string holds, it stays a string."""
    if isinstance(value, dict):
        return (
            "{ "
            + ", ".join(f"{jinja_literal(key)}: {jinja_literal(item)}" for key, item in value.items())
            + " }"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(jinja_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def prompt_defaults_of(run: PromptFormat) -> PromptDefaults:
    """Returns the parts of a run's prompt format that a later run inherits."""
    if (served := _format_for_serving(run)) is None:
        return {}
    shape = served.trained[0]
    defaults: PromptDefaults = {
        "system_prompt": served.opening_system,
        "chat_template_kwargs": served.variables or None,
        "input_separator": served.input_separator,
    }
    if shape["style"] != "chat":
        defaults |= {"prompt_template": shape["style"], "no_input_template": served.no_input_template}
        defaults["columns"] = {shape["main"]: "prompt", shape["answer"]: "completion"}
    return {name: value for name, value in defaults.items() if value is not None}


def defaults_not_overridden(
    defaults: PromptDefaults, settings: DataSettings, templates: Templates
) -> PromptDefaults:
    """Keeps the inherited prompt defaults that no flag sets, and that these chat templates read."""
    taken = {
        "system_prompt": settings.system_prompt is not None,
        "input_separator": settings.input_separator is not None,
        "chat_template_kwargs": settings.chat_template_kwargs == {},
        **dict.fromkeys(
            ("prompt_template", "no_input_template", "columns"),
            settings.prompt_template != "auto" or settings.chat_template is not None,
        ),
    }
    kept = {name: value for name, value in defaults.items() if not taken[name]}
    variables = kept.pop("chat_template_kwargs", {})
    unread = unused_template_kwargs(variables, templates)
    read = {name: value for name, value in variables.items() if name not in unread}
    return kept | ({"chat_template_kwargs": read} if read else {})


def adapt_formats_to_columns(defaults: PromptDefaults, columns: Collection[str]) -> dict[str, str]:
    """Fits the inherited format strings to data whose prompt and answer columns may have other names."""
    present = set(map(column_key, columns))
    renamed = {name: role for name, role in defaults.get("columns", {}).items() if name not in present}

    def fitted(text: str) -> str:
        parts = parse_format_string(text)
        if not any(field and column_key(field) in renamed for _, field in parts):
            return text
        return "".join(
            words.replace("{", "{{").replace("}", "}}")
            + (f"{{{renamed.get(column_key(field), field)}}}" if field else "")
            for words, field in parts
        )

    return {
        name: fitted(defaults[name]) for name in ("prompt_template", "no_input_template") if name in defaults
    }


def describe_prompt_defaults(defaults: Mapping[str, object]) -> str:
    """Describes prompt defaults as flags, each with the value that turns it off. Empty if there are none."""
    return "; ".join(_defaults_as_flags(defaults))


def _defaults_as_flags(defaults: Mapping[str, object]) -> Iterator[str]:
    for name, off in (
        ("system_prompt", "null"),
        ("chat_template_kwargs", "null"),
        ("prompt_template", "chat"),
    ):
        if (value := defaults.get(name)) not in (None, {}, "auto", "chat"):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
            yield f"--{name} {shlex.quote(text)} (--{name} {off} turns it off)"


def _format_for_serving(run: PromptFormat) -> PromptFormat | None:
    """Returns the one format that a request's messages should get. None if no prompts were trained on."""
    own = [
        dataclasses.replace(source, trained=[entry])
        for source in source_formats(run)
        for entry in source.trained
        if entry["kind"] not in ("plain text", "token ids")
    ]
    # Prompts that came in the chat template were joined as they are, and a request still needs that template.
    own = [it for it in own if not (it.trained[0]["style"] == "raw" and run.is_pretemplated)]
    alike = [it for it in own if it.trained[0]["style"] == "chat"] or own
    if not alike and run.inherited:  # A stage on plain text leaves the prompt format as it was.
        formats = adapt_formats_to_columns(run.inherited, [])
        entry = {"kind": "prompt and answer", "main": "prompt", "answer": "completion"}
        entry["style"] = formats.get("prompt_template", "chat")
        alike = [
            dataclasses.replace(run, trained=[entry], no_input_template=formats.get("no_input_template"))
        ]
    if not alike or (alike[0].trained[0]["style"] == "chat" and not run.chat_template):
        return None
    # A request can't take a default away, so there is none that a source did without.
    first = alike[0]
    has_system = all(it.opening_system is not None for it in alike)
    return dataclasses.replace(
        first,
        system_prompt=first.opening_system if has_system else None,
        chat_template_kwargs={
            name: value
            for name, value in first.variables.items()
            if all(name in it.variables for it in alike)
        },
        inherited={},
        shared={},
    )


def _jinja_for_turns(formatter: PromptRenderer, check: str) -> str:
    """Writes a chat template that puts each user's turn into the format string, after running `check` on it."""
    run, vocabulary = formatter.format, formatter.vocabulary
    entry = run.trained[0]
    shape = RowSchema(entry["kind"], entry["main"], entry["answer"])

    def exchange(system: str) -> tuple[str, str]:
        own = PromptRenderer(dataclasses.replace(run, system_prompt=system), vocabulary)
        row: dict[str, object] = {shape.main: _QUESTION, shape.answer or "": _ANSWER}
        [rendered] = own.render_examples(row, shape, entry["style"], True, Counter())
        start = rendered.supervised[0][0]
        return rendered.text[:start], rendered.text[start:]

    (opening, _), (bare, answer) = exchange(_SYSTEM), exchange("")
    later = bare.removeprefix(vocabulary.bos)
    return (
        f"{_SAVED_TEMPLATE_HEADER}{{% set has_system = messages[0]['role'] in ['system', 'developer'] %}}\n"
        f"{{% set system = messages[0]['content'] if has_system else {jinja_literal(run.opening_system or '')} %}}\n"
        "{% for message in (messages[1:] if has_system else messages) %}\n"
        f"{{% if message['role'] == 'assistant' %}}{_jinja_print(answer)}{{% else %}}{check}"
        f"{{% if not loop.first %}}{_jinja_print(later)}{{% elif system %}}{_jinja_print(opening)}"
        f"{{% else %}}{_jinja_print(bare)}{{% endif %}}\n{{% endif %}}\n{{% endfor %}}"
    )


def _jinja_for_filled_prompts(formatter: PromptRenderer) -> str:
    """Writes a chat template for a format of several fields, which refuses a turn that the client didn't fill."""
    run = formatter.format
    entry = run.trained[0]
    parts = parse_format_string(entry["style"])
    ends = [number for number, (_, field) in enumerate(parts) if field in (entry["answer"], "completion")]
    asking = parts[: ends[0] + 1] if ends else parts
    words = [text.strip() for text, _ in asking if text.strip()]
    refusal = f"This model was trained on prompts of the form {entry['style']!r}. Send one that is filled in."
    lacks = " or ".join(f"{jinja_literal(text)} not in message['content']" for text in words)
    check = (
        f"{{% if {lacks} %}}{{{{ raise_exception({jinja_literal(refusal)}) }}}}{{% endif %}}" if words else ""
    )
    places_system = any(field == "system" for _, field in parts)
    whole = dataclasses.replace(
        run,
        system_prompt="" if places_system else run.opening_system,
        trained=[{**entry, "kind": "prompt and answer", "style": "raw"}],
    )
    return _jinja_for_turns(PromptRenderer(whole, formatter.vocabulary), check)


def _jinja_print(text: str) -> str:
    """Writes Jinja that prints `text`, with the request's texts in place of the probes."""
    pieces = re.split(f"({'|'.join(_PROBE_TO_JINJA)})", text)
    return "".join(
        f"{{{{ {_PROBE_TO_JINJA.get(piece) or jinja_literal(piece)} }}}}" for piece in pieces if piece
    )


def check_saved_tokenizer(
    folder: Path,
    specimens: list[TokenizerTestCase],
    trained_with: "PreTrainedTokenizerBase",
    date: datetime.date,
    *,
    trust_remote_code: bool,
) -> str | None:
    """Checks that the saved tokenizer and template give the trained ids, and returns a mismatch in words.

    It logs the outcome and never raises, so it cannot cost a run its result.
    """
    if not specimens:
        logger.info("The data has no text that the saved tokenizer could be checked on.")
        return None
    from transformers import AutoTokenizer

    try:
        saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        vocabulary = SpanTokenizer(trained_with)
        difference = next(
            filter(None, (_tokenization_mismatch(it, saved, vocabulary, date) for it in specimens)), None
        )
    except Exception as error:
        difference = f"using it fails with {type(error).__name__}: {error}"
    if difference is None:
        logger.info(
            f"The saved tokenizer gives the ids that were trained on, in {len(specimens)} example(s)."
        )
        return None
    mismatch = (
        f"The tokenizer in {folder} does not give the ids that were trained on: {difference}. "
        "The trained weights are whole, but a server that uses this tokenizer will prompt them in another way."
    )
    logger.warning(mismatch)
    return mismatch


def _tokenization_mismatch(
    specimen: TokenizerTestCase,
    saved: "PreTrainedTokenizerBase",
    vocabulary: SpanTokenizer,
    date: datetime.date,
) -> str | None:
    text, trained = specimen["text"], specimen["ids"]
    bare = text.removeprefix(vocabulary.bos) if vocabulary.adds_bos else text
    # A template spells out BOS, as some plain text does. For all other text, a server has the tokenizer add it.
    adds_own = "request" not in specimen and vocabulary.with_bos(bare) == text
    served = saved(bare if adds_own else text, add_special_tokens=adds_own, verbose=False)["input_ids"]
    if adds_own and served[len(trained) :] == [saved.eos_token_id]:
        served.pop()  # a tokenizer may add an EOS of its own
    # In training no token spans the start of an answer. A server, given the whole text, cannot know of that.
    if served not in (trained, _encode_unsplit(text, vocabulary)):
        return f"in an example, {_describe_token_mismatch(trained, served, vocabulary, saved)}"

    request = specimen.get("request")
    if not request:
        return None
    template = with_fixed_date(saved.get_chat_template(tools=request["tools"]), date)
    served = saved.apply_chat_template(
        **request, chat_template=template, add_generation_prompt=True, return_dict=False
    )
    prompt = _encode_unsplit(text[: specimen["prompt_length"]], vocabulary)
    return (
        None
        if served == prompt
        else f"in a prompt, {_describe_token_mismatch(prompt, served, vocabulary, saved)}"
    )


def _encode_unsplit(text: str, vocabulary: SpanTokenizer) -> list[int]:
    return vocabulary.encode([RenderedText(text, [], [])]).ids.tolist()


def _describe_token_mismatch(
    trained: list[int], served: list[int], vocabulary: SpanTokenizer, saved: "PreTrainedTokenizerBase"
) -> str:
    place = next(n for n, (ours, theirs) in enumerate(zip_longest(trained, served)) if ours != theirs)
    return (
        f"from token {place + 1} on, training had {vocabulary.ids_to_tokens(trained[place : place + 4])}, "
        f"and it gives {saved.convert_ids_to_tokens(served[place : place + 4])}"
    )
