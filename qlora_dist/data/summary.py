"""Statistics of a tokenised data set, their text for the log, and the warnings that they call for."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qlora_dist.data.cache import IDS_FILE, ImageStore
from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.label_summary import format_label_summary, label_warnings
from qlora_dist.data.parse.unread import column_counts, dropped_row_warnings
from qlora_dist.data.parse.values import column_key
from qlora_dist.data.read.files import row_location
from qlora_dist.data.render.masks import template_notes, template_warnings
from qlora_dist.data.render.prompts import REWARD_COLUMNS_KEY
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.errors import InputError
from qlora_dist.runtime.logs import escape_control_chars

# With fewer answers, a difference in length may well be chance.
_MIN_ANSWERS_FOR_BIAS = 8

_HISTOGRAM_BINS = 10
_BAD_ROWS_LOGGED = 20
_MOST_ROWS_LOSING_AN_ANSWER = 0.2
# What is an accident in a few rows, and in most of them shows that the data is misread: the cause, and the fix.
_SIGNS_OF_MISREADING = {
    "no_marker": (
        "lack --response_template",
        "Copy the marker from the text exactly. To leave those rows out, use --bad_rows drop.",
    ),
    "nothing_to_learn": (
        "have no answer to learn",
        "Check that the right columns are read. To leave those rows out, use --bad_rows drop.",
    ),
    "repeats_prompt": (
        "have answers that both start with the prompt, which would stand twice",
        "Give --ignore_columns prompt, or take the prompt out of the answers.",
    ),
    "lost_characters": (
        "have characters that the tokenizer drops or does not know",
        "Choose a model for that script, or add the characters with --train_tokens.",
    ),
}
_FEWEST_ROWS_FOR_A_SIGN = 8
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
        sources.append(
            {
                "name": source.name,
                "use": "train" if number < training_count else "eval",
                "weight": source.spec.weight,
                "read_as": list(dict.fromkeys(map(_describe_row_format, own_plans))),
                "unused_columns": [name for _, name, _ in column_counts(stored["counts"], "unused")],
                "unread": [
                    {"place": where, "name": name, "rows": rows}
                    for where, name, rows in column_counts(stored["counts"], "unread")
                ],
                "unread_warnings": list(
                    dropped_row_warnings(
                        stored["counts"], own_plans[0].ignore_columns, is_sft=not own_plans[0].preferences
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


def check_dropped_rows(plan: SourcePlan, counts: Counter[str]) -> None:
    """Refuses a source of which the defaults would lose so much that the rest is other data."""
    settings, rows = plan.settings, counts["rows"]
    if settings.has_legacy_rules:
        return
    if settings.overlong is None and counts["lost_answers"] > _MOST_ROWS_LOSING_AN_ANSWER * rows:
        limit = "--max_length" if settings.max_length else "the model's context"
        if not plan.converter.needs_answer:
            raise InputError(
                f"{plan.source.name}: {counts['lost_answers']:,} of {rows:,} prompts fill {limit}, which is"
                f" {plan.converter.length_limit:,} tokens, and leave no room for a completion.",
                "Raise --max_length, as far as the model's context allows; or give --overlong drop.",
            )
        raise InputError(
            f"{plan.source.name}: in {counts['lost_answers']:,} of {rows:,} rows an answer ends beyond {limit},"
            f" which is {plan.converter.length_limit:,} tokens.",
            f"{'Raise --max_length' if settings.max_length else 'Choose a model with a longer context'}."
            " Or give --overlong whole_answers to leave those answers out, or --overlong truncate to learn"
            " their beginnings, with no end.",
        )
    for key, (cause, fix) in _SIGNS_OF_MISREADING.items():
        is_allowed = settings.bad_rows == "drop" and key in ("no_marker", "nothing_to_learn")
        if counts[key] >= max(rows // 2 + 1, _FEWEST_ROWS_FOR_A_SIGN) and not is_allowed:
            raise InputError(f"{plan.source.name}: {counts[key]:,} of {rows:,} rows {cause}.", fix)


def empty_dataset_error(name: str, counts: Counter[str], bad_rows: list[dict[str, str]]) -> InputError:
    """Builds the refusal of a source that gave no example, by the likeliest cause."""
    start = f"No example of {name} is left to learn from"
    if not counts["rows"]:
        return InputError(f"{start}: its slice holds no rows.", "Widen the slice.")
    if counts["overlong"] and any(column_counts(counts, REWARD_COLUMNS_KEY)):
        return InputError(
            f"{start}: {counts['overlong']:,} prompts fill the length limit, and leave no room for a completion.",
            "Raise --max_length, which counts a prompt and its completion together, or leave it out.",
        )
    if counts["overlong"]:
        lost = (
            "are longer than"
            if counts["drop"]
            else "have their answers, or where those differ, beyond"
            if counts["difference_cut_away"]
            else "have their answers beyond"
        )
        return InputError(
            f"{start}: {counts['overlong']:,} rows {lost} the length limit.",
            "Raise --max_length, as far as the model's context allows. With --overlong truncate, an answer's"
            " beginning is learned with no end.",
        )
    if counts["tied"] == counts["rows"]:
        return InputError(f"{start}: no row rates one completion above another.", "Check the ratings.")
    if counts["no_marker"]:
        return InputError(
            f"{start}: --response_template occurs in none of its rows.",
            "Copy the marker from the text exactly, with its spaces and line breaks.",
        )
    if bad_rows:
        return InputError(
            f"{start}: {counts['bad_rows']:,} rows are bad. {bad_rows[0]['cause']}", bad_rows[0]["fix"]
        )
    if against := [name for _, name, _ in column_counts(counts, "against")]:
        return InputError(
            f"{start}: the columns {against} mark {counts['marked_bad']:,} rows as bad, or as not to be learned.",
            "Add good answers. If those columns mean something else, name them in --ignore_columns.",
        )
    cause = f"{start}: no row has an answer or text to supervise"
    if unread := [name for _, name, _ in column_counts(counts, "unread")][:30]:
        return InputError(
            f"{cause}, and {unread} are not read.",
            "Name an answer's column with --completion_column, and its prompt's or its messages' with "
            "--prompt_column. In a message, put the answer under 'content'.",
        )
    return InputError(f"{cause}.", "Check that the right columns are read.")


def _describe_row_format(plan: FilePlan) -> str:
    shape = plan.shape
    present = set(map(column_key, plan.columns))
    own = (
        [*plan.preferences.columns, *filter(None, [plan.preferences.margin])]
        if plan.preferences
        else [it for it in (shape.main, shape.answer) if it in present]
    )
    columns = ", ".join(" + ".join(plan.prompt_columns) if name == shape.main else name for name in own)
    if shape.kind in ("plain text", "token ids"):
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
