"""Completes a list of requests on all ranks, each of which decodes its own share."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.generation.padded import PaddedScheduler
from qlora_dist.generation.paged import PagedScheduler
from qlora_dist.generation.sampling import Request
from qlora_dist.generation.scheduler import DecodingPlan, Forward, Scheduler
from qlora_dist.runtime.logs import shows_progress_bars

# Ranks that need no collective to decode meet this often, to hear of a request to stop.
_SECONDS_BETWEEN_MEETINGS = 1.0


def make_scheduler(forward: Forward, plan: DecodingPlan, device: torch.device) -> Scheduler:
    return (PagedScheduler if plan.method == "paged" else PaddedScheduler)(forward, plan, device)


def own_share(requests: Sequence[Request], plan: DecodingPlan, ranks: Ranks) -> list[int]:
    """The places of the requests that this rank decodes, in the order in which they batch best.

    A prompt's samples stay on one rank, unless that would leave ranks idle.
    """

    def likeness(place: int) -> tuple[int, list[int]]:
        prompt = requests[place].prompt
        return 0 if plan.method == "paged" else len(prompt), prompt

    order = sorted(range(len(requests)), key=likeness)
    by_prompt = [list(places) for _, places in itertools.groupby(order, likeness)]
    if len(by_prompt) < ranks.world_size:
        return order[ranks.rank :: ranks.world_size]
    return [place for places in by_prompt[ranks.rank :: ranks.world_size] for place in places]


def run_on_all_ranks(
    scheduler: Scheduler,
    ranks: Ranks,
    before_pass: Callable[[], object],
    idle_pass: Callable[[], object] | None,
) -> None:
    """Steps each rank's scheduler until none has work. All ranks call `before_pass` together, as often.

    `idle_pass` is for a model that stays sharded. Then the scheduler's own passes must each begin with
    `any_rank_works`, and a rank that has no work runs `idle_pass` instead.
    """
    with tqdm(
        desc="Generating",
        total=len(scheduler.waiting),
        leave=False,
        delay=2,
        disable=not shows_progress_bars(),
    ) as bar:

        def work_for(seconds: float) -> None:
            end = time.monotonic() + seconds
            while scheduler.has_work and time.monotonic() <= end:
                bar.update(sum(bool(request.finish_reason) for request in scheduler.step()))
                ranks.watchdog.tick()

        if idle_pass:
            work_for(math.inf)
            while any_rank_works(ranks, False, before_pass):
                idle_pass()
        else:
            while any_rank_works(ranks, scheduler.has_work, before_pass):
                work_for(_SECONDS_BETWEEN_MEETINGS)


def any_rank_works(ranks: Ranks, this_one: bool, before_pass: Callable[[], object]) -> bool:
    before_pass()
    return bool(ranks.max(this_one)[0])


def share_results(requests: Sequence[Request], own: Sequence[int], ranks: Ranks) -> None:
    """Gives every rank's requests the completions that the other ranks made."""
    names = ("token_ids", "log_probs", "entropies", "top_log_probs", "finish_reason")
    made = {place: {name: getattr(requests[place], name) for name in names} for place in own}
    for theirs in ranks.gather(made):
        for place, fields in theirs.items():
            vars(requests[place]).update(fields)


def completion_text(tokenizer: PreTrainedTokenizerBase, request: Request) -> str:
    """Decodes a request's completion, without its stop token."""
    ids = request.token_ids[:-1] if request.finish_reason == "stop" else request.token_ids
    return decode_completion(tokenizer, request.prompt, ids)
