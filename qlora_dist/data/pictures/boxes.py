"""Bounding boxes and points in a row's text: filled in from `objects`, and checked against their image."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.data.rows.values import BadRow, as_object
from qlora_dist.errors import InputError

Size = tuple[int, int]

THOUSANDTHS: Size = (1000, 1000)
_BOX, _NAME = "<bbox>", "<ref-object>"
_NUMBER = r"\d+(?:\.\d+)?"
# Under a key, as in JSON, or between tags. `box_2d` is Gemma's, which has y before x.
_WRITTEN = re.compile(
    r"""(?P<opening>\b(?P<key>bbox_2d|box_2d|point_2d|bbox)\\?["']?\s*[:=]\s*|<\|box_start\|>|<b?box>)"""
    rf"(?P<numbers>[\[( ]*{_NUMBER}\s*,\s*{_NUMBER}(?:[\]) ]*,[\[( ]*{_NUMBER}\s*,\s*{_NUMBER})?)"
)
_NUMBER_KEYS = ("bbox_2d", "box_2d", "point_2d", "bbox")
_SLACK = 1.02  # Hand-drawn boxes overshoot an edge a little.


class Frame(NamedTuple):
    """The extent of an image in two kinds of coordinates."""

    file: Size  # its own pixels
    model: Size  # what the model's family expects


def has_placeholders(row: Mapping[str, object]) -> bool:
    """Tells whether a row is in ms-swift's format for grounding."""
    if not row.get("objects"):
        return False
    return any(mark in text for text in _texts(list(row.values())) for mark in (_BOX, _NAME))


@dataclass(frozen=True)
class Boxes:
    """The boxes of one row, whose images have `frames`. `units` is the flag --box_units."""

    frames: Sequence[Frame]
    units: str | None

    def settled(self, row: Mapping[str, object], columns: Sequence[str]) -> dict[str, object]:
        """Returns the row with each box in its `columns` as the model is to learn it."""
        rest = dict(row)
        if self.frames and self.units != "as_typed":
            rest |= {name: _mapped(row[name], self._text, self._box) for name in columns}
        if has_placeholders(row):
            objects = as_object(rest.pop("objects"), "The column 'objects'")
            queues = {_NAME: _listed(objects, "ref"), _BOX: self._listed_boxes(objects)}
            for mark, queue in queues.items():
                if (places := sum(it.count(mark) for name in columns for it in _texts(row[name]))) != len(
                    queue
                ):
                    raise BadRow(
                        f"The row has {mark} {places} time(s), and 'objects' has {len(queue)} for it.",
                        "Give one for each.",
                    )

            def filled(text: str) -> str:
                return re.sub(f"{_NAME}|{_BOX}", lambda it: str(queues[it[0]].pop(0)), text)

            rest |= {name: _mapped(rest[name], filled, lambda _, box: box) for name in columns}
        return rest

    def _listed_boxes(self, objects: Mapping[str, object]) -> list[object]:
        """ms-swift's are in the file's pixels, or with `bbox_type: norm1` in shares of its width and height."""
        boxes, images, kind = _listed(objects, "bbox"), _listed(objects, "image_id"), objects.get("bbox_type")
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
            scaled.append(_scaled(box, (1, 1) if kind == "norm1" else frame.file, frame.model))
        return scaled

    def _text(self, text: str) -> str:
        def rewritten(match: re.Match[str]) -> str:
            box = [float(it) for it in re.findall(_NUMBER, match["numbers"])]
            if (new := self._box(match["key"], box)) is box:
                return match[0]
            numbers = iter(new)
            return match["opening"] + re.sub(_NUMBER, lambda _: str(next(numbers)), match["numbers"])

        return _WRITTEN.sub(rewritten, text) if "box" in text or "point_2d" in text else text

    def _box(self, key: str | None, box: list[float]) -> list[float]:
        order = -1 if key == "box_2d" else 1
        frames = {Frame(it.file[::order], it.model[::order]) for it in self.frames}  # type: ignore[arg-type]
        if self.units == "pixels":
            if len(frames) > 1:
                raise BadRow(
                    "The row has a box, and images of different sizes that it may be on.",
                    "Write <bbox> in its place, and list it in a column `objects` with its `image_id`.",
                )
            return _scaled(box, *frames.pop())
        if any(_fits(box, it.model) for it in frames):
            return box
        frame = next((it for it in self.frames if _fits(box, it.file[::order])), None)
        if frame is None:
            raise _outside(box, self.frames[0].file)
        # No bad row: if this box is in the file's pixels, so are those that happen to fit.
        expected = (
            "from 0 to 1000"
            if frame.model == THOUSANDTHS
            else f"in the pixels of the scaled image, {frame.model[0]} x {frame.model[1]}"
        )
        raise InputError(
            f"A row has the box {_shown(box)} on an image of {frame.file[0]} x {frame.file[1]}, and this model's"
            f" boxes are {expected}.",
            "If the boxes are in the pixels of the image's file, give --box_units pixels, which converts them."
            " To learn the numbers as they stand, give --box_units as_typed.",
        )


def _fits(box: Sequence[float], size: Sequence[int]) -> bool:
    return all(value <= _SLACK * size[index % 2] for index, value in enumerate(box))


def _scaled(box: Sequence[float], given: Size, wanted: Size) -> list[float]:
    if not _fits(box, given):
        raise _outside(box, given)
    return [
        round(min(max(value / given[index % 2], 0), 1) * wanted[index % 2]) for index, value in enumerate(box)
    ]


def _outside(box: Sequence[float], size: Size) -> BadRow:
    return BadRow(
        f"The box {_shown(box)} lies outside its image, of {size[0]} x {size[1]}.",
        "Correct it. To learn the numbers in a text as they stand, give --box_units as_typed.",
    )


def _shown(box: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:g}' for value in box)}]"


def _is_box(value: object) -> bool:
    if not isinstance(value, list) or len(value) not in (2, 4):
        return False
    return all(isinstance(it, int | float) for it in value)


def _listed(objects: Mapping[str, object], key: str) -> list[object]:
    value = objects.get(key)
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _mapped(
    value: object, text: Callable[[str], str], box: Callable[[str, list[float]], list[float]]
) -> object:
    """Returns a cell with `text` applied to each of its texts, and `box` to each box in an answer's JSON."""
    if isinstance(value, list):
        return [_mapped(item, text, box) for item in value]
    if isinstance(value, dict):
        return {
            key: box(key, item) if key in _NUMBER_KEYS and _is_box(item) else _mapped(item, text, box)
            for key, item in value.items()
        }
    return text(value) if isinstance(value, str) else value
