"""Which rows are kept, which are held out, and how often a mix repeats each. None of it depends on `--seed`."""

import numpy as np

from qlora_dist.errors import InputError


def without_duplicates(indexes: list[np.ndarray]) -> list[np.ndarray]:
    """Keeps the first of the rows that give the same examples, across the sources. A pair is one row."""
    seen: set[bytes] = set()
    kept = []
    for index in indexes:
        rows, starts = np.unique(index["row"], return_index=True)
        firsts = []
        for row, digests in zip(rows, np.split(index["digest"], starts[1:]), strict=True):
            if (content := digests.tobytes()) not in seen:
                seen.add(content)
                firsts.append(row)
        kept.append(index[np.isin(index["row"], firsts)])
    return kept


def hold_out(indexes: list[np.ndarray], fraction: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Takes the same share of each source's rows. Returns what is left of each, and the held-out examples."""
    sizes = [len(np.unique(index["row"])) for index in indexes]
    shares = [round(fraction * size) for size in sizes]
    if not any(shares):
        shares[sizes.index(max(sizes))] = 1
    if sum(shares) >= sum(sizes):
        raise InputError(
            f"--eval_fraction {fraction} leaves none of the {sum(sizes):,} usable rows to train on.",
            "Lower it, or add rows. A text file is one row unless --sample_by says otherwise.",
        )
    picks = [_pick_rows(index, share, stream=0) for index, share in zip(indexes, shares, strict=True)]
    pairs = list(zip(indexes, picks, strict=True))
    return [index[~pick] for index, pick in pairs], np.concatenate([index[pick] for index, pick in pairs])


def apply_weight(index: np.ndarray, weight: float) -> np.ndarray:
    """Weight 2.5 gives every row twice, and a fixed half of them a third time."""
    if weight == 1 or not len(index):
        return index
    copies, share = divmod(weight, 1)
    extra = round(share * len(np.unique(index["row"])))
    return np.concatenate(
        [*[index] * int(copies), index[_pick_rows(index, extra if copies else max(extra, 1), 1)]]
    )


def _pick_rows(index: np.ndarray, count: int, stream: int) -> np.ndarray:
    rows = np.unique(index["row"])
    # RandomState's numbers are frozen across numpy's versions. Drawing one for each position, dropped rows
    # included, keeps the choice steady when rows are appended or the length limit changes.
    lots = np.random.RandomState(stream).random_sample(rows.max(initial=0) + 1)[rows]
    return np.isin(index["row"], rows[np.argsort(lots, kind="stable")[:count]])
