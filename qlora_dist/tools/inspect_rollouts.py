"""`inspect --objective grpo`: a few groups of rollouts with each reward, from the model that the run would start as."""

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


def sample_rollouts(
    settings: Settings, data: PreparedData, count: int, loader: FunctionLoader, ranks: Ranks
) -> tuple[list[list[dict[str, Any]]], str | None]:
    """The lines that completions.jsonl would have for each of the first prompts, and why they give no signal."""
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
    rows = list(read_prompt_rows(data, data.train, range(count)))
    environment.rewards.load_models()
    engine = load_engine(plan)
    with ranks.watchdog.expecting_progress():
        groups = environment.sampler.sample(engine, rows, (settings.optimizer.seed,), ranks.watchdog.tick)
        rewards = environment.rewards.score(rows, groups, TrainerState(max_steps=1))
    engine.close()
    advantages = compute_advantages(rewards.total, settings.grpo.scale_rewards)
    lines = list(completion_lines(0, environment.sampler, rows, groups, rewards, advantages))
    counts = (
        it["stopped"] or not settings.grpo.mask_truncated_completions for it in lines if it["advantage"]
    )
    idle = IdleStreak()
    idle.add(groups, rewards)
    size = settings.grpo.num_generations
    by_prompt = [lines[start : start + size] for start in range(0, len(lines), size)]
    return by_prompt, None if any(counts) else idle.explain(settings.grpo, where_to_look=False)
