"""Finds tasks by name, and refuses those that can't run, before any of their code is imported.

The harness takes ten seconds to parse all its 14,000 files. So their names are found by a search of the text, and
it parses only the folders that have those which are asked for.
"""

import difflib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lm_eval.api.metrics  # It fills the registry.
import lm_eval.tasks
from lm_eval.api.registry import metric_registry
from lm_eval.tasks import TaskManager

from qlora_dist.errors import InputError

TaskConfig = Mapping[str, Any]
"""A YAML file's content with what it includes. Each `!function` is still a path."""

_BUILT_IN = Path(lm_eval.tasks.__file__).parent
_NAME_LINE = re.compile(r"""^["']?(?:task|group)["']?:[ \t]*["']?([^\s"'#\[][^\r\n"'#]*)""", re.MULTILINE)
_TAG_LINES = re.compile(r"""^["']?tag["']?:(.*(?:\n\s*[-#].*)*)""", re.MULTILINE)
_TAG = re.compile(r"""[^\s"',\[\]-][^\s"',\[\]]*""")
_INCLUDE_LINE = re.compile(r"""^["']?include["']?:\s*["']?([^\s"']+)""", re.MULTILINE)
_LOADS_HUB_METRIC = re.compile(r"evaluate\.load\(|^\s*from evaluate import .*\bload\b", re.MULTILINE)


def find_tasks(names: Sequence[str], include_path: str | None, metadata: Mapping[str, str]) -> TaskManager:
    """Returns a manager that knows these tasks, groups and tags as one that had read every file would."""
    own = [Path(include_path).expanduser()] if include_path else []
    if own and not own[0].is_dir():
        raise InputError(
            f"--include_path {include_path} is not a folder.", "Give that of the tasks' YAML files."
        )
    folders: set[Path] = set()
    while True:
        manager = TaskManager(
            include_path=[*sorted(folders), *own], include_defaults=False, metadata=dict(metadata)
        )
        reached = {name for name, _ in _members(manager, names)}
        lacking = {name for name in reached if name not in manager.task_index}
        if not (lacking or folders):
            return manager
        homes = [built_in_folders().get(name, set()) for name in reached]
        if unknown := [name for name in names if name in lacking and name not in built_in_folders()]:
            raise _unknown_task(unknown[0], manager, own)
        needed = set[Path]().union(*homes)
        # Which of two folders wins, or how they share a tag, shows only when all are read together.
        if any(len(it) > 1 for it in homes) or (needed <= folders and lacking & {*built_in_folders()}):
            break
        if needed <= folders:
            return manager
        folders |= needed
    manager = TaskManager(include_path=[*own], metadata=dict(metadata))
    if unknown := [name for name in names if name not in manager.task_index]:
        raise _unknown_task(unknown[0], manager, own)
    return manager


@functools.cache
def built_in_folders() -> dict[str, set[Path]]:
    """For each name that one of the harness's own files declares, the top folders with such a file."""
    found = defaultdict(set)
    for top in filter(Path.is_dir, _BUILT_IN.iterdir()):
        for folder, _, files in os.walk(top):
            # The files that tasks include have any ending, or none.
            for file in (it for it in files if not it.endswith((".py", ".pyc", ".md", ".json", ".jsonl"))):
                for name in _declared_names(Path(folder, file), top):
                    found[name].add(top)
    return dict(found)


def _declared_names(path: Path, top: Path) -> Iterator[str]:
    """A file's task or group and its tags, with those of what it includes from outside the folder `top`."""
    text = path.read_bytes().decode(errors="replace")
    yield from map(str.strip, _NAME_LINE.findall(text))
    for lines in _TAG_LINES.findall(text):
        yield from _TAG.findall(re.sub("#.*", "", lines))
    for relative in _INCLUDE_LINE.findall(text):
        included = os.path.normpath(f"{path}/../{relative}")
        if not included.startswith(f"{top}/") and Path(included).is_file():
            yield from _declared_names(Path(included), top)


def _members(
    manager: TaskManager, listed: Sequence[str | TaskConfig], above: tuple[str, ...] = ()
) -> Iterator[tuple[str, TaskConfig]]:
    """Yields each listed task, group or tag and all that it holds, with its config as far as that is known."""
    for item in listed:
        name = item if isinstance(item, str) else str(item.get("group") or item.get("task"))
        if name in above:
            continue
        entry = manager.task_index.get(name)
        config = {**((entry and entry.cfg) or {}), **({} if isinstance(item, str) else item)}
        yield name, config
        inside = sorted(entry.tags) if entry and name in manager.all_tags else config.get("task")
        if isinstance(inside, list):
            yield from _members(manager, inside, (*above, name))


def _unknown_task(name: str, manager: TaskManager, own: Sequence[Path]) -> InputError:
    declares = re.compile(rf"""^(task|group):\s*["']?{re.escape(name)}["']?\s*(#.*)?$""", re.MULTILINE)
    for path in (it for folder in own for it in sorted(folder.glob("**/*.y*ml")) if it.is_file()):
        if declares.search(path.read_text(errors="replace")):
            return InputError(
                f"{path} names {name}, but the harness can't read it.",
                "Check that it is valid YAML, that its name ends in .yaml, and that what it includes exists.",
            )
    near = difflib.get_close_matches(name, {*manager.all_tasks, *built_in_folders()} - {name})
    guess = f"Did you mean {' or '.join(near)}? " if near else ""
    return InputError(
        f"{name} is no task of lm-evaluation-harness{f' or of {own[0]}' if own else ''}.",
        f"{guess}`lm-eval ls tasks` lists the harness's. For your own, give their folder as --include_path.",
    )


def refuse_unfit_tasks(
    manager: TaskManager, names: Sequence[str], *, allows_unsafe_code: bool, allows_remote_code: bool
) -> None:
    """Goes by the files alone, since some tasks download and run code as soon as they are loaded."""
    for name, config in _members(manager, names):
        if config.get("doc_to_image") is not None or config.get("doc_to_audio"):
            raise multimodal_refusal(name)
        if config.get("unsafe_code") and not allows_unsafe_code:
            raise unsafe_code_refusal(name)
        if not allows_remote_code and (source := _find_hub_metric(config)):
            raise InputError(
                f"{name} would download a metric's code from the hub and run it, for {source}.",
                "If that is meant and you trust it, add --trust_remote_code true.",
            )


def multimodal_refusal(name: str) -> InputError:
    return InputError(f"{name} has images or audio, and --tasks reads only text.", "Leave it out.")


def unsafe_code_refusal(name: str) -> InputError:
    return InputError(
        f"{name} runs the code that the model writes, with your rights and no sandbox.",
        "In a container that you can throw away, add --confirm_run_unsafe_code true.",
    )


def _find_hub_metric(config: TaskConfig) -> str | None:
    """What makes the task call `evaluate.load`, if anything does."""
    for metric in [] if config.get("process_results") else config.get("metric_list") or []:
        name = str(metric.get("metric")) if isinstance(metric, Mapping) else None
        if (
            name
            and not Path(name).is_absolute()
            and (metric.get("hf_evaluate") or name not in metric_registry)
        ):
            return f"{name}, which is not one of the harness's own"
    for function in _function_paths(config):
        module = function.parent.joinpath(*function.stem.split(".")).with_suffix(".py")
        if module.is_file() and _LOADS_HUB_METRIC.search(module.read_text(errors="replace")):
            return str(module)
    return None


def _function_paths(value: object) -> Iterator[Path]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _function_paths(item)
    elif isinstance(value, str) and re.fullmatch(r"/.*/\w{1,99}(\.\w{1,99})+", value):
        yield Path(value)
