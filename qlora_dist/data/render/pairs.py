"""Which pairs are still pairs once the length limit has cut them."""

from collections import Counter

import numpy as np

from qlora_dist.data.render.vocabulary import Tokens


def drop_broken_pairs(
    tokens: Tokens, limit: int | None, overlong: str, counts: Counter[str]
) -> tuple[Tokens, np.ndarray]:
    """Of chosen and rejected examples in turn. Returns those that stay, and for each example whether it does."""
    bounds = tokens.lengths.cumsum()[:-1]
    ids, masks = (np.split(it, bounds) for it in (tokens.ids, tokens.mask))
    keep = np.zeros(len(tokens.lengths), bool)
    for first in range(0, len(keep), 2):
        pair = slice(first, first + 2)
        fate = _fate(ids[pair], masks[pair], limit, overlong)
        keep[pair] = fate is None
        if fate:
            counts[fate] += 1
        if fate and fate != "nothing_to_learn":
            counts["overlong"] += 1
            counts["lost_answers"] += 1
            counts["cut_tokens"] += int(tokens.lengths[pair].sum())
            counts["cut_supervised_tokens"] += sum(int(mask[1:].sum()) for mask in masks[pair])
    kept = np.repeat(keep, tokens.lengths)
    return Tokens(tokens.ids[kept], tokens.mask[kept], tokens.lengths[keep]), keep


def _fate(ids: list[np.ndarray], masks: list[np.ndarray], limit: int | None, overlong: str) -> str | None:
    """Why the pair is dropped, as the summary counts it."""
    if not all(mask[1:].any() for mask in masks):
        return "nothing_to_learn"
    if limit is None or max(map(len, ids)) <= limit:
        return None
    if overlong == "drop":
        return "drop"
    if overlong == "whole_answers":
        return "drop" if any(mask[limit:].any() for mask in masks) else None
    if not all(mask[1:limit].any() for mask in masks):
        return "answer_cut_away"
    chosen, rejected = ids
    are_alike_once_cut = np.array_equal(chosen[:limit], rejected[:limit])
    return "difference_cut_away" if are_alike_once_cut and not np.array_equal(chosen, rejected) else None
