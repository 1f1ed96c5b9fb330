"""The warnings about columns and keys that the model will not see, with the flags for each likely reading."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import chain

from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.rows.accounts import named_counts
from qlora_dist.data.rows.messages import REASONING_KEYS
from qlora_dist.data.rows.shapes import PROMPT_COLUMNS, Shape
from qlora_dist.data.rows.values import column_key
from qlora_dist.data.rows.verdicts import CHOSEN_COLUMNS, REJECTED_COLUMNS

_NAMES_LISTED = 40
_ANSWER_NAME = re.compile("response|answer|output|completion|target|summary|solution|reply|label")
_CHAT_ONLY_COLUMNS = ("history", "chat_template_kwargs", *REASONING_KEYS)
_KEYS_READ = {
    "message": "Text is read from 'content', an answer's reasoning from 'reasoning_content', "
    "and 'weight': 0 keeps an answer from being learned.",
    "request": "A request's 'messages' and 'tools' are read.",
    "part": "A part's text is read from 'text'.",
    "call": "A call's arguments are read from 'arguments'.",
    "tool": "A tool's schema is read from 'parameters'.",
}


def unread_warnings(counts: Mapping[str, int], plans: list[FilePlan]) -> Iterator[str]:
    """Words what was counted in one source's rows."""
    # The flag takes one list, so each warning gives the whole of it.
    ignored = plans[0].ignore_columns
    for _, name, rows in named_counts(counts, "against"):
        yield (
            f"Rows dropped because the column {name!r} marks them as bad, or as not to be learned: {rows:,}. "
            f"If it means something else, {_ignore_flag([*ignored, name])} learns them too."
        ) + " kto learns from bad answers." * (plans[0].preferences is None)
    by_place: dict[str, dict[str, int]] = {}
    for place, name, rows in named_counts(counts, "unread"):
        by_place.setdefault(place, {})[name] = rows
    listed = {place: sorted(it, key=lambda name: -it[name])[:_NAMES_LISTED] for place, it in by_place.items()}
    ignore_all = _ignore_flag(list(dict.fromkeys(chain(ignored, *listed.values()))))
    for place, names in listed.items():
        rows_with = by_place[place]
        more = f" and {len(rows_with) - len(names):,} more" if len(rows_with) > len(names) else ""
        share = (
            "up to " * (len(set(rows_with.values())) > 1) + f"{rows_with[names[0]]:,} of {counts['rows']:,}"
        )
        if place == "column":
            what = f"the columns {names}{more}"
            pictures = [name for _, name, _ in named_counts(counts, "pictures") if name in names]
            texts = [name for name in names if name not in pictures]
            readings = [_picture_reading(plans[0].shape, name) for name in pictures]
            readings += dict.fromkeys(it for plan in plans for it in _readings(plan, texts))
        else:
            what = f"the keys {names}{more} of {'an' if place[0] == 'a' else 'a'} {place}"
            readings = [_KEYS_READ[place.split()[-1]]]
            if place.endswith(("message", "tool")):
                readings.append(
                    "If the model should see them as they are: a --chat_template that prints them"
                )
        lines = [*readings, f"If they are left out on purpose: {ignore_all}"]
        yield "\n  ".join([f"The model will not see {what}, filled in {share} rows.", *lines])


def _picture_reading(shape: Shape, name: str) -> str:
    opening = f"If {name!r} names pictures that the model should see"
    if shape.kind != "plain text":
        return f"{opening}: put them in a column `image`"
    column = name if name == "file_name" else "image"
    flags = shlex.join(["--prompt_column", column, "--completion_column", shape.main])
    return f"{opening} and describe: {'' if column == name else 'put them in a column `image`, and give '}{flags}"


def _readings(plan: FilePlan, unread: list[str]) -> Iterator[str]:
    shape = plan.shape
    names = list(dict.fromkeys(map(column_key, unread)))
    if plan.preferences:
        if name := next((name for name in names if name in map(column_key, plan.columns)), None):
            yield f"If {name!r} is the prompt: {shlex.join(['--prompt_column', name])}"
            fields = "".join(rf"{{{it}}}\n\n" for it in (name, plan.preferences.prompt) if it)
            template = shlex.quote(fields + "{completion}")
            yield f"If it is a part of the prompt, outside any chat template: --prompt_template {template}"
        return
    if sides := [name for name in names if name in (*CHOSEN_COLUMNS, *REJECTED_COLUMNS)]:
        learned = shape.answer or shape.main
        yield f"The rows look like dpo's preference pairs. Only {learned!r} is learned, and nothing from {sides}."
    if shape.kind not in ("plain text", "token ids"):
        if "label" in names:
            yield "If 'label' tells good answers from bad: write it as true and false, and the bad are dropped"
        if plan.style != "chat" and (chat_only := [name for name in names if name in _CHAT_ONLY_COLUMNS]):
            yield f"To read {chat_only}: --prompt_template chat"
    # A flag or a format string can name only these.
    names = [name for name in names if name not in sides and re.fullmatch(r"\w[\w -]*", name)]
    if names and shape.kind != "token ids":
        yield from _column_readings(shape, names, [column_key(name) for name in plan.columns])


def _column_readings(shape: Shape, names: list[str], columns: list[str]) -> Iterator[str]:
    def pair(prompt: str, answer: str) -> str:
        flags = shlex.join(["--prompt_column", prompt, "--completion_column", answer])
        return f"If {answer!r} is the answer to {prompt!r}: {flags}"

    def joined(prompts: list[str], answer: str) -> str:
        template = r"\n\n".join(f"{{{name}}}" for name in (*prompts, answer))
        flags = shlex.join(["--prompt_column", shape.main, "--completion_column", answer])
        return (
            f"If {prompts} make up the prompt of {answer!r}, outside any chat template: "
            f"{flags} --prompt_template {shlex.quote(template)}"
        )

    answer = next(filter(_ANSWER_NAME.search, names), None)
    context = [name for name in names if name != answer]
    if shape.kind == "plain text":
        prompt = next((name for name in context if name in PROMPT_COLUMNS), None)
        yield pair(prompt or shape.main, answer or (shape.main if prompt else names[0]))
        if answer and context:
            yield joined([*context, shape.main], answer)
        elif not answer and not prompt:
            yield pair(names[0], shape.main)
        return
    yield pair(shape.main, answer or names[0])
    if shape.answer is None:
        yield "If they are part of the conversation: put their text in a message"
    elif context:
        extra = [name for name in ("input", "context") if shape.kind == "Alpaca" and name in columns][:1]
        yield joined(list(dict.fromkeys([*context, shape.main, *extra])), shape.answer)


def _ignore_flag(names: list[str]) -> str:
    is_plain = all(re.fullmatch(r"[^\W\d][\w ]*", name) for name in names)
    return f"--ignore_columns {shlex.quote(','.join(names) if is_plain else json.dumps(names))}"
