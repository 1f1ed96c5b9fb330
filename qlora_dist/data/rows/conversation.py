"""A row as a conversation: its messages or its prompt and answer, and the columns that go with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from qlora_dist.data.rows.ledger import Fields, Ledger, fields_of, take
from qlora_dist.data.rows.messages import (
    REASONING_KEYS,
    Message,
    Turn,
    is_item,
    is_message,
    plain_turn,
    read_messages,
)
from qlora_dist.data.rows.names import is_copied
from qlora_dist.data.rows.parts import is_typed_part, read_content
from qlora_dist.data.rows.prompts import around_question, cell_text, read_answer
from qlora_dist.data.rows.shapes import CONVERSATION_COLUMNS, Shape
from qlora_dist.data.rows.tools import read_tools
from qlora_dist.data.rows.values import BadRow, as_object, as_objects, as_text, json_text, parse_json

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
# Under one of its names, some data sets say only how much the model should reason.
_REASONING_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
_WRITTEN_LIST = re.compile(r"""\[\s*\{\s*["'](role|from|content|value)["']""")
_WRITTEN_ROLE = re.compile(r"""["'](?:role|from)["']: ?["'](\w+)""")


@dataclass
class Conversation:
    messages: list[Message]
    learn: list[bool]  # for each message: is it an answer to supervise?
    context_only: list[int]  # the answers with weight 0, which stay unsupervised even when prompts are not
    tools: list[Fields] | None = None
    variables: Fields = field(default_factory=dict)  # the row's own, for the chat template

    def first(self, count: int) -> "Conversation":
        """The conversation as it stood after `count` messages."""
        context_only = [index for index in self.context_only if index < count]
        return Conversation(
            self.messages[:count], self.learn[:count], context_only, self.tools, self.variables
        )


def holds_messages(values: Mapping[str, object], shape: Shape) -> bool:
    """Tells whether a row has messages, which only a chat template can join."""
    if shape.kind == "conversation":
        return True
    return shape.kind == "prompt and answer" and (
        _prompt_has_messages(values.get(shape.main), shape.main)
        or _has_messages(values.get(column := shape.answer or ""), column)
    )


def read_conversation(
    values: Mapping[str, object],
    shape: Shape,
    system_prompt: str | None,
    input_separator: str,
    *,
    drops_system: bool,
) -> Conversation:
    """Reads a row of any shape with messages or a prompt. `system_prompt` replaces the row's own."""
    ledger = Ledger.of(values)
    if shape.kind == "conversation":
        turns = read_messages(as_objects(ledger.read(shape.main), shape.main), ledger)
        _add_columns(turns, ledger, shape, input_separator)
    else:
        turns = _prompt_and_answer(ledger, shape, input_separator)

    has_system = bool(turns) and turns[0].message["role"] == "system"
    opening = turns[0].message["content"] if turns else ""
    if system_prompt is not None or drops_system:
        ledger.columns_read.update(SYSTEM_COLUMNS)
    elif not has_system:
        system_prompt = read_system(ledger, opening) or None
    elif (column := ledger.find(SYSTEM_COLUMNS)) and ledger[column] == opening:
        ledger.read(column)
    if system_prompt is not None:
        turns = [plain_turn("system", system_prompt), *turns[has_system:]]
    elif drops_system:
        turns = turns[has_system:]
    if not turns:
        raise BadRow(f"The column {shape.main!r} holds no messages.", "Fill it or remove the row.")

    conversation = Conversation(
        messages=[turn.message for turn in turns],
        learn=[turn.learn for turn in turns],
        context_only=[index for index, turn in enumerate(turns) if turn.context_only],
    )
    if len(ledger) > 1 + bool(shape.answer and shape.answer in ledger):
        _add_reasoning(conversation.messages[-1], ledger)
        conversation.tools = read_tools(ledger)
        if column := ledger.find(("chat_template_kwargs",)):
            given = as_object(ledger.read(column), repr(column)).items()
            conversation.variables = {
                name: it for name, it in given if it is not None and not ledger.ignores(name)
            }
    return conversation


def read_system(ledger: Ledger, prompt: str) -> str:
    """Returns the system prompt in a row's columns, unless the prompt has been made from it."""
    column = ledger.find(SYSTEM_COLUMNS)
    if column is None:
        blank = ledger.get("system")
        return blank if isinstance(blank, str) and blank.isspace() else ""
    value = ledger.read(column)
    if column != "system" and isinstance(value, str) and is_copied(value, prompt):
        return ""
    what = f"The column {column!r}"
    if isinstance(entry := value, dict) and (fields := fields_of(entry, what)).keys() & {"parts", "content"}:
        value = take(fields, "parts", "content")
        take(fields, "role")
        ledger.leave("system message", fields, entry)
    return read_content(value, "system", what, ledger).text


def read_input(ledger: Ledger, shape: Shape) -> str:
    """Returns what an Alpaca row adds to its instruction: `input`, or Dolly's `context`."""
    if shape.kind != "Alpaca":
        return ""
    if "input" in ledger:
        text = as_text(ledger.read("input"), "The column 'input'")
    elif ledger.find(("context",)) and isinstance(ledger["context"], str | int | float):
        text = as_text(ledger.read("context"), "The column 'context'")
        if is_copied(text, str(ledger.get(shape.main))):
            return ""
    else:
        return ""
    return text if text.strip() else ""


def answer_text(value: object, column: str | None) -> str:
    """Returns an answer's text. An object, or a list of objects, is learned as JSON."""
    if isinstance(value, list) and any(map(is_typed_part, value)):
        raise BadRow(
            f"The column {column!r} holds a message's parts.", "Put them in a message, as its 'content'."
        )
    if isinstance(value, dict) or (isinstance(value, list) and all(isinstance(it, dict) for it in value)):
        return json_text(value)
    return as_text(value, f"The column {column!r}")


def _prompt_and_answer(ledger: Ledger, shape: Shape, input_separator: str) -> list[Turn]:
    prompt = ledger.read(shape.main)
    answer, column = read_answer(ledger, shape), shape.answer or ""
    if has_messages := _prompt_has_messages(prompt, shape.main):
        if isinstance(request := prompt, dict) and "messages" in request:  # as in OpenAI's preference pairs
            fields = fields_of(request, repr(shape.main))
            prompt = take(fields, "messages")
            if "tools" in fields and "tools" not in ledger and not ledger.ignores("tools"):
                ledger["tools"] = take(fields, "tools")
            ledger.leave("request", fields, request)
        turns = [turn._replace(learn=False) for turn in _read_cell(prompt, shape.main, ledger)]
    else:
        text = cell_text(ledger, shape, shape.main)
        extra = read_input(ledger, shape)
        turns = [plain_turn("user", text + input_separator + extra if extra else text)]
    _add_columns(turns, ledger, shape, input_separator)
    # After messages, a list is more of them, however it is misspelled.
    if _has_messages(answer, column) or (
        has_messages and (isinstance(answer, list) or _written_roles(answer))
    ):
        turns = _joined(turns, _read_cell(answer, column, ledger))
    elif answer is not None:
        turns.append(plain_turn("assistant", answer_text(answer, column)))
    if ledger.find(("history",)):
        start = int(turns[0].message["role"] == "system")
        turns[start:start] = _history(ledger)
    return turns


def _add_columns(turns: list[Turn], ledger: Ledger, shape: Shape, separator: str) -> None:
    """Puts the prompt's other columns in the user's turn that comes before the first answer to learn."""
    if len(ledger) == 1 or not (asking := [it.message for it in turns if it.message["role"] == "user"]):
        return
    message = asking[0 if shape.kind == "conversation" else -1]
    before, after = around_question(ledger, shape, "".join(it.message["content"] for it in turns), separator)
    message["content"] = before + message["content"] + after


def cell_messages(cell: object, column: str) -> list[dict[str, object]] | None:
    """Returns the messages of a cell that holds one or several, also as JSON text. None for anything else."""
    if not (_has_messages(cell, column) or _written_roles(cell)):
        return None
    return as_objects([cell] if isinstance(cell, dict) else cell, column)


def _prompt_has_messages(cell: object, column: str) -> bool:
    # A transcript that ends in an answer asks for none: it is the text to judge or to sum up.
    if _written_roles(cell)[-1:] in (["user"], ["human"], ["tool"]):
        return True
    return _has_messages(cell, column) or (isinstance(cell, dict) and "messages" in cell)


def _written_roles(cell: object) -> list[str]:
    """Of a list of messages in a table's cell. Python's spelling counts too, to be refused and not learned."""
    if isinstance(cell, str) and cell.endswith("]") and _WRITTEN_LIST.match(cell):
        return _WRITTEN_ROLE.findall(cell)
    return []


def _has_messages(cell: object, column: str) -> bool:
    if isinstance(cell, str):
        return column in CONVERSATION_COLUMNS and cell.startswith('[{"')
    if isinstance(cell, list):
        return any(is_message(it) or (is_item(it) and "call_id" in it) for it in cell)
    return is_message(cell)


def _read_cell(cell: object, column: str, ledger: Ledger) -> list[Turn]:
    return read_messages(as_objects([cell] if isinstance(cell, dict) else cell, column), ledger)


def _joined(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The answers of preference data often start with their prompt, or are the whole conversation."""
    asked = [turn.message for turn in prompt]
    given = [turn.message for turn in answer]
    for start in range(len(given) - len(asked)):
        if given[start : start + len(asked)] == asked and (start == 0 or given[0]["role"] != "assistant"):
            end = start + len(asked)
            return [*(turn._replace(learn=False) for turn in answer[:start]), *prompt, *answer[end:]]
    return prompt + answer


def history_entries(history: object) -> list[dict[str, object]] | None:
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


def _history(ledger: Ledger) -> list[Turn]:
    """Anything else stays unread."""
    if (entries := history_entries(ledger["history"])) is None:
        return []
    ledger.read("history")
    return read_messages(entries, ledger)


def _add_reasoning(answer: Message, ledger: Ledger) -> None:
    column = ledger.find(REASONING_KEYS)
    if column is None or answer["role"] != "assistant" or not isinstance(text := ledger[column], str):
        return
    own = [answer[key] for key in REASONING_KEYS if answer.get(key)]
    if text in own or is_copied(text, answer["content"]):
        ledger.read(column)
    elif not own and "</think>" not in answer["content"] and text.strip().lower() not in _REASONING_MODES:
        answer["reasoning_content"] = ledger.read(column)
