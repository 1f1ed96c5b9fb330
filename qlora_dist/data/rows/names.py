"""What the name and the value of an unread column or key say about it: harmless, media, or worth a warning."""

import re
from functools import lru_cache

from qlora_dist.data.rows.values import BadRow

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")
_BOOKKEEPING = re.compile(
    r"(.+_)?(id|uid|uuid|guid|idx|index|hash|sha256|md5|url|timestamp)|.+_at|unnamed:_\d+"
    r"|_*index_level_\d+_*|_id"
    # Settings of the request that a row was logged from.
    r"|(schema|anthropic)_version|parallel_tool_calls|tool_choice|cache_control|strict|usage|stream|top_[pk]"
    r"|(function_calling|generation|inference)_config|max_(\w+_)?tokens|(finish|stop)_reason|safety_settings"
)
_PROVENANCE = re.compile(
    r"licen[cs]e|date|time|datetime|created|updated|model(_name)?|generator|author|annotator|version"
    r"|lang|language|meta|metadata|file(_?name)?|path|length|(n|num)_tokens|token_count|temperature"
)
_SOURCE = re.compile(
    r"(data_?|dataset_|original_)?(source|src|origin|dataset|subset|split)(_name|_file|_dataset)?"
)
_GROUPING = re.compile(r"(sub_?)?(category|topic|domain|subject|task)(_type|_name)?|tags?|difficulty|level")
_TELLING = re.compile(r"label|answer|class|correct|target|gold|image|img|video|audio")
_MEDIA_NAME = re.compile(
    r"(decoded_|input_)?(image|img|picture|photo|screenshot|video|audio)s?"
    r"(_?(url|uri|path|file|file_?name|bytes|base64|data|list)s?)?(_?\d+)?|pixel_values"
)
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov|avi|webm)$", re.I)
_PICTURE_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|avif)$", re.I)
_SOUND_OR_VIDEO = re.compile("audio|video|speech|sound")
_SHORTEST_COPY = 16  # characters
# A longer value is prose, whatever its name: a `source` may be the text to translate, a `task` the instruction.
_MOST_WORDS = {"bookkeeping": 6, "provenance": 6, "source": 3, "grouping": 3}
_LONGEST_NON_ASCII = 24  # characters, for scripts that have no spaces


@lru_cache(maxsize=4096)
def snake_case(name: object) -> str:
    """Spells `toolUseId`, `tool-use-id` and `Tool Use Id` as `tool_use_id`."""
    return _WORD_BREAK.sub("_", str(name).strip()).lower()


def is_empty(value: object) -> bool:
    """Tells whether a value holds nothing, also when a table spells it as JSON text."""
    if isinstance(value, str):
        return value in ("", "[]", "{}") or value.isspace()
    return value is None or (isinstance(value, list | dict | bytes) and not value)


def is_copied(value: str, text: str) -> bool:
    """Tells whether `text` was made from `value`. A short value may be in it by chance."""
    return len(value) >= _SHORTEST_COPY and value.strip() in text


def is_harmless(name: str, value: object, *, may_be_answer: bool = False) -> bool:
    """Tells whether nothing is lost with a value. Beside plain text, a `category` may be the answer."""
    kind = _kind_of_name(name)
    if kind not in _MOST_WORDS or (kind == "grouping" and may_be_answer):
        return False
    return _is_tag(value, kind) and not names_picture(value)


def is_picture(name: str, value: object) -> bool:
    """Tells whether a column or key is for pictures, even if this row has none."""
    if isinstance(value, int | float) or _SOUND_OR_VIDEO.search(name.lower()):
        return False
    if name == "file_name":  # As in the metadata of datasets' folders of pictures.
        return isinstance(value, str) and names_picture(value)
    return _kind_of_name(name) == "media" or _embedded(value) in ("file", "image")


def names_picture(value: object) -> bool:
    """Tells whether a value, or any within it, is a picture's file name or data URL."""
    if isinstance(value, dict | list):
        return any(map(names_picture, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (
        value.startswith("data:image/") or bool(_PICTURE_FILE.search(value[-6:]))
    )


def refuse_media(name: str, value: object, place: str) -> None:
    """Refuses a picture, a sound or a video that no reader took: the model would learn to answer without it."""
    first = value[0] if isinstance(value, list) and value else value
    is_named = _kind_of_name(name) == "media" and not isinstance(value, int | float) and not is_empty(first)
    if is_named or _embedded(value):
        raise media_refusal(
            f"The {place} {name!r} holds",
            f"{name.lower()} {_embedded(value)}",
            f"If the text stands without it, add {name!r} to --ignore_columns.",
        )


def media_refusal(subject: str, kind: str, other_fix: str) -> BadRow:
    if found := _SOUND_OR_VIDEO.search(kind):
        what = "a video" if found[0] == "video" else "a sound"
        return BadRow(f"{subject} {what}, which can't be trained on.", f"Use data that has none. {other_fix}")
    return BadRow(
        f"{subject} a picture, and the model gets only text here.",
        "A picture needs a model of a family that docs/pictures.md lists, and a prompt or a user's message to"
        f" stand in. For captions, name the picture's column with --prompt_column. {other_fix}",
    )


def _embedded(value: object) -> str | None:
    """The kind of file that a value holds: image, audio, video, or just file."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and isinstance(first.get("bytes"), bytes):
        return "file"
    is_address = isinstance(first, str) and first.startswith(("data:image/", "data:audio/", "data:video/"))
    return str(first)[5:10] if is_address else None


def _is_tag(value: object, kind: str) -> bool:
    # An object of settings or `metadata` may hold anything, but a `source` may hold the passage to draw on.
    may_hold_text = kind in ("source", "grouping")
    if isinstance(value, list) or (isinstance(value, dict) and may_hold_text):
        return all(_is_tag(item, kind) for item in (value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str) or (value.startswith("{") and not may_hold_text):
        return True
    is_short = value.isascii() or len(value) <= _LONGEST_NON_ASCII or value.startswith("http")
    return is_short and len(value.split()) <= _MOST_WORDS[kind] and not _MEDIA_FILE.search(value[-6:])


@lru_cache(maxsize=4096)
def _kind_of_name(name: str) -> str:
    name = snake_case(name)
    if _MEDIA_NAME.fullmatch(name):
        return "media"
    kinds = {"bookkeeping": _BOOKKEEPING, "provenance": _PROVENANCE, "source": _SOURCE, "grouping": _GROUPING}
    found = (kind for kind, pattern in kinds.items() if pattern.fullmatch(name))
    return "unknown" if _TELLING.search(name) else next(found, "unknown")
