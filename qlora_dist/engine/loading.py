"""Loads an engine for inference."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.engine.build import build_model, confirm_layout, make_strategy
from qlora_dist.engine.checks.checksums import WeightChecksums
from qlora_dist.engine.checks.real_model import verify_weight_checksums
from qlora_dist.engine.plan import ModelPlanner
from qlora_dist.engine.step import Pause, StepEngine
from qlora_dist.eval.eval_set import EvalSet, ScoredCompletions
from qlora_dist.generation import DecodingPlan
from qlora_dist.losses.base import Objective, ReferenceLogProbs
from qlora_dist.memory.estimate import GradientCheckpointing
from qlora_dist.memory.step_plan import StepPlan
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.skeleton import unwrap_peft
from qlora_dist.runtime.host_memory import reuse_freed_memory
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.vision.encoder import ImageSource

logger = logging.getLogger(__name__)

# Examples for each rank. A stop loses at most these, and fewer would leave more micro-batches half empty.
_SCORED_TOGETHER = 128
_SECONDS_BETWEEN_LINES = 30

Wanted = Sequence[tuple[TokenizedDataset, Sequence[int]]]
"""Examples by their store. Those of a pair are neighbours."""


def without_fsdp1(settings: Settings) -> Settings:
    if settings.parallel.strategy != "fsdp1":
        return settings
    logger.info("Running under fsdp, which gives the result of fsdp1 in less memory.")
    return settings.replace(strategy="fsdp")


def load_engine(
    model_planner: ModelPlanner,
    meta_model: MetaModel,
    step: StepPlan,
    objective: Objective,
    images: ImageSource | None = None,
) -> StepEngine:
    """`step` is by training's estimate, which leaves room to spare."""
    settings = model_planner.source.settings
    strategy = make_strategy(dataclasses.replace(step.layout, working_dtype=None), model_planner.ranks)
    reader = model_planner.open_weights(meta_model)
    adapted = f" with {model_planner.saved.folder}" if model_planner.saved else ""
    form = "unquantised" if settings.quantization == "none" else f"as {settings.quantization}"
    logger.info(f"Loading {settings.base_model} {form}{adapted}, to compute in {settings.dtype}.")
    checksums = WeightChecksums(unwrap_peft(meta_model.model), strategy)
    scorer = build_model(
        meta_model,
        reader,
        strategy,
        recomputing=GradientCheckpointing(tile_tokens=step.setup.tile_tokens),
        images=images,
        checksums=checksums,
    )
    strategy.start(scorer, None)
    confirm_layout(scorer, strategy)
    checksums.finish_loading()
    scorer.eval()
    verify_weight_checksums(checksums, strategy)
    reuse_freed_memory()
    choices = step.memory_plan.choices
    engine = StepEngine(scorer, strategy, objective, step.limit, choices.loss_chunk_tokens)
    engine.keep(choices.kept)
    return engine


def in_portions(wanted: Wanted, world_size: int = 1) -> Iterable[tuple[TokenizedDataset, Sequence[int]]]:
    size = _SCORED_TOGETHER * world_size
    return ((store, it[start : start + size]) for store, it in wanted for start in range(0, len(it), size))


def score_reference(
    engine: StepEngine,
    reference: ReferenceLogProbs,
    wanted: Wanted,
    pause: Pause,
    after_portion: Callable[[], object],
) -> None:
    """Add to `reference` what it lacks. All ranks call this, each with the same scores so far."""
    total = sum(len(indices) for _, indices in wanted)
    done = 0
    last_line = time.monotonic()
    with tqdm(
        desc="Scoring the reference", total=total, leave=False, disable=not shows_progress_bars()
    ) as bar:
        for store, indices in in_portions(wanted, engine.strategy.ranks.world_size):
            started = time.monotonic()
            if groups := reference.unscored_groups(engine.objective.referenced(store, indices)):
                reference.add(groups, functools.partial(engine.score, pause=pause))
                reference.seconds += time.monotonic() - started
                after_portion()
            done += len(indices)
            bar.update(len(indices))
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                logger.info(f"The reference has scored {done:,} of {total:,} answers.")
                last_line = time.monotonic()


def score_eval_set(
    eval_set: EvalSet,
    engine: StepEngine,
    decoding: DecodingPlan,
    tokenizer: PreTrainedTokenizerBase,
    pause: Pause,
) -> ScoredCompletions:
    """All ranks call this, and get the same marks."""
    prompts = [question.prompt for question in eval_set.questions]
    answers = engine.answer(prompts, decoding, eval_set.max_new_tokens, pause)
    texts = [completion_text(tokenizer, *pair, decoding.stops) for pair in zip(prompts, answers, strict=True)]
    cut_off = [row for row, answer in enumerate(answers) if answer[-1] not in decoding.stops]
    return eval_set.score_completions(texts, cut_off, engine.strategy.ranks)


def completion_text(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], answer: list[int], stops: Collection[int]
) -> str:
    """Without its stop token."""
    return decode_completion(tokenizer, prompt, answer[:-1] if answer and answer[-1] in stops else answer)
