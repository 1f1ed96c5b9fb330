"""What the log, `inspect` and the report say of a tokenised data set: statistics, warnings and examples."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qlora_dist.data.cache import IDS_FILE, IGNORE_LABEL, Example, ImageStore, TokenizedDataset
from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.images import decode_with_images
from qlora_dist.data.parse.unread import column_counts, dropped_row_warnings
from qlora_dist.data.parse.values import column_key
from qlora_dist.data.read.files import row_location
from qlora_dist.data.render.choices import label_key
from qlora_dist.data.render.masks import template_notes, template_warnings
from qlora_dist.data.render.prompts import REWARD_COLUMNS_KEY
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.runtime.logs import escape_control_chars

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# With fewer answers, a difference in length may well be chance.
_MIN_ANSWERS_FOR_BIAS = 8

_HISTOGRAM_BINS = 10
_BAD_ROWS_LOGGED = 20
_SUMMARY_COUNT_NAMES = {
    "rows": "rows",
    "bad_rows": "bad_rows",
    "nothing_to_learn": "dropped_nothing_to_learn",
    "marked_bad": "dropped_marked_bad",
    "tied": "dropped_tied",
    "duplicate": "dropped_duplicates",
    "no_marker": "rows_without_marker",
    "overlong": "overlong",
    "lost_answers": "rows_losing_an_answer",
    "whole_answers": "cut_after_an_answer",
    "truncate": "truncated",
    "split": "split",
    "drop": "dropped_overlong",
    "answer_cut_away": "dropped_answer_cut_away",
    "difference_cut_away": "dropped_difference_cut_away",
    "cut_tokens": "cut_tokens",
    "cut_supervised_tokens": "cut_supervised_tokens",
    "repeats_prompt": "pairs_repeating_their_prompt",
    "empty_prompt": "empty_prompts",
    "lost_characters": "rows_with_unknown_characters",
    "reasoning_dropped": "turns_without_their_reasoning",
    "control_tokens_as_text": "rows_spelling_special_tokens",
}

_BAR_WIDTH = 40
_LISTED_COLUMNS = 40
_LABELS_LISTED, _LONGEST_LISTED, _LABELS_IN_TABLE = 8, 60, 200
OPEN_MARK, CLOSE_MARK = "⟦", "⟧"
_LOGGED_SPANS = 12
_LOGGED_SPAN_CHARACTERS = 600


def summarise_preferences(index: np.ndarray, folder: Path, *, are_pairs: bool) -> dict[str, float]:
    """Counts the good and the bad answers of preference data, and compares their lengths."""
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


def format_preference_stats(counts: Mapping[str, float]) -> str:
    lengths = f"{counts['good_tokens']:,.0f} and {counts['bad_tokens']:,.0f} tokens on average"
    if "chosen_longer" in counts:
        return f"Pairs: {counts['good']:,}; the chosen and the rejected answers have {lengths}"
    return f"Answers: {counts['good']:,} good and {counts['bad']:,} bad, of {lengths}"


def preference_warnings(counts: Mapping[str, float]) -> Iterator[str]:
    """Yields warnings about identical pairs, a missing class and a bias in length."""
    if counts["identical"]:
        yield f"In {counts['identical']:,} pairs the two answers are identical, so they teach no preference."
    if not (counts["good"] and counts["bad"]):
        kind = "good" if counts["good"] else "bad"
        yield f"There is only one class: every answer is labelled {kind}. Check the labels; kto needs both."
        return
    ratio = counts["good_tokens"] / counts["bad_tokens"]
    direction = "longer" if ratio > 1 else "shorter"
    share = counts.get(f"chosen_{direction}", 0) / counts["good"]
    if min(counts["good"], counts["bad"]) >= _MIN_ANSWERS_FOR_BIAS and max(ratio, 1 / ratio) >= (
        1.2 if share >= 0.8 else 1.5
    ):
        often = f", and the {direction} one in {share:.0%} of the pairs" if share else ""
        yield (
            f"There is a strong bias in length: the better answers are {ratio:.2f} times as long as the worse{often}."
            f" The model may learn only to write {direction} answers."
        )


def summarise_split(index: np.ndarray) -> dict[str, Any]:
    """Counts the tokens of the training or the held-out examples, and bins their lengths."""
    lengths = index["length"]
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _HISTOGRAM_BINS + 1
    bins = np.bincount((lengths - shortest) // width).tolist()
    return {
        "examples": len(index),
        "tokens": int(lengths.sum()),
        "supervised_tokens": int(index["supervised"].sum()),
        "supervised_share": float(index["supervised"].sum() / lengths.sum()),
        "shortest": shortest,
        "median": int(np.median(lengths)),
        "longest": longest,
        "histogram": [
            {"from": low, "to": min(low + width - 1, longest), "examples": count}
            for low, count in zip(range(shortest, longest + 1, width), bins, strict=True)
        ],
    }


def summarise_images(image_store: ImageStore) -> dict[str, int]:
    tokens = image_store.table["tokens"]
    return {
        "distinct": len(image_store),
        "fewest_tokens": int(tokens.min()),
        "most_tokens": int(tokens.max()),
    }


def summarise_dataset(
    record: dict[str, Any], plans: list[SourcePlan], training_count: int, max_length: int
) -> dict[str, Any]:
    """Builds a data set's summary from a cache entry's counts and the sources' present names."""
    sources = []
    for number, (plan, stored) in enumerate(zip(plans, record["sources"], strict=True)):
        source, own_plans = plan.source, list(plan.files.values())
        unused = [name for _, name, _ in column_counts(stored["counts"], "unused")]
        sources.append(
            {
                "name": source.name,
                "use": "train" if number < training_count else "eval",
                "weight": source.spec.weight,
                "read_as": list(dict.fromkeys(_describe_row_format(it, unused) for it in own_plans)),
                "unused_columns": unused,
                "unread": [
                    {"place": where, "name": name, "rows": rows}
                    for where, name, rows in column_counts(stored["counts"], "unread")
                ],
                "unread_warnings": list(
                    dropped_row_warnings(
                        stored["counts"],
                        plan.formatter.format.ignore_columns,
                        is_sft=not own_plans[0].preferences,
                    )
                ),
                "examples": stored["examples"],
                **{name: stored["counts"].get(key, 0) for key, name in _SUMMARY_COUNT_NAMES.items()},
                "template_notes": template_notes(stored["counts"]),
                "bad_row_list": [
                    f"{row_location(source.files[bad['file']], bad['number'])}: {bad['cause']}"
                    for bad in stored["bad_rows"]
                ],
            }
        )
    totals: dict[str, object] = {
        name: sum(it[name] for it in sources if it["use"] == "train")
        for name in _SUMMARY_COUNT_NAMES.values()
    }
    if not plans[0].converter.needs_answer:
        counted = (column_counts(it["counts"], REWARD_COLUMNS_KEY) for it in record["sources"])
        columns = dict.fromkeys(name for own in counted for _, name, _ in own)
        totals["reward_columns"] = list(columns) if plans[0].converter.kind.has_rewards else []
    if record["labels"]:
        totals["labels"] = record["labels"]
    return {**record["train"], **totals, "max_length": max_length, "eval": record["eval"], "sources": sources}


def dataset_warnings(summary: dict[str, Any], for_training: bool = True) -> Iterator[str]:
    """Yields all that a user should know about the data before trusting a run on it."""
    for source in summary["sources"]:
        counted = _source_warnings(source, source["bad_row_list"], summary["max_length"])
        texts = (*source["unread_warnings"], *counted, *template_warnings(source["template_notes"]))
        yield from (f"{source['name']}: {text}" for text in texts)
    if "preferences" in summary:
        yield from preference_warnings(summary["preferences"])
    yield from label_warnings(summary, for_training)
    if summary["eval"] is None:
        if for_training:
            yield "Nothing is held out, so overfitting will not show. Give --eval_fraction or --eval_dataset."
    elif overlap := summary["eval"]["in_train"]:
        yield (
            f"{overlap:,} of {summary['eval']['examples']:,} held-out examples have a prompt that is also in the "
            "training data, so the eval loss will look better than it is."
        )


def _describe_row_format(plan: FilePlan, unused: list[str]) -> str:
    shape = plan.shape
    present = set(map(column_key, plan.columns))
    own = (
        [*plan.preferences.columns, *filter(None, [plan.preferences.margin])]
        if plan.preferences
        else [it for it in (shape.main, shape.answer) if it in present]
    )
    reads_input = shape.kind == "Alpaca" and "input" in present - set(map(column_key, unused))
    in_prompt = [*plan.prompt_columns, *["input"] * reads_input]
    columns = ", ".join(" + ".join(in_prompt) if name == shape.main else name for name in own)
    if not shape.has_prompt:
        return f"{shape.kind} ({columns})"
    styles = {"chat": "in the chat template", "raw": "joined as they are", "alpaca": "in Alpaca's form"}
    styles["alpaca_no_preamble"] = "in Alpaca's form with no preamble"
    kind = shape.kind if not plan.preferences else "labelled answers" if plan.preferences.label else "pairs"
    has_no_answer = shape.answer and len(own) == 1 and not plan.preferences
    return f"{'prompts' if has_no_answer else kind} ({columns}), {styles.get(plan.style, 'in the format string')}"


def _source_warnings(source: dict[str, int], bad_rows: list[str], max_length: int) -> Iterator[str]:
    if source["overlong"]:
        outcomes = {
            "cut_after_an_answer": "cut after a whole answer",
            "truncated": "truncated",
            "split": "split",
            "dropped_overlong": "dropped",
            "dropped_answer_cut_away": "dropped with no answer left",
            "dropped_difference_cut_away": "dropped since their answers differ only beyond it",
        }
        fates = ", ".join(f"{source[key]:,} {words}" for key, words in outcomes.items() if source[key])
        lost = source["cut_supervised_tokens"]
        cut = f"That cuts {lost:,} supervised tokens. " if lost else ""
        yield (
            f"{source['overlong']:,} of {source['rows']:,} rows are longer than {max_length:,} tokens "
            f"({fates}). {cut}"
            "See --max_length and --overlong."
        )
    if source["bad_rows"]:
        listed = bad_rows[:_BAD_ROWS_LOGGED]
        more = ["`qlora-dist inspect --json` lists more."] if source["bad_rows"] > len(listed) else []
        yield "\n  ".join([f"Bad rows dropped: {source['bad_rows']:,}.", *listed, *more])
    for key, text in (
        ("dropped_nothing_to_learn", "Rows dropped because they have nothing to learn"),
        ("rows_without_marker", "Of those, rows in which --response_template does not occur"),
        ("dropped_tied", "Rows dropped because no completion is rated above another"),
        (
            "pairs_repeating_their_prompt",
            "Pairs whose answers both repeat the prompt (see --ignore_columns prompt)",
        ),
        ("empty_prompts", "Rows whose prompt is empty"),
        ("rows_with_unknown_characters", "Rows with characters that the tokenizer drops or does not know"),
        (
            "rows_spelling_special_tokens",
            "Rows that spell out a special token, which is taken as ordinary text",
        ),
    ):
        if source[key]:
            yield f"{text}: {source[key]:,}."


def format_data_summary(summary: dict[str, Any]) -> list[str]:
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
        "with tied ratings": summary["dropped_tied"],
        "duplicates": summary["dropped_duplicates"],
        "bad": summary["bad_rows"],
    }
    lines += [format_preference_stats(summary["preferences"])] if "preferences" in summary else []
    lines += format_label_summary(summary.get("labels"))
    if images := summary.get("pictures"):
        span = " to ".join(f"{it:,}" for it in sorted({images["fewest_tokens"], images["most_tokens"]}))
        lines.append(f"Images: {images['distinct']:,} distinct, of {span} tokens each")
    if summary.get("reward_columns"):
        lines.append(f"The rewards get the columns {', '.join(summary['reward_columns'][:_LISTED_COLUMNS])}")
    lines += [
        f"Training: {_format_split_size(summary)}; {summary['duplicates']:,} duplicates",
        f"Held out: {_format_split_size(held_out)}; {held_out['in_train']:,} also in training"
        if held_out
        else "Held out: nothing",
        f"Length: {summary['shortest']:,} to {summary['longest']:,} tokens, median {summary['median']:,}, "
        f"max_length {summary['max_length']:,}",
        f"Cut: {summary['cut_after_an_answer']:,} examples after a whole answer, {summary['truncated']:,} truncated, "
        f"{summary['split']:,} split; "
        f"{summary['cut_supervised_tokens']:,} supervised tokens lost",
        f"Dropped: {', '.join(f'{count:,} {why}' for why, count in dropped.items() if count) or 'nothing'}",
    ]
    return [escape_control_chars(line) for line in lines]


def histogram_lines(histogram: list[dict[str, int]]) -> list[str]:
    """Draws a bar for each range of lengths."""
    tallest = max(it["examples"] for it in histogram)
    digits = len(str(histogram[-1]["to"]))
    return [
        f"{it['from']:>{digits}} - {it['to']:>{digits}} | "
        f"{'#' * -(-it['examples'] * _BAR_WIDTH // tallest):<{_BAR_WIDTH}} {it['examples']:,}"
        for it in histogram
    ]


def _format_split_size(counts: dict[str, float]) -> str:
    if not counts["supervised_tokens"]:
        return f"{counts['examples']:,} prompts, {counts['tokens']:,} tokens"
    return (
        f"{counts['examples']:,} examples, {counts['tokens']:,} tokens, "
        f"{counts['supervised_tokens']:,} supervised ({counts['supervised_share']:.0%})"
    )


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


def describe_dataset(
    summary: dict[str, Any], train: TokenizedDataset, tokenizer: "PreTrainedTokenizerBase"
) -> str:
    """Returns the summary and the first example, shortened for the log."""
    lines = format_data_summary(summary)
    if "reward_columns" in summary:
        [(text, _)] = decode_supervised_spans(train[0], tokenizer)
        answer = next(train.prompt_records([0])).expected
        lines += ["The first prompt:", elide_middle(text).rstrip("\n")]
        return "\n".join([*lines, f"Its answer: {elide_middle(answer)}"] if answer else lines)
    for index in range(1 + train.has_pairs):
        spans = decode_supervised_spans(train[index], tokenizer)
        shown = "".join(
            f"{OPEN_MARK}{elide_middle(text)}{CLOSE_MARK}" if supervised else elide_middle(text)
            for text, supervised in spans[:_LOGGED_SPANS]
        )
        name = example_title(summary, train, index) if "preferences" in summary else "The first example"
        lines.append(f"{name}, with what is supervised between {OPEN_MARK} and {CLOSE_MARK}:")
        lines.append(shown.rstrip("\n") + (" [...]" if len(spans) > _LOGGED_SPANS else ""))
    return "\n".join(lines)


def example_title(summary: dict[str, Any], train: TokenizedDataset, index: int) -> str:
    """Names a training example for the log, with its pair or its label."""
    is_bad = train.is_bad[index]
    if train.has_pairs:
        return f"Pair {index // 2 + 1}, {'rejected' if is_bad else 'chosen'}"
    label = f", labelled {'bad' if is_bad else 'good'}" if "preferences" in summary else ""
    return f"Example {index + 1}{label}"


def decode_supervised_spans(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[tuple[str, bool]]:
    """Decodes an example into spans of text, each with whether it is supervised."""
    ids = example.input_ids.tolist()
    spans, end = [], 0
    for supervised, group in groupby((example.labels != IGNORE_LABEL).tolist()):
        start, end = end, end + len(list(group))
        # Decoded alone, a span would lose its leading space with SentencePiece.
        context, text = (
            decode_with_images(tokenizer, ids[max(start - 1, 0) : stop], clean_up_tokenization_spaces=False)
            for stop in (start, end)
        )
        spans.append((escape_control_chars(text[len(context) :]), supervised))
    return spans


def elide_middle(text: str) -> str:
    half = _LOGGED_SPAN_CHARACTERS // 2
    return text if len(text) <= _LOGGED_SPAN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
