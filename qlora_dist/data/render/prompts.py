"""Turns rows into prompts to sample from, with what their rewards get; or into a mix of prompts and examples."""

import dataclasses
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xxhash

from qlora_dist.data.cache import EXAMPLE_INDEX_DTYPE, PromptRecord
from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.parse.columns import ColumnUsage, is_empty, is_metadata_name
from qlora_dist.data.parse.conversation import cell_messages, read_conversation, row_has_messages
from qlora_dist.data.parse.images import IMAGE_MARKER, without_embedded_files
from qlora_dist.data.parse.messages import canonical_role
from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS, checked_answer
from qlora_dist.data.parse.unread import ColumnAuditor, refuse_media_columns
from qlora_dist.data.parse.values import BadRow, Row, column_key
from qlora_dist.data.render.examples import (
    RowChunk,
    RowTokenizer,
    TokenizedChunk,
    concat_token_rows,
    pick_tokenizer_cases,
)
from qlora_dist.data.render.prompt_format import collapse_varied_defaults
from qlora_dist.data.render.template import Tools
from qlora_dist.data.render.tokens import RenderedText, TokenizedTexts, read_pretokenized_row

REWARD_COLUMNS_KEY = "for_rewards"
"""In a source's counts, the topic of the columns that its rows have."""


@dataclass(frozen=True)
class RolloutOptions:
    """What the data needs to know of a run that samples its completions."""

    max_completion_length: int
    tools: Tools = None
    """The schemas of --tools, which every prompt shows in place of its row's own."""
    keeps_answers: bool = False
    """Whether every row must have an answer, whose tokens are kept beside its prompt."""
    takes_any_row: bool = False
    """Whether a row that has an answer becomes sft's example, and only the others prompts."""


@dataclass(frozen=True, kw_only=True)
class PromptTokenizer(RowTokenizer):
    """Turns chunks of rows into examples that end where the answer would begin. No token is supervised."""

    tools: Tools = None
    keeps_answers: bool = False

    needs_answer: ClassVar[bool] = False

    def __call__(self, chunk: RowChunk) -> TokenizedChunk:
        plan, counts = chunk.plan, Counter(rows=len(chunk.rows))
        hints, image_index = self.formatter.format.hints, self.new_image_index(plan)
        prompts: list[Any] = []
        records: dict[int, PromptRecord] = {}
        bad_rows = []
        for position, row in enumerate(chunk.rows):
            try:
                values = given = row.checked_values()
                if image_index:
                    values = image_index.mark_row_images(
                        values, plan.text_columns, hints.ignored, chunk.folder
                    )
                refuse_media_columns(values, plan.shape, hints)
                prompt, record = self._read_row(values, plan, counts)
            except BadRow as bad:
                bad_rows.append((row.number, bad))
                continue
            prompts.append(prompt)
            records[position] = record._replace(number=row.number, columns=without_embedded_files(given))
            counts.update(f"{REWARD_COLUMNS_KEY}:column:{name}" for name in given)
        collapse_varied_defaults(counts)
        counts["bad_rows"] = len(bad_rows)
        specimens = []
        if plan.shape.kind == "token ids":
            tokens = concat_token_rows([(ids, np.ones(len(ids), bool)) for ids in prompts])
        else:
            tokens = self._tokenize_texts(prompts, counts, image_index)
            specimens = pick_tokenizer_cases(prompts, tokens, self.formatter.vocabulary)
        ids, index = self._keep_fitting(tokens, records, counts)
        seen = (image_index.images, list(image_index.looked_for)) if image_index else ({}, [])
        kept = [records[position] for position in index["row"].tolist()]
        return TokenizedChunk(ids, np.zeros(len(ids), bool), index, counts, bad_rows, specimens, *seen, kept)

    def _read_row(
        self, row: dict[str, object], plan: FilePlan, counts: Counter[str]
    ) -> tuple[RenderedText | np.ndarray, PromptRecord]:
        formatter, shape, style = self.formatter, plan.shape, plan.style
        row = plan.preferences.split_sides(row)[0].row if plan.preferences else row
        if self.tools:
            row = {name: it for name, it in row.items() if column_key(name) not in ("tools", "functions")}
            row["tools"] = self.tools

        def usage() -> ColumnUsage:
            return ColumnUsage(row, formatter.format.hints.ignored)

        usage().require(shape.main)
        if self.tools and style != "chat":
            raise BadRow(
                "--tools needs prompts that go through a chat template, and this one is joined as it is.",
                "Give prompts as plain questions or messages, and a --chat_template if the model has none.",
            )
        if shape.kind == "token ids":
            ids, mask = read_pretokenized_row(usage(), self.vocab_size, None)
            start = int(mask.argmax())
            answer = (
                ids[start : start + int(np.append(mask[start:], False).argmin())] if start > 1 else ids[:0]
            )
            if self.keeps_answers and not len(answer):
                raise _lacks_answer()
            return ids[: start if start > 1 else len(ids)], PromptRecord(
                None, answer_ids=answer.tolist() * self.keeps_answers
            )
        given = usage()[shape.main]
        if shape.main not in CONVERSATION_COLUMNS and _ends_in_assistant(cell_messages(given, shape.main)):
            raise BadRow(
                "The prompt ends in the assistant's message, and a completion is a whole turn.",
                "End it with the user's. To fix how an answer starts, put that in a --chat_template.",
            )
        if not str(given).strip():
            raise BadRow("The prompt is empty.", "Fill it in.")
        text, conversation = formatter.render_prompt(
            usage(), shape, style, counts, from_user=bool(self.tools)
        )
        if not text.text.isascii():
            self._check_text(text.text, style, counts)
        if conversation and (
            self.tools or row_has_messages(usage(), shape) or IMAGE_MARKER.search(text.text)
        ):
            given = [it | {"content": IMAGE_MARKER.sub("", it["content"])} for it in conversation.messages]
        closing = formatter.completion_suffix(usage(), shape, style)
        expected = self._expected_answer(row, plan, text.text)
        if expected and closing:
            expected = expected.rstrip().removesuffix(closing).rstrip()
        # All of it counts as supervised only so that the saved tokenizer is tried on it.
        whole = text._replace(
            supervised=[(0, len(text.text))], request=(lambda: ({}, 0)) if conversation else None
        )
        answer_ids = self._answer_ids(usage(), plan, text.text) if self.keeps_answers else []
        return whole, PromptRecord(
            given if isinstance(given, list) else str(given), expected or None, closing, answer_ids=answer_ids
        )

    def _answer_ids(self, row: ColumnUsage, plan: FilePlan, prompt: str) -> list[int]:
        """The row's last answer, as sft would tokenise it behind this prompt."""
        has_answer = self._expected_answer(dict(row), plan, prompt)
        if not (parts := has_answer and self.formatter.split_last_answer(row, plan.shape, plan.style)):
            raise _lacks_answer()
        tokens = self._tokenize_texts([RenderedText.of_answer(prompt, parts[1])], Counter(), None)
        return tokens.ids[tokens.mask].tolist()

    def _expected_answer(self, row: dict[str, object], plan: FilePlan, prompt: str) -> str | None:
        """The row's own answer to this very prompt, unless the row says that it is a bad one."""
        formatter = self.formatter
        with suppress(BadRow):  # A reward function may know what to make of it.
            if answer := checked_answer(row, plan.shape, formatter.format.hints):
                return answer
            auditor = ColumnAuditor(plan.shape, formatter.format.hints, plan.label_is_class, Counter())
            usage = auditor.begin_row(row)
            parts = usage and formatter.split_last_answer(usage, plan.shape, plan.style)
            if parts and (self.tools or parts[0].text == prompt):
                return min((parts[1].partition(it)[0] for it in formatter.text.endings), key=len)
        return None

    def _keep_fitting(
        self, tokens: TokenizedTexts, records: dict[int, PromptRecord], counts: Counter[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Drops the prompts that leave no room for a completion, since a cut one would ask something else."""
        answer_lengths = np.array([len(it.answer_ids) for it in records.values()], np.int64)
        fits = tokens.lengths + np.maximum(answer_lengths, 1) <= (self.length_limit or np.inf)
        counts.update(dict.fromkeys(("overlong", "drop", "lost_answers"), int((~fits).sum())))
        index = np.zeros(len(fits), EXAMPLE_INDEX_DTYPE)
        index["length"], index["row"] = tokens.lengths, list(records)
        index["answer_length"] = answer_lengths
        pieces = np.split(tokens.ids.astype("<i8"), tokens.lengths.cumsum())
        for entry, ids, record in zip(index, pieces, records.values(), strict=False):
            entry["first_prompt"] = entry["last_prompt"] = xxhash.xxh3_64_intdigest(ids.tobytes())
            # The rewards may read any column, so a resumed run must find them all as they were.
            columns = sorted(it for it in record.columns.items() if not is_metadata_name(it[0]))
            entry["digest"] = xxhash.xxh3_64_intdigest(
                ids.tobytes() + json.dumps(columns, default=str).encode()
            )
        index = index[fits]
        index["start"] = index["length"].cumsum() - index["length"]
        return tokens.ids[np.repeat(fits, tokens.lengths)], index


def _lacks_answer() -> BadRow:
    return BadRow(
        "The row has no answer, and with --lmbda below 1 the data's answers are learned on.",
        "Add one, or name its column with --completion_column; or give --lmbda 1, with which the student answers.",
    )


def _ends_in_assistant(messages: list[dict[str, object]] | None) -> bool:
    return bool(
        messages and canonical_role(str(messages[-1].get("role", messages[-1].get("from")))) == "assistant"
    )


@dataclass(frozen=True, kw_only=True)
class MixedRowTokenizer(PromptTokenizer):
    """Turns a row with an answer into sft's example, and any other into a prompt. A chunk's prompts come last."""

    def __call__(self, chunk: RowChunk) -> TokenizedChunk:
        is_answered = np.array([self._has_answer(row, chunk.plan) for row in chunk.rows], bool)
        parts, counts, stored = [], Counter[str](), 0
        for convert, chosen in (
            (RowTokenizer.__call__, is_answered),
            (PromptTokenizer.__call__, ~is_answered),
        ):
            if len(positions := np.flatnonzero(chosen)):
                part = convert(self, dataclasses.replace(chunk, rows=[chunk.rows[it] for it in positions]))
                part.index["row"] = positions[part.index["row"]]
                part.index["start"] += stored
                stored += len(part.ids)
                counts.update(part.counts)
                parts.append(part)
        index = np.concatenate([it.index for it in parts])
        if chunk.plan.shape.kind == "plain text":
            # The pieces of one long document may then be held out apart.
            index["first_prompt"] = index["last_prompt"] = index["digest"]
        return TokenizedChunk(
            np.concatenate([it.ids for it in parts]),
            np.concatenate([it.mask for it in parts]),
            index,
            counts,
            [bad for it in parts for bad in it.bad_rows],
        )

    def _has_answer(self, row: Row, plan: FilePlan) -> bool:
        """Text counts as one. Of a preference pair, only the prompt is read."""
        shape = plan.shape
        if isinstance(row.values, BadRow) or plan.preferences:
            return False
        usage = ColumnUsage(row.values, self.formatter.format.hints.ignored)
        if shape.kind != "conversation":
            return not (shape.answer and is_empty(usage.get(shape.answer)))
        try:
            conversation = read_conversation(usage, shape, None, "", drops_system=False)
        except (BadRow, KeyError):  # It is refused when it is read, by its line.
            return True
        return conversation.messages[-1]["role"] == "assistant"

    def _default_overlong_policy(self, plan: FilePlan, tokens: TokenizedTexts) -> str:
        """No answer is learned here, so one that loses its end teaches nothing wrong."""
        policy = super()._default_overlong_policy(plan, tokens)
        return "truncate" if policy == "whole_answers" else policy
