"""Rows that are token ids already."""

from collections.abc import Mapping

import numpy as np

from qlora_dist.data.cache.store import IGNORE_LABEL
from qlora_dist.data.rows.ledger import Ledger
from qlora_dist.data.rows.shapes import MASK_COLUMNS
from qlora_dist.data.rows.values import BadRow, parse_json


def read_token_row(
    values: Mapping[str, object], vocab_size: int, completion_only: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """The ids without padding, and which of them are supervised."""
    ledger = Ledger.of(values)
    ids = _integers(ledger, "input_ids")
    columns = {
        name: _integers(ledger, name)
        for name in ("labels", "attention_mask", *MASK_COLUMNS)
        if ledger.get(name) is not None
    }
    for name, column in columns.items():
        if len(column) != len(ids):
            raise BadRow(f"{name!r} has {len(column)} entries for {len(ids)} ids.", "Give one for each id.")
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise BadRow(
            f"The token id {outside[0]} is outside the model's vocabulary of {vocab_size:,}.",
            "Tokenise the data with this model's tokenizer, or give the text instead.",
        )
    real = columns.pop("attention_mask", np.ones_like(ids)) != 0
    if completion_only and not columns:
        raise BadRow(
            "--completion_only is true, but the token ids come with no 'labels'.",
            "Add labels, with -100 on the prompt, or leave the flag out.",
        )
    mask = np.ones(len(ids), bool)
    for name, column in columns.items() if completion_only is not False else ():
        mask &= column != (IGNORE_LABEL if name == "labels" else 0)
        if name == "labels" and (column != ids)[mask & real].any():
            raise BadRow(
                "A label differs from the token id at its position; the labels may be shifted.",
                "Make each label the id at the same position, or -100. Training does the shift.",
            )
    return ids[real].astype(np.uint32), mask[real]


def _integers(ledger: Ledger, name: str) -> np.ndarray:
    cell = ledger.read(name)
    if isinstance(cell, str):
        cell = parse_json(cell, repr(name))
    if (
        isinstance(cell, list)
        and set(map(type, cell)) <= {int, bool}
        and max(map(abs, cell), default=0) < 2**63
    ):
        return np.array(cell, np.int64)
    raise BadRow(f"{name!r} is not a flat list of whole numbers.", "Store one example's numbers in each row.")
