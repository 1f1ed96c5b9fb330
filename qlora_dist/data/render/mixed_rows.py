"""Turns rows that may or may not have an answer into examples: sft's for those that do, and else a bare prompt."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np

from qlora_dist.data.file_plan import FilePlan
from qlora_dist.data.parse.columns import ColumnUsage, is_empty
from qlora_dist.data.parse.conversation import read_conversation
from qlora_dist.data.parse.values import BadRow, Row
from qlora_dist.data.render.examples import RowChunk, RowTokenizer, TokenizedChunk
from qlora_dist.data.render.prompts import PromptTokenizer
from qlora_dist.data.render.tokens import TokenizedTexts


@dataclass(frozen=True, kw_only=True)
class MixedRowTokenizer(PromptTokenizer):
    """An example with no supervised token is a prompt. A chunk's answered rows come before its prompts."""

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
