"""What the log, `inspect` and the report say of a data set's labels."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from qlora_dist.data.parse.choices import label_key
from qlora_dist.runtime.logs import escape_control_chars

_LABELS_LISTED, _LONGEST_LISTED, _LABELS_IN_TABLE = 8, 60, 200


def list_labels(labels: Collection[str]) -> str:
    """The first few labels, in quotes."""
    more = f" and {len(labels) - _LABELS_LISTED:,} more" if len(labels) > _LABELS_LISTED else ""
    return ", ".join(repr(it[:_LONGEST_LISTED]) for it in islice(labels, _LABELS_LISTED)) + more


def format_label_summary(labels: dict[str, Any] | None) -> list[str]:
    """A line with the number of labels, and the rows of the commonest and the rarest."""
    if labels and "train" not in labels:
        return [f"Choices: each row's own, in {labels['choices']['column']!r}"]
    if not (labels and labels["train"]):
        return []
    counts = list(labels["train"].items())
    (commonest, most), (rarest, fewest) = counts[0], counts[-1]
    held_out = f"; {len(labels['eval']):,} labels are in the held-out rows" if labels["eval"] else ""
    return [
        f"Labels: {len(counts):,}, from {most:,} rows of {commonest!r} to {fewest:,} of {rarest!r}{held_out}"
    ]


def label_table(labels: dict[str, Any] | None) -> list[str]:
    """A line for each label, with its rows in training and held out. The commonest come first."""
    if not (labels and labels.get("train")):
        return []
    train, held_out = labels["train"], labels["eval"]
    names = list(train | held_out)
    lines = [
        f"{train.get(it, 0):>8,} {held_out.get(it, 0):>8,}  {escape_control_chars(repr(it)[1:-1])}"
        for it in names[:_LABELS_IN_TABLE]
    ]
    more = [f"--json has the other {len(names) - len(lines):,}."] if len(names) > len(lines) else []
    return ["training held out  label", *lines, *more]


def label_warnings(summary: dict[str, Any], for_training: bool) -> Iterator[str]:
    """Yields warnings about labels that a limit has lost, that have several spellings, or that aren't learned."""
    labels = summary.get("labels")
    if not (labels and labels.get("warns")):
        return
    train, choices = labels["train"], labels["choices"]
    for source, counts in zip(summary["sources"], labels["beyond_limit"], strict=True):
        if counts:
            yield (
                f"{source['name']}: its limit or slice keeps only {counts[0]:,} of its {counts[1]:,} labels."
                " Those are its first rows, so if it is sorted by label, shuffle it."
            )
    if choices and (respelled := labels["respelled"]):
        pairs = [f"{old!r} as {new!r}" for old, new in islice(respelled.items(), _LABELS_LISTED)]
        yield (
            f"{len(respelled):,} answer(s) differ from a choice only by case or spaces, and are read as that:"
            f" {', '.join(pairs)}. To keep two apart, list both in --choices."
        )
    if not for_training:
        return
    if unlearned := [it for it in (choices["labels"] if choices else labels["eval"]) if it not in train]:
        yield f"No training row has {len(unlearned):,} of the labels, so they aren't learned: {list_labels(unlearned)}."
    if choices:
        return
    spellings = defaultdict(list)
    for name in train | labels["eval"]:
        spellings[label_key(name)].append(name)
    alike = [name for names in spellings.values() if len(names) > 1 for name in names]
    merged = (
        f" It also merges those that differ only by case or spaces: {list_labels(alike)}." if alike else ""
    )
    if len(train) > 1:
        yield (
            f"The answers are {len(train):,} labels. In a new run, --choices auto makes each answer one of them,"
            f" with a probability, and scores accuracy and macro-F1.{merged}"
        )
