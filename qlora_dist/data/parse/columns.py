"""Classifies a row's columns by their names and values, and tracks which of them were read."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from qlora_dist.data.parse.values import BadRow, by_column_key, leaves

Fields = dict[str, object]  # the keys of a message, a part or a tool that are yet to be read


def name_word_pattern(pattern: str) -> re.Pattern[str]:
    """Matches a name in snake case that has one of these words, also as a plural or with a number."""
    return re.compile(rf"(^|_)({pattern})(e?s)?\d*(_|$)")


_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")
_METADATA_NAMES = {
    "bookkeeping": re.compile(
        r"(.+_)?(ids?|uid|uuid|guid|idx|index|hash|sha\d*|md5|url|uri|link|timestamp)|.+_at|unnamed:_\d+"
        r"|_*index_level_\d+_*|_id|(q|doc|row|pair)id|(row|line|page)_?(no|num|number)"
        # Settings of the request that a row was logged from.
        r"|(schema|anthropic)_version|parallel_tool_calls|tool_choice|cache_control|strict|usage|stream|top_[pk]"
        r"|(function_calling|generation|inference)_config|max_(\w+_)?tokens|(finish|stop)_reason|safety_settings"
    ),
    "provenance": re.compile(
        r"licen[cs]e|(.+_)?(date|time|datetime|version)|date_.+|year|created|updated|modified|published|.+ed_(by|on)"
        r"|model(_name)?|generator|author|annotator|reviewer|contributor|user_?name|dump"
        r"|lang|language|locale|meta(_?data|_info)?|file(_?name|_?path)?|fname|db_name|path|temperature"
        r"|(.+_)?(length|count|perplexity)|(n|num)_.+|(language|quality|int)_score"
    ),
    "source": re.compile(
        r"(data_?|dataset_|original_)?(source|src|origin|dataset|subset|split)(_name|_file|_dataset)?"
    ),
    "grouping": re.compile(
        r"(sub_?)?(category|topic|domain|subject|task)(_name)?|(.+_)?(type|category)|tags?|difficulty|level|genre|grade"
    ),
}
# Even a number under such a name is an answer, an image that is missing, or a wish about how to learn.
_SIGNIFICANT_NAME = re.compile(
    r"label|answer(?!s?_(id|url|date|type|start|end|count))|class|correct|target|gold|image|img|video|audio"
    r"|^((sample|loss)_)?(weight|scale|mask)$|^(train|training|trainable|learn|chat_template_kwargs)$"
)
# As true or false, these judge an answer, though not so surely that a row is dropped on their word.
_GOOD_FLAG_NAME = re.compile(
    r"(is_)?(valid|verified|approved|accepted|safe|helpful|passed|success(ful)?|solved|resolved)"
)
_BAD_FLAG_NAME = re.compile(
    r"(is_|has_)?(bad|wrong|invalid|flagged|toxic|harmful|unsafe|hallucinat\w+|failed|error|truncated|deleted|spam)"
)
_TRUNCATED_FINISH_REASONS = ("length", "max_tokens", "max_output_tokens", "content_filter")
# Values that are no free text under any name: numbers, truths, dates, addresses, hashes and serial numbers.
_NON_TEXT_VALUE = re.compile(
    r"[-+]?\d[\d.,:/T+Z -]*|(?i:true|false|null|none|nan)|https?://\S+|(?=.*\d)[\da-fA-F-]{16,}"
    r"|[A-Z]{1,5}[-_#]\d+|(?=.*\d)[\w+/-]{60,}=*",
    re.ASCII,
)
_MEDIA_NAME = re.compile(
    r"(decoded_|input_)?(image|img|picture|photo|screenshot|video|audio)s?"
    r"(_?(url|uri|path|file|file_?name|bytes|base64|data|list)s?)?(_?\d+)?|pixel_values"
)
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov|avi|webm)$", re.I)
IMAGE_REFUSAL = "an image, and the model gets only text here."
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|avif)$", re.I)
_SOUND_OR_VIDEO = re.compile("audio|video|speech|sound")
_SHORTEST_COPY = 16  # characters
# A longer value is prose, whatever its name: a `source` may be the text to translate, a `task` the instruction.
_MOST_WORDS = {"bookkeeping": 6, "provenance": 6, "source": 3, "grouping": 3}
_MOST_WORDS_IN_METADATA = 20
_LONGEST_NON_ASCII = 24  # characters, for scripts that have no spaces
_ANSWER_NAME = name_word_pattern(
    "response|answer|output|completion|target|tgt|summary|highlight|abstract|solution|reply|label|translation"
    "|sql|code|result|correction|corrected|caption|gold|reference|assistant"
)
# These are written with the answer known. In a prompt they would give it away.
_REASONING_NAME = name_word_pattern(
    "justification|explanation|exp|rationale|reason|why|because|thought|cot|analysis|proof|derivation|step|working"
)
_LEAKS_ANSWER_NAME = name_word_pattern(
    "reasoning|thinking|critique|feedback|verdict|distractor|incorrect|wrong|correct|resolution|outcome|decision"
    "|conclusion|expected|truth|annotated|formula|program|equation|alias|test"
)
# Numbers under these names measure or place the row itself, so its answer does not depend on them.
_METRIC_NAME = name_word_pattern(
    "score|rating|rank|reward|vote|upvote|downvote|like|view|quality|confidence|prob|probability|logprob|loss"
    "|similarity|accuracy|match|f1|token|word|char|len|latency|ms|seed|fold|batch|epoch|turn|round|order|row"
    "|line|page|paragraph|chunk|offset|position|start|end|span|embedding|impossible|stopped"
)
_NUMBER_OR_BOOL = re.compile(r"[-+]?\d+(,\d{3})*([.,]\d+)?|(?i:true|false)")
_PROMPT_SUFFIX = re.compile(r".+_(prompt|question|context|instruction)")


@lru_cache(maxsize=4096)
def snake_case(name: object) -> str:
    """Spells `toolUseId`, `tool-use-id` and `Tool Use Id` as `tool_use_id`."""
    return _WORD_BREAK.sub("_", str(name).strip()).lower()


def is_empty(value: object) -> bool:
    """Tells whether a value holds nothing, also when a table spells it as JSON text."""
    if isinstance(value, str):
        return value in ("", "[]", "{}") or value.isspace()
    return value is None or (isinstance(value, list | dict | bytes) and not value)


def is_copied_into(value: str, text: str) -> bool:
    """Tells whether `text` was made from `value`. A short value may be in it by chance."""
    return len(value) >= _SHORTEST_COPY and value.strip() in text


def is_ignorable_metadata(name: str, value: object, *, may_be_answer: bool = False) -> bool:
    """Tells whether a value is an id, a date or the like. Beside plain text, a `category` may be the answer."""
    kind = _classify_column_name(name)
    if (
        kind not in _MOST_WORDS
        or is_truncated_finish_reason(name, value)
        or (kind == "grouping" and may_be_answer)
    ):
        return False
    if isinstance(value, str) and " " in value.strip() and snake_case(name) == "task":
        return False  # such as "Translate into French"
    return _is_metadata_value(value, kind) and not is_image_reference(value)


def is_metadata_name(name: str) -> bool:
    """Tells whether a name is that of an id, a source, a date or the like."""
    return _classify_column_name(name) in _MOST_WORDS


def is_significant_name(name: str) -> bool:
    """Tells whether a name, such as `label` or `image`, says that its value matters, whatever that is."""
    return bool(_SIGNIFICANT_NAME.search(snake_case(name)))


def is_quality_flag_name(name: str) -> bool:
    """Tells whether a name is that of a flag on a row's quality, such as `verified` or `is_toxic`."""
    return bool(_GOOD_FLAG_NAME.fullmatch(name := snake_case(name)) or _BAD_FLAG_NAME.fullmatch(name))


def is_truncated_finish_reason(name: str, value: object) -> bool:
    """Tells whether a value is a provider's word for an answer that did not reach its end."""
    is_reason = snake_case(name) in ("finish_reason", "stop_reason", "done_reason")
    return is_reason and str(value).lower() in _TRUNCATED_FINISH_REASONS


def is_answer_name(name: str) -> bool:
    """Tells whether a name is one that answers go by, such as `reply` or `gold_sql`."""
    return bool(_ANSWER_NAME.search(name := snake_case(name))) and not _PROMPT_SUFFIX.fullmatch(name)


def is_reasoning_name(name: str) -> bool:
    """Tells whether a name is one that the grounds for an answer go by, such as `rationale`."""
    return bool(_REASONING_NAME.search(snake_case(name)))


def may_leak_answer(name: str) -> bool:
    """Tells whether a name is that of an answer, or of something that would give the answer away."""
    return (
        is_answer_name(name) or is_reasoning_name(name) or bool(_LEAKS_ANSWER_NAME.search(snake_case(name)))
    )


def has_trainable_content(name: str, value: object) -> bool:
    """Tells whether a value may matter to the model: it is free text, or has a name such as `label`."""
    if is_empty(value) or is_ignorable_metadata(name, value):
        return False
    if is_significant_name(name):
        return True
    if is_quality_flag_name(name) and (said := str(value).lower()) in ("true", "1", "false", "0"):
        return (said in ("true", "1")) == bool(_BAD_FLAG_NAME.fullmatch(snake_case(name)))
    if isinstance(value, dict):
        return any(has_trainable_content(str(key), item) for key, item in value.items())
    if isinstance(value, list):
        return any(has_trainable_content(name, item) for item in value)
    if isinstance(value, str):
        return is_image_reference(value) or not _NON_TEXT_VALUE.fullmatch(value.strip())
    return isinstance(value, bytes)


def may_be_numeric_input(name: str, value: object) -> bool:
    """Tells whether a value holds a number or a boolean that an answer may depend on, such as an `age`."""
    if is_metadata_name(name) or is_quality_flag_name(name) or _METRIC_NAME.search(snake_case(name)):
        return False
    if isinstance(value, dict):
        return any(may_be_numeric_input(str(key), item) for key, item in value.items())
    if isinstance(value, list):
        return any(may_be_numeric_input(name, item) for item in value)
    return bool(_NUMBER_OR_BOOL.fullmatch(str(value).strip()))


def is_short_value(value: object, words: int) -> bool:
    """Tells whether a value is a number, or a text of a few words."""
    return not isinstance(value, list | dict | bytes) and len(str(value).split()) <= words


def is_image_column(name: str, value: object) -> bool:
    """Tells whether a column or key is for images, even if this row has none."""
    if isinstance(value, int | float) or _SOUND_OR_VIDEO.search(name.lower()):
        return False
    if name == "file_name":  # As in the metadata of datasets' folders of images.
        return isinstance(value, str) and is_image_reference(value)
    return _classify_column_name(name) == "media" or _embedded_media_type(value) in ("file", "image")


def is_image_reference(value: object) -> bool:
    """Tells whether a value, or any within it, is an image's file name or data URL."""
    texts = (it for it in leaves(value) if isinstance(it, str))
    return any(text.startswith("data:image/") or _IMAGE_FILE.search(text[-6:]) for text in texts)


def check_not_media(name: str, value: object, place: str) -> None:
    """Refuses an image, a sound or a video that no reader took: the model would learn to answer without it."""
    first = value[0] if isinstance(value, list) and value else value
    is_named = (
        _classify_column_name(name) == "media" and not isinstance(value, int | float) and not is_empty(first)
    )
    if is_named or _embedded_media_type(value):
        raise unsupported_media_error(
            f"The {place} {name!r} holds",
            f"{name.lower()} {_embedded_media_type(value)}",
            f"If the text stands without it, add {name!r} to --ignore_columns.",
        )


def unsupported_media_error(subject: str, kind: str, other_fix: str) -> BadRow:
    """Builds the error for an image, a sound or a video that the model can't be given."""
    if found := _SOUND_OR_VIDEO.search(kind):
        what = "a video" if found[0] == "video" else "a sound"
        return BadRow(f"{subject} {what}, which can't be trained on.", f"Use data that has none. {other_fix}")
    return BadRow(
        f"{subject} {IMAGE_REFUSAL}",
        "An image needs a model of a family that docs/images.md lists, and a prompt or a user's message to"
        f" stand in. For captions, name the image's column with --prompt_column. {other_fix}",
    )


def _embedded_media_type(value: object) -> str | None:
    """Returns the kind of file that a value holds: image, audio, video, or just file."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and isinstance(first.get("bytes"), bytes):
        return "file"
    is_address = isinstance(first, str) and first.startswith(("data:image/", "data:audio/", "data:video/"))
    return str(first)[5:10] if is_address else None


def _is_metadata_value(value: object, kind: str) -> bool:
    # An object of settings may hold anything, but a `source` may hold the passage to draw on.
    may_hold_text = kind in ("source", "grouping")
    if kind == "provenance" and _has_prose(value):
        return False
    if isinstance(value, list) or (isinstance(value, dict) and may_hold_text):
        return all(
            _is_metadata_value(item, kind) for item in (value.values() if isinstance(value, dict) else value)
        )
    if not isinstance(value, str) or (value.startswith("{") and not may_hold_text):
        return True
    is_short = value.isascii() or len(value) <= _LONGEST_NON_ASCII or value.startswith("http")
    return is_short and len(value.split()) <= _MOST_WORDS[kind] and not _MEDIA_FILE.search(value[-6:])


def _has_prose(value: object) -> bool:
    # A table holds an object as JSON text.
    texts = (text for it in leaves(value) if isinstance(it, str) for text in it.split('"'))
    return any(len(text.split()) > _MOST_WORDS_IN_METADATA for text in texts)


@lru_cache(maxsize=4096)
def _classify_column_name(name: str) -> str:
    name = snake_case(name)
    if _MEDIA_NAME.fullmatch(name):
        return "media"
    found = (kind for kind, pattern in _METADATA_NAMES.items() if pattern.fullmatch(name))
    return "unknown" if _SIGNIFICANT_NAME.search(name) else next(found, "unknown")


class UnreadKey(NamedTuple):
    """A key inside a message, a part or a tool that no parser read."""

    place: str  # such as "user message", "part", "tool call" or "tool"
    name: str


class ColumnUsage(dict[str, object]):
    """A row's values by their `column_key`, with the columns that were read and the keys that were not."""

    def __init__(
        self, row: Mapping[str, object], ignored: Collection[str] = (), hidden: UnreadKey | None = None
    ) -> None:
        """Wraps a row. `ignored` holds `canonical_name`s. `hidden` leaves out one more key, in one place only."""
        super().__init__(by_column_key(row))
        if len(self) < len(row):
            raise BadRow(
                f"Some of the columns {list(row)} differ only in letter case or spaces.",
                "Rename one of them.",
            )
        self.row = row
        self.ignored = ignored
        self.columns_read: set[str] = set()
        self.unread_keys: dict[UnreadKey, bool] = {}  # with whether the chat template is given the key
        self.lost_keys: set[UnreadKey] = set()  # those of them that must not be left out unasked
        self.has_empty_prompt = False
        self._hidden = hidden
        for name in [name for name in self if self.ignores(name)] if ignored else ():
            del self[name]

    @classmethod
    def from_row(cls, row: Mapping[str, object]) -> "ColumnUsage":
        """Wraps a row, unless it is a `ColumnUsage` already."""
        return row if isinstance(row, cls) else cls(row)

    def read(self, column: str) -> object:
        """Returns a column's value, and records that the model is given it."""
        self.columns_read.add(column)
        return self.get(column)

    def require(self, column: str) -> None:
        """Refuses a row in which a column is missing or null."""
        if self.get(column) is None:
            cause = "is null" if column in self else f"is missing; the row has {list(self.row)[:30]}"
            raise BadRow(f"The column {column!r} {cause}.", "Fill it in.")

    def find_unread(self, columns: tuple[str, ...]) -> str | None:
        """Returns the first of `columns` that is filled and has not been read as something else."""
        for column in columns:
            if column in self and column not in self.columns_read and not is_empty(self[column]):
                return column
        return None

    def is_all_read(self) -> bool:
        """Tells whether the readers took every column and key, as they do of most rows."""
        return len(self) == len(self.row) and not self.unread_keys and self.columns_read.issuperset(self)

    def ignores(self, name: str) -> bool:
        """Tells whether `--ignore_columns` names a column or key."""
        return bool(self.ignored) and canonical_name(name) in self.ignored

    def mark_unread(
        self, place: str, rest: Fields, entry: Mapping[str, object], *, passed_on: bool = False
    ) -> Fields:
        """Notes the keys that a reader left of `entry`. Returns those not ignored, spelled as in `entry`."""
        if not rest:
            return rest
        kept = {}
        for name, value in entry.items():
            key = UnreadKey(place, str(name))
            if snake_case(name) not in rest or self.ignores(key.name) or key == self._hidden:
                continue
            kept[key.name] = value
            if place.endswith(("message", "part")):
                check_not_media(key.name, value, f"{place}'s key")
            if not is_empty(value) and not is_ignorable_metadata(key.name, value):
                self.unread_keys[key] = passed_on
                # A template that doesn't print a speaker's name leaves it out at inference too.
                is_speaker = key.name == "name" and place.endswith("message") and is_short_value(value, 3)
                if has_trainable_content(key.name, value) and not is_speaker:
                    self.lost_keys.add(key)
        return kept


def canonical_name(name: str) -> str:
    """Returns a name without its letter case and separators, as `--ignore_columns` compares it."""
    return snake_case(name).replace("_", "")


def snake_case_fields(entry: Mapping[str, object], what: str) -> Fields:
    """Copies an object for a reader to take keys from: in snake case, and without nulls."""
    fields = {snake_case(key): value for key, value in entry.items() if value is not None}
    if len(fields) < len(entry) and len(fields) < sum(value is not None for value in entry.values()):
        raise BadRow(f"{what} spells one key in two ways, among {list(entry)}.", "Keep one of them.")
    return fields


def pop_first_field(fields: Fields, *names: str) -> object:
    """Removes and returns the first of `names` that is filled, or else the first that is there."""
    present = [name for name in names if name in fields]
    if len(present) > 1:
        present.sort(key=lambda name: is_empty(fields[name]))
    return fields.pop(present[0]) if present else None
