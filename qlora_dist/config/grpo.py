"""Settings of reinforcement learning by GRPO: its rewards, its sampling and its clipped loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.flags import (
    check_path_or_url,
    flag,
    get_flag_fields,
    require_at_least,
    require_positive,
    split_comma_list,
)
from qlora_dist.config.functions import BUILT_IN_METRICS, FunctionSpec
from qlora_dist.errors import InputError

TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    """Reinforcement learning (grpo)"""

    reward_funcs: list[str] | str | None = flag(
        None,
        f"Required. A list of FILE.py:FUNCTION, MODULE:FUNCTION, {', '.join(BUILT_IN_METRICS)},"
        " names in trl.rewards, or reward models' folders, URLs or hub names.",
        is_path=True,
        takes_url=True,
    )
    reward_weights: list[float] | None = flag(None, "A weight for each reward. Default: 1 each.")
    num_generations: int = flag(8, "Completions of each prompt, which are compared with each other.")
    max_completion_length: int = flag(
        512, "The most tokens of a completion, with its tools' results. Also in distill."
    )
    temperature: float = flag(
        1.0, "Of sampling, and of the log-probabilities in the loss. Also in distill, for both models."
    )
    top_p: float = flag(
        1.0, "Sample from the likeliest tokens that together have this probability. Also in distill."
    )
    num_iterations: int = flag(1, "Updates on each batch of completions.")
    epsilon: float = flag(0.2, "A token's probability ratio is clipped below 1 - epsilon.")
    epsilon_high: float | None = flag(None, "And above 1 + epsilon_high. Default: epsilon.")
    importance_sampling_level: Literal["token", "sequence"] = flag(
        "token", "sequence gives all tokens of a completion their mean log-ratio, as in GSPO."
    )
    scale_rewards: Literal["group", "batch", "none"] | bool = flag(
        "group", "Whose standard deviation an advantage is divided by."
    )
    mask_truncated_completions: bool = flag(False, "Leave completions that were cut off out of the loss.")
    tools: list[str] | str | None = flag(
        None,
        "Functions that the model may call: a list of FILE.py:FUNCTION or MODULE:FUNCTION.",
        is_path=True,
    )
    max_tool_calling_iterations: int | None = flag(
        None, "The most turns of calls in a completion. Default: what max_completion_length allows."
    )
    no_signal_patience: int = flag(
        48,
        "End the run after this many prompts in a row, and 5 batches, with nothing to learn from. 0 never does.",
        may_change=True,
    )

    def __post_init__(self) -> None:
        if self.num_generations < 2:
            raise InputError(
                f"--num_generations is {self.num_generations}, and a completion's advantage is over the others.",
                "Give at least 2.",
            )
        require_at_least(self, 1, "max_completion_length", "num_iterations", "max_tool_calling_iterations")
        require_at_least(self, 0, "epsilon", "epsilon_high", "no_signal_patience")
        require_positive(self, "top_p")
        if self.top_p > 1:
            raise InputError(f"--top_p is {self.top_p}.", "Give a value of at most 1.")
        if not 0.01 <= self.temperature <= 100:
            raise InputError(
                f"--temperature is {self.temperature}, and sampled completions must differ from each other.",
                "Give a value from 0.01 to 100. 1 is usual.",
            )
        if self.max_tool_calling_iterations and not self.tools:
            raise InputError("--max_tool_calling_iterations would be ignored.", "Add --tools, or remove it.")
        names = [it.name for it in self.tool_specs]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"--tools has two functions called {repeated}.", "Give each a name of its own.")
        self._check_weights(len(self.reward_specs))
        # One spelling for each meaning, so that a resume may use another.
        scale = ("none", "group")[it] if isinstance(it := self.scale_rewards, bool) else it
        lists = {name: split_comma_list(vars(self)[name]) or None for name in ("reward_funcs", "tools")}
        vars(self).update(lists, scale_rewards=scale)

    def _check_weights(self, count: int) -> None:
        weights = self.reward_weights
        if weights is None or not count:
            return
        if len(weights) != count or not all(map(math.isfinite, weights)) or not any(weights):
            raise InputError(
                f"--reward_weights is {weights}, and there are {count} reward(s).",
                "Give a finite weight for each, and not 0 for all.",
            )

    @property
    def reward_specs(self) -> list[FunctionSpec]:
        specs = []
        for text in split_comma_list(self.reward_funcs):
            check_path_or_url("--reward_funcs", text)
            if text in BUILT_IN_METRICS:
                specs.append(FunctionSpec(None, text))
            elif text in TRL_REWARDS:
                specs.append(FunctionSpec("trl.rewards", text))
            elif spec := FunctionSpec.parse_model(text) or FunctionSpec.parse(text):
                specs.append(spec)
            else:
                raise InputError(
                    f"--reward_funcs {text} names no function, and no model's folder.",
                    f"Give FILE.py:FUNCTION, MODULE:FUNCTION, or one of {', '.join(BUILT_IN_METRICS + TRL_REWARDS)}."
                    " For a reward model, give its folder or its hub name.",
                )
        return specs

    @property
    def reward_names(self) -> list[str]:
        """As the metrics have them. Where several functions have one name, the later ones are numbered."""
        names = [it.name for it in self.reward_specs]
        return [f"{it}_{n + 1}" if (n := names[:place].count(it)) else it for place, it in enumerate(names)]

    @property
    def eval_metric_names(self) -> list[str]:
        """What an evaluation reports beside its loss."""
        by_function = [f"rewards/{name}/mean" for name in self.reward_names]
        return ["reward", *by_function, "completions/mean_length", "completions/clipped_ratio"]

    @property
    def tool_specs(self) -> list[FunctionSpec]:
        specs = []
        for text in split_comma_list(self.tools):
            if not (spec := FunctionSpec.parse(text)):
                raise InputError(
                    f"--tools {text[:200]} names no function.", "Give FILE.py:FUNCTION or MODULE:FUNCTION."
                )
            specs.append(spec)
        return specs

    def require_rewards(self) -> None:
        if not self.reward_funcs:
            raise InputError(
                "--reward_funcs is missing.",
                f"Add FILE.py:FUNCTION or, for rows with answers, one of {', '.join(BUILT_IN_METRICS)}.",
            )


GRPO_FLAGS: Mapping[str, object] = {field.name: field.default for field in get_flag_fields(GRPOSettings)}
"""Each flag of this section, with its default."""
SAMPLING_FLAGS = ("max_completion_length", "temperature", "top_p")
"""Those of them that distill takes too."""
