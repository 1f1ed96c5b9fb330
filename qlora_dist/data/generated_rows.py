"""The rows of `generate`: the prompts that it reads, and the rows that it writes, which `sft` takes with no flag."""

import base64
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings, parse_dataset_specs
from qlora_dist.data.file_plan import (
    abbreviate_columns,
    build_read_options,
    find_late_prompt_columns,
    image_base_folder,
    text_columns,
)
from qlora_dist.data.framing import format_matches_prompt
from qlora_dist.data.images import ImageIndex, read_image_bytes
from qlora_dist.data.parse.columns import ColumnUsage, canonical_name, is_image_column, snake_case
from qlora_dist.data.parse.conversation import (
    SYSTEM_COLUMNS,
    find_options,
    is_context_column,
    read_conversation,
)
from qlora_dist.data.parse.images import IMAGE_MARKER
from qlora_dist.data.parse.messages import REASONING_KEYS
from qlora_dist.data.parse.preferences import PreferenceColumns, PreferenceFlags
from qlora_dist.data.parse.quality import CHOSEN_COLUMNS, QUALITY_COLUMNS, REJECTED_COLUMNS
from qlora_dist.data.parse.shapes import (
    SCHEMA_COLUMNS,
    SCHEMA_FIX,
    ColumnHints,
    detect_schema,
    option_columns,
)
from qlora_dist.data.parse.unread import check_prompt_is_complete
from qlora_dist.data.parse.values import BadRow, column_key
from qlora_dist.data.read.files import row_location
from qlora_dist.data.read.json_rows import suggest_record_path
from qlora_dist.data.read.sources import DataSource, resolve_source
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat, PromptRenderer, decode_completion
from qlora_dist.data.render.tokens import RenderedText
from qlora_dist.errors import InputError

_READ_BY_SFT = frozenset(
    (
        *SCHEMA_COLUMNS,
        *SYSTEM_COLUMNS,
        *REASONING_KEYS,
        *QUALITY_COLUMNS,
        *CHOSEN_COLUMNS,
        *REJECTED_COLUMNS,
        *("history", "objects", "toolconfig", "tool_config", "chat_template_kwargs"),
    )
)


class PromptRow(NamedTuple):
    """A prompt to generate from, as `PromptFormat.encode_prompt` takes it, and the row that it was read from."""

    prompt: Prompt

    row: dict[str, object]


def read_formatted_prompts(
    settings: DataSettings, formats: list[PromptFormat], image_index: ImageIndex | None = None
) -> Iterator[tuple[PromptFormat, PromptRow]]:
    """Yields the rows of `--dataset`, each with the format that its source is given."""
    for spec in parse_dataset_specs(settings.dataset, "dataset"):
        alone = dataclasses.replace(settings.with_source_flags(spec.flags), dataset=spec.place)
        candidates = formats
        if len(formats) > 1:
            candidates = sorted(formats, key=lambda it: it.trained[0]["source"] != Path(spec.path).name)
        if spec.flags.keys() - set(FILE_READING_FLAGS):
            candidates = [it.with_flags(spec.flags) for it in candidates]
        chosen = next(
            (it for it in candidates if len(formats) > 1 and _format_matches_source(it, alone, image_index)),
            candidates[0],
        )
        if "prompt_template" in spec.flags:
            chosen = dataclasses.replace(chosen, trained=[])  # or the trained style would win
        yield from ((chosen, prompt) for prompt in read_prompts(alone, chosen.hints, image_index))


def _format_matches_source(
    candidate: PromptFormat, source: DataSettings, image_index: ImageIndex | None
) -> bool:
    with suppress(InputError, StopIteration):
        return format_matches_prompt(
            candidate, next(read_prompts(source, candidate.hints, image_index)).prompt
        )
    return False


def read_prompts(
    settings: DataSettings, hints: ColumnHints, image_index: ImageIndex | None = None
) -> Iterator[PromptRow]:
    """Yields the rows of `--dataset` as prompts, with or without answers. Their images go into `image_index`."""
    sources = [resolve_source(spec) for spec in parse_dataset_specs(settings.dataset, "dataset")]
    options = build_read_options(settings, hints, needs_answer=False)
    for source in sources:
        _check_prompt_columns_exist(source, options, hints)
        for path, row in source.rows(options):
            try:
                marked = values = row.checked_values()
                pair = PreferenceColumns.detect(values, PreferenceFlags(), hints)
                shape = pair.shape if pair else detect_schema(values, hints, needs_answer=False)
                if shape is None:
                    raise BadRow(
                        f"None of the columns {abbreviate_columns(list(values))} is a prompt.",
                        suggest_record_path(values, options, SCHEMA_FIX),
                    )
                if image_index and (texts := text_columns(shape, pair, marked)):
                    folder = image_base_folder(path, settings)
                    marked = image_index.mark_row_images(marked, texts, hints.ignored, folder)
                check_prompt_is_complete(marked, shape, hints)
            except BadRow as bad:
                raise bad.with_location(row_location(path, row.number)) from None
            yield PromptRow(marked, values)


def _check_prompt_columns_exist(source: DataSource, options: ReadOptions, hints: ColumnHints) -> None:
    """Refuses a source in which no row has some column of a `--prompt_column` list. Single rows may lack one."""
    if len(hints.listed_columns()) < 2:
        return
    rows = (row for _, row in source.rows(options))
    found = set(map(column_key, find_late_prompt_columns(rows, (), hints)))
    lacking = [
        it for it in hints.listed_columns() if it not in found and canonical_name(it) not in hints.ignored
    ]
    if found and lacking:
        raise InputError(
            f"{source.name} has no columns {lacking}, which --prompt_column makes a part of the prompt.",
            "Add them, or give --prompt_column the columns that it has.",
        )


def training_prompt(
    renderer: PromptRenderer, prompt: Prompt, image_index: ImageIndex | None
) -> dict[str, object] | None:
    """A prompt's columns in a training row, without what flags add to it. None if it uses no chat template."""
    values, shape, style = renderer.prompt_as_row(prompt)
    if style != "chat":
        return None
    values.pop(shape.answer or "", None)
    conversation = read_conversation(values, shape, None, renderer.format.separator, drops_system=False)
    messages = [
        {"role": it["role"], **it, "content": _with_image_parts(it["content"], image_index)}
        for it in conversation.messages
    ]
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    text = messages[0]["content"]
    is_one_text = isinstance(text, str) and messages == [{"role": "user", "content": text}]
    others = {"tools": conversation.tools, "chat_template_kwargs": conversation.variables}
    return {"prompt": text if is_one_text else messages} | {name: it for name, it in others.items() if it}


def _with_image_parts(content: str, image_index: ImageIndex | None) -> str | list[dict[str, str]]:
    """Names each marked image by its file or, if the cache has the only one, embeds it."""
    if not (image_index and IMAGE_MARKER.search(content)):
        return content
    parts = []
    for number, piece in enumerate(IMAGE_MARKER.split(content)):
        if number % 2:
            path = image_index.images[int(piece)].path
            source = str(path)
            if path.parent == image_index.rules.resolver.folder:
                source = f"data:image/*;base64,{base64.b64encode(read_image_bytes(path)).decode()}"
            parts.append({"type": "image", "image": source})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def names_for_carried_columns(rows: Iterable[Mapping[str, object]], taken: Collection[str]) -> dict[str, str]:
    """What the input's columns are called beside a new answer. Those that `sft` would read get `row_` in front."""
    examples: dict[str, object] = {}
    for row in rows:
        examples |= {name: value for name, value in row.items() if not examples.get(name)}
    options = option_columns(tuple(map(column_key, examples)))
    used = set(map(column_key, taken))
    names = {}
    for column, value in examples.items():
        name, key = column, column_key(column)
        if is_context_column(key):
            name = f"row.{column}"  # `row_context` is a context too
        elif (
            key in _READ_BY_SFT
            or key in options
            or is_image_column(column, value)
            or snake_case(column) in ("finish_reason", "stop_reason", "done_reason", "audio", "video")
        ):
            name = f"row_{column}"
        while column_key(name) in used or (name != column and name in examples):
            name = f"row_{name}"
        used.add(column_key(name))
        names[column] = name
    return names


def expected_answer(
    renderer: PromptRenderer,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    image_index: ImageIndex | None,
) -> tuple[str | None, str]:
    """The row's own answer to its prompt, if it has one, and what a format string puts after each answer."""
    values, shape, style = renderer.prompt_as_row(prompt)
    if shape.kind == "token ids":
        return None, ""
    closing = renderer.completion_suffix(values, shape, style)
    if shape.answer and values.get(shape.answer) is None:
        return None, closing
    with suppress(BadRow):
        # One row can't show whether its options count from 0 or 1.
        is_open = shape.index_base is None and find_options(ColumnUsage(values), shape)
        parts, *others = (
            renderer.split_last_answer(dict(values), dataclasses.replace(shape, index_base=base), style)
            for base in ((0, 1) if is_open else (shape.index_base,))
        )
        if parts and all(it == parts for it in others) and parts[0].text == renderer.prompt_text(prompt).text:
            tokens = renderer.vocabulary.encode(
                [RenderedText.of_answer(parts[0].text, parts[1])], image_index
            )
            ids = tokens.ids[tokens.mask].tolist()
            end = next((at for at, it in enumerate(ids) if it in renderer.format.stop_token_ids), None)
            answer = decode_completion(tokenizer, tokens.ids[~tokens.mask].tolist(), ids[:end])
            return (answer.rstrip().removesuffix(closing).rstrip() if closing else answer) or None, closing
    return None, closing
