"""Holds out the same share of each label's rows."""

from collections import Counter, defaultdict

import numpy as np


def pick_stratified(
    index: np.ndarray, labels: np.ndarray, prompts: np.ndarray, draws: np.ndarray, fraction: float
) -> np.ndarray:
    """Says which examples are held out, given each one's label, prompt key and random number.

    Rows with one prompt stay together, and every label keeps a row to train on.
    """
    firsts = np.unique(index["source"].astype(np.int64) << 40 | index["row"], return_index=True)[1]
    firsts = firsts[np.argsort(draws[firsts], kind="stable")]
    strata = list(zip(index["source"][firsts].tolist(), labels[firsts].tolist(), strict=True))
    rows_of = defaultdict(list)
    for prompt, stratum in zip(prompts[firsts].tolist(), strata, strict=True):
        rows_of[prompt].append(stratum)
    lacking = _shares(Counter(strata), fraction)
    trained = Counter(label for _, label in strata)
    held = []
    for prompt, rows in rows_of.items():
        own = Counter(rows)
        # As long as it brings its labels closer to their shares.
        if sum(abs(lacking[it] - count) - abs(lacking[it]) for it, count in own.items()) >= 0:
            continue
        taken = Counter(label for _, label in rows)
        if all(trained[label] > count for label, count in taken.items()):
            held.append(prompt)
            lacking.subtract(own)
            trained.subtract(taken)
    return np.isin(prompts, np.array(held, np.uint64))


def _shares(sizes: Counter[tuple[int, int]], fraction: float) -> Counter[tuple[int, int]]:
    """Each stratum's rows to hold out, rounded by the largest remainders so that the total is right."""
    shares = Counter({stratum: int(fraction * size) for stratum, size in sizes.items()})
    missing = max(1, round(fraction * sizes.total())) - shares.total()
    with_room = [it for it in sizes if shares[it] + 1 < sizes[it]]
    shares.update(sorted(with_room, key=lambda it: shares[it] - fraction * sizes[it])[:missing])
    return shares
