"""Chooses among tokenised rows: drops duplicates, holds some out, and repeats the rest by their weights."""

from collections import Counter, defaultdict

import numpy as np

from qlora_dist.data.cache import first_of_each_row
from qlora_dist.data.labels import DatasetLabels
from qlora_dist.errors import InputError

_MOST_ANSWERS_TO_A_PROMPT = 20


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


def _prompt_group_keys(indexes: list[np.ndarray]) -> list[np.ndarray]:
    """Returns for each example a key that it shares with all those whose rows have the same prompt.

    That is a row's first prompt, unless so many conversations open with it that it is only a greeting.
    """
    every = np.concatenate(indexes)
    firsts = every["first_prompt"][first_of_each_row(every)]
    openings, counts = np.unique(firsts, return_counts=True)
    greetings = openings[counts > min(len(firsts) / 2, max(len(firsts) / 10, _MOST_ANSWERS_TO_A_PROMPT))]
    return [
        np.where(np.isin(it["first_prompt"], greetings), it["last_prompt"], it["first_prompt"])
        for it in indexes
    ]


def count_train_eval_overlap(training: list[np.ndarray], held_out: list[np.ndarray]) -> int:
    """Counts the held-out examples whose prompts are trained on."""
    keys = _prompt_group_keys([*training, *held_out])
    trained, held = np.concatenate(training), np.concatenate(held_out)
    is_asked = np.isin(np.concatenate(keys[len(training) :]), np.concatenate(keys[: len(training)]))
    return int((is_asked | np.isin(held["digest"], trained["digest"])).sum())


def split_train_eval(
    indexes: list[np.ndarray], fraction: float, *, by_prompt: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """Holds out about `fraction` of each source's rows. Returns the rest of each, and the held-out examples."""
    sizes = [len(np.unique(index["row"])) for index in indexes]
    shares = [round(fraction * size) for size in sizes]
    if not any(shares):
        shares[sizes.index(max(sizes))] = 1
    if sum(shares) >= sum(sizes):
        raise InputError(
            f"--eval_fraction {fraction} leaves none of the {sum(sizes):,} usable rows to train on.",
            "Lower it, or add rows. A text file is one row unless --sample_by says otherwise.",
        )
    if by_prompt:
        picks = _pick_eval_prompts(indexes, shares)
    else:
        picks = [_sample_rows(index, share, stream=0) for index, share in zip(indexes, shares, strict=True)]
    if all(pick.all() for pick in picks):
        raise InputError(
            f"--eval_fraction {fraction} leaves no row to train on, since rows with one prompt stay together.",
            "Lower it, add rows with other prompts, or name the held-out rows with --eval_dataset.",
        )
    pairs = list(zip(indexes, picks, strict=True))
    return [index[~pick] for index, pick in pairs], np.concatenate([index[pick] for index, pick in pairs])


def _pick_eval_prompts(indexes: list[np.ndarray], shares: list[int]) -> list[np.ndarray]:
    """Picks whole prompts in a fixed random order, as long as that brings a source closer to its share."""
    keys = _prompt_group_keys(indexes)
    held: list[int] = []
    decided = np.zeros(0, np.uint64)  # by an earlier source
    smallest = (np.inf, 0)
    for index, own, share in zip(indexes, keys, shares, strict=True):
        rows, starts = np.unique(index["row"], return_index=True)
        prompts, firsts, sizes = np.unique(own[starts], return_index=True, return_counts=True)
        lacking = share - int(sizes[np.isin(prompts, np.array(held, np.uint64))].sum())
        order = np.argsort(_stable_random_keys(rows, 0)[firsts], kind="stable")
        order = order[~np.isin(prompts[order], decided)]
        for prompt, size in zip(prompts[order].tolist(), sizes[order].tolist(), strict=True):
            if lacking <= 0:
                break
            smallest = min(smallest, (size, prompt))
            if size < 2 * lacking:
                held.append(prompt)
                lacking -= size
        decided = np.concatenate([decided, prompts])
    return [np.isin(own, np.array(held or [smallest[1]], np.uint64)) for own in keys]


def split_by_label(
    indexes: list[np.ndarray], fraction: float, labels: DatasetLabels
) -> tuple[list[np.ndarray], np.ndarray]:
    """Does as `split_train_eval`, with about `fraction` of each label's rows held out."""
    every, prompts = np.concatenate(indexes), np.concatenate(_prompt_group_keys(indexes))
    draws = np.concatenate([_stable_random_keys(it["row"], 0) for it in indexes])
    is_held = _pick_stratified(every, labels.strata(every), prompts, draws, fraction)
    if not is_held.any():
        raise InputError(
            f"--eval_fraction {fraction} holds out no row, since each label keeps one to train on, and rows with"
            " one prompt stay together.",
            "Raise it, add rows, or name the held-out rows with --eval_dataset.",
        )
    return [every[~is_held & (every["source"] == it)] for it in range(len(indexes))], every[is_held]


def _pick_stratified(
    index: np.ndarray, labels: np.ndarray, prompts: np.ndarray, draws: np.ndarray, fraction: float
) -> np.ndarray:
    """Says which examples are held out, given each one's label, prompt key and random number.

    Rows with one prompt stay together, and every label keeps a row to train on.
    """
    firsts = first_of_each_row(index)
    firsts = firsts[np.argsort(draws[firsts], kind="stable")]
    strata = list(zip(index["source"][firsts].tolist(), labels[firsts].tolist(), strict=True))
    rows_of = defaultdict(list)
    for prompt, stratum in zip(prompts[firsts].tolist(), strata, strict=True):
        rows_of[prompt].append(stratum)
    lacking = _stratum_shares(Counter(strata), fraction)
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


def _stratum_shares(sizes: Counter[tuple[int, int]], fraction: float) -> Counter[tuple[int, int]]:
    """Each stratum's rows to hold out, rounded by the largest remainders so that the total is right."""
    shares = Counter({stratum: int(fraction * size) for stratum, size in sizes.items()})
    missing = max(1, round(fraction * sizes.total())) - shares.total()
    with_room = [it for it in sizes if shares[it] + 1 < sizes[it]]
    shares.update(sorted(with_room, key=lambda it: shares[it] - fraction * sizes[it])[:missing])
    return shares


def repeat_by_source_weight(index: np.ndarray, weight: float) -> np.ndarray:
    """Repeats a source's rows by its weight: 2.5 gives every row twice, and a fixed half a third time."""
    if weight == 1 or not len(index):
        return index
    copies, share = divmod(weight, 1)
    extra = round(share * len(np.unique(index["row"])))
    return np.concatenate(
        [*[index] * int(copies), index[_sample_rows(index, extra if copies else max(extra, 1), 1)]]
    )


def _sample_rows(index: np.ndarray, count: int, stream: int) -> np.ndarray:
    rows = np.unique(index["row"])
    return np.isin(index["row"], rows[np.argsort(_stable_random_keys(rows, stream), kind="stable")[:count]])


def _stable_random_keys(rows: np.ndarray, stream: int) -> np.ndarray:
    # RandomState's numbers are frozen across numpy's versions. Drawing one for each position, dropped rows
    # included, keeps the choice steady when rows are appended or the length limit changes.
    return np.random.RandomState(stream).random_sample(rows.max(initial=0) + 1)[rows]
