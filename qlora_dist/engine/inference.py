"""What the commands that only run a model share: its prompt format, its settings and its plan for decoding."""

import sys
from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.format import RunRecord
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.config.settings import Settings
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.engine.plan import EnginePlan, plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.vision.encoder import ImageSource


def trained_prompt_format(record: RunRecord | None, tokenizer: PreTrainedTokenizerBase) -> PromptFormat:
    """The run's prompt format or, for a model with no run behind it, the tokenizer's."""
    return PromptFormat.from_json(record.prompt_format) if record else PromptFormat.default(tokenizer)


def layout_settings(**flags: object) -> Settings:
    """Settings of which only the layout counts: that of `flags`, or else the launcher's."""
    return settings_from_keywords({"base_model": "-", "dataset": "-", **flags}).settings


def plan_completions(
    settings: Settings,
    planner: ModelPlanner,
    meta_model: MetaModel,
    stop_token_ids: Collection[int],
    *,
    prompt_tokens: int,
    new_tokens: int,
    batch_size: int | None = None,
    images: ImageSource | None = None,
) -> EnginePlan:
    """Plans an engine that only decodes, for the longest prompt and completion."""
    # Nearly all passes take one token of each row.
    lengths = DataLengths(prompt_tokens, prompt_tokens, mean=1)
    plan = plan_inference(settings, planner, meta_model, lengths, images)
    plan.plan_decoding(stop_token_ids, prompt_tokens + new_tokens)
    assert plan.decoding
    plan.decoding = plan.decoding.with_at_most(batch_size or sys.maxsize)
    return plan
