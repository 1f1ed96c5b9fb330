"""Parses a row into a conversation, from its messages or from its prompt and answer columns."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from qlora_dist.data.parse.columns import (
    ColumnUsage,
    Fields,
    is_copied_into,
    is_empty,
    pop_first_field,
    snake_case,
    snake_case_fields,
)
from qlora_dist.data.parse.messages import (
    REASONING_KEYS,
    Message,
    Turn,
    is_content_part,
    is_message,
    is_openai_response_item,
    read_content,
    read_messages,
    read_tools,
    text_turn,
)
from qlora_dist.data.parse.shapes import (
    CONVERSATION_COLUMNS,
    OPTION_ANSWERS,
    MultipleChoiceOptions,
    RowSchema,
    option_columns,
    read_choice_options,
)
from qlora_dist.data.parse.values import (
    BadRow,
    as_json_object,
    as_json_objects,
    as_text,
    json_text,
    parse_json,
)

_CONTEXT_COLUMN = re.compile(
    r"(?!answer|chosen|rejected|negative)(\w+_)?(context|passage|schema)s?|(context|passage|document|paragraph)(s|_text|_?\d)?"
    r"|input(_text)?|article|story|background|table|premises?|sentence1|create_(table_)?statements?"
)
_LABEL_LIST = re.compile(r"(\w+_)?(label|intent|tag|emotion|keyword|topic)s?|category|categories|class(es)?")
# What stands for the label where an inference data set's annotators did not agree.
_NO_LABEL = ("-", -1, "-1")

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
# Under one of its names, some data sets say only how much the model should reason.
_REASONING_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
_SERIALIZED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|from|content|value)["']""")
_SERIALIZED_ROLE = re.compile(r"""["'](?:role|from)["']: ?["'](\w+)""")


@dataclass
class Conversation:
    """A row's messages and tools, as a chat template takes them, with the answers to supervise."""

    messages: list[Message]
    learn: list[bool]  # for each message: is it an answer to supervise?
    context_only: list[int]  # the answers with weight 0, which stay unsupervised even when prompts are not
    tools: list[Fields] | None = None
    variables: Fields = field(default_factory=dict)  # the row's own, for the chat template

    def first_messages(self, count: int) -> "Conversation":
        """Returns the conversation as it stood after `count` messages."""
        context_only = [index for index in self.context_only if index < count]
        return Conversation(
            self.messages[:count], self.learn[:count], context_only, self.tools, self.variables
        )


def row_has_messages(values: Mapping[str, object], shape: RowSchema) -> bool:
    """Tells whether a row has messages, which only a chat template can join."""
    if shape.kind == "conversation":
        return True
    return shape.kind == "prompt and answer" and (
        _prompt_has_messages(values.get(shape.main), shape.main)
        or _cell_has_messages(values.get(column := shape.answer or ""), column)
    )


def read_conversation(
    values: Mapping[str, object],
    shape: RowSchema,
    system_prompt: str | None,
    input_separator: str,
    *,
    drops_system: bool,
) -> Conversation:
    """Reads a row of any shape with messages or a prompt. `system_prompt` replaces the row's own."""
    usage = ColumnUsage.from_row(values)
    if shape.kind == "conversation":
        turns = read_messages(as_json_objects(usage.read(shape.main), shape.main), usage)
        _add_context_columns(turns, usage, shape, input_separator)
    else:
        turns = _prompt_completion_turns(usage, shape, input_separator)

    has_system = bool(turns) and turns[0].message["role"] == "system"
    opening = turns[0].message["content"] if turns else ""
    if system_prompt is not None or drops_system:
        usage.columns_read.update(SYSTEM_COLUMNS)
    elif not has_system:
        system_prompt = read_system_prompt(usage, opening) or None
    elif (column := usage.find_unread(SYSTEM_COLUMNS)) and usage[column] == opening:
        usage.read(column)
    if system_prompt is not None:
        turns = [text_turn("system", system_prompt), *turns[has_system:]]
    elif drops_system:
        turns = turns[has_system:]
    if not turns:
        raise BadRow(f"The column {shape.main!r} holds no messages.", "Fill it or remove the row.")

    conversation = Conversation(
        messages=[turn.message for turn in turns],
        learn=[turn.learn for turn in turns],
        context_only=[index for index, turn in enumerate(turns) if turn.context_only],
    )
    if len(usage) > 1 + bool(shape.answer and shape.answer in usage):
        _add_reasoning(conversation.messages[-1], usage)
        conversation.tools = read_tools(usage)
        if column := usage.find_unread(("chat_template_kwargs",)):
            given = as_json_object(usage.read(column), repr(column)).items()
            conversation.variables = {
                name: it for name, it in given if it is not None and not usage.ignores(name)
            }
    return conversation


def read_system_prompt(usage: ColumnUsage, prompt: str) -> str:
    """Returns the system prompt in a row's columns, unless the prompt has been made from it."""
    column = usage.find_unread(SYSTEM_COLUMNS)
    if column is None:
        blank = usage.get("system")
        return blank if isinstance(blank, str) and blank.isspace() else ""
    value = usage.read(column)
    if column != "system" and isinstance(value, str) and is_copied_into(value, prompt):
        return ""
    what = f"The column {column!r}"
    fields = snake_case_fields(value, what) if isinstance(value, dict) else {}
    if isinstance(entry := value, dict) and ("parts" in fields or "content" in fields):
        value = pop_first_field(fields, "parts", "content")
        pop_first_field(fields, "role")
        usage.mark_unread("system message", fields, entry)
    return read_content(value, "system", what, usage).text


def read_alpaca_input(usage: ColumnUsage, shape: RowSchema) -> str:
    """Returns what an Alpaca row adds to its instruction: `input`, or Dolly's `context`."""
    if shape.kind != "Alpaca":
        return ""
    if "input" in usage:
        text = as_text(usage.read("input"), "The column 'input'")
    elif usage.find_unread(("context",)) and isinstance(usage["context"], str | int | float):
        text = as_text(usage.read("context"), "The column 'context'")
        if is_copied_into(text, str(usage.get(shape.main))):
            return ""
    else:
        return ""
    return text if text.strip() else ""


def completion_as_text(value: object, column: str | None) -> str:
    """Returns an answer's text. An object, or a list of objects, is learned as JSON."""
    if isinstance(value, list) and any(map(is_content_part, value)):
        raise BadRow(
            f"The column {column!r} holds a message's parts.", "Put them in a message, as its 'content'."
        )
    if isinstance(value, dict) or (isinstance(value, list) and all(isinstance(it, dict) for it in value)):
        return json_text(value)
    return as_text(value, f"The column {column!r}")


def _prompt_completion_turns(usage: ColumnUsage, shape: RowSchema, input_separator: str) -> list[Turn]:
    prompt = usage.read(shape.main)
    answer, column = read_completion(usage, shape), shape.answer or ""
    if has_messages := _prompt_has_messages(prompt, shape.main):
        if isinstance(request := prompt, dict) and "messages" in request:  # as in OpenAI's preference pairs
            fields = snake_case_fields(request, repr(shape.main))
            prompt = pop_first_field(fields, "messages")
            if "tools" in fields and "tools" not in usage and not usage.ignores("tools"):
                usage["tools"] = pop_first_field(fields, "tools")
            usage.mark_unread("request", fields, request)
        turns = [turn._replace(learn=False) for turn in _read_cell_turns(prompt, shape.main, usage)]
    else:
        text = prompt_column_text(usage, shape, shape.main)
        extra = read_alpaca_input(usage, shape)
        turns = [text_turn("user", text + input_separator + extra if extra else text)]
    _add_context_columns(turns, usage, shape, input_separator)
    # After messages, a list is more of them, however it is misspelled.
    if _cell_has_messages(answer, column) or (
        has_messages and (isinstance(answer, list) or _roles_in_serialized_messages(answer))
    ):
        turns = _join_prompt_and_completion(turns, _read_cell_turns(answer, column, usage))
    elif answer is not None:
        turns.append(text_turn("assistant", completion_as_text(answer, column)))
    # A history of any other form stays unread.
    if usage.find_unread(("history",)) and (history := history_messages(usage["history"])) is not None:
        usage.read("history")
        start = int(turns[0].message["role"] == "system")
        turns[start:start] = read_messages(history, usage)
    return turns


def _add_context_columns(turns: list[Turn], usage: ColumnUsage, shape: RowSchema, separator: str) -> None:
    """Puts the prompt's other columns in the user's turn that comes before the first answer to learn."""
    if len(usage) == 1 or not (asking := [it.message for it in turns if it.message["role"] == "user"]):
        return
    message = asking[0 if shape.kind == "conversation" else -1]
    text = "".join(it.message["content"] for it in turns)
    before, after = text_around_question(usage, shape, text, separator)
    message["content"] = before + message["content"] + after


def cell_messages(cell: object, column: str) -> list[dict[str, object]] | None:
    """Returns the messages of a cell that holds one or several, also as JSON text. None for anything else."""
    if not (_cell_has_messages(cell, column) or _roles_in_serialized_messages(cell)):
        return None
    return as_json_objects([cell] if isinstance(cell, dict) else cell, column)


def parse_lone_message(cell: object) -> object:
    """Returns the message that a table's cell holds as JSON text. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.endswith("}") and _SERIALIZED_MESSAGES.match(f"[{cell[:64]}"):
        with suppress(BadRow):
            return parsed if is_message(parsed := parse_json(cell, "The answer")) else cell
    return cell


def _prompt_has_messages(cell: object, column: str) -> bool:
    # A transcript that ends in an answer asks for none: it is the text to judge or to sum up.
    if _roles_in_serialized_messages(cell)[-1:] in (["user"], ["human"], ["tool"]):
        return True
    return _cell_has_messages(cell, column) or (isinstance(cell, dict) and "messages" in cell)


def _roles_in_serialized_messages(cell: object) -> list[str]:
    """Returns the roles of messages held as text. Python's spelling counts too, to be refused and not learned."""
    if isinstance(cell, str) and cell.endswith("]") and _SERIALIZED_MESSAGES.match(cell):
        return _SERIALIZED_ROLE.findall(cell)
    return []


def _cell_has_messages(cell: object, column: str) -> bool:
    if isinstance(cell, str):
        return column in CONVERSATION_COLUMNS and cell.startswith('[{"')
    if isinstance(cell, list):
        return any(is_message(it) or (is_openai_response_item(it) and "call_id" in it) for it in cell)
    return is_message(cell)


def _read_cell_turns(cell: object, column: str, usage: ColumnUsage) -> list[Turn]:
    return read_messages(as_json_objects([cell] if isinstance(cell, dict) else cell, column), usage)


def _join_prompt_and_completion(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Joins a prompt's turns and its answer's, once only where the answer repeats the prompt, as pairs often do."""
    asked = [turn.message for turn in prompt]
    given = [turn.message for turn in answer]
    for start in range(len(given) - len(asked)):
        if given[start : start + len(asked)] == asked and (start == 0 or given[0]["role"] != "assistant"):
            end = start + len(asked)
            return [*(turn._replace(learn=False) for turn in answer[:start]), *prompt, *answer[end:]]
    return prompt + answer


def history_messages(history: object) -> list[dict[str, object]] | None:
    """Returns the earlier turns in a cell that has messages, or pairs of a prompt and an answer."""
    if isinstance(history, str) and history.startswith(("[[", "[{")):
        history = parse_json(history, "The column 'history'")
    if not isinstance(history, list):
        return None
    if all(map(is_message, history)):
        return history
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        return None
    roles = ("user", "assistant")
    return [{"role": roles[n], "content": text} for pair in history for n, text in enumerate(pair)]


def _add_reasoning(answer: Message, usage: ColumnUsage) -> None:
    """Gives the last answer the row's column of reasoning, unless it has reasoning of its own."""
    column = usage.find_unread(REASONING_KEYS)
    if column is None or answer["role"] != "assistant" or not isinstance(text := usage[column], str):
        return
    own = [answer[key] for key in REASONING_KEYS if answer.get(key)]
    if text in own or is_copied_into(text, answer["content"]):
        usage.read(column)
    elif not own and "</think>" not in answer["content"] and text.strip().lower() not in _REASONING_MODES:
        answer["reasoning_content"] = usage.read(column)


def is_context_column(column: str) -> bool:
    """Tells whether a column's name says that the question is about what it holds."""
    return bool(_CONTEXT_COLUMN.fullmatch(snake_case(column)))


def is_label_list_name(column: str) -> bool:
    """Tells whether a list under this name is one answer of several labels, and no choice of answers."""
    return bool(_LABEL_LIST.fullmatch(snake_case(column)))


@lru_cache(maxsize=256)
def prompt_columns(columns: tuple[str, ...], shape: RowSchema) -> tuple[str, ...]:
    """Returns those of a row's `columns` that make up its prompt, in their order there."""
    named = [column for column in shape.listed if column in columns or column == shape.main] or [shape.main]
    if not shape.joins or shape.kind == "conversation":
        return tuple(named)
    others = [column for column in columns if column not in (*named, shape.answer)]
    if shape.kind == "Alpaca":  # It has a place of its own for one of these.
        others = [column for column in others if column != ("input" if "input" in columns else "context")]
    inputs = list(filter(is_context_column, others))
    after = [column for column in inputs if (shape.main, column) == ("instruction", "input")]
    options = [column for column in _schema_option_columns(columns, shape) if column in others]
    return (*(column for column in inputs if column not in after), *named, *after, *options)


def text_around_question(
    usage: ColumnUsage, shape: RowSchema, asked: str, separator: str, placed: Collection[str] = ()
) -> tuple[str, str]:
    """Returns what the other columns put before and after the question.

    `asked` is the prompt's text so far, of which nothing is repeated. A format string has `placed` some itself.
    """
    columns = prompt_columns(tuple(usage), shape)
    if len(columns) == 1:
        return "", ""
    options = find_options(usage, shape)
    of_options = options.columns if options else ()
    texts = dict.fromkeys(columns, "")
    for column in columns:
        if column == shape.main or column in placed or column in of_options:
            continue
        if column not in shape.listed and not _value_fits_column_name(column, usage[column]):
            continue
        text = prompt_column_text(usage, shape, column)
        if text.strip() and (column in shape.listed or not is_copied_into(text, asked)):
            texts[column] = text
    if options and (first := next((it for it in columns if it in of_options and it not in placed), None)):
        usage.columns_read.update(of_options)
        texts[first] = options.lettered_text if first != shape.main else ""
    pieces, at = list(texts.values()), columns.index(shape.main)
    return (
        "".join(text + separator for text in pieces[:at] if text),
        "".join(separator + text for text in pieces[at + 1 :] if text),
    )


def prompt_column_text(usage: ColumnUsage, shape: RowSchema, column: str) -> str:
    """Reads one column of a prompt. Options are lettered, a list of texts is joined, and an object is JSON."""
    value, what = usage.read(column), f"The column {column!r}"
    if not shape.joins:
        return as_text(value, what)
    if (options := find_options(usage, shape)) and options.columns == (column,):
        if not isinstance(value, dict) or column != shape.main:
            return options.lettered_text
        fields = snake_case_fields(value, what)
        pop_first_field(fields, "choices")
        stem = as_text(pop_first_field(fields, "stem"), f"{what}'s stem")
        usage.mark_unread("question", fields, value)
        return f"{stem}\n\n{options.lettered_text}"
    if column == shape.main or not isinstance(value, list | dict):
        return as_text(value, what)
    if isinstance(value, list) and is_context_column(column) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return json_text(value) if value else ""


def find_options(usage: ColumnUsage, shape: RowSchema) -> MultipleChoiceOptions | None:
    """Returns a row's options: in columns beside its question, or within it as AI2's files have them."""
    if not shape.joins:
        return None
    if isinstance(question := usage.get(shape.main), dict) and question.keys() >= {"stem", "choices"}:
        options = read_choice_options({shape.main: question["choices"]}, (shape.main,))
    else:
        columns = _schema_option_columns(tuple(usage), shape)
        options = read_choice_options(usage, columns) if columns else None
    if options and options.rest:
        usage.mark_unread("option", {snake_case(key): it for key, it in options.rest.items()}, options.rest)
    return options


def read_completion(usage: ColumnUsage, shape: RowSchema, placed: Collection[str] = ()) -> object:
    """Reads the answer: an option's letter for its index, a span's text, or else the cell as it is."""
    value = usage.read(shape.answer or "")
    if not shape.joins or value is None:
        return value
    if options := find_options(usage, shape):
        if len(options.columns) > 1 and not set(placed).isdisjoint(options.columns):
            return value  # The format string labels them in its own way.
        answer = options.resolve_answer(value, shape.index_base, are_named=options.columns[0] in shape.listed)
        _mark_duplicate_answers_read(usage, options, options.index_of(str(answer).strip(), None))
        return answer
    if shape.main in ("hypothesis", "sentence2") and value in _NO_LABEL:
        return ""
    if isinstance(value, list) and is_label_list_name(shape.answer or ""):
        return json_text(value)
    if isinstance(value, str) or (spans := _accepted_answers(value, usage, shape)) is None:
        return value
    if not spans:
        raise BadRow(
            f"The column {shape.answer!r} holds no answer, as for a question that its passage can't answer.",
            "Write there what the model should say to such a question.",
        )
    return spans[0]


def _value_fits_column_name(column: str, value: object) -> bool:
    """Tells whether a value is prompt text. A `paragraph` may be a number, and `options` a request's settings."""
    if is_context_column(column):
        return column == "input" or not isinstance(value, int)
    return isinstance(value, str | None)


def _schema_option_columns(columns: Iterable[str], shape: RowSchema) -> tuple[str, ...]:
    return option_columns(tuple(column for column in columns if column not in (shape.main, shape.answer)))


def _mark_duplicate_answers_read(
    usage: ColumnUsage, options: MultipleChoiceOptions, index: int | None
) -> None:
    """Marks as read the columns that give the same answer again, such as by its letter and by its index."""
    for column in OPTION_ANSWERS if index is not None else ():
        with suppress(BadRow):
            text = as_text(usage.get(column), "").strip()
            if text and any(options.index_of(text, base) == index for base in (None, 0, 1)):
                usage.read(column)


def _accepted_answers(value: object, usage: ColumnUsage, shape: RowSchema) -> list[object] | None:
    """Returns the texts of SQuAD's `answers`, any of which is right. None for an answer of another kind."""
    is_plural = shape.answer == "answers"
    if isinstance(value, dict) and _is_answer_span(value, is_plural=is_plural):
        return text if isinstance(text := value["text"], list) else [text]
    if not isinstance(value, list) or not (value or is_plural):
        return None
    if all(isinstance(item, dict) and _is_answer_span(item, is_plural=is_plural) for item in value):
        return [item["text"] for item in value]
    if not all(isinstance(item, str) for item in value):
        return None
    # With no passage, several texts may as well be one answer's parts.
    if len(set(value)) > 1 and not (is_plural and any(map(is_context_column, usage))):
        raise BadRow(
            f"The column {shape.answer!r} is a list of {len(value)} texts, not text.",
            "If any of them is right, keep one. If the answer is all of them, join them in one string.",
        )
    return value


def _is_answer_span(value: dict[str, object], *, is_plural: bool) -> bool:
    others = {key for key, item in value.items() if key != "text" and not is_empty(item)}
    is_located = "answer_start" in value or is_plural
    return "text" in value and is_located and others <= {"answer_start", "answer_end", "start", "end"}
