"""A picture passes through a chat template as an image part, so that the template frames it in its own way."""

from qlora_dist.data.pictures.keys import MARK, MARK_OPENING
from qlora_dist.data.rows.messages import Message
from qlora_dist.data.rows.values import BadRow


def as_parts(content: str) -> list[dict[str, str]]:
    pieces = MARK.split(content)
    return [
        {"type": "image"} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]


def with_marks_back(text: str, messages: list[Message], picture_token: str) -> str:
    """Put each picture's mark where the template wrote its token."""
    showing = [message for message in messages if MARK_OPENING in message["content"]]
    if not showing:
        return text
    if any(message["role"] == "assistant" for message in showing):
        raise BadRow(
            "An answer holds a picture, and the model writes only text.", "Move it to the user's message."
        )
    marks = [match[0] for message in showing for match in MARK.finditer(message["content"])]
    first, *rest = text.split(picture_token)
    if len(rest) != len(marks):
        raise BadRow(
            f"The chat template writes {picture_token} {len(rest)} time(s) for {len(marks)} picture(s).",
            "Give the model's template for pictures with --chat_template, and keep them in the user's messages.",
        )
    return first + "".join(mark + piece for mark, piece in zip(marks, rest, strict=True))


def text_bounds(content: str) -> tuple[int, int]:
    """Where a message's words start and end, inside the whitespace and the pictures around them."""
    words = MARK.sub(lambda match: " " * len(match[0]), content)
    if not words.strip():
        return (len(content),) * 2 if words != content else (0, 0)
    return len(words) - len(words.lstrip()), len(words.rstrip())
