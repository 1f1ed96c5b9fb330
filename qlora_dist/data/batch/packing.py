"""Packing: whole examples into rows of at most `max_length` tokens."""

import bisect

import numpy as np


def pack(lengths: np.ndarray, max_length: int, seed: int) -> list[list[int]]:
    """Rows of example numbers, by best fit with the longest example first. The seed breaks ties."""
    shuffled = np.random.default_rng(seed).permutation(len(lengths))
    order = shuffled[np.argsort(-lengths[shuffled].astype(np.int64), kind="stable")]
    rows: list[list[int]] = []
    open_rows: dict[int, list[list[int]]] = {}
    spaces: list[int] = []
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect.bisect_left(spaces, length)
        if tightest == len(spaces):
            space, row = max_length, list[int]()
            rows.append(row)
        else:
            space = spaces[tightest]
            row = open_rows[space].pop()
            if not open_rows[space]:
                del open_rows[spaces.pop(tightest)]
        row.append(example)
        if space - length not in open_rows:
            bisect.insort(spaces, space - length)
        open_rows.setdefault(space - length, []).append(row)
    return rows
