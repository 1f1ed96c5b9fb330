"""Turns a chunk of rows into examples that fit the length limit. This is the work that workers share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from qlora_dist.data.cache.store import INDEX
from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.render.prompt_format import Formatter
from qlora_dist.data.render.serving import Specimen, pick_specimens
from qlora_dist.data.render.token_rows import read_token_row
from qlora_dist.data.render.vocabulary import MarkedText, Tokens
from qlora_dist.data.rows.accounts import Accounts
from qlora_dist.data.rows.ledger import Ledger
from qlora_dist.data.rows.values import BadRow, Row
from qlora_dist.errors import InputError


@dataclass(frozen=True)
class Chunk:
    """Rows that follow one another in one file."""

    plan: FilePlan
    rows: list[Row]


@dataclass
class Converted:
    ids: np.ndarray
    mask: np.ndarray
    index: np.ndarray  # its starts and rows count from the chunk's own beginning
    counts: Counter[str]
    bad_rows: list[tuple[int | str, BadRow]] = field(default_factory=list)
    specimens: list[Specimen] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Converter:
    formatter: Formatter
    completion_only: bool | None
    length_limit: int | None
    overlong: str | None
    vocab_size: int

    def __call__(self, chunk: Chunk) -> Converted:
        counts = Counter(rows=len(chunk.rows))
        examples: list[Any] = []
        positions: list[int] = []
        bad_rows = []
        plan = chunk.plan
        accounts = Accounts(plan.shape, self.formatter.format.hints, plan.label_is_class, counts)
        for position, row in enumerate(chunk.rows):
            try:
                examples += self._examples(row, plan, accounts, counts)
                positions += [position] * (len(examples) - len(positions))
            except BadRow as bad:
                bad_rows.append((row.number, bad))
        counts["bad_rows"] = len(bad_rows)
        has_text = chunk.plan.shape.kind != "token ids"
        tokens = self._encode(examples, counts) if has_text else _joined(examples)
        specimens = pick_specimens(examples, tokens, self.formatter.vocabulary) if has_text else []
        overlong = self.overlong or ("split" if chunk.plan.shape.kind == "plain text" else "truncate")
        return Converted(
            *_fit(tokens, positions, self.length_limit, overlong, counts), counts, bad_rows, specimens
        )

    def _examples(
        self, row: Row, plan: FilePlan, accounts: Accounts, counts: Counter[str]
    ) -> list[MarkedText] | list[tuple[np.ndarray, np.ndarray]]:
        if isinstance(row.values, BadRow):
            raise row.values
        shape = plan.shape
        if (ledger := accounts.open(row.values)) is None:
            return []
        if shape.kind == "token ids":
            example = read_token_row(ledger, self.vocab_size, self.completion_only)
            accounts.close(ledger, "", lambda _: "")
            return [example]

        def mark(values: Ledger, notes: Counter[str]) -> list[MarkedText]:
            return self.formatter.mark(values, shape, plan.style, self.completion_only, notes)

        examples = mark(ledger, counts)
        text = "".join(it.text for it in examples)
        accounts.close(ledger, text, lambda other: "".join(it.text for it in mark(other, Counter())))
        if not text.isascii():
            counts["control_tokens_as_text"] += self.formatter.vocabulary.has_disguise(text)
            try:
                text.encode()
            except UnicodeError:
                raise BadRow(
                    "The text holds half of a \\u surrogate pair.", "Complete or remove it."
                ) from None
        is_empty = ledger.has_empty_prompt or (shape.answer and ledger[shape.main] == "")
        counts["empty_prompt"] += bool(text and is_empty)
        return examples

    def _encode(self, texts: list[MarkedText], counts: Counter[str]) -> Tokens:
        vocabulary = self.formatter.vocabulary
        if lost := vocabulary.lost_characters("".join(it.text for it in texts)):
            counts["lost_characters"] += sum(not lost.isdisjoint(it.text) for it in texts)
        tokens = vocabulary.encode(texts)
        if (highest := tokens.ids.max(initial=0)) >= self.vocab_size:
            raise InputError(
                f"The tokenizer gave the id {highest}, "
                f"but the model has embeddings for only {self.vocab_size:,}.",
                "Use the model's own tokenizer and template, or resize its embeddings first.",
            )
        return tokens


def _joined(examples: list[tuple[np.ndarray, np.ndarray]]) -> Tokens:
    return Tokens(
        np.concatenate([np.zeros(0, np.uint32), *(ids for ids, _ in examples)]),
        np.concatenate([np.zeros(0, bool), *(mask for _, mask in examples)]),
        np.array([len(ids) for ids, _ in examples], np.int64),
    )


def _fit(
    tokens: Tokens, rows: list[int], limit: int | None, overlong: str, counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Applies the length limit and drops what has nothing to learn. Returns ids, mask and index."""
    learned = np.concatenate([[0], tokens.mask.cumsum()])

    def supervised(start: int, end: int) -> int:
        return int(learned[end] - learned[min(start + 1, end)])

    records: list[tuple[int, int, int, int, int, bool, int]] = []
    examples_of = Counter(rows)
    overlong_rows = set()
    keep = np.zeros(len(tokens.ids), bool)
    stored = end = 0
    for row, length in zip(rows, tokens.lengths.tolist(), strict=True):
        start, end = end, end + length
        whole = supervised(start, end)
        if not whole:
            counts["nothing_to_learn"] += 1
            continue
        pieces = [(start, end)]
        if limit is not None and length > limit:
            pieces = [(first, min(first + limit, end)) for first in range(start, end, limit)]
            pieces = pieces[: {"split": None, "truncate": 1, "drop": 0}[overlong]]
            pieces = [piece for piece in pieces if supervised(*piece)]
            overlong_rows.add(row)
            counts["cut_tokens"] += length - sum(last - first for first, last in pieces)
            counts["cut_supervised_tokens"] += whole - sum(supervised(*piece) for piece in pieces)
            counts[overlong if pieces or overlong == "drop" else "answer_cut_away"] += 1
        for first, last in pieces:
            content = tokens.ids[first:last].tobytes() + tokens.mask[first + 1 : last].tobytes()
            digest = xxhash.xxh3_64_intdigest(content)
            continues = examples_of[row] > 1 and bool(records) and records[-1][3] == row
            records.append((stored, last - first, supervised(first, last), row, digest, continues, 0))
            keep[first:last] = True
            stored += last - first
    counts["overlong"] += len(overlong_rows)
    return tokens.ids[keep], tokens.mask[keep], np.array(records, INDEX)
