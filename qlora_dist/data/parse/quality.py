"""Reads what keeps a row or a message from being learned: loss masks, quality labels and finish reasons."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from qlora_dist.data.parse.columns import ColumnUsage, Fields, is_truncated_finish_reason
from qlora_dist.data.parse.shapes import RowSchema
from qlora_dist.data.parse.values import BadRow, column_key

CHOSEN_COLUMNS = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED_COLUMNS = (
    "rejected",
    "rejected_response",
    "response_rejected",
    "rejected_messages",
    "non_preferred_output",
)
_LOSS_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "sample_weight")
# Each mark, with the value that asks for learning.
_LOSS_MASK_KEYS = {
    **dict.fromkeys(_LOSS_WEIGHT_KEYS, True),
    **dict.fromkeys(("train", "training", "trainable", "learn", "loss", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("compute_loss", "calculate_loss"), True),
    **dict.fromkeys(("masked", "no_loss"), False),
}
# These are marks only as true or false: as numbers they mean different things in different data sets.
_BOOLEAN_LOSS_MASK_KEYS = {"label": True, "mask": False, "rejected": False}
# Columns that judge a row's answer, with the value that says it is good.
_DESIRABLE_LABELS = {
    **dict.fromkeys(("label", "kto_tag", "desirable", "is_good", "thumbs_up", "is_correct"), True),
    **dict.fromkeys(("undesirable", "thumbs_down"), False),
}
KTO_LABEL_COLUMNS = tuple(_DESIRABLE_LABELS)
# As anything but true or false, these hold an answer.
_BOOLEAN_LABELS = {"chosen": True, "accepted": True, "preferred": True, "correct": True, "rejected": False}
_BOOLEANS = {"true": True, "false": False}
_NUMERIC_TRUTHS = {"1": True, "1.0": True, "0": False, "0.0": False}
_GOOD_BAD_WORDS = {
    **dict.fromkeys(("good", "desirable", "chosen", "accepted", "thumbs_up"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "thumbs_down"), False),
}
_TRUTHS = _BOOLEANS | _NUMERIC_TRUTHS | {"yes": True, "no": False}
_GRADES = _BOOLEANS | _NUMERIC_TRUTHS | _GOOD_BAD_WORDS  # a label of yes or no is as often the answer
# On a whole row, `masked` may as well mean that names were masked in its text.
QUALITY_COLUMNS = {
    name: good
    for name, good in (_LOSS_MASK_KEYS | _DESIRABLE_LABELS | _BOOLEAN_LABELS).items()
    if name != "masked"
}


def pop_loss_mask_flags(fields: Fields, what: str, usage: ColumnUsage, *, is_answer: bool = True) -> bool:
    """Removes flags such as `weight` from a message's keys. Returns whether they allow it to be learned."""
    allowed = True
    for name in [name for name in fields if name in _LOSS_MASK_KEYS or name in _BOOLEAN_LOSS_MASK_KEYS]:
        # OpenAI's own mark stays, even if a column of that name is ignored.
        if name != "weight" and usage.ignores(name):
            continue
        truth = _parse_truth_value(fields[name], _TRUTHS if name in _LOSS_MASK_KEYS else _BOOLEANS)
        if truth is None and name in _LOSS_WEIGHT_KEYS:
            raise BadRow(
                f"{what} has the {name} {fields[name]!r}.", "Use the number 0 for context only, or 1."
            )
        learn = truth == (_LOSS_MASK_KEYS[name] if name in _LOSS_MASK_KEYS else _BOOLEAN_LOSS_MASK_KEYS[name])
        # A wish to learn a prompt is not obeyed, so it is left to be reported.
        if truth is not None and (is_answer or not learn or name in _LOSS_WEIGHT_KEYS):
            del fields[name]
            allowed &= learn
    if fields.get("train_detail") and not usage.ignores("train_detail"):
        raise BadRow(
            f"{what} has a 'train_detail', and only whole messages can be marked as not to be learned.",
            "Mark it with 'weight' instead. To learn all of it, give --ignore_columns train_detail.",
        )
    return allowed


def find_do_not_train_column(
    usage: ColumnUsage, shape: RowSchema, *, label_is_class: bool, has_legacy_rules: bool
) -> str | None:
    """Reads a row's quality columns. Returns one that says it is not to be learned, if any does."""
    against = None
    for column in [name for name in usage if name in QUALITY_COLUMNS and name not in usage.columns_read]:
        if column not in _LOSS_MASK_KEYS and not shape.has_prompt:
            continue  # there is no answer to judge
        if column == "loss" or column in _BOOLEAN_LABELS or (column == "label" and label_is_class):
            truth = _parse_truth_value(usage[column], _BOOLEANS)
        elif column in _LOSS_MASK_KEYS:
            truth = _parse_truth_value(usage[column], _TRUTHS)
        else:
            truth = _parse_truth_value(
                usage[column], _GRADES if column == "label" or has_legacy_rules else _GRADES | _TRUTHS
            )
        if truth is None:
            continue
        value = str(usage[column]).strip().lower()
        is_the_answer = (
            column in _DESIRABLE_LABELS and value == str(usage.get(shape.answer or "")).strip(" .").lower()
        )
        if column == "label" and value in _NUMERIC_TRUTHS and not is_the_answer and not has_legacy_rules:
            continue  # 1 may mean "good" or "toxic", so it is left unread, and refused.
        usage.read(column)
        if truth != QUALITY_COLUMNS[column] and not is_the_answer:
            against = column
    return against


def find_truncation_column(usage: ColumnUsage, shape: RowSchema) -> str | None:
    """Reads the columns that say how a generated answer ended. Returns one that says it was cut off, if any."""
    # `generate` writes `stopped` of its `answer`, which may since have been renamed.
    is_of_answer = shape.answer == "answer" or (shape.kind != "plain text" and "answer" not in usage)
    if is_of_answer and (stopped := _parse_truth_value(usage.get("stopped"), _TRUTHS)) is not None:
        usage.read("stopped")
        return None if stopped else "stopped"
    reasons = (
        column_key(name) for name, value in usage.row.items() if is_truncated_finish_reason(name, value)
    )
    return next((column for column in reasons if column in usage), None)


def label_determines_answer(sample: Sequence[Mapping[str, object]], answer: str | None) -> bool:
    """Tells whether `label` only says the answer once more, as a class's number does beside its name."""
    pairs = {(repr(row["label"]), repr(row.get(answer))) for row in sample if answer and "label" in row}
    return 0 < len(pairs) == len(dict(pairs))


def is_class_label(sample: Sequence[Mapping[str, object]], answer: str | None) -> bool:
    """Tells whether `label` numbers classes: it has more values than good and bad, or it fixes the answer."""
    answers = defaultdict(list)
    for row in sample:
        if row.get("label") not in (None, ""):
            answers[_parse_truth_value(row["label"], _GRADES)].append(repr(row.get(answer or "", id(row))))
    groups = answers.values()
    return None in answers or (
        all(len(set(group)) == 1 for group in groups) and any(len(group) > 1 for group in groups)
    )


def preference_data_error(columns: Collection[str], cause: str, prompt: str | None) -> BadRow:
    """Builds the error for preference pairs given to sft, with the flags that learn their chosen answers."""
    chosen = next((name for name in CHOSEN_COLUMNS if name in columns), None)
    if chosen is None:
        fix = "Make the chosen answer the row's answer."
    elif prompt:
        fix = (
            f"To learn the chosen answers alone, give --prompt_column {prompt} --completion_column {chosen}."
        )
    else:
        fix = (
            f"To learn the chosen side alone, rename {chosen!r} to 'messages' if it holds messages, "
            f"or give --dataset_text_field {chosen} if it holds text."
        )
    return BadRow(
        f"The data is preference pairs, a chosen and a rejected answer to one prompt: {cause}.",
        f"To learn from both, run dpo or kto. {fix}",
    )


def parse_desirable_label(column: str, value: object) -> bool | None:
    """Returns whether a KTO label calls its answer good. None if it is no known spelling of good or bad."""
    truth = _parse_truth_value(value, _TRUTHS | _GOOD_BAD_WORDS | {"-1": False})
    return None if truth is None else truth == QUALITY_COLUMNS.get(column, True)


def _parse_truth_value(value: object, spellings: Mapping[str, bool]) -> bool | None:
    """Looks a value up among `spellings`, as text, which is how a table holds every value."""
    return spellings.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
