"""The prepared data in words, for the log and for `inspect`."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from qlora_dist.data.cache.store import IGNORE_LABEL, Example
from qlora_dist.data.pictures.keys import readable
from qlora_dist.data.preference_summary import preference_line
from qlora_dist.data.prepare import PreparedData
from qlora_dist.runtime.logs import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OPEN_MARK, CLOSE_MARK = "⟦", "⟧"
_BAR_WIDTH = 40
_LISTED_COLUMNS = 40
_LOGGED_SPANS = 12
_LOGGED_SPAN_CHARACTERS = 600


def describe(data: PreparedData, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Returns the summary and the first example, shortened for the log."""
    lines = summary_lines(data.summary)
    for index in range(1 + data.train.has_pairs):
        spans = decode_spans(data.train[index], tokenizer)
        shown = "".join(
            f"{OPEN_MARK}{_shortened(text)}{CLOSE_MARK}" if supervised else _shortened(text)
            for text, supervised in spans[:_LOGGED_SPANS]
        )
        name = name_example(data, index) if "preferences" in data.summary else "The first example"
        lines.append(f"{name}, with what is supervised between {OPEN_MARK} and {CLOSE_MARK}:")
        lines.append(shown.rstrip("\n") + (" [...]" if len(spans) > _LOGGED_SPANS else ""))
    return "\n".join(lines)


def name_example(data: PreparedData, index: int) -> str:
    is_bad = data.train.is_bad[index]
    if data.train.has_pairs:
        return f"Pair {index // 2 + 1}, {'rejected' if is_bad else 'chosen'}"
    label = f", labelled {'bad' if is_bad else 'good'}" if "preferences" in data.summary else ""
    return f"Example {index + 1}{label}"


def decode_spans(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[tuple[str, bool]]:
    """The example's text in spans, each with whether it is supervised. It is decoded from the stored ids."""
    ids = example.input_ids.tolist()
    spans, end = [], 0
    for supervised, group in groupby((example.labels != IGNORE_LABEL).tolist()):
        start, end = end, end + len(list(group))
        # Decoded alone, a span would lose its leading space with SentencePiece.
        context, text = (
            readable(tokenizer, ids[max(start - 1, 0) : stop], clean_up_tokenization_spaces=False)
            for stop in (start, end)
        )
        spans.append((printable(text[len(context) :]), supervised))
    return spans


def summary_lines(summary: dict[str, Any]) -> list[str]:
    """Returns a line for each source, and the totals."""
    lines = []
    for source in summary["sources"]:
        use = "Data" if source["use"] == "train" else "Held-out data"
        weight = f", weight {source['weight']:g}" if source["weight"] != 1 else ""
        names = source["unused_columns"]
        unused = f"; not used: {', '.join(names[:_LISTED_COLUMNS])}" if names else ""
        unused += f" and {len(names) - _LISTED_COLUMNS:,} more" if len(names) > _LISTED_COLUMNS else ""
        read_as = " and ".join(source["read_as"])
        lines.append(f"{use}: {source['name']}{weight}: {source['rows']:,} rows of {read_as}{unused}")
    held_out = summary["eval"]
    dropped = {
        "too long": summary["dropped_overlong"],
        "with the answer cut away": summary["dropped_answer_cut_away"],
        "with the answers' difference cut away": summary["dropped_difference_cut_away"],
        "with nothing to learn": summary["dropped_nothing_to_learn"],
        "marked as not to be learned": summary["dropped_marked_bad"],
        "duplicates": summary["dropped_duplicates"],
        "bad": summary["bad_rows"],
    }
    lines += [preference_line(summary["preferences"])] if "preferences" in summary else []
    if pictures := summary.get("pictures"):
        span = " to ".join(f"{it:,}" for it in sorted({pictures["fewest_tokens"], pictures["most_tokens"]}))
        lines.append(f"Pictures: {pictures['distinct']:,} distinct, of {span} tokens each")
    lines += [
        f"Training: {_size(summary)}; {summary['duplicates']:,} duplicates",
        f"Held out: {_size(held_out)}; {held_out['in_train']:,} also in training"
        if held_out
        else "Held out: nothing",
        f"Length: {summary['shortest']:,} to {summary['longest']:,} tokens, median {summary['median']:,}, "
        f"max_length {summary['max_length']:,}",
        f"Cut: {summary['cut_after_an_answer']:,} examples after a whole answer, {summary['truncated']:,} truncated, "
        f"{summary['split']:,} split; "
        f"{summary['cut_supervised_tokens']:,} supervised tokens lost",
        f"Dropped: {', '.join(f'{count:,} {why}' for why, count in dropped.items() if count) or 'nothing'}",
    ]
    return [printable(line) for line in lines]


def histogram_lines(histogram: list[dict[str, int]]) -> list[str]:
    """Draws a bar for each range of lengths."""
    tallest = max(it["examples"] for it in histogram)
    digits = len(str(histogram[-1]["to"]))
    return [
        f"{it['from']:>{digits}} - {it['to']:>{digits}} | "
        f"{'#' * -(-it['examples'] * _BAR_WIDTH // tallest):<{_BAR_WIDTH}} {it['examples']:,}"
        for it in histogram
    ]


def _size(counts: dict[str, float]) -> str:
    return (
        f"{counts['examples']:,} examples, {counts['tokens']:,} tokens, "
        f"{counts['supervised_tokens']:,} supervised ({counts['supervised_share']:.0%})"
    )


def _shortened(text: str) -> str:
    half = _LOGGED_SPAN_CHARACTERS // 2
    return text if len(text) <= _LOGGED_SPAN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
