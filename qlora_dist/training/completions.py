"""completions.jsonl: every completion that a run has sampled, with its rewards."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qlora_dist.checkpoint.folder import COMPLETIONS_FILE, RunFolder, staging_path
from qlora_dist.checkpoint.resume import ResumeState
from qlora_dist.data.images import decode_with_images
from qlora_dist.rl.rewards import Rewards
from qlora_dist.rl.rollout import PromptRow, Rollout, RolloutSampler
from qlora_dist.runtime.files import fsync_path, replace_durably
from qlora_dist.runtime.logs import escape_control_chars

_SHOWN_OF_EACH_KIND = 5


def completion_lines(
    step: int,
    sampler: RolloutSampler,
    rows: Sequence[PromptRow],
    groups: Sequence[Sequence[Rollout]],
    rewards: Rewards,
    advantages: np.ndarray,
) -> Iterator[dict[str, Any]]:
    """A line for each completion of a batch, in the batch's order."""

    def number(values: np.ndarray, *place: int) -> float | None:
        return None if math.isnan(value := float(values[place])) else value

    for at, (row, group) in enumerate(zip(rows, groups, strict=True)):
        prompt = decode_with_images(sampler.tokenizer, row.ids)
        columns = {name: it for name, it in rewards.columns[at].items() if len(it) == len(group)}
        for member, rollout in enumerate(group):
            yield {
                "step": step,
                "prompt": prompt,
                "completion": sampler.text(rollout),
                "reward": number(rewards.total, at, member),
                "advantage": number(advantages, at, member),
                "rewards": {name: number(own, at, member) for name, own in rewards.by_function.items()},
                "stopped": rollout.stopped,
                **({"extra": {name: it[member] for name, it in columns.items()}} if columns else {}),
            }


def read_completions(path: Path) -> Iterator[dict[str, Any]]:
    """The file's lines, but for one that a kill has torn."""
    if path.exists():
        with path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    yield json.loads(line)


class ShownCompletion(NamedTuple):
    """A line of the file, as the report shows it."""

    step: int
    prompt: str
    completion: str
    reward: float
    rewards: Mapping[str, float | None]
    stopped: bool


def best_and_worst(path: Path, since_step: int) -> dict[str, list[ShownCompletion]]:
    """The extremes of the completions from that update on, each of another prompt. Of equals, the latest."""
    found: dict[str, list[ShownCompletion]] = {"best": [], "worst": []}
    for line in read_completions(path):
        if line["step"] < since_step or line["reward"] is None:
            continue
        line |= {name: escape_control_chars(line[name]) for name in ("prompt", "completion")}
        shown = ShownCompletion(*(line[name] for name in ShownCompletion._fields))
        for kind, sign in (("best", -1), ("worst", 1)):
            ranked = sorted([shown, *found[kind]], key=lambda it: sign * it.reward)
            firsts = [it for at, it in enumerate(ranked) if all(it.prompt != up.prompt for up in ranked[:at])]
            found[kind] = firsts[:_SHOWN_OF_EACH_KIND]
    return {kind: own for kind, own in found.items() if own}


class CompletionsFile:
    """Appends to the file. It is too large to copy into checkpoints, so a resume cuts it back instead."""

    def __init__(self, folder: RunFolder, resume: ResumeState) -> None:
        self._path = folder.path / COMPLETIONS_FILE if folder.is_writer else None
        checkpoint, step = resume.checkpoint, resume.step
        if self._path:
            earlier = read_completions(checkpoint.parent / COMPLETIONS_FILE) if checkpoint else ()
            _write_lines(staging_path(self._path), "w", (it for it in earlier if it["step"] <= step))
            replace_durably(staging_path(self._path), self._path)

    def append(self, lines: Iterable[Mapping[str, object]]) -> None:
        if self._path:
            _write_lines(self._path, "a", lines)

    def sync(self) -> None:
        if self._path:
            fsync_path(self._path)


def _write_lines(path: Path, mode: str, lines: Iterable[Mapping[str, object]]) -> None:
    with path.open(mode) as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
