"""Turns a chunk of rows into examples that fit the length limit."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict

import numpy as np
import xxhash

from qlora_dist.config.objective import ObjectiveTraits
from qlora_dist.data.cache import EXAMPLE_INDEX_DTYPE, PromptRecord
from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.images import ImageIndex, ImageInfo, ImageReadOptions
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.images import IMAGE_MARKER, IMAGE_MARKER_START
from qlora_dist.data.parse.preferences import TiedRow
from qlora_dist.data.parse.unread import ColumnAuditor
from qlora_dist.data.parse.values import BadRow, Row, leaves
from qlora_dist.data.render.prompt_format import (
    PromptRenderer,
    collapse_varied_defaults,
    refuse_images_outside_chat,
)
from qlora_dist.data.render.template import without_spaces
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer, TokenizedTexts, read_pretokenized_row
from qlora_dist.errors import InputError

_MAX_TOKENIZER_CASES = 6  # for each source
_MAX_CASE_CHARACTERS = 500_000


class TokenizerTestCase(TypedDict):
    """An example that is kept in the cache entry, with what a client would send for it."""

    priority: int  # the higher, the more worth keeping; two with the same are alike
    text: str
    ids: list[int]
    request: NotRequired[dict[str, Any]]  # for `apply_chat_template`; absent where no template is used
    prompt_length: NotRequired[int]  # of the part of `text` that the request must give


@dataclass(frozen=True)
class RowChunk:
    """Rows that follow one another in one file."""

    plan: FilePlan
    rows: list[Row]
    folder: Path = Path()
    """Where its images' relative paths start."""


@dataclass
class TokenizedChunk:
    """A chunk's token ids, loss masks and example index, with its counts and bad rows."""

    ids: np.ndarray
    mask: np.ndarray
    index: np.ndarray  # its starts and rows count from the chunk's own beginning
    counts: Counter[str]
    bad_rows: list[tuple[int | str, BadRow]] = field(default_factory=list)
    specimens: list[TokenizerTestCase] = field(default_factory=list)
    images: dict[int, ImageInfo] = field(default_factory=dict)
    looked_for: list[str] = field(default_factory=list)
    records: list[PromptRecord] = field(default_factory=list)  # one for each example, if they are prompts


@dataclass(frozen=True, kw_only=True)
class RowTokenizer:
    """Turns chunks of rows into tokenised examples within the length limit. Workers get a copy."""

    formatter: PromptRenderer
    completion_only: bool | None
    length_limit: int | None
    overlong: str | None
    vocab_size: int
    kind: ObjectiveTraits
    image_rules: ImageReadOptions | None = None

    needs_answer: ClassVar[bool] = True

    def new_image_index(self, plan: FilePlan) -> ImageIndex | None:
        return ImageIndex(self.image_rules) if self.image_rules and plan.text_columns else None

    def __call__(self, chunk: RowChunk) -> TokenizedChunk:
        counts = Counter(rows=len(chunk.rows))
        examples: list[Any] = []
        positions: list[int] = []
        are_bad: list[bool] = []
        bad_rows = []
        margins = np.zeros(len(chunk.rows), np.float32)
        plan = chunk.plan
        hints = self.formatter.format.hints
        if plan.preferences:
            hints = dataclasses.replace(hints, ignored=hints.ignored.union(plan.preferences.grading))
        image_index = self.new_image_index(plan)
        # For a row's first side and its second, so that a pair is counted once.
        numbers = dict(plan.first_numbers)
        auditors = [
            ColumnAuditor(plan.shape, hints, plan.label_is_class, Counter(), numbers) for _ in range(2)
        ]
        for position, row in enumerate(chunk.rows):
            try:
                values = row.checked_values()
                if isinstance(values, TiedRow):
                    counts["tied"] += 1
                    continue
                if image_index:
                    values = image_index.mark_row_images(
                        values, plan.text_columns, hints.ignored, chunk.folder
                    )
                if plan.preferences:
                    margins[position] = plan.preferences.read_margin(values)
                    own, verdicts = self._render_preference_row(values, plan, auditors)
                else:
                    own = self._render_row(values, plan, auditors[0])
                    verdicts = [False] * len(own)
            except BadRow as bad:
                bad_rows.append((row.number, bad))
                continue
            examples += own
            are_bad += verdicts
            positions += [position] * len(own)
        counts.update(auditors[0].counts | auditors[1].counts)
        collapse_varied_defaults(counts)
        counts["bad_rows"] = len(bad_rows)
        has_text = plan.shape.kind != "token ids"
        tokens = (
            self._tokenize_texts(examples, counts, image_index) if has_text else concat_token_rows(examples)
        )
        specimens = pick_tokenizer_cases(examples, tokens, self.formatter.vocabulary) if has_text else []
        prompts = _prompt_hashes(examples, positions, len(chunk.rows))
        overlong = self.overlong or self._default_overlong_policy(plan, tokens)
        if self.kind.has_score_head and overlong == "whole_answers":
            overlong = "drop"  # The score is read after what follows the answer, so none of that can go.
        if self.kind.has_pairs:
            tokens, kept = drop_broken_pairs(tokens, self.length_limit, overlong, counts)
            positions, are_bad = list(compress(positions, kept)), list(compress(are_bad, kept))

        def answer_ends(number: int, mask: np.ndarray) -> np.ndarray:
            if has_text and self.completion_only is False:
                rendered = examples[number]
                mask = self.formatter.vocabulary.encode(
                    [rendered._replace(supervised=rendered.answer_spans)], image_index
                ).mask
            ends = np.flatnonzero(mask & ~np.append(mask[1:], False)) + 1
            # A preference is for all of them together.
            return ends[-1:] if self.kind.compares_answers else ends

        ids, mask, index = _apply_length_limit(
            tokens, positions, are_bad, self.length_limit, overlong, answer_ends, counts
        )
        index["first_prompt"], index["last_prompt"] = prompts[index["row"]].T
        index["margin"] = margins[index["row"]]
        index["digest"] += index["margin"].view(np.uint32)
        if self.kind.rows == "answers":
            index["continues"] = False  # A pair is two rows with a label each.
        seen = (image_index.images, list(image_index.looked_for)) if image_index else ({}, [])
        return TokenizedChunk(ids, mask, index, counts, bad_rows, specimens, *seen)

    def _default_overlong_policy(self, plan: FilePlan, tokens: TokenizedTexts) -> str:
        """Chooses what happens to an overlong example. Only text with no answers can go on in another piece."""
        is_text = plan.shape.kind == "plain text"
        if self.formatter.format.has_legacy_rules:
            return "split" if is_text else "truncate"
        if plan.shape.kind == "token ids":
            # Nothing predicts a first token, so its label says nothing.
            is_first = np.zeros(len(tokens.mask) + 1, bool)
            is_first[tokens.lengths.cumsum() - tokens.lengths] = True
            return "split" if (tokens.mask | is_first[:-1]).all() else "whole_answers"
        has_marker = self.formatter.format.response_template and self.completion_only is not False
        return "split" if is_text and not has_marker else "whole_answers"

    def _render_preference_row(
        self, values: dict[str, object], plan: FilePlan, auditors: list[ColumnAuditor]
    ) -> tuple[list[Any], list[bool]]:
        """Renders an example for each of the row's answers, with whether it is rejected; or none at all."""
        preferences = plan.preferences
        assert preferences
        sides = preferences.split_sides(values)
        auditors[0].counts["repeats_prompt"] += preferences.repeats_prompt(sides)
        examples: list[Any] = []
        for side, auditor in zip(sides, auditors, strict=False):
            try:
                examples += self._render_row(side.row, plan, auditor)
            except BadRow as bad:
                if side is sides[0]:
                    raise
                cause = bad.cause.replace(repr(preferences.answer), repr(preferences.rejected))
                raise BadRow(f"On the rejected side: {cause}", bad.fix) from None
        return (examples, [not side.is_good for side in sides]) if len(examples) == len(sides) else ([], [])

    def _render_row(
        self, values: dict[str, object], plan: FilePlan, auditor: ColumnAuditor
    ) -> list[RenderedText] | list[tuple[np.ndarray, np.ndarray]]:
        shape = plan.shape
        counts = auditor.counts
        if (usage := auditor.begin_row(values)) is None:
            return []
        if shape.kind == "token ids":
            example = read_pretokenized_row(usage, self.vocab_size, self.completion_only)
            auditor.finish_row(usage, "", lambda _: "")
            return [example]

        def render(values: ColumnUsage, notes: Counter[str]) -> list[RenderedText]:
            return self.formatter.render_examples(values, shape, plan.style, self.completion_only, notes)

        examples = render(usage, counts)
        text = "".join(it.text for it in examples)
        auditor.finish_row(usage, text, lambda other: "".join(it.text for it in render(other, Counter())))
        if not text.isascii():
            self._check_text(text, plan.style, counts)
        is_empty = usage.has_empty_prompt or (shape.answer and usage[shape.main] == "")
        counts["empty_prompt"] += bool(text and is_empty)
        return examples

    def _check_text(self, text: str, style: str, counts: Counter[str]) -> None:
        refuse_images_outside_chat(text, style)
        counts["control_tokens_as_text"] += self.formatter.vocabulary.has_escaped_tokens(text)
        try:
            text.encode()
        except UnicodeError:
            raise BadRow("The text holds half of a \\u surrogate pair.", "Complete or remove it.") from None

    def _tokenize_texts(
        self, texts: list[RenderedText], counts: Counter[str], image_index: ImageIndex | None
    ) -> TokenizedTexts:
        vocabulary = self.formatter.vocabulary
        if lost := vocabulary.lost_characters(IMAGE_MARKER.sub("", "".join(it.text for it in texts))):
            counts["lost_characters"] += sum(not lost.isdisjoint(it.text) for it in texts)
        tokens = vocabulary.encode(texts, image_index)
        if (highest := tokens.ids.max(initial=0)) >= self.vocab_size:
            raise InputError(
                f"The tokenizer gave the id {highest}, "
                f"but the model has embeddings for only {self.vocab_size:,}.",
                "Use the model's own tokenizer and template, or resize its embeddings first.",
            )
        return tokens


def concat_token_rows(examples: list[tuple[np.ndarray, np.ndarray]]) -> TokenizedTexts:
    return TokenizedTexts(
        np.concatenate([np.zeros(0, np.uint32), *(ids for ids, _ in examples)]),
        np.concatenate([np.zeros(0, bool), *(mask for _, mask in examples)]),
        np.array([len(ids) for ids, _ in examples], np.int64),
    )


def _prompt_hashes(examples: list[Any], rows: list[int], count: int) -> np.ndarray:
    """Hashes what precedes each row's first answer and its last. With no prompt, the whole text stands in."""
    digests = np.zeros((count, 2), np.uint64)
    seen = set()
    for example, row in zip(examples, rows, strict=True):
        if starts := _completion_starts(example):
            first = _hash_prefix(example, starts[0] or None)
            last = _hash_prefix(example, starts[-1]) if len(starts) > 1 else first
            digests[row] = (digests[row, 0] if row in seen else first, last)
            seen.add(row)
    return digests


def _completion_starts(example: RenderedText | tuple[np.ndarray, np.ndarray]) -> list[int]:
    if isinstance(example, RenderedText):
        return [start for start, _ in example.answer_spans]
    starts = np.flatnonzero(example[1] & ~np.append(False, example[1][:-1]))
    return np.where(starts > 1, starts, 0).tolist()  # BOS alone is no prompt.


def _hash_prefix(example: RenderedText | tuple[np.ndarray, np.ndarray], end: int | None) -> int:
    if isinstance(example, RenderedText):  # Other spacing makes no other question of it.
        return xxhash.xxh3_64_intdigest(without_spaces(example.text[:end]).encode())
    return xxhash.xxh3_64_intdigest(example[0][:end].tobytes())


def _apply_length_limit(
    tokens: TokenizedTexts,
    rows: list[int],
    are_bad: list[bool],
    limit: int | None,
    overlong: str,
    answer_ends: Callable[[int, np.ndarray], np.ndarray],
    counts: Counter[str],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Applies the length limit and drops what has nothing to learn. Returns ids, mask and index.

    `answer_ends` takes an example's number and its mask, and gives the places after which it may be cut.
    """
    learned = np.concatenate([[0], tokens.mask.cumsum()])

    def supervised(start: int, end: int) -> int:
        return int(learned[end] - learned[min(start + 1, end)])

    has_keys = tokens.ids.dtype.kind == "i"
    records: list[tuple[int, ...]] = []
    examples_of = Counter(rows)
    overlong_rows, losing_rows = set(), set()
    keep = np.zeros(len(tokens.ids), bool)
    stored = end = 0
    for number, (row, is_bad, length) in enumerate(zip(rows, are_bad, tokens.lengths.tolist(), strict=True)):
        start, end = end, end + length
        whole = supervised(start, end)
        if not whole:
            counts["nothing_to_learn"] += 1
            continue
        pieces = [(start, end)]
        has_image = has_keys and bool((tokens.ids[start:end] < 0).any())
        if limit is not None and length > limit:
            # A later piece would be learned without its image.
            fate = "truncate" if has_image and overlong == "split" else overlong
            if fate == "whole_answers":
                ends = answer_ends(number, tokens.mask[start:end])
                pieces = [(start, start + last) for last in ends[ends <= limit][-1:].tolist()]
                losing_rows.update([row] if (ends > limit).any() else [])
                fate = "whole_answers" if pieces else "drop"
            else:
                pieces = [(first, min(first + limit, end)) for first in range(start, end, limit)]
                pieces = pieces[: {"split": None, "truncate": 1, "drop": 0}[fate]]
            pieces = [piece for piece in pieces if supervised(*piece)]
            if has_image and pieces and fate == "truncate":
                # Up to the last supervised token, which is never inside an image.
                pieces = [(start, start + 1 + int(np.flatnonzero(tokens.mask[start : start + limit])[-1]))]
            overlong_rows.add(row)
            counts["cut_tokens"] += length - sum(last - first for first, last in pieces)
            counts["cut_supervised_tokens"] += whole - sum(supervised(*piece) for piece in pieces)
            counts[fate if pieces or fate == "drop" else "answer_cut_away"] += 1
        for first, last in pieces:
            # A text's digest must not depend on whether its neighbours have images.
            own = (
                tokens.ids[first:last] if has_image else tokens.ids[first:last].astype(np.uint32, copy=False)
            )
            content = own.tobytes() + tokens.mask[first + 1 : last].tobytes()
            digest = xxhash.xxh3_64_intdigest(content, seed=is_bad)
            continues = examples_of[row] > 1 and bool(records) and records[-1][3] == row
            records.append(
                (stored, last - first, supervised(first, last), row, digest, continues, is_bad, *[0] * 5)
            )
            keep[first:last] = True
            stored += last - first
    counts["overlong"] += len(overlong_rows)
    counts["lost_answers"] += len(losing_rows)
    return tokens.ids[keep], tokens.mask[keep], np.array(records, EXAMPLE_INDEX_DTYPE)


def drop_broken_pairs(
    tokens: TokenizedTexts, limit: int | None, overlong: str, counts: Counter[str]
) -> tuple[TokenizedTexts, np.ndarray]:
    """Drops the preference pairs that the length limit would spoil.

    `tokens` has chosen and rejected examples in turn. Returns those that stay, and for each whether it does.
    """
    bounds = tokens.lengths.cumsum()[:-1]
    ids, masks = (np.split(it, bounds) for it in (tokens.ids, tokens.mask))
    keep = np.zeros(len(tokens.lengths), bool)
    for first in range(0, len(keep), 2):
        pair = slice(first, first + 2)
        fate = _pair_drop_reason(ids[pair], masks[pair], limit, overlong)
        keep[pair] = fate is None
        if fate:
            counts[fate] += 1
        if fate and fate != "nothing_to_learn":
            counts["overlong"] += 1
            counts["lost_answers"] += 1
            counts["cut_tokens"] += int(tokens.lengths[pair].sum())
            counts["cut_supervised_tokens"] += sum(int(mask[1:].sum()) for mask in masks[pair])
    kept = np.repeat(keep, tokens.lengths)
    return TokenizedTexts(tokens.ids[kept], tokens.mask[kept], tokens.lengths[keep]), keep


def _pair_drop_reason(
    ids: list[np.ndarray], masks: list[np.ndarray], limit: int | None, overlong: str
) -> str | None:
    """Returns why a pair is dropped, as the summary counts it, or None if it stays."""
    if not all(mask[1:].any() for mask in masks):
        return "nothing_to_learn"
    if limit is None or max(map(len, ids)) <= limit:
        return None
    if overlong == "drop":
        return "drop"
    if overlong == "whole_answers":
        return "drop" if any(mask[limit:].any() for mask in masks) else None
    if not all(mask[1:limit].any() for mask in masks):
        return "answer_cut_away"
    chosen, rejected = ids
    are_alike_once_cut = np.array_equal(chosen[:limit], rejected[:limit])
    return "difference_cut_away" if are_alike_once_cut and not np.array_equal(chosen, rejected) else None


def pick_tokenizer_cases(
    texts: list[RenderedText], tokens: TokenizedTexts, vocabulary: SpanTokenizer
) -> list[TokenizerTestCase]:
    """Picks a few unlike examples to test a saved tokenizer on, first those with the newest added tokens."""
    ends = tokens.lengths.cumsum()
    places = np.flatnonzero(np.isin(tokens.ids, list(vocabulary.added_ids.values())))
    newest = np.zeros(len(texts), np.int64)
    np.maximum.at(newest, np.searchsorted(ends, places, side="right"), tokens.ids[places])
    picked: dict[int, TokenizerTestCase] = {}
    for index in np.argsort(-newest, kind="stable").tolist():
        rendered = texts[index]
        priority = 4 * int(newest[index]) + 2 * rendered.has_tools + (not rendered.text.isascii())
        if priority in picked or not rendered.supervised or len(rendered.text) > _MAX_CASE_CHARACTERS:
            continue
        # A special token that the data spells out is text in training, on purpose and with a warning.
        # An image's tokens are the processor's, and not the tokenizer's.
        if vocabulary.has_escaped_tokens(rendered.text) or IMAGE_MARKER_START in rendered.text:
            continue
        ids = tokens.ids[ends[index] - tokens.lengths[index] : ends[index]].tolist()
        picked[priority] = {"priority": priority, "text": rendered.text, "ids": ids}
        if rendered.request:
            request, prompt_length = rendered.request()
            picked[priority]["request"] = request if _is_plain_json(request) else {}
            picked[priority]["prompt_length"] = prompt_length
        if len(picked) == _MAX_TOKENIZER_CASES:
            break
    return list(picked.values())


def merge_tokenizer_cases(specimens: list[TokenizerTestCase]) -> list[TokenizerTestCase]:
    """Keeps the best few test cases of a source's chunks. Of two that are alike, the earlier stays."""
    by_priority = {it["priority"]: it for it in reversed(specimens)}
    return [by_priority[priority] for priority in sorted(by_priority, reverse=True)[:_MAX_TOKENIZER_CASES]]


def _is_plain_json(value: object) -> bool:
    """Whether a value survives the cache's JSON. A date does not, nor does the spelling of 1.50."""
    return all(type(it) in (str, int, float, bool, type(None)) for it in leaves(value))
