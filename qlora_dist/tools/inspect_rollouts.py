"""`inspect --objective grpo`: a few groups of rollouts with each reward, from the model that the run would start as."""

import logging
from typing import Any

from transformers import TrainerState

from qlora_dist.config.settings import Settings
from qlora_dist.data.prepare import PreparedData
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import open_init_adapter, resolve_training_settings
from qlora_dist.engine.tokenizer import prepare_tokenizer
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.losses.grpo import compute_advantages
from qlora_dist.memory.planner import DataLengths
from qlora_dist.rl.environment import Environment
from qlora_dist.rl.rollout import read_prompt_rows
from qlora_dist.rl.signal import IdleStreak
from qlora_dist.training.completions import completion_lines
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)

# A model that learns well may start with a signal in a tenth of its prompts, so a few without one say little.
_PROMPTS_TRIED, _PROMPTS_AT_A_TIME = 32, 8


def sample_rollouts(
    settings: Settings, data: PreparedData, count: int, loader: FunctionLoader, ranks: Ranks
) -> tuple[list[list[dict[str, Any]]], str | None]:
    """The lines that completions.jsonl would have for each of the first prompts, and why there is no signal."""
    init_adapter = open_init_adapter(settings)
    settings, source = resolve_training_settings(settings, init_adapter, ranks)
    with ranks.local_main_first():
        prepare_tokenizer(source, settings, init_adapter)
        processor = load_image_processor(source, source.tokenizer, settings.data.max_image_pixels)
    environment = Environment.prepare(settings, data, source.tokenizer, processor, loader, ranks)
    planner = ModelPlanner.for_training(settings, source, init_adapter, ranks)
    lengths = DataLengths.of([data.train]).with_completions(settings.grpo, data.max_length)
    lengths = lengths.with_reward_models(it.memory_bytes for it in environment.rewards.models)
    images = ImageSource(data.image_store, processor) if processor and data.image_store else None
    plan = plan_inference(settings, planner, planner.build(), lengths, images)
    plan.plan_decoding(data.prompt_format.stop_token_ids, lengths.longest)
    environment.rewards.load_models()
    engine = load_engine(plan)
    idle = IdleStreak()

    def sample(places: range) -> list[dict[str, Any]]:
        rows = list(read_prompt_rows(data, data.train, places))
        seed = (settings.optimizer.seed + places.start,)
        with ranks.watchdog.expecting_progress():
            groups = environment.sampler.sample(engine, rows, seed, ranks.watchdog.tick)
            rewards = environment.rewards.score(rows, groups, TrainerState(max_steps=1))
        idle.add(groups, rewards)
        advantages = compute_advantages(rewards.total, settings.grpo.scale_rewards)
        return list(completion_lines(0, environment.sampler, rows, groups, rewards, advantages))

    def has_signal(lines: list[dict[str, Any]]) -> bool:
        masks = settings.grpo.mask_truncated_completions
        return any(it["advantage"] and (it["stopped"] or not masks) for it in lines)

    shown, no_signal = sample(range(count)), None
    if not has_signal(shown):
        further = range(count, min(_PROMPTS_TRIED, len(data.train)))
        if further:
            logger.info("These prompts' rewards tell no completions apart, so further ones are tried.")
        starts = range(0, len(further), _PROMPTS_AT_A_TIME)
        if any(has_signal(sample(further[start : start + _PROMPTS_AT_A_TIME])) for start in starts):
            logger.info(f"Among the first {idle.prompts} prompts, some give a signal to learn from.")
        else:
            no_signal = idle.explain(settings.grpo, where_to_look=False)
    engine.close()
    size = settings.grpo.num_generations
    return [shown[start : start + size] for start in range(0, len(shown), size)], no_signal
