"""Finds a row's images and bounding boxes, and leaves a marker in its text for each image."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.data.parse.columns import (
    canonical_name,
    is_empty,
    is_image_column,
    is_image_reference,
    snake_case,
)
from qlora_dist.data.parse.conversation import cell_messages
from qlora_dist.data.parse.messages import CONTENT_KEYS
from qlora_dist.data.parse.values import (
    BadRow,
    as_json_object,
    as_json_objects,
    column_key,
    leaves,
    map_leaves,
    parse_json,
)
from qlora_dist.errors import InputError

# Between two noncharacters, which Unicode reserves for a program's own use.
IMAGE_MARKER = re.compile("\ufdd5(-[0-9]+)\ufdd6")
IMAGE_MARKER_START = "\ufdd5"

ImageReference = str | bytes
"""A path, a web address, a data URL, base64, or a file's content."""

Size = tuple[int, int]

THOUSANDTHS: Size = (1000, 1000)
_BBOX_TAG, _REF_OBJECT_TAG = "<bbox>", "<ref-object>"
_COORDINATE = r"\d+(?:\.\d+)?"
# Under a key, as in JSON, or between tags. `box_2d` is Gemma's, which has y before x.
_BOX_IN_TEXT = re.compile(
    r"""(?P<opening>\b(?P<key>bbox_2d|box_2d|point_2d|bbox)\\?["']?\s*[:=]\s*|<\|box_start\|>|<b?box>)"""
    rf"(?P<numbers>[\[( ]*{_COORDINATE}\s*,\s*{_COORDINATE}(?:[\]) ]*,[\[( ]*{_COORDINATE}\s*,\s*{_COORDINATE})?)"
)
_BOX_KEYS = ("bbox_2d", "box_2d", "point_2d", "bbox")
_BOX_OVERSHOOT = 1.02  # Hand-drawn boxes overshoot an edge a little.

_IMAGE_TAG = "<image>"
# A place for the next image of the row's column.
_IMAGE_SLOT = "\ufdd7"
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
# Where each provider puts the image, or the object that holds it. The content comes before a path beside it.
_IMAGE_SOURCE_KEYS = (
    "bytes",
    "data",
    "base64",
    "image",
    "image_url",
    "inline_data",
    "file_data",
    "source",
    "url",
    "file_uri",
    "path",
    "src",
)
# Without a column of images, a mark counts only where LLaVA puts it. Elsewhere it may be a tag of XML.
_MARK_AT_EDGE = re.compile(rf"\A\s*{_IMAGE_TAG}|\n{_IMAGE_TAG}\s*\Z")
# Phi's and MMMU's marks, and those of the first Qwen-VL.
_NUMBERED_MARK = re.compile(r"<\|image_(\d{1,3})\|>|<image (\d{1,3})>")
_MARK_WITH_PATH = re.compile(r"<img>([^<>\n]{1,2000})</img>")
_PAIR_SIDE_COLUMN = re.compile(r"(chosen|rejected)_(.+)|(.+)_(chosen|rejected)")
_NUMBERED_COLUMN = re.compile(r"\D+(\d+)")

ImageMarkerFn = Callable[[ImageReference], str]


def insert_image_markers(
    row: Mapping[str, object], texts: Iterable[str], ignored: Collection[str], marker_of: ImageMarkerFn
) -> dict[str, object]:
    """Removes a row's image columns, and puts markers into its `texts`, of which the first is the prompt."""
    names = {column_key(name): name for name in row}
    present = [names[column] for column in texts if row.get(names.get(column, "")) is not None]
    columns = [name for name, value in row.items() if _is_image_column(name, value, present, ignored)]
    given = _markers_of_image_columns(row, columns, marker_of)
    rest = {name: value for name, value in row.items() if name not in columns}
    if present and present[0] in columns:
        for name in present[1:]:
            _refuse_turns_as_caption(name, row[name])
        return rest | {present[0]: "".join(given)}  # The image is the whole prompt, as for a caption.
    rewriter = _ImagePartRewriter(marker_of, given, reads_typed_marks=bool(columns), ignored=ignored)
    cells = {name: rewriter.rewrite_cell(row[name], column_key(name)) for name in present}
    slots = {name: _count_in_nested(cell, _IMAGE_SLOT) for name, cell in cells.items()}
    if given and not any(slots.values()) and not rewriter.used_indices:
        # Two whole conversations each get them, and so does a prompt beside those.
        for name, cell in cells.items():
            cells[name] = _prepend_to_user_turn(cell, "".join(given), is_prompt=name == present[0])
    elif set(slots.values()) <= {0, len(given)}:
        cells = {
            name: _fill_image_slots(cell, list(given)) if slots[name] else cell
            for name, cell in cells.items()
        }
    elif sum(slots.values()) == len(given):
        in_order = sorted(cells, key=lambda name: column_key(name) != "history")
        cells = {name: _fill_image_slots(cells[name], given) for name in in_order}
    else:
        raise BadRow(
            f"The row has {len(given)} image(s) in its columns, and {sum(slots.values())} place(s) for one.",
            f"Give one {_IMAGE_TAG} mark or empty image part for each image, or none at all."
            + " If the mark is just text, add image to --ignore_columns." * (not given),
        )
    if 0 < len(rewriter.used_indices) < len(given):
        raise BadRow(
            f"The row has {len(given)} images, and its image parts or marks name only {len(rewriter.used_indices)}.",
            "Give each image a part.",
        )
    return rest | cells


def split_pair_images(
    row: Mapping[str, object], texts: list[str], ignored: Collection[str]
) -> tuple[Mapping[str, object], dict[str, dict[str, object]]]:
    """Returns a pair's row with the chosen side's images; and with the rejected side's, by their column."""
    sides = {
        name: (match[1] or match[4], match[2] or match[3])
        for name in row
        if (match := _PAIR_SIDE_COLUMN.fullmatch(snake_case(name))) and column_key(name) not in texts
        if canonical_name(name) not in ignored and is_image_column(match[2] or match[3], row[name])
    }
    if not sides:
        return row, {}
    shared = {name: value for name, value in row.items() if name not in sides}

    def variant(side: str) -> dict[str, object] | None:
        own = {
            column: row[name]
            for name, (its, column) in sides.items()
            if its == side and not is_empty(row[name])
        }
        rest = {name: it for name, it in shared.items() if not _is_image_column(name, it, texts, ignored)}
        return rest | own if own else None

    rejected = variant("rejected")
    name = next((name for name, (side, _) in sides.items() if side == "rejected"), "")
    return variant("chosen") or shared, {name: rejected} if rejected else {}


def without_embedded_files(row: Mapping[str, object]) -> dict[str, object]:
    """Replaces each file that a row embeds with a note, so that the row can be shown."""

    def shown(value: object) -> object:
        is_embedded = isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/"))
        return "(an embedded file)" if is_embedded else value

    return map_leaves(dict(row), shown)


def _refuse_turns_as_caption(name: str, value: object) -> None:
    """Refuses a list of turns, as The Cauldron and FineVision have, which a caption would learn as JSON."""
    if isinstance(value, list) and any(
        isinstance(it, dict) and {"user", "assistant"} <= it.keys() for it in value
    ):
        raise BadRow(
            f"The column {name!r} holds questions and their answers, not a caption.",
            "Leave out --prompt_column and --completion_column. A column `texts` or `messages` is then read as"
            " a conversation.",
        )


def _is_image_column(name: str, value: object, texts: list[str], ignored: Collection[str]) -> bool:
    if name in texts[1:] or (ignored and canonical_name(name) in ignored):
        return False
    return is_image_column(name, value)


def _markers_of_image_columns(
    row: Mapping[str, object], columns: list[str], marker_of: ImageMarkerFn
) -> list[str]:
    filled = [name for name in columns if not is_empty(row[name])]
    if len(filled) > 1:
        numbers = {name: int(match[1]) for name in filled if (match := _NUMBERED_COLUMN.fullmatch(name))}
        if len(numbers) < len(filled):
            raise BadRow(
                f"The columns {filled} all hold images, which may be the same ones.",
                "Name all but one in --ignore_columns; or, to show them all, number them as image_1, image_2.",
            )
        filled.sort(key=numbers.__getitem__)
    return [marker_of(reference) for name in filled for reference in _image_references(row[name], repr(name))]


def _image_references(value: object, what: str) -> list[ImageReference]:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = parse_json(value, what)  # A list in a table's cell.
    if isinstance(value, list):
        return [reference for item in value for reference in _image_references(item, what)]
    if isinstance(value, dict):
        fields = {snake_case(key): item for key, item in value.items()}
        if (
            holder := next((key for key in _IMAGE_SOURCE_KEYS if not is_empty(fields.get(key))), None)
        ) is not None:
            return _image_references(fields[holder], what)
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str | bytes) and not is_empty(value):
        return [value]
    raise BadRow(f"{what} has {value!r:.60} for an image.", "Give its path, its bytes, or a data URL.")


class _ImagePartRewriter:
    """Turns each image part into a text part that holds a marker or, if it names no image, a slot."""

    def __init__(
        self, marker_of: ImageMarkerFn, given: list[str], *, reads_typed_marks: bool, ignored: Collection[str]
    ) -> None:
        self._marker_of = marker_of
        self._given = given
        self._reads_typed_marks = reads_typed_marks
        self._ignored = ignored
        self.used_indices: set[int] = set()

    def rewrite_cell(self, value: object, column: str) -> object:
        if isinstance(value, str) and (self._given or "image" in value):
            value = cell_messages(value, column) or value
        if isinstance(value, list) and any(map(_is_image_part, value)):
            value = [{"role": "user", "content": value}]
        return self._rewrite_value(value)

    def _rewrite_value(self, value: object) -> object:
        if isinstance(value, str):
            return self._rewrite_text(value) if "<" in value else value
        if isinstance(value, list):
            return list(map(self._rewrite_value, value))
        if not isinstance(value, dict):
            return value
        # An answer may be any JSON, so only a message's own content is searched for parts.
        content = next((key for key in CONTENT_KEYS if key in value), None)
        if content is None or value.keys().isdisjoint(("role", "from", "parts")):
            return {key: self._rewrite_value(it) if key == "messages" else it for key, it in value.items()}
        own = [key for key, it in value.items() if key != content and is_image_column(key, it)]
        own = [key for key in own if canonical_name(key) not in self._ignored]
        marks = "".join(_markers_of_image_columns(value, own, self._marker_of))  # As Ollama has them.
        message = {key: item for key, item in value.items() if key not in own}
        return message | {content: _prepend_markers(self._rewrite_content(value[content]), marks)}

    def _rewrite_text(self, text: str) -> str:
        if self._given:
            text = _NUMBERED_MARK.sub(self._marker_for_number, text)
        if "image" not in self._ignored:
            text = _MARK_WITH_PATH.sub(
                lambda it: self._marker_of(it[1]) if is_image_reference(it[1]) else it[0], text
            )
        is_meant = self._reads_typed_marks or ("image" not in self._ignored and _MARK_AT_EDGE.search(text))
        return text.replace(_IMAGE_TAG, _IMAGE_SLOT) if is_meant and "</image>" not in text else text

    def _marker_for_number(self, match: re.Match[str]) -> str:
        index = int(match[1] or match[2]) - 1
        if not 0 <= index < len(self._given):
            raise BadRow(f"The row has {match[0]}, and {len(self._given)} image(s).", "Number them from 1.")
        self.used_indices.add(index)
        return self._given[index]

    def _rewrite_content(self, content: object) -> object:
        if not isinstance(content, list):
            return self._rewrite_part(content) if _is_image_part(content) else self._rewrite_value(content)
        return list(map(self._rewrite_part, content))

    def _rewrite_part(self, part: object) -> object:
        if not isinstance(part, dict):
            return self._rewrite_value(part)
        if not _is_image_part(part):
            return {key: self._rewrite_value(it) if key == "text" else it for key, it in part.items()}
        fields = {snake_case(key): item for key, item in part.items() if not is_empty(item)}
        if not fields.keys().isdisjoint(_IMAGE_SOURCE_KEYS):
            text = "".join(map(self._marker_of, _image_references(fields, "An image part")))
        elif type(index := fields.get("index")) is int and 0 <= index < len(self._given):
            self.used_indices.add(index)
            text = self._given[index]
        else:
            text = _IMAGE_SLOT
        known = ("type", "index", *_IMAGE_SOURCE_KEYS)
        rest = {
            key: item
            for key, item in fields.items()
            if key not in known and (key, item) != ("detail", "auto")
        }
        return rest | {"type": "text", "text": text + str(rest.get("text", ""))}


def _is_image_part(part: object) -> bool:
    if not isinstance(part, dict) or "role" in part or "from" in part:
        return False
    if part.get("type") is not None:
        return part["type"] in _IMAGE_PART_TYPES
    fields = {snake_case(key): item for key, item in part.items() if item is not None}
    held = fields.get("inline_data") or fields.get("file_data")
    if isinstance(held, dict):  # Vertex's, which may hold sound or video too.
        return str(held.get("mimeType") or held.get("mime_type")).startswith("image/")
    return fields.keys() == {"image"}


def _prepend_markers(content: object, marks: str) -> object:
    if not marks:
        return content
    if isinstance(content, list | dict):
        return [{"type": "text", "text": marks}, *(content if isinstance(content, list) else [content])]
    return f"{marks}{'' if content is None else content}"


def _prepend_to_user_turn(cell: object, marks: str, *, is_prompt: bool) -> object:
    """Puts image markers before the first words of the user."""
    if isinstance(cell, dict) and "messages" in cell:
        return cell | {"messages": _prepend_to_user_turn(cell["messages"], marks, is_prompt=is_prompt)}
    if not isinstance(cell, list | dict) or not cell_messages(cell, ""):
        return _prepend_markers(cell, marks) if is_prompt else cell
    messages = as_json_objects([cell] if isinstance(cell, dict) else cell, "messages")
    for number, message in enumerate(messages):
        if str(message.get("role") or message.get("from") or "user").strip().lower() in ("user", "human"):
            if _count_in_nested(messages, IMAGE_MARKER_START):
                raise BadRow(
                    "The row has images both in its messages and in a column, and no place for the latter.",
                    f"Mark their places with {_IMAGE_TAG}, or name the column in --ignore_columns.",
                )
            key = next((key for key in CONTENT_KEYS if key in message), "content")
            return [
                *messages[:number],
                message | {key: _prepend_markers(message.get(key), marks)},
                *messages[number + 1 :],
            ]
    if is_prompt:
        raise BadRow("The row has an image, and no message of the user's to put it in.", "Add one.")
    return cell


def _count_in_nested(value: object, substring: str) -> int:
    return sum(it.count(substring) for it in leaves(value) if isinstance(it, str))


def _fill_image_slots(value: object, marks: list[str]) -> object:
    """Takes a marker from the front of `marks` for each slot."""
    return _map_texts_and_boxes(value, lambda text: re.sub(_IMAGE_SLOT, lambda _: marks.pop(0), text))


class BoxCoordinateSpace(NamedTuple):
    """The extent of an image in two kinds of coordinates."""

    file: Size  # its own pixels
    model: Size  # what the model's family expects


def has_grounding_tags(row: Mapping[str, object]) -> bool:
    """Tells whether a row is in ms-swift's format for grounding."""
    tags = (_BBOX_TAG, _REF_OBJECT_TAG)
    return bool(row.get("objects")) and any(_count_in_nested(dict(row), it) for it in tags)


@dataclass(frozen=True)
class BoxConverter:
    """Converts one row's bounding boxes to the model's coordinates. `units` is the flag --box_units."""

    frames: Sequence[BoxCoordinateSpace]
    units: str | None

    def convert_boxes(self, row: Mapping[str, object], columns: Sequence[str]) -> dict[str, object]:
        """Returns the row with each box in its `columns` as the model is to learn it."""
        rest = dict(row)
        if self.frames and self.units != "as_typed":
            rest |= {
                name: _map_texts_and_boxes(row[name], self._convert_boxes_in_text, self._convert_box)
                for name in columns
            }
        if has_grounding_tags(row):
            objects = as_json_object(rest.pop("objects"), "The column 'objects'")
            queues = {
                _REF_OBJECT_TAG: _field_as_list(objects, "ref"),
                _BBOX_TAG: self._scaled_object_boxes(objects),
            }
            for mark, queue in queues.items():
                places = _count_in_nested([row[name] for name in columns], mark)
                if places != len(queue):
                    raise BadRow(
                        f"The row has {mark} {places} time(s), and 'objects' has {len(queue)} for it.",
                        "Give one for each.",
                    )

            def filled(text: str) -> str:
                return re.sub(f"{_REF_OBJECT_TAG}|{_BBOX_TAG}", lambda it: str(queues[it[0]].pop(0)), text)

            rest |= {name: _map_texts_and_boxes(rest[name], filled) for name in columns}
        return rest

    def _scaled_object_boxes(self, objects: Mapping[str, object]) -> list[object]:
        """Scales the boxes of ms-swift's `objects`: the file's pixels or, with `bbox_type: norm1`, fractions."""
        boxes, images, kind = (
            _field_as_list(objects, "bbox"),
            _field_as_list(objects, "image_id"),
            objects.get("bbox_type"),
        )
        scaled: list[object] = []
        for box, image in zip(boxes, images + [0] * len(boxes), strict=False):
            if (
                not _is_box(box)
                or image not in range(len(self.frames))
                or kind not in (None, "real", "norm1")
            ):
                raise BadRow(
                    f"In 'objects', {box!r:.60} is no box on one of the row's {len(self.frames)} image(s).",
                    "Give 2 or 4 numbers, an `image_id` that counts from 0, and a `bbox_type` of real or norm1.",
                )
            assert isinstance(box, list) and isinstance(image, int)
            frame = self.frames[image]
            scaled.append(_scale_box(box, (1, 1) if kind == "norm1" else frame.file, frame.model))
        return scaled

    def _convert_boxes_in_text(self, text: str) -> str:
        def rewritten(match: re.Match[str]) -> str:
            box = [float(it) for it in re.findall(_COORDINATE, match["numbers"])]
            if (new := self._convert_box(match["key"], box)) is box:
                return match[0]
            numbers = iter(new)
            return match["opening"] + re.sub(_COORDINATE, lambda _: str(next(numbers)), match["numbers"])

        return _BOX_IN_TEXT.sub(rewritten, text) if "box" in text or "point_2d" in text else text

    def _convert_box(self, key: str | None, box: list[float]) -> list[float]:
        order = -1 if key == "box_2d" else 1
        frames = {BoxCoordinateSpace(it.file[::order], it.model[::order]) for it in self.frames}  # type: ignore[arg-type]
        if self.units == "pixels":
            if len(frames) > 1:
                raise BadRow(
                    "The row has a box, and images of different sizes that it may be on.",
                    "Write <bbox> in its place, and list it in a column `objects` with its `image_id`.",
                )
            return _scale_box(box, *frames.pop())
        if any(_box_fits(box, it.model) for it in frames):
            return box
        frame = next((it for it in self.frames if _box_fits(box, it.file[::order])), None)
        if frame is None:
            raise _box_outside_error(box, self.frames[0].file)
        # No bad row: if this box is in the file's pixels, so are those that happen to fit.
        expected = (
            "from 0 to 1000"
            if frame.model == THOUSANDTHS
            else f"in the pixels of the scaled image, {frame.model[0]} x {frame.model[1]}"
        )
        raise InputError(
            f"A row has the box {_format_box(box)} on an image of {frame.file[0]} x {frame.file[1]}, and this model's"
            f" boxes are {expected}.",
            "If the boxes are in the pixels of the image's file, give --box_units pixels, which converts them."
            " To learn the numbers as they stand, give --box_units as_typed.",
        )


def _box_fits(box: Sequence[float], size: Sequence[int]) -> bool:
    return all(value <= _BOX_OVERSHOOT * size[index % 2] for index, value in enumerate(box))


def _scale_box(box: Sequence[float], given: Size, wanted: Size) -> list[float]:
    if not _box_fits(box, given):
        raise _box_outside_error(box, given)
    return [
        round(min(max(value / given[index % 2], 0), 1) * wanted[index % 2]) for index, value in enumerate(box)
    ]


def _box_outside_error(box: Sequence[float], size: Size) -> BadRow:
    return BadRow(
        f"The box {_format_box(box)} lies outside its image, of {size[0]} x {size[1]}.",
        "Correct it. To learn the numbers in a text as they stand, give --box_units as_typed.",
    )


def _format_box(box: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:g}' for value in box)}]"


def _is_box(value: object) -> bool:
    if not isinstance(value, list) or len(value) not in (2, 4):
        return False
    return all(isinstance(it, int | float) for it in value)


def _field_as_list(objects: Mapping[str, object], key: str) -> list[object]:
    value = objects.get(key)
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _map_texts_and_boxes(
    value: object,
    text: Callable[[str], str],
    box: Callable[[str, list[float]], list[float]] = lambda _, box: box,
) -> object:
    """Returns a cell with `text` applied to each of its texts, and `box` to each box in an answer's JSON."""
    if isinstance(value, list):
        return [_map_texts_and_boxes(item, text, box) for item in value]
    if isinstance(value, dict):
        return {
            key: box(key, item)
            if key in _BOX_KEYS and _is_box(item)
            else _map_texts_and_boxes(item, text, box)
            for key, item in value.items()
        }
    return text(value) if isinstance(value, str) else value
