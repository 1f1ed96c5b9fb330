"""Which columns of a row hold what."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.data import DATA_RULES
from qlora_dist.data.rows.ledger import bare_name
from qlora_dist.data.rows.values import column_key

Kind = Literal["token ids", "conversation", "prompt and answer", "Alpaca", "plain text"]


@dataclass(frozen=True)
class Shape:
    kind: Kind
    main: str  # the column of the ids, the messages, the prompt or the text
    answer: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """Its columns under their usual names, optional ones included."""
        return (self.main, *([self.answer] if self.answer else []), *_OPTIONAL[self.kind])


MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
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
# Dolly's and Vertex's. A file is one of these only if neither the flags nor a shape above fit it.
_LAST_RESORTS = (Shape("Alpaca", "instruction", "response"), Shape("conversation", "contents"))
_ALL = (*_KNOWN, *_LAST_RESORTS)
SHAPE_COLUMNS = frozenset(column for shape in _ALL for column in shape.columns)
CONVERSATION_COLUMNS = tuple(shape.main for shape in _ALL if shape.kind == "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "input")

SHAPE_FIX = (
    "Name the columns with --prompt_column and --completion_column, or plain text with --dataset_text_field. "
    "Known without flags: text; prompt and completion; question and answer; instruction, input and output; "
    "instruction, context and response; messages; conversations; contents; input_ids."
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
    ignored: frozenset[str] = frozenset()  # as `bare_name`s
    rules: int = DATA_RULES


def detect_shape(columns: Iterable[str], hints: ColumnHints, *, needs_answer: bool = True) -> Shape | None:
    """Returns the shape that the flags name, or else the first known one that the columns fill."""
    present = {column_key(column) for column in columns if bare_name(column) not in hints.ignored}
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
    whole += [it for it in _LAST_RESORTS if present >= {it.main, it.answer or it.main}]
    return next(iter(whole), None)
