"""An answer's reasoning: in a field of its message or between <think> tags, and after a prompt's prefill."""

import re

from qlora_dist.data.rows.messages import REASONING_KEYS, Message

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"
# Gemma's form of the same. Only its templates write it, from the field.
OPEN_CHANNEL = "<|channel>thought\n"
CLOSE_CHANNEL = "<channel|>"
_EMPTY_BLOCK = re.compile(r"\s*(?:<think>)?\s*(</think>\n*)")


def without_spaces(text: str) -> str:
    """The text less all its whitespace, which templates trim and add as they like."""
    return "".join(text.split())


def split_inline(content: str) -> tuple[str, str]:
    """The reasoning block that opens `content`, with its tags and the space after it, and the rest."""
    if CLOSE_TAG not in content:
        return "", content
    rest = content.rpartition(CLOSE_TAG)[2].lstrip()
    return content[: len(content) - len(rest)], rest


def reasoning_of(message: Message) -> list[str]:
    """Each text that the message gives as its reasoning."""
    if len(message) == 2 and CLOSE_TAG not in message["content"]:
        return []  # the common case, kept quick
    inline = message["content"].rpartition(CLOSE_TAG)[0].strip().removeprefix(OPEN_TAG)
    texts = [inline, *(message.get(key, "") for key in REASONING_KEYS)]
    return [text for text in texts if text.strip()]


def shows_reasoning(turn: str, message: Message) -> bool:
    """Whether the rendered `turn` has all the message's reasoning, with its answer and calls after that."""
    if not (thoughts := reasoning_of(message)):
        return True
    sequels = [split_inline(message["content"])[1].rstrip()]
    sequels += [call["function"]["name"] for call in message.get("tool_calls", ())[:1]]
    return all(
        _in_order(turn, thought.strip(), sequel) or _in_order(*map(without_spaces, (turn, thought, sequel)))
        for thought in thoughts
        for sequel in sequels
    )


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt leaves the model inside a reasoning block."""
    return prompt.rstrip().endswith(OPEN_TAG)


def closes_reasoning(prompt: str) -> bool:
    """Whether the prompt closes the reasoning block, or writes an empty one, so that the model answers at once."""
    return prompt.rstrip().endswith((CLOSE_TAG, CLOSE_CHANNEL))


def with_reasoning_field(message: Message, *, is_opened: bool) -> Message:
    """Moves inline reasoning to the field. Where prompts open the block, data may lack the opening tag."""
    thought, closed, answer = message["content"].lstrip().partition(CLOSE_TAG)
    is_inline = closed and (thought.startswith(OPEN_TAG) or (is_opened and OPEN_TAG not in thought))
    if not is_inline or _field(message):
        return message
    thought = thought.removeprefix(OPEN_TAG).strip()
    return {**message, "content": answer.lstrip(), **dict.fromkeys(REASONING_KEYS, thought)}


def with_every_reasoning_key(message: Message) -> Message:
    """Gives the field all its names, since each template reads just one. An empty field would hide tags."""
    if thought := _field(message):
        return {**message, **{key: message.get(key) or thought for key in REASONING_KEYS}}
    if CLOSE_TAG in message["content"]:
        return {key: value for key, value in message.items() if key not in REASONING_KEYS or value}
    return message


def with_inline_reasoning(message: Message, prompt: str) -> Message:
    """Moves the field's reasoning into the content. A block that `prompt` opens is closed, even if empty."""
    thought = _field(message)
    if not thought and (CLOSE_TAG in message["content"] or not opens_reasoning(prompt)):
        return message
    gap = "" if prompt.endswith(OPEN_TAG) else "\n"
    block = f"{OPEN_TAG}{gap}{thought.strip()}{gap}{CLOSE_TAG}{gap}{gap}"
    return {**_without_field(message), "content": block + message["content"]}


def without_reasoning(message: Message) -> Message:
    """The answer alone."""
    return {**_without_field(message), "content": split_inline(message["content"])[1]}


def write_reasoning(prompt: str, message: Message, bare_turn: str) -> str:
    """What follows `prompt`: the message's reasoning, then `bare_turn`, which was rendered without it."""
    block = split_inline(with_inline_reasoning(message, prompt)["content"])[0]
    if opens_reasoning(prompt) and block.lstrip().startswith(OPEN_TAG):
        prefilled_gap = prompt.rpartition(OPEN_TAG)[2]
        block = block.lstrip().removeprefix(OPEN_TAG).removeprefix(prefilled_gap)
    if empty := _EMPTY_BLOCK.match(bare_turn):
        block = block if reasoning_of(message) else empty[1]  # the template's own way to close it
        bare_turn = bare_turn[empty.end() :]
    return block + bare_turn


def _field(message: Message) -> str:
    return next((it for key in REASONING_KEYS if (it := message.get(key, "")).strip()), "")


def _without_field(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _in_order(text: str, first: str, second: str) -> bool:
    position = text.find(first)
    return position >= 0 and text.find(second, position + len(first)) >= 0
