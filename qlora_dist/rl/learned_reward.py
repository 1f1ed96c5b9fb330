"""A reward model among grpo's rewards.

Each rank holds it whole, and scores one prompt's completions at a time, as a reward function does. So the rewards
are the same on any layout.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE
from qlora_dist.config.flags import is_url
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.resolve import open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.rl.reward_model import RewardModel
from qlora_dist.rl.reward_text import ModelInputs, RewardTokenizer
from qlora_dist.rl.rollout import PromptRow, Rollout
from qlora_dist.runtime.logs import summarize_error

logger = logging.getLogger(__name__)

# Its tokenizer and template may need more tokens for a text than the policy's.
_TOKENS_FOR_ONE_OF_THE_POLICY = 2


def open_reward_model(location: str, settings: Settings, ranks: Ranks) -> RewardModel:
    """Opens a run's folder, a whole model's or a hub name, for this rank alone. It computes in the policy's dtype."""
    is_adapter = is_url(location) or Path(location, ADAPTER_CONFIG_FILE).expanduser().is_file()
    adapter, whole = (location, None) if is_adapter else (None, location)
    alone = dataclasses.replace(ranks, rank=0, world_size=1, local_rank=0, on_node=1)
    try:
        with ranks.local_main_first():
            subject = open_inference_model(adapter, whole, None, settings.model.trust_remote_code)
            return RewardModel.open(subject, alone, None, settings.model.dtype)
    except InputError as error:
        raise InputError(f"--reward_funcs: {error.cause}", error.fix) from None


def longest_scored_text(model: RewardModel, longest_rollout: int) -> int:
    return min(_TOKENS_FOR_ONE_OF_THE_POLICY * longest_rollout, model.max_tokens or 2**62)


class LearnedReward:
    """Scores rollouts with a reward model. `longest_rollout` counts the policy's tokens of a prompt and completion."""

    def __init__(
        self, location: str, settings: Settings, ranks: Ranks, date: str, longest_rollout: int
    ) -> None:
        self._ranks = ranks
        self._model = open_reward_model(location, settings, ranks)
        with ranks.local_main_first():
            self._tokenizer = RewardTokenizer(self._model.subject, date)
        self._longest = longest_scored_text(self._model, longest_rollout)
        self._is_loaded = self._has_warned_of_length = False

    @property
    def memory_bytes(self) -> int:
        return self._model.memory_bytes(self._longest, on_cpu=self._ranks.device.is_cpu)

    def check(self, row: PromptRow, rollout: Rollout) -> None:
        """Refuses a row that the model can't be shown. It needs no weights."""
        subject = f"The reward model {self._model.subject.name} can't read {row.place}"
        if row.record.prompt is None or min(row.ids) < 0:
            raise InputError(
                f"{subject}: it gets a prompt's text alone, and no token ids or images.",
                "Give prompts as text or messages, or a reward function of your own.",
            )
        try:
            self._tokenizer.encode(row.record.prompt, rollout.messages)
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{subject}: {summarize_error(error)}", "Give prompts of the form that it was trained on."
            ) from None

    def load(self) -> None:
        """Loads the weights, the first time. All ranks call this together."""
        if self._is_loaded:
            return
        with self._ranks.local_main_first():
            self._model.subject.source.weight_files()
        # With checkpointing, a plan keeps no dequantised weights, for which the policy's plan has no room.
        layout = Settings.from_flat({"base_model": "-", "dataset": "-", "gradient_checkpointing": True})
        logger.info(f"Each rank holds the reward model {self._model.subject.name} whole.")
        self._model.load(layout, self._longest)
        self._is_loaded = True

    def score(self, row: PromptRow, group: Sequence[Rollout]) -> list[float]:
        texts = (self._tokenizer.encode(row.record.prompt or "", it.messages) for it in group)
        return self._model.score([self._within_context(it, row) for it in texts])

    def _within_context(self, text: ModelInputs, row: PromptRow) -> ModelInputs:
        """Keeps the end, which has the answer, and the first token, which an encoder scores."""
        limit = self._model.max_tokens
        if not limit or len(text["input_ids"]) <= limit:
            return text
        if not self._has_warned_of_length:
            self._has_warned_of_length = True
            logger.warning(
                f"The reward model {self._model.subject.name} reads at most {limit:,} tokens, and a completion of"
                f" {row.place} has {len(text['input_ids']):,} with its prompt. Such texts lose their start."
                "\nFix: Lower --max_length, or give a reward model with a longer context."
            )
        return {name: np.concatenate([it[:1], it[1 - limit :]]) for name, it in text.items()}
