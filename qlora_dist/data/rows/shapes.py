"""Which columns of a row hold what."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from qlora_dist.data.rows.values import column_key

Kind = Literal["token ids", "conversation", "prompt and answer", "Alpaca", "plain text"]


@dataclass(frozen=True)
class Shape:
    kind: Kind
    main: str  # the column of the ids, the messages, the prompt or the text
    answer: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """All that is read, optional columns included."""
        return (self.main, *([self.answer] if self.answer else []), *_OPTIONAL[self.kind])


MASK_COLUMNS = ("completion_mask", "assistant_masks")
_OPTIONAL: dict[Kind, tuple[str, ...]] = {
    "token ids": ("labels", "attention_mask", *MASK_COLUMNS),
    "conversation": ("system", "tools", "functions"),
    "prompt and answer": ("system", "tools", "functions"),
    "Alpaca": ("input", "system"),
    "plain text": (),
}
# Plain text comes last: many data sets carry a `text` column beside the columns it was made from.
_KNOWN = (
    Shape("token ids", "input_ids"),
    Shape("conversation", "messages"),
    Shape("conversation", "conversations"),
    Shape("conversation", "conversation"),
    Shape("prompt and answer", "prompt", "completion"),
    Shape("Alpaca", "instruction", "output"),
    Shape("prompt and answer", "question", "answer"),
    Shape("plain text", "text"),
)

SHAPE_FIX = (
    "Name the columns with --prompt_column and --completion_column, or plain text with --dataset_text_field. "
    "Known without flags: text; prompt and completion; question and answer; instruction, input and output; "
    "messages; conversations; input_ids."
)


@dataclass(frozen=True, kw_only=True)
class ColumnHints:
    """What the flags say about the columns."""

    prompt: str | None = None
    answer: str | None = None
    text: str | None = None
    format_fields: tuple[str, ...] = ()
    format_ends_in_field: bool = False
    has_marker: bool = False


def detect_shape(columns: Iterable[str], hints: ColumnHints, *, needs_answer: bool = True) -> Shape | None:
    present = {column_key(column) for column in columns}
    known = [shape for shape in _KNOWN if shape.main in present]
    whole = [shape for shape in known if shape.answer is None or shape.answer in present or not needs_answer]
    prompt, answer, text = (name and column_key(name) for name in (hints.prompt, hints.answer, hints.text))
    text = text or ("text" if hints.has_marker else None)
    if text in present:
        return Shape("plain text", text)

    if fields := hints.format_fields:
        if (
            not answer
            and hints.format_ends_in_field
            and len(fields) > 1
            and not any(shape.answer for shape in whole)
        ):
            answer = fields[-1]
        if answer and not prompt and not any(shape.answer for shape in known):
            prompt = next((field for field in fields if field in present and field != answer), None)
    if prompt or answer:
        prompt = prompt or next((shape.main for shape in known if shape.answer), None)
        answer = answer or next((shape.answer for shape in _KNOWN if shape.answer in present), None)
        if prompt in present and prompt != answer and (answer in present or not needs_answer):
            is_alpaca = (prompt, answer) == ("instruction", "output")
            return Shape("Alpaca" if is_alpaca else "prompt and answer", prompt, answer)
    return next(iter(whole), None)
