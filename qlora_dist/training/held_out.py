"""Measures a model on held-out rows: the loss, that of each source, and the scores of completions."""

import contextlib
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import IN_MEMORY_FOLDER, TokenizedDataset
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.read.sources import DataSource
from qlora_dist.engine.choices import choice_probabilities
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.engine.teacher import Teacher
from qlora_dist.eval.eval_set import EvalSet, ScoredCompletions
from qlora_dist.generation.decode import completion_text
from qlora_dist.generation.json_schema import JsonSchemaConstraint
from qlora_dist.generation.sampling import Request
from qlora_dist.losses import objective_metric_names
from qlora_dist.losses.base import ExampleGroup, GroupLogProbFn, Objective
from qlora_dist.rl.distillation import Distillation

logger = logging.getLogger(__name__)

# The objective prepares this many groups as one update. It is the same on any layout, since a baseline depends on it.
_PREPARED_TOGETHER = 8192
_FILE_ENDINGS = re.compile(r"(\.(gz|bz2|xz|zst|zip))?$")


def evaluate_loss(
    engine: EngineCore,
    objective: Objective,
    dataset: TokenizedDataset,
    before_pass: BeforePass = lambda: None,
    source_losses: Mapping[int, str] | None = None,
) -> dict[str, float]:
    """The objective's loss and metrics, with all of `dataset` as one update, and each named source's loss."""
    log_probs = log_prob_function(engine, before_pass, is_held_out=True)
    whole, by_source = _LossSums(objective), {number: _LossSums(objective) for number in source_losses or ()}
    bounds = [*np.flatnonzero(~dataset.continues)[::_PREPARED_TOGETHER].tolist(), len(dataset)]
    for start, stop in itertools.pairwise(bounds):
        groups = objective.prepare(objective.groups(dataset, range(start, stop)), log_probs, 0)
        found = log_probs(groups)
        whole.add(groups, found)
        sources = dataset.origins["source"][[group.indices[0] for group in groups]]
        for number, sums in by_source.items():
            if own := np.flatnonzero(sources == number).tolist():
                sums.add([groups[it] for it in own], [found[it] for it in own])
    metrics = {name: whole.means[name] for name in objective.measured if name in whole.means}
    extremes = dict(zip(objective.extremes, objective.pop_range(), strict=True))
    losses = {name: by_source[number].loss for number, name in (source_losses or {}).items()}
    return {"loss": whole.loss} | losses | objective.conclude(metrics) | extremes


class _LossSums:
    """An objective's sums and denominators, over the groups that were added."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._sums: Counter[str] = Counter()
        self._denominators: Counter[str] = Counter()

    def add(self, groups: Sequence[ExampleGroup], log_probs: list[torch.Tensor]) -> None:
        self._denominators.update(self._objective.denominators(groups))
        sums = self._objective.sums(torch.cat(log_probs), groups)
        self._sums.update({name: it.item() for name, it in sums.items()})

    @property
    def means(self) -> dict[str, float]:
        counts = self._denominators
        return {name: total / counts[name] for name, total in self._sums.items() if counts[name]}

    @property
    def loss(self) -> float:
        return sum(it for name, it in self.means.items() if name not in self._objective.measured)


def log_prob_function(engine: EngineCore, before_pass: BeforePass, *, is_held_out: bool) -> GroupLogProbFn:
    """Held-out figures are exact under any --base_matmul, as those of `evaluate` and of plain peft are."""

    def log_probs(groups: Sequence[ExampleGroup]) -> list[torch.Tensor]:
        with engine.model.base_matmul.exact() if is_held_out else contextlib.nullcontext():
            return engine.log_probs(groups, before_pass)

    return log_probs


def score_eval_set(
    engine: EngineCore,
    eval_set: EvalSet,
    tokenizer: PreTrainedTokenizerBase,
    before_pass: BeforePass = lambda: None,
) -> ScoredCompletions:
    """Scores each prompt's likeliest choice or greedy completion. All ranks call this, and get the same."""
    if prompts := eval_set.choice_prompts:
        return eval_set.score_choices(choice_probabilities(engine, prompts, before_pass), engine.ranks)
    return _score_greedy_completions(engine.sample, engine.plan, eval_set, tokenizer, before_pass)


def score_teacher(
    distillation: Distillation,
    teacher: Teacher,
    store: TokenizedDataset,
    eval_set: EvalSet,
    before_pass: BeforePass = lambda: None,
) -> ScoredCompletions:
    """Scores the teacher's greedy completions of the prompts of `store`, which are those of `eval_set`."""
    logger.info("Scoring the teacher.")
    own, tokenizer = distillation.teacher_eval_set(store, eval_set), distillation.model.tokenizer()
    return _score_greedy_completions(teacher.sample, teacher.engine_plan, own, tokenizer, before_pass)


def _score_greedy_completions(
    sample: Callable[[Sequence[Request], BeforePass], object],
    plan: EnginePlan,
    eval_set: EvalSet,
    tokenizer: PreTrainedTokenizerBase,
    before_pass: BeforePass,
) -> ScoredCompletions:
    constraint = compile_eval_schema(plan, eval_set, tokenizer)
    requests = [Request(it.prompt, eval_set.max_new_tokens) for it in eval_set.questions]
    for request in requests:
        request.logits_processor = constraint.new_logits_processor(request.prompt) if constraint else None
    sample(requests, before_pass)
    texts = [completion_text(tokenizer, request) for request in requests]
    cut_off = [row for row, request in enumerate(requests) if request.finish_reason != "stop"]
    return eval_set.score_completions(texts, cut_off, plan.planner.ranks)


def compile_eval_schema(
    engine: EnginePlan, eval_set: EvalSet, tokenizer: PreTrainedTokenizerBase
) -> JsonSchemaConstraint | None:
    """Compiles the JSON schema of the scored completions, and refuses one that can't be enforced."""
    if eval_set.json_schema is None:
        return None
    assert engine.decoding
    return JsonSchemaConstraint(
        eval_set.json_schema, tokenizer, engine.decoding.stops, engine.meta_model.vocab_size
    )


def name_source_losses(
    settings: Settings, data: PreparedData, store: TokenizedDataset | None
) -> dict[int, str]:
    """`NAME_loss` for each source in `store` by its number, as in transformers. Empty for one source, or no loss."""
    numbers = [] if store is None else np.unique(store.origins["source"]).tolist()
    if len(numbers) < 2 or settings.objective.has_rewards:
        return {}
    sources = [data.sources[number].source for number in numbers]
    names = [_short_name(source, place) for place, source in enumerate(sources, start=1)]
    for detail in (_split_of, _folder_of):
        names = _with_telling_details(names, list(map(detail, sources)))
    taken = {*objective_metric_names(settings), *settings.evaluation.metrics}
    found = {}
    for number, name in zip(numbers, names, strict=True):
        name = re.sub(r"[^\w.-]+", "_", name).strip("_") or "source"
        numbered = (f"{name}_{count}_loss" for count in itertools.count(2))
        found[number] = next(it for it in itertools.chain([f"{name}_loss"], numbered) if it not in taken)
        taken.add(found[number])
    return found


def _short_name(source: DataSource, place: int) -> str:
    """Its subset or sheet, or else its file's or folder's stem. Rows from Python have only their place."""
    path = PurePosixPath(source.spec.path)
    if IN_MEMORY_FOLDER in path.parts:
        return str(place)
    is_file = any(it.suffix == path.suffix for it in source.files)
    stem = PurePosixPath(_FILE_ENDINGS.sub("", path.name, count=1)).stem if is_file else path.name
    return source.spec.name or source.sheet or stem


def _split_of(source: DataSource) -> str:
    return source.spec.split or ""


def _folder_of(source: DataSource) -> str:
    path = PurePosixPath(source.spec.path)
    return path.stem if source.spec.name or source.sheet else path.parent.name


def _with_telling_details(names: list[str], details: list[str]) -> list[str]:
    """Puts its detail before each name that several sources have, if theirs differ."""
    variants = Counter(name for name, _ in set(zip(names, details, strict=True)))
    return [f"{it}_{name}" if variants[name] > 1 else name for name, it in zip(names, details, strict=True)]
