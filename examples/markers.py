"""Draws images of one coloured shape each, and writes rows that ask which it is.

python examples/markers.py markers

The question is always the same, so the text alone says nothing of the answer.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (215, 40, 40), "green": (40, 160, 60), "blue": (40, 70, 215), "yellow": (235, 205, 30)}
SHAPES = ("circle", "square", "triangle")
QUESTION = "Which marker is this?"
_EDGE = 256


def draw(colour: str, shape: str, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (_EDGE, _EDGE), (chance.randint(225, 255),) * 3)
    radius = chance.randint(35, 80)
    x, y = (chance.randint(radius, _EDGE - radius) for _ in range(2))
    fill = tuple(channel + chance.randint(-20, 20) for channel in COLOURS[colour])
    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        pen.regular_polygon((x, y, radius), 3, fill=fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(
            (x - radius, y - radius, x + radius, y + radius), fill
        )
    return image


def write_split(folder: Path, split: str, count: int) -> None:
    """Each of the twelve markers comes equally often."""
    chance = random.Random(split)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    markers = itertools.islice(itertools.cycle(itertools.product(COLOURS, SHAPES)), count)
    with (folder / f"{split}.jsonl").open("w") as rows:
        for number, (colour, shape) in enumerate(markers):
            name = f"pictures/{split}-{number}.png"
            draw(colour, shape, chance).save(folder / name)
            print(json.dumps({"image": name, "question": QUESTION, "answer": f"{colour} {shape}"}), file=rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=36, help="how many images; default: 36")
    parser.add_argument("--test", type=int, default=24, help="how many are held out; default: 24")
    flags = parser.parse_args()
    write_split(flags.folder, "train", flags.train)
    write_split(flags.folder, "test", flags.test)
