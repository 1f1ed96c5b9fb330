"""The environment of a run that samples: its prompts, its tools and its rewards, checked before the weights load."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerState

from qlora_dist.config.settings import Settings, read_json_schema
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.prepare import PreparedData
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.eval.eval_set import EvalSet, ScoredCompletions
from qlora_dist.eval.metrics import load_metrics
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.losses.grpo import has_equal_rewards
from qlora_dist.rl.calls import CallRunner
from qlora_dist.rl.rewards import RewardFunctions, Rewards, check_answers
from qlora_dist.rl.rollout import Rollout, RolloutSampler, read_prompt_rows
from qlora_dist.rl.tools import Toolbox, load_tools
from qlora_dist.vision.processor import LazyImageProcessor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Environment:
    """What turns a data set's prompts into scored rollouts, in training, `evaluate` and `inspect`."""

    settings: Settings
    data: PreparedData
    sampler: RolloutSampler
    rewards: RewardFunctions
    loader: FunctionLoader

    @classmethod
    def prepare(
        cls,
        settings: Settings,
        data: PreparedData,
        tokenizer: PreTrainedTokenizerBase,
        processor: LazyImageProcessor | None,
        loader: FunctionLoader,
        ranks: Ranks,
    ) -> "Environment":
        """Loads the user's functions and tries them. All ranks call this."""
        settings.grpo.require_rewards()
        runner = CallRunner(ranks, 60 * settings.parallel.hang_minutes)
        tools = load_tools(settings, loader)
        sampler = RolloutSampler(
            settings.grpo,
            tokenizer,
            data.sources[0].converter.length_limit or 2**62,
            runner,
            Toolbox(tools, data.sources[0].converter.formatter) if tools else None,
            processor.placeholder_id if processor and data.image_store else None,
        )
        rewards = RewardFunctions(settings, loader, data, runner)
        rewards.check(tokenizer)
        room = sampler.max_length - data.train.lengths
        if short := int((room < settings.grpo.max_completion_length).sum()):
            logger.warning(
                f"A prompt and its completion may have {sampler.max_length:,} tokens together, so {short:,} prompts"
                f" leave less room than --max_completion_length, down to {room.min():,} tokens."
            )
        return cls(settings, data, sampler, rewards, loader)

    def eval_set(self, store: TokenizedDataset) -> EvalSet:
        return prompt_eval_set(self.settings, self.data, store, self.loader)

    def evaluate(
        self,
        engine: EngineCore,
        store: TokenizedDataset,
        eval_set: EvalSet,
        state: TrainerState,
        before_pass: BeforePass = lambda: None,
    ) -> tuple[dict[str, float], ScoredCompletions]:
        """Scores a greedy rollout of each prompt. The loss is the mean reward, negated, so that less is better."""
        rows = list(read_prompt_rows(self.data, store, range(len(store))))
        rollouts = self.sampler.greedy(engine, rows, eval_set.max_new_tokens, before_pass)
        cut_off = [row for row, it in enumerate(rollouts) if not it.stopped]
        marks = eval_set.score_completions([it.answer for it in rollouts], cut_off, engine.ranks)
        marks = dataclasses.replace(marks, rollouts=[it.for_rewards() for it in rollouts])
        measured, marks = self.add_rewards(store, marks, state)
        return measured | self._evaluated(completion_metrics(rollouts)), marks

    def add_rewards(
        self, store: TokenizedDataset, marks: ScoredCompletions, state: TrainerState
    ) -> tuple[dict[str, float], ScoredCompletions]:
        """Gives an evaluation's rollouts their rewards. Also returns the loss, and each reward's mean."""
        rows = list(read_prompt_rows(self.data, store, range(len(store))))
        rewards = self.rewards.score(rows, [[Rollout(**it)] for it in marks.rollouts], state)
        totals = np.nan_to_num(rewards.total[:, 0]).tolist()
        marks = dataclasses.replace(marks, scores={"reward": totals, **marks.scores})
        return {"loss": 0.0 - marks.means["reward"], **self._evaluated(reward_metrics(rewards))}, marks

    def _evaluated(self, figures: Mapping[str, float]) -> dict[str, float]:
        return {name: figures[name] for name in self.settings.grpo.eval_metric_names[1:] if name in figures}


def prompt_eval_set(
    settings: Settings, data: PreparedData, store: TokenizedDataset, loader: FunctionLoader
) -> EvalSet:
    """The prompts of `store`, with the metrics of --eval_metric."""
    evaluation = settings.evaluation
    rows = list(read_prompt_rows(data, store, range(len(store))))
    metrics = load_metrics(evaluation.metrics, loader)
    check_answers(metrics, rows)
    limit = evaluation.max_new_tokens or settings.grpo.max_completion_length
    flag = "--max_new_tokens" if evaluation.max_new_tokens else "--max_completion_length"
    schema = read_json_schema(evaluation.json_schema)
    return EvalSet([it.as_eval_prompt() for it in rows], metrics, limit, schema, limit_flag=flag)


def reward_metrics(rewards: Rewards) -> dict[str, float]:
    """The figures of a batch's rewards, under TRL's names."""
    metrics: dict[str, float] = {}
    named: Mapping[tuple[str, str], np.ndarray] = {
        ("reward", "reward_std"): rewards.total,
        **{(f"rewards/{name}/mean", f"rewards/{name}/std"): it for name, it in rewards.by_function.items()},
    }
    for (mean, spread), values in named.items():
        if len(scored := values[~np.isnan(values)]):
            metrics |= {mean: scored.mean(), spread: scored.std(ddof=1) if len(scored) > 1 else 0.0}
    metrics["frac_reward_zero_std"] = has_equal_rewards(rewards.total).mean()
    return {name: float(value) for name, value in metrics.items()}


def completion_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The figures of its completions, likewise. Lengths count the sampled tokens."""
    lengths = np.array([len(it.log_probs) for it in rollouts])
    stopped = np.array([it.stopped for it in rollouts])
    metrics: dict[str, float] = {}
    for kind, own in (("length", lengths), ("terminated_length", lengths[stopped] if stopped.any() else [0])):
        metrics |= {f"completions/{it.__name__}_{kind}": it(own) for it in (np.mean, np.min, np.max)}
    metrics["completions/clipped_ratio"] = 1 - stopped.mean()
    metrics["entropy"] = sum(it.entropy for it in rollouts) / lengths.sum()
    return {name: float(value) for name, value in metrics.items()}


def tool_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    calls = sum(it.tool_calls for it in rollouts)
    return {
        "tools/call_frequency": calls / len(rollouts),
        "tools/failure_frequency": sum(it.tool_failures for it in rollouts) / max(1, calls),
    }
