"""Counts of the good and the bad answers in preference data, and the warnings they call for."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from qlora_dist.data.cache.store import IDS_FILE

# With fewer answers, a difference in length may well be chance.
_FEWEST_ANSWERS = 8


def summarise_preferences(index: np.ndarray, folder: Path, *, are_pairs: bool) -> dict[str, float]:
    good, bad = index[~index["is_bad"]], index[index["is_bad"]]
    counts = {
        "good": len(good),
        "bad": len(bad),
        "good_tokens": float(good["supervised"].sum() / max(1, len(good))),
        "bad_tokens": float(bad["supervised"].sum() / max(1, len(bad))),
    }
    ids = np.memmap(folder / IDS_FILE, np.uint32, "r")
    # Also kto's pairs lie side by side.
    firsts, seconds = index[:-1], index[1:]
    may_be_alike = ~firsts["is_bad"] & seconds["is_bad"] & (firsts["length"] == seconds["length"])
    spans = zip(
        *(it[may_be_alike].tolist() for it in (firsts["start"], seconds["start"], firsts["length"])),
        strict=True,
    )
    counts["identical"] = sum(
        np.array_equal(ids[a : a + length], ids[b : b + length]) for a, b, length in spans
    )
    if are_pairs:
        counts["chosen_longer"] = int((good["supervised"] > bad["supervised"]).sum())
        counts["chosen_shorter"] = int((good["supervised"] < bad["supervised"]).sum())
    return counts


def preference_line(counts: Mapping[str, float]) -> str:
    lengths = f"{counts['good_tokens']:,.0f} and {counts['bad_tokens']:,.0f} tokens on average"
    if "chosen_longer" in counts:
        return f"Pairs: {counts['good']:,}; the chosen and the rejected answers have {lengths}"
    return f"Answers: {counts['good']:,} good and {counts['bad']:,} bad, of {lengths}"


def preference_warnings(counts: Mapping[str, float]) -> Iterator[str]:
    if counts["identical"]:
        yield f"In {counts['identical']:,} pairs the two answers are identical, so they teach no preference."
    if not (counts["good"] and counts["bad"]):
        kind = "good" if counts["good"] else "bad"
        yield f"There is only one class: every answer is labelled {kind}. Check the labels; kto needs both."
        return
    ratio = counts["good_tokens"] / counts["bad_tokens"]
    direction = "longer" if ratio > 1 else "shorter"
    share = counts.get(f"chosen_{direction}", 0) / counts["good"]
    if min(counts["good"], counts["bad"]) >= _FEWEST_ANSWERS and max(ratio, 1 / ratio) >= (
        1.2 if share >= 0.8 else 1.5
    ):
        often = f", and the {direction} one in {share:.0%} of the pairs" if share else ""
        yield (
            f"There is a strong bias in length: the better answers are {ratio:.2f} times as long as the worse{often}."
            f" The model may learn only to write {direction} answers."
        )
