"""Which columns of a row hold what."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Literal

from qlora_dist.config.data import DATA_RULES
from qlora_dist.config.fields import as_names
from qlora_dist.data.rows.ledger import bare_name
from qlora_dist.data.rows.names import is_known_name, is_picture
from qlora_dist.data.rows.options import option_columns
from qlora_dist.data.rows.values import column_key

Kind = Literal["token ids", "conversation", "prompt and answer", "Alpaca", "plain text"]


@dataclass(frozen=True)
class Shape:
    kind: Kind
    main: str  # the column of the ids, the messages, the prompt or the text
    answer: str | None = None
    listed: tuple[str, ...] = ()  # the prompt's columns, `main` among them, as `--prompt_column` orders them
    joins: bool = False  # whether inputs and options go into the prompt, as they do from rules 3 on
    index_base: int | None = None  # the number of the first option, where answers are indices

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
# Dolly's and Vertex's.
_LAST_RESORTS = (Shape("Alpaca", "instruction", "response"), Shape("conversation", "contents"))
_ALL = (*_KNOWN, *_LAST_RESORTS)
SHAPE_COLUMNS = frozenset(column for shape in _ALL for column in shape.columns)
CONVERSATION_COLUMNS = tuple(shape.main for shape in _ALL if shape.kind == "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "input")

# A question with options may have these names for itself and for its answer.
_OPTION_QUESTIONS = (*PROMPT_COLUMNS, "question_stem", "stem", "problem", "goal", "ctx", "sentence", "text")
OPTION_ANSWERS = (
    *("answer", "answerkey", "answer_key", "correct_answer", "correct_option", "answer_idx", "answer_index"),
    *("correct", "label", "gold", "target", "cop"),
)
# Texts to classify, and their labels. A label's name comes before its number.
_LABELLED = (
    "hypothesis",
    "sentence2",
    "text",
    "sentence",
    "utterance",
    "review",
    "tweet",
    "message",
    "comment",
)
LABELS = (
    "label_text",
    "label_name",
    "gold_label",
    "label",
    "intent",
    "sentiment",
    "emotion",
    "class",
    "category",
)
_FURTHER = (
    *(
        (question, answer)
        for question in ("question", "prompt")
        for answer in ("answer", "answers", "answerkey")
    ),
    *((text, label) for text in _LABELLED for label in LABELS),
    # Beside a question, a `category` is more often its topic.
    *((question, label) for question in ("question", "query") for label in ("label", "intent")),
)

SHAPE_FIX = (
    "Name the columns with --prompt_column and --completion_column, or plain text with --dataset_text_field. "
    "docs/data.md lists the names that are known without flags."
)


@dataclass(frozen=True, kw_only=True)
class ColumnHints:
    """What the flags say about the columns."""

    prompt: tuple[str, ...] | str | None = None
    answer: str | None = None
    text: str | None = None
    index_base: int | None = None
    format_fields: tuple[str, ...] = ()
    format_ends_in_field: bool = False
    has_marker: bool = False
    ignored: frozenset[str] = frozenset()  # as `bare_name`s
    rules: int = DATA_RULES

    def listed(self, present: Collection[str] = ()) -> tuple[str, ...]:
        """The columns of `--prompt_column`. Commas part them, unless a column has just that name."""
        if isinstance(self.prompt, str) and column_key(self.prompt) not in present:
            return tuple(map(column_key, as_names(self.prompt)))
        return tuple(map(column_key, [self.prompt] if isinstance(self.prompt, str) else self.prompt or ()))

    def question(self, present: Collection[str]) -> str | None:
        """The one of them that every row must have, and that a bare prompt fills."""
        listed = self.listed(present)
        known = (name for name in (*CONVERSATION_COLUMNS, *_OPTION_QUESTIONS) if name in listed)
        texts = [name for name in listed if name not in option_columns(listed) and not is_picture(name, "")]
        return next(known, None) or next(reversed(texts or listed), None)

    def shape(self, kind: Kind, main: str, answer: str | None = None) -> Shape:
        """A shape whose prompt has the further columns that the flags and the rules give it."""
        if self.rules < 3 or kind in ("plain text", "token ids"):
            return Shape(kind, main, answer)
        listed = self.listed([main])
        return Shape(kind, main, answer, listed if main in listed else (), True, self.index_base)


def detect_shape(columns: Iterable[str], hints: ColumnHints, *, needs_answer: bool = True) -> Shape | None:
    """Returns the shape that the flags name, or else the first known one that the columns fill."""
    present = tuple(column_key(column) for column in columns if bare_name(column) not in hints.ignored)
    found = _detect(present, hints, needs_answer)
    return found and hints.shape(found.kind, found.main, found.answer)


@lru_cache(maxsize=256)
def _detect(present: tuple[str, ...], hints: ColumnHints, needs_answer: bool) -> Shape | None:
    text = (hints.text and column_key(hints.text)) or ("text" if hints.has_marker else None)
    if text in present:
        return Shape("plain text", text)
    known = [shape for shape in _KNOWN if shape.main in present]
    whole = [shape for shape in known if shape.answer is None or shape.answer in present or not needs_answer]
    if named := _named_shape(present, hints, known, whole, needs_answer):
        return named
    last_resorts = [it for it in _LAST_RESORTS if it.main in present and (it.answer or it.main) in present]
    if hints.rules < 3:
        return next(iter(whole + last_resorts), None)
    further = [Shape("prompt and answer", *pair) for pair in _further_pairs(present) if pair[0] in present]
    shapes = [
        *(shape for shape in whole if shape.kind != "plain text"),
        *last_resorts,
        *(shape for shape in further if shape.answer in present),
        *(further if option_columns(present) and not needs_answer else ()),
        *whole,
        *(() if needs_answer else further),
    ]
    return next(iter(shapes), None)


def _named_shape(
    present: tuple[str, ...], hints: ColumnHints, known: list[Shape], whole: list[Shape], needs_answer: bool
) -> Shape | None:
    """The shape that the flags give. Where they name only one side, the columns' names must tell the other."""
    prompt, answer = hints.question(present), hints.answer and column_key(hints.answer)
    if fields := hints.format_fields:
        ends_in_answer = hints.format_ends_in_field and len(fields) > 1
        if not answer and ends_in_answer and not any(shape.answer for shape in whole):
            answer = fields[-1]
        if answer and not prompt and not any(shape.answer for shape in known):
            prompt = next((field for field in fields if field in present and field != answer), None)
    if not (prompt or answer):
        return None
    if not answer and prompt in CONVERSATION_COLUMNS and prompt in present and len(hints.listed()) > 1:
        return Shape("conversation", prompt)
    prompt = prompt or next((shape.main for shape in known if shape.answer), None)
    answer = answer or next((shape.answer for shape in _KNOWN if shape.answer in present), None)
    if hints.rules >= 3:
        pairs = _further_pairs(present)
        unknown = [name for name in present if name != answer and not is_known_name(name)]
        prompts = [main for main, _ in pairs if main in present and main != answer]
        prompt = prompt or next(iter(prompts or (unknown if len(unknown) == 1 else ())), None)
        answers = ("response", *(its for _, its in pairs))
        answer = answer or next((it for it in answers if it in present and it not in hints.listed()), None)
    if prompt in present and prompt != answer and (answer in present or not needs_answer):
        alpaca_answers = ("output", "response") if hints.rules >= 3 else ("output",)
        is_alpaca = prompt == "instruction" and answer in alpaca_answers and len(hints.listed()) < 2
        return Shape("Alpaca" if is_alpaca else "prompt and answer", prompt, answer)
    return None


def _further_pairs(present: tuple[str, ...]) -> list[tuple[str, str]]:
    """Names of a prompt and its answer, the likeliest first."""
    questions = _OPTION_QUESTIONS if option_columns(present) else ()
    return [*product(questions, OPTION_ANSWERS), *_FURTHER]
