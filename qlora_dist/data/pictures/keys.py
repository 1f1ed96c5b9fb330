"""A picture's key, a negative number made from its file's content, and how it stands in text and in token ids.

In an example, each placeholder token is replaced by its picture's key. So whatever compares ids, such as the prefix
tree or the reference's scores, tells two pictures apart with no help.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import xxhash

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Between two noncharacters, which Unicode reserves for a program's own use.
MARK = re.compile("\ufdd5(-[0-9]+)\ufdd6")
MARK_OPENING = "\ufdd5"


def key_of(content: bytes) -> int:
    return -(xxhash.xxh3_64_intdigest(content) >> 2 | 1 << 62)


def mark(key: int) -> str:
    """What stands for the picture in a message's text, until that is tokenised."""
    return f"\ufdd5{key}\ufdd6"


def keys_in(ids: Sequence[int] | np.ndarray) -> list[int]:
    """Each once, in order."""
    array = np.asarray(ids)
    return list(dict.fromkeys(array[array < 0].tolist()))


def readable(tokenizer: "PreTrainedTokenizerBase", ids: Sequence[int], **options: bool) -> str:
    """The text of `ids`, with each run of placeholders counted and not spelled out."""
    runs = ((is_picture, list(run)) for is_picture, run in groupby(ids, lambda it: it < 0))
    return "".join(
        f"[{len(run)} picture tokens]" if is_picture else tokenizer.decode(run, **options)
        for is_picture, run in runs
    )
