"""Whether the file, in llama.cpp's own server, is the model that was trained."""

import logging
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from qlora_dist.config.commands.export import GGUF_TYPES
from qlora_dist.data.render.vocabulary import MarkedText, Vocabulary
from qlora_dist.export.gguf.server import RequestRefused, Server
from qlora_dist.export.gguf.tools import UNQUANTIZED, ExportFailed
from qlora_dist.export.gguf.trials import MOST_NEW_TOKENS, Trial

logger = logging.getLogger(__name__)

# Pre-tokenizers differ in how they cut numbers, contractions and runs of spaces.
_TRICKY_TEXT = "In 2024 we'd paid $1,234.56 (net)...  OK?\n\n    x += 100000; naïve café"
_MOST_LOST = 0.25
_TOO_SMALL_TO_MATTER = 0.01
_BEYOND_ROUNDING = 0.25
_NEWER = "Use a newer llama.cpp, or serve the folder that `qlora-dist merge` writes."


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A move is the total variation of the next token's probabilities, averaged along the trained answers."""

    prompts: int
    same_answers: int
    stopped: int
    stopped_when_trained: int
    moved_by_export: float
    moved_by_fine_tune: float | None

    @property
    def loses_fine_tune(self) -> bool:
        learned = self.moved_by_fine_tune or _BEYOND_ROUNDING
        return self.moved_by_export > max(_TOO_SMALL_TO_MATTER, _MOST_LOST * learned)


def check_file(server: Server, trials: list[Trial], vocabulary: Vocabulary, stops: Sequence[int]) -> Findings:
    """Raise if the tokenizer, the template or a stop token is wrong."""
    tricky = vocabulary.encode([MarkedText(_TRICKY_TEXT, [], [])]).ids.tolist()
    _compare_tokens(tricky, server.tokenize(_TRICKY_TEXT, as_prompt=False), vocabulary)
    for trial in trials:
        _check_prompt(server, trial, vocabulary)
    for token in {*stops[:1], *(it.answer[-1] for it in trials if it.answer[-1] in stops)}:
        if not server.stops_at(trials[0].prompt, token):
            raise ExportFailed(
                f"llama.cpp doesn't stop at {vocabulary.spellings([token])[0]}, which ends the trained answers.",
                _NEWER,
            )
    answers = [server.answer(it.prompt, MOST_NEW_TOKENS) for it in trials]
    by_export, by_fine_tune = [], []
    for trial in trials:
        for place, trained in enumerate(trial.trained):
            if served := server.likeliest(trial.prompt + trial.answer[:place]):
                tokens = list(served)
                by_export.append(_moved(trained[tokens], torch.tensor(list(served.values()))))
                by_fine_tune += [
                    _moved(trained[tokens], it[tokens]) for it in trial.untrained[place : place + 1]
                ]
    return Findings(
        prompts=len(trials),
        same_answers=sum(tokens == it.answer for (tokens, _), it in zip(answers, trials, strict=True)),
        stopped=sum(has_stopped for _, has_stopped in answers),
        stopped_when_trained=sum(it.answer[-1] in stops for it in trials),
        moved_by_export=statistics.fmean(by_export),
        moved_by_fine_tune=statistics.fmean(by_fine_tune) if by_fine_tune else None,
    )


def judge(findings: Findings, kind: str) -> None:
    """Say what was found. Raise if even an unquantised file is another model."""
    lost, learned = findings.moved_by_export, findings.moved_by_fine_tune
    if kind in UNQUANTIZED and lost > _BEYOND_ROUNDING:
        raise ExportFailed(
            f"even as {kind}, the next token's probabilities move by {lost:.0%} in llama.cpp.", _NEWER
        )
    beside = "" if learned is None else f", and the fine-tune moved them by {learned:.1%}"
    logger.info(
        f"In llama.cpp, {findings.prompts} prompts have the trained tokens. {findings.same_answers} answers are the"
        f" trained model's, and {findings.stopped} stop. The export moved the next token's probabilities by"
        f" {lost:.1%}{beside}."
    )
    if findings.stopped_when_trained < findings.prompts:
        logger.warning(
            f"The trained model itself ends only {findings.stopped_when_trained} of these answers within"
            f" {MOST_NEW_TOKENS} tokens."
        )
    if findings.loses_fine_tune:
        logger.warning(f"As {kind}, much of the fine-tune is lost.\nFix: {_finer(kind)}")
    elif findings.stopped < findings.stopped_when_trained:
        logger.warning(f"As {kind}, answers run on that the trained model ends.\nFix: {_finer(kind)}")


def _finer(kind: str) -> str:
    finer = [it for it in ("q6_k", "q8_0", "f16", "f32") if GGUF_TYPES.index(it) > GGUF_TYPES.index(kind)]
    return f"Try --gguf_type {finer[0]}." if finer else _NEWER


def _moved(one: Tensor, other: Tensor) -> float:
    """Given for a few tokens. All others count as one."""
    return (((one - other).abs().sum() + (one.sum() - other.sum()).abs()) / 2).item()


def _check_prompt(server: Server, trial: Trial, vocabulary: Vocabulary) -> None:
    fix = "Use a newer llama.cpp, or train with a simpler --chat_template."
    try:
        text = server.template(trial.messages)
    except RequestRefused as error:
        raise ExportFailed(f"llama.cpp can't apply the chat template: {error}", fix) from None
    served = server.tokenize(text, as_prompt=True)
    if served == trial.prompt:
        return
    ours, theirs = (it.removeprefix(vocabulary.bos).lstrip(" ") for it in (trial.text, text))
    if ours != theirs:
        start = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071
        raise ExportFailed(
            f"llama.cpp's chat template gives another prompt. After {ours[max(0, start - 30) : start]!r},"
            f" training had {ours[start : start + 40]!r}, and it writes {theirs[start : start + 40]!r}.",
            fix,
        )
    _compare_tokens(trial.prompt, served, vocabulary)


def _compare_tokens(trained: list[int], served: list[int], vocabulary: Vocabulary) -> None:
    for place, (ours, theirs) in enumerate(zip_longest(trained, served)):
        if ours != theirs:
            had, gives = (vocabulary.spellings(it[place : place + 4]) for it in (trained, served))
            raise ExportFailed(
                f"llama.cpp's tokenizer gives other tokens. From token {place + 1} on, training had {had},"
                f" and it gives {gives}.",
                _NEWER,
            )
