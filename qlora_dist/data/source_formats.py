"""After a run whose sources had flags of their own: which of their formats new prompts are given."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from qlora_dist.config.data import FILE_FLAGS, DataSettings, is_null, parse_sources, with_line_breaks
from qlora_dist.config.fields import as_names
from qlora_dist.data.file_plan import ReadPrompt, read_prompts
from qlora_dist.data.pictures.album import Album
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat
from qlora_dist.data.rows.shapes import detect_shape
from qlora_dist.errors import InputError


class Trained(TypedDict):
    """A shape that a run trained on, as `PromptFormat.trained` stores it."""

    kind: str
    main: str
    answer: str | None
    style: str
    source: NotRequired[str]  # the last part of its path
    flags: NotRequired[dict[str, object]]  # its value of each flag that any source has set for itself


def likeliest_first(trained: Sequence[Trained], path: str) -> list[Trained]:
    """Keeps the order of the mix, but puts a source of the same name first."""
    return sorted(trained, key=lambda entry: entry.get("source") != Path(path).name)


def without_flags(trained: Sequence[Trained], names: Collection[str]) -> list[Trained]:
    """Takes out the flags that the user gives now, so that those hold for every source."""
    return [
        {**entry, "flags": {name: value for name, value in entry["flags"].items() if name not in names}}
        if "flags" in entry
        else entry
        for entry in trained
    ]


def with_flags(run: PromptFormat, flags: Mapping[str, object]) -> PromptFormat:
    """Returns the format with a source's flags in place of its own."""
    changes = {"text_column" if name == "dataset_text_field" else name: it for name, it in flags.items()}
    for name in ("response_template", "instruction_template"):
        if isinstance(marker := changes.get(name), str):
            changes[name] = with_line_breaks(marker)
    for name in ("system_prompt", "input_separator"):
        if run.rules >= 3 and is_null(str(changes.get(name, ""))):
            changes[name] = None
    if changes.get("chat_template_kwargs", {}) is None:
        changes["chat_template_kwargs"] = {}
    if not isinstance(ignored := changes.get("ignore_columns", []), list):
        changes["ignore_columns"] = as_names(str(ignored or ""))
    stored = run.to_json()
    return PromptFormat.from_json({name: changes.get(name, value) for name, value in stored.items()})


def source_formats(run: PromptFormat) -> list[PromptFormat]:
    """Returns the format of each training source, or only the run's if they all shared it."""
    formats = [
        dataclasses.replace(with_flags(run, it["flags"]), trained=[it]) for it in run.trained if "flags" in it
    ]
    return formats or [run]


def format_for(formats: list[PromptFormat], prompt: Prompt) -> PromptFormat:
    """Returns the first format that was trained on rows like this prompt; for a string, the first."""
    return next((it for it in formats if _is_like(it, prompt)), formats[0])


def read_formatted_prompts(
    settings: DataSettings, formats: list[PromptFormat], album: Album | None = None
) -> Iterator[tuple[PromptFormat, ReadPrompt]]:
    """Yields the rows of `--dataset`, each with the format that its source is given."""
    for spec in parse_sources(settings.dataset, "dataset"):
        alone = dataclasses.replace(settings.with_source_flags(spec.flags), dataset=spec.place)
        candidates = formats
        if len(formats) > 1:
            candidates = sorted(formats, key=lambda it: it.trained[0]["source"] != Path(spec.path).name)
        if spec.flags.keys() - set(FILE_FLAGS):
            candidates = [with_flags(it, spec.flags) for it in candidates]
        chosen = next(
            (it for it in candidates if len(formats) > 1 and _fits(it, alone, album)), candidates[0]
        )
        if "prompt_template" in spec.flags:
            chosen = dataclasses.replace(chosen, trained=[])  # or the trained style would win
        yield from ((chosen, prompt) for prompt in read_prompts(alone, chosen.hints, album))


def _fits(candidate: PromptFormat, source: DataSettings, album: Album | None) -> bool:
    with suppress(InputError, StopIteration):
        return _is_like(candidate, next(read_prompts(source, candidate.hints, album)).prompt)
    return False


def _is_like(candidate: PromptFormat, prompt: Prompt) -> bool:
    if not isinstance(prompt, dict):
        return isinstance(prompt, str) or any(it["kind"] == "conversation" for it in candidate.trained)
    shape = detect_shape(prompt, candidate.hints, needs_answer=False)
    return shape is not None and any(it["main"] == shape.main for it in candidate.trained)
