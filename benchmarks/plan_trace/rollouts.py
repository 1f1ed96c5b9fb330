"""What a trace of sampling stands in for: the tokens that are picked, the rewards, and the other ranks' completions."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.generation.sampling import Request, Sampler
from qlora_dist.rl.calls import CallRunner


def write_reward(folder: Path) -> str:
    """A reward that gives no completion its group's mean, so that all are trained on."""
    path = folder / "reward.py"
    path.write_text("def first(completions, **_):\n    return [1.0] + [0.0] * (len(completions) - 1)\n")
    return f"{path}:first"


def stand_in(tokens: tuple[int, int]) -> None:
    """Every completion gets its full length, and random `tokens`, since equal ones would stand once in a tree."""
    generator = np.random.default_rng(0)
    append_tokens, run_calls = Sampler.append_tokens, CallRunner.run

    def append_random(sampler: Sampler, _stops: Collection[int]) -> None:
        before = [len(it.token_ids) for it in sampler._requests]
        append_tokens(sampler, ())
        for request, start in zip(sampler._requests, before, strict=True):
            request.token_ids[start:] = generator.integers(*tokens, len(request.token_ids) - start).tolist()

    def complete_others(requests: Sequence[Request], _own: Sequence[int], _ranks: Ranks) -> None:
        for request in requests:
            if not request.finish_reason:
                count = request.max_new_tokens
                request.token_ids = generator.integers(*tokens, count).tolist()
                request.log_probs, request.entropies = [0.0] * count, [0.0] * count
                request.finish_reason = "length"

    def run_all_calls(runner: CallRunner, calls: Sequence[Any]) -> list[Any]:
        return run_calls(dataclasses.replace(runner, ranks=Ranks.alone()), calls)

    mock.patch.object(Sampler, "append_tokens", append_random).start()
    mock.patch.object(CallRunner, "run", run_all_calls).start()
    mock.patch("qlora_dist.engine.core.share_results", complete_others).start()
    # It gathers the other ranks' log-probabilities, on the host.
    mock.patch("qlora_dist.training.grpo.GRPOUpdates._record_first_pass").start()
